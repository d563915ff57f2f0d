/* The wire. All ports are on one switch, and a datagram that is not for its queue pair is dropped without a word. */
#include "model.h"
#include <sys/epoll.h>

static struct sockaddr_in loopback(uint16_t port) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

/* A bit for each queue pair of any process that is in some group. */
static _Atomic uint64_t *members;
static FILE *trace;

void note_groups(const struct qp *q) {
    int is_member = 0;
    for (size_t at = 0; at < COUNT(q->groups); at++) is_member |= !IN6_IS_ADDR_UNSPECIFIED(&q->groups[at].gid);
    if (is_member) members[q->number / 64] |= 1ull << q->number % 64;
    else members[q->number / 64] &= ~(1ull << q->number % 64);
}

/* Gives the queue pair its number. */
int plug(struct qp *q) {
    if (!members) members = map_file("/sys/class/soft-mlx5/members", 65536 / 8, 0);
    if (!trace && getenv("SOFT_MLX5_TRACE") && (trace = fopen(getenv("SOFT_MLX5_TRACE"), "ae"))) setlinebuf(trace);
    struct sockaddr_in place = loopback(0);
    if ((q->socket = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)) < 0) return -1;
    if (setsockopt(q->socket, SOL_SOCKET, SO_RCVBUFFORCE, &(int){16 << 20}, sizeof(int)))
        setsockopt(q->socket, SOL_SOCKET, SO_RCVBUF, &(int){16 << 20}, sizeof(int));
    if (bind(q->socket, (void *)&place, sizeof place) || getsockname(q->socket, (void *)&place, &(socklen_t){sizeof place}) ||
        epoll_ctl(all.sockets, EPOLL_CTL_ADD, q->socket, &(struct epoll_event){EPOLLIN, {q}}))
        FAIL("cannot make a queue pair's socket: %m");
    q->number = ntohs(place.sin_port);
    return note_groups(q), 0;
}

void unplug(struct qp *q) {
    epoll_ctl(all.sockets, EPOLL_CTL_DEL, q->socket, 0);
    close(q->socket);
}

static void write_trace(const struct port *port, const struct mlx5_wqe_av *path, const struct packet *packet, uint32_t len, uint32_t entry_size) {
    char route[256] = "", from[INET6_ADDRSTRLEN], to[INET6_ADDRSTRLEN];
    const uint8_t *mac = path->rmac;
    if (packet->is_global)
        sprintf(route, " sgid_index %u sgid %s dgid %s class %u hops %u flow %u", be32toh(path->grh_gid_fl) >> 20 & 255,
                inet_ntop(AF_INET6, &packet->sgid, from, sizeof from), inet_ntop(AF_INET6, &packet->dgid, to, sizeof to),
                path->tclass, path->hop_limit, be32toh(path->grh_gid_fl) & 0xfffff);
    if (port->is_roce)
        sprintf(strchr(route, 0), " udp_port %u mac %02x:%02x:%02x:%02x:%02x:%02x", be16toh(path->rlid), mac[0], mac[1], mac[2], mac[3], mac[4], mac[5]);
    fprintf(trace, "dlid %u sl %u payload %u entry %u device %s slid %u rate %u pkey %#06x from %u to %u%s\n", packet->dlid, packet->sl, len,
            entry_size, port->name, packet->slid, path->stat_rate_sl >> 4, packet->pkey, packet->source, packet->destination, route);
}

static void carry(const struct qp *from, uint32_t to, const struct packet *packet, uint32_t len) {
    struct sockaddr_in place = loopback(to);
    if (to < 65536) sendto(from->socket, packet, offsetof(struct packet, bytes) + len, 0, (void *)&place, sizeof place);
}

/* Fills in the packet's headers. As on hardware, the P_Key and the source GID are whatever their entries hold now. */
void transmit(const struct qp *q, const struct mlx5_wqe_av *path, struct packet *packet, uint32_t len, uint32_t entry_size) {
    struct port *port = q->context->port;
    uint32_t route = be32toh(path->grh_gid_fl), is_long = be32toh(path->dqp_dct) >> 31;
    packet->qkey = be32toh(path->key.qkey.qkey), packet->pkey = port->pkeys[q->pkey_index];
    packet->source = q->number, packet->destination = be32toh(path->dqp_dct) & 0xffffff;
    packet->is_roce = port->is_roce, packet->is_global = is_long && (port->is_roce || route >> 30 & 1);
    packet->sl = (path->stat_rate_sl & 15) >> port->is_roce;
    packet->slid = port->is_roce ? 0 : port->lid | (path->fl_mlid & ((1 << port->lmc) - 1));
    packet->dlid = port->is_roce ? 0 : be16toh(path->rlid);
    packet->sgid = port->gids[(route >> 20 & 255) % COUNT(port->gids)];
    memcpy(&packet->dgid, path->rgid, sizeof packet->dgid);
    if (trace) write_trace(port, path, packet, len, entry_size);
    port->sent++;
    if (!port->is_up || len > port->mtu || (packet->is_global && IN6_IS_ADDR_UNSPECIFIED(&packet->sgid.address))) return;
    if (packet->destination != GROUP_PAIR) return carry(q, packet->destination, packet, len);
    for (uint32_t word = 0; word < 65536 / 64; word++)
        for (uint64_t bits = members[word]; bits; bits &= bits - 1) carry(q, word * 64 + __builtin_ctzll(bits), packet, len);
}

static int is_addressed_to(const struct qp *q, const struct packet *packet) {
    const struct port *port = q->context->port;
    if (packet->destination == GROUP_PAIR) {
        for (const struct group *it = q->groups; packet->is_global && it < q->groups + COUNT(q->groups); it++)
            if (IN6_ARE_ADDR_EQUAL(&it->gid, &packet->dgid) && (port->is_roce || it->lid == packet->dlid)) return 1;
        return 0;
    }
    if (!port->is_roce && (packet->dlid ^ port->lid) >> port->lmc) return 0;
    if (!packet->is_global) return !port->is_roce && !port->needs_grh;
    if (IN6_IS_ADDR_V4MAPPED(&packet->sgid.address) != IN6_IS_ADDR_V4MAPPED(&packet->dgid)) return 0;
    for (const struct gid *it = port->gids; it < port->gids + COUNT(port->gids); it++)
        if (IN6_ARE_ADDR_EQUAL(&it->address, &packet->dgid) && it->is_v2 == packet->sgid.is_v2) return 1;
    return 0;
}

int is_for(const struct qp *q, const struct packet *packet) {
    const struct port *port = q->context->port;
    uint16_t pkey = port->pkeys[q->pkey_index];
    int shares_partition = pkey & 0x7fff && !((pkey ^ packet->pkey) & 0x7fff) && (pkey | packet->pkey) & 0x8000;
    return port->is_up && port->is_roce == packet->is_roce && shares_partition && packet->qkey == q->qkey && is_addressed_to(q, packet);
}
