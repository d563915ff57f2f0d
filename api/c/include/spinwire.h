/* libspinwire: kernel-bypass messaging. docs/c-api.md is the guide.
 *
 * Generated from api/c/src by `SPINWIRE_TEST_BLESS=1 cargo test -p spinwire-c`.
 *
 * A call that returns a status other than SPINWIRE_OK or SPINWIRE_NONE leaves its outputs alone,
 * and spinwire_error_message() names the cause and the remedy. One thread at a time may use a
 * worker. A timeout is in nanoseconds, and a negative one is for ever. */

#ifndef SPINWIRE_H
#define SPINWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

// Leaves the number as it is.
#define SPINWIRE_LOAD 1

#define SPINWIRE_SWAP 2

// Integers wrap round.
#define SPINWIRE_ADD 3

#define SPINWIRE_MIN 4

#define SPINWIRE_MAX 5

// This and the next three work only on integers.
#define SPINWIRE_AND 6

#define SPINWIRE_OR 7

#define SPINWIRE_XOR 8

// Replaces the bits that a mask has.
#define SPINWIRE_MASKED_SWAP 9

// Replaces the number if it has the same bits as an expected value.
#define SPINWIRE_COMPARE_SWAP 10

// The types of numbers. The address of one in its region must be a multiple of its size.
#define SPINWIRE_UINT32 101

#define SPINWIRE_INT32 102

#define SPINWIRE_FLOAT 103

#define SPINWIRE_UINT64 104

#define SPINWIRE_INT64 105

#define SPINWIRE_DOUBLE 106

// Room for the name of a publisher or a subscriber, and its closing zero.
#define SPINWIRE_NAME_SIZE 65

// The right to get. Join several rights with `|`.
#define SPINWIRE_READ 1

// The right to put.
#define SPINWIRE_WRITE 2

// The right to atomics, which can both show and change a number.
#define SPINWIRE_ATOMIC 4

// CLOCK_MONOTONIC, which compares only within one host.
#define SPINWIRE_CLOCK_MONOTONIC 1

// CLOCK_REALTIME, which compares between hosts as well as they are synchronised.
#define SPINWIRE_CLOCK_REALTIME 2

// What a call came to. Errors are negative, and later versions may add some.
typedef enum spinwire_status {
  SPINWIRE_OK = 0,
  // There is no event, completion, message or item to give.
  SPINWIRE_NONE = 1,
  // Back-pressure: poll, and try again.
  SPINWIRE_BUSY = -1,
  // The connection has ended, or could not be made; or the publisher is closed.
  SPINWIRE_FAILED = -2,
  // The time ran out. The error's text says what was still awaited.
  SPINWIRE_TIMED_OUT = -3,
  // An active message is beyond the `max_message` setting, or a published one beyond a quarter of
  // the history.
  SPINWIRE_TOO_LARGE = -4,
  // A setting is wrong, or a node, worker, peer or thread could not be set up.
  SPINWIRE_SETUP = -5,
  // An argument is null or makes no sense, or a callback used the worker that called it.
  SPINWIRE_INVALID = -6,
  // The worker was inherited through a fork, or the library has met a fault of its own.
  SPINWIRE_UNUSABLE = -7,
  // The peer did not allow an access to its memory. The connection goes on.
  SPINWIRE_DENIED = -8,
  // spinwire_interrupt ended the wait.
  SPINWIRE_INTERRUPTED = -9,
} spinwire_status;

// Later versions may add kinds, which a program should pass over.
typedef enum spinwire_event_kind {
  SPINWIRE_EVENT_OTHER = 0,
  // Messages can flow. It comes before the peer's first message. `subscriber.name` is the name that
  // the peer has proven, if it dialled with a credential, and is empty otherwise.
  SPINWIRE_EVENT_UP = 1,
  // The peer's process is alive, but has not polled for the peer timeout.
  SPINWIRE_EVENT_STALLED = 2,
  // A stalled peer polls again.
  SPINWIRE_EVENT_RESUMED = 3,
  // The connection has ended or could not be made. It comes once, after the peer's last message
  // but for those that `untaken` counts.
  SPINWIRE_EVENT_DOWN = 4,
  // A message on `channel` waits for a handler, and the peer's later ones on that channel behind it.
  SPINWIRE_EVENT_UNHANDLED = 5,
  // Unmatched tagged messages have reached a cap. `peer` has the most.
  SPINWIRE_EVENT_UNEXPECTED_FULL = 6,
  // The peer's rail number `rail` does not answer, though another does. Nothing is lost.
  SPINWIRE_EVENT_RAIL_DOWN = 7,
  // A rail that was down carries traffic again.
  SPINWIRE_EVENT_RAIL_UP = 8,
  // `publisher` has a new subscriber, or one that it had taken for dead is back.
  SPINWIRE_EVENT_SUBSCRIBED = 9,
  // A subscriber has fallen out of the history, and gets a gap.
  SPINWIRE_EVENT_OVERRUN = 10,
  // A subscriber has left or is dead, and is no longer waited for.
  SPINWIRE_EVENT_UNSUBSCRIBED = 11,
  // The handler of `channel` puts a message of `peer` back, in a cycle of handlers that each
  // wait for room to send to the next.
  SPINWIRE_EVENT_DEADLOCK = 12,
  // `publisher` has had no room for 10 ms, as it waits for `subscriber`. At most once a second.
  SPINWIRE_EVENT_HELD = 13,
  // A subscriber has used up `max_wait_ns`, and is an observer until it catches up.
  SPINWIRE_EVENT_DEMOTED = 14,
  // The journal of `publisher` is full or slow. Nothing is lost, and the write is tried again.
  SPINWIRE_EVENT_JOURNAL_STALLED = 15,
  // `publisher` takes no more messages, for `cause`, and is only to be aborted.
  SPINWIRE_EVENT_PUBLISHER_FAILED = 16,
  // Every address of `dial` has refused it, or none has connected for the peer timeout. Unless
  // `is_final`, it goes on.
  SPINWIRE_EVENT_DIAL_FAILED = 17,
} spinwire_event_kind;

// Why a connection ended. spinwire_error_message() has the whole story.
typedef enum spinwire_cause {
  SPINWIRE_CAUSE_OTHER = 0,
  // One end closed the connection in good order.
  SPINWIRE_CAUSE_CLOSED = 1,
  // This end aborted it.
  SPINWIRE_CAUSE_ABORTED = 2,
  // The peer aborted it, or had declared this end dead.
  SPINWIRE_CAUSE_DROPPED = 3,
  // The peer's process is gone, or was silent for the whole peer timeout.
  SPINWIRE_CAUSE_DEAD = 4,
  // Another process now answers at the peer's address.
  SPINWIRE_CAUSE_RESTARTED = 5,
  // The peer's process answers, but data does not get through on any rail.
  SPINWIRE_CAUSE_UNREACHABLE = 6,
  // The two ends could not agree on a key, a protocol version, a link or a subscriber's start.
  SPINWIRE_CAUSE_REFUSED = 7,
  // The peer sent something that the protocol does not allow.
  SPINWIRE_CAUSE_PROTOCOL = 8,
  // A publisher of the same name has taken over, with a later term or after a restart.
  SPINWIRE_CAUSE_SUPERSEDED = 9,
  // The publisher's journal lacks messages that this subscriber has had from an earlier publisher.
  SPINWIRE_CAUSE_DIVERGED = 10,
  // A journal cannot be written.
  SPINWIRE_CAUSE_STORAGE = 11,
} spinwire_cause;

// The kind of link that carries messages.
typedef enum spinwire_link {
  SPINWIRE_LINK_OTHER = 0,
  SPINWIRE_LINK_SHM = 1,
  SPINWIRE_LINK_UDP = 2,
  SPINWIRE_LINK_VERBS = 3,
  SPINWIRE_LINK_XDP = 4,
} spinwire_link;

// Each publisher gives JOINED, then messages and gaps that cover its sequence numbers in order and
// once, and last ENDED or FAILED. Later versions may add kinds, which a program should pass over.
typedef enum spinwire_delivery_kind {
  SPINWIRE_DELIVERY_OTHER = 0,
  SPINWIRE_DELIVERY_MESSAGE = 1,
  // `missed` messages from `sequence` on are no longer held, and will never come.
  SPINWIRE_DELIVERY_GAP = 2,
  // A publisher's messages start at `sequence`, or go on there after it was taken for dead.
  SPINWIRE_DELIVERY_JOINED = 3,
  // A publisher has ended in good order.
  SPINWIRE_DELIVERY_ENDED = 4,
  // A publisher has died, been replaced or broken the protocol. It may have published more.
  SPINWIRE_DELIVERY_FAILED = 5,
} spinwire_delivery_kind;

// How an operation ended.
typedef enum spinwire_outcome {
  SPINWIRE_OUTCOME_OTHER = 0,
  // The send's buffer is free. A synchronous send has also been matched.
  SPINWIRE_OUTCOME_SENT = 1,
  // The whole message is in the buffer.
  SPINWIRE_OUTCOME_RECEIVED = 2,
  // The message was longer than the buffer, which holds its start.
  SPINWIRE_OUTCOME_TRUNCATED = 3,
  // The receive was cancelled before anything matched it.
  SPINWIRE_OUTCOME_CANCELLED = 4,
  // The peer's connection ended first.
  SPINWIRE_OUTCOME_FAILED = 5,
  // The access has taken effect, or the flush has nothing to report.
  SPINWIRE_OUTCOME_ACCESSED = 6,
  // The peer did not allow the access. spinwire_error_message() says why.
  SPINWIRE_OUTCOME_DENIED = 7,
} spinwire_outcome;

// A message taken out of matching, which only its holder can receive.
typedef struct spinwire_claim spinwire_claim;

// Ends the waits of one worker, which it may outlive. Any thread or signal handler may use it.
typedef struct spinwire_interrupter spinwire_interrupter;

// One rank of a job that a launcher has started, or else of a job of one. Any thread may use it.
typedef struct spinwire_job spinwire_job;

// Reads the messages of a journal in order. It takes no lock, and the journal may have a writer.
typedef struct spinwire_journal_reader spinwire_journal_reader;

// One process's presence: a control thread, and any number of workers. Any thread may use it.
typedef struct spinwire_node spinwire_node;

// A thread that polls one worker.
typedef struct spinwire_poller spinwire_poller;

// Buffers of one size in the library's shared memory. One thread at a time may use it.
typedef struct spinwire_pool spinwire_pool;

// Memory that peers can put to, get from and change atomically, once they have a key to it.
typedef struct spinwire_region spinwire_region;

// The reading end of a ring, for one thread at a time.
typedef struct spinwire_ring_reader spinwire_ring_reader;

// The writing end of a ring of items of one size. Any threads may share it.
typedef struct spinwire_ring_writer spinwire_ring_writer;

// A worker's sending side, which a handler or a batch may use until it returns.
typedef struct spinwire_sender spinwire_sender;

// A set of settings, as docs/settings.md lists them.
typedef struct spinwire_settings spinwire_settings;

// A subscription to a group, which holds the delivery that was last taken.
typedef struct spinwire_subscriber spinwire_subscriber;

// One endpoint, with its own queues, buffers and peers.
typedef struct spinwire_worker spinwire_worker;

// One worker's handle for another, never zero. It stands for one connection.
typedef uint64_t spinwire_peer;

// A place in a peer's region. Zero is the default of each field.
typedef struct spinwire_remote {
  uint64_t key;
  uint64_t offset;
  // For the notification.
  uint64_t immediate;
  // Whether the peer's handler of `channel` gets a notification, once the access has taken effect.
  bool notifies;
  uint8_t channel;
  // For later versions. It must be zero.
  uint32_t reserved;
} spinwire_remote;

// A send, a receive or an access that is under way. Each has exactly one completion.
typedef uint64_t spinwire_operation;

// One operation on each number of an array. Each number changes atomically, but not all at once.
typedef struct spinwire_atomics {
  // From SPINWIRE_LOAD to SPINWIRE_COMPARE_SWAP.
  int op;
  // From SPINWIRE_UINT32 to SPINWIRE_DOUBLE.
  int datatype;
  size_t count;
  // A load has none.
  const void *operands;
  // The masks of a masked swap, or the expected values of a compare-and-swap.
  const void *seconds;
} spinwire_atomics;

// An active message, which lasts until its handler returns. Later versions may add fields at its end.
typedef struct spinwire_message {
  spinwire_peer peer;
  const void *data;
  size_t len;
  uint8_t channel;
  // Whether a packet of it had to be sent again, so that it may be late.
  bool was_resent;
  // The clock of the three times, or zero if the message is not timed.
  int clock;
  uint64_t sent_ns;
  uint64_t received_ns;
  // As in spinwire_timing.
  uint64_t arrived_ns;
} spinwire_message;

// Runs on the thread that polls, and must not block, throw, or use the worker itself. It returns
// false to have the message offered again later, as when a reply met back-pressure.
typedef bool (*spinwire_handler)(void *context,
                                 struct spinwire_sender *sender,
                                 const struct spinwire_message *message);

// Writes all `len` bytes of a message at `room`.
typedef void (*spinwire_filler)(void *context, void *room, size_t len);

// Makes the sends of a batch.
typedef void (*spinwire_batcher)(void *context, struct spinwire_sender *sender);

// What a tagged message is sent with. Zero is the default of each field.
typedef struct spinwire_envelope {
  uint64_t tag;
  // Data that the receiver sees, and that plays no part in matching.
  uint64_t immediate;
  // Only receives in the same context match.
  uint32_t context;
  // Whether a posted send completes only once a receive has matched it.
  bool synchronous;
  // For later versions. It must be zero.
  uint64_t reserved;
} spinwire_envelope;

// A worker's handle for one of its publishers. It is never zero.
typedef uint64_t spinwire_publisher;

// How one subscriber stands, as far as its publisher has heard.
typedef struct spinwire_subscriber_info {
  // Of its node.
  char name[SPINWIRE_NAME_SIZE];
  // Whether the publisher does not wait for it, and whether its next message is only in the journal.
  bool is_observer;
  bool is_replaying;
  enum spinwire_link link;
  // A number that no other subscriber has.
  uint64_t id;
  // The first message that its program has yet to take, how many there are from there on, and
  // what they take up in the history.
  uint64_t next;
  uint64_t lag;
  uint64_t lag_bytes;
  // The messages that it has lost to gaps.
  uint64_t missed;
  // Those that it has had from the journal.
  uint64_t replayed;
  // For later versions.
  uint64_t reserved[1];
} spinwire_subscriber_info;

// One worker's handle for a dial that goes on in the background, never zero.
typedef uint64_t spinwire_dial_id;

// News of a peer, or of a publisher's subscriber.
typedef struct spinwire_event {
  enum spinwire_event_kind kind;
  // For DOWN, UNSUBSCRIBED, PUBLISHER_FAILED and DIAL_FAILED.
  enum spinwire_cause cause;
  spinwire_peer peer;
  // For DOWN: our messages after number `handled`, up to `sent`, are in doubt.
  uint64_t handled;
  uint64_t sent;
  // For UNHANDLED and DEADLOCK.
  uint8_t channel;
  // For RAIL_DOWN and RAIL_UP, counted from 0.
  uint8_t rail;
  // For news of a publisher or of its subscribers.
  spinwire_publisher publisher;
  // For news of a subscriber, and its `name` for UP.
  struct spinwire_subscriber_info subscriber;
  // For DOWN: messages of a failed peer that are still offered, until taken or aborted.
  uint64_t untaken;
  // For DIAL_FAILED, and for the UP of a peer that spinwire_start_dial has reached. Otherwise zero.
  spinwire_dial_id dial;
  // For such an UP: which of the dial's addresses answered, counted from 0.
  uint32_t address;
  // For DIAL_FAILED: whether the dial is over.
  bool is_final;
  // For later versions.
  uint64_t reserved[1];
} spinwire_event;

// What another worker needs to reach this one. It holds a secret: whoever has it may send here.
typedef struct spinwire_address {
  uint8_t bytes[64];
} spinwire_address;

// Names one message for good. A program stores it with its state, to go on from there.
typedef struct spinwire_bookmark {
  uint64_t sequence;
  // The epoch of the publisher that first published it.
  uint64_t origin;
} spinwire_bookmark;

// A message in a journal, or a run of damaged ones. `data` lasts until the next call on the reader.
typedef struct spinwire_journal_entry {
  uint64_t sequence;
  // When it was first stored, since 1970.
  uint64_t time_ns;
  // The epoch and the term of the publisher that first published it.
  uint64_t origin;
  uint32_t term;
  const void *data;
  size_t len;
  // For damage: how many messages from `sequence` on are known to be lost.
  uint64_t missed;
  // For later versions.
  uint64_t reserved[2];
} spinwire_journal_entry;

// How to dial in the background. A field that is zero has its default.
typedef struct spinwire_dial_options {
  // Never give up, and start again from the first address whenever the connection ends.
  bool redial;
  // How long an address has to answer before the next is tried: 500 ms by default. Less than 10 ms counts as that.
  // It doubles with each pass over the list, until it reaches two seconds.
  uint64_t attempt_timeout_ns;
  // For later versions. It must be zero.
  uint64_t reserved[4];
} spinwire_dial_options;

// The program's share of a poller's loop, called on its thread before each poll. It may use
// `worker` until it returns, must not block or throw, and returns how much work it did.
typedef int (*spinwire_duty)(void *context, struct spinwire_worker *worker);

// Where and how a journal is kept. A field that is zero has its default.
typedef struct spinwire_journal_options {
  // It is made if it is not there.
  const char *folder;
  // The least time from one sync to the next while nobody waits for one: 10 ms by default.
  uint64_t sync_interval_ns;
  // The oldest segments are removed beyond this size or age. By default everything is kept.
  uint64_t retain_bytes;
  uint64_t retain_ns;
  // 128 MiB by default.
  uint64_t segment_bytes;
  // For a publisher: its term, as chosen by an election. By default the journal decides.
  uint32_t term;
  // For a publisher: subscribers get a message only once it is on disk.
  bool release_only_synced;
  // For later versions. It must be zero.
  uint64_t reserved[4];
} spinwire_journal_options;

// Who may hold a publisher up. A field that is zero or null has its default.
typedef struct spinwire_waiting_options {
  // Only subscribers whose node has one of these names. All others are observers.
  const char *const *only_for;
  size_t only_for_count;
  // One that leaves it without room for this long is an observer until it has caught up.
  uint64_t max_wait_ns;
  // For later versions. It must be zero.
  uint64_t reserved[2];
} spinwire_waiting_options;

// How to publish. A field that is zero or null has its default.
typedef struct spinwire_publisher_options {
  // By which subscribers know a restart: up to 64 bytes. By default the node's.
  const char *name;
  // Gives a slow subscriber a gap, rather than the publisher SPINWIRE_BUSY.
  bool never_wait;
  // The bytes held for repair and for slow or late subscribers: a power of two from 64 KiB to
  // 1 GiB, and 8 MiB by default. One message may take up a quarter.
  size_t history;
  // Caps repairs at `repair_percent` of the bytes of new data, plus `repair_bytes_per_s`. With
  // both zero, that is 25% plus 32 MiB/s. A share without a rate is refused.
  uint8_t repair_percent;
  uint64_t repair_bytes_per_s;
  // The group of a second feed, which takes the second rail if there is one.
  const char *feed_b;
  // In place of multicast: a "host:port" for each feed, to which subscribers connect.
  const char *const *listen;
  size_t listen_count;
  // Caps what it sends on the network. What is published faster waits in the history.
  uint64_t max_bytes_per_s;
  // Keeps every message, carries on the numbers that it finds there, and serves subscribers that lack
  // an older message. If a subscriber has recorded it, the publisher takes over, in the next term.
  const struct spinwire_journal_options *journal;
  const struct spinwire_waiting_options *waiting;
  // For later versions. It must be zero.
  uint64_t reserved[1];
} spinwire_publisher_options;

// How a publisher stands.
typedef struct spinwire_publisher_info {
  char name[SPINWIRE_NAME_SIZE];
  // A random number, new each time that it starts.
  uint64_t epoch;
  // The sequence numbers of the oldest message that it holds, and of its next.
  uint64_t oldest;
  uint64_t next;
  size_t max_message;
  size_t subscribers;
  // Zero if it has no journal.
  uint32_t term;
  // For how long it has had no room for a message, in all.
  uint64_t blocked_ns;
  // For later versions.
  uint64_t reserved[2];
} spinwire_publisher_info;

// The news of an access that has taken effect.
typedef struct spinwire_notification {
  uint64_t immediate;
  uint64_t key;
  uint64_t offset;
  uint64_t len;
  // For later versions.
  uint64_t reserved;
} spinwire_notification;

// A claimed slot of a ring. Commit or abort it once, before its writer is freed.
typedef struct spinwire_ring_slot {
  // The item, aligned to 64 bytes, with the bytes of an earlier one. Null once the claim has ended.
  void *data;
  // The library's own.
  void *opaque[3];
} spinwire_ring_slot;

// How to subscribe. A field that is zero or null has its default.
typedef struct spinwire_subscriber_options {
  // Start with this message, after a gap if it is no longer held. By default a publisher that is
  // already running is followed from now.
  uint64_t from_sequence;
  // Start with the oldest message that is held.
  bool from_oldest;
  // The group of a second feed, which takes the second rail if there is one.
  const char *feed_b;
  // In place of multicast: the "host:port" of each publisher, or of each of a publisher's feeds.
  // While no publisher is heard, a name is looked up again and each of its addresses is tried.
  const char *const *connect;
  size_t connect_count;
  // Start with the message after this one. If the publisher has another of that number, or has not come
  // so far, FAILED comes with the cause DIVERGED.
  const struct spinwire_bookmark *after;
  // Records each message that the program takes. Unless it is empty, it decides the start.
  const struct spinwire_journal_options *journal;
  // Never hold a publisher up.
  bool observer;
  // For later versions. It must be zero.
  uint64_t reserved[1];
} spinwire_subscriber_options;

// What a subscriber gets next. What it points to lasts until the next call on that subscriber.
typedef struct spinwire_delivery {
  enum spinwire_delivery_kind kind;
  // For FAILED.
  enum spinwire_cause cause;
  // Tells a group's publishers apart.
  uint64_t epoch;
  uint64_t sequence;
  // For MESSAGE.
  const void *data;
  size_t len;
  // The publisher's, for every other kind.
  const char *name;
  // For GAP.
  uint64_t missed;
  // For JOINED: whether it follows an earlier publisher of the same name.
  bool restarted;
  // For JOINED: the publisher's term, or zero if it has no journal.
  uint32_t term;
  // For later versions.
  uint64_t reserved[2];
} spinwire_delivery;

// Which tagged messages a receive takes. Zero is the default of each field.
typedef struct spinwire_selector {
  uint64_t tag;
  // The bits of the tag that are not compared.
  uint64_t ignore;
  // Zero for any.
  spinwire_peer source;
  uint32_t context;
  // For later versions. It must be zero.
  uint32_t reserved;
} spinwire_selector;

// A tagged message that has arrived.
typedef struct spinwire_arrival {
  spinwire_peer source;
  uint64_t tag;
  uint64_t immediate;
  // The true length, even if the message was truncated.
  size_t len;
  // For later versions.
  uint64_t reserved;
} spinwire_arrival;

// The end of an operation.
typedef struct spinwire_completion {
  spinwire_operation operation;
  enum spinwire_outcome outcome;
  // For FAILED.
  enum spinwire_cause cause;
  // For RECEIVED and TRUNCATED.
  struct spinwire_arrival arrival;
  // What spinwire_set_user_data gave the operation, or zero.
  uint64_t user_data;
  // For later versions.
  uint64_t reserved[1];
} spinwire_completion;

// Takes a completion. It must not use the worker.
typedef void (*spinwire_completion_sink)(void *context, const struct spinwire_completion *completion);

// The times of a timed message, on the clock that its sender chose.
typedef struct spinwire_timing {
  int clock;
  uint64_t sent_ns;
  // When it reached this host's adapter or kernel, which takes the `timestamps` setting here, or else
  // zero. Through shared memory it is `sent_ns`.
  uint64_t arrived_ns;
  // When the program was given it.
  uint64_t received_ns;
  // For later versions.
  uint64_t reserved[2];
} spinwire_timing;



#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Writes a copy of `data` to a peer's region. It has no completion: a flush says how it ended.
// Accesses to one peer take effect once each, in the order of their calls.
enum spinwire_status spinwire_put(struct spinwire_worker *worker,
                                  spinwire_peer peer,
                                  struct spinwire_remote at,
                                  const void *data,
                                  size_t len);

// spinwire_put, from a handler or a batch.
enum spinwire_status spinwire_sender_put(struct spinwire_sender *sender,
                                         spinwire_peer peer,
                                         struct spinwire_remote at,
                                         const void *data,
                                         size_t len);

// Writes `data` to a peer's region, and completes when that has taken effect. Leave it alone until then.
enum spinwire_status spinwire_post_put(struct spinwire_worker *worker,
                                       spinwire_peer peer,
                                       struct spinwire_remote at,
                                       const void *data,
                                       size_t len,
                                       spinwire_operation *operation);

// Fills `data` from a peer's region. Leave it alone until the operation completes.
enum spinwire_status spinwire_post_get(struct spinwire_worker *worker,
                                       spinwire_peer peer,
                                       struct spinwire_remote at,
                                       void *data,
                                       size_t len,
                                       spinwire_operation *operation);

// Fills `data` from a peer's region, polling until that is done. Nothing is written after it returns.
enum spinwire_status spinwire_get(struct spinwire_worker *worker,
                                  spinwire_peer peer,
                                  struct spinwire_remote at,
                                  void *data,
                                  size_t len,
                                  int64_t timeout_ns);

// Changes one number in a peer's region. As a put, it has no completion.
enum spinwire_status spinwire_atomic(struct spinwire_worker *worker,
                                     spinwire_peer peer,
                                     struct spinwire_remote at,
                                     struct spinwire_atomics atomic);

// Changes one number in a peer's region, and polls until it can write the old value to `old`. After a
// timeout the change may still take effect.
enum spinwire_status spinwire_fetch_atomic(struct spinwire_worker *worker,
                                           spinwire_peer peer,
                                           struct spinwire_remote at,
                                           struct spinwire_atomics atomic,
                                           void *old,
                                           int64_t timeout_ns);

// Changes an array of numbers in a peer's region, and writes their old values to `old` unless that is
// null. The operands are copied. Leave `old` alone until the operation completes.
enum spinwire_status spinwire_post_atomics(struct spinwire_worker *worker,
                                           spinwire_peer peer,
                                           struct spinwire_remote at,
                                           struct spinwire_atomics atomics,
                                           void *old,
                                           spinwire_operation *operation);

// Polls until every access to the peer so far has ended. The status is that of the first which has no
// completion and was denied or lost, if there was one since the last flush.
enum spinwire_status spinwire_flush_remote(struct spinwire_worker *worker,
                                           spinwire_peer peer,
                                           int64_t timeout_ns);

// As spinwire_flush_remote, for a caller that polls by itself.
enum spinwire_status spinwire_post_flush(struct spinwire_worker *worker,
                                         spinwire_peer peer,
                                         spinwire_operation *operation);

// Has `handler` take the messages of `channel`; null removes it. A message whose channel has no
// handler is not lost: it waits for one, and the sender's later ones on that channel wait too.
enum spinwire_status spinwire_on_message(struct spinwire_worker *worker,
                                         uint8_t channel,
                                         spinwire_handler handler,
                                         void *context);

// Sends a copy of `data` as an active message. `number`, here and below, may be null.
enum spinwire_status spinwire_send(struct spinwire_worker *worker,
                                   spinwire_peer peer,
                                   uint8_t channel,
                                   const void *data,
                                   size_t len,
                                   uint64_t *number);

// Sends an active message of `len` bytes, which `fill` writes straight into the link's buffer.
enum spinwire_status spinwire_send_in_place(struct spinwire_worker *worker,
                                            spinwire_peer peer,
                                            uint8_t channel,
                                            size_t len,
                                            spinwire_filler fill,
                                            void *context,
                                            uint64_t *number);

// As spinwire_send, and the receiver sees when it was sent, arrived and was handed over, on a SPINWIRE_CLOCK.
enum spinwire_status spinwire_send_timed(struct spinwire_worker *worker,
                                         spinwire_peer peer,
                                         uint8_t channel,
                                         const void *data,
                                         size_t len,
                                         int clock,
                                         uint64_t *number);

// Sends `data` as an active message without copying a large one. Leave it alone until the
// operation completes.
enum spinwire_status spinwire_post_active(struct spinwire_worker *worker,
                                          spinwire_peer peer,
                                          uint8_t channel,
                                          const void *data,
                                          size_t len,
                                          spinwire_operation *operation);

// Packs the messages that `sends` makes into as few packets and system calls as they fit.
enum spinwire_status spinwire_batch(struct spinwire_worker *worker,
                                    spinwire_batcher sends,
                                    void *context);

// spinwire_send, from a handler or a batch.
enum spinwire_status spinwire_sender_send(struct spinwire_sender *sender,
                                          spinwire_peer peer,
                                          uint8_t channel,
                                          const void *data,
                                          size_t len,
                                          uint64_t *number);

// spinwire_send_timed, from a handler or a batch.
enum spinwire_status spinwire_sender_send_timed(struct spinwire_sender *sender,
                                                spinwire_peer peer,
                                                uint8_t channel,
                                                const void *data,
                                                size_t len,
                                                int clock,
                                                uint64_t *number);

// spinwire_send_tagged, from a handler or a batch.
enum spinwire_status spinwire_sender_send_tagged(struct spinwire_sender *sender,
                                                 spinwire_peer peer,
                                                 struct spinwire_envelope envelope,
                                                 const void *data,
                                                 size_t len,
                                                 uint64_t *number);

// spinwire_post_active, from a handler or a batch.
enum spinwire_status spinwire_sender_post_active(struct spinwire_sender *sender,
                                                 spinwire_peer peer,
                                                 uint8_t channel,
                                                 const void *data,
                                                 size_t len,
                                                 spinwire_operation *operation);

// spinwire_post_send, from a handler or a batch.
enum spinwire_status spinwire_sender_post_send(struct spinwire_sender *sender,
                                               spinwire_peer peer,
                                               struct spinwire_envelope envelope,
                                               const void *data,
                                               size_t len,
                                               spinwire_operation *operation);

// The oldest event that polls have left, or SPINWIRE_NONE.
enum spinwire_status spinwire_next_event(struct spinwire_worker *worker,
                                         struct spinwire_event *event);

// Polls until there is an event.
enum spinwire_status spinwire_wait_event(struct spinwire_worker *worker,
                                         int64_t timeout_ns,
                                         struct spinwire_event *event);

// Makes an interrupter. It goes on working while the worker is on a poller, and afterwards.
enum spinwire_status spinwire_interrupter_new(struct spinwire_worker *worker,
                                              struct spinwire_interrupter **interrupter);

// Has the wait that is under way, or else the next, give SPINWIRE_INTERRUPTED. Several calls before
// then count as one. It is async-signal-safe, and does nothing with null.
void spinwire_interrupt(const struct spinwire_interrupter *interrupter);

// Takes an interrupt that is pending, as a wait would, and then gives SPINWIRE_INTERRUPTED.
enum spinwire_status spinwire_check_interrupt(struct spinwire_worker *worker);

// Take it from the signal handler first.
void spinwire_interrupter_free(struct spinwire_interrupter *interrupter);

// Joins the job, and gives this rank's first worker. It returns once every rank has joined, and
// after `join_timeout` the error lists those that have not. `settings` may be null. A process can
// join once, and not beside an MPI library.
enum spinwire_status spinwire_job_join(const struct spinwire_settings *settings,
                                       struct spinwire_job **job,
                                       struct spinwire_worker **worker);

// This process's rank, from 0, or -1 if `job` is null.
int spinwire_job_rank(const struct spinwire_job *job);

// The number of ranks, or -1 if `job` is null.
int spinwire_job_size(const struct spinwire_job *job);

// Makes a further worker. They are numbered from 1 as they are made.
enum spinwire_status spinwire_job_worker_new(const struct spinwire_job *job,
                                             struct spinwire_worker **worker);

// The handle by which `worker` reaches the first worker of `rank`. The first call for a rank asks
// the launcher, and contact is made at the first send.
enum spinwire_status spinwire_job_peer(const struct spinwire_job *job,
                                       struct spinwire_worker *worker,
                                       int rank,
                                       spinwire_peer *peer);

// The address of the worker numbered `worker` of `rank`, which must exist when it is contacted.
enum spinwire_status spinwire_job_address(const struct spinwire_job *job,
                                          int rank,
                                          uint32_t worker,
                                          struct spinwire_address *address);

// Writes the name of the host on which `rank` runs.
enum spinwire_status spinwire_job_host(const struct spinwire_job *job,
                                       int rank,
                                       char *text,
                                       size_t size);

// As spinwire_node_notice, for this rank's node.
enum spinwire_status spinwire_job_notice(const struct spinwire_job *job,
                                         size_t index,
                                         char *text,
                                         size_t size);

// Polls `worker` until every rank has called this. After SPINWIRE_TIMED_OUT, the next call waits
// for the same barrier. SPINWIRE_FAILED means that the missing ranks have ended.
enum spinwire_status spinwire_job_barrier(const struct spinwire_job *job,
                                          struct spinwire_worker *worker,
                                          int64_t timeout_ns);

// Tells the launcher that this rank is through, and frees. Most launchers end the job if a process
// exits without this. The workers run on until they are freed.
void spinwire_job_free(struct spinwire_job *job);

// Gives the number of the last message that the publisher's journal has on disk. SPINWIRE_NONE if it
// keeps none.
enum spinwire_status spinwire_publisher_synced(struct spinwire_worker *worker,
                                               spinwire_publisher publisher,
                                               uint64_t *sequence);

// Has the publisher's journal synced at once, and polls until every message is on disk.
enum spinwire_status spinwire_sync_publisher(struct spinwire_worker *worker,
                                             spinwire_publisher publisher,
                                             int64_t timeout_ns);

// As spinwire_publisher_synced, for the journal of a subscriber.
enum spinwire_status spinwire_subscriber_synced(const struct spinwire_subscriber *subscriber,
                                                uint64_t *sequence);

// Polls until the subscriber's journal has on disk every message that it has delivered.
enum spinwire_status spinwire_sync_subscriber(struct spinwire_worker *worker,
                                              const struct spinwire_subscriber *subscriber,
                                              int64_t timeout_ns);

// Names the message that the subscriber has just delivered.
enum spinwire_status spinwire_subscriber_bookmark(const struct spinwire_subscriber *subscriber,
                                                  struct spinwire_bookmark *bookmark);

// Starts reading at the message `from`, or at the first one after it that the journal has.
enum spinwire_status spinwire_open_journal(const char *folder,
                                           uint64_t from,
                                           struct spinwire_journal_reader **reader);

// The next message, or SPINWIRE_NONE if there is none yet. SPINWIRE_FAILED is for damage: the entry
// then has its range and no data, and the next call goes on after it.
enum spinwire_status spinwire_read_journal(struct spinwire_journal_reader *reader,
                                           struct spinwire_journal_entry *entry);

// Frees a reader, which may be null.
void spinwire_journal_reader_free(struct spinwire_journal_reader *reader);

// Reads the file at `path`, or if that is null the one that SPINWIRE_CONFIG names if any, and then
// the environment.
enum spinwire_status spinwire_settings_load(const char *path, struct spinwire_settings **settings);

// Changes one setting, whose value is written as in the environment.
enum spinwire_status spinwire_settings_set(struct spinwire_settings *settings,
                                           const char *name,
                                           const char *value);

// Gives the key for listening and dialling, in place of SPINWIRE_KEY or the key file.
enum spinwire_status spinwire_settings_set_key(struct spinwire_settings *settings, const char *key);

// Null is allowed, here and in every other call that frees.
void spinwire_settings_free(struct spinwire_settings *settings);

// Starts a node. Null `settings` are those that spinwire_settings_load(NULL) gives. With `listen`,
// a "host:port", the node's first worker also accepts whoever dials it and proves the key.
enum spinwire_status spinwire_node_start(const struct spinwire_settings *settings,
                                         const char *listen,
                                         struct spinwire_node **node);

// Writes the "host:port" of the node's control socket. Like every text, it is cut to fit `size`.
enum spinwire_status spinwire_node_local_address(const struct spinwire_node *node,
                                                 char *text,
                                                 size_t size);

// Writes the notice at `index`, counted from 0: something that the operator should know though
// nothing failed. SPINWIRE_NONE past the last.
enum spinwire_status spinwire_node_notice(const struct spinwire_node *node,
                                          size_t index,
                                          char *text,
                                          size_t size);

// The node runs on until its last worker is freed as well.
void spinwire_node_free(struct spinwire_node *node);

// The worker's own address, to hand to its peers.
enum spinwire_status spinwire_worker_address(struct spinwire_worker *worker,
                                             struct spinwire_address *address);

// The handle for the worker at `address`. Contact is made when it is first needed.
enum spinwire_status spinwire_peer_at(struct spinwire_worker *worker,
                                      const struct spinwire_address *address,
                                      spinwire_peer *peer);

// Connects to the worker at `address` now, polling meanwhile, up to the peer timeout.
enum spinwire_status spinwire_connect(struct spinwire_worker *worker,
                                      const struct spinwire_address *address,
                                      spinwire_peer *peer);

// Connects to the node that listens at "host:port", trying for the peer timeout.
enum spinwire_status spinwire_dial(struct spinwire_worker *worker,
                                   const char *address,
                                   spinwire_peer *peer);

// Starts to dial `count` addresses of the form "host:port", one at a time and in order, and returns at
// once. Polls then bring a SPINWIRE_EVENT_UP that has the dial and the peer, or a
// SPINWIRE_EVENT_DIAL_FAILED. The addresses are copied. `options` may be null.
enum spinwire_status spinwire_start_dial(struct spinwire_worker *worker,
                                         const char *const *list,
                                         size_t count,
                                         const struct spinwire_dial_options *options,
                                         spinwire_dial_id *dial);

// Ends a dial, which adds no event from now on. A connection that is up stays so, but is not made again.
// Closing or aborting a connection that is up also ends its dial.
enum spinwire_status spinwire_stop_dial(struct spinwire_worker *worker,
                                        spinwire_dial_id dial);

// The link that carries the peer's messages, or SPINWIRE_NONE while it is not connected.
enum spinwire_status spinwire_peer_link(struct spinwire_worker *worker,
                                        spinwire_peer peer,
                                        enum spinwire_link *link);

// Whether the peer is connected, and its messages are encrypted. On shared memory they never are.
enum spinwire_status spinwire_peer_is_encrypted(struct spinwire_worker *worker,
                                                spinwire_peer peer,
                                                bool *is_encrypted);

// Tells of the peer's rail number `rail`, or gives SPINWIRE_NONE past the last; shared memory has
// none. `text` gets the name of its device at this end, which is empty if it is tied to none.
enum spinwire_status spinwire_peer_rail(struct spinwire_worker *worker,
                                        spinwire_peer peer,
                                        size_t rail,
                                        bool *is_up,
                                        char *text,
                                        size_t size);

// How many messages were accepted for the peer, and how many it is known to have handled.
enum spinwire_status spinwire_peer_progress(struct spinwire_worker *worker,
                                            spinwire_peer peer,
                                            uint64_t *sent,
                                            uint64_t *handled);

// Writes the peer's name and whereabouts, for a log.
enum spinwire_status spinwire_peer_describe(struct spinwire_worker *worker,
                                            spinwire_peer peer,
                                            char *text,
                                            size_t size);

// Gives one peer its own timeout, from 10 ms up, and watches it even while it is idle.
enum spinwire_status spinwire_set_peer_timeout(struct spinwire_worker *worker,
                                               spinwire_peer peer,
                                               int64_t timeout_ns);

// Goes over the way that a message to the peer takes and delivers nothing, so that the next one
// after a silence finds it in the caches. Call it every 50 us or so while waiting. On a network each
// call sends an empty packet. It does nothing unless the peer is connected.
enum spinwire_status spinwire_keep_warm(struct spinwire_worker *worker,
                                        spinwire_peer peer);

// Polls until the peer's program has been handed every message sent so far, or has them waiting
// for a match. The peer then has the bytes of each that was copied.
enum spinwire_status spinwire_flush(struct spinwire_worker *worker,
                                    spinwire_peer peer,
                                    int64_t timeout_ns);

// spinwire_flush up to the message `number`, for a caller that polls by itself. SPINWIRE_NONE means
// not yet, and the peer is then asked. SPINWIRE_FAILED means that they are in doubt for good.
enum spinwire_status spinwire_is_handled(struct spinwire_worker *worker,
                                         spinwire_peer peer,
                                         uint64_t number);

// Flushes and closes the connection. It is closed even if the flush fails.
enum spinwire_status spinwire_close(struct spinwire_worker *worker,
                                    spinwire_peer peer,
                                    int64_t timeout_ns);

// Ends the connection at once. Its operations fail, and the peer is told.
enum spinwire_status spinwire_abort(struct spinwire_worker *worker, spinwire_peer peer);

// Moves `worker` to a new thread on `core`, or if that is negative on the allowed core that polling
// threads use least. `duty` may be null. The handle is spent only if the status is SPINWIRE_OK.
enum spinwire_status spinwire_poller_start(struct spinwire_worker *worker,
                                           int core,
                                           spinwire_duty duty,
                                           void *context,
                                           struct spinwire_poller **poller);

// As spinwire_poller_start, and the kernel runs the thread on any of the allowed cores.
enum spinwire_status spinwire_poller_start_unpinned(struct spinwire_worker *worker,
                                                    spinwire_duty duty,
                                                    void *context,
                                                    struct spinwire_poller **poller);

// The core that the thread is pinned to, or -1 if it is not pinned or `poller` is null.
int spinwire_poller_core(const struct spinwire_poller *poller);

// Stops the thread and frees the poller. Its worker comes back with its connections, or is freed
// too if `worker` is null.
enum spinwire_status spinwire_poller_stop(struct spinwire_poller *poller,
                                          struct spinwire_worker **worker);

// Starts publishing to `group`, such as "239.1.2.3:7500". Only subscribers with the same key hear
// it, and they come and go as events. `options` may be null.
enum spinwire_status spinwire_open_publisher(struct spinwire_worker *worker,
                                             const char *group,
                                             const struct spinwire_publisher_options *options,
                                             spinwire_publisher *publisher);

// Publishes a copy of `data`. `sequence`, here and below, gets its number from 1, and may be null.
// SPINWIRE_BUSY means that the history is full of messages that a subscriber has yet to take.
enum spinwire_status spinwire_publish(struct spinwire_worker *worker,
                                      spinwire_publisher publisher,
                                      const void *data,
                                      size_t len,
                                      uint64_t *sequence);

// Publishes a message of `len` bytes, which `fill` writes straight into the history.
enum spinwire_status spinwire_publish_in_place(struct spinwire_worker *worker,
                                               spinwire_publisher publisher,
                                               size_t len,
                                               spinwire_filler fill,
                                               void *context,
                                               uint64_t *sequence);

// spinwire_publish, from a handler or a batch.
enum spinwire_status spinwire_sender_publish(struct spinwire_sender *sender,
                                             spinwire_publisher publisher,
                                             const void *data,
                                             size_t len,
                                             uint64_t *sequence);

// Tells how the publisher stands, and how the first `capacity` of its subscribers do.
// `subscribers` may be null if `capacity` is zero.
enum spinwire_status spinwire_describe_publisher(struct spinwire_worker *worker,
                                                 spinwire_publisher publisher,
                                                 struct spinwire_publisher_info *info,
                                                 struct spinwire_subscriber_info *subscribers,
                                                 size_t capacity);

// Writes the "host:port" on which the publisher's feed `index` listens. SPINWIRE_NONE past the last.
enum spinwire_status spinwire_publisher_address(struct spinwire_worker *worker,
                                                spinwire_publisher publisher,
                                                size_t index,
                                                char *text,
                                                size_t size);

// Polls until the publisher has `count` subscribers. They get all that is published afterwards.
enum spinwire_status spinwire_wait_for_subscribers(struct spinwire_worker *worker,
                                                   spinwire_publisher publisher,
                                                   size_t count,
                                                   int64_t timeout_ns);

// Stops serving the subscriber with this `id`, which gets FAILED. SPINWIRE_NONE if there is none.
enum spinwire_status spinwire_evict(struct spinwire_worker *worker,
                                    spinwire_publisher publisher,
                                    uint64_t id);

// Polls until every message is in the journal, if there is one, and has been taken by the program of
// every subscriber but the observers. One that leaves or dies is no longer waited for,
// and an UNSUBSCRIBED event tells its lag.
enum spinwire_status spinwire_flush_publisher(struct spinwire_worker *worker,
                                              spinwire_publisher publisher,
                                              int64_t timeout_ns);

// Tells subscribers that the publisher has ended, flushes it and closes it. It is closed even if
// the time runs out: those who then lack a message get a gap.
enum spinwire_status spinwire_close_publisher(struct spinwire_worker *worker,
                                              spinwire_publisher publisher,
                                              int64_t timeout_ns);

// Closes the publisher at once. Its subscribers get FAILED rather than ENDED.
enum spinwire_status spinwire_abort_publisher(struct spinwire_worker *worker,
                                              spinwire_publisher publisher);

// Makes a region of the program's own memory, which must stay valid until spinwire_deregister.
enum spinwire_status spinwire_register(struct spinwire_worker *worker,
                                       void *data,
                                       size_t len,
                                       struct spinwire_region **region);

// Makes a region of `len` zeros in the library's shared memory, which starts on a page at `*data`.
// Peers on this host map it, and then access it without this process. It holds one descriptor.
enum spinwire_status spinwire_allocate(struct spinwire_worker *worker,
                                       size_t len,
                                       struct spinwire_region **region,
                                       void **data);

// Makes a random key that opens the region, with `rights`, to any peer that is told it.
enum spinwire_status spinwire_grant(struct spinwire_worker *worker,
                                    struct spinwire_region *region,
                                    uint32_t rights,
                                    uint64_t *key);

// As spinwire_grant, with a key of the caller's choosing, which peers may be able to guess.
enum spinwire_status spinwire_grant_as(struct spinwire_worker *worker,
                                       struct spinwire_region *region,
                                       uint32_t rights,
                                       uint64_t key);

// Makes the region's keys useless, ends the accesses that are under way, and frees the region. Nothing
// touches the memory afterwards. It waits for no peer. Call it before the worker is freed.
enum spinwire_status spinwire_deregister(struct spinwire_worker *worker,
                                         struct spinwire_region *region);

// Counts the gets and the changes that have taken effect, apart from those of peers that have mapped
// the region. Any thread may ask, and either output may be null.
enum spinwire_status spinwire_region_served(const struct spinwire_region *region,
                                            uint64_t *reads,
                                            uint64_t *writes);

// Reads an active message as a notification, or gives SPINWIRE_NONE if it has another length.
enum spinwire_status spinwire_notification_of(const struct spinwire_message *message,
                                              struct spinwire_notification *notification);

// spinwire_ring_new_sized for 64-bit items, such as pointers.
enum spinwire_status spinwire_ring_new(struct spinwire_worker *worker,
                                       bool inward,
                                       size_t capacity,
                                       struct spinwire_ring_writer **writer,
                                       struct spinwire_ring_reader **reader);

// Makes a ring of up to 2^20 items of `item_size` bytes each, and up to 1 GiB of them. If it leads
// `inward`, to the worker's thread, a new item wakes it if it sleeps.
enum spinwire_status spinwire_ring_new_sized(struct spinwire_worker *worker,
                                             bool inward,
                                             size_t capacity,
                                             size_t item_size,
                                             struct spinwire_ring_writer **writer,
                                             struct spinwire_ring_reader **reader);

// spinwire_ring_write of a 64-bit item.
enum spinwire_status spinwire_ring_push(const struct spinwire_ring_writer *writer, uint64_t item);

// spinwire_ring_read of a 64-bit item.
enum spinwire_status spinwire_ring_pop(struct spinwire_ring_reader *reader, uint64_t *item);

// Adds a copy of `item`, or gives SPINWIRE_BUSY if the ring is full. `size` must be that of its items.
enum spinwire_status spinwire_ring_write(const struct spinwire_ring_writer *writer,
                                         const void *item,
                                         size_t size);

// Moves the oldest item to `item`, or gives SPINWIRE_NONE. `size` must be that of the ring's items.
enum spinwire_status spinwire_ring_read(struct spinwire_ring_reader *reader,
                                        void *item,
                                        size_t size);

// Claims the next slot, to write its item in place, or gives SPINWIRE_BUSY if the ring is full. Items
// are read in the order of their claims, so later ones wait for this one.
enum spinwire_status spinwire_ring_claim(const struct spinwire_ring_writer *writer,
                                         struct spinwire_ring_slot *slot);

// Gives the slot's item to the reader.
enum spinwire_status spinwire_ring_commit(struct spinwire_ring_slot *slot);

// Gives the slot up. It is free again once the reader has come to it.
enum spinwire_status spinwire_ring_abort(struct spinwire_ring_slot *slot);

// Points to the oldest item, which stays in the ring until it is released or read. SPINWIRE_NONE if
// there is none.
enum spinwire_status spinwire_ring_peek(struct spinwire_ring_reader *reader, const void **item);

// Removes the oldest item, or gives SPINWIRE_NONE.
enum spinwire_status spinwire_ring_release(struct spinwire_ring_reader *reader);

// Frees either end or both. The other may go on being used.
void spinwire_ring_free(struct spinwire_ring_writer *writer, struct spinwire_ring_reader *reader);

// Makes `count` buffers of `len` bytes each, for spinwire_send_shared on any worker. It holds one
// descriptor.
enum spinwire_status spinwire_pool_new(struct spinwire_worker *worker,
                                       size_t len,
                                       size_t count,
                                       struct spinwire_pool **pool);

// Frees the pool, with the buffers that the program has taken. Those that were sent still arrive.
void spinwire_pool_free(struct spinwire_pool *pool);

// Takes a buffer, which has the bytes of its last message. SPINWIRE_NONE while all are out: poll, and
// try again.
enum spinwire_status spinwire_pool_take(struct spinwire_pool *pool,
                                        void **data);

// Gives back a buffer that will not be sent.
enum spinwire_status spinwire_pool_give_back(struct spinwire_pool *pool, void *data);

// Has the peer map the pool now, so that not even the first message is copied, and polls until it has
// answered. SPINWIRE_NONE if it cannot: it is on another host, or may not read this process's memory.
enum spinwire_status spinwire_share_pool(struct spinwire_worker *worker,
                                         spinwire_peer peer,
                                         const struct spinwire_pool *pool,
                                         int64_t timeout_ns);

// Sends the first `len` bytes of a buffer of the pool as an active message. A peer on this host reads
// the buffer itself. It goes back to the pool when the peer is done with it, or dead. After an error
// it is still the caller's, cut to `len`.
enum spinwire_status spinwire_send_shared(struct spinwire_worker *worker,
                                          spinwire_peer peer,
                                          uint8_t channel,
                                          struct spinwire_pool *pool,
                                          const void *data,
                                          size_t len,
                                          uint64_t *number);

// spinwire_send_shared, from a handler or a batch.
enum spinwire_status spinwire_sender_send_shared(struct spinwire_sender *sender,
                                                 spinwire_peer peer,
                                                 uint8_t channel,
                                                 struct spinwire_pool *pool,
                                                 const void *data,
                                                 size_t len,
                                                 uint64_t *number);

// Claims `room` for an active message of up to `len` bytes, which is at most `eager_limit`. On shared memory
// that is in the ring itself. It is aligned to 8 bytes, and starts out with the bytes of earlier messages. The
// thread's next call on the worker must commit or abort the slot, or free the worker, which aborts it.
enum spinwire_status spinwire_claim_slot(struct spinwire_worker *worker,
                                         spinwire_peer peer,
                                         uint8_t channel,
                                         size_t len,
                                         void **room);

// The same in a publisher's history, for a message of any length that it takes.
enum spinwire_status spinwire_claim_publisher_slot(struct spinwire_worker *worker,
                                                   spinwire_publisher publisher,
                                                   size_t len,
                                                   void **room);

// Sends or publishes the first `len` bytes of the slot. It fails only if they are more than were claimed,
// and then aborts the slot. `number` may be null.
enum spinwire_status spinwire_commit_slot(struct spinwire_worker *worker,
                                          size_t len,
                                          uint64_t *number);

// Gives the slot back. Nothing is sent, and no number is used up.
enum spinwire_status spinwire_abort_slot(struct spinwire_worker *worker);

// spinwire_claim_slot, from a handler or a batch. A slot that is left when that returns is aborted.
enum spinwire_status spinwire_sender_claim_slot(struct spinwire_sender *sender,
                                                spinwire_peer peer,
                                                uint8_t channel,
                                                size_t len,
                                                void **room);

// spinwire_claim_publisher_slot, from a handler or a batch.
enum spinwire_status spinwire_sender_claim_publisher_slot(struct spinwire_sender *sender,
                                                          spinwire_publisher publisher,
                                                          size_t len,
                                                          void **room);

// spinwire_commit_slot, from a handler or a batch.
enum spinwire_status spinwire_sender_commit_slot(struct spinwire_sender *sender,
                                                 size_t len,
                                                 uint64_t *number);

// spinwire_abort_slot, from a handler or a batch.
enum spinwire_status spinwire_sender_abort_slot(struct spinwire_sender *sender);

// The text of the last error on this thread, or of the last failure that an event or a completion
// reported. It lasts until the next of those.
const char *spinwire_error_message(void);

// The library's version, such as "0.1.0".
const char *spinwire_version(void);

// Subscribes to `group`, such as "239.1.2.3:7500". It does not wait: each publisher with the same
// key appears as a JOINED delivery. `options` may be null.
enum spinwire_status spinwire_subscribe(struct spinwire_worker *worker,
                                        const char *group,
                                        const struct spinwire_subscriber_options *options,
                                        struct spinwire_subscriber **subscriber);

// The subscriber's next delivery, or SPINWIRE_NONE. It is spinwire_poll that reads the network.
enum spinwire_status spinwire_next_delivery(struct spinwire_worker *worker,
                                            struct spinwire_subscriber *subscriber,
                                            struct spinwire_delivery *delivery);

// Tells the publishers that the program is done with the subscriber's deliveries so far. From the
// first call on, a message counts as taken only once it is acknowledged.
enum spinwire_status spinwire_acknowledge(struct spinwire_worker *worker,
                                          const struct spinwire_subscriber *subscriber);

// Polls until the subscriber has a delivery.
enum spinwire_status spinwire_wait_delivery(struct spinwire_worker *worker,
                                            struct spinwire_subscriber *subscriber,
                                            int64_t timeout_ns,
                                            struct spinwire_delivery *delivery);

// Leaves the group and frees, before or after its worker is freed. It waits until the subscriber's
// journal, if it has one, is on disk and closed.
void spinwire_subscriber_free(struct spinwire_subscriber *subscriber);

// Sends a copy of `data` as a tagged message. It has no completion.
enum spinwire_status spinwire_send_tagged(struct spinwire_worker *worker,
                                          spinwire_peer peer,
                                          struct spinwire_envelope envelope,
                                          const void *data,
                                          size_t len,
                                          uint64_t *number);

// Sends `data` as a tagged message without copying a large one. Leave it alone until the operation
// completes. `operation`, here and below, may be null.
enum spinwire_status spinwire_post_send(struct spinwire_worker *worker,
                                        spinwire_peer peer,
                                        struct spinwire_envelope envelope,
                                        const void *data,
                                        size_t len,
                                        spinwire_operation *operation);

// As spinwire_post_send, from several pieces. The list itself is free at once.
enum spinwire_status spinwire_post_sendv(struct spinwire_worker *worker,
                                         spinwire_peer peer,
                                         struct spinwire_envelope envelope,
                                         const struct iovec *pieces,
                                         size_t count,
                                         spinwire_operation *operation);

// Receives the oldest message that `selector` takes. Leave `data` alone until the operation completes.
enum spinwire_status spinwire_post_receive(struct spinwire_worker *worker,
                                           struct spinwire_selector selector,
                                           void *data,
                                           size_t len,
                                           spinwire_operation *operation);

// As spinwire_post_receive, into several pieces.
enum spinwire_status spinwire_post_receivev(struct spinwire_worker *worker,
                                            struct spinwire_selector selector,
                                            const struct iovec *pieces,
                                            size_t count,
                                            spinwire_operation *operation);

// Describes the oldest waiting message that `selector` takes, or gives SPINWIRE_NONE. It does not
// poll. With `claim`, the message is taken out of matching, for spinwire_post_claimed.
enum spinwire_status spinwire_probe(struct spinwire_worker *worker,
                                    struct spinwire_selector selector,
                                    struct spinwire_arrival *arrival,
                                    struct spinwire_claim **claim);

// Receives a claimed message, and frees the claim. A length of zero discards the message.
enum spinwire_status spinwire_post_claimed(struct spinwire_worker *worker,
                                           struct spinwire_claim *claim,
                                           void *data,
                                           size_t len,
                                           spinwire_operation *operation);

// Completes a receive as cancelled, or gives SPINWIRE_NONE if it has been matched.
enum spinwire_status spinwire_cancel(struct spinwire_worker *worker, spinwire_operation operation);

// The oldest completion that has not been collected, or SPINWIRE_NONE. It does not poll.
enum spinwire_status spinwire_next_completion(struct spinwire_worker *worker,
                                              struct spinwire_completion *completion);

// The completion of `operation`, or SPINWIRE_NONE unless it has ended and is still to be
// collected. It does not poll.
enum spinwire_status spinwire_completion_of(struct spinwire_worker *worker,
                                            spinwire_operation operation,
                                            struct spinwire_completion *completion);

// Polls until `operation` ends. After a timeout it is still under way.
enum spinwire_status spinwire_wait(struct spinwire_worker *worker,
                                   spinwire_operation operation,
                                   int64_t timeout_ns,
                                   struct spinwire_completion *completion);

// Gives an operation a word of the caller's, which comes back in its completion.
enum spinwire_status spinwire_set_user_data(struct spinwire_worker *worker,
                                            spinwire_operation operation,
                                            uint64_t user_data);

// As spinwire_poll, and `sink` gets every completion that has not been collected, oldest first.
int spinwire_poll_completions(struct spinwire_worker *worker,
                              spinwire_completion_sink sink,
                              void *context);

// As spinwire_publish, with the time on a SPINWIRE_CLOCK, which counts as 8 more bytes of the message.
enum spinwire_status spinwire_publish_timed(struct spinwire_worker *worker,
                                            spinwire_publisher publisher,
                                            const void *data,
                                            size_t len,
                                            int clock,
                                            uint64_t *sequence);

// spinwire_publish_timed, from a handler or a batch.
enum spinwire_status spinwire_sender_publish_timed(struct spinwire_sender *sender,
                                                   spinwire_publisher publisher,
                                                   const void *data,
                                                   size_t len,
                                                   int clock,
                                                   uint64_t *sequence);

// The times of the message that was just delivered. SPINWIRE_NONE if it was published without them, or
// came from the publisher's journal.
enum spinwire_status spinwire_subscriber_timing(const struct spinwire_subscriber *subscriber,
                                                struct spinwire_timing *timing);

// Makes a worker, which peers can reach at once.
enum spinwire_status spinwire_worker_new(const struct spinwire_node *node,
                                         struct spinwire_worker **worker);

// Delivers all that was accepted, closes every connection, and frees. A peer that has no room is
// waited for as long as it lives, unless spinwire_abort has given up on it. No buffer that was lent
// to the worker is used afterwards.
void spinwire_worker_free(struct spinwire_worker *worker);

// As spinwire_worker_free, and says whether all was delivered. SPINWIRE_FAILED tells of the first loss
// of which the program has not collected the event: a peer or a subscriber failed or left, and may lack
// messages. An interrupt gives up on the peers that are still waited for. Unless the status is
// SPINWIRE_INVALID, the worker is freed.
enum spinwire_status spinwire_worker_finish(struct spinwire_worker *worker);

// Does a bounded amount of work, handlers included, and never blocks. Returns how much, or a
// negative status.
int spinwire_poll(struct spinwire_worker *worker);

// Applies the `idle` setting. Call it in a polling loop, with the work that the turn did.
enum spinwire_status spinwire_idle(struct spinwire_worker *worker, int work);

// A descriptor for poll or epoll. Once spinwire_arm has succeeded, it becomes readable when the worker
// should be polled. Neither read nor close it. The first call starts a thread.
enum spinwire_status spinwire_descriptor(struct spinwire_worker *worker,
                                         int *descriptor);

// Call it last in each turn of a polling loop, with the work that the turn did. After SPINWIRE_OK the
// thread may sleep on the descriptor and miss nothing. After SPINWIRE_NONE the loop goes on. It polls.
enum spinwire_status spinwire_arm(struct spinwire_worker *worker,
                                  int work);

// Pins the calling thread to `core`, or if that is negative to the allowed core that polling
// threads use least, and keeps the control thread off it. `chosen` may be null.
enum spinwire_status spinwire_pin(struct spinwire_worker *worker, int core, int *chosen);

// Reads one of the counters that docs/counters.md lists.
enum spinwire_status spinwire_counter(struct spinwire_worker *worker,
                                      const char *name,
                                      uint64_t *value);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SPINWIRE_H */
