/* What the tests of the provider's calls share: endpoints with all that they need, and checks. */
#define _GNU_SOURCE
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__FILE__, __LINE__, #holds))
#define OK(call) CHECK((call) == 0)

enum { PATIENCE_MS = 60000, LARGE = 1 << 20, NAME = 64, QUEUE = 4, THREADS = 4, EACH = 2000 };

struct end {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *sent, *received;
    struct fid_ep *ep;
    char name[NAME];
    fi_addr_t peer;
};

static struct end a, b;
static __attribute__((unused)) char outgoing[LARGE], incoming[LARGE], first, second, third;

/* Standard error as it was at the start. What the provider prints goes to a file in memory. */
static FILE *report;

static inline void fail(const char *file, int line, const char *text) {
    char printed[4096] = "";
    if (pread(STDERR_FILENO, printed, sizeof printed - 1, 0) > 0) fputs(printed, report);
    fprintf(report, "%s:%d: %s does not hold\n", file, line, text);
    exit(1);
}

/* Checks what was printed since the last call: one line that has both texts, or nothing if they are null. */
static inline void expect_printed(const char *peer, const char *cause) {
    static off_t checked;
    char line[4096] = "";
    ssize_t len = pread(STDERR_FILENO, line, sizeof line - 1, checked);
    checked += len;
    CHECK(peer ? strstr(line, "spinwire: ") == line && strchr(line, '\n') == line + len - 1 : len == 0);
    CHECK(!peer || (strstr(line, peer) && strstr(line, cause)));
}

static inline struct fi_info *hints(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_MULTI_RECV;
    hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_COMPLETION;
    return hints;
}

static inline int ask(struct fi_info *hints, struct fi_info **info) {
    int status = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, info);
    fi_freeinfo(hints);
    return status;
}

/* Opens all that `end->info` describes. */
static inline void open_described(struct end *end, enum fi_av_type av_type) {
    struct fi_cntr_attr counter = {.wait_obj = FI_WAIT_UNSPEC};
    struct fi_cq_attr queue = {.size = QUEUE, .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    size_t len = NAME;
    OK(fi_fabric(end->info->fabric_attr, &end->fabric, NULL));
    OK(fi_domain(end->fabric, end->info, &end->domain, NULL));
    OK(fi_av_open(end->domain, &(struct fi_av_attr){.type = av_type}, &end->av, NULL));
    OK(fi_cq_open(end->domain, &queue, &end->cq, NULL));
    OK(fi_cntr_open(end->domain, &counter, &end->sent, NULL));
    OK(fi_cntr_open(end->domain, &counter, &end->received, NULL));
    OK(fi_endpoint(end->domain, end->info, &end->ep, NULL));
    CHECK(fi_enable(end->ep) == -FI_ENOAV);
    OK(fi_ep_bind(end->ep, &end->av->fid, 0));
    OK(fi_ep_bind(end->ep, &end->cq->fid, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION));
    OK(fi_ep_bind(end->ep, &end->sent->fid, FI_SEND));
    OK(fi_ep_bind(end->ep, &end->received->fid, FI_RECV));
    OK(fi_enable(end->ep));
    OK(fi_getname(&end->ep->fid, end->name, &len));
}

static inline void open_end(struct end *end, enum fi_av_type av_type) {
    OK(ask(hints(), &end->info));
    open_described(end, av_type);
}

static inline void close_all_but_endpoint(struct end *end) {
    struct fid *bound[] = {&end->sent->fid, &end->received->fid, &end->cq->fid, &end->av->fid};
    for (int i = 0; i < 4; i++) OK(fi_close(bound[i]));
    OK(fi_close(&end->domain->fid) || fi_close(&end->fabric->fid));
    fi_freeinfo(end->info);
}

static inline void close_end(struct end *end) {
    struct fid *in_use[] = {&end->sent->fid, &end->received->fid, &end->cq->fid,
                            &end->av->fid,   &end->domain->fid,   &end->fabric->fid};
    for (int i = 0; i < 6; i++) CHECK(fi_close(in_use[i]) == -FI_EBUSY);
    OK(fi_close(&end->ep->fid));
    close_all_but_endpoint(end);
}

/* The next entry at `end`, which must be that of `context` and have the error `err`, or none. */
static inline struct fi_cq_err_entry expect(struct end *end, void *context, int err) {
    struct fi_cq_err_entry entry = {0};
    ssize_t count = -FI_EAGAIN;
    for (int waited = 0; count == -FI_EAGAIN && waited < PATIENCE_MS; waited++) {
        fi_cq_read((end == &a ? b : a).cq, NULL, 0);
        count = fi_cq_sread(end->cq, &entry, 1, NULL, 1);
    }
    CHECK(count == (err ? -FI_EAVAIL : 1));
    CHECK(!err || fi_cq_readerr(end->cq, &entry, 0) == 1);
    CHECK(entry.err == err);
    CHECK(entry.op_context == context);
    return entry;
}

static inline void expect_nothing(struct end *end) {
    struct fi_cq_tagged_entry entry;
    CHECK(fi_cq_sread(end->cq, &entry, 1, NULL, 30) == -FI_EAGAIN);
}

static inline struct fi_msg_tagged *message(struct end *end, void *bytes, size_t len, uint64_t tag, void *context) {
    static struct iovec piece;
    static struct fi_msg_tagged made;
    piece = (struct iovec){bytes, len};
    made = (struct fi_msg_tagged){&piece, NULL, 1, end->peer, tag, 0, context, 0};
    return &made;
}

/* Sends 8 bytes to b, and waits until they are there. */
static inline void deliver(uint64_t tag) {
    OK(fi_tsendmsg(a.ep, message(&a, outgoing, 8, tag, &third), FI_COMPLETION | FI_DELIVERY_COMPLETE));
    expect(&a, &third, 0);
}

/* Makes `other` the peer of `end`. */
static inline void introduce(struct end *end, const char *other) {
    CHECK(fi_av_insert(end->av, other, 1, &end->peer, 0, NULL) == 1);
}

static struct victim {
    pid_t pid;
    char name[NAME], pid_text[16];
} victims[5];

/* Forks an endpoint that only polls. It comes first, while this process has one thread. */
static inline void start_victim(struct victim *victim) {
    int ends[2];
    OK(pipe(ends));
    if ((victim->pid = fork()) == 0) {
        struct fi_cq_tagged_entry entry;
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        open_end(&a, FI_AV_TABLE);
        CHECK(write(ends[1], a.name, NAME) == NAME);
        for (;;) fi_cq_sread(a.cq, &entry, 1, NULL, -1);
    }
    close(ends[1]);
    CHECK(read(ends[0], victim->name, NAME) == NAME);
    sprintf(victim->pid_text, "%d", victim->pid);
}

static inline void signal_victim(struct victim *victim, int signal) {
    OK(kill(victim->pid, signal));
    CHECK(waitpid(victim->pid, NULL, WUNTRACED) == victim->pid);
}

/* Runs the tests with `a` and `b` open, and with so many victims. */
static inline int run(void (*const tests[])(void), int count, int victim_count) {
    for (int i = 0; i < LARGE; i++) outgoing[i] = 1 + i % 251;
    report = fdopen(dup(STDERR_FILENO), "w");
    setbuf(report, NULL);
    CHECK(dup2(memfd_create("stderr", 0), STDERR_FILENO) == STDERR_FILENO);
    for (int i = 0; i < victim_count; i++) start_victim(&victims[i]);
    open_end(&a, FI_AV_TABLE);
    open_end(&b, FI_AV_MAP);
    introduce(&a, b.name), introduce(&b, a.name);
    for (int i = 0; i < count; i++) {
        fprintf(report, "test %d\n", i + 1);
        tests[i]();
        expect_printed(NULL, NULL);
    }
    close_end(&a);
    close_end(&b);
    printf("%d tests passed in libfabric %d.%d\n", count, FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
    return 0;
}
