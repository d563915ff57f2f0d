/* The kernel's part: making, changing and destroying objects. Datagram queue pairs only; any other kind is refused. */
#include "model.h"
#include <rdma/mlx5-abi.h>

struct objects all;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define AS(type, bytes) ((struct type *)(bytes))
#define VACANT(table, field) ({ \
    int i = 1; \
    while (all.table[i].field) if (++i == MOST) FAIL("out of " #table); \
    if (i >= all.table##_used) all.table##_used = i + 1; \
    i; })

int open_context(const char *device_file) {
    char path[512];
    snprintf(path, sizeof path, "%s/class/infiniband_verbs/%s/device/port", sysfs(), device_file);
    /* The model is not told when a device is closed, so a slot is never used again. */
    if (++all.contexts_used == MOST) FAIL("out of contexts");
    struct port *port = map_file(path, sizeof *port, 0);
    all.contexts[all.contexts_used] = (struct context){port, .events_seen = port->event_count};
    start_card();
    return all.contexts_used;
}

static int create_qp(struct context *context, int extended, char *in, char *out) {
    struct ib_uverbs_ex_create_qp *asked = (void *)(extended ? in : in + 8);
    struct mlx5_ib_create_qp *own = (void *)(in + (extended ? sizeof *asked : sizeof(struct ib_uverbs_create_qp)));
    if (asked->qp_type != IBV_QPT_UD) return EOPNOTSUPP;
    if (context->port->refuse_create) return ENOMEM;
    int at = VACANT(qps, number);
    struct qp *q = all.qps + at;
    *q = (struct qp){context, (char *)own->buf_addr, (char *)own->buf_addr + (own->rq_wqe_count << own->rq_wqe_shift),
        (__be32 *)own->db_addr, own->rq_wqe_count, own->rq_wqe_shift, own->sq_wqe_count, own->uidx,
        .send_cq = all.cqs + asked->send_cq_handle, .receive_cq = all.cqs + asked->recv_cq_handle, .handle = asked->user_handle};
    if (plug(q)) return errno;
    q->notes = calloc(q->send_count, sizeof *q->notes);
    context->port->created++;
    *AS(ib_uverbs_create_qp_resp, out) = (struct ib_uverbs_create_qp_resp){at, q->number, asked->max_send_wr,
        asked->max_recv_wr, asked->max_send_sge, asked->max_recv_sge, asked->max_inline_data, 0};
    /* Its own doorbell page if it brings one, else one that queue pairs share, as the kernel gives from the third on. */
    AS(mlx5_ib_create_qp_resp, out + (extended ? sizeof(struct ib_uverbs_ex_create_qp_resp) : sizeof(struct ib_uverbs_create_qp_resp)))
        ->bfreg_index = own->flags & MLX5_QP_FLAG_BFREG_INDEX ? own->bfreg_index : 1;
    return 0;
}

static int modify_qp(struct qp *q, const struct ib_uverbs_modify_qp *asked) {
    static const int comes_from[] = {
        [IBV_QPS_RESET] = ~0, [IBV_QPS_INIT] = 1 << IBV_QPS_RESET | 1 << IBV_QPS_INIT, [IBV_QPS_RTR] = 1 << IBV_QPS_INIT,
        [IBV_QPS_RTS] = 1 << IBV_QPS_RTR | 1 << IBV_QPS_RTS | 1 << IBV_QPS_SQE, [IBV_QPS_ERR] = ~0};
    struct port *port = q->context->port;
    uint32_t state = asked->attr_mask & IBV_QP_STATE ? asked->qp_state : q->state;
    if (state >= COUNT(comes_from) || !(comes_from[state] >> q->state & 1)) return EINVAL;
    if (asked->attr_mask & IBV_QP_PKEY_INDEX) {
        if (state == IBV_QPS_RTS || asked->pkey_index >= COUNT(port->pkeys)) return EINVAL;
        q->pkey_index = asked->pkey_index;
    }
    if (asked->attr_mask & IBV_QP_QKEY) q->qkey = asked->qkey;
    if (state == IBV_QPS_RESET) {
        if (port->refuse_reset) return q->state = IBV_QPS_ERR, EINVAL;
        q->next_send = q->next_noted = q->next_receive = 0, port->resets++;
    }
    return q->state = state, 0;
}

/* Puts `now` where `before` is among the queue pair's groups. All zeros is a free place. */
static int swap_group(struct qp *q, struct group before, struct group now) {
    for (struct group *it = q->groups; it < q->groups + COUNT(q->groups); it++)
        if (IN6_ARE_ADDR_EQUAL(&it->gid, &before.gid) && it->lid == before.lid) return *it = now, note_groups(q), 1;
    return 0;
}

static int attach(const struct ib_uverbs_attach_mcast *asked, int is_attaching) {
    struct qp *q = all.qps + asked->qp_handle;
    struct port *port = q->context->port;
    struct group none = {0}, group = {.lid = asked->mlid};
    memcpy(&group.gid, asked->gid, sizeof group.gid);
    if (port->no_multicast) return EOPNOTSUPP;
    if (!port->is_roce && (asked->gid[0] != 0xff || group.lid < 0xc000 || group.lid == 0xffff)) return EINVAL;
    if (is_attaching && swap_group(q, group, group)) return 0;
    if (!(is_attaching ? swap_group(q, none, group) : swap_group(q, group, none))) return is_attaching ? ENOMEM : EINVAL;
    port->attached += is_attaching ? 1 : -1;
    return 0;
}

static int destroy_qp(struct qp *q, struct ib_uverbs_destroy_qp_resp *answer) {
    for (size_t at = 0; at < COUNT(q->groups); at++)
        if (!IN6_IS_ADDR_UNSPECIFIED(&q->groups[at].gid)) return EBUSY;
    /* A real card has sent all that was posted long before its firmware takes this command. */
    if (q->state == IBV_QPS_RTS && q->send_count) send_posted(q);
    answer->events_reported = q->events - withdraw_events(&q->context->events, q->handle, sizeof(struct ib_uverbs_async_event_desc));
    unplug(q), free(q->notes), *q = (struct qp){0};
    return 0;
}

/* `in` and `out` are the command's own parts; the provider's follow them. Gives an errno. */
int obey(struct context *context, int command, int extended, char *in, char *out) {
    struct port *port = context->port;
    int at;
    switch (command) {
    case IB_USER_VERBS_CMD_GET_CONTEXT:
        if (open_channel(&context->events)) return errno;
        *AS(ib_uverbs_get_context_resp, out) = (struct ib_uverbs_get_context_resp){context->events.reader, 1};
        *AS(mlx5_ib_alloc_ucontext_resp, out + 8) = (struct mlx5_ib_alloc_ucontext_resp){
            .qp_tab_size = 1 << 17, .bf_reg_size = 512, .tot_bfregs = 16, .cache_line_size = 64, .max_sq_desc_sz = 1024,
            .max_rq_desc_sz = 512, .max_send_wqebb = 32768, .max_recv_wr = 32768, .max_srq_recv_wr = 32767, .num_ports = 1,
            .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp), .cqe_version = 1, .log_uar_size = 12,
            .num_uars_per_page = 1, .num_dyn_bfregs = 1024, .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
            .comp_mask = MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET};
        return 0;
    case IB_USER_VERBS_CMD_QUERY_DEVICE:
        *AS(ib_uverbs_query_device_resp, out) = (struct ib_uverbs_query_device_resp){
            .node_guid = htobe64(port->guid), .sys_image_guid = htobe64(port->guid), .max_mr_size = ~0ull, .page_size_cap = ~0xfffull,
            .vendor_id = 0x2c9, .vendor_part_id = 4123, .max_qp = MOST, .max_qp_wr = 32768, .max_sge = 30, .max_cq = MOST,
            .max_cqe = (1 << 22) - 1, .max_mr = MOST, .max_pd = MOST, .max_ah = 1 << 30, .max_pkeys = COUNT(port->pkeys),
            .max_mcast_grp = port->no_multicast ? 0 : MOST,
            .max_mcast_qp_attach = MOST, .max_total_mcast_qp_attach = MOST, .phys_port_cnt = 1};
        if (extended) {
            struct ib_uverbs_ex_query_device_resp *more = (void *)out;
            more->response_length = offsetof(struct ib_uverbs_ex_query_device_resp, device_cap_flags_ex);
            more->timestamp_mask = INT64_MAX, more->hca_core_clock = port->no_clock ? 0 : CLOCK_KHZ;
        }
        return 0;
    case IB_USER_VERBS_CMD_QUERY_PORT:
        *AS(ib_uverbs_query_port_resp, out) = (struct ib_uverbs_query_port_resp){
            .max_msg_sz = 1 << 30, .gid_tbl_len = COUNT(port->gids), .pkey_tbl_len = COUNT(port->pkeys), .lid = port->lid, .lmc = port->lmc,
            .sm_lid = !port->is_roce, .state = port->is_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN, .phys_state = port->is_up ? 5 : 2,
            .max_mtu = IBV_MTU_4096, .active_mtu = __builtin_ctz(port->mtu / 128), .active_width = port->width, .active_speed = port->speed,
            .link_layer = port->is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
            .flags = port->is_roce || port->needs_grh ? IBV_QPF_GRH_REQUIRED : 0};
        return 0;
    case IB_USER_VERBS_CMD_CREATE_AH: { /* Only on RoCE, for the neighbour's MAC address: 02:00 and the end of its GID. */
        struct ib_uverbs_global_route *route = &AS(ib_uverbs_create_ah, in)->attr.grh;
        struct mlx5_ib_create_ah_resp *own = (void *)(out + sizeof(struct ib_uverbs_create_ah_resp));
        if (route->sgid_index >= COUNT(port->gids) || IN6_IS_ADDR_UNSPECIFIED(&port->gids[route->sgid_index].address)) return ENODATA;
        if (port->refuse_handles && port->refuse_handles--) return ETIMEDOUT;
        own->dmac[0] = 2, memcpy(own->dmac + 2, route->dgid + 12, 4);
        return 0;
    }
    case IB_USER_VERBS_CMD_REG_MR:
        at = VACANT(regions, len);
        all.regions[at] = (struct region){AS(ib_uverbs_reg_mr, in)->start, AS(ib_uverbs_reg_mr, in)->length};
        *AS(ib_uverbs_reg_mr_resp, out) = (struct ib_uverbs_reg_mr_resp){at, at, at};
        return 0;
    case IB_USER_VERBS_CMD_DEREG_MR:
        return all.regions[AS(ib_uverbs_dereg_mr, in)->mr_handle].len = 0;
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: {
        struct channel channel;
        if (open_channel(&channel)) return errno;
        all.channels[channel.reader % MOST] = channel, AS(ib_uverbs_create_comp_channel_resp, out)->fd = channel.reader;
        return 0;
    }
    case IB_USER_VERBS_CMD_CREATE_CQ: {
        struct ib_uverbs_ex_create_cq *asked = (void *)(extended ? in : in + 8);
        struct mlx5_ib_create_cq *own = (void *)(in + (extended ? sizeof *asked : sizeof(struct ib_uverbs_create_cq)));
        at = VACANT(cqs, ring);
        all.cqs[at] = (struct cq){(char *)own->buf_addr, (__be32 *)own->db_addr, asked->cqe + 1, own->cqe_size,
            .channel = asked->comp_channel < 0 ? 0 : all.channels + asked->comp_channel % MOST, .handle = asked->user_handle};
        *AS(ib_uverbs_create_cq_resp, out) = (struct ib_uverbs_create_cq_resp){at, asked->cqe};
        return 0;
    }
    case IB_USER_VERBS_CMD_DESTROY_CQ: {
        struct cq *cq = all.cqs + AS(ib_uverbs_destroy_cq, in)->cq_handle;
        for (struct qp *q = all.qps; q < all.qps + all.qps_used; q++)
            if (q->send_cq == cq || q->receive_cq == cq) return EBUSY;
        if (cq->channel) AS(ib_uverbs_destroy_cq_resp, out)->comp_events_reported = cq->events - withdraw_events(cq->channel, cq->handle, 8);
        return cq->ring = 0, 0;
    }
    case IB_USER_VERBS_CMD_CREATE_QP:
        return create_qp(context, extended, in, out);
    case IB_USER_VERBS_CMD_MODIFY_QP:
        return modify_qp(all.qps + AS(ib_uverbs_modify_qp, in)->qp_handle, (void *)in);
    case IB_USER_VERBS_CMD_QUERY_QP:
        AS(ib_uverbs_query_qp_resp, out)->qp_state = all.qps[AS(ib_uverbs_query_qp, in)->qp_handle].state;
        port->queries++;
        return 0;
    case IB_USER_VERBS_CMD_DESTROY_QP:
        return destroy_qp(all.qps + AS(ib_uverbs_destroy_qp, in)->qp_handle, (void *)out);
    case IB_USER_VERBS_CMD_ATTACH_MCAST:
    case IB_USER_VERBS_CMD_DETACH_MCAST:
        return attach((void *)in, command == IB_USER_VERBS_CMD_ATTACH_MCAST);
    case IB_USER_VERBS_CMD_ALLOC_PD:
    case IB_USER_VERBS_CMD_DEALLOC_PD:
    case IB_USER_VERBS_CMD_DESTROY_AH:
        return 0;
    }
    return EOPNOTSUPP;
}
