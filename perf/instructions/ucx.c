/* The same ping-pong through UCX, on the transport that UCX_TLS names: ucx am|tag MESSAGES. */
#include <string.h>
#include <ucp/api/ucp.h>

#include "turns.h"

enum { CHANNEL = 0, TAG = 1 };
static const uint64_t MESSAGE = 7;

static struct end {
    ucp_worker_h worker;
    ucp_ep_h peer;
    ucp_request_param_t receive;
    uint64_t room;
    bool is_awaiting;
} ends[2];
static bool is_tagged;

static ucs_status_t take_active(void *end, const void *header, size_t header_len, void *data, size_t len,
                                const ucp_am_recv_param_t *details) {
    (void)header, (void)header_len, (void)details;
    ((struct end *)end)->is_awaiting = len != sizeof MESSAGE || memcmp(data, &MESSAGE, sizeof MESSAGE);
    return UCS_OK;
}

static void take_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *details, void *end) {
    (void)details;
    ((struct end *)end)->is_awaiting = status != UCS_OK;
    ucp_request_free(request);
}

void counted_send(int end) {
    static const ucp_request_param_t defaults;
    ucs_status_ptr_t request = is_tagged
        ? ucp_tag_send_nbx(ends[end].peer, &MESSAGE, sizeof MESSAGE, TAG, &defaults)
        : ucp_am_send_nbx(ends[end].peer, CHANNEL, NULL, 0, &MESSAGE, sizeof MESSAGE, &defaults);
    if (!request) return;
    CHECK(UCS_PTR_IS_ERR(request));
    ucp_request_free(request);
}

bool counted_receive(int end) {
    struct end *own = &ends[end];
    if (!own->is_awaiting) {
        own->is_awaiting = true;
        if (is_tagged) ucp_tag_recv_nbx(own->worker, &own->room, sizeof own->room, TAG, UINT64_MAX, &own->receive);
    }
    ucp_worker_progress(own->worker);
    return !own->is_awaiting;
}

static void poll_sender(int end) { ucp_worker_progress(ends[end].worker); }

/* UCX takes send completions only in a poll that finds no message, so each end is given one now and then. Its clock is
 * the processor's counter, so `run` puts its timers off instead. */
static void pass_time(int turn) {
    if (turn % 64 < 2) poll_sender(turn % 2);
}

static void open_end(struct end *own) {
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = is_tagged ? UCP_FEATURE_TAG : UCP_FEATURE_AM};
    CHECK(ucp_init(&features, NULL, &context));
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &own->worker));
    own->receive = (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .cb.recv = take_tagged, .user_data = own};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = CHANNEL, .cb = take_active, .arg = own};
    if (!is_tagged) CHECK(ucp_worker_set_am_recv_handler(own->worker, &handler));
}

int main(int count, char **arguments) {
    CHECK(count != 3);
    is_tagged = !strcmp(arguments[1], "tag");
    for (int end = 0; end < 2; end++) open_end(&ends[end]);
    for (int end = 0; end < 2; end++) {
        ucp_worker_attr_t other = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
        CHECK(ucp_worker_query(ends[1 - end].worker, &other));
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = other.address};
        CHECK(ucp_ep_create(ends[end].worker, &to, &ends[end].peer));
    }
    take_turns(atoi(arguments[2]));
}
