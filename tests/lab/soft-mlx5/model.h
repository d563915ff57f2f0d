/* A software ConnectX adapter, preloaded under the installed, unchanged libibverbs and libmlx5.
 *
 *   device_file.c  takes over the device file
 *   commands.c     answers what is written to it, as the kernel would
 *   card.c         a thread that reads real work queue entries and writes real completion entries
 *   fabric.c       carries datagrams between processes: a queue pair's number is a UDP port on loopback
 *   events.c       completion events and asynchronous events
 *
 * One lock guards all of a process's objects. A handle is an index into its table. */
#pragma once
#include "port.h"
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>

#define EXPORTED __attribute__((visibility("default")))
#define DOORBELL(record) be32toh(__atomic_load_n(record, __ATOMIC_ACQUIRE))
enum { MOST = 4096, BLOCK = 64, GRH = 40, MTU = 4096, GROUP_PAIR = 0xffffff, CLOCK_KHZ = 156250 };

/* A pipe whose reading end the program has. */
struct channel { int reader, writer; };
struct context { struct port *port; struct channel events; uint32_t events_seen; __be64 *clock; };
struct region { uint64_t start, len; };
struct cq { char *ring; __be32 *doorbell; uint32_t size, entry, next, solicited, events; struct channel *channel; uint64_t handle; };
struct qp {
    struct context *context;
    char *receives, *sends;
    __be32 *doorbell;
    uint32_t receive_count, receive_shift, send_count, user_index, number, qkey, pkey_index, state, events;
    uint16_t next_receive, next_send, next_noted;
    /* By block: when the entry there is to be read, and a digest of it and its buffers from when it was first seen. */
    struct note { uint64_t due, digest; } *notes;
    struct cq *send_cq, *receive_cq;
    struct group { struct in6_addr gid; uint16_t lid; } groups[4];
    uint64_t handle;
    int socket;
};
struct packet {
    uint32_t qkey, source, destination;
    uint16_t slid, dlid, pkey;
    uint8_t sl, solicits, is_roce, is_global;
    struct gid sgid;
    struct in6_addr dgid;
    char bytes[MTU];
};

extern struct objects {
    struct context contexts[MOST];
    struct channel channels[MOST];
    struct region regions[MOST];
    struct cq cqs[MOST];
    struct qp qps[MOST];
    /* No slot from these on has been used. */
    int contexts_used, regions_used, cqs_used, qps_used;
    /* An epoll descriptor over the queue pairs' sockets, once the card's thread runs. */
    int sockets;
} all;
extern pthread_mutex_t lock;

int open_context(const char *device_file);
int obey(struct context *context, int command, int extended, char *in, char *out);

void start_card(void);
__be64 tick(void);

int plug(struct qp *q);
void unplug(struct qp *q);
void note_groups(const struct qp *q);
void transmit(const struct qp *q, const struct mlx5_wqe_av *path, struct packet *packet, uint32_t len, uint32_t entry_size);
int is_for(const struct qp *q, const struct packet *packet);

int open_channel(struct channel *channel);
void raise_events(void);
uint32_t withdraw_events(const struct channel *channel, uint64_t handle, size_t size);
