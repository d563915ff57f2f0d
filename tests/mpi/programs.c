/* Correct MPI programs that a network can spoil. The argument names one. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__LINE__, #holds))

enum { MOST_RANKS = 9 };

static int rank, ranks;

static void fail(int line, const char *text) {
    fprintf(stderr, "programs.c:%d: %s does not hold at rank %d\n", line, text, rank);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Each rank gets a number from the one that is `distance` before it. */
static int shift(int number, int distance) {
    int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
    MPI_Sendrecv_replace(&number, 1, MPI_INT, to, 0, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return number;
}

/* Rank 0 cancels receives from ranks that have finalized, of which it has met only its neighbours. */
static void cancel(void) {
    MPI_Request requests[2 * MOST_RANKS];
    int count = 0, unused, done;
    if (rank == 0) MPI_Irecv(&unused, 1, MPI_INT, 1, 1, MPI_COMM_WORLD, &requests[count++]);
    shift(0, 1);
    if (rank != 0) return;
    for (int i = 0; i < 1000; i++) {
        for (int from = 1; i == 500 && from < ranks; from++)
            MPI_Irecv(&unused, 1, MPI_INT, from, 1, MPI_COMM_WORLD, &requests[count++]);
        usleep(1000);
        MPI_Testany(count, requests, &unused, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
    }
    while (count--) {
        MPI_Status status;
        MPI_Cancel(&requests[count]);
        MPI_Wait(&requests[count], &status);
        MPI_Test_cancelled(&status, &done);
        CHECK(done);
    }
}

/* Rank 0 stops its neighbour for longer than the default peer timeout, with a send and a receive waiting. */
static void paused(void) {
    MPI_Request exchange[2];
    MPI_Status statuses[2];
    int before = ranks - 1, pid = shift(getpid(), 1), number = 0, done;
    if (rank == 0) {
        CHECK(kill(pid, SIGSTOP) == 0);
        MPI_Issend(&pid, 1, MPI_INT, before, 1, MPI_COMM_WORLD, &exchange[0]);
        MPI_Irecv(&number, 1, MPI_INT, before, 1, MPI_COMM_WORLD, &exchange[1]);
        for (double end = MPI_Wtime() + 12; MPI_Wtime() < end; usleep(10000)) MPI_Testall(2, exchange, &done, statuses);
        CHECK(!done && kill(pid, SIGCONT) == 0);
        MPI_Waitall(2, exchange, statuses);
        CHECK(number == pid);
    } else if (rank == before) {
        MPI_Recv(&number, 1, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(&number, 1, MPI_INT, 0, 1, MPI_COMM_WORLD);
    }
}

/* Rank 1 sends more than a receiver keeps eagerly, and finalizes before rank 0 asks for any of it. */
static void late(void) {
    enum { COUNT = 5000, INTS = 2048 };
    static int message[INTS];
    shift(0, 1);
    if (rank == 0) sleep(3);
    for (int i = 0; i < COUNT && rank < 2; i++) {
        message[0] = message[INTS - 1] = rank == 1 ? i : -1;
        if (rank == 1) MPI_Send(message, INTS, MPI_INT, 0, 1, MPI_COMM_WORLD);
        if (rank == 0) MPI_Recv(message, INTS, MPI_INT, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(message[0] == i && message[INTS - 1] == i);
    }
}

/* A barrier comes behind more messages than the default cap on their number, and then behind more than that
 * on their bytes. Only the first part is safe in MPI's sense, but other transports buffer the rest too. */
static void flood(void) {
    enum { SENDS = 2200000, INTS = 4096 };
    static int numbers[SENDS], message[INTS];
    const struct { int count, ints; } parts[] = {{SENDS, 1}, {60000, 512}, {6000, INTS}};
    for (int part = 0; part < 3; part++) {
        const int count = parts[part].count, ints = parts[part].ints;
        for (int i = 0; rank == 1 && i < count; i++) {
            MPI_Request request;
            numbers[i] = message[ints - 1] = i;
            if (part == 0) MPI_Isend(&numbers[i], 1, MPI_INT, 0, 1, MPI_COMM_WORLD, &request), MPI_Request_free(&request);
            else MPI_Send(message, ints, MPI_INT, 0, 1, MPI_COMM_WORLD);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        for (int i = 0; rank == 0 && i < count; i++) {
            MPI_Recv(message, ints, MPI_INT, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            CHECK(message[ints - 1] == i);
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

/* Rank 0 takes no message until the job's log says that too many wait. */
static void limit(void) {
    shift(0, 1);
    for (int is_there; rank == 0 && system("grep -q 'raise SPINWIRE_UNEXPECTED_OVERFLOW' job.log") != 0;)
        for (int i = 0; i < 1000; i++) MPI_Iprobe(1, 2, MPI_COMM_WORLD, &is_there, MPI_STATUS_IGNORE);
    for (int i = 0, number = -1; i < 1000; i++) {
        if (rank == 1) MPI_Send(&i, 1, MPI_INT, 0, 1, MPI_COMM_WORLD);
        if (rank == 0) MPI_Recv(&number, 1, MPI_INT, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE), CHECK(number == i);
    }
}

/* On hosts with two ranks each, a rank shares memory with the other, and hears from the next host. */
static void hosts(void) {
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint size;
    int near, unit, *own, *other;
    const char *provider = getenv("FI_PROVIDER");
    CHECK(provider && strcmp(provider, "spinwire") == 0);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &near);
    CHECK(near == 2);
    MPI_Win_allocate_shared(sizeof *own, sizeof *own, MPI_INFO_NULL, host, &own, &window);
    MPI_Win_shared_query(window, !(rank % 2), &size, &unit, &other);
    *own = rank;
    MPI_Win_fence(0, window);
    CHECK(*other == (rank ^ 1));
    MPI_Win_free(&window);
    CHECK(shift(rank, 2) == (rank + ranks - 2) % ranks);
}

/* On hosts with two ranks each. Each rank adds to rank 0's counter, and gets from and puts to the next host. */
static void passive(void) {
    enum { INTS = 5000, ADDS = 20 };
    static int own[3][INTS], got[2][INTS];
    const int far = (rank + 2) % ranks;
    long total = 0, one = 1, before;
    MPI_Win window, counter;
    for (int i = 0; i < INTS; i++) own[0][i] = rank + i, own[1][i] = rank - i;
    MPI_Win_create(own, sizeof own, sizeof *own, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_create(&total, sizeof total, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &counter);
    MPI_Win_lock_all(0, window), MPI_Win_lock_all(0, counter);
    for (int row = 0; row < 2; row++) MPI_Get(got[row], INTS, MPI_INT, far, row, INTS, MPI_INT, window);
    MPI_Put(own[0], INTS, MPI_INT, far, 2, INTS, MPI_INT, window);
    for (int i = 0; i < ADDS; i++) MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, counter), MPI_Win_flush(0, counter);
    MPI_Win_unlock_all(counter), MPI_Win_unlock_all(window);
    MPI_Win_free(&counter), MPI_Win_free(&window);
    for (int i = 0; i < INTS; i++) CHECK(got[0][i] == far + i && got[1][i] == far - i && own[2][i] == far + i);
    CHECK(total == (rank == 0 ? ranks * ADDS : 0) && shift(rank, 2) == far);
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } programs[] = {{"cancel", cancel}, {"paused", paused}, {"late", late},   {"flood", flood},
                    {"limit", limit},   {"hosts", hosts}, {"passive", passive}};
    int found = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(argc == 2 && ranks <= MOST_RANKS);
    for (size_t i = 0; i < sizeof programs / sizeof *programs; i++)
        if (strcmp(argv[1], programs[i].name) == 0) found = 1, programs[i].run();
    CHECK(found);
    MPI_Finalize();
    return 0;
}
