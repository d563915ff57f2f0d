/* The card's part: work queue entries in, completion entries out. What no correct program does aborts the process. */
#include "model.h"
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/syscall.h>

static int is_stepped;

/* Not the C library's, which the program under test may have replaced. */
static uint64_t microseconds(void) {
    struct timespec now;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000ull + now.tv_nsec / 1000;
}

/* Sets the clock that each context has mapped, which stands still in between, and gives its cycles. */
__be64 tick(void) {
    __be64 cycles = htobe64((microseconds() + 86400000000) * CLOCK_KHZ / 1000);
    for (struct context *it = all.contexts; it <= all.contexts + all.contexts_used; it++)
        if (it->clock) __atomic_store_n(it->clock, cycles, __ATOMIC_RELEASE);
    return cycles;
}

static uint32_t draw(uint32_t below) {
    static unsigned short state[3] = {1, 2, 3};
    return nrand48(state) % below;
}

/* Whether this is the request that the countdown is for, or one of those that fail at random. */
static int is_to_fail(struct port *port, _Atomic uint32_t *countdown) {
    uint32_t left = *countdown, one_in = port->fail_one_in;
    while (left && !__atomic_compare_exchange_n(countdown, &left, left - 1, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
    return (left == 1 || (one_in && !draw(one_in))) && ++port->errors;
}

static void *reach(const struct mlx5_wqe_data_seg *piece, uint32_t len) {
    const struct region *r = &all.regions[be32toh(piece->lkey) % MOST];
    uint64_t at = be64toh(piece->addr);
    if (at < r->start || at + len > r->start + r->len) FAIL("local protection error at %#lx", at);
    return (void *)at;
}

static void complete(struct cq *cq, struct mlx5_cqe64 entry, int opcode, int syndrome) {
    if (((cq->next - DOORBELL(cq->doorbell)) & 0xffffff) >= cq->size) FAIL("completion queue overrun");
    struct mlx5_cqe64 *slot = (void *)(cq->ring + (cq->next % cq->size + 1) * cq->entry - BLOCK);
    memcpy(slot, &entry, BLOCK - 1);
    if (syndrome) ((uint8_t *)slot)[offsetof(struct mlx5_err_cqe, syndrome)] = syndrome, cq->solicited = cq->next + 1;
    __atomic_store_n(&slot->op_own, opcode << 4 | !!(cq->next++ & cq->size), __ATOMIC_RELEASE);
}

struct send {
    union { struct { struct mlx5_wqe_ctrl_seg control; struct mlx5_wqe_av path; }; char entry[16 * BLOCK]; };
    uint32_t opcode, size, blocks, len;
    struct packet packet;
};

/* Reads the entry at `index`, and the buffers that it names. */
static void fetch(const struct qp *q, uint16_t index, struct send *it) {
    for (int block = 0; block < 16; block++) memcpy(it->entry + block * BLOCK, q->sends + (index + block) % q->send_count * BLOCK, BLOCK);
    uint32_t head = be32toh(it->control.opmod_idx_opcode);
    it->opcode = head & 255, it->size = (be32toh(it->control.qpn_ds) & 63) * 16, it->blocks = (it->size + BLOCK - 1) / BLOCK, it->len = 0;
    if ((uint16_t)(head >> 8) != index) FAIL("entry %u is out of turn", index);
    if (be32toh(it->control.qpn_ds) >> 8 != q->number || !it->size) FAIL("entry %u has the wrong queue pair number or no size", index);
    if (it->opcode == MLX5_OPCODE_NOP) return;
    if (it->opcode != MLX5_OPCODE_SEND) FAIL("opcode %#x is not modelled", it->opcode);
    it->packet.solicits = it->control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED;
    for (char *at = (char *)&it->path + (be32toh(it->path.dqp_dct) >> 31 ? sizeof it->path : 16); at < it->entry + it->size;) {
        uint32_t count = be32toh(*(__be32 *)at), part = count & ~MLX5_INLINE_SEG, is_inline = count != part;
        if (it->len + part > MTU) FAIL("a datagram is over the MTU");
        memcpy(it->packet.bytes + it->len, is_inline ? at + 4 : reach((void *)at, part), part);
        it->len += part, at += is_inline ? (part + 19) & ~15 : 16;
    }
}

static uint64_t digest(const struct send *it) {
    uint64_t sum = 1;
    for (uint32_t at = 0; at < it->size; at++) sum = sum * 1000003 + (uint8_t)it->entry[at];
    for (uint32_t at = 0; at < it->len; at++) sum = sum * 1000003 + (uint8_t)it->packet.bytes[at];
    return sum;
}

/* A failed send stops the send queue. Each entry that the card comes to while it is stopped completes as flushed. */
static void send_next(struct qp *q) {
    struct port *port = q->context->port;
    struct send it;
    fetch(q, q->next_send, &it);
    if (q->next_noted == q->next_send) q->next_noted += it.blocks;
    else if (q->notes[q->next_send % q->send_count].digest != digest(&it)) FAIL("send %u or its buffer changed before it completed", q->next_send);
    int syndrome = q->state == IBV_QPS_RTS ? 0 : MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    if (!syndrome && is_to_fail(port, &port->fail_send)) syndrome = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR, q->state = IBV_QPS_SQE;
    if (!syndrome && it.opcode == MLX5_OPCODE_SEND) transmit(q, &it.path, &it.packet, it.len, it.size);
    if (syndrome || it.control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)
        complete(q->send_cq, (struct mlx5_cqe64){.srqn_uidx = htobe32(q->user_index), .wqe_counter = htobe16(q->next_send),
            .sop_drop_qpn = htobe32(it.opcode << 24 | q->number)}, syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ, syndrome);
    q->next_send += it.blocks;
}

static int send_posted(struct qp *q) {
    const struct port *port = q->context->port;
    uint16_t end = DOORBELL(q->doorbell + 1);
    if (q->next_send == end) return 0;
    if ((uint16_t)(end - q->next_send) > q->send_count) FAIL("send queue overrun");
    uint64_t now = microseconds(), late = port->late;
    for (struct send it; (late || port->hold) && q->next_noted != end; q->next_noted += it.blocks) {
        fetch(q, q->next_noted, &it);
        q->notes[q->next_noted % q->send_count] = (struct note){now + late, digest(&it)};
    }
    while (q->next_send != end && !port->hold && (q->next_send == q->next_noted || q->notes[q->next_send % q->send_count].due <= now)) send_next(q);
    return 1;
}

static int has_buffer(const struct qp *q) {
    if (!q->receive_count) return 0;
    uint16_t posted = DOORBELL(q->doorbell) - q->next_receive;
    if (posted > q->receive_count) FAIL("receive queue overrun");
    return posted;
}

static void complete_receive(struct qp *q, struct mlx5_cqe64 entry, int syndrome) {
    entry.srqn_uidx = htobe32(q->user_index), entry.sop_drop_qpn = htobe32(q->number), entry.wqe_counter = htobe16(q->next_receive++);
    complete(q->receive_cq, entry, syndrome ? MLX5_CQE_RESP_ERR : MLX5_CQE_RESP_SEND, syndrome);
}

static int receive_next(struct qp *q) {
    struct port *port = q->context->port;
    struct packet packet;
    int len = recv(q->socket, &packet, sizeof packet, MSG_DONTWAIT) - (int)offsetof(struct packet, bytes);
    if (len < 0) return 0;
    if (q->state < IBV_QPS_RTR || q->state == IBV_QPS_ERR || !has_buffer(q) || !is_for(q, &packet)) return 1;
    if ((uint32_t)len > port->mtu || (port->loss && draw(100) < port->loss)) return 1;
    if (is_to_fail(port, &port->fail_receive))
        return q->state = IBV_QPS_ERR, complete_receive(q, (struct mlx5_cqe64){0}, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR), 1;
    struct mlx5_wqe_data_seg *room = (void *)(q->receives + (q->next_receive % q->receive_count << q->receive_shift));
    if (be32toh(room->byte_count) < GRH + (uint32_t)len) FAIL("a receive buffer is too short");
    char *buffer = reach(room, GRH + len);
    if (packet.is_global) memset(buffer, 0, 8), memcpy(buffer + 8, &packet.sgid, 16), memcpy(buffer + 24, &packet.dgid, 16);
    memcpy(buffer + GRH, packet.bytes, len);
    port->received++;
    complete_receive(q, (struct mlx5_cqe64){.slid = htobe16(packet.slid), .ml_path = packet.dlid & ((1 << port->lmc) - 1),
        .flags_rqpn = htobe32(packet.is_global << 28 | packet.sl << 24 | packet.source), .byte_cnt = htobe32(GRH + len), .timestamp = tick()}, 0);
    if (packet.solicits) q->receive_cq->solicited = q->receive_cq->next;
    return 1;
}

/* One round: all sends, then all arrivals. Says whether there were any. */
static int work(void) {
    static struct epoll_event ready[MOST];
    int is_busy = 0;
    raise_events();
    for (struct qp *q = all.qps; q < all.qps + all.qps_used; q++)
        if (q->state >= IBV_QPS_RTS && q->send_count) is_busy |= send_posted(q);
    for (int count = epoll_wait(all.sockets, ready, MOST, 0); count > 0; is_busy = 1)
        for (struct qp *q = ready[--count].data.ptr; receive_next(q);) {}
    for (struct qp *q = all.qps; q < all.qps + all.qps_used; q++)
        while (q->state == IBV_QPS_ERR && has_buffer(q)) complete_receive(q, (struct mlx5_cqe64){0}, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
    raise_events();
    return is_busy;
}

/* No doorbell can wake a thread, so it looks for sends every 20 µs, and less often when there have been none. */
static void *run(void *unused) {
    for (long nap = 0;; ppoll(&(struct pollfd){.fd = all.sockets, .events = POLLIN}, 1, &(struct timespec){0, nap}, 0)) {
        pthread_mutex_lock(&lock);
        if (is_stepped) return pthread_mutex_unlock(&lock), unused;
        tick();
        nap = work() || !nap ? 20000 : nap < 1000000 ? nap + nap / 8 : nap;
        pthread_mutex_unlock(&lock);
    }
}

/* Does all the work that is posted. From the first call on the adapter works only here, so a run can be repeated exactly. */
EXPORTED void soft_mlx5_step(void) {
    pthread_mutex_lock(&lock);
    is_stepped = 1;
    if (all.sockets) work();
    pthread_mutex_unlock(&lock);
}

/* A child has no thread, and its parent's objects are not its own. */
static void after_fork(void) {
    int contexts_used = all.contexts_used;
    memset(&all, 0, sizeof all);
    all.contexts_used = contexts_used, lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

void start_card(void) {
    if (all.sockets) return;
    pthread_t thread;
    sigset_t every, before;
    sigfillset(&every);
    pthread_sigmask(SIG_SETMASK, &every, &before);
    if ((all.sockets = epoll_create1(EPOLL_CLOEXEC)) < 0 || pthread_create(&thread, 0, run, 0)) FAIL("cannot start the card's thread");
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_setname_np(thread, "soft-mlx5");
    pthread_atfork(0, 0, after_fork);
}
