/* Completion events and asynchronous events, which the program reads from pipes. */
#include "model.h"
#include <poll.h>
#include <sys/syscall.h>

/* The model is not told when the program closes its end, so it closes the other ends that it finds abandoned here. */
int open_channel(struct channel *channel) {
    for (int at = 0; at < 2 * MOST; at++) {
        struct channel *it = at < MOST ? all.channels + at : &all.contexts[at - MOST].events;
        if (it->writer && poll(&(struct pollfd){.fd = it->writer}, 1, 0)) close(it->writer), it->writer = 0;
    }
    return pipe2((int *)channel, O_CLOEXEC);
}

static void put(const struct channel *channel, const void *event, size_t size) {
    if (channel->writer && !poll(&(struct pollfd){.fd = channel->writer}, 1, 0)) syscall(SYS_write, channel->writer, event, size);
}

static void put_async(struct context *context, uint64_t element, uint32_t kind) {
    struct ib_uverbs_async_event_desc event = {.element = element, .event_type = kind};
    put(&context->events, &event, sizeof event);
}

static void fail_pairs(struct context *context, uint16_t number, int is_silent) {
    for (struct qp *q = all.qps; q < all.qps + all.qps_used; q++) {
        if (q->context != context || (number && q->number != number) || q->state == IBV_QPS_RESET || q->state == IBV_QPS_ERR) continue;
        q->state = IBV_QPS_ERR;
        if (!is_silent) q->events++, put_async(context, q->handle, IBV_EVENT_QP_FATAL);
    }
}

void raise_events(void) {
    for (struct context *it = all.contexts + 1; it <= all.contexts + all.contexts_used; it++)
        while (it->port && it->events_seen != it->port->event_count) {
            uint32_t kind = it->port->events[it->events_seen++ % COUNT(it->port->events)];
            if (kind >= FAIL_PAIR) fail_pairs(it, kind, kind >= FAIL_PAIR_SILENTLY);
            else put_async(it, 1, kind);
        }
    for (struct cq *cq = all.cqs; cq < all.cqs + all.cqs_used; cq++) {
        uint32_t armed = cq->ring && cq->channel ? DOORBELL(cq->doorbell + 1) : ~0u;
        int32_t unseen = ((armed >> 24 & 1 ? cq->solicited : cq->next) - armed) << 8;
        if (armed >> 28 == (cq->events & 3) && unseen > 0) cq->events++, put(cq->channel, &cq->handle, 8);
    }
}

/* Takes back the unread events of an object that is being destroyed, as the kernel does, and counts them. */
uint32_t withdraw_events(const struct channel *channel, uint64_t handle, size_t size) {
    static uint64_t events[1 << 13];
    ssize_t len = poll(&(struct pollfd){.fd = channel->reader, .events = POLLIN}, 1, 0) ? read(channel->reader, events, sizeof events) : 0;
    uint32_t count = 0;
    for (ssize_t at = 0; at < len / 8; at += size / 8)
        if (events[at] == handle) count++;
        else put(channel, events + at, size);
    return count;
}
