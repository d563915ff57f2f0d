/* The provider's calls for remote memory: registration, reads, writes and atomics. */
#include "ends.h"

#include <rdma/fi_atomic.h>

enum { REMOTE = FI_REMOTE_READ | FI_REMOTE_WRITE };
static const uint64_t KEY = 1ull << 63 | 5;

/* With a counter for each of FI_READ, FI_WRITE, FI_REMOTE_READ and FI_REMOTE_WRITE. */
static struct side {
    struct end end;
    struct fid_cntr *counters[4];
} origin, target;

enum { READS, WRITES, REMOTE_READS, REMOTE_WRITES };

static struct fid_mr *expose(void *start, size_t len, uint64_t access, uint64_t key) {
    struct fid_mr *region;
    OK(fi_mr_reg(target.end.domain, start, len, access, 0, key, 0, &region, NULL));
    CHECK(fi_mr_key(region) == key);
    return region;
}

static void open_endpoint(struct side *side) {
    struct end *end = &side->end;
    OK(fi_endpoint(end->domain, end->info, &end->ep, NULL) || fi_ep_bind(end->ep, &end->av->fid, 0));
    OK(fi_ep_bind(end->ep, &end->cq->fid, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION));
    const uint64_t flags[] = {FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE};
    for (int i = 0; i < 4; i++) OK(fi_ep_bind(end->ep, &side->counters[i]->fid, flags[i]));
    OK(fi_enable(end->ep) || fi_getname(&end->ep->fid, end->name, &(size_t){NAME}));
}

static void open_side(struct side *side) {
    struct fi_info *wish = hints();
    wish->caps = FI_RMA | FI_ATOMIC | FI_RMA_EVENT | FI_TAGGED;
    wish->tx_attr->msg_order = FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_ATOMIC_RAW;
    wish->domain_attr->data_progress = FI_PROGRESS_AUTO;
    wish->domain_attr->threading = FI_THREAD_DOMAIN;
    OK(ask(wish, &side->end.info));
    CHECK(side->end.info->mode == 0 && side->end.info->domain_attr->mr_mode == 0);
    open_described(&side->end, FI_AV_TABLE);
    OK(fi_close(&side->end.ep->fid));
    for (int i = 0; i < 4; i++)
        OK(fi_cntr_open(side->end.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &side->counters[i], NULL));
    open_endpoint(side);
}

/* The origin's next entry. The target is polled meanwhile, which only makes that quicker. */
static struct fi_cq_err_entry await(void *context, int err) {
    for (int i = 0; i < 1000 && fi_cq_read(origin.end.cq, NULL, 0) == -FI_EAGAIN; i++) fi_cq_read(target.end.cq, NULL, 0);
    return expect(&origin.end, context, err);
}

/* Checks a counter, and sets it back to zero. */
static void expect_count(struct side *side, int which, uint64_t successes, uint64_t errors) {
    struct fid_cntr *counter = side->counters[which];
    OK(fi_cntr_wait(counter, successes, PATIENCE_MS));
    CHECK(fi_cntr_read(counter) == successes && fi_cntr_readerr(counter) == errors);
    OK(fi_cntr_set(counter, 0) || fi_cntr_seterr(counter, 0));
}

static void expect_counts(uint64_t reads, uint64_t writes) {
    expect_count(&origin, READS, reads, 0), expect_count(&origin, WRITES, writes, 0);
}

#define EP origin.end.ep
#define PEER origin.end.peer

static void it_needs_no_modes(void) {
    open_side(&origin), open_side(&target);
    introduce(&origin.end, target.end.name);
}

static void reads_and_writes_of_any_size_are_counted_at_both_ends(void) {
    static char window[LARGE];
    struct fid_mr *region = expose(window, LARGE, REMOTE, KEY);
    for (size_t len = 1; len < LARGE; len *= 100) {
        struct iovec from[] = {{outgoing, len / 2}, {outgoing + len / 2, len - len / 2}};
        struct iovec to[] = {{incoming, len / 3}, {incoming + len / 3, len - len / 3}};
        memset(window, 0, LARGE), memset(incoming, 0, LARGE);
        OK(fi_writev(EP, from, NULL, 2, PEER, 3, KEY, &first) || fi_readv(EP, to, NULL, 2, PEER, 3, KEY, &second));
        CHECK(await(&first, 0).flags == (FI_RMA | FI_WRITE) && !memcmp(window + 3, outgoing, len));
        CHECK(await(&second, 0).flags == (FI_RMA | FI_READ) && !memcmp(incoming, outgoing, len));
        CHECK(window[2] == 0 && window[3 + len] == 0 && incoming[len] == 0);
        OK(fi_write(EP, outgoing + 1, len, NULL, PEER, 0, KEY, &first) || fi_read(EP, incoming, len, NULL, PEER, 0, KEY, &second));
        await(&first, 0), await(&second, 0);
        OK(memcmp(incoming, outgoing + 1, len));
    }
    expect_counts(8, 8);
    expect_count(&target, REMOTE_READS, 8, 0), expect_count(&target, REMOTE_WRITES, 8, 0);
    OK(fi_close(&region->fid));
}

/* MPICH's flush trusts that. The target does not poll. */
static void an_inject_counts_once_when_it_has_taken_effect(void) {
    uint64_t window[2] = {0};
    struct fid_mr *region = expose(window, sizeof window, REMOTE, 0);
    for (uint64_t i = 1, operand; i <= 3; i++) {
        struct fi_msg_rma unseen = {&(struct iovec){&operand, 8}, NULL, 1, PEER, &(struct fi_rma_iov){0, 8, 0}, 1, NULL, 0};
        operand = i;
        OK(i % 2 ? fi_inject_write(EP, &operand, 8, PEER, 0, 0) : fi_writemsg(EP, &unseen, FI_INJECT));
        OK(fi_inject_atomic(EP, &operand, 1, PEER, 8, 0, FI_UINT64, FI_SUM));
        operand = 99;
        expect_counts(0, 2);
        CHECK(window[0] == i && window[1] == i * (i + 1) / 2);
    }
    expect_nothing(&origin.end);
    CHECK(fi_inject_write(EP, outgoing, origin.end.info->tx_attr->inject_size + 1, PEER, 0, 0) == -FI_EMSGSIZE);
    OK(fi_close(&region->fid));
    expect_count(&target, REMOTE_WRITES, 6, 0);
}

static void data_makes_an_entry_at_the_target_and_a_region_can_have_its_own_counter(void) {
    uint64_t window[2] = {0}, one = 1;
    struct fid_mr *counted = expose(window, 8, REMOTE, 1), *other = expose(window + 1, 8, REMOTE, 2);
    struct fid_cntr *own;
    OK(fi_cntr_open(target.end.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &own, NULL));
    OK(fi_mr_bind(counted, &own->fid, FI_REMOTE_WRITE) || fi_mr_enable(counted));
    OK(fi_inject_writedata(EP, &one, 8, 0xfedcba98765432, PEER, 0, 2));
    struct fi_msg_atomic add = {&(struct fi_ioc){&one, 1}, NULL, 1, PEER, &(struct fi_rma_ioc){0, 1, 1}, 1, FI_UINT64, FI_SUM, NULL, 7};
    OK(fi_atomicmsg(EP, &add, FI_REMOTE_CQ_DATA));
    expect_counts(0, 2);
    struct fi_cq_err_entry entry = expect(&target.end, NULL, 0);
    CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && entry.data == 0xfedcba98765432 && entry.len == 8);
    entry = expect(&target.end, NULL, 0);
    CHECK(entry.flags == (FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && entry.data == 7 && window[0] == 1);
    CHECK(fi_cntr_read(own) == 1 && fi_close(&own->fid) == -FI_EBUSY);
    expect_count(&target, REMOTE_WRITES, 2, 0);
    OK(fi_close(&counted->fid) || fi_close(&other->fid) || fi_close(&own->fid));
}

static void expect_denial(int err, const char *words) {
    struct fi_cq_err_entry entry = await(&first, err);
    CHECK(strstr(fi_cq_strerror(origin.end.cq, entry.prov_errno, entry.err_data, NULL, 0), words));
    expect_printed("denied", words);
}

static void a_wrong_key_range_or_right_is_an_error_entry(void) {
    uint64_t window[2] = {0}, one = 1;
    struct fid_mr *readable = expose(window, 16, FI_REMOTE_READ, 1), *writable = expose(window, 16, FI_REMOTE_WRITE, 2);
    struct fid_mr *local = expose(window, 16, FI_SEND | FI_RECV | FI_READ | FI_WRITE, 3);
    OK(fi_write(EP, &one, 8, NULL, PEER, 0, 1, &first)), expect_denial(FI_EACCES, "does not allow");
    OK(fi_read(EP, &one, 8, NULL, PEER, 0, 2, &first)), expect_denial(FI_EACCES, "does not allow");
    OK(fi_atomic(EP, &one, 1, NULL, PEER, 8, 1, FI_UINT64, FI_SUM, &first)), expect_denial(FI_EACCES, "does not allow");
    OK(fi_write(EP, &one, 8, NULL, PEER, 9, 2, &first)), expect_denial(FI_EACCES, "past the end");
    OK(fi_write(EP, &one, 8, NULL, PEER, 0, 3, &first)), expect_denial(FI_EACCES, "no region");
    OK(fi_atomic(EP, &one, 1, NULL, PEER, 4, 2, FI_UINT64, FI_SUM, &first)), expect_denial(FI_EINVAL, "multiple");
    OK(fi_close(&readable->fid) || fi_close(&writable->fid) || fi_close(&local->fid));
    OK(fi_write(EP, &one, 8, NULL, PEER, 0, 2, &first)), expect_denial(FI_EACCES, "deregistered");
    CHECK(window[0] == 0 && window[1] == 0 && one == 1);
    expect_count(&origin, READS, 0, 1), expect_count(&origin, WRITES, 0, 6), expect_count(&target, REMOTE_WRITES, 0, 0);
}

static void what_cannot_be_registered_is_refused(void) {
    struct fid_domain *domain = target.end.domain;
    struct fid_mr *empty = expose(NULL, 0, REMOTE, KEY), *region;
    struct iovec two[] = {{incoming, 8}, {outgoing, 8}};
    CHECK(fi_mr_reg(domain, incoming, 8, REMOTE, 0, KEY, 0, &region, NULL) == -FI_ENOKEY);
    CHECK(fi_mr_reg(domain, NULL, UINTPTR_MAX, REMOTE, 0, 1, 0, &region, NULL) == -FI_EINVAL);
    CHECK(fi_mr_regv(domain, two, 2, REMOTE, 0, 1, 0, &region, NULL) == -FI_EINVAL);
    CHECK(fi_mr_reg(domain, incoming, 8, REMOTE, 0, 1, FI_RMA_PMEM, &region, NULL) == -FI_EBADFLAGS);
    OK(fi_close(&empty->fid));
    OK(fi_mr_regattr(domain, &(struct fi_mr_attr){.mr_iov = two, .iov_count = 1, .access = REMOTE, .requested_key = KEY}, 0, &region));
    OK(fi_close(&region->fid));
}

static void each_atomic_that_is_valid_gives_its_result(void) {
    const int32_t results[][2] = {{FI_MIN, -6}, {FI_MAX, 12},   {FI_SUM, 6},          {FI_BOR, -2},          {FI_BAND, 8},
                                  {FI_BXOR, -10}, {FI_ATOMIC_READ, 12}, {FI_ATOMIC_WRITE, -6}, {FI_CSWAP, -6}, {FI_MSWAP, 8}};
    int32_t window[2], operands[] = {-6, -6}, seconds[] = {12, 12}, old[2];
    struct fid_mr *region = expose(window, sizeof window, REMOTE, KEY);
    size_t count, valid = 0, known = sizeof results / sizeof *results;
    for (size_t i = 0; i < known; i++) {
        struct fi_ioc from[] = {{operands, 1}, {operands + 1, 1}}, to[] = {{old, 1}, {old + 1, 1}};
        enum fi_op op = results[i][0];
        window[0] = window[1] = 12, old[0] = old[1] = 0;
        OK(op < FI_CSWAP ? fi_fetch_atomicv(EP, from, NULL, 2, to, NULL, 2, PEER, 0, KEY, FI_INT32, op, &first)
                         : fi_compare_atomic(EP, operands, 2, NULL, seconds, NULL, old, NULL, PEER, 0, KEY, FI_INT32, op, &first));
        CHECK(await(&first, 0).flags == (FI_ATOMIC | FI_READ));
        CHECK(old[0] == 12 && old[1] == 12 && window[0] == results[i][1] && window[1] == results[i][1]);
    }
    for (enum fi_op op = FI_MIN; op <= FI_MSWAP; op++)
        valid += !fi_fetch_atomicvalid(EP, FI_INT32, op, &count) + !fi_compare_atomicvalid(EP, FI_INT32, op, &count);
    CHECK(valid == known);
    expect_counts(known, 0);
    expect_count(&target, REMOTE_READS, 1, 0), expect_count(&target, REMOTE_WRITES, known - 1, 0);
    OK(fi_close(&region->fid));
}

static void an_atomic_that_is_not_valid_is_refused_at_once(void) {
    struct fi_atomic_attr limits;
    size_t count;
    OK(fi_query_atomic(origin.end.domain, FI_DOUBLE, FI_SUM, &limits, FI_FETCH_ATOMIC) || fi_atomicvalid(EP, FI_DOUBLE, FI_SUM, &count));
    CHECK(limits.size == 8 && limits.count == count);
    CHECK(fi_atomic(EP, outgoing, count + 1, NULL, PEER, 0, KEY, FI_DOUBLE, FI_SUM, NULL) == -FI_EMSGSIZE);
    CHECK(fi_atomic(EP, outgoing, 1, NULL, PEER, 0, KEY, FI_DOUBLE, FI_BOR, NULL) == -FI_EOPNOTSUPP);
    CHECK(fi_atomicvalid(EP, FI_INT8, FI_SUM, &count) == -FI_EOPNOTSUPP);
    CHECK(fi_atomicvalid(EP, FI_INT32, FI_ATOMIC_READ, &count) == -FI_EOPNOTSUPP);
}

static _Atomic int has_added;

static void *register_often(void *unused) {
    for (uint64_t key = 100; !has_added; key++) {
        struct fid_mr *regions[20];
        for (int i = 0; i < 20; i++) regions[i] = expose(incoming, 8, REMOTE, key << 8 | i);
        for (int i = 0; i < 20; i++) OK(fi_close(&regions[i]->fid));
        sched_yield();
    }
    return unused;
}

/* As MPICH does, though it asks for FI_THREAD_DOMAIN. */
static void another_thread_may_register_without_a_lock(void) {
    uint64_t window = 0, one = 1, added = 0;
    struct fid_mr *region = expose(&window, 8, REMOTE, KEY);
    pthread_t other;
    OK(pthread_create(&other, NULL, register_often, NULL));
    for (; added < 100; added++) {
        OK(fi_atomic(EP, &one, 1, NULL, PEER, 0, KEY, FI_UINT64, FI_SUM, &first));
        CHECK(await(&first, 0).flags == (FI_ATOMIC | FI_WRITE));
    }
    has_added = 1;
    OK(pthread_join(other, NULL) || fi_close(&region->fid));
    CHECK(window == added);
    expect_counts(0, added);
}

static void a_region_outlives_an_endpoint_and_serves_the_next(void) {
    char window[8] = "";
    struct fid_mr *region = expose(window, 8, REMOTE, KEY);
    OK(fi_close(&target.end.ep->fid));
    open_endpoint(&target);
    introduce(&origin.end, target.end.name);
    OK(fi_write(EP, "again", 6, NULL, PEER, 0, KEY, &first));
    await(&first, 0);
    OK(strcmp(window, "again") || fi_close(&region->fid));
    expect_counts(0, 1);
}

static void accesses_to_a_dead_peer_fail(void) {
    introduce(&origin.end, victims[0].name);
    OK(fi_tsendmsg(EP, message(&origin.end, outgoing, 8, 8, &third), FI_COMPLETION | FI_DELIVERY_COMPLETE));
    await(&third, 0);
    signal_victim(&victims[0], SIGSTOP);
    OK(fi_read(EP, incoming, 8, NULL, PEER, 0, KEY, &first) || fi_inject_write(EP, outgoing, 8, PEER, 0, KEY));
    signal_victim(&victims[0], SIGKILL);
    await(&first, FI_EHOSTUNREACH), await(NULL, FI_EHOSTUNREACH);
    OK(fi_write(EP, outgoing, 8, NULL, PEER, 0, KEY, &second));
    await(&second, FI_EHOSTUNREACH);
    expect_printed(victims[0].pid_text, "is dead");
    expect_count(&origin, READS, 0, 1), expect_count(&origin, WRITES, 0, 2);
}

static void a_bound_counter_cannot_be_closed(void) {
    for (struct side *side = &origin; side; side = side == &origin ? &target : NULL) {
        for (int i = 0; i < 4; i++) CHECK(fi_close(&side->counters[i]->fid) == -FI_EBUSY);
        OK(fi_close(&side->end.ep->fid));
        for (int i = 0; i < 4; i++) OK(fi_close(&side->counters[i]->fid));
        close_all_but_endpoint(&side->end);
    }
}

int main(void) {
    void (*const tests[])(void) = {
        it_needs_no_modes,
        reads_and_writes_of_any_size_are_counted_at_both_ends,
        an_inject_counts_once_when_it_has_taken_effect,
        data_makes_an_entry_at_the_target_and_a_region_can_have_its_own_counter,
        a_wrong_key_range_or_right_is_an_error_entry,
        what_cannot_be_registered_is_refused,
        each_atomic_that_is_valid_gives_its_result,
        an_atomic_that_is_not_valid_is_refused_at_once,
        another_thread_may_register_without_a_lock,
        a_region_outlives_an_endpoint_and_serves_the_next,
        accesses_to_a_dead_peer_fail,
        a_bound_counter_cannot_be_closed,
    };
    return run(tests, sizeof tests / sizeof *tests, 1);
}
