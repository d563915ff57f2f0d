/* The provider's calls for messages, one by one: above all those that no MPI makes, and those that must fail. */
#include "ends.h"

#include <link.h>

static void kinds_stay_apart_and_data_is_flagged(void) {
    OK(fi_trecv(b.ep, incoming, 8, NULL, FI_ADDR_UNSPEC, 0, ~0ull, &first));
    OK(fi_recv(b.ep, incoming + 8, 8, NULL, b.peer, &second));
    OK(fi_injectdata(a.ep, outgoing, 3, 0, a.peer));
    struct fi_cq_err_entry entry = expect(&b, &second, 0);
    CHECK(entry.flags == (FI_RECV | FI_MSG | FI_REMOTE_CQ_DATA) && entry.len == 3 && entry.data == 0);
    OK(fi_tinject(a.ep, outgoing, 4, a.peer, ~1ull));
    entry = expect(&b, &first, 0);
    CHECK(entry.flags == (FI_RECV | FI_TAGGED) && entry.len == 4 && entry.tag == ~1ull);
    OK(fi_tsenddata(a.ep, outgoing, 0, NULL, 0xfedcba98765432, a.peer, 2, &third));
    CHECK(expect(&a, &third, 0).flags == (FI_SEND | FI_TAGGED));
    OK(fi_trecv(b.ep, NULL, 0, NULL, b.peer, 2, 0, &first));
    CHECK(expect(&b, &first, 0).data == 0xfedcba98765432);
}

static void pieces_are_gathered_scattered_and_truncated(void) {
    for (size_t len = 100; len < LARGE; len *= 100) {
        struct iovec from[] = {{outgoing, 7}, {outgoing + 7, len - 7}};
        struct iovec to[] = {{incoming, 50}, {NULL, 0}, {incoming + 50, len - 60}};
        memset(incoming, 0, LARGE);
        OK(fi_trecvv(b.ep, to, NULL, 3, b.peer, 3, 0, &first));
        OK(fi_tsendv(a.ep, from, NULL, 2, a.peer, 3, &second));
        struct fi_cq_err_entry entry = expect(&b, &first, FI_ETRUNC);
        CHECK(entry.len == len - 10 && entry.olen == 10 && entry.tag == 3);
        CHECK(!memcmp(incoming, outgoing, len - 10) && incoming[len - 10] == 0);
        expect(&a, &second, 0);
    }
}

static void peeks_claim_and_discard(void) {
    const uint64_t peek = FI_PEEK | FI_COMPLETION;
    deliver(4), deliver(4), deliver(4);
    OK(fi_trecvmsg(b.ep, message(&b, NULL, 0, 4, &first), peek));
    CHECK(expect(&b, &first, 0).len == 8);
    OK(fi_trecvmsg(b.ep, message(&b, NULL, 0, 4, &first), peek | FI_CLAIM));
    expect(&b, &first, 0);
    OK(fi_trecvmsg(b.ep, message(&b, NULL, 0, 4, &second), peek | FI_CLAIM));
    expect(&b, &second, 0);
    OK(fi_trecvmsg(b.ep, message(&b, NULL, 0, 4, &third), peek | FI_DISCARD));
    CHECK(expect(&b, &third, 0).len == 8);
    OK(fi_trecvmsg(b.ep, message(&b, NULL, 0, 4, &third), peek));
    /* As fabtests' own test of peeks may leave them. */
    struct fi_cq_err_entry unset = {.err_data = (void *)8, .err_data_size = 100};
    CHECK(fi_cq_read(b.cq, &unset, 1) == -FI_EAVAIL && fi_cq_readerr(b.cq, &unset, 0) == 1);
    CHECK(unset.err == FI_ENOMSG && unset.op_context == &third && unset.err_data_size == 0);
    memset(incoming, 0, 8);
    OK(fi_trecvmsg(b.ep, message(&b, incoming, 8, 4, &second), FI_CLAIM | FI_DISCARD | FI_COMPLETION));
    expect(&b, &second, 0);
    CHECK(incoming[0] == 0);
    OK(fi_trecvmsg(b.ep, message(&b, incoming, 8, 4, &first), FI_CLAIM | FI_COMPLETION));
    expect(&b, &first, 0);
    OK(memcmp(incoming, outgoing, 8));
}

static void a_cancelled_receive_takes_nothing(void) {
    OK(fi_trecv(b.ep, incoming, 8, NULL, b.peer, 5, 0, &first));
    OK(fi_trecv(b.ep, incoming, 8, NULL, b.peer, 5, 0, &second));
    OK(fi_cancel(&b.ep->fid, &first));
    expect(&b, &first, FI_ECANCELED);
    deliver(5);
    OK(fi_cancel(&b.ep->fid, &second));
    expect(&b, &second, 0);
    expect_nothing(&b);
}

static void any_context_comes_back(void) {
    void *const contexts[] = {NULL, (void *)((1ull << 48) - 1), (void *)(1ull << 48), (void *)~0ull};
    for (int i = 0; i < 4; i++) {
        OK(fi_trecv(b.ep, incoming, 8, NULL, b.peer, 5, 0, contexts[i]));
        OK(fi_cancel(&b.ep->fid, contexts[i]));
        expect(&b, contexts[i], FI_ECANCELED);
        OK(fi_trecv(b.ep, incoming, 8, NULL, b.peer, 5, 0, contexts[i]));
        OK(fi_tsend(a.ep, outgoing, 8, NULL, a.peer, 5, contexts[i]));
        CHECK(expect(&a, contexts[i], 0).flags == (FI_SEND | FI_TAGGED));
        CHECK(expect(&b, contexts[i], 0).len == 8);
    }
}

static void post_multi(char *start, size_t len, void *context) {
    struct fi_msg buffer = {&(struct iovec){start, len}, NULL, 1, FI_ADDR_UNSPEC, context, 0};
    OK(fi_recvmsg(b.ep, &buffer, FI_MULTI_RECV | FI_COMPLETION));
}

static void expect_part(void *context, char *start, size_t len) {
    struct fi_cq_err_entry entry = expect(&b, context, 0);
    CHECK(entry.flags == (FI_RECV | FI_MSG) && entry.buf == start && entry.len == len);
    OK(memcmp(start, outgoing, len));
}

static void one_buffer_takes_many_messages(void) {
    size_t least = 100;
    char *next = incoming + 200000;
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, sizeof least));
    memset(incoming, 0, LARGE);
    OK(fi_inject(a.ep, outgoing, 30, a.peer));
    post_multi(incoming, 100100, &first);
    post_multi(next, 500, &second);
    OK(fi_recv(b.ep, next + 500, 500, NULL, FI_ADDR_UNSPEC, &third));
    expect_part(&first, incoming, 30);
    OK(fi_send(a.ep, outgoing, 100000, NULL, a.peer, &first));
    expect_part(&first, incoming + 30, 100000);
    CHECK(expect(&b, &first, 0).flags == FI_MULTI_RECV);
    expect(&a, &first, 0);
    /* What does not fit in the rest of a buffer goes whole to the next receive. */
    OK(fi_inject(a.ep, outgoing, 300, a.peer));
    expect_part(&second, next, 300);
    OK(fi_inject(a.ep, outgoing, 300, a.peer));
    struct fi_cq_tagged_entry two[2];
    for (int i = 0; i < 2; i++) CHECK(fi_cq_sread(b.cq, &two[i], 1, NULL, PATIENCE_MS) == 1);
    int plain = two[1].op_context == &third;
    CHECK(two[plain].op_context == &third && two[plain].len == 300);
    CHECK(two[!plain].op_context == &second && two[!plain].flags == FI_MULTI_RECV);
    post_multi(incoming, 500, &first);
    OK(fi_cancel(&b.ep->fid, &first));
    expect(&b, &first, FI_ECANCELED);
}

static void a_multi_receive_is_read_no_later_than_a_tagged_message_behind_it(void) {
    struct fi_cq_tagged_entry entries[4];
    post_multi(incoming, 500, &first);
    OK(fi_trecv(b.ep, incoming + 500, 8, NULL, b.peer, 6, 0, &second) || fi_inject(a.ep, outgoing, 30, a.peer));
    /* Only the control thread drives b meanwhile, so one poll finds both. */
    OK(fi_tsendmsg(a.ep, message(&a, outgoing, 8, 6, &third), FI_COMPLETION | FI_DELIVERY_COMPLETE));
    CHECK(fi_cq_sread(a.cq, entries, 1, NULL, PATIENCE_MS) == 1);
    CHECK(fi_cq_read(b.cq, entries, 4) == 2);
    OK(fi_cancel(&b.ep->fid, &first));
    expect(&b, &first, FI_ECANCELED);
}

static void match_complete_waits_for_the_receive(void) {
    char bytes[] = "copied";
    OK(fi_tsendmsg(a.ep, message(&a, bytes, 7, 6, &first), FI_COMPLETION | FI_MATCH_COMPLETE | FI_INJECT));
    bytes[0] = 0;
    expect_nothing(&b);
    expect_nothing(&a);
    OK(fi_trecv(b.ep, incoming, 8, NULL, b.peer, 6, 0, &second));
    expect(&a, &first, 0);
    expect(&b, &second, 0);
    OK(strcmp(incoming, "copied"));
}

static void counters_count_what_has_no_entry(void) {
    OK(fi_cntr_set(a.sent, 0) || fi_cntr_set(b.received, 10) || fi_cntr_seterr(b.received, 0));
    for (int i = 0; i < 2; i++) OK(fi_trecvmsg(b.ep, message(&b, incoming, 8, 7, &first), 0));
    OK(fi_tinject(a.ep, outgoing, 8, a.peer, 7));
    OK(fi_tsendmsg(a.ep, message(&a, outgoing, 8, 7, &first), 0));
    OK(fi_cntr_wait(a.sent, 2, PATIENCE_MS) || fi_cntr_wait(b.received, 12, PATIENCE_MS));
    CHECK(fi_cntr_wait(b.received, 13, 10) == -FI_ETIMEDOUT);
    expect_nothing(&a);
    expect_nothing(&b);
    OK(fi_trecvmsg(b.ep, message(&b, incoming, 1, 7, &second), 0));
    OK(fi_tinject(a.ep, outgoing, 8, a.peer, 7));
    CHECK(fi_cntr_wait(b.received, 13, PATIENCE_MS) == -FI_EAVAIL);
    CHECK(fi_cntr_read(b.received) == 12 && fi_cntr_readerr(b.received) == 1);
    expect(&b, &second, FI_ETRUNC);
}

/* Waiting on a counter makes entries and reads none. Every thousandth is an error. */
static void queues_grow_past_their_size(void) {
    const uintptr_t count = 5000 * QUEUE;
    OK(fi_cntr_set(a.sent, 0) || fi_cntr_set(b.received, 0) || fi_cntr_seterr(b.received, 0));
    for (uintptr_t i = 1; i <= count; i++) {
        OK(fi_trecv(b.ep, incoming, i % 1000 ? 8 : 1, NULL, b.peer, 11, 0, (void *)i));
        OK(fi_tsend(a.ep, outgoing, 8, NULL, a.peer, 11, (void *)i));
        while (fi_cntr_read(a.sent) < i || fi_cntr_read(b.received) + fi_cntr_readerr(b.received) < i) continue;
    }
    for (uintptr_t i = 1; i <= count; i++) expect(&a, (void *)i, 0), expect(&b, (void *)i, i % 1000 ? 0 : FI_ETRUNC);
    expect_nothing(&a);
    expect_nothing(&b);
}

static void *stream(void *numbers) {
    uint64_t tag = (uintptr_t)numbers;
    for (int i = 0; i < EACH; i++) {
        ssize_t status;
        OK(fi_trecv(b.ep, (int *)numbers + i, sizeof i, NULL, b.peer, tag, 0, numbers));
        while ((status = fi_tinject(a.ep, &i, sizeof i, a.peer, tag)) == -FI_EAGAIN) fi_cq_read(a.cq, NULL, 0);
        OK(status);
    }
    for (int i = 0; i < EACH; i++) {
        struct fi_cq_tagged_entry entry;
        CHECK(fi_cq_sread(b.cq, &entry, 1, NULL, PATIENCE_MS) == 1);
    }
    return NULL;
}

static void threads_share_an_endpoint(void) {
    static int numbers[THREADS][EACH];
    pthread_t threads[THREADS];
    CHECK(a.info->domain_attr->threading == FI_THREAD_SAFE);
    for (int i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, stream, numbers[i]));
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    for (int i = 0; i < THREADS * EACH; i++) CHECK(numbers[i / EACH][i % EACH] == i % EACH);
}

/* Posts a multi-receive that names the peer, and a plain receive behind it. */
static void post_multi_and_plain(struct end *end, void *multi, void *plain) {
    struct fi_msg buffer = {&(struct iovec){incoming, 500}, NULL, 1, end->peer, multi, 0};
    OK(fi_recvmsg(end->ep, &buffer, FI_MULTI_RECV | FI_COMPLETION));
    OK(fi_recv(end->ep, incoming, 8, NULL, end->peer, plain));
}

/* Sends what nobody will match, so that it ends only with the connection. */
static void expect_send_to_fail(struct end *end, int err) {
    OK(fi_tsendmsg(end->ep, message(end, outgoing, 8, 99, &third), FI_COMPLETION | FI_MATCH_COMPLETE));
    expect(end, &third, err);
}

/* Posts more receives that name a peer which has closed, and cancels them and those with contexts 1 to 3. */
static void expect_receives_to_wait(struct end *end) {
    OK(fi_trecv(end->ep, incoming, 8, NULL, end->peer, 9, 0, (void *)4));
    post_multi_and_plain(end, (void *)5, (void *)6);
    OK(fi_trecvmsg(end->ep, message(end, NULL, 0, 9, &first), FI_PEEK | FI_COMPLETION));
    expect(end, &first, FI_ENOMSG);
    expect_nothing(end);
    for (uintptr_t context = 1; context <= 6; context++) {
        OK(fi_cancel(&end->ep->fid, (void *)context));
        expect(end, (void *)context, FI_ECANCELED);
        expect_nothing(end);
    }
}

static void receives_outlive_a_peer_that_closes(void) {
    struct end stays, leaves;
    open_end(&stays, FI_AV_TABLE), open_end(&leaves, FI_AV_TABLE);
    introduce(&stays, leaves.name), introduce(&leaves, stays.name);
    OK(fi_tsendmsg(leaves.ep, message(&leaves, "last", 5, 10, &first), FI_COMPLETION | FI_DELIVERY_COMPLETE));
    expect(&leaves, &first, 0);
    OK(fi_trecv(stays.ep, incoming, 8, NULL, stays.peer, 9, 0, (void *)1));
    post_multi_and_plain(&stays, (void *)2, (void *)3);
    close_end(&leaves);
    expect_nothing(&stays);
    expect_printed(NULL, NULL);
    expect_send_to_fail(&stays, FI_ECONNRESET);
    expect_printed("peer", "closed");
    expect_receives_to_wait(&stays);
    OK(fi_trecv(stays.ep, incoming, 8, NULL, stays.peer, 10, 0, &first));
    expect(&stays, &first, 0);
    OK(strcmp(incoming, "last"));
    close_end(&stays);
}

/* The sender polls only at the end, so it learns of the delivery and of the close together. */
static void a_close_fails_what_came_too_late_and_nothing_else(void) {
    for (int injects = 0; injects < 2; injects++) {
        const uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        struct fi_cq_tagged_entry entry;
        struct end stays, leaves;
        open_end(&stays, FI_AV_TABLE), open_end(&leaves, FI_AV_TABLE);
        introduce(&stays, leaves.name);
        OK(fi_tsendmsg(stays.ep, message(&stays, outgoing, 8, 9, &first), flags));
        expect(&stays, &first, 0);
        OK(fi_tsendmsg(stays.ep, message(&stays, outgoing, 8, 10, &first), flags));
        OK(fi_trecv(leaves.ep, incoming, 8, NULL, FI_ADDR_UNSPEC, 10, 0, &first));
        CHECK(fi_cq_sread(leaves.cq, &entry, 1, NULL, PATIENCE_MS) == 1);
        OK(fi_close(&leaves.ep->fid));
        ssize_t status = injects ? fi_tinject(stays.ep, outgoing, 8, stays.peer, 10)
                                 : fi_tsendmsg(stays.ep, message(&stays, outgoing, 8, 10, &second), flags);
        CHECK(status == 0 || (injects && status == -FI_ECONNRESET));
        int delivered = 0, lost = status != 0;
        while (delivered + lost < 2) {
            struct fi_cq_err_entry error = {0};
            ssize_t count = fi_cq_sread(stays.cq, &entry, 1, NULL, PATIENCE_MS);
            CHECK(count == 1 ? entry.op_context == &first : fi_cq_readerr(stays.cq, &error, 0) == 1);
            CHECK(count == 1 || (error.err == FI_ECONNRESET && error.op_context == (injects ? NULL : &second)));
            ++*(count == 1 ? &delivered : &lost);
        }
        CHECK(delivered == 1);
        expect_printed("peer", "closed");
        close_end(&stays), close_all_but_endpoint(&leaves);
    }
}

static void receives_outlive_a_peer_that_closed_before_any_contact(void) {
    for (int keeps_domain = 0; keeps_domain < 2; keeps_domain++) {
        struct end stays, leaves;
        struct fid_ep *sibling;
        open_end(&stays, FI_AV_TABLE), open_end(&leaves, FI_AV_TABLE);
        if (keeps_domain) {
            OK(fi_endpoint(leaves.domain, leaves.info, &sibling, NULL));
            OK(fi_getname(&sibling->fid, leaves.name, &(size_t){NAME}));
        }
        introduce(&stays, leaves.name);
        keeps_domain ? OK(fi_close(&sibling->fid)) : close_end(&leaves);
        OK(fi_trecv(stays.ep, incoming, 8, NULL, stays.peer, 9, 0, (void *)1));
        post_multi_and_plain(&stays, (void *)2, (void *)3);
        expect_send_to_fail(&stays, FI_EHOSTUNREACH);
        expect_printed("peer", "");
        expect_receives_to_wait(&stays);
        close_end(&stays);
        if (keeps_domain) close_end(&leaves);
    }
}

/* Each sender has left before the next starts, so later ones take the place that it had in the worker. */
static void an_address_inserted_after_its_peer_left_finds_its_messages(void) {
    enum { SENDERS = 20 };
    struct end stays, leaves[SENDERS];
    open_end(&stays, FI_AV_TABLE);
    for (int i = 0; i < SENDERS; i++) {
        open_end(&leaves[i], FI_AV_TABLE);
        introduce(&leaves[i], stays.name);
        OK(i % 2 ? fi_inject(leaves[i].ep, &i, sizeof i, leaves[i].peer)
                 : fi_tinject(leaves[i].ep, &i, sizeof i, leaves[i].peer, 10));
        close_end(&leaves[i]);
        /* The last ones leave unnoticed. */
        if (i < SENDERS - 2) expect_nothing(&stays);
    }
    for (int i = SENDERS - 1, got; i >= 0; i--) {
        introduce(&stays, leaves[i].name);
        OK(i % 2 ? fi_recv(stays.ep, &got, sizeof got, NULL, stays.peer, &first)
                 : fi_trecv(stays.ep, &got, sizeof got, NULL, stays.peer, 10, 0, &first));
        expect(&stays, &first, 0);
        CHECK(got == i);
    }
    OK(fi_trecv(stays.ep, incoming, 8, NULL, stays.peer, 9, 0, (void *)1));
    post_multi_and_plain(&stays, (void *)2, (void *)3);
    expect_receives_to_wait(&stays);
    expect_send_to_fail(&stays, FI_ECONNRESET);
    expect_printed("peer", "closed");
    close_end(&stays);
}

static void *close_and_reuse(void *endpoint) {
    OK(fi_close(endpoint));
    memset(incoming, 0, LARGE);
    return NULL;
}

/* The receiver is late, has less room than is sent, and is polled under the same domain's lock. */
static void closing_delivers_all_that_was_accepted(void) {
    enum { SENDS = 48 };
    static char received[LARGE];
    struct end stays;
    struct fid_ep *leaves;
    struct fid_cq *unread;
    pthread_t closer;
    char name[NAME];
    fi_addr_t to;
    setenv("SPINWIRE_UNEXPECTED_BYTES", "16MiB", 1);
    open_end(&stays, FI_AV_TABLE);
    unsetenv("SPINWIRE_UNEXPECTED_BYTES");
    OK(fi_endpoint(stays.domain, stays.info, &leaves, NULL));
    OK(fi_cq_open(stays.domain, &(struct fi_cq_attr){0}, &unread, NULL));
    OK(fi_ep_bind(leaves, &stays.av->fid, 0) || fi_ep_bind(leaves, &unread->fid, FI_SEND | FI_RECV));
    OK(fi_enable(leaves) || fi_getname(&leaves->fid, name, &(size_t){NAME}));
    introduce(&stays, name);
    CHECK(fi_av_insert(stays.av, stays.name, 1, &to, 0, NULL) == 1);
    memcpy(incoming, outgoing, LARGE);
    for (int i = 0; i < SENDS; i++) OK(fi_tsend(leaves, incoming, LARGE, NULL, to, i, NULL));
    OK(fi_tinject(leaves, outgoing, 8, to, SENDS));
    OK(pthread_create(&closer, NULL, close_and_reuse, &leaves->fid));
    usleep(1500000);
    for (uint64_t i = 0; i <= SENDS; i++) {
        memset(received, 0, LARGE);
        OK(fi_trecv(stays.ep, received, LARGE, NULL, stays.peer, 0, ~0ull, &first));
        struct fi_cq_err_entry entry = expect(&stays, &first, 0);
        CHECK(entry.tag == i && entry.len == (i < SENDS ? LARGE : 8) && !memcmp(received, outgoing, entry.len));
    }
    OK(pthread_join(closer, NULL) || fi_close(&unread->fid));
    close_end(&stays);
}

/* Makes the victim the peer of `end`, and waits until it has a message. */
static void reach(struct end *end, struct victim *victim) {
    introduce(end, victim->name);
    OK(fi_tsendmsg(end->ep, message(end, outgoing, 8, 8, &third), FI_COMPLETION | FI_DELIVERY_COMPLETE));
    expect(end, &third, 0);
}

/* Reads an error that names the victim for each context in the set, in any order. */
static void expect_failures(struct end *end, struct victim *victim, int contexts) {
    while (contexts) {
        char text[600];
        struct fi_cq_err_entry entry = {0};
        CHECK(fi_cq_sread(end->cq, &entry, 1, NULL, PATIENCE_MS) == -FI_EAVAIL);
        CHECK(fi_cq_readerr(end->cq, &entry, 0) == 1 && entry.err == FI_EHOSTUNREACH);
        CHECK(strstr(fi_cq_strerror(end->cq, entry.prov_errno, entry.err_data, text, sizeof text), victim->pid_text));
        CHECK(contexts & 1 << (uintptr_t)entry.op_context);
        contexts ^= 1 << (uintptr_t)entry.op_context;
    }
}

static void a_dead_peer_fails_all_that_waits_on_it(void) {
    struct victim *victim = &victims[0];
    reach(&a, victim);
    signal_victim(victim, SIGSTOP);
    OK(fi_tinject(a.ep, outgoing, 8, a.peer, 8));
    OK(fi_trecv(a.ep, incoming, 8, NULL, a.peer, 8, 0, (void *)1));
    OK(fi_tsend(a.ep, outgoing, LARGE, NULL, a.peer, 8, (void *)2));
    OK(fi_tsendmsg(a.ep, message(&a, outgoing, 8, 8, (void *)3), FI_COMPLETION | FI_DELIVERY_COMPLETE));
    expect_nothing(&a);
    signal_victim(victim, SIGKILL);
    expect_failures(&a, victim, 0xf);
    OK(fi_tsend(a.ep, outgoing, 8, NULL, a.peer, 8, (void *)1));
    OK(fi_trecv(a.ep, incoming, 8, NULL, a.peer, 8, 0, (void *)2));
    OK(fi_trecvmsg(a.ep, message(&a, NULL, 0, 8, (void *)3), FI_PEEK | FI_COMPLETION));
    post_multi_and_plain(&a, (void *)4, (void *)5);
    expect_failures(&a, victim, 0x3e);
    CHECK(fi_tinject(a.ep, outgoing, 8, a.peer, 8) == -FI_EHOSTUNREACH);
    expect_printed(victim->pid_text, "is dead");
}

/* As MPICH has it, whose flushes trust the counter. */
static void an_inject_counts_on_delivery_if_that_is_the_default(void) {
    struct end end;
    struct fi_info *wish = hints();
    wish->tx_attr->op_flags |= FI_DELIVERY_COMPLETE;
    OK(ask(wish, &end.info));
    open_described(&end, FI_AV_TABLE);
    reach(&end, &victims[0]);
    signal_victim(&victims[0], SIGSTOP);
    OK(fi_tinject(end.ep, outgoing, 8, end.peer, 8));
    CHECK(fi_cntr_wait(end.sent, 2, 100) == -FI_ETIMEDOUT);
    OK(kill(victims[0].pid, SIGCONT) || fi_cntr_wait(end.sent, 2, PATIENCE_MS));
    expect_nothing(&end);
    CHECK(fi_cntr_read(end.sent) == 2);
    close_end(&end);
}

/* Version 1.5 is what Open MPI 4.1 asks for, which would follow the null pointer. */
static void an_old_program_gets_no_entry_without_a_context(void) {
    struct end end;
    struct fi_cq_tagged_entry entry;
    struct fi_info *wish = hints();
    OK(fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, wish, &end.info));
    fi_freeinfo(wish);
    open_described(&end, FI_AV_TABLE);
    reach(&end, &victims[4]);
    signal_victim(&victims[4], SIGSTOP);
    OK(fi_tinject(end.ep, outgoing, 8, end.peer, 8));
    signal_victim(&victims[4], SIGKILL);
    CHECK(fi_cq_sread(end.cq, &entry, 1, NULL, PATIENCE_MS) == -FI_EHOSTUNREACH);
    expect_printed(victims[4].pid_text, "is dead");
    expect_send_to_fail(&end, FI_EHOSTUNREACH);
    close_end(&end);
}

static void a_multi_receive_or_a_peek_alone_notices_a_death(void) {
    struct victim *victim = &victims[1];
    struct end multi, peeks;
    struct fi_cq_err_entry entry = {.err = FI_ENOMSG};
    open_end(&multi, FI_AV_TABLE), open_end(&peeks, FI_AV_TABLE);
    reach(&multi, victim), reach(&peeks, victim);
    post_multi_and_plain(&multi, (void *)1, (void *)2);
    signal_victim(victim, SIGKILL);
    for (int waited = 0; entry.err == FI_ENOMSG && waited < PATIENCE_MS; waited++) {
        usleep(1000);
        OK(fi_trecvmsg(peeks.ep, message(&peeks, NULL, 0, 8, &first), FI_PEEK | FI_COMPLETION));
        CHECK(fi_cq_read(peeks.cq, &entry, 1) == -FI_EAVAIL && fi_cq_readerr(peeks.cq, &entry, 0) == 1);
    }
    CHECK(entry.err == FI_EHOSTUNREACH);
    expect_printed(victim->pid_text, "is dead");
    expect_failures(&multi, victim, 0x6);
    expect_printed(victim->pid_text, "is dead");
    close_end(&multi), close_end(&peeks);
}

static void a_peer_that_died_before_any_contact_fails_receives(void) {
    struct end end;
    open_end(&end, FI_AV_TABLE);
    signal_victim(&victims[3], SIGKILL);
    introduce(&end, victims[3].name);
    for (int i = 0; i < 2; i++) {
        OK(fi_trecv(end.ep, incoming, 8, NULL, end.peer, 8, 0, &first));
        expect(&end, &first, FI_EHOSTUNREACH);
    }
    expect_printed("peer", "");
    close_end(&end);
}

/* That the default is to wait takes over ten seconds to show: see `paused` in programs.c. */
static void a_stopped_peer_fails_if_the_user_sets_a_timeout(void) {
    struct victim *victim = &victims[2];
    struct end strict, patient;
    setenv("SPINWIRE_PEER_TIMEOUT", "2s", 1);
    open_end(&strict, FI_AV_TABLE);
    setenv("SPINWIRE_PEER_TIMEOUT", "100ms", 1), setenv("SPINWIRE_FAIL_ON_TIMEOUT", "false", 1);
    open_end(&patient, FI_AV_TABLE);
    unsetenv("SPINWIRE_PEER_TIMEOUT"), unsetenv("SPINWIRE_FAIL_ON_TIMEOUT");
    reach(&strict, victim), reach(&patient, victim);
    signal_victim(victim, SIGSTOP);
    OK(fi_tsendmsg(patient.ep, message(&patient, outgoing, 8, 8, &first), FI_COMPLETION | FI_DELIVERY_COMPLETE));
    OK(fi_trecv(strict.ep, incoming, 8, NULL, strict.peer, 8, 0, (void *)1));
    expect_failures(&strict, victim, 0x2);
    expect_printed(victim->pid_text, "peer timeout of 2s");
    OK(kill(victim->pid, SIGCONT));
    expect(&patient, &first, 0);
    close_end(&strict), close_end(&patient);
}

static int count_libfabrics(struct dl_phdr_info *object, size_t size, void *count) {
    (void)size;
    *(int *)count += strstr(object->dlpi_name, "libfabric.so") != NULL;
    return 0;
}

static void there_is_one_libfabric(void) {
    int count = 0;
    dl_iterate_phdr(count_libfabrics, &count);
    CHECK(count == 1);
}

int main(void) {
    void (*const tests[])(void) = {
        kinds_stay_apart_and_data_is_flagged,
        pieces_are_gathered_scattered_and_truncated,
        peeks_claim_and_discard,
        a_cancelled_receive_takes_nothing,
        any_context_comes_back,
        one_buffer_takes_many_messages,
        a_multi_receive_is_read_no_later_than_a_tagged_message_behind_it,
        match_complete_waits_for_the_receive,
        counters_count_what_has_no_entry,
        queues_grow_past_their_size,
        threads_share_an_endpoint,
        receives_outlive_a_peer_that_closes,
        a_close_fails_what_came_too_late_and_nothing_else,
        receives_outlive_a_peer_that_closed_before_any_contact,
        an_address_inserted_after_its_peer_left_finds_its_messages,
        closing_delivers_all_that_was_accepted,
        an_inject_counts_on_delivery_if_that_is_the_default,
        a_dead_peer_fails_all_that_waits_on_it,
        an_old_program_gets_no_entry_without_a_context,
        a_multi_receive_or_a_peek_alone_notices_a_death,
        a_peer_that_died_before_any_contact_fails_receives,
        a_stopped_peer_fails_if_the_user_sets_a_timeout,
        there_is_one_libfabric,
    };
    return run(tests, sizeof tests / sizeof *tests, 5);
}
