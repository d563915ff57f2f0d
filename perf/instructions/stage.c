/* Makes a count the same however busy the machine is. stage.h has the calls. */
#define _GNU_SOURCE
#include "stage.h"

#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

void soft_mlx5_step(void) __attribute__((weak));

static struct timespec stopped_at;
static atomic_bool is_stopped;

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_MONOTONIC || !is_stopped) return syscall(SYS_clock_gettime, clock, time);
    *time = stopped_at;
    return 0;
}

void stage_stop_clock(void) {
    clock_gettime(CLOCK_MONOTONIC, &stopped_at);
    is_stopped = 1;
}

void stage_step_adapter(void) {
    if (soft_mlx5_step) soft_mlx5_step();
}

void stage_start_counting(void) { CALLGRIND_ZERO_STATS; }
