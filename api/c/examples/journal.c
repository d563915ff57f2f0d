// A feed that is kept on disk. Each run carries on its numbers with 100 more prices, and a subscriber
// that comes late gets all of them, those of earlier runs too. Ctrl-C ends its wait.
//
//     cc journal.c $(pkg-config --cflags --libs spinwire) -o journal && ./journal prices && ./journal prices
//
// Like every feed it needs a key, as from `spinwire key new`.

#include <inttypes.h>
#include <signal.h>
#include <spinwire.h>
#include <stdio.h>
#include <stdlib.h>

static const char GROUP[] = "239.1.2.3:7500";
static const int64_t MINUTE = 60000000000;
static spinwire_interrupter *interrupter;

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "journal: %s\n", spinwire_error_message());
        exit(1);
    }
}

static void on_signal(int number) {
    (void)number;
    spinwire_interrupt(interrupter);
}

// Returns the number of the last price, once all are on disk.
static uint64_t publish(spinwire_worker *worker, spinwire_publisher feed) {
    uint64_t last = 0;
    for (uint32_t price = 9900; price < 10000; price++) {
        spinwire_status status;
        while ((status = spinwire_publish(worker, feed, &price, sizeof price, &last)) == SPINWIRE_BUSY) {
            check(spinwire_poll(worker));
        }
        check(status);
    }
    check(spinwire_sync_publisher(worker, feed, MINUTE));
    return last;
}

// Counts the prices from the first up to number `last`.
static uint64_t replay(spinwire_worker *worker, uint64_t last) {
    spinwire_subscriber *prices;
    spinwire_delivery delivery;
    uint64_t count = 0;
    check(spinwire_subscribe(worker, GROUP, &(spinwire_subscriber_options){.from_sequence = 1}, &prices));
    do {
        check(spinwire_wait_delivery(worker, prices, MINUTE, &delivery));
        if (delivery.kind == SPINWIRE_DELIVERY_FAILED) check(SPINWIRE_FAILED);
        count += delivery.kind == SPINWIRE_DELIVERY_MESSAGE;
    } while (delivery.kind != SPINWIRE_DELIVERY_MESSAGE || delivery.sequence < last);
    spinwire_subscriber_free(prices);
    return count;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: journal FOLDER\n", stderr);
        return 2;
    }
    spinwire_node *node;
    spinwire_worker *source, *reader;
    spinwire_publisher feed;
    spinwire_poller *poller;
    check(spinwire_node_start(NULL, NULL, &node));
    check(spinwire_worker_new(node, &source));
    check(spinwire_worker_new(node, &reader));
    check(spinwire_interrupter_new(reader, &interrupter));

    spinwire_journal_options journal = {.folder = argv[1]};
    check(spinwire_open_publisher(source, GROUP, &(spinwire_publisher_options){.name = "prices", .journal = &journal}, &feed));
    uint64_t last = publish(source, feed);

    // The publisher serves the replay while it is polled.
    check(spinwire_poller_start_unpinned(source, NULL, NULL, &poller));
    signal(SIGINT, on_signal);
    uint64_t count = replay(reader, last);
    signal(SIGINT, SIG_DFL);
    spinwire_interrupter_free(interrupter);
    spinwire_worker_free(reader);
    check(spinwire_poller_stop(poller, &source));

    check(spinwire_close_publisher(source, feed, MINUTE));
    spinwire_worker_free(source);
    spinwire_node_free(node);
    printf("%" PRIu64 " of %" PRIu64 " prices were replayed\n", count, last);
    return count != last;
}
