/* The ping-pong of provider.c and ucx.c between their ends 0 and 1, turn for turn as in ping_pong.rs. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "stage.h"

#define CHECK(call) \
    do { \
        long error = (call); \
        if (error) fprintf(stderr, "%s gave %ld\n", #call, error), _exit(1); \
    } while (0)

/* Callgrind counts only inside these two. The second says whether the message came. */
void counted_send(int end) __attribute__((noinline));
bool counted_receive(int end) __attribute__((noinline));
static void poll_sender(int end);
/* What the library needs between a send and the poll for it, uncounted. */
static void pass_time(int turn);

static void take_turns(int messages) {
    const int first_counted = CONNECTING_TURNS + WARM_UP_TURNS;
    for (int turn = 0; turn < first_counted + messages; turn++) {
        if (turn == CONNECTING_TURNS) stage_stop_clock();
        if (turn == first_counted) stage_start_counting();
        counted_send(turn % 2);
        for (;;) {
            pass_time(turn);
            stage_step_adapter();
            if (turn < CONNECTING_TURNS) usleep(1000);
            if (counted_receive(1 - turn % 2)) break;
            if (turn >= first_counted) _exit(LATE);
            poll_sender(turn % 2);
        }
    }
    _exit(0);
}
