/* Rank 0 sends windows of small messages to rank 1, on UDP in a network namespace of their own. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW = 64, ENOUGH = 20, SURPRISES = 3 };
enum tag { ANSWER, SIGNAL, END };

static sigset_t signals;

/* Those that the namespace has sent. */
static long datagrams(void) {
    char line[1024];
    long sent = -1;
    FILE *file = fopen("/proc/net/snmp", "r");
    while (sent < 0 && fgets(line, sizeof line, file)) sscanf(line, "Udp: %*d %*d %*d %ld", &sent);
    fclose(file);
    return sent;
}

static void send_window(enum tag tag) {
    int numbers[WINDOW];
    MPI_Request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++) numbers[i] = i, MPI_Isend(&numbers[i], 1, MPI_INT, 1, tag, MPI_COMM_WORLD, &requests[i]);
    /* No MPI call comes to move what was held. */
    if (tag == SIGNAL) sigwaitinfo(&signals, NULL);
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    MPI_Recv(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static enum tag receive_window(int sender) {
    MPI_Status status;
    for (int i = 0, number; i < WINDOW; i++) {
        MPI_Recv(&number, 1, MPI_INT, 0, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        if (number != i) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (status.MPI_TAG == SIGNAL) kill(sender, SIGUSR2);
    MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
    return status.MPI_TAG;
}

int main(int argc, char **argv) {
    int rank, sender = getpid();
    sigemptyset(&signals), sigaddset(&signals, SIGUSR2), sigprocmask(SIG_BLOCK, &signals, NULL);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Bcast(&sender, 1, MPI_INT, 0, MPI_COMM_WORLD);
    while (rank == 1 && receive_window(sender) != END) {}
    for (int surprise = 0; rank == 0 && surprise < SURPRISES; surprise++) {
        for (int in_a_row = 0; in_a_row < ENOUGH;) {
            long before = datagrams();
            send_window(ANSWER);
            in_a_row = datagrams() - before < WINDOW / 4 ? in_a_row + 1 : 0;
        }
        send_window(SIGNAL);
    }
    if (rank == 0) send_window(END);
    return MPI_Finalize();
}
