/* A port's settings. They are a file in the device's folder, which the command `soft-mlx5` and every process that has
 * the device open map, so a change holds for all of them at once. */
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FAIL(...) (fprintf(stderr, "soft-mlx5: " __VA_ARGS__), fputc('\n', stderr), abort())
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Events that are not the kernel's. A queue pair fails, with its number added, or all do for number 0. */
enum { FAIL_PAIR = 1 << 16, FAIL_PAIR_SILENTLY = 2 << 16 };

struct port {
    char name[64];
    uint64_t guid;
    uint32_t is_up, is_roce, lid, lmc, mtu, width, speed, needs_grh, no_multicast, no_clock;
    struct gid { struct in6_addr address; uint32_t is_v2; } gids[8];
    uint16_t pkeys[8];
    _Atomic uint32_t loss, late, hold, fail_send, fail_receive, fail_one_in, refuse_reset, refuse_create, refuse_handles;
    _Atomic uint32_t sent, received, errors, queries, resets, created, attached;
    _Atomic uint32_t event_count, events[256];
};

/* Where libibverbs looks for devices. */
static inline const char *sysfs(void) { return getenv("SYSFS_PATH") ?: "/sys"; }

static inline void *map_file(const char *path, size_t len, int flags) {
    int file = open(path, O_RDWR | O_CLOEXEC | flags, 0666);
    void *bytes = file < 0 || ftruncate(file, len) ? MAP_FAILED : mmap(0, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (bytes == MAP_FAILED) FAIL("cannot map %s: %m", path);
    close(file);
    return bytes;
}
