// libspinwire for C++17: owning types, lambdas and spans. docs/cpp-api.md is the guide.
//
// A call does what the C call of the same name does, which spinwire.h describes. Errors are thrown
// as spinwire::Error. Back-pressure and "nothing to give" are no errors: they give false or nothing.

#ifndef SPINWIRE_HPP
#define SPINWIRE_HPP

#if __cplusplus < 201703L || !defined(__cpp_exceptions)
#error "spinwire.hpp needs C++17 and exceptions; compile with -std=c++17 or later, or use spinwire.h"
#endif

#include <spinwire.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <exception>
#include <iterator>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>
#if __cplusplus >= 202002L
#include <span>
#endif

namespace spinwire {

using Address = spinwire_address;
using Arrival = spinwire_arrival;
using Bookmark = spinwire_bookmark;
using Completion = spinwire_completion;
using Delivery = spinwire_delivery;
using Dial = spinwire_dial_id;
using DialOptions = spinwire_dial_options;
using Event = spinwire_event;
using JournalEntry = spinwire_journal_entry;
using JournalOptions = spinwire_journal_options;
using Message = spinwire_message;
using Link = spinwire_link;
using Operation = spinwire_operation;
using Peer = spinwire_peer;
using Publisher = spinwire_publisher;
using PublisherInfo = spinwire_publisher_info;
using PublisherOptions = spinwire_publisher_options;
using Remote = spinwire_remote;
using SubscriberInfo = spinwire_subscriber_info;
using SubscriberOptions = spinwire_subscriber_options;
using Timing = spinwire_timing;

enum class Clock { monotonic = SPINWIRE_CLOCK_MONOTONIC, realtime = SPINWIRE_CLOCK_REALTIME };

// Any duration converts to it without overflow.
using Timeout = std::chrono::duration<double, std::nano>;
inline constexpr Timeout forever = Timeout::max();

// The text names the cause and the remedy.
class Error : public std::runtime_error {
public:
    Error(spinwire_status status, const std::string &text) : std::runtime_error(text), status_(status) {}
    spinwire_status status() const noexcept { return status_; }

private:
    spinwire_status status_;
};

// Throws if the result of a C call is an error, and otherwise returns it.
inline int check(int result) {
    if (result < 0) throw Error(static_cast<spinwire_status>(result), spinwire_error_message());
    return result;
}

// Bytes that somebody else owns. Any contiguous range of plain values converts, std::span among them.
template <class Byte> class Span {
    using Void = std::conditional_t<std::is_const_v<Byte>, const void, void>;
    template <class Range> using Element = std::remove_pointer_t<decltype(std::data(std::declval<Range>()))>;

public:
    Span() = default;
    Span(Void *data, size_t size) noexcept : data_(static_cast<Byte *>(data)), size_(size) {}
    template <class Range, class = std::enable_if_t<std::is_convertible_v<Element<Range> *, Void *> &&
                                                    std::is_trivially_copyable_v<Element<Range>>>>
    Span(Range &&range) noexcept : Span(std::data(range), std::size(range) * sizeof(Element<Range>)) {}
    // A string literal would bring its closing zero. Pass a std::string_view.
    template <size_t N> Span(const char (&)[N]) = delete;

    Byte *data() const noexcept { return data_; }
    size_t size() const noexcept { return size_; }
    bool empty() const noexcept { return size_ == 0; }
    Byte &operator[](size_t index) const noexcept { return data_[index]; }
    Byte *begin() const noexcept { return data_; }
    Byte *end() const noexcept { return data_ + size_; }
    std::string_view text() const noexcept { return {reinterpret_cast<const char *>(data_), size_}; }

    // A copy of the bytes as a T, if they are as many as it has.
    template <class T> std::optional<T> as() const {
        static_assert(std::is_trivially_copyable_v<T>);
        if (size_ != sizeof(T)) return std::nullopt;
        T value;
        std::memcpy(&value, data_, sizeof(T));
        return value;
    }

private:
    Byte *data_ = nullptr;
    size_t size_ = 0;
};

using Bytes = Span<const std::byte>;
using MutableBytes = Span<std::byte>;

namespace detail {

template <class T> inline constexpr bool is_view = false;
template <class Byte> inline constexpr bool is_view<Span<Byte>> = true;
template <class Char> inline constexpr bool is_view<std::basic_string_view<Char>> = true;
#ifdef __cpp_lib_span
template <class T, size_t N> inline constexpr bool is_view<std::span<T, N>> = true;
#endif

}  // namespace detail

// The bytes of one plain value.
template <class T> auto bytes_of(T &value) noexcept {
    static_assert(std::is_trivially_copyable_v<T>);
    static_assert(!std::is_pointer_v<T>, "this would give an address; pass what it points to");
    static_assert(!detail::is_view<std::remove_cv_t<T>>, "this would give an address; pass the view without bytes_of");
    return std::conditional_t<std::is_const_v<T>, Bytes, MutableBytes>(std::addressof(value), sizeof(T));
}

inline Bytes payload(const Message &message) noexcept { return {message.data, message.len}; }
inline Bytes payload(const Delivery &delivery) noexcept { return {delivery.data, delivery.len}; }
inline Bytes payload(const JournalEntry &entry) noexcept { return {entry.data, entry.len}; }

// Bytes that an operation borrows until its completion, so a temporary container does not convert.
struct Borrowed : Bytes {
    template <class Range, class = std::enable_if_t<std::is_convertible_v<Range, Bytes> &&
                                                    (std::is_lvalue_reference_v<Range> || detail::is_view<std::remove_cv_t<Range>>)>>
    Borrowed(Range &&range) noexcept : Bytes(range) {}
};

// A tag converts to either, and the other fields start as zero.
struct Envelope : spinwire_envelope {
    Envelope(uint64_t value) noexcept : spinwire_envelope{} { tag = value; }
};

struct Selector : spinwire_selector {
    Selector(uint64_t value) noexcept : spinwire_selector{} { tag = value; }
};

namespace detail {

template <auto free> struct Free {
    template <class T> void operator()(T *handle) const noexcept { free(handle); }
};

// The owner of a C handle. One that has been moved from has null, which the C calls refuse.
template <class T, auto free> class Handle {
public:
    explicit Handle(T *owned) noexcept : handle_(owned) {}
    T *get() const noexcept { return handle_.get(); }

private:
    std::unique_ptr<T, Free<free>> handle_;
};

inline void free_writer(spinwire_ring_writer *writer) noexcept { spinwire_ring_free(writer, nullptr); }
inline void free_reader(spinwire_ring_reader *reader) noexcept { spinwire_ring_free(nullptr, reader); }

// A deadline that has passed gives a negative duration, which C would take as for ever.
inline int64_t nanoseconds(Timeout timeout) noexcept {
    return timeout.count() >= 0x1p63 ? INT64_MAX : timeout.count() > 0 ? static_cast<int64_t>(timeout.count()) : 0;
}

inline bool succeeded(spinwire_status status) { return status != SPINWIRE_BUSY && check(status) == SPINWIRE_OK; }

// These two make a C call whose last argument takes its result.
template <class T, class Call, class... Arguments> T result(Call call, Arguments... arguments) {
    T value;
    check(call(arguments..., &value));
    return value;
}

template <class T, class Call, class... Arguments> std::optional<T> maybe(Call call, Arguments... arguments) {
    T value;
    if (succeeded(call(arguments..., &value))) return value;
    return std::nullopt;
}

template <class Call, class... Arguments> std::optional<std::string> text(Call call, Arguments... arguments) {
    char room[4096];
    if (succeeded(call(arguments..., room, sizeof room))) return room;
    return std::nullopt;
}

template <class Call, class Owner> std::vector<std::string> texts(Call call, Owner owner) {
    std::vector<std::string> all;
    while (auto next = text(call, owner, all.size())) all.push_back(*next);
    return all;
}

// What stays in one place while a worker passes between its owner and a poller.
struct State {
    // Null while a poller has it.
    spinwire_worker *worker = nullptr;
    spinwire_interrupter *interrupter = nullptr;
    std::array<std::shared_ptr<void>, 256> handlers;
    // What a callback threw, until it can be thrown again outside the library.
    std::exception_ptr thrown;
    std::atomic<bool> has_thrown{false}, is_stopping{false};
    // A poll needs no interrupt, and taking one back could take the program's own with it.
    bool is_polling = false, has_interrupted = false;

    ~State() {
        spinwire_worker_free(worker);
        spinwire_interrupter_free(interrupter);
    }

    // The interrupt ends a wait in which the callback ran.
    void keep_exception() noexcept {
        if (!thrown) thrown = std::current_exception();
        has_thrown.store(true, std::memory_order_relaxed);
        has_interrupted = !is_polling;
        if (has_interrupted) spinwire_interrupt(interrupter);
    }

    void throw_kept(spinwire_worker *current) {
        if (!thrown) return;
        if (current && has_interrupted) spinwire_check_interrupt(current);
        has_thrown.store(false, std::memory_order_relaxed);
        std::rethrow_exception(std::exchange(thrown, nullptr));
    }
};

template <class Function> struct Callback {
    State *state;
    Function function;
};

template <class Function> auto callback(State *state, Function function) {
    return std::shared_ptr<Callback<Function>>(new Callback<Function>{state, std::move(function)});
}

}  // namespace detail

class Settings : public detail::Handle<spinwire_settings, spinwire_settings_free> {
public:
    // From the file at `path`, or the one that SPINWIRE_CONFIG names, and then the environment.
    explicit Settings(const char *path = nullptr)
        : Handle(detail::result<spinwire_settings *>(spinwire_settings_load, path)) {}

    Settings &set(const std::string &name, const std::string &value) {
        check(spinwire_settings_set(get(), name.c_str(), value.c_str()));
        return *this;
    }
    Settings &set_key(const std::string &key) {
        check(spinwire_settings_set_key(get(), key.c_str()));
        return *this;
    }
};

class Node : public detail::Handle<spinwire_node, spinwire_node_free> {
public:
    explicit Node(const Settings &settings = Settings())
        : Handle(detail::result<spinwire_node *>(spinwire_node_start, settings.get(), nullptr)) {}
    // Its first worker also accepts whoever dials `listen`, a "host:port".
    Node(const Settings &settings, const std::string &listen)
        : Handle(detail::result<spinwire_node *>(spinwire_node_start, settings.get(), listen.c_str())) {}

    std::string local_address() const { return *detail::text(spinwire_node_local_address, get()); }
    std::vector<std::string> notices() const { return detail::texts(spinwire_node_notice, get()); }
};

struct Interrupter : detail::Handle<spinwire_interrupter, spinwire_interrupter_free> {
    using Handle::Handle;
    // Async-signal-safe.
    void interrupt() const noexcept { spinwire_interrupt(get()); }
};

struct Subscriber : detail::Handle<spinwire_subscriber, spinwire_subscriber_free> {
    using Handle::Handle;
    Bookmark bookmark() const { return detail::result<Bookmark>(spinwire_subscriber_bookmark, get()); }
    std::optional<Timing> timing() const { return detail::maybe<Timing>(spinwire_subscriber_timing, get()); }
};

struct JournalReader : detail::Handle<spinwire_journal_reader, spinwire_journal_reader_free> {
    explicit JournalReader(const std::string &folder, uint64_t from = 0)
        : Handle(detail::result<spinwire_journal_reader *>(spinwire_open_journal, folder.c_str(), from)) {}
    // Damage throws, and the next call goes on after it.
    std::optional<JournalEntry> read() { return detail::maybe<JournalEntry>(spinwire_read_journal, get()); }
};

// A claimed slot of a ring, which is aborted unless it is committed. It must not outlive its writer.
template <class T> class RingClaim {
public:
    explicit RingClaim(spinwire_ring_slot slot) noexcept : slot_(slot) { new (slot_.data) T; }
    RingClaim(RingClaim &&other) noexcept : slot_(std::exchange(other.slot_, {})) {}
    ~RingClaim() { abort(); }

    T &operator*() const noexcept { return *operator->(); }
    T *operator->() const noexcept { return std::launder(static_cast<T *>(slot_.data)); }
    void commit() { check(spinwire_ring_commit(&slot_)); }
    void abort() noexcept {
        if (slot_.data) spinwire_ring_abort(&slot_);
    }

private:
    spinwire_ring_slot slot_;
};

// Any threads may share it.
template <class T> struct RingWriter : detail::Handle<spinwire_ring_writer, detail::free_writer> {
    using Handle::Handle;

    [[nodiscard]] bool push(const T &item) const {
        return detail::succeeded(spinwire_ring_write(get(), std::addressof(item), sizeof(T)));
    }
    [[nodiscard]] std::optional<RingClaim<T>> claim() const {
        auto slot = detail::maybe<spinwire_ring_slot>(spinwire_ring_claim, get());
        return slot ? std::optional<RingClaim<T>>(std::in_place, *slot) : std::nullopt;
    }
};

template <class T> struct RingReader : detail::Handle<spinwire_ring_reader, detail::free_reader> {
    using Handle::Handle;

    // The oldest item, which stays in the ring until it is released, or null.
    const T *peek() {
        return static_cast<const T *>(detail::maybe<const void *>(spinwire_ring_peek, get()).value_or(nullptr));
    }
    bool release() { return detail::succeeded(spinwire_ring_release(get())); }
    std::optional<T> pop() {
        const T *first = peek();
        if (!first) return std::nullopt;
        std::optional<T> item(*first);
        release();
        return item;
    }
};

template <class T> struct Ring {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= 64, "a ring copies its items as bytes");
    RingWriter<T> writer;
    RingReader<T> reader;
};

// Room for a message that is written in place, which is aborted unless it is committed. Until then the
// worker or the sender that it is from refuses other calls. It must not outlive that.
class Slot {
public:
    Slot(Slot &&other) noexcept
        : worker_(std::exchange(other.worker_, nullptr)), sender_(std::exchange(other.sender_, nullptr)),
          room_(std::exchange(other.room_, {})) {}
    ~Slot() { abort(); }

    MutableBytes room() const noexcept { return room_; }
    // Sends the first `len` bytes, and returns the message's number.
    uint64_t commit(size_t len) {
        if (!worker_ && !sender_) throw Error(SPINWIRE_INVALID, "the slot is not claimed; commit or abort each claim once");
        room_ = {};
        return worker_ ? detail::result<uint64_t>(spinwire_commit_slot, std::exchange(worker_, nullptr), len)
                       : detail::result<uint64_t>(spinwire_sender_commit_slot, std::exchange(sender_, nullptr), len);
    }
    uint64_t commit() { return commit(room_.size()); }
    void abort() noexcept {
        room_ = {};
        if (worker_) spinwire_abort_slot(std::exchange(worker_, nullptr));
        if (sender_) spinwire_sender_abort_slot(std::exchange(sender_, nullptr));
    }

private:
    friend class Sender;
    friend class WorkerRef;

    Slot(spinwire_worker *worker, MutableBytes room) noexcept : worker_(worker), room_(room) {}
    Slot(spinwire_sender *sender, MutableBytes room) noexcept : sender_(sender), room_(room) {}

    template <class Call, class Owner, class... Where>
    static std::optional<Slot> claim(Call call, Owner *owner, size_t len, Where... where) {
        if (auto room = detail::maybe<void *>(call, owner, where..., len)) return Slot(owner, {*room, len});
        return std::nullopt;
    }

    spinwire_worker *worker_ = nullptr;
    spinwire_sender *sender_ = nullptr;
    MutableBytes room_;
};

// A worker's sending side, which a handler or a batch may use until it returns.
class Sender {
public:
    explicit Sender(spinwire_sender *sender) noexcept : sender_(sender) {}
    spinwire_sender *get() const noexcept { return sender_; }

    [[nodiscard]] std::optional<uint64_t> send(Peer peer, uint8_t channel, Bytes data) {
        return detail::maybe<uint64_t>(spinwire_sender_send, get(), peer, channel, data.data(), data.size());
    }
    [[nodiscard]] std::optional<uint64_t> send_timed(Peer peer, uint8_t channel, Bytes data, Clock clock) {
        return detail::maybe<uint64_t>(spinwire_sender_send_timed, get(), peer, channel, data.data(), data.size(), int(clock));
    }
    [[nodiscard]] std::optional<uint64_t> send_tagged(Peer peer, Envelope envelope, Bytes data) {
        return detail::maybe<uint64_t>(spinwire_sender_send_tagged, get(), peer, envelope, data.data(), data.size());
    }
    [[nodiscard]] std::optional<uint64_t> publish(Publisher publisher, Bytes data) {
        return detail::maybe<uint64_t>(spinwire_sender_publish, get(), publisher, data.data(), data.size());
    }
    [[nodiscard]] std::optional<uint64_t> publish_timed(Publisher publisher, Bytes data, Clock clock) {
        return detail::maybe<uint64_t>(spinwire_sender_publish_timed, get(), publisher, data.data(), data.size(), int(clock));
    }
    [[nodiscard]] std::optional<Slot> claim_slot(Peer peer, uint8_t channel, size_t len) {
        return Slot::claim(spinwire_sender_claim_slot, get(), len, peer, channel);
    }
    [[nodiscard]] std::optional<Slot> claim_publisher_slot(Publisher publisher, size_t len) {
        return Slot::claim(spinwire_sender_claim_publisher_slot, get(), len, publisher);
    }
    [[nodiscard]] bool put(Peer peer, Remote at, Bytes data) {
        return detail::succeeded(spinwire_sender_put(get(), peer, at, data.data(), data.size()));
    }

private:
    spinwire_sender *sender_;
};

// The calls of a worker. A Worker has them, and a poller lends them to its duty.
class WorkerRef {
public:
    WorkerRef(const WorkerRef &) = delete;
    WorkerRef &operator=(const WorkerRef &) = delete;
    spinwire_worker *get() const noexcept { return worker_; }

    // Driving. What a handler throws comes out of poll, arm or the wait in which it ran.

    int poll() {
        return check(polling([&] { return spinwire_poll(get()); }));
    }
    void idle(int work) { check(spinwire_idle(get(), work)); }
    int descriptor() { return detail::result<int>(spinwire_descriptor, get()); }
    [[nodiscard]] bool arm(int work) {
        return detail::succeeded(polling([&] { return spinwire_arm(get(), work); }));
    }
    int pin(int core = -1) { return detail::result<int>(spinwire_pin, get(), core); }
    uint64_t counter(const std::string &name) { return detail::result<uint64_t>(spinwire_counter, get(), name.c_str()); }
    std::optional<Event> next_event() { return detail::maybe<Event>(spinwire_next_event, get()); }
    Event wait_event(Timeout timeout) { return await<Event>(spinwire_wait_event, detail::nanoseconds(timeout)); }
    Interrupter interrupter() { return Interrupter(detail::result<spinwire_interrupter *>(spinwire_interrupter_new, get())); }
    void check_interrupt() { waited(spinwire_check_interrupt(get())); }
    template <class T> Ring<T> ring_in(size_t capacity) { return ring<T>(true, capacity); }
    template <class T> Ring<T> ring_out(size_t capacity) { return ring<T>(false, capacity); }

    // Peers.

    Address address() { return detail::result<Address>(spinwire_worker_address, get()); }
    Peer peer_at(const Address &address) { return detail::result<Peer>(spinwire_peer_at, get(), &address); }
    Peer connect(const Address &address) { return await<Peer>(spinwire_connect, &address); }
    Peer dial(const std::string &address) { return await<Peer>(spinwire_dial, address.c_str()); }
    Dial start_dial(const std::vector<std::string> &addresses, const DialOptions &options = {}) {
        std::vector<const char *> list;
        for (const auto &each : addresses) list.push_back(each.c_str());
        return detail::result<Dial>(spinwire_start_dial, get(), list.data(), list.size(), &options);
    }
    void stop_dial(Dial dial) { check(spinwire_stop_dial(get(), dial)); }
    std::string describe(Peer peer) { return *detail::text(spinwire_peer_describe, get(), peer); }
    std::optional<Link> link(Peer peer) { return detail::maybe<Link>(spinwire_peer_link, get(), peer); }
    void set_peer_timeout(Peer peer, Timeout timeout) { check(spinwire_set_peer_timeout(get(), peer, detail::nanoseconds(timeout))); }
    bool is_handled(Peer peer, uint64_t number) { return detail::succeeded(spinwire_is_handled(get(), peer, number)); }
    void keep_warm(Peer peer) { check(spinwire_keep_warm(get(), peer)); }
    void flush(Peer peer, Timeout timeout) { waited(spinwire_flush(get(), peer, detail::nanoseconds(timeout))); }
    void close(Peer peer, Timeout timeout) { waited(spinwire_close(get(), peer, detail::nanoseconds(timeout))); }
    void abort(Peer peer) { check(spinwire_abort(get(), peer)); }

    // Active messages.

    // Keeps `handler(Sender &, const Message &)`. It returns nothing, or false to have the message
    // offered again. A message whose handler throws counts as handled.
    template <class Handler> void on_message(uint8_t channel, Handler handler) {
        auto kept = detail::callback(state_, std::move(handler));
        check(spinwire_on_message(get(), channel, handle<Handler>, kept.get()));
        state_->handlers[channel] = std::move(kept);
    }
    void clear_handler(uint8_t channel) {
        check(spinwire_on_message(get(), channel, nullptr, nullptr));
        state_->handlers[channel] = nullptr;
    }
    [[nodiscard]] std::optional<uint64_t> send(Peer peer, uint8_t channel, Bytes data) {
        return detail::maybe<uint64_t>(spinwire_send, get(), peer, channel, data.data(), data.size());
    }
    [[nodiscard]] std::optional<uint64_t> send_timed(Peer peer, uint8_t channel, Bytes data, Clock clock) {
        return detail::maybe<uint64_t>(spinwire_send_timed, get(), peer, channel, data.data(), data.size(), int(clock));
    }
    [[nodiscard]] std::optional<Slot> claim_slot(Peer peer, uint8_t channel, size_t len) {
        return Slot::claim(spinwire_claim_slot, get(), len, peer, channel);
    }
    [[nodiscard]] std::optional<Operation> post_active(Peer peer, uint8_t channel, Borrowed data) {
        return detail::maybe<Operation>(spinwire_post_active, get(), peer, channel, data.data(), data.size());
    }
    // Calls `sends(Sender &)`. If that throws, what it has sent leaves all the same.
    template <class Sends> void batch(Sends &&sends) {
        std::exception_ptr thrown;
        auto guarded = [&](Sender sender) noexcept {
            try {
                sends(sender);
            } catch (...) {
                thrown = std::current_exception();
            }
        };
        auto call = [](void *context, spinwire_sender *sender) { (*static_cast<decltype(guarded) *>(context))(Sender(sender)); };
        check(spinwire_batch(get(), call, &guarded));
        if (thrown) std::rethrow_exception(thrown);
    }

    // Tagged messages.

    [[nodiscard]] std::optional<uint64_t> send_tagged(Peer peer, Envelope envelope, Bytes data) {
        return detail::maybe<uint64_t>(spinwire_send_tagged, get(), peer, envelope, data.data(), data.size());
    }
    [[nodiscard]] std::optional<Operation> post_send(Peer peer, Envelope envelope, Borrowed data) {
        return detail::maybe<Operation>(spinwire_post_send, get(), peer, envelope, data.data(), data.size());
    }
    Operation post_receive(Selector selector, MutableBytes room) {
        return detail::result<Operation>(spinwire_post_receive, get(), selector, room.data(), room.size());
    }
    std::optional<Arrival> probe(Selector selector) {
        return detail::maybe<Arrival>([&](Arrival *found) { return spinwire_probe(get(), selector, found, nullptr); });
    }
    bool cancel(Operation operation) { return detail::succeeded(spinwire_cancel(get(), operation)); }
    void set_user_data(Operation operation, uint64_t word) { check(spinwire_set_user_data(get(), operation, word)); }
    std::optional<Completion> next_completion() { return detail::maybe<Completion>(spinwire_next_completion, get()); }
    std::optional<Completion> completion_of(Operation operation) {
        return detail::maybe<Completion>(spinwire_completion_of, get(), operation);
    }
    // If this throws, the operation is still under way, and has its buffer.
    Completion wait(Operation operation, Timeout timeout) {
        return await<Completion>(spinwire_wait, operation, detail::nanoseconds(timeout));
    }

    // Remote memory access.

    [[nodiscard]] bool put(Peer peer, Remote at, Bytes data) {
        return detail::succeeded(spinwire_put(get(), peer, at, data.data(), data.size()));
    }
    [[nodiscard]] std::optional<Operation> post_put(Peer peer, Remote at, Borrowed data) {
        return detail::maybe<Operation>(spinwire_post_put, get(), peer, at, data.data(), data.size());
    }
    [[nodiscard]] std::optional<Operation> post_get(Peer peer, Remote at, MutableBytes room) {
        return detail::maybe<Operation>(spinwire_post_get, get(), peer, at, room.data(), room.size());
    }
    void get(Peer peer, Remote at, MutableBytes room, Timeout timeout) {
        waited(spinwire_get(get(), peer, at, room.data(), room.size(), detail::nanoseconds(timeout)));
    }
    void flush_remote(Peer peer, Timeout timeout) { waited(spinwire_flush_remote(get(), peer, detail::nanoseconds(timeout))); }

    // Multicast.

    Publisher open_publisher(const std::string &group, const PublisherOptions &options = {}) {
        return detail::result<Publisher>(spinwire_open_publisher, get(), group.c_str(), &options);
    }
    [[nodiscard]] std::optional<uint64_t> publish(Publisher publisher, Bytes data) {
        return detail::maybe<uint64_t>(spinwire_publish, get(), publisher, data.data(), data.size());
    }
    [[nodiscard]] std::optional<uint64_t> publish_timed(Publisher publisher, Bytes data, Clock clock) {
        return detail::maybe<uint64_t>(spinwire_publish_timed, get(), publisher, data.data(), data.size(), int(clock));
    }
    [[nodiscard]] std::optional<Slot> claim_publisher_slot(Publisher publisher, size_t len) {
        return Slot::claim(spinwire_claim_publisher_slot, get(), len, publisher);
    }
    std::pair<PublisherInfo, std::vector<SubscriberInfo>> describe_publisher(Publisher publisher) {
        PublisherInfo info{};
        std::vector<SubscriberInfo> subscribers;
        do {
            subscribers.resize(info.subscribers);
            check(spinwire_describe_publisher(get(), publisher, &info, subscribers.data(), subscribers.size()));
        } while (info.subscribers != subscribers.size());
        return {info, std::move(subscribers)};
    }
    bool evict(Publisher publisher, uint64_t id) { return detail::succeeded(spinwire_evict(get(), publisher, id)); }
    void wait_for_subscribers(Publisher publisher, size_t count, Timeout timeout) {
        waited(spinwire_wait_for_subscribers(get(), publisher, count, detail::nanoseconds(timeout)));
    }
    void sync_publisher(Publisher publisher, Timeout timeout) {
        waited(spinwire_sync_publisher(get(), publisher, detail::nanoseconds(timeout)));
    }
    void flush_publisher(Publisher publisher, Timeout timeout) {
        waited(spinwire_flush_publisher(get(), publisher, detail::nanoseconds(timeout)));
    }
    void close_publisher(Publisher publisher, Timeout timeout) {
        waited(spinwire_close_publisher(get(), publisher, detail::nanoseconds(timeout)));
    }
    void abort_publisher(Publisher publisher) { check(spinwire_abort_publisher(get(), publisher)); }
    Subscriber subscribe(const std::string &group, const SubscriberOptions &options = {}) {
        return Subscriber(detail::result<spinwire_subscriber *>(spinwire_subscribe, get(), group.c_str(), &options));
    }
    std::optional<Delivery> next_delivery(Subscriber &subscriber) {
        return detail::maybe<Delivery>(spinwire_next_delivery, get(), subscriber.get());
    }
    Delivery wait_delivery(Subscriber &subscriber, Timeout timeout) {
        return await<Delivery>(spinwire_wait_delivery, subscriber.get(), detail::nanoseconds(timeout));
    }
    void sync_subscriber(const Subscriber &subscriber, Timeout timeout) {
        waited(spinwire_sync_subscriber(get(), subscriber.get(), detail::nanoseconds(timeout)));
    }
    void acknowledge(const Subscriber &subscriber) { check(spinwire_acknowledge(get(), subscriber.get())); }

protected:
    WorkerRef(spinwire_worker *worker, detail::State *state) noexcept : worker_(worker), state_(state) {}
    ~WorkerRef() = default;

private:
    friend class Job;
    friend class Poller;
    friend class Worker;

    template <class Call> std::invoke_result_t<Call> polling(Call call) {
        if (!state_) return call();
        bool was_polling = std::exchange(state_->is_polling, true);
        auto result = call();
        state_->is_polling = was_polling;
        if (result >= 0) state_->throw_kept(get());
        return result;
    }

    // A wait that has its result returns it, and the next wait or poll throws what was kept.
    void waited(spinwire_status status) {
        if (status == SPINWIRE_INTERRUPTED) state_->throw_kept(nullptr);
        check(status);
    }

    template <class T, class Call, class... Arguments> T await(Call call, Arguments... arguments) {
        T value;
        waited(call(get(), arguments..., &value));
        return value;
    }

    template <class T> Ring<T> ring(bool inward, size_t capacity) {
        spinwire_ring_writer *writer;
        spinwire_ring_reader *reader;
        check(spinwire_ring_new_sized(get(), inward, capacity, sizeof(T), &writer, &reader));
        return {RingWriter<T>(writer), RingReader<T>(reader)};
    }

    template <class Handler> static bool handle(void *context, spinwire_sender *raw, const Message *message) noexcept {
        auto &[state, handler] = *static_cast<detail::Callback<Handler> *>(context);
        if (state->thrown) return false;
        try {
            Sender sender(raw);
            using Result = decltype(handler(sender, *message));
            if constexpr (std::is_void_v<Result>) {
                handler(sender, *message);
            } else {
                // A status or a count would convert, and its zero would have the message offered for ever.
                static_assert(std::is_same_v<Result, bool>, "a handler returns nothing or a bool");
                return handler(sender, *message);
            }
        } catch (...) {
            state->keep_exception();
        }
        return true;
    }

    spinwire_worker *worker_;
    detail::State *state_;
};

// Destroying it delivers all that was accepted, as spinwire_worker_free does.
class Worker : public WorkerRef {
public:
    explicit Worker(const Node &node) : Worker(detail::result<spinwire_worker *>(spinwire_worker_new, node.get())) {}
    explicit Worker(spinwire_worker *owned) : Worker(adopt(owned)) {}
    Worker(Worker &&other) noexcept : Worker(other.release()) {}
    Worker &operator=(Worker &&other) noexcept {
        owned_ = other.release();
        state_ = owned_.get();
        worker_ = state_ ? state_->worker : nullptr;
        return *this;
    }

    // As destroying it, and throws if a peer or a subscriber may lack messages.
    void finish() {
        if (owned_.use_count() > 1) throw Error(SPINWIRE_INVALID, "the worker still has a region; destroy that first");
        if (state_) state_->throw_kept(get());
        spinwire_status status = spinwire_worker_finish(get());
        if (status != SPINWIRE_INVALID) release()->worker = nullptr;
        check(status);
    }

private:
    friend class Poller;
    friend class Region;

    explicit Worker(std::shared_ptr<detail::State> state) noexcept
        : WorkerRef(state ? state->worker : nullptr, state.get()), owned_(std::move(state)) {}

    static std::shared_ptr<detail::State> adopt(spinwire_worker *owned) {
        std::unique_ptr<spinwire_worker, detail::Free<spinwire_worker_free>> guard(owned);
        auto state = std::make_shared<detail::State>();
        state->worker = guard.release();
        check(spinwire_interrupter_new(owned, &state->interrupter));
        return state;
    }

    std::shared_ptr<detail::State> release() noexcept {
        worker_ = nullptr;
        state_ = nullptr;
        return std::move(owned_);
    }

    std::shared_ptr<detail::State> owned_;
};

// Memory that peers can access, until this is destroyed. It keeps its worker alive. While a poller has
// that, `grant` throws, and destroying the region calls std::terminate, as it does inside a handler.
class Region {
public:
    Region(Worker &worker, MutableBytes memory)
        : state_(worker.owned_), memory_(memory),
          region_(detail::result<spinwire_region *>(spinwire_register, worker.get(), memory.data(), memory.size())) {}
    // Zeros in the library's shared memory, which peers on this host map.
    Region(Worker &worker, size_t size) : state_(worker.owned_) {
        memory_ = {detail::result<void *>(spinwire_allocate, worker.get(), size, &region_), size};
    }
    Region(Region &&) noexcept = default;
    ~Region() {
        if (state_ && spinwire_deregister(state_->worker, region_) == SPINWIRE_INVALID) std::terminate();
    }

    spinwire_region *get() const noexcept { return state_ ? region_ : nullptr; }
    MutableBytes memory() const noexcept { return memory_; }
    uint64_t grant(uint32_t rights) {
        return detail::result<uint64_t>(spinwire_grant, state_ ? state_->worker : nullptr, get(), rights);
    }

private:
    std::shared_ptr<detail::State> state_;
    MutableBytes memory_;
    spinwire_region *region_ = nullptr;
};

// A thread that polls one worker, and calls `int duty(WorkerRef &)` before each poll. Once that or a
// handler has thrown, neither runs again, and `stop` or the destructor throws the exception.
class Poller {
public:
    static constexpr int any_core = -1, unpinned = -2;

    // The worker is moved from only if this does not throw.
    template <class Duty> Poller(Worker &&worker, int core, Duty duty) {
        auto kept = detail::callback(worker.state_, std::move(duty));
        check(core == unpinned ? spinwire_poller_start_unpinned(worker.get(), run<Duty>, kept.get(), &poller_)
                               : spinwire_poller_start(worker.get(), core, run<Duty>, kept.get(), &poller_));
        duty_ = std::move(kept);
        state_ = worker.release();
        state_->worker = nullptr;
    }
    explicit Poller(Worker &&worker, int core = any_core) : Poller(std::move(worker), core, [](WorkerRef &) { return 0; }) {}
    Poller(Poller &&other) noexcept
        : poller_(std::exchange(other.poller_, nullptr)), duty_(std::move(other.duty_)), state_(std::move(other.state_)) {}

    // It does not throw while another exception is under way.
    ~Poller() noexcept(false) {
        if (poller_ && join() == SPINWIRE_OK && std::uncaught_exceptions() == 0) state_->throw_kept(state_->worker);
    }

    // Negative if it is not pinned.
    int core() const noexcept { return spinwire_poller_core(poller_); }
    // False once it is stopped, or has an exception to throw.
    bool is_running() const noexcept { return poller_ && !state_->has_thrown.load(std::memory_order_relaxed); }

    Worker stop() {
        check(join());
        Worker worker(std::move(state_));
        worker.state_->throw_kept(worker.get());
        return worker;
    }

private:
    spinwire_status join() noexcept {
        if (!state_) return spinwire_poller_stop(nullptr, nullptr);
        state_->is_stopping = true;
        spinwire_status status = spinwire_poller_stop(std::exchange(poller_, nullptr), &state_->worker);
        state_->is_stopping = false;
        return status;
    }

    template <class Duty> static int run(void *context, spinwire_worker *lent) noexcept {
        auto &[state, duty] = *static_cast<detail::Callback<Duty> *>(context);
        // Unpolled, the worker shows as stalled to its peers.
        while (state->thrown && !state->is_stopping) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        if (state->thrown) return 0;
        try {
            WorkerRef worker(lent, state);
            return static_cast<int>(duty(worker));
        } catch (...) {
            state->keep_exception();
            return 0;
        }
    }

    spinwire_poller *poller_ = nullptr;
    std::shared_ptr<void> duty_;
    std::shared_ptr<detail::State> state_;
};

class Job : public detail::Handle<spinwire_job, spinwire_job_free> {
public:
    using Handle::Handle;

    // The job, and this rank's first worker.
    static std::pair<Job, Worker> join(const Settings &settings = Settings()) {
        spinwire_job *job;
        auto first = detail::result<spinwire_worker *>(spinwire_job_join, settings.get(), &job);
        return {Job(job), Worker(first)};
    }

    int rank() const noexcept { return spinwire_job_rank(get()); }
    int size() const noexcept { return spinwire_job_size(get()); }
    Worker new_worker() const { return Worker(detail::result<spinwire_worker *>(spinwire_job_worker_new, get())); }
    Peer peer(WorkerRef &worker, int rank) const { return detail::result<Peer>(spinwire_job_peer, get(), worker.get(), rank); }
    Address address(int rank, uint32_t worker) const { return detail::result<Address>(spinwire_job_address, get(), rank, worker); }
    std::string host(int rank) const { return *detail::text(spinwire_job_host, get(), rank); }
    std::vector<std::string> notices() const { return detail::texts(spinwire_job_notice, get()); }
    void barrier(WorkerRef &worker, Timeout timeout) const {
        worker.waited(spinwire_job_barrier(get(), worker.get(), detail::nanoseconds(timeout)));
    }
};

}  // namespace spinwire

#endif  // SPINWIRE_HPP
