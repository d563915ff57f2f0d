/* The provider's calls that find, open and name objects, and that wait. */
#include "ends.h"

#include <poll.h>
#include <rdma/fi_collective.h>
#include <stdatomic.h>
#include <sys/time.h>

static void refuses_what_it_does_not_offer(void) {
    struct fi_info *info, *wish;
    uint64_t caps[] = {FI_TRIGGER, FI_FENCE, FI_HMEM, FI_SOURCE, FI_COLLECTIVE};
    for (int i = 0; i < 5; i++) {
        (wish = hints())->caps |= caps[i];
        CHECK(ask(wish, &info) == -FI_ENODATA);
    }
    (wish = hints())->ep_attr->type = FI_EP_MSG;
    CHECK(ask(wish, &info) == -FI_ENODATA);
    (wish = hints())->domain_attr->data_progress = FI_PROGRESS_AUTO;
    CHECK(ask(wish, &info) == -FI_ENODATA);
    CHECK(fi_barrier(a.ep, a.peer, NULL) == -FI_ENOSYS);
    CHECK(fi_tinject(a.ep, outgoing, a.info->tx_attr->inject_size + 1, a.peer, 0) == -FI_EMSGSIZE);
    CHECK(fi_tsendmsg(a.ep, message(&a, outgoing, 8, 0, NULL), FI_FENCE) == -FI_EBADFLAGS);
    CHECK(fi_trecvmsg(b.ep, message(&b, incoming, 8, 0, &first), FI_CLAIM) == -FI_EINVAL);
}

static void a_bad_setting_fails_the_domain(void) {
    struct fid_domain *domain;
    setenv("SPINWIRE_EAGER_LIMIT", "plenty", 1);
    for (int i = 0; i < 2; i++) CHECK(fi_domain(a.fabric, a.info, &domain, NULL) == -FI_EINVAL);
    unsetenv("SPINWIRE_EAGER_LIMIT");
    expect_printed("SPINWIRE_EAGER_LIMIT", "plenty");
}

static void addresses_come_and_go(void) {
    char names[2][NAME] = {"not an address"}, found[NAME], text[200];
    fi_addr_t at[2], again;
    size_t len = NAME, room = sizeof text;
    memcpy(names[1], a.name, NAME);
    CHECK(fi_av_insert(a.av, names, 2, at, 0, NULL) == 1 && at[0] == FI_ADDR_NOTAVAIL);
    expect_printed("address", "");
    OK(fi_av_lookup(a.av, at[1], found, &len));
    OK(memcmp(found, a.name, NAME));
    CHECK(strstr(fi_av_straddr(a.av, found, text, &room), "127.0.0.1"));
    OK(fi_tinject(a.ep, "self", 5, at[1], 1));
    OK(fi_trecv(a.ep, incoming, 5, NULL, at[1], 1, 0, &first));
    expect(&a, &first, 0);
    OK(strcmp(incoming, "self"));
    OK(fi_av_remove(a.av, &at[1], 1, 0));
    CHECK(fi_tinject(a.ep, "", 0, at[1], 1) == -FI_EINVAL);
    CHECK(fi_av_insert(a.av, b.name, 1, &again, 0, NULL) == 1 && again == at[1]);
    len = 1;
    CHECK(fi_getname(&a.ep->fid, found, &len) == -FI_ETOOSMALL && len == NAME);
}

static void hinted_sizes_and_counts_are_met_or_refused(void) {
    struct fi_info *info, *wish;
    for (int i = 0; i < 16; i++) {
        size_t *sizes[2][8];
        for (int side = 0; side < 2; side++) {
            struct fi_info *of = side ? (wish = hints()) : a.info;
            struct fi_domain_attr *it = of->domain_attr;
            memcpy(sizes[side], (size_t *[]){&of->ep_attr->max_msg_size, &it->cq_cnt, &it->ep_cnt, &it->cntr_cnt, &it->tx_ctx_cnt,
                                             &it->mr_key_size, &it->mr_iov_limit, &it->mr_cnt}, sizeof sizes[side]);
        }
        *sizes[1][i / 2] = *sizes[0][i / 2] + i % 2;
        CHECK(ask(wish, &info) == (i % 2 ? -FI_ENODATA : 0));
        if (i % 2 == 0) fi_freeinfo(info);
    }
}

static void an_answer_has_a_source_and_every_capability_that_was_asked_for(void) {
    struct fi_info *info, *wish = hints();
    char text[NAME];
    wish->caps = FI_RMA | FI_DIRECTED_RECV;
    OK(ask(wish, &info));
    CHECK((info->caps & (FI_RMA | FI_DIRECTED_RECV | FI_TAGGED | FI_ATOMIC)) == (FI_RMA | FI_DIRECTED_RECV));
    CHECK(info->src_addrlen == NAME && !strcmp(fi_av_straddr(a.av, info->src_addr, text, &(size_t){NAME}), "0.0.0.0:0"));
    fi_freeinfo(info);
}

/* Intel MPI starts so. */
static void version_zero_gets_an_answer(void) {
    struct fi_info *info;
    OK(fi_getinfo(0, NULL, NULL, 0, NULL, &info));
    fi_freeinfo(info);
    CHECK(fi_getinfo(FI_VERSION(1, 4), NULL, NULL, 0, NULL, &info) == -FI_ENODATA);
}

static void expect_open(struct fid_fabric *fabric, struct fid_domain *domain, struct end *found) {
    struct fi_info *info, *wish = hints();
    wish->fabric_attr->fabric = fabric, wish->domain_attr->domain = domain;
    CHECK(ask(wish, &info) == (found ? 0 : -FI_ENODATA));
    if (!found) return;
    CHECK(info->fabric_attr->fabric == found->fabric && info->domain_attr->domain == found->domain);
    fi_freeinfo(info);
}

static void open_with_threading(struct end *end, enum fi_threading threading) {
    struct fi_info *wish = hints();
    wish->domain_attr->threading = threading;
    OK(ask(wish, &end->info));
    open_described(end, FI_AV_TABLE);
}

static void open_fabrics_and_domains_are_matched_and_given_back(void) {
    struct end unlocked;
    expect_open(NULL, NULL, &a), expect_open(b.fabric, NULL, &b), expect_open(NULL, b.domain, &b);
    expect_open(a.fabric, b.domain, NULL), expect_open(&(struct fid_fabric){0}, NULL, NULL);
    open_with_threading(&unlocked, FI_THREAD_DOMAIN);
    expect_open(NULL, unlocked.domain, NULL);
    close_end(&unlocked);
    expect_open(unlocked.fabric, NULL, NULL);
}

static void each_direction_needs_a_queue(void) {
    for (int only_sends = 0; only_sends < 2; only_sends++) {
        struct fi_info *info, *wish = hints();
        struct fid_ep *ep;
        wish->caps = FI_TAGGED | (only_sends ? FI_SEND : 0);
        OK(ask(wish, &info) || fi_endpoint(a.domain, info, &ep, NULL) || fi_ep_bind(ep, &a.av->fid, 0));
        CHECK(fi_enable(ep) == -FI_ENOCQ);
        OK(fi_ep_bind(ep, &a.cq->fid, FI_SEND));
        CHECK(fi_enable(ep) == (only_sends ? 0 : -FI_ENOCQ));
        OK(fi_close(&ep->fid));
        fi_freeinfo(info);
    }
}

static atomic_bool is_done;

/* Makes the domain's tables move in memory, again and again. */
static void *churn(void *argument) {
    enum { QUEUES = 40, COPIES = 500 };
    static char names[COPIES][NAME];
    struct end *end = argument;
    struct fid_cq *queues[QUEUES];
    struct fid_ep *endpoints[QUEUES / 4];
    for (int i = 0; i < COPIES; i++) memcpy(names[i], b.name, NAME);
    for (int i = 0; i < QUEUES; i++) {
        OK(fi_cq_open(end->domain, &(struct fi_cq_attr){0}, &queues[i], NULL));
        OK(i % 4 ? 0 : fi_endpoint(end->domain, end->info, &endpoints[i / 4], NULL));
        CHECK(fi_av_insert(end->av, names, COPIES, NULL, 0, NULL) == COPIES);
    }
    for (int i = 0; i < QUEUES; i++) OK(fi_close(&queues[i]->fid) || (i % 4 ? 0 : fi_close(&endpoints[i / 4]->fid)));
    is_done = 1;
    return NULL;
}

static void control_calls_need_no_lock_of_the_programs(void) {
    struct end end;
    pthread_t other;
    open_with_threading(&end, FI_THREAD_DOMAIN);
    introduce(&end, end.name);
    OK(pthread_create(&other, NULL, churn, &end));
    for (int sent = 0, got; !is_done; sent++) {
        struct fi_cq_tagged_entry entry;
        OK(fi_trecv(end.ep, &got, sizeof got, NULL, end.peer, 1, 0, NULL));
        OK(fi_tinject(end.ep, &sent, sizeof sent, end.peer, 1));
        CHECK(fi_cq_sread(end.cq, &entry, 1, NULL, PATIENCE_MS) == 1 && got == sent);
    }
    OK(pthread_join(other, NULL));
    close_end(&end);
}

static int ask_at(const char *node, const char *service, uint64_t flags, struct fi_info **info) {
    struct fi_info *wish = hints();
    int status = fi_getinfo(FI_VERSION(1, 17), node, service, flags, wish, info);
    fi_freeinfo(wish);
    return status;
}

/* The test has a network of its own, so any port is free. */
static void a_node_and_a_service_lead_to_an_endpoint_for_whoever_has_the_key(void) {
    struct end server, client;
    struct fid_ep *second_server;
    struct fi_info *info;
    char found[NAME];
    fi_addr_t again;
    CHECK(ask_at("127.0.0.1", "no port", 0, &info) == -FI_ENODATA && ask_at("", "1", 0, &info) == -FI_ENODATA);
    setenv("SPINWIRE_KEY", "a key that only this test ever uses", 1);
    OK(ask_at("127.0.0.1", "7471", FI_SOURCE, &server.info) || ask_at("localhost", "7471", 0, &client.info));
    open_described(&server, FI_AV_TABLE), open_described(&client, FI_AV_TABLE);
    OK(strcmp(fi_av_straddr(client.av, client.info->dest_addr, found, &(size_t){NAME}), "localhost:7471"));
    CHECK(fi_endpoint(server.domain, server.info, &second_server, NULL) == -FI_EINVAL);
    expect_printed("7471", "in use");
    introduce(&client, client.info->dest_addr), introduce(&server, client.name);
    OK(fi_trecv(server.ep, incoming, 8, NULL, server.peer, 1, 0, &first) || fi_tinject(client.ep, "found", 6, client.peer, 1));
    expect(&server, &first, 0);
    OK(strcmp(incoming, "found"));
    CHECK(fi_av_insertsvc(client.av, "127.0.0.1", "7471", &again, 0, NULL) == 1);
    OK(fi_av_lookup(client.av, again, found, &(size_t){NAME}) || memcmp(found, server.name, NAME));
    setenv("SPINWIRE_KEY", "another key, which the server does not have", 1), setenv("SPINWIRE_PEER_TIMEOUT", "2s", 1);
    CHECK(fi_av_insertsvc(client.av, "127.0.0.1", "7471", &again, 0, NULL) == 0 && again == FI_ADDR_NOTAVAIL);
    expect_printed("7471", "key");
    unsetenv("SPINWIRE_KEY"), unsetenv("SPINWIRE_PEER_TIMEOUT");
    close_end(&client), close_end(&server);
}

static void ignore(int signal) { (void)signal; }

static void a_signal_ends_a_wait(void) {
    struct fi_cq_tagged_entry entry;
    OK(fi_cq_signal(a.cq));
    CHECK(fi_cq_sread(a.cq, &entry, 1, NULL, -1) == -FI_EAGAIN);
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 50000}, {0, 50000}}, NULL));
    CHECK(fi_cq_sread(a.cq, &entry, 1, NULL, -1) == -FI_EAGAIN);
    OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
}

/* Sleeps on the descriptor of a queue or a counter of b's, if it may. Says whether it did. */
static int doze(struct fid *object) {
    struct pollfd watched = {.events = POLLIN};
    int status = fi_trywait(b.fabric, &object, 1);
    OK(fi_control(object, FI_GETWAIT, &watched.fd));
    CHECK(status == -FI_EAGAIN || (status == 0 && poll(&watched, 1, PATIENCE_MS) == 1));
    return status == 0;
}

static void *send_slowly(void *unused) {
    for (int i = 0; i < 10; i++) OK(usleep(20000) || fi_tinject(a.ep, outgoing, 8, a.peer, i));
    return unused;
}

static void a_program_can_sleep_on_a_descriptor(void) {
    struct fi_cq_tagged_entry entry;
    pthread_t sender;
    int sleeps = 0;
    OK(fi_cntr_set(b.received, 0) || pthread_create(&sender, NULL, send_slowly, NULL));
    for (uint64_t i = 0; i < 10; i++) {
        OK(fi_trecv(b.ep, incoming, 8, NULL, b.peer, i, 0, NULL));
        while (i % 2 && fi_cntr_read(b.received) <= i) sleeps += doze(&b.received->fid);
        while (fi_cq_read(b.cq, &entry, 1) != 1) sleeps += doze(&b.cq->fid);
        CHECK(entry.tag == i);
    }
    OK(pthread_join(sender, NULL));
    CHECK(sleeps > 0);
}

/* Prepares for a sleep on `object`, and gives its descriptor once that is quiet. */
static struct pollfd armed(struct fid *object) {
    struct pollfd watched = {.events = POLLIN};
    OK(fi_control(object, FI_GETWAIT, &watched.fd));
    while (fi_trywait(b.fabric, &object, 1) || poll(&watched, 1, 0)) continue;
    return watched;
}

/* These calls might come from another thread, so each must make the descriptor readable at once. */
static void what_the_program_does_itself_ends_a_sleep(void) {
    struct fid *queue = &b.cq->fid;
    struct fid_cq *polled;
    deliver(20);
    struct pollfd watched = armed(queue);
    OK(fi_trecv(b.ep, incoming, 8, NULL, b.peer, 20, 0, &first));
    CHECK(poll(&watched, 1, 0) == 1);
    for (int i = 0; i < 3; i++) CHECK(fi_trywait(b.fabric, &queue, 1) == -FI_EAGAIN);
    expect(&b, &first, 0);
    watched = armed(queue);
    CHECK(fi_cq_signal(b.cq) == 0 && poll(&watched, 1, 0) == 1);
    CHECK(fi_trywait(b.fabric, &queue, 1) == -FI_EAGAIN);
    watched = armed(&b.received->fid);
    CHECK(fi_cntr_add(b.received, 1) == 0 && poll(&watched, 1, 0) == 1);
    OK(fi_cq_open(b.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_NONE}, &polled, NULL));
    CHECK(fi_control(&polled->fid, FI_GETWAIT, &watched.fd) == -FI_EINVAL);
    OK(fi_close(&polled->fid));
}

int main(void) {
    void (*const tests[])(void) = {
        refuses_what_it_does_not_offer,
        a_bad_setting_fails_the_domain,
        addresses_come_and_go,
        hinted_sizes_and_counts_are_met_or_refused,
        an_answer_has_a_source_and_every_capability_that_was_asked_for,
        version_zero_gets_an_answer,
        open_fabrics_and_domains_are_matched_and_given_back,
        each_direction_needs_a_queue,
        control_calls_need_no_lock_of_the_programs,
        a_node_and_a_service_lead_to_an_endpoint_for_whoever_has_the_key,
        a_signal_ends_a_wait,
        a_program_can_sleep_on_a_descriptor,
        what_the_program_does_itself_ends_a_sleep,
    };
    return run(tests, sizeof tests / sizeof *tests, 0);
}
