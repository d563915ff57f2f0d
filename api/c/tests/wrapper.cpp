// spinwire.hpp: ownership, spans, and the way of an exception round the C frames.

#include <poll.h>
#include <unistd.h>

#include <filesystem>
#include <spinwire.hpp>
#include <thread>

#include "expect.h"

using namespace spinwire;
using namespace std::literals;

namespace {

constexpr auto PATIENCE = 60s;

static_assert(std::is_convertible_v<std::string, Bytes> && std::is_convertible_v<MutableBytes, Bytes>);
static_assert(std::is_convertible_v<int (&)[3], MutableBytes> && std::is_convertible_v<std::string &, Borrowed>);
static_assert(!std::is_convertible_v<const char (&)[3], Bytes> && !std::is_convertible_v<std::vector<std::string>, Bytes>);
static_assert(!std::is_convertible_v<std::string, Borrowed> && !std::is_convertible_v<std::string, MutableBytes>);
static_assert(!std::is_convertible_v<Bytes, MutableBytes> && !std::is_copy_constructible_v<Worker>);
static_assert(std::is_convertible_v<std::string_view, Borrowed> && std::is_convertible_v<MutableBytes, Borrowed>);
static_assert(!std::is_convertible_v<const std::string, Borrowed> && !std::is_convertible_v<std::array<int, 2>, Borrowed>);
#ifdef __cpp_lib_span
static_assert(std::is_convertible_v<std::span<int>, Borrowed> && std::is_convertible_v<std::span<int>, MutableBytes>);
static_assert(std::is_convertible_v<Bytes &, std::span<const std::byte>>);
#endif

struct Thrown {
    int number;
};

template <class Call> int thrown_by(Call call) try {
    call();
    return 0;
} catch (Thrown thrown) {
    return thrown.number;
}

template <class Call> bool fails(spinwire_status status, const char *words, Call call) try {
    call();
    return false;
} catch (const Error &error) {
    return error.status() == status && strstr(error.what(), words);
}

Settings settings() {
    Settings settings;
    settings.set("multicast_ttl", "0").set_key("the key of this test, in process " + std::to_string(getpid()));
    return settings;
}

struct Pair {
    Node listener{settings(), "127.0.0.1:0"};
    Worker far{listener}, near{Node(settings())};
    Peer to_far = near.dial(listener.local_address()), to_near = far.wait_event(PATIENCE).peer;

    template <class Done> void until(Done done) {
        while (!done()) far.idle(near.poll() + far.poll());
    }
};

void messages() {
    Pair pair;
    auto &[listener, far, near, to_far, to_near] = pair;
    std::string heard;
    far.on_message(0, [&, refusals = std::make_unique<int>(2)](Sender &sender, const Message &message) {
        return --*refusals < 0 && sender.send(message.peer, 1, payload(message));
    });
    near.on_message(1, [&](Sender &, const Message &message) { heard += payload(message).text(); });
    EXPECT(near.send(to_far, 0, "a"sv) == 1u);
    near.batch([&](Sender &sender) { EXPECT(sender.send(pair.to_far, 0, "b"s) && sender.send_tagged(pair.to_far, 7, "xyz"sv)); });
    pair.until([&] { return heard == "ab" && pair.far.probe(7); });
    std::array<char, 2> small;
    EXPECT(far.wait(far.post_receive(7, small), PATIENCE).outcome == SPINWIRE_OUTCOME_TRUNCATED && small[1] == 'y');

    std::vector<uint32_t> large(100'000, 5), room(large.size());
    Operation receive = far.post_receive(8, room), send = near.post_send(to_far, 8, large).value();
    near.set_user_data(send, 42);
    EXPECT(far.wait(receive, PATIENCE).arrival.len == 400'000 && room == large);
    EXPECT(near.wait(send, PATIENCE).user_data == 42 && !near.next_completion());
    EXPECT(!Bytes(large).as<uint32_t>() && bytes_of(large[0]).as<uint32_t>() == 5u);

    receive = far.post_receive(9, room);
    EXPECT(fails(SPINWIRE_TIMED_OUT, "not ended", [&] { pair.far.wait(receive, -1s); }));
    far.interrupter().interrupt();
    EXPECT(fails(SPINWIRE_INTERRUPTED, "interrupted", [&] { pair.far.wait(receive, forever); }));
    EXPECT(far.cancel(receive) && far.completion_of(receive)->outcome == SPINWIRE_OUTCOME_CANCELLED);

    far.clear_handler(0);
    while (near.send(to_far, 0, large)) continue;
    near.abort(to_far);
    EXPECT(fails(SPINWIRE_FAILED, "aborted", [&] { (void)pair.near.send(pair.to_far, 0, {}); }));
    EXPECT(fails(SPINWIRE_SETUP, "peer_timeout", [] { Settings().set("peer_timout", "1s"); }));
}

void slots() {
    Pair pair;
    std::string heard;
    pair.far.on_message(0, [](Sender &sender, const Message &message) {
        (void)sender.claim_slot(message.peer, 1, 8).value();
        Slot slot = sender.claim_slot(message.peer, 1, message.len).value();
        memcpy(slot.room().data(), message.data, message.len);
        EXPECT(slot.commit() == 1);
    });
    pair.near.on_message(1, [&](Sender &, const Message &message) { heard = payload(message).text(); });
    auto abandon = [&] {
        Slot slot = pair.near.claim_slot(pair.to_far, 0, 8).value();
        throw Thrown{1};
    };
    EXPECT(thrown_by(abandon) == 1);
    Slot slot = pair.near.claim_slot(pair.to_far, 0, 64).value();
    memcpy(slot.room().data(), "short and more", 14);
    EXPECT(fails(SPINWIRE_INVALID, "slot is claimed", [&] { pair.near.poll(); }));
    EXPECT(slot.commit(5) == 1 && fails(SPINWIRE_INVALID, "not claimed", [&] { slot.commit(); }));
    pair.until([&] { return !heard.empty(); });
    EXPECT(heard == "short");
}

void dials() {
    Node listener(settings(), "127.0.0.1:0");
    Worker far(listener), near{Node(settings())};
    DialOptions options{};
    options.redial = true;
    Dial dial = near.start_dial({listener.local_address()}, options);
    Event up = near.wait_event(PATIENCE);
    EXPECT(up.kind == SPINWIRE_EVENT_UP && up.dial == dial);
    near.stop_dial(dial);
    near.set_peer_timeout(up.peer, PATIENCE);
    EXPECT(near.link(up.peer).has_value() && near.is_handled(up.peer, 0));
    EXPECT(fails(SPINWIRE_SETUP, "address", [&] { near.start_dial({}); }));
}

// The far end only sleeps on its descriptor.
void timed_messages() {
    Pair pair;
    std::vector<int> clocks;
    pair.far.on_message(0, [&](Sender &, const Message &message) {
        EXPECT(0 < message.sent_ns && message.sent_ns <= message.received_ns);
        clocks.push_back(message.clock);
    });
    pollfd watched{pair.far.descriptor(), POLLIN, 0};
    while (!pair.far.arm(pair.far.poll())) continue;
    EXPECT(pair.near.send_timed(pair.to_far, 0, {}, Clock::monotonic).has_value());
    pair.near.batch([&](Sender &sender) { EXPECT(sender.send_timed(pair.to_far, 0, {}, Clock::realtime).has_value()); });
    while (clocks.size() < 2) EXPECT(!pair.far.arm(pair.far.poll()) || poll(&watched, 1, 60'000) == 1);
    EXPECT(clocks == std::vector{SPINWIRE_CLOCK_MONOTONIC, SPINWIRE_CLOCK_REALTIME});
}

void exceptions() {
    Pair pair;
    pair.far.on_message(0, [](Sender &, const Message &message) { throw Thrown{payload(message).as<int>().value()}; });
    auto sends = [&](Sender &sender) {
        for (int number : {1, 2, 3}) EXPECT(sender.send(pair.to_far, 0, bytes_of(number)).has_value());
        throw Thrown{9};
    };
    EXPECT(thrown_by([&] { pair.near.batch(sends); }) == 9);
    EXPECT(thrown_by([&] { pair.until([] { return false; }); }) == 1);
    EXPECT(thrown_by([&] { pair.far.wait_event(PATIENCE); }) == 2);
    pair.far.check_interrupt();

    auto polled = [&] {
        Poller poller(std::move(pair.far), Poller::unpinned);
        while (poller.is_running()) std::this_thread::yield();
    };
    EXPECT(thrown_by(polled) == 3);
    EXPECT(fails(SPINWIRE_INVALID, "null", [&] { pair.far.poll(); }));

    auto failed = [&] {
        Poller poller(Worker(pair.listener), Poller::unpinned, [](WorkerRef &) -> int { throw Thrown{4}; });
        while (poller.is_running()) std::this_thread::yield();
        return poller;
    };
    EXPECT(thrown_by([&] { failed().stop(); }) == 4);
    EXPECT(thrown_by([&] { (void)failed(), throw Thrown{5}; }) == 5);
}

void an_exception_hides_nothing() {
    Pair pair;
    pair.far.on_message(0, [](Sender &, const Message &) { throw Thrown{1}; });
    pair.far.interrupter().interrupt();
    EXPECT(pair.near.send(pair.to_far, 0, {}).has_value());
    EXPECT(thrown_by([&] { pair.until([] { return false; }); }) == 1);
    EXPECT(fails(SPINWIRE_INTERRUPTED, "", [&] { pair.far.check_interrupt(); }));

    while (pair.near.next_event()) continue;
    pair.near.set_peer_timeout(pair.to_far, 3s);
    Poller poller(std::move(pair.far), Poller::unpinned, [](WorkerRef &) -> int { throw Thrown{2}; });
    EXPECT(pair.near.wait_event(std::chrono::hours::max()).kind == SPINWIRE_EVENT_STALLED);
    EXPECT(thrown_by([&] { poller.stop(); }) == 2);
}

void ownership() {
    Pair pair;
    auto token = std::make_shared<int>();
    pair.far.on_message(0, [token](Sender &, const Message &) { ++*token; });
    uint64_t word = 0;
    std::optional<Region> region(std::in_place, pair.far, bytes_of(word));
    Remote at{};
    at.key = region->grant(SPINWIRE_READ | SPINWIRE_WRITE);

    EXPECT(fails(SPINWIRE_SETUP, "core 1000", [&] { Poller(std::move(pair.far), 1000); }));
    Poller poller(std::move(pair.far));
    uint64_t written = 7, read = 0;
    EXPECT(poller.core() >= 0 && pair.near.put(pair.to_far, at, bytes_of(written)) && pair.near.send(pair.to_far, 0, {}));
    pair.near.get(pair.to_far, at, bytes_of(read), PATIENCE);
    pair.near.flush(pair.to_far, PATIENCE);
    pair.far = poller.stop();
    EXPECT(read == 7 && word == 7 && *token == 1 && token.use_count() == 2);
    EXPECT(fails(SPINWIRE_INVALID, "null", [&] { poller.stop(); }));

    EXPECT(fails(SPINWIRE_INVALID, "region", [&] { pair.far.finish(); }));
    region.reset();
    EXPECT(fails(SPINWIRE_DENIED, "key", [&] { pair.near.get(pair.to_far, at, bytes_of(read), PATIENCE); }));
    pair.far.finish();
    EXPECT(token.use_count() == 1);

    Region outliving(pair.near, 4096);
    pair.near = Worker(pair.listener);
    EXPECT(outliving.memory().size() == 4096 && outliving.memory().data()[4095] == std::byte{0});
}

void rings() {
    auto [writer, reader] = Worker(Node()).ring_out<std::array<int, 40>>(2);
    auto abandon = [&writer = writer] {
        auto slot = writer.claim();
        throw Thrown{1};
    };
    EXPECT(thrown_by(abandon) == 1);
    auto slot = writer.claim().value();
    slot->fill(3);
    EXPECT(!writer.claim() && !writer.push({}) && !reader.peek());
    slot.commit();
    EXPECT(fails(SPINWIRE_INVALID, "not claimed", [&] { slot.commit(); }));
    EXPECT(writer.push({4}) && reader.pop()->back() == 3 && reader.peek()->front() == 4 && reader.release() && !reader.pop());
}

void feeds(const std::string &folder) {
    Pair pair;
    JournalOptions journal{};
    journal.folder = folder.c_str();
    PublisherOptions options{};
    options.journal = &journal;
    Publisher feed = pair.near.open_publisher("239.1.2.3:7512", options);
    Subscriber prices = pair.far.subscribe("239.1.2.3:7512");
    pair.until([&] { return pair.far.next_delivery(prices).has_value(); });
    pair.near.wait_for_subscribers(feed, 1, PATIENCE);
    pair.near.batch([&](Sender &sender) { sender.claim_publisher_slot(feed, 4).value().abort(); });
    pair.near.claim_publisher_slot(feed, 4).value().abort();
    EXPECT(pair.near.publish(feed, "99.5"sv) == 1u);
    pair.near.sync_publisher(feed, PATIENCE);
    EXPECT(payload(pair.far.wait_delivery(prices, PATIENCE)).text() == "99.5" && prices.bookmark().sequence == 1);
    JournalReader reader(folder);
    EXPECT(payload(reader.read().value()).text() == "99.5" && !reader.read() && !prices.timing());

    EXPECT(pair.near.publish_timed(feed, "99.6"sv, Clock::realtime) == 2u);
    pair.near.batch([&](Sender &sender) { EXPECT(sender.publish_timed(feed, {}, Clock::monotonic) == 3u); });
    pair.near.sync_publisher(feed, PATIENCE);
    EXPECT(payload(pair.far.wait_delivery(prices, PATIENCE)).text() == "99.6" && prices.timing()->clock == SPINWIRE_CLOCK_REALTIME);
    EXPECT(payload(pair.far.wait_delivery(prices, PATIENCE)).empty() && prices.timing()->clock == SPINWIRE_CLOCK_MONOTONIC);
    auto [info, subscribers] = pair.near.describe_publisher(feed);
    EXPECT(info.next == 4 && subscribers.size() == 1 && pair.near.evict(feed, subscribers[0].id));
    pair.near.abort_publisher(feed);
}

void job() {
    auto [job, worker] = Job::join();
    Worker second = job.new_worker();
    EXPECT(job.rank() == 0 && job.size() == 1 && !job.host(0).empty());
    EXPECT(second.send_tagged(job.peer(second, 0), 1, {}).has_value());
    EXPECT(worker.wait(worker.post_receive(1, {}), PATIENCE).outcome == SPINWIRE_OUTCOME_RECEIVED);
    job.barrier(worker, PATIENCE);
}

}  // namespace

int main() {
    char folder[] = "/tmp/spinwire-wrapper-XXXXXX";
    EXPECT(mkdtemp(folder));
    feeds(folder);
    std::filesystem::remove_all(folder);
    messages();
    slots();
    dials();
    timed_messages();
    exceptions();
    an_exception_hides_nothing();
    ownership();
    rings();
    job();
}
