/* The workloads of `spinwire perf`, in MPI.
 *
 *     mpirun -n 2 mpi SECONDS WORKLOAD:AMOUNT...
 *
 * AMOUNT is the size of a message, or the depth for `match`. Each workload runs in short rounds for
 * SECONDS, and prints a line for each: its name, its figure, and the time of a cache line between
 * the two cores before and after. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, LINES = 256, MOST_SAMPLES = 1 << 22 };

struct line {
    _Alignas(64) _Atomic long number;
};

static int rank;
static char *outgoing, *incoming;
static double samples[MOST_SAMPLES];
static struct line *my_lines, *their_lines;

static void require(int holds, const char *complaint) {
    if (!holds) {
        fprintf(stderr, "mpi: %s\n", complaint);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Half the mean of the middle half of the intervals between count + 1 readings, in nanoseconds. */
static double half_middle_interval(long count) {
    for (long i = 0; i < count; i++) samples[i] = samples[i + 1] - samples[i];
    qsort(samples, count, sizeof *samples, ascending);
    double sum = 0;
    for (long i = count / 4; i < count - count / 4; i++) sum += samples[i];
    return sum * 1e9 / (count - count / 4 * 2) / 2;
}

static void stamp(char *message, int size, uint64_t number) {
    if (size >= 8) memcpy(message, &number, 8);
    else message[0] = (char)number;
}

static void check(const char *message, int size, uint64_t number) {
    require(size >= 8 ? !memcmp(message, &number, 8) : message[0] == (char)number,
            "a message was damaged");
}

static void send_numbered(int size, int tag, long number) {
    stamp(outgoing, size, number);
    MPI_Send(outgoing, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD);
}

static void receive_numbered(int size, int tag, long number) {
    MPI_Recv(incoming, size, MPI_BYTE, !rank, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check(incoming, size, number);
}

static double cache_line(void) {
    static long number;
    const long count = 1000;
    MPI_Barrier(MPI_COMM_WORLD);
    for (long i = 0; i <= count; i++) {
        long line = ++number % LINES;
        if (rank == 0) {
            atomic_store_explicit(&my_lines[line].number, number, memory_order_release);
            samples[i] = MPI_Wtime();
        }
        while (atomic_load_explicit(&their_lines[line].number, memory_order_acquire) != number) {}
        if (rank == 1) atomic_store_explicit(&my_lines[line].number, number, memory_order_release);
    }
    return half_middle_interval(count);
}

/* As in `spinwire perf`, the clock is read once a round trip, just after the ping leaves. */
static double latency(int size, long count) {
    for (long i = 0; i <= count; i++) {
        if (rank == 0) {
            send_numbered(size, 0, i);
            samples[i] = MPI_Wtime();
        }
        receive_numbered(size, 0, i);
        if (rank == 1) send_numbered(size, 0, i);
    }
    return half_middle_interval(count);
}

/* Messages a second, from blocking calls. */
static double one_by_one(int size, long count) {
    double start = MPI_Wtime();
    for (long i = 0; i < count; i++) (rank == 0 ? send_numbered : receive_numbered)(size, 0, i);
    MPI_Barrier(MPI_COMM_WORLD);
    return count / (MPI_Wtime() - start);
}

/* Messages a second, from windows of requests on one buffer, as the usual MPI benchmarks do. */
static double windowed(int size, long count) {
    MPI_Request requests[WINDOW];
    stamp(outgoing, size, count);
    double start = MPI_Wtime();
    for (long left = count; left > 0; left -= WINDOW) {
        int window = left < WINDOW ? left : WINDOW;
        for (int i = 0; i < window; i++) {
            if (rank == 0) MPI_Isend(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
            else MPI_Irecv(incoming, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
        if (rank == 1) check(incoming, size, count);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return count / (MPI_Wtime() - start);
}

/* MPI is given the better of its two ways to stream. */
static double rate(int size, long count) {
    double blocking = one_by_one(size, count), overlapped = windowed(size, count);
    return blocking > overlapped ? blocking : overlapped;
}

static double bandwidth(int size, long count) {
    return size * rate(size, count);
}

/* Nanoseconds to receive each of `depth` waiting messages, in reverse order. */
static double match(int depth, long count) {
    double spent = 0;
    for (long i = 0; i < count; i++) {
        if (rank == 1) {
            for (int tag = 0; tag <= depth; tag++) send_numbered(8, tag, tag);
        } else {
            receive_numbered(8, depth, depth);
            double start = MPI_Wtime();
            for (int tag = depth - 1; tag >= 0; tag--) receive_numbered(8, tag, tag);
            spent += MPI_Wtime() - start;
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return spent * 1e9 / count / depth;
}

/* Nanoseconds a call. The size plays no part. */
static double barrier(int size, long count) {
    double start = MPI_Wtime();
    (void)size;
    for (long i = 0; i < count; i++) MPI_Barrier(MPI_COMM_WORLD);
    return (MPI_Wtime() - start) * 1e9 / count;
}

/* Nanoseconds a call, to sum 64-bit words. */
static double allreduce(int size, long count) {
    require(size % 8 == 0, "the size of an allreduce is a multiple of 8");
    double start = MPI_Wtime();
    for (long i = 0; i < count; i++) {
        stamp(outgoing, size, i);
        MPI_Allreduce(outgoing, incoming, size / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        check(incoming, size, 2 * i);
    }
    return (MPI_Wtime() - start) * 1e9 / count;
}

/* Rounds of about 10 ms. Those that begin in the first fifth of the time only warm up. */
static void measure(const char *name, double (*workload)(int, long), int amount, double seconds) {
    double start = MPI_Wtime(), before = cache_line();
    for (long count = 1, printed = 0; count > 0;) {
        double begun = MPI_Wtime(), figure = workload(amount, count), took = MPI_Wtime() - begun;
        double after = cache_line();
        if (rank == 0 && begun - start >= seconds / 4) {
            printf("%s:%d %f %.0f %.0f\n", name, amount, figure, before, after);
            printed++;
        }
        before = after;
        count = count * 0.01 / took + 1;
        if (count >= MOST_SAMPLES) count = MOST_SAMPLES - 1;
        if (printed && MPI_Wtime() - start >= seconds * 1.25) count = 0;
        MPI_Bcast(&count, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    }
}

static void share_lines(MPI_Win *window) {
    const int page = 4096, bytes = 2 * LINES * sizeof(struct line) + page;
    char *base;
    MPI_Aint size;
    int unit;
    MPI_Win_allocate_shared(rank ? 0 : bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, window);
    MPI_Win_shared_query(*window, 0, &size, &unit, &base);
    struct line *lines = (struct line *)(base + -(uintptr_t)base % page);
    my_lines = lines + rank * LINES;
    their_lines = lines + !rank * LINES;
    memset(my_lines, 0, LINES * sizeof(struct line));
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        double (*run)(int, long);
    } workloads[] = {{"latency", latency}, {"rate", rate}, {"bandwidth", bandwidth}, {"match", match},
                     {"windowed", windowed}, {"barrier", barrier}, {"allreduce", allreduce}, {0}};
    const int largest = 64 << 20;
    int ranks;
    MPI_Win window;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(ranks == 2 && count > 2, "usage: mpirun -n 2 mpi SECONDS WORKLOAD:AMOUNT...");
    share_lines(&window);
    outgoing = aligned_alloc(4096, largest);
    incoming = aligned_alloc(4096, largest);
    require(outgoing && incoming, "out of memory");
    memset(outgoing, 1, largest);
    memset(incoming, 1, largest);
    for (int i = 2; i < count; i++) {
        char name[16];
        int amount, chosen = 0;
        int fields = sscanf(arguments[i], "%15[a-z]:%9d", name, &amount);
        require(fields == 2 && amount > 0 && amount <= largest, "an amount is from 1 to 67108864");
        while (workloads[chosen].name && strcmp(workloads[chosen].name, name)) chosen++;
        require(workloads[chosen].name != NULL, "a workload is latency, rate, bandwidth, match, windowed, barrier or allreduce");
        measure(name, workloads[chosen].run, amount, atof(arguments[1]));
    }
    MPI_Win_free(&window);
    return MPI_Finalize();
}
