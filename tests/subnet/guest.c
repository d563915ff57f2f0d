/* What a guest or an ordinary user meets, which the subnet simulator lacks. It is preloaded, and named librdmacm.so.1.
 *
 * GUEST_SENDS=global refuses, as Linux does on an SR-IOV function, each management datagram without a global route header.
 * GUEST_SENDS=none refuses all. rdma_cm gives one fixed path after GUEST_DELAY_MS, and for each query appends
 * "LIVE_QUERIES TIMEOUT_MS" to the file `queries`. It joins a group under the LID 0xc000 plus the port space, but
 * never in the space GUEST_REFUSES.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <rdma/ib_user_mad.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

enum { SIMULATED_PORT = 1024, MOST = 64 };

ssize_t write(int fd, const void *bytes, size_t len) {
    ssize_t (*next)(int, const void *, size_t) = dlsym(RTLD_NEXT, "write");
    if (fd < SIMULATED_PORT) return next(fd, bytes, len);
    const struct ib_user_mad_hdr_old *header = bytes;
    struct in6_addr administrator;
    inet_pton(AF_INET6, "fe80::2", &administrator);
    int is_global = header->grh_present && !memcmp(header->gid, &administrator, sizeof administrator);
    if (is_global && !strcmp(getenv("GUEST_SENDS"), "global")) return next(fd, bytes, len);
    return errno = EINVAL, -1;
}

static struct query { struct rdma_cm_id id; struct rdma_cm_event event; long due; int is_used; } queries[MOST];
static struct ibv_sa_path_rec path = {.sl = 5, .mtu = IBV_MTU_1024, .rate = IBV_RATE_40_GBPS, .pkey = 0xffff};

static long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static int promise(struct rdma_cm_id *id, enum rdma_cm_event_type event, long delay) {
    struct query *query = (struct query *)id;
    query->event = (struct rdma_cm_event){.id = id, .event = event}, query->due = now_ms() + delay;
    return 0;
}

struct rdma_event_channel *rdma_create_event_channel(void) {
    static struct rdma_event_channel channel;
    return channel.fd = eventfd(0, EFD_CLOEXEC), &channel;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context, enum rdma_port_space space) {
    for (struct query *it = queries; it < queries + MOST; it++)
        if (!it->is_used) return *it = (struct query){.is_used = 1}, it->id.ps = space, *id = &it->id, 0;
    abort();
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *from, struct sockaddr *to, int timeout) {
    return promise(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout) {
    int live = 0;
    for (struct query *it = queries; it < queries + MOST; it++) live += it->is_used;
    FILE *log = fopen("queries", "ae");
    fprintf(log, "%d %d\n", live, timeout);
    fclose(log);
    path.slid = htons(70), path.dlid = htons(80), id->route.path_rec = &path;
    return promise(id, RDMA_CM_EVENT_ROUTE_RESOLVED, atol(getenv("GUEST_DELAY_MS")));
}

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *group, void *context) {
    struct rdma_cm_event *event = &((struct query *)id)->event;
    promise(id, RDMA_CM_EVENT_MULTICAST_JOIN, 0);
    event->param.ud.ah_attr.dlid = 0xc000 + id->ps;
    if (id->ps == atol(getenv("GUEST_REFUSES"))) event->event = RDMA_CM_EVENT_MULTICAST_ERROR, event->status = -EINVAL;
    return 0;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event) {
    for (struct query *it = queries; it < queries + MOST; it++)
        if (it->is_used && it->due && it->due <= now_ms()) return it->due = 0, *event = &it->event, 0;
    return errno = EAGAIN, -1;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel) { close(channel->fd); }
int rdma_destroy_id(struct rdma_cm_id *id) { return ((struct query *)id)->is_used = 0; }
int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address) { return 0; }
int rdma_ack_cm_event(struct rdma_cm_event *event) { return 0; }
int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *group) { return 0; }
