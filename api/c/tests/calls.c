// Every call of the C API that the examples leave out, and the errors for bad arguments.

#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <threads.h>
#include <unistd.h>

#include "expect.h"

static const int64_t PATIENCE = 60000000000;
static const char KEY[] = "a key of more than thirty-two characters";
// What `spinwire key dial desk` derives from it.
static const char CREDENTIAL[] = "spinwire-dial:1f2d28187270fcf2707bb32ba0bcf281496a35ea1a1122b1a1698c3f5771db3651dad27e:desk";

static spinwire_worker *near, *far;
static spinwire_peer to_far, to_near;

static void poll_both(void) {
    EXPECT(spinwire_poll(near) >= 0);
    OK(spinwire_idle(far, spinwire_poll(far)));
}

static spinwire_completion next_completion(spinwire_worker *worker) {
    spinwire_completion completion;
    while (spinwire_next_completion(worker, &completion) == SPINWIRE_NONE) poll_both();
    return completion;
}

static void dial_with_a_credential(spinwire_settings *settings) {
    spinwire_node *listener, *dialler;
    spinwire_worker *gateway, *desk;
    spinwire_event event;
    char address[64];
    OK(spinwire_node_start(settings, "127.0.0.1:0", &listener));
    OK(spinwire_settings_set_key(settings, CREDENTIAL));
    OK(spinwire_node_start(settings, NULL, &dialler));
    OK(spinwire_worker_new(listener, &gateway));
    OK(spinwire_worker_new(dialler, &desk));
    OK(spinwire_node_local_address(listener, address, sizeof address));
    OK(spinwire_dial(desk, address, NULL));
    OK(spinwire_wait_event(gateway, PATIENCE, &event));
    EXPECT(event.kind == SPINWIRE_EVENT_UP && strcmp(event.subscriber.name, "desk") == 0);
    spinwire_worker_free(desk);
    spinwire_worker_free(gateway);
    spinwire_node_free(dialler);
    spinwire_node_free(listener);
}

static spinwire_event wait_event(spinwire_worker *worker, spinwire_event_kind kind) {
    spinwire_event event;
    OK(spinwire_wait_event(worker, PATIENCE, &event));
    EXPECT(event.kind == kind);
    return event;
}

static void dial_in_the_background(spinwire_node *dialler, spinwire_settings *settings) {
    spinwire_node *listener;
    spinwire_worker *gateway, *desk;
    spinwire_dial_id dial;
    char refusing[64], listening[64];
    const char *list[] = {refusing, listening}, *no_port = "gateway";
    OK(spinwire_node_start(settings, "127.0.0.1:0", &listener));
    OK(spinwire_worker_new(listener, &gateway));
    OK(spinwire_worker_new(dialler, &desk));
    OK(spinwire_node_local_address(dialler, refusing, sizeof refusing));
    OK(spinwire_node_local_address(listener, listening, sizeof listening));
    REFUSED(spinwire_start_dial(desk, &no_port, 1, NULL, &dial), SPINWIRE_SETUP, "\"gateway\" is not an address");
    REFUSED(spinwire_start_dial(desk, NULL, 1, NULL, &dial), SPINWIRE_INVALID, "`list` is null");
    REFUSED(spinwire_start_dial(desk, list, 2, &(spinwire_dial_options){.reserved[3] = 1}, &dial), SPINWIRE_INVALID, "options.reserved");

    OK(spinwire_start_dial(desk, list, 1, NULL, &dial));
    spinwire_event event = wait_event(desk, SPINWIRE_EVENT_DIAL_FAILED);
    EXPECT(event.dial == dial && event.is_final && event.cause == SPINWIRE_CAUSE_REFUSED && strstr(spinwire_error_message(), refusing));

    OK(spinwire_start_dial(desk, list, 2, &(spinwire_dial_options){.redial = true, .attempt_timeout_ns = 100000000}, &dial));
    for (int round = 0; round < 2; round++) {
        event = wait_event(desk, SPINWIRE_EVENT_UP);
        EXPECT(event.dial == dial && event.address == 1);
        if (round == 1) OK(spinwire_stop_dial(desk, dial));
        spinwire_event theirs;
        do OK(spinwire_wait_event(gateway, PATIENCE, &theirs));
        while (theirs.kind != SPINWIRE_EVENT_UP);
        EXPECT(theirs.dial == 0);
        OK(spinwire_abort(gateway, theirs.peer));
        EXPECT(wait_event(desk, SPINWIRE_EVENT_DOWN).peer == event.peer);
    }
    EXPECT(spinwire_wait_event(desk, 300000000, &event) == SPINWIRE_TIMED_OUT);
    spinwire_worker_free(desk);
    spinwire_worker_free(gateway);
    spinwire_node_free(listener);
}

static void connect_by_key(void) {
    spinwire_settings *settings;
    spinwire_node *listener, *dialler;
    spinwire_event event;
    spinwire_link link;
    char text[64];
    REFUSED(spinwire_settings_load("/no/such/file", &settings), SPINWIRE_SETUP, "/no/such/file");
    OK(spinwire_settings_load(NULL, &settings));
    REFUSED(spinwire_settings_set(settings, "peer_timout", "1s"), SPINWIRE_SETUP, "peer_timeout");
    OK(spinwire_settings_set(settings, "max_message", "1MiB"));
    OK(spinwire_settings_set(settings, "name", "tester"));
    OK(spinwire_settings_set(settings, "bind", "127.0.0.1"));
    OK(spinwire_settings_set(settings, "multicast_ttl", "0"));
    OK(spinwire_settings_set_key(settings, KEY));
    OK(spinwire_node_start(settings, "127.0.0.1:0", &listener));
    OK(spinwire_node_start(settings, NULL, &dialler));
    OK(spinwire_worker_new(listener, &far));
    OK(spinwire_worker_new(dialler, &near));
    OK(spinwire_node_local_address(listener, text, 4));
    EXPECT(strcmp(text, "127") == 0);
    OK(spinwire_node_local_address(listener, text, sizeof text));
    OK(spinwire_dial(near, text, &to_far));
    OK(spinwire_wait_event(far, PATIENCE, &event));
    EXPECT(event.kind == SPINWIRE_EVENT_UP && event.subscriber.name[0] == 0);
    to_near = event.peer;
    OK(spinwire_peer_link(near, to_far, &link));
    EXPECT(link == (strcmp(getenv("SPINWIRE_LINK"), "udp") ? SPINWIRE_LINK_SHM : SPINWIRE_LINK_UDP));
    bool is_up = false, is_encrypted = link != SPINWIRE_LINK_UDP;
    OK(spinwire_peer_is_encrypted(near, to_far, &is_encrypted));
    EXPECT(is_encrypted == (link == SPINWIRE_LINK_UDP));
    EXPECT(spinwire_peer_rail(near, to_far, 0, &is_up, text, sizeof text) == (link == SPINWIRE_LINK_UDP ? SPINWIRE_OK : SPINWIRE_NONE));
    EXPECT(is_up == (link == SPINWIRE_LINK_UDP));
    EXPECT(spinwire_peer_rail(near, to_far, 1, NULL, text, sizeof text) == SPINWIRE_NONE);
    OK(spinwire_peer_describe(near, to_far, text, sizeof text));
    EXPECT(strstr(text, "tester"));
    OK(spinwire_set_peer_timeout(near, to_far, PATIENCE));
    EXPECT(spinwire_node_notice(listener, 1000, text, sizeof text) == SPINWIRE_NONE);
    dial_in_the_background(dialler, settings);
    dial_with_a_credential(settings);
    spinwire_settings_free(settings);
    spinwire_node_free(listener);
    spinwire_node_free(dialler);
}

static void bad_arguments(void) {
    spinwire_address nonsense = {{0}};
    spinwire_completion completion;
    spinwire_event event;
    uint64_t value;
    EXPECT(spinwire_poll(NULL) == SPINWIRE_INVALID);
    REFUSED(spinwire_send(near, to_far, 0, NULL, 1, NULL), SPINWIRE_INVALID, "`data` is null");
    REFUSED(spinwire_send(near, to_far, 0, "", (size_t)-1, NULL), SPINWIRE_INVALID, "negative");
    REFUSED(spinwire_send(near, 0, 0, "", 0, NULL), SPINWIRE_FAILED, "has ended");
    REFUSED(spinwire_send_timed(near, to_far, 0, "", 0, 9, NULL), SPINWIRE_INVALID, "clock");
    REFUSED(spinwire_send_tagged(near, to_far, (spinwire_envelope){.reserved = 1}, "", 0, NULL), SPINWIRE_INVALID, "envelope.reserved");
    REFUSED(spinwire_probe(near, (spinwire_selector){.reserved = 1}, NULL, NULL), SPINWIRE_INVALID, "selector.reserved");
    REFUSED(spinwire_peer_at(near, &nonsense, NULL), SPINWIRE_INVALID, "address");
    REFUSED(spinwire_wait(near, 12345, 0, &completion), SPINWIRE_INVALID, "operation");
    REFUSED(spinwire_wait_event(far, 0, &event), SPINWIRE_TIMED_OUT, "within");
    REFUSED(spinwire_counter(near, "nothing", &value), SPINWIRE_INVALID, "nothing");
    REFUSED(spinwire_pin(near, 4000, NULL), SPINWIRE_SETUP, "4000");
    spinwire_worker_free(NULL);
}

struct seen {
    int count, offers, clock;
    size_t bytes;
};

static bool count(void *context, spinwire_sender *sender, const spinwire_message *message) {
    struct seen *seen = context;
    (void)sender;
    REFUSED(spinwire_poll(far), SPINWIRE_INVALID, "callback");
    if (seen->offers++ == 0) return false;
    EXPECT(message->peer == to_near && message->channel == 7);
    EXPECT(message->len == 0 || ((const char *)message->data)[message->len - 1] == 'x');
    EXPECT(message->sent_ns <= message->received_ns);
    seen->count++, seen->bytes += message->len, seen->clock |= message->clock;
    return true;
}

static void fill(void *context, void *room, size_t len) { memset(room, *(char *)context, len); }

static void send_two(void *context, spinwire_sender *sender) {
    OK(spinwire_sender_send(sender, to_far, 7, "x", 1, NULL));
    OK(spinwire_sender_send_tagged(sender, to_far, (spinwire_envelope){.tag = 1, .immediate = 2}, "tagged", 6, context));
}

static void active_messages(void) {
    static char large[100000];
    struct seen seen = {0};
    uint64_t number, sent, handled;
    spinwire_operation operation;
    memset(large, 'x', sizeof large);
    OK(spinwire_on_message(far, 7, count, &seen));
    REFUSED(spinwire_send_in_place(near, to_far, 7, 2 << 20, fill, "x", NULL), SPINWIRE_TOO_LARGE, "max_message");
    OK(spinwire_send_in_place(near, to_far, 7, 10, fill, "x", NULL));
    OK(spinwire_send_timed(near, to_far, 7, NULL, 0, SPINWIRE_CLOCK_REALTIME, NULL));
    OK(spinwire_batch(near, send_two, &number));
    EXPECT(spinwire_is_handled(near, to_far, number) == SPINWIRE_NONE);
    OK(spinwire_post_active(near, to_far, 7, large, sizeof large, &operation));
    spinwire_completion completion = next_completion(near);
    EXPECT(completion.operation == operation && completion.outcome == SPINWIRE_OUTCOME_SENT);
    EXPECT(number == 4 && seen.count == 4 && seen.offers == 5);
    EXPECT(seen.bytes == 11 + sizeof large && seen.clock == SPINWIRE_CLOCK_REALTIME);
    OK(spinwire_flush(near, to_far, PATIENCE));
    OK(spinwire_is_handled(near, to_far, 5));
    OK(spinwire_keep_warm(near, to_far));
    OK(spinwire_peer_progress(near, to_far, &sent, &handled));
    OK(spinwire_counter(far, "messages_received", &number));
    EXPECT(sent == 5 && handled == 5 && number == 5);
    OK(spinwire_on_message(far, 7, NULL, NULL));
}

static void tagged_messages(void) {
    char first[4] = "", second[8] = "";
    spinwire_selector any = {.ignore = UINT64_MAX};
    spinwire_arrival arrival;
    spinwire_claim *claim;
    spinwire_operation operation;
    OK(spinwire_probe(far, any, &arrival, NULL));
    EXPECT(arrival.source == to_near && arrival.tag == 1 && arrival.immediate == 2 && arrival.len == 6);
    OK(spinwire_probe(far, any, NULL, &claim));
    EXPECT(spinwire_probe(far, any, NULL, NULL) == SPINWIRE_NONE);
    OK(spinwire_post_claimed(far, claim, first, 3, NULL));
    spinwire_completion completion = next_completion(far);
    EXPECT(completion.outcome == SPINWIRE_OUTCOME_TRUNCATED && completion.arrival.len == 6 && !strcmp(first, "tag"));

    struct iovec from[] = {{"gat", 3}, {"hered", 5}}, to[] = {{first, 2}, {second, 7}};
    OK(spinwire_post_receivev(far, (spinwire_selector){.context = 3, .source = to_near}, to, 2, NULL));
    OK(spinwire_post_sendv(near, to_far, (spinwire_envelope){.context = 3, .synchronous = true}, from, 2, NULL));
    EXPECT(next_completion(far).outcome == SPINWIRE_OUTCOME_RECEIVED && !strcmp(second, "thered"));
    EXPECT(next_completion(near).outcome == SPINWIRE_OUTCOME_SENT);

    OK(spinwire_post_receive(far, any, first, sizeof first, &operation));
    EXPECT(spinwire_completion_of(far, operation, &completion) == SPINWIRE_NONE);
    OK(spinwire_cancel(far, operation));
    EXPECT(spinwire_cancel(far, operation) == SPINWIRE_NONE);
    OK(spinwire_completion_of(far, operation, &completion));
    EXPECT(completion.outcome == SPINWIRE_OUTCOME_CANCELLED);
}

struct collected {
    int count;
    spinwire_completion completions[3];
};

static void collect(void *context, const spinwire_completion *completion) {
    struct collected *collected = context;
    REFUSED(spinwire_poll(far), SPINWIRE_INVALID, "callback");
    EXPECT(collected->count < 3);
    collected->completions[collected->count++] = *completion;
}

static void words_come_back_through_a_sink(void) {
    char room[4];
    struct collected collected = {0};
    spinwire_operation operations[3];
    const uint64_t words[] = {UINT64_MAX, 0, 7};
    for (int i = 0; i < 3; i++) OK(spinwire_post_receive(far, (spinwire_selector){.tag = 20 + i}, room, sizeof room, &operations[i]));
    OK(spinwire_set_user_data(far, operations[0], words[0]));
    OK(spinwire_cancel(far, operations[2]));
    OK(spinwire_set_user_data(far, operations[2], words[2]));
    REFUSED(spinwire_set_user_data(near, operations[0], 1), SPINWIRE_INVALID, "operation");
    REFUSED(spinwire_poll_completions(far, NULL, NULL), SPINWIRE_INVALID, "`sink`");
    for (int i = 1; i >= 0; i--) OK(spinwire_send_tagged(near, to_far, (spinwire_envelope){.tag = 20 + i}, "word", 4, NULL));
    while (collected.count < 3) EXPECT(spinwire_poll(near) >= 0 && spinwire_poll_completions(far, collect, &collected) >= 0);
    for (int i = 0; i < 3; i++) {
        spinwire_completion completion = collected.completions[2 - i];
        EXPECT(completion.operation == operations[i] && completion.user_data == words[i]);
        EXPECT(completion.outcome == (i == 2 ? SPINWIRE_OUTCOME_CANCELLED : SPINWIRE_OUTCOME_RECEIVED));
    }
    EXPECT(spinwire_next_completion(far, collected.completions) == SPINWIRE_NONE);
    REFUSED(spinwire_set_user_data(far, operations[0], 1), SPINWIRE_INVALID, "operation");
}

static char group[32];
static spinwire_publisher feed;

static spinwire_delivery next_delivery(spinwire_subscriber *subscriber, spinwire_delivery_kind kind) {
    spinwire_delivery delivery;
    while (spinwire_next_delivery(far, subscriber, &delivery) == SPINWIRE_NONE) poll_both();
    EXPECT(delivery.kind == kind);
    return delivery;
}

static spinwire_event await_event(spinwire_event_kind kind) {
    spinwire_event event = {0};
    while (spinwire_next_event(near, &event) == SPINWIRE_NONE || event.kind != kind || event.publisher != feed) poll_both();
    return event;
}

static void publish_one(void *context, spinwire_sender *sender) { OK(spinwire_sender_publish(sender, feed, NULL, 0, context)); }

static void multicast(void) {
    spinwire_subscriber *subscriber;
    spinwire_delivery delivery;
    spinwire_publisher_info info;
    spinwire_subscriber_info lags[2];
    uint64_t sequence;
    snprintf(group, sizeof group, "239.254.%d.%d:7500", getpid() >> 8 & 255, getpid() & 255);
    REFUSED(spinwire_open_publisher(near, "127.0.0.1:7500", NULL, &feed), SPINWIRE_INVALID, "not a group");
    REFUSED(spinwire_open_publisher(near, group, &(spinwire_publisher_options){.history = 5}, &feed), SPINWIRE_SETUP, "history");
    REFUSED(spinwire_open_publisher(near, group, &(spinwire_publisher_options){.repair_percent = 5}, &feed), SPINWIRE_SETUP, "repair");
    REFUSED(spinwire_open_publisher(near, group, &(spinwire_publisher_options){.reserved[0] = 1}, &feed), SPINWIRE_INVALID, "options.reserved");
    REFUSED(spinwire_subscribe(far, group, &(spinwire_subscriber_options){.reserved[0] = 1}, &subscriber), SPINWIRE_INVALID, "options.reserved");
    REFUSED(spinwire_subscribe(far, group, &(spinwire_subscriber_options){.feed_b = "b"}, &subscriber), SPINWIRE_INVALID, "not a group");
    REFUSED(spinwire_subscribe(far, group, &(spinwire_subscriber_options){.connect_count = 1}, &subscriber), SPINWIRE_INVALID, "`connect`");

    OK(spinwire_subscribe(far, group, NULL, &subscriber));
    OK(spinwire_acknowledge(far, subscriber));
    REFUSED(spinwire_wait_delivery(far, subscriber, 0, &delivery), SPINWIRE_TIMED_OUT, "publisher");
    OK(spinwire_open_publisher(near, group, &(spinwire_publisher_options){.name = "prices", .history = 1 << 16}, &feed));
    OK(spinwire_wait_for_subscribers(near, feed, 1, PATIENCE));
    EXPECT(strcmp(await_event(SPINWIRE_EVENT_SUBSCRIBED).subscriber.name, "tester") == 0);
    OK(spinwire_publish(near, feed, "99.5", 4, NULL));
    OK(spinwire_publish_in_place(near, feed, 9000, fill, "x", NULL));
    OK(spinwire_batch(near, publish_one, &sequence));
    REFUSED(spinwire_publish_in_place(near, feed, 1 << 15, fill, "x", NULL), SPINWIRE_TOO_LARGE, "history");
    REFUSED(spinwire_flush_publisher(near, feed, 0), SPINWIRE_TIMED_OUT, "3 messages");
    OK(spinwire_describe_publisher(near, feed, &info, lags, 2));
    EXPECT(sequence == 3 && info.oldest == 1 && info.next == 4 && info.max_message >= 16000 && !strcmp(info.name, "prices"));
    EXPECT(info.subscribers == 1 && lags[0].next == 1 && lags[0].lag == 3 && lags[0].lag_bytes > 9000);
    EXPECT(lags[0].link == (strcmp(getenv("SPINWIRE_LINK"), "udp") ? SPINWIRE_LINK_SHM : SPINWIRE_LINK_UDP));

    OK(spinwire_wait_delivery(far, subscriber, PATIENCE, &delivery));
    EXPECT(delivery.kind == SPINWIRE_DELIVERY_JOINED && delivery.sequence == 1 && !strcmp(delivery.name, "prices"));
    delivery = next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE);
    EXPECT(delivery.epoch == info.epoch && delivery.sequence == 1 && delivery.len == 4 && !memcmp(delivery.data, "99.5", 4));
    EXPECT(((const char *)next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE).data)[8999] == 'x');
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE).len == 0);
    REFUSED(spinwire_flush_publisher(near, feed, 50000000), SPINWIRE_TIMED_OUT, "3 messages");
    OK(spinwire_acknowledge(far, subscriber));
    OK(spinwire_close_publisher(near, feed, PATIENCE));
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_ENDED).epoch == info.epoch);
    REFUSED(spinwire_publish(near, feed, "", 0, NULL), SPINWIRE_FAILED, "closed");
    spinwire_subscriber_free(subscriber);
}

struct slots {
    spinwire_publisher feed;
    int count;
    uint64_t arrived_ns;
};

static bool take_slot(void *context, spinwire_sender *sender, const spinwire_message *message) {
    struct slots *slots = context;
    (void)sender;
    EXPECT(message->len == 4 && !memcmp(message->data, "fill", 4));
    EXPECT(message->arrived_ns == 0 || (message->sent_ns <= message->arrived_ns && message->arrived_ns <= message->received_ns));
    slots->count++, slots->arrived_ns = message->arrived_ns;
    return true;
}

static void claim_in_a_batch(void *context, spinwire_sender *sender) {
    struct slots *slots = context;
    void *room;
    OK(spinwire_sender_claim_slot(sender, to_far, 8, 64, &room));
    REFUSED(spinwire_sender_send(sender, to_far, 8, "", 0, NULL), SPINWIRE_INVALID, "commit or abort");
    OK(spinwire_sender_abort_slot(sender));
    OK(spinwire_sender_claim_publisher_slot(sender, slots->feed, 64, &room));
    memcpy(room, "99.5", 4);
    OK(spinwire_sender_commit_slot(sender, 4, NULL));
    OK(spinwire_sender_publish_timed(sender, slots->feed, "99.6", 4, SPINWIRE_CLOCK_MONOTONIC, NULL));
    OK(spinwire_sender_send_timed(sender, to_far, 8, "fill", 4, SPINWIRE_CLOCK_MONOTONIC, NULL));
    /* This one is left, and so aborted. */
    OK(spinwire_sender_claim_slot(sender, to_far, 8, 64, &room));
    memset(room, 0x11, 64);
}

static void slots_and_times(void) {
    struct slots slots = {0};
    spinwire_subscriber *subscriber;
    spinwire_timing timing;
    uint64_t number, sent, handled;
    void *room;
    bool is_shm = strcmp(getenv("SPINWIRE_LINK"), "udp");
    OK(spinwire_on_message(far, 8, take_slot, &slots));
    OK(spinwire_subscribe(far, group, NULL, &subscriber));
    OK(spinwire_open_publisher(near, group, NULL, &slots.feed));
    OK(spinwire_wait_for_subscribers(near, slots.feed, 1, PATIENCE));
    OK(spinwire_peer_progress(near, to_far, &sent, &handled));

    REFUSED(spinwire_commit_slot(near, 0, NULL), SPINWIRE_INVALID, "no slot");
    REFUSED(spinwire_claim_slot(near, to_far, 8, 8, NULL), SPINWIRE_INVALID, "`room`");
    REFUSED(spinwire_claim_slot(near, to_far, 8, 1 << 20, &room), SPINWIRE_INVALID, "eager_limit");
    OK(spinwire_claim_slot(near, to_far, 8, 64, &room));
    REFUSED(spinwire_poll(near), SPINWIRE_INVALID, "commit or abort");
    REFUSED(spinwire_claim_publisher_slot(near, slots.feed, 8, &room), SPINWIRE_INVALID, "commit or abort");
    REFUSED(spinwire_commit_slot(near, 65, NULL), SPINWIRE_INVALID, "aborted");
    REFUSED(spinwire_abort_slot(near), SPINWIRE_INVALID, "no slot");
    OK(spinwire_claim_slot(near, to_far, 8, 64, &room));
    EXPECT((uintptr_t)room % 8 == 0);
    memcpy(memset(room, 0x11, 64), "fill", 4);
    OK(spinwire_commit_slot(near, 4, &number));
    EXPECT(number == sent + 1);
    OK(spinwire_claim_publisher_slot(near, slots.feed, 64, &room));
    OK(spinwire_abort_slot(near));
    OK(spinwire_batch(near, claim_in_a_batch, &slots));
    REFUSED(spinwire_publish_timed(near, slots.feed, "", 0, 9, NULL), SPINWIRE_INVALID, "clock");
    OK(spinwire_publish_timed(near, slots.feed, "", 0, SPINWIRE_CLOCK_REALTIME, &number));
    while (slots.count < 2) EXPECT(spinwire_poll(near) >= 0 && spinwire_poll(far) >= 0);
    EXPECT(number == 3 && (slots.arrived_ns != 0) == is_shm);

    next_delivery(subscriber, SPINWIRE_DELIVERY_JOINED);
    EXPECT(!memcmp(next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE).data, "99.5", 4));
    EXPECT(spinwire_subscriber_timing(subscriber, &timing) == SPINWIRE_NONE);
    for (int clock = SPINWIRE_CLOCK_MONOTONIC; clock <= SPINWIRE_CLOCK_REALTIME; clock++) {
        EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE).len == (clock == SPINWIRE_CLOCK_MONOTONIC ? 4 : 0));
        OK(spinwire_subscriber_timing(subscriber, &timing));
        EXPECT(timing.clock == clock && timing.sent_ns <= timing.received_ns && timing.arrived_ns == (is_shm ? timing.sent_ns : 0));
    }
    OK(spinwire_on_message(far, 8, NULL, NULL));
    OK(spinwire_abort_publisher(near, slots.feed));
    spinwire_subscriber_free(subscriber);
}

static void a_gap_by_unicast(void) {
    char address[64];
    const char *any = "127.0.0.1:0", *bound = any;
    spinwire_subscriber *subscriber;
    OK(spinwire_open_publisher(near, group, &(spinwire_publisher_options){.never_wait = true, .history = 1 << 16, .listen = &any, .listen_count = 1}, &feed));
    spinwire_status listens = spinwire_publisher_address(near, feed, 0, address, sizeof address);
    EXPECT(listens == (strcmp(getenv("SPINWIRE_LINK"), "udp") ? SPINWIRE_NONE : SPINWIRE_OK));
    if (listens == SPINWIRE_OK) bound = address;
    for (int count = 0; count < 200; count++) OK(spinwire_publish_in_place(near, feed, 1000, fill, "x", NULL));

    spinwire_subscriber_options late = {.from_sequence = 2, .from_oldest = true, .connect = &bound, .connect_count = 1};
    REFUSED(spinwire_subscribe(far, group, &late, &subscriber), SPINWIRE_INVALID, "not both");
    late.from_oldest = false;
    OK(spinwire_subscribe(far, group, &late, &subscriber));
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_JOINED).sequence == 2);
    spinwire_delivery gap = next_delivery(subscriber, SPINWIRE_DELIVERY_GAP);
    EXPECT(gap.sequence == 2 && next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE).sequence == 2 + gap.missed);
    EXPECT(await_event(SPINWIRE_EVENT_OVERRUN).subscriber.missed == gap.missed);
    spinwire_subscriber_free(subscriber);
    EXPECT(await_event(SPINWIRE_EVENT_UNSUBSCRIBED).cause == SPINWIRE_CAUSE_CLOSED);

    late.from_sequence = 0;
    OK(spinwire_subscribe(far, group, &late, &subscriber));
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_JOINED).sequence == 201);
    OK(spinwire_abort_publisher(near, feed));
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_FAILED).cause == SPINWIRE_CAUSE_DEAD);
    spinwire_subscriber_free(subscriber);
}

static void remove_journal(const char *folder) {
    DIR *files = opendir(folder);
    for (struct dirent *file; (file = readdir(files));) unlinkat(dirfd(files), file->d_name, 0);
    EXPECT(closedir(files) == 0 && rmdir(folder) == 0);
}

static void a_standby_takes_over(void) {
    char first[] = "/tmp/spinwire-primary-XXXXXX", second[] = "/tmp/spinwire-standby-XXXXXX", segment[80];
    EXPECT(mkdtemp(first) && mkdtemp(second));
    spinwire_journal_options primary = {.folder = first, .term = 4}, standby = {.folder = second};
    spinwire_subscriber *subscriber;
    spinwire_bookmark bookmark;
    spinwire_publisher_info info;
    spinwire_subscriber_info lag;
    uint64_t sequence;
    REFUSED(spinwire_subscribe(far, group, &(spinwire_subscriber_options){.journal = &primary}, &subscriber), SPINWIRE_INVALID, "for a publisher");
    OK(spinwire_open_publisher(near, group, &(spinwire_publisher_options){.name = "orders", .history = 1 << 16, .journal = &primary}, &feed));
    for (int count = 0; count < 200; count++) {
        while (spinwire_publish_in_place(near, feed, 1000, fill, "x", NULL) == SPINWIRE_BUSY) poll_both();
    }
    OK(spinwire_sync_publisher(near, feed, PATIENCE));
    EXPECT(spinwire_publisher_synced(near, feed, &sequence) == SPINWIRE_OK && sequence == 200);

    OK(spinwire_subscribe(far, group, &(spinwire_subscriber_options){.from_oldest = true, .journal = &standby}, &subscriber));
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_JOINED).term == 4);
    for (uint64_t next = 1; next <= 200; next++) EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE).sequence == next);
    OK(spinwire_subscriber_bookmark(subscriber, &bookmark));
    OK(spinwire_sync_subscriber(far, subscriber, PATIENCE));
    EXPECT(spinwire_subscriber_synced(subscriber, &sequence) == SPINWIRE_OK && sequence == 200);
    OK(spinwire_abort_publisher(near, feed));
    spinwire_subscriber_free(subscriber);

    const char *name = "tester";
    spinwire_waiting_options waiting = {.only_for = &name, .only_for_count = 1, .max_wait_ns = 1000000};
    standby.release_only_synced = true;
    OK(spinwire_open_publisher(near, group, &(spinwire_publisher_options){.journal = &standby, .waiting = &waiting}, &feed));
    EXPECT(spinwire_publish(near, feed, "next", 4, &sequence) == SPINWIRE_OK && sequence == 201);
    OK(spinwire_subscribe(far, group, &(spinwire_subscriber_options){.after = &bookmark, .observer = true}, &subscriber));
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_JOINED).term == 5);
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_MESSAGE).sequence == 201);
    OK(spinwire_describe_publisher(near, feed, &info, &lag, 1));
    EXPECT(info.term == 5 && info.oldest == 1 && !strcmp(info.name, "orders") && lag.is_observer);
    OK(spinwire_evict(near, feed, lag.id));
    EXPECT(next_delivery(subscriber, SPINWIRE_DELIVERY_FAILED).cause == SPINWIRE_CAUSE_DROPPED);
    spinwire_subscriber_free(subscriber);
    OK(spinwire_abort_publisher(near, feed));

    snprintf(segment, sizeof segment, "%s/00000000000000000001-00000001.journal", second);
    int file = open(segment, O_WRONLY);
    EXPECT(pwrite(file, "y", 1, 128 + 199 * 1028 - 1) == 1 && close(file) == 0);
    spinwire_journal_reader *reader;
    spinwire_journal_entry entry;
    OK(spinwire_open_journal(second, 199, &reader));
    REFUSED(spinwire_read_journal(reader, &entry), SPINWIRE_FAILED, "199 to 199");
    EXPECT(entry.sequence == 199 && entry.missed == 1);
    OK(spinwire_read_journal(reader, &entry));
    EXPECT(entry.sequence == 200 && entry.term == 4 && entry.origin == bookmark.origin && entry.len == 1000 && entry.time_ns > 0);
    OK(spinwire_read_journal(reader, &entry));
    EXPECT(entry.term == 5 && !memcmp(entry.data, "next", 4) && spinwire_read_journal(reader, &entry) == SPINWIRE_NONE);
    spinwire_journal_reader_free(reader);
    remove_journal(first);
    remove_journal(second);
    REFUSED(spinwire_open_journal(second, 0, &reader), SPINWIRE_SETUP, "cannot list");
}

static void ending(void) {
    spinwire_event event;
    spinwire_poller *poller;
    REFUSED(spinwire_poller_start(far, 100000, NULL, NULL, &poller), SPINWIRE_SETUP, "core 100000");
    OK(spinwire_poller_start(far, -1, NULL, NULL, &poller));
    EXPECT(spinwire_poller_core(poller) >= 0 && spinwire_poller_core(NULL) == -1);
    OK(spinwire_post_send(near, to_far, (spinwire_envelope){.synchronous = true}, "never", 5, NULL));
    OK(spinwire_flush(near, to_far, PATIENCE));
    OK(spinwire_poller_stop(poller, &far));
    OK(spinwire_abort(far, to_near));
    spinwire_completion completion = next_completion(near);
    EXPECT(completion.outcome == SPINWIRE_OUTCOME_FAILED && completion.cause == SPINWIRE_CAUSE_DROPPED);
    do OK(spinwire_next_event(near, &event));
    while (event.kind != SPINWIRE_EVENT_DOWN);
    // The last message was never fetched, so it no longer counts as handled.
    EXPECT(event.handled == 14 && event.sent == 15 && event.untaken == 0 && strstr(spinwire_error_message(), "tester"));
    REFUSED(spinwire_is_handled(near, to_far, 15), SPINWIRE_FAILED, "");
    spinwire_worker_free(near);
    spinwire_worker_free(far);
}

static bool reply_without_end(void *context, spinwire_sender *sender, const spinwire_message *message) {
    (void)context;
    while (spinwire_sender_send(sender, message->peer, message->channel, message->data, message->len, NULL) == SPINWIRE_OK) continue;
    return false;
}

static bool take(void *context, spinwire_sender *sender, const spinwire_message *message) {
    (void)sender, (void)message;
    ++*(uint64_t *)context;
    return true;
}

static spinwire_event await_peer_event(spinwire_event_kind kind, long nap_ms) {
    spinwire_event event = {0};
    while (spinwire_next_event(near, &event) == SPINWIRE_NONE || event.kind != kind) {
        if (nap_ms) thrd_sleep(&(struct timespec){.tv_nsec = nap_ms * 1000000}, NULL);
        poll_both();
    }
    EXPECT(event.peer == to_far);
    return event;
}

static void a_deadlock_is_told_and_its_messages_are_left_untaken(void) {
    static const char page[4096];
    uint64_t taken = 0;
    connect_by_key();
    OK(spinwire_on_message(near, 5, reply_without_end, NULL));
    OK(spinwire_on_message(far, 5, reply_without_end, NULL));
    OK(spinwire_send(near, to_far, 5, page, sizeof page, NULL));
    EXPECT(await_peer_event(SPINWIRE_EVENT_DEADLOCK, 0).channel == 5);
    OK(spinwire_abort(far, to_near));
    // The rescues between the polls of a busy program must not put the news off.
    spinwire_event down = await_peer_event(SPINWIRE_EVENT_DOWN, 100);
    EXPECT(down.cause == SPINWIRE_CAUSE_DROPPED && down.untaken > 0);
    OK(spinwire_on_message(near, 5, take, &taken));
    while (taken < down.untaken) poll_both();
    for (int i = 0; i < 100; i++) poll_both();
    EXPECT(taken == down.untaken);
    OK(spinwire_worker_finish(near));
    OK(spinwire_worker_finish(far));
    REFUSED(spinwire_worker_finish(NULL), SPINWIRE_INVALID, "worker");
}

static const char LENT[100000] = "lent";

static bool reply_with_a_loan(void *context, spinwire_sender *sender, const spinwire_message *message) {
    if (message->len == 0) {
        OK(spinwire_sender_post_active(sender, message->peer, 0, LENT, sizeof LENT, NULL));
    } else {
        EXPECT(message->len == sizeof LENT && !strcmp(message->data, LENT));
        OK(spinwire_sender_post_send(sender, message->peer, (spinwire_envelope){.tag = 9}, LENT, sizeof LENT, context));
    }
    return true;
}

static void loans_from_a_handler(spinwire_worker *worker, spinwire_peer itself) {
    static char room[sizeof LENT];
    spinwire_operation receive, send;
    spinwire_completion completion;
    OK(spinwire_on_message(worker, 0, reply_with_a_loan, &send));
    OK(spinwire_post_receive(worker, (spinwire_selector){.tag = 9}, room, sizeof room, &receive));
    OK(spinwire_send(worker, itself, 0, NULL, 0, NULL));
    OK(spinwire_wait(worker, receive, PATIENCE, &completion));
    EXPECT(completion.arrival.len == sizeof LENT && !strcmp(room, LENT));
    OK(spinwire_wait(worker, send, PATIENCE, &completion));
    EXPECT(completion.outcome == SPINWIRE_OUTCOME_SENT);
}

static void job_of_one(void) {
    spinwire_peer itself;
    spinwire_job *job;
    spinwire_worker *first, *second;
    spinwire_address own, looked_up;
    char text[128];
    REFUSED(spinwire_job_join(NULL, NULL, &first), SPINWIRE_INVALID, "`job`");
    OK(spinwire_job_join(NULL, &job, &first));
    EXPECT(spinwire_job_rank(job) == 0 && spinwire_job_size(job) == 1 && spinwire_job_size(NULL) == -1);
    OK(spinwire_job_worker_new(job, &second));
    OK(spinwire_worker_address(second, &own));
    OK(spinwire_job_address(job, 0, 1, &looked_up));
    EXPECT(memcmp(&own, &looked_up, sizeof own) == 0);
    REFUSED(spinwire_job_peer(job, first, 1, NULL), SPINWIRE_INVALID, "no rank 1 in a job of 1");
    REFUSED(spinwire_job_host(job, -1, text, sizeof text), SPINWIRE_INVALID, "no rank -1");
    OK(spinwire_job_host(job, 0, text, sizeof text));
    EXPECT(text[0] != 0 && spinwire_job_notice(job, 1000, text, sizeof text) == SPINWIRE_NONE);
    OK(spinwire_job_peer(job, first, 0, &itself));
    loans_from_a_handler(first, itself);
    spinwire_job_free(job);
    spinwire_worker_free(first);
    spinwire_worker_free(second);
}

static void sleeping_on_a_descriptor(void) {
    struct pollfd watched = {.events = POLLIN};
    spinwire_completion completion;
    spinwire_status status;
    char byte = 0;
    REFUSED(spinwire_descriptor(far, NULL), SPINWIRE_INVALID, "descriptor");
    OK(spinwire_descriptor(far, &watched.fd));
    EXPECT(spinwire_arm(far, 1) == SPINWIRE_NONE);
    OK(spinwire_post_receive(far, (spinwire_selector){.tag = 77}, &byte, 1, NULL));
    while ((status = spinwire_arm(far, 0)) == SPINWIRE_NONE) continue;
    OK(status);
    OK(spinwire_send_tagged(near, to_far, (spinwire_envelope){.tag = 77}, "!", 1, NULL));
    EXPECT(poll(&watched, 1, 60000) == 1);
    completion = next_completion(far);
    EXPECT(completion.outcome == SPINWIRE_OUTCOME_RECEIVED && byte == '!');
}

static bool note_access(void *notification, spinwire_sender *sender, const spinwire_message *message) {
    spinwire_notification *noted = notification;
    OK(spinwire_notification_of(message, noted));
    OK(spinwire_sender_put(sender, message->peer, (spinwire_remote){.key = noted->immediate}, "heard", 6));
    return true;
}

static void puts_and_gets(void) {
    char own[64] = "", got[8] = "", *allocated;
    spinwire_region *region, *answers;
    spinwire_notification noted = {0};
    spinwire_operation operation;
    uint64_t key, reads, writes;
    OK(spinwire_register(far, own, sizeof own, &region));
    OK(spinwire_allocate(near, 4096, &answers, (void **)&allocated));
    REFUSED(spinwire_grant(far, region, 8, &key), SPINWIRE_INVALID, "no such right");
    REFUSED(spinwire_grant(near, region, SPINWIRE_READ, &key), SPINWIRE_INVALID, "another worker's");
    OK(spinwire_grant(far, region, SPINWIRE_READ | SPINWIRE_WRITE, &key));
    OK(spinwire_grant_as(near, answers, SPINWIRE_WRITE, 7));
    REFUSED(spinwire_grant_as(near, answers, SPINWIRE_READ, 7), SPINWIRE_INVALID, "choose another");

    // Nothing polls the target meanwhile.
    OK(spinwire_put(near, to_far, (spinwire_remote){.key = key, .offset = 8}, "copied", 7));
    OK(spinwire_flush_remote(near, to_far, PATIENCE));
    OK(spinwire_get(near, to_far, (spinwire_remote){.key = key, .offset = 10}, got, 5, PATIENCE));
    EXPECT(strcmp(own + 8, "copied") == 0 && strcmp(got, "pied") == 0);

    OK(spinwire_on_message(far, 9, note_access, &noted));
    spinwire_remote at = {.key = key, .offset = 32, .notifies = true, .channel = 9, .immediate = 7};
    OK(spinwire_post_put(near, to_far, at, "lent", 5, &operation));
    spinwire_completion completion = next_completion(near);
    EXPECT(completion.operation == operation && completion.outcome == SPINWIRE_OUTCOME_ACCESSED);
    while (!noted.len) poll_both();
    EXPECT(noted.key == key && noted.offset == 32 && noted.len == 5);
    OK(spinwire_post_flush(far, to_near, NULL));
    EXPECT(next_completion(far).outcome == SPINWIRE_OUTCOME_ACCESSED && strcmp(allocated, "heard") == 0);
    OK(spinwire_on_message(far, 9, NULL, NULL));
    OK(spinwire_post_get(near, to_far, (spinwire_remote){.key = key, .offset = 32}, got, 5, NULL));
    EXPECT(next_completion(near).outcome == SPINWIRE_OUTCOME_ACCESSED && strcmp(got, "lent") == 0);
    OK(spinwire_region_served(region, &reads, &writes));
    EXPECT(reads == 2 && writes == 2);

    OK(spinwire_post_get(near, to_far, (spinwire_remote){.key = key, .offset = 60}, got, 5, NULL));
    REFUSED(next_completion(near).outcome, SPINWIRE_OUTCOME_DENIED, "past the end");
    REFUSED(spinwire_put(near, to_far, (spinwire_remote){.reserved = 1}, "", 1), SPINWIRE_INVALID, "at.reserved");
    REFUSED(spinwire_deregister(near, region), SPINWIRE_INVALID, "another worker's");
    OK(spinwire_deregister(far, region));
    OK(spinwire_deregister(near, answers));
    OK(spinwire_put(near, to_far, (spinwire_remote){.key = key}, "late", 5));
    REFUSED(spinwire_flush_remote(near, to_far, PATIENCE), SPINWIRE_DENIED, "deregistered");
    EXPECT(own[0] == 0);
}

static void atomics(void) {
    struct { int32_t whole[2]; double real; } own = {{12, 0}, 1.5};
    const int32_t operand = -6, second = 10;
    int32_t old[2];
    double half = 0.5, was;
    spinwire_region *region;
    spinwire_remote at = {0};
    OK(spinwire_register(far, &own, sizeof own, &region));
    OK(spinwire_grant(far, region, SPINWIRE_ATOMIC, &at.key));
    const int32_t results[][2] = {
        {SPINWIRE_LOAD, 12}, {SPINWIRE_SWAP, -6}, {SPINWIRE_ADD, 6}, {SPINWIRE_MIN, -6}, {SPINWIRE_MAX, 12},
        {SPINWIRE_AND, 8},   {SPINWIRE_OR, -2},   {SPINWIRE_XOR, -10}, {SPINWIRE_MASKED_SWAP, 14}, {SPINWIRE_COMPARE_SWAP, 12}};
    for (size_t i = 0; i < sizeof results / sizeof *results; i++) {
        own.whole[0] = 12;
        OK(spinwire_post_atomics(near, to_far, at, (spinwire_atomics){results[i][0], SPINWIRE_INT32, 1, &operand, &second}, old, NULL));
        EXPECT(next_completion(near).outcome == SPINWIRE_OUTCOME_ACCESSED && old[0] == 12 && own.whole[0] == results[i][1]);
    }
    const int32_t expected[] = {12, 1}, replacements[] = {3, 4};
    OK(spinwire_post_atomics(near, to_far, at, (spinwire_atomics){SPINWIRE_COMPARE_SWAP, SPINWIRE_INT32, 2, replacements, expected}, NULL, NULL));
    EXPECT(next_completion(near).outcome == SPINWIRE_OUTCOME_ACCESSED && own.whole[0] == 3 && own.whole[1] == 0);
    OK(spinwire_fetch_atomic(near, to_far, at, (spinwire_atomics){SPINWIRE_MIN, SPINWIRE_UINT32, 1, &operand, NULL}, old, PATIENCE));
    EXPECT(old[0] == 3 && own.whole[0] == 3);

    spinwire_atomics add = {SPINWIRE_ADD, SPINWIRE_DOUBLE, 1, &half, NULL};
    at.offset = 8;
    OK(spinwire_atomic(near, to_far, at, add));
    OK(spinwire_fetch_atomic(near, to_far, at, add, &was, PATIENCE));
    EXPECT(was == 2.0 && own.real == 2.5);
    REFUSED(spinwire_fetch_atomic(near, to_far, at, add, NULL, PATIENCE), SPINWIRE_INVALID, "`old` is null");
    REFUSED(spinwire_get(near, to_far, at, &was, sizeof was, PATIENCE), SPINWIRE_DENIED, "does not allow");
    add.op = SPINWIRE_XOR;
    REFUSED(spinwire_atomic(near, to_far, at, add), SPINWIRE_INVALID, "floats");
    add.count = 2;
    REFUSED(spinwire_atomic(near, to_far, at, add), SPINWIRE_INVALID, "spinwire_post_atomics");
    add.op = SPINWIRE_DOUBLE;
    REFUSED(spinwire_post_atomics(near, to_far, at, add, NULL, NULL), SPINWIRE_INVALID, "no such atomic");
    OK(spinwire_deregister(far, region));
    EXPECT(own.real == 2.5);
}

static bool count_shared(void *count, spinwire_sender *sender, const spinwire_message *message) {
    (void)sender;
    EXPECT(message->len == 7 && strcmp(message->data, "shared") == 0);
    ++*(int *)count;
    return true;
}

static void send_from_a_batch(void *pool, spinwire_sender *sender) {
    void *data;
    OK(spinwire_pool_take(pool, &data));
    OK(spinwire_sender_send_shared(sender, to_far, 9, pool, strcpy(data, "shared"), 7, NULL));
}

static void shared_messages(void) {
    spinwire_pool *pool;
    spinwire_link link;
    void *data, *other;
    uint64_t lent;
    int count = 0;
    OK(spinwire_pool_new(near, 100, 2, &pool));
    OK(spinwire_on_message(far, 9, count_shared, &count));
    OK(spinwire_peer_link(near, to_far, &link));
    const bool lends = link == SPINWIRE_LINK_SHM;
    EXPECT(spinwire_share_pool(near, to_far, pool, PATIENCE) == (lends ? SPINWIRE_OK : SPINWIRE_NONE));
    OK(spinwire_pool_take(pool, &data));
    OK(spinwire_pool_take(pool, &other));
    EXPECT(spinwire_pool_take(pool, &other) == SPINWIRE_NONE);
    OK(spinwire_pool_give_back(pool, other));
    REFUSED(spinwire_pool_give_back(pool, other), SPINWIRE_INVALID, "no buffer of this pool");
    REFUSED(spinwire_send_shared(near, to_far, 9, pool, data, 101, NULL), SPINWIRE_INVALID, "only 100 bytes");
    OK(spinwire_send_shared(near, to_far, 9, pool, strcpy(data, "shared"), 7, NULL));
    OK(spinwire_batch(near, send_from_a_batch, pool));
    while (count < 2 || spinwire_pool_take(pool, &data) == SPINWIRE_NONE) poll_both();
    OK(spinwire_counter(near, "messages_lent", &lent));
    EXPECT(lent == (lends ? 2 : 0));
    OK(spinwire_on_message(far, 9, NULL, NULL));
    spinwire_pool_free(pool);
}

int main(void) {
    connect_by_key();
    bad_arguments();
    active_messages();
    tagged_messages();
    words_come_back_through_a_sink();
    sleeping_on_a_descriptor();
    puts_and_gets();
    atomics();
    shared_messages();
    multicast();
    slots_and_times();
    a_gap_by_unicast();
    a_standby_takes_over();
    ending();
    a_deadlock_is_told_and_its_messages_are_left_untaken();
    job_of_one();
    printf("every call of libspinwire %s works\n", spinwire_version());
}
