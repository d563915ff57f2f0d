/* What MPI 4 adds for a pml: communicators that are made from groups, and partitioned sends. For an even
 * number of ranks. The argument is `world`, which calls MPI_Init too, or `alone`, which starts MPI twice without. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) ((holds) ? (void)0 : fail(__LINE__, #holds))

static void fail(int line, const char *text) {
    fprintf(stderr, "sessions.c:%d: %s does not hold\n", line, text);
    exit(1);
}

static MPI_Comm from_group(MPI_Group group, const char *name) {
    MPI_Comm made;
    MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &made);
    return made;
}

/* Each carries one message of the same tag, and they are received in the reverse order. */
static void keep_their_messages_apart(MPI_Comm *each, int count) {
    int rank, number;
    MPI_Comm_rank(each[0], &rank);
    for (int i = 0; i < count; i++) MPI_Send(&i, 1, MPI_INT, rank ^ 1, 0, each[i]);
    while (count--) {
        MPI_Recv(&number, 1, MPI_INT, rank ^ 1, 0, each[count], MPI_STATUS_IGNORE);
        CHECK(number == count);
    }
}

static void two_halves_meet(MPI_Group all) {
    int rank, size, sum;
    MPI_Group halves[2];
    MPI_Comm both;
    MPI_Group_rank(all, &rank), MPI_Group_size(all, &size);
    for (int i = 0; i < 2; i++) MPI_Group_range_incl(all, 1, (int[][3]){{i, size - 1, 2}}, &halves[i]);
    MPI_Intercomm_create_from_groups(halves[rank % 2], 0, halves[!(rank % 2)], 0, "halves",
                                     MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &both);
    MPI_Allreduce(&(int){rank % 2}, &sum, 1, MPI_INT, MPI_SUM, both);
    CHECK(sum == (rank % 2 ? 0 : size / 2));
    MPI_Comm_free(&both), MPI_Group_free(&halves[0]), MPI_Group_free(&halves[1]);
}

static void session(int has_world) {
    MPI_Session session;
    MPI_Group all, self;
    MPI_Comm each[4], own = MPI_COMM_NULL;
    int rank;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Group_from_session_pset(session, "mpi://SELF", &self);
    MPI_Group_rank(all, &rank);
    /* The ranks now differ in the next free index. */
    if (rank == 0) own = from_group(self, "own");
    each[0] = from_group(all, "first"), each[1] = from_group(all, "second"), each[3] = MPI_COMM_WORLD;
    MPI_Comm_dup(each[0], &each[2]);
    keep_their_messages_apart(each, 3 + has_world);
    two_halves_meet(all);
    for (int i = 0; i < 3; i++) MPI_Comm_free(&each[i]);
    if (rank == 0) MPI_Comm_free(&own);
    MPI_Group_free(&all), MPI_Group_free(&self);
    MPI_Session_finalize(&session);
}

static void partitions(void) {
    enum { PARTS = 8, INTS = 10000 };
    static int data[PARTS * INTS];
    int rank;
    MPI_Request request;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank % 2) MPI_Precv_init(data, PARTS, INTS, MPI_INT, rank - 1, 1, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
    else MPI_Psend_init(data, PARTS, INTS, MPI_INT, rank + 1, 1, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
    for (int round = 1; round < 4; round++) {
        for (int i = 0; i < PARTS * INTS; i++) data[i] = rank % 2 ? -1 : round * i;
        MPI_Start(&request);
        for (int part = PARTS; rank % 2 == 0 && part--;) MPI_Pready(part, request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < PARTS * INTS; i++) CHECK(data[i] == round * i);
    }
    MPI_Request_free(&request);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    if (strcmp(argv[1], "alone") == 0) return session(0), session(0), 0;
    MPI_Init(&argc, &argv);
    session(1);
    partitions();
    return MPI_Finalize();
}
