/* Jobs of two ranks in which rank 1 goes wrong, as the argument says. Rank 0 prints what it saw. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { COUNT = 1000 };

int main(int argc, char **argv) {
    int rank, number, received = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (strcmp(argv[1], "refuses") == 0) {
        /* The send returns before the refusal comes, and no receive names a peer. */
        if (rank == 0) MPI_Send(&rank, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(&number, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (strcmp(argv[1], "fails") == 0) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 1) exit(3);
        MPI_Recv(&number, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        int is_killed = strcmp(argv[1], "exits") != 0;
        for (int i = 0; i < COUNT; i++) (is_killed && i == COUNT - 1 ? MPI_Ssend : MPI_Send)(&i, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
        if (is_killed) raise(SIGKILL);
        exit(0);
    } else {
        usleep(300000);
        for (int i = 0; i < COUNT; i++)
            received += !MPI_Recv(&number, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE) && number == i;
        printf("received %d", received);
        if (strcmp(argv[1], "dies") == 0) {
            printf(", then failed %d", !!MPI_Probe(1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
            printf(" %d", !!MPI_Recv(&number, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
            printf(" %d", !!MPI_Send(&number, 1, MPI_INT, 1, 0, MPI_COMM_WORLD));
        }
        printf("\n");
    }
    /* MPI_Finalize would wait for rank 1. */
    return 0;
}
