// An application thread writes orders into a ring. A pinned poller sends them to an exchange, whose
// handler answers each, and passes the fills back through a second ring.
//
//     c++ -std=c++17 gateway.cpp $(pkg-config --cflags --libs spinwire) -o gateway && ./gateway

#include <spinwire.hpp>

#include <iostream>
#include <thread>

namespace {

constexpr uint8_t ORDERS = 0, FILLS = 1;
constexpr uint64_t COUNT = 1000;

struct Order {
    uint64_t id;
    uint32_t price, quantity;
};

struct Fill {
    uint64_t id, value;
};

// Stands in for another host.
bool fill_order(spinwire::Sender &sender, const spinwire::Message &message) {
    Order order = spinwire::payload(message).as<Order>().value();
    Fill fill{order.id, uint64_t{order.price} * order.quantity};
    // After back-pressure, the order is offered again.
    return sender.send(message.peer, FILLS, spinwire::bytes_of(fill)).has_value();
}

}  // namespace

int main() try {
    spinwire::Node node;
    spinwire::Worker venue(node), outbound(node);
    venue.on_message(ORDERS, fill_order);
    spinwire::Peer peer = outbound.connect(venue.address());

    // The rings come before the poller, so that they outlive it.
    auto orders = outbound.ring_in<Order>(64);
    auto fills = outbound.ring_out<Fill>(COUNT);
    outbound.on_message(FILLS, [&](spinwire::Sender &, const spinwire::Message &message) {
        return fills.writer.push(spinwire::payload(message).as<Fill>().value());
    });
    spinwire::Poller exchange(std::move(venue), spinwire::Poller::unpinned);
    spinwire::Poller gateway(std::move(outbound), spinwire::Poller::any_core, [&](spinwire::WorkerRef &worker) {
        // An order that meets back-pressure stays first in the ring.
        const Order *order = orders.reader.peek();
        return order && worker.send(peer, ORDERS, spinwire::bytes_of(*order)) && orders.reader.release();
    });

    uint64_t made = 0, filled = 0;
    while (filled < COUNT && gateway.is_running() && exchange.is_running()) {
        if (auto fill = fills.reader.pop()) {
            if (fill->id != ++filled) throw std::runtime_error("a fill is out of order");
        } else if (auto slot = made < COUNT ? orders.writer.claim() : std::nullopt) {
            **slot = {++made, 9950, 100};
            slot->commit();
        } else {
            std::this_thread::yield();
        }
    }
    // Each throws what its poller's thread has thrown.
    gateway.stop().finish();
    exchange.stop();
    std::cout << filled << " orders were filled in order\n";
} catch (const std::exception &error) {
    std::cerr << "gateway: " << error.what() << '\n';
    return 1;
}
