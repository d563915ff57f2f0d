/* A tagged ping-pong through libfabric, with the calls that MPI makes: provider LIBRARY MESSAGES. */
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <string.h>

#include "turns.h"

enum { TAG = 1 };
static const uint64_t MESSAGE = 7;

static struct end {
    struct fid_ep *endpoint;
    struct fid_cq *queue;
    struct fid_av *vector;
    fi_addr_t peer;
    uint64_t room;
    bool is_posted;
} ends[2];
static void (*advance_clock)(uint64_t nanoseconds);

void counted_send(int end) { CHECK(fi_tinject(ends[end].endpoint, &MESSAGE, sizeof MESSAGE, ends[end].peer, TAG)); }

bool counted_receive(int end) {
    struct end *own = &ends[end];
    struct fi_cq_tagged_entry entry;
    if (!own->is_posted) {
        own->room = 0;
        CHECK(fi_trecv(own->endpoint, &own->room, sizeof own->room, NULL, own->peer, TAG, 0, own));
    }
    own->is_posted = fi_cq_read(own->queue, &entry, 1) != 1;
    return !own->is_posted && own->room == MESSAGE;
}

static void poll_sender(int end) { fi_cq_read(ends[end].queue, &(struct fi_cq_tagged_entry){0}, 1); }

static void pass_time(int turn) { (void)turn, advance_clock(1000); }

static void open_end(struct end *own, struct fi_info *info) {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &own->queue, NULL));
    CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &own->vector, NULL));
    CHECK(fi_endpoint(domain, info, &own->endpoint, NULL));
    CHECK(fi_ep_bind(own->endpoint, &own->queue->fid, FI_TRANSMIT | FI_RECV));
    CHECK(fi_ep_bind(own->endpoint, &own->vector->fid, 0));
    CHECK(fi_enable(own->endpoint));
}

int main(int count, char **arguments) {
    CHECK(count != 3);
    void *provider = dlopen(arguments[1], RTLD_NOW);
    CHECK(!provider || !(advance_clock = dlsym(provider, "spinwire_advance_clock")));
    advance_clock(1);

    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->fabric_attr->prov_name = strdup("spinwire");
    CHECK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info));
    for (int end = 0; end < 2; end++) open_end(&ends[end], info);
    for (int end = 0; end < 2; end++) {
        char name[256];
        CHECK(fi_getname(&ends[1 - end].endpoint->fid, name, &(size_t){sizeof name}));
        CHECK(fi_av_insert(ends[end].vector, name, 1, &ends[end].peer, 0, NULL) != 1);
    }
    take_turns(atoi(arguments[2]));
}
