/* What a pml must get right, for two ranks or more. Even ranks send to the next, which checks.
 * The argument is the level of thread support: single or multiple. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__LINE__, #holds))
#define EACH_SIZE(ints) for (const int *at = SIZES, *end = at + 6; at < end && (ints = *at, 1); at++)
#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE

/* In ints: none, copied at once, eager under a request, and by rendezvous. */
enum { MOST = 300000 };
static const int SIZES[] = {0, 1, 512, 513, 20000, MOST};

static int rank, other, out[2 * MOST + 2], in[2 * MOST + 2];
static bool sends, has_threads;
static char *program;

static void fail(int line, const char *text) {
    fprintf(stderr, "component.c:%d: %s does not hold at rank %d\n", line, text, rank);
    MPI_Abort(WORLD, 1);
}

static int class_of(int error) {
    MPI_Error_class(error, &error);
    return error;
}

static void clear(void) { memset(in, -1, sizeof in); }

/* Whether `in` has just the first `ints` of `out`, and `status` says so. */
static bool got(int ints, int tag, const MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    bool is_right = count == ints && status->MPI_SOURCE == other && status->MPI_TAG == tag &&
                    !memcmp(in, out, ints * sizeof *in) && in[ints] == -1;
    memset(in, -1, ints * sizeof *in);
    return is_right;
}

static void modes(void) {
    int (*const calls[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    int ints;
    EACH_SIZE(ints) for (int mode = 0; mode < 4; mode++) {
        MPI_Request request;
        MPI_Status status;
        if (!sends) MPI_Irecv(in, MOST, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
        /* Its messages must pass the wildcard by. */
        MPI_Barrier(WORLD);
        if (sends) calls[mode](out, ints, MPI_INT, other, __INT_MAX__ - mode, WORLD);
        else MPI_Wait(&request, &status), CHECK(got(ints, __INT_MAX__ - mode, &status));
    }
}

static void a_synchronous_send_awaits_its_match(void) {
    MPI_Request request;
    int is_done = 0;
    if (sends) MPI_Issend(out, 0, MPI_INT, other, 1, WORLD, &request);
    else MPI_Probe(other, 1, WORLD, IGNORE);
    MPI_Barrier(WORLD);
    for (int i = 0; sends && i < 100; i++) MPI_Test(&request, &is_done, IGNORE), CHECK(!is_done);
    MPI_Barrier(WORLD);
    if (sends) MPI_Wait(&request, IGNORE);
    else MPI_Recv(in, 0, MPI_INT, other, 1, WORLD, IGNORE);
}

static void a_buffered_send_is_local_and_bounded(void) {
    MPI_Status status;
    if (sends) {
        memcpy(in, out, MOST * sizeof *in);
        MPI_Bsend(in, MOST, MPI_INT, other, 1, WORLD);
        clear();
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
        CHECK(class_of(MPI_Bsend(out, 2 * MOST, MPI_INT, other, 1, WORLD)) == MPI_ERR_BUFFER);
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    }
    MPI_Barrier(WORLD);
    if (!sends) MPI_Recv(in, MOST, MPI_INT, other, 1, WORLD, &status), CHECK(got(MOST, 1, &status));
}

/* Each answer comes while the sender computes, and shows that the attached buffer is free again. */
static void a_buffered_send_finds_the_room_of_those_that_have_arrived(void) {
    for (int i = 0; i < 4; i++) {
        MPI_Status status;
        if (sends) MPI_Bsend(out, MOST, MPI_INT, other, 1, WORLD), usleep(100000), MPI_Recv(in, 0, MPI_INT, other, 1, WORLD, IGNORE);
        else MPI_Recv(in, MOST, MPI_INT, other, 1, WORLD, &status), CHECK(got(MOST, 1, &status)), MPI_Send(out, 0, MPI_INT, other, 1, WORLD);
    }
}

/* Every other int, with a datatype that is freed while in use, and more room than the message needs. */
static void datatypes(void) {
    int ints;
    EACH_SIZE(ints) {
        MPI_Datatype type;
        MPI_Request request;
        MPI_Type_vector(sends ? ints : ints + 1, 1, 2, MPI_INT, &type);
        MPI_Type_commit(&type);
        if (sends) MPI_Isend(out, 1, type, other, 1, WORLD, &request);
        else MPI_Irecv(in, 1, type, other, 1, WORLD, &request);
        MPI_Type_free(&type);
        MPI_Wait(&request, IGNORE);
        for (int i = 0; !sends && i < 2 * ints + 2; i++) CHECK(in[i] == (i % 2 || i >= 2 * ints ? -1 : out[i]));
        clear();
    }
    /* In one piece, at an absolute address; and without gaps, but not in order. */
    MPI_Aint address;
    MPI_Datatype absolute, reversed;
    MPI_Get_address(&out[5], &address);
    MPI_Type_create_hindexed(1, (int[]){2}, &address, MPI_INT, &absolute);
    MPI_Type_indexed(2, (int[]){1, 1}, (int[]){1, 0}, MPI_INT, &reversed);
    MPI_Type_commit(&absolute), MPI_Type_commit(&reversed);
    MPI_Sendrecv(MPI_BOTTOM, 1, absolute, other, 1, in, 1, reversed, other, 1, WORLD, IGNORE);
    CHECK(in[0] == out[6] && in[1] == out[5] && in[2] == -1);
    MPI_Type_free(&absolute), MPI_Type_free(&reversed);
}

static void truncation(void) {
    int ints;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH_SIZE(ints) for (int is_blocking = 0; is_blocking < 2; is_blocking++) {
        MPI_Request request;
        MPI_Status status;
        if (sends) {
            CHECK(MPI_Send(out, ints + 1, MPI_INT, other, 1, WORLD) == MPI_SUCCESS);
            continue;
        }
        if (!is_blocking) MPI_Irecv(in, ints, MPI_INT, other, 1, WORLD, &request);
        int error = is_blocking ? MPI_Recv(in, ints, MPI_INT, other, 1, WORLD, &status) : MPI_Wait(&request, &status);
        CHECK(class_of(error) == MPI_ERR_TRUNCATE && got(ints, 1, &status));
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void persistent_requests(void) {
    int (*const calls[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    int ints;
    EACH_SIZE(ints) for (int mode = 0; mode < 3; mode++) {
        MPI_Request request;
        MPI_Status status;
        if (sends) calls[mode](out, ints, MPI_INT, other, 1, WORLD, &request);
        else MPI_Recv_init(in, MOST, MPI_INT, other, 1, WORLD, &request);
        for (int round = 0; round < 3; round++) {
            out[0] = round;
            MPI_Start(&request);
            MPI_Wait(&request, &status);
            CHECK(sends || got(ints, 1, &status));
            MPI_Barrier(WORLD);
        }
        MPI_Request_free(&request);
    }
}

static void probes(void) {
    int ints;
    EACH_SIZE(ints) {
        MPI_Request requests[2];
        MPI_Message message;
        MPI_Status status;
        int count, is_there;
        if (sends) {
            for (int tag = 0; tag < 2; tag++) MPI_Isend(out, ints, MPI_INT, other, tag, WORLD, &requests[tag]);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        } else {
            MPI_Probe(MPI_ANY_SOURCE, 1, WORLD, &status);
            MPI_Get_count(&status, MPI_INT, &count);
            CHECK(count == ints && status.MPI_SOURCE == other);
            MPI_Mprobe(other, MPI_ANY_TAG, WORLD, &message, &status);
            MPI_Iprobe(other, 0, WORLD, &is_there, IGNORE);
            CHECK(status.MPI_TAG == 0 && !is_there);
            MPI_Recv(in, MOST, MPI_INT, other, MPI_ANY_TAG, WORLD, &status);
            CHECK(got(ints, 1, &status));
            MPI_Mrecv(in, MOST, MPI_INT, &message, &status);
            CHECK(got(ints, 0, &status) && message == MPI_MESSAGE_NULL);
        }
        /* As with Open MPI's own pml, a matched message from oneself is received at once. */
        MPI_Issend(out, ints, MPI_INT, rank, 2, WORLD, &requests[0]);
        MPI_Mprobe(rank, 2, WORLD, &message, IGNORE);
        MPI_Imrecv(in, MOST, MPI_INT, &message, &requests[1]);
        CHECK(!memcmp(in, out, ints * sizeof *in));
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        clear();
        MPI_Barrier(WORLD);
    }
}

/* A cancelled persistent receive can be started again, and one that has its match is not cancelled. */
static void cancelling(void) {
    MPI_Request request;
    MPI_Status status;
    MPI_Recv_init(in, 1, MPI_INT, other, 1, WORLD, &request);
    for (int is_matched = 0, is_cancelled; is_matched < 2; is_matched++) {
        if (is_matched) MPI_Barrier(WORLD), MPI_Send(out, 1, MPI_INT, other, 1, WORLD), MPI_Probe(other, 1, WORLD, IGNORE);
        MPI_Start(&request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &is_cancelled);
        CHECK(is_matched ? !is_cancelled && got(1, 1, &status) : is_cancelled);
    }
    MPI_Request_free(&request);
}

/* A communicator's id is not reused while a request has it, nor a request while it is under way. */
static void freeing_early(void) {
    MPI_Comm first, second;
    MPI_Request request;
    MPI_Status status;
    int number = 0;
    MPI_Comm_dup(WORLD, &first);
    if (!sends) MPI_Irecv(in, MOST, MPI_INT, other, 1, first, &request), MPI_Comm_free(&first);
    MPI_Comm_dup(WORLD, &second);
    MPI_Sendrecv(&rank, 1, MPI_INT, other, 1, &number, 1, MPI_INT, other, 1, second, IGNORE);
    CHECK(number == other);
    if (sends) MPI_Isend(out, MOST, MPI_INT, other, 1, first, &request), MPI_Request_free(&request), MPI_Comm_free(&first);
    else MPI_Wait(&request, &status), CHECK(got(MOST, 1, &status));
    MPI_Barrier(second);
    MPI_Comm_free(&second);
}

/* Only a later message can tell the program so, and both come while it computes. */
static void a_freed_receive_is_filled_before_a_later_message_is_seen(void) {
    MPI_Datatype type;
    MPI_Request request;
    MPI_Type_vector(2, 1, 2, MPI_INT, &type), MPI_Type_commit(&type);
    for (int is_probed = 0; is_probed < 2; is_probed++, clear()) {
        if (!sends) MPI_Irecv(in, 1, type, other, 1, WORLD, &request), MPI_Request_free(&request);
        MPI_Barrier(WORLD);
        usleep(sends ? 20000 : 200000);
        if (sends) {
            MPI_Ssend(out + 1, 2, MPI_INT, other, 1, WORLD), MPI_Send(out, 0, MPI_INT, other, 2, WORLD);
            continue;
        }
        if (is_probed) MPI_Probe(other, 2, WORLD, IGNORE), CHECK(in[2] == out[2]);
        MPI_Recv(NULL, 0, MPI_INT, other, 2, WORLD, IGNORE);
        CHECK(in[0] == out[1] && in[2] == out[2]);
    }
    MPI_Type_free(&type);
}

/* The second communicator has the id of the first. */
static void a_message_that_is_left_goes_with_its_communicator(void) {
    for (int round = 1; round <= 2; round++) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        if (sends) MPI_Send(&round, 1, MPI_INT, other, 1, comm);
        else if (round == 1) MPI_Probe(other, 1, comm, IGNORE);
        else MPI_Recv(in, 1, MPI_INT, other, 1, comm, IGNORE), CHECK(in[0] == 2);
        MPI_Comm_free(&comm);
    }
}

/* More than any queue holds, while the receiver is away. The blocking send must not overtake. */
static void back_pressure(void) {
    enum { COUNT = 30000 };
    static MPI_Request requests[COUNT];
    if (!sends) usleep(200000);
    for (int i = 0; i <= COUNT; i++) {
        MPI_Status status;
        int ints = i % 1000 == 1 ? 20000 : 100;
        if (!sends) MPI_Recv(in, MOST, MPI_INT, other, MPI_ANY_TAG, WORLD, &status), CHECK(got(ints, i, &status));
        else if (i < COUNT) MPI_Isend(out, ints, MPI_INT, other, i, WORLD, &requests[i]);
        else MPI_Send(out, ints, MPI_INT, other, i, WORLD);
    }
    if (sends) MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
}

/* The sender makes no other call until the receiver has said, by a file, that the burst is there. */
static void later_sends_move_those_that_wait(void) {
    enum { BURST = 2000, INTS = 250 };
    char file[32];
    int sent = 0;
    snprintf(file, sizeof file, "arrived-%d-%d", rank / 2, has_threads);
    if (!sends) usleep(200000);
    for (MPI_Request request; sends && access(file, F_OK); sent++) {
        MPI_Isend(out, INTS, MPI_INT, other, 1, WORLD, &request), MPI_Request_free(&request);
        if (sent >= BURST) usleep(5000), CHECK(sent < BURST + 6000);
    }
    if (sends) return (void)MPI_Send(out, 0, MPI_INT, other, 2, WORLD);
    for (MPI_Status status = {0}; status.MPI_TAG != 2;) {
        MPI_Recv(in, INTS, MPI_INT, other, MPI_ANY_TAG, WORLD, &status);
        if (++sent == BURST) fclose(fopen(file, "w"));
    }
    unlink(file);
}

/* Where Open MPI makes windows out of messages, it sends and receives from its requests' callbacks. */
static void windows(void) {
    MPI_Win window;
    int *memory, one = 1, before;
    MPI_Win_allocate((MOST + 1) * sizeof *memory, sizeof *memory, MPI_INFO_NULL, WORLD, &memory, &window);
    memory[MOST] = 0;
    MPI_Win_fence(0, window);
    MPI_Put(out, MOST, MPI_INT, other, 0, MOST, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(!memcmp(memory, out, MOST * sizeof *memory));
    for (int i = 0; sends && i < 50; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, other, 0, window);
        MPI_Fetch_and_op(&one, &before, MPI_INT, other, MOST, MPI_SUM, window);
        MPI_Win_unlock(other, window);
        CHECK(before == i);
    }
    if (sends) MPI_Send(out, 0, MPI_INT, other, 1, WORLD);
    else MPI_Recv(in, 0, MPI_INT, other, 1, WORLD, IGNORE);
    MPI_Win_free(&window);
}

static void *exchange(void *argument) {
    int tag = *(int *)argument, *room = malloc(20000 * sizeof *room);
    for (int i = 0; i < 200; i++) {
        int ints = SIZES[1 + i % 4];
        MPI_Request request;
        MPI_Message message;
        MPI_Isend(out + i, ints, MPI_INT, other, tag, WORLD, &request);
        if (i % 3) MPI_Recv(room, ints, MPI_INT, other, tag, WORLD, IGNORE);
        else MPI_Mprobe(other, tag, WORLD, &message, IGNORE), MPI_Mrecv(room, ints, MPI_INT, &message, IGNORE);
        CHECK(!memcmp(room, out + i, ints * sizeof *room));
        if (i % 5) MPI_Wait(&request, IGNORE);
        else MPI_Request_free(&request);
    }
    free(room);
    return NULL;
}

static void threads(void) {
    pthread_t each[4];
    int tags[] = {0, 1, 2, 3};
    for (int i = 0; i < 4; i++) CHECK(pthread_create(&each[i], NULL, exchange, &tags[i]) == 0);
    for (int i = 0; i < 4; i++) pthread_join(each[i], NULL);
}

/* The child's part too. Rank 0 cancels a receive from a child that has closed its connection. */
static void with_child(MPI_Comm both, bool is_child) {
    MPI_Comm merged;
    MPI_Request request;
    int sum, size, pid = getpid(), is_done = 0;
    MPI_Intercomm_merge(both, is_child, &merged);
    MPI_Comm_size(merged, &size);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(sum == size);
    MPI_Bcast(&pid, 1, MPI_INT, size - 1, merged);
    if (!is_child && rank == 0) MPI_Irecv(in, 1, MPI_INT, size - 1, 1, merged, &request);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&both);
    if (is_child || rank != 0) return;
    MPI_Status status;
    for (int after = 0; after < 200; after += kill(pid, 0) != 0) {
        MPI_Test(&request, &is_done, IGNORE), CHECK(!is_done);
        usleep(1000);
    }
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_done);
    CHECK(is_done);
}

static void dynamic_processes(void) {
    MPI_Comm both;
    MPI_Comm_spawn(program, (char *[]){"single", NULL}, 1, MPI_INFO_NULL, 0, WORLD, &both, MPI_ERRCODES_IGNORE);
    with_child(both, false);
}

int main(int argc, char **argv) {
    static char attached[MOST * sizeof(int) * 3 / 2];
    void (*const tests[])(void) = {modes, a_synchronous_send_awaits_its_match, a_buffered_send_is_local_and_bounded,
                                   a_buffered_send_finds_the_room_of_those_that_have_arrived,
                                   datatypes, truncation, persistent_requests, probes, cancelling, freeing_early,
                                   a_freed_receive_is_filled_before_a_later_message_is_seen,
                                   a_message_that_is_left_goes_with_its_communicator,
                                   back_pressure, later_sends_move_those_that_wait, windows, threads, dynamic_processes};
    int level, passed = 0;
    MPI_Comm parent;
    program = argv[0], has_threads = argc == 2 && strcmp(argv[1], "multiple") == 0;
    MPI_Init_thread(&argc, &argv, has_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    CHECK(has_threads == (level == MPI_THREAD_MULTIPLE));
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) return with_child(parent, true), MPI_Finalize();
    MPI_Comm_rank(WORLD, &rank);
    other = rank ^ 1, sends = rank < other;
    for (int i = 0; i < 2 * MOST + 2; i++) out[i] = 7 * i;
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        void *detached;
        if (tests[i] == threads && !has_threads) continue;
        clear();
        MPI_Buffer_attach(attached, sizeof attached);
        tests[i](), passed++;
        MPI_Buffer_detach(&detached, &level);
        MPI_Barrier(WORLD);
    }
    if (rank == 0) printf("%d tests passed\n", passed);
    return MPI_Finalize();
}
