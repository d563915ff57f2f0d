// Rings, pollers and interrupts in the C API.

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/time.h>

#include "expect.h"

enum { WRITERS = 3, EACH = 300 };
static const int64_t PATIENCE = 60000000000;

typedef struct {
    _Alignas(64) int writer;
    int numbers[50];
} item;

static spinwire_node *node;
static spinwire_ring_writer *writer;
static spinwire_ring_reader *reader;

static spinwire_worker *new_worker(void) {
    spinwire_worker *worker;
    OK(spinwire_worker_new(node, &worker));
    return worker;
}

static void claims(spinwire_worker *worker) {
    spinwire_ring_slot first, second, third;
    const void *oldest;
    char text[3];
    OK(spinwire_ring_new_sized(worker, true, 2, sizeof text, &writer, &reader));
    OK(spinwire_ring_claim(writer, &first));
    OK(spinwire_ring_claim(writer, &second));
    EXPECT(spinwire_ring_claim(writer, &third) == SPINWIRE_BUSY && spinwire_ring_write(writer, "no", 3) == SPINWIRE_BUSY);
    strcpy(second.data, "ok");
    OK(spinwire_ring_commit(&second));
    EXPECT(spinwire_ring_peek(reader, &oldest) == SPINWIRE_NONE && spinwire_ring_release(reader) == SPINWIRE_NONE);
    OK(spinwire_ring_abort(&first));
    EXPECT(spinwire_ring_peek(reader, &oldest) == SPINWIRE_OK && strcmp(oldest, "ok") == 0);
    OK(spinwire_ring_write(writer, "so", 3));
    OK(spinwire_ring_release(reader));

    REFUSED(spinwire_ring_commit(&first), SPINWIRE_INVALID, "not claimed");
    REFUSED(spinwire_ring_abort(&second), SPINWIRE_INVALID, "not claimed");
    REFUSED(spinwire_ring_claim(writer, NULL), SPINWIRE_INVALID, "`slot` is null");
    REFUSED(spinwire_ring_write(writer, "long", 5), SPINWIRE_INVALID, "3 bytes, not 5");
    REFUSED(spinwire_ring_push(writer, 1), SPINWIRE_INVALID, "3 bytes, not 8");
    REFUSED(spinwire_ring_pop(reader, NULL), SPINWIRE_INVALID, "3 bytes, not 8");
    REFUSED(spinwire_ring_read(reader, NULL, 3), SPINWIRE_INVALID, "`item` is null");
    EXPECT(spinwire_ring_read(reader, text, 3) == SPINWIRE_OK && strcmp(text, "so") == 0);
    EXPECT(spinwire_ring_read(reader, text, 3) == SPINWIRE_NONE);
    spinwire_ring_free(writer, reader);
    REFUSED(spinwire_ring_new_sized(worker, true, 1 << 20, 1025, &writer, &reader), SPINWIRE_INVALID, "1 GiB");
    REFUSED(spinwire_ring_new_sized(worker, true, 0, SIZE_MAX, &writer, &reader), SPINWIRE_INVALID, "1 GiB");
}

// Every other claim is spoilt and aborted.
static void *write_items(void *own) {
    for (int turn = 0; turn < 2 * EACH; turn++) {
        spinwire_ring_slot slot;
        while (spinwire_ring_claim(writer, &slot) == SPINWIRE_BUSY) sched_yield();
        EXPECT((uintptr_t)slot.data % 64 == 0);
        item *room = slot.data;
        room->writer = (int)(intptr_t)own;
        for (int at = 0; at < 50; at++) room->numbers[at] = turn % 2 ? -1 : turn / 2;
        OK(turn % 2 ? spinwire_ring_abort(&slot) : spinwire_ring_commit(&slot));
    }
    return NULL;
}

static int read_item(void *counts, spinwire_worker *worker) {
    (void)worker;
    item taken;
    if (spinwire_ring_read(reader, &taken, sizeof taken) == SPINWIRE_NONE) return 0;
    int number = ((int *)counts)[taken.writer]++;
    EXPECT(taken.numbers[0] == number && taken.numbers[49] == number);
    return 1;
}

static void threads_feed_an_unpinned_poller(spinwire_worker **worker) {
    spinwire_poller *poller;
    pthread_t threads[WRITERS];
    int counts[WRITERS] = {0};
    OK(spinwire_ring_new_sized(*worker, true, 64, sizeof(item), &writer, &reader));
    REFUSED(spinwire_poller_start_unpinned(*worker, NULL, NULL, NULL), SPINWIRE_INVALID, "`poller` is null");
    OK(spinwire_poller_start_unpinned(*worker, read_item, counts, &poller));
    EXPECT(spinwire_poller_core(poller) == -1);
    for (intptr_t own = 0; own < WRITERS; own++) EXPECT(pthread_create(&threads[own], NULL, write_items, (void *)own) == 0);
    for (int own = 0; own < WRITERS; own++) EXPECT(pthread_join(threads[own], NULL) == 0);
    OK(spinwire_poller_stop(poller, worker));
    while (read_item(counts, *worker)) continue;
    for (int own = 0; own < WRITERS; own++) EXPECT(counts[own] == EACH);
    spinwire_ring_free(writer, reader);
}

static spinwire_interrupter *interrupter;
static volatile sig_atomic_t ticks, has_lost_errno;

// The first ticks are harmless, as a profiler's are.
static void on_tick(int number) {
    (void)number;
    int before = errno;
    errno = EDOM;
    if (++ticks == 5) spinwire_interrupt(interrupter);
    has_lost_errno |= errno != EDOM;
    errno = before;
}

static void a_signal_ends_a_wait(spinwire_worker *worker) {
    spinwire_event event;
    OK(spinwire_interrupter_new(worker, &interrupter));
    EXPECT(sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_tick}, NULL) == 0);
    EXPECT(setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL) == 0);
    REFUSED(spinwire_wait_event(worker, PATIENCE, &event), SPINWIRE_INTERRUPTED, "interrupted");
    EXPECT(ticks >= 5 && !has_lost_errno);
    EXPECT(spinwire_wait_event(worker, 50000000, &event) == SPINWIRE_TIMED_OUT);
    EXPECT(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL) == 0);

    spinwire_interrupt(interrupter);
    EXPECT(spinwire_poll(worker) >= 0 && spinwire_check_interrupt(worker) == SPINWIRE_INTERRUPTED);
    OK(spinwire_check_interrupt(worker));
}

int main(void) {
    spinwire_settings *settings;
    OK(spinwire_settings_load(NULL, &settings));
    OK(spinwire_settings_set(settings, "idle", "park"));
    OK(spinwire_node_start(settings, NULL, &node));
    spinwire_settings_free(settings);
    spinwire_worker *worker = new_worker();
    claims(worker);
    threads_feed_an_unpinned_poller(&worker);
    a_signal_ends_a_wait(worker);
    OK(spinwire_worker_finish(worker));
    spinwire_interrupt(interrupter);
    spinwire_interrupt(NULL);
    spinwire_interrupter_free(interrupter);
    spinwire_node_free(node);
    return 0;
}
