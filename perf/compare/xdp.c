/* The floor of the xdp link: a ping-pong of bare AF_XDP frames, in generic mode.
 *
 * usage: xdp DEVICE            echoes until it is told to stop
 *        xdp DEVICE SECONDS    prints the median time one way, in nanoseconds */
#include <err.h>
#include <linux/bpf.h>
#include <linux/if_link.h>
#include <linux/if_xdp.h>
#include <net/if.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 64, FRAME = 2048, LENGTH = 64, KIND_AT = 12, BODY_AT = 14, MOST = 1 << 22 };
enum { PING = 1, STOP };
/* The EtherType for experiments. */
static const uint8_t KIND[2] = {0x88, 0xb5};

struct ring {
    _Atomic uint32_t *producer, *consumer;
    void *slots;
};

static int xsk;
static uint8_t frames[(SLOTS + 2) * FRAME] __attribute__((aligned(4096)));
static struct ring fill, completion, rx, tx;

static long must(long result, const char *call) {
    if (result < 0) err(1, "%s", call);
    return result;
}

static int bpf(int command, union bpf_attr *request) {
    return must(syscall(SYS_bpf, command, request, sizeof *request), "bpf");
}

static struct ring map_ring(int option, const struct xdp_ring_offset *at, off_t page) {
    must(setsockopt(xsk, SOL_XDP, option, &(int){SLOTS}, sizeof(int)), "setsockopt");
    size_t slot = page == XDP_PGOFF_RX_RING || page == XDP_PGOFF_TX_RING ? sizeof(struct xdp_desc) : 8;
    char *base = mmap(NULL, at->desc + SLOTS * slot, PROT_READ | PROT_WRITE, MAP_SHARED, xsk, page);
    if (base == MAP_FAILED) err(1, "mmap");
    return (struct ring){(void *)(base + at->producer), (void *)(base + at->consumer), base + at->desc};
}

static void advance(_Atomic uint32_t *index) { atomic_store_explicit(index, *index + 1, memory_order_release); }

static void refill(uint64_t frame) {
    ((uint64_t *)fill.slots)[*fill.producer % SLOTS] = frame;
    advance(fill.producer);
}

static void open_on(unsigned device) {
    struct xdp_umem_reg memory = {.addr = (uintptr_t)frames, .len = sizeof frames, .chunk_size = FRAME};
    struct xdp_mmap_offsets at;
    xsk = must(socket(AF_XDP, SOCK_RAW, 0), "socket");
    must(setsockopt(xsk, SOL_XDP, XDP_UMEM_REG, &memory, sizeof memory), "setsockopt");
    must(getsockopt(xsk, SOL_XDP, XDP_MMAP_OFFSETS, &at, &(socklen_t){sizeof at}), "getsockopt");
    fill = map_ring(XDP_UMEM_FILL_RING, &at.fr, XDP_UMEM_PGOFF_FILL_RING);
    completion = map_ring(XDP_UMEM_COMPLETION_RING, &at.cr, XDP_UMEM_PGOFF_COMPLETION_RING);
    rx = map_ring(XDP_RX_RING, &at.rx, XDP_PGOFF_RX_RING);
    tx = map_ring(XDP_TX_RING, &at.tx, XDP_PGOFF_TX_RING);
    for (int slot = 0; slot < SLOTS; slot++) refill(slot * FRAME);
    struct sockaddr_xdp address = {.sxdp_family = AF_XDP, .sxdp_flags = XDP_COPY, .sxdp_ifindex = device};
    must(bind(xsk, (struct sockaddr *)&address, sizeof address), "bind");
}

/* Every frame of the device goes to the socket. */
static void redirect(unsigned device) {
    static union bpf_attr create = {.map_type = BPF_MAP_TYPE_XSKMAP, .key_size = 4, .value_size = 4, .max_entries = 1};
    static union bpf_attr update, load, attach;
    int map = bpf(BPF_MAP_CREATE, &create), queue = 0;
    update.map_fd = map, update.key = (uintptr_t)&queue, update.value = (uintptr_t)&xsk;
    bpf(BPF_MAP_UPDATE_ELEM, &update);
    struct bpf_insn code[] = {
        {.code = BPF_LD | BPF_DW | BPF_IMM, .dst_reg = 1, .src_reg = BPF_PSEUDO_MAP_FD, .imm = map},
        {0},
        {.code = BPF_ALU64 | BPF_MOV, .dst_reg = 2, .imm = queue},
        {.code = BPF_ALU64 | BPF_MOV, .dst_reg = 3, .imm = XDP_PASS},
        {.code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_redirect_map},
        {.code = BPF_JMP | BPF_EXIT},
    };
    load.prog_type = BPF_PROG_TYPE_XDP, load.license = (uintptr_t)"Apache-2.0";
    load.insns = (uintptr_t)code, load.insn_cnt = sizeof code / sizeof *code;
    attach.link_create.prog_fd = bpf(BPF_PROG_LOAD, &load), attach.link_create.target_ifindex = device;
    attach.link_create.attach_type = BPF_XDP, attach.link_create.flags = XDP_FLAGS_SKB_MODE;
    bpf(BPF_LINK_CREATE, &attach);
}

static void send_frame(uint8_t body) {
    uint8_t *frame = frames + SLOTS * FRAME;
    memcpy(frame + KIND_AT, KIND, sizeof KIND);
    frame[BODY_AT] = body;
    ((struct xdp_desc *)tx.slots)[*tx.producer % SLOTS] = (struct xdp_desc){.addr = SLOTS * FRAME, .len = LENGTH};
    advance(tx.producer);
    must(sendto(xsk, NULL, 0, MSG_DONTWAIT, NULL, 0), "sendto");
    atomic_store_explicit(completion.consumer, *completion.producer, memory_order_release);
}

/* The body of one of our frames, or zero. */
static uint8_t poll_frame(void) {
    if (*rx.producer == *rx.consumer) return 0;
    uint64_t at = ((struct xdp_desc *)rx.slots)[*rx.consumer % SLOTS].addr;
    uint8_t body = memcmp(frames + at + KIND_AT, KIND, sizeof KIND) ? 0 : frames[at + BODY_AT];
    advance(rx.consumer);
    refill(at);
    return body;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static int by_value(const void *a, const void *b) { return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b); }

int main(int count, char **words) {
    if (count < 2) errx(2, "usage: xdp DEVICE [SECONDS]");
    open_on(if_nametoindex(words[1]));
    redirect(if_nametoindex(words[1]));
    if (count == 2) {
        for (uint8_t body; (body = poll_frame()) != STOP;)
            if (body) send_frame(body);
        return 0;
    }
    static float times[MOST];
    size_t done = 0;
    for (double last = now(), end = last + atof(words[2]) * 1e9; last < end && done < MOST; done++) {
        send_frame(PING);
        while (!poll_frame()) {}
        double start = last;
        times[done] = ((last = now()) - start) / 2;
    }
    send_frame(STOP);
    qsort(times, done, sizeof *times, by_value);
    printf("%.0f\n", times[done / 2]);
}
