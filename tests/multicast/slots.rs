//! Publishing through slots.

use spinwire::{JournalReader, Publisher, SendError, Worker};
use tempfile::tempdir;

use crate::group::{Hearer, JOINED, Told, Venue, Way, message};
use crate::on_each_way;
use crate::support::{PATIENCE, accepted, until, worker};

/// Aborts one slot and shortens the next, both full of what no header may be.
fn offer(worker: &mut Worker, publisher: Publisher, sequence: u64) -> Result<(), SendError> {
    let data = message(sequence);
    worker.claim_publisher_slot(publisher, data.len() + 3000)?.fill(0x11);
    if sequence.is_multiple_of(5) {
        return worker.publish(publisher, data).map(drop);
    }
    let mut slot =
        worker.claim_publisher_slot(publisher, data.len() + sequence as usize % 3 * 20)?;
    slot.fill(0x11);
    slot[..data.len()].copy_from_slice(data);
    slot.truncate(data.len());
    assert_eq!(slot.commit(), sequence);
    Ok(())
}

#[test]
fn what_is_committed_is_delivered_and_stored_and_nothing_else_is() {
    // Several times round the history.
    const COUNT: u64 = 1000;
    for is_staged in [false, true] {
        on_each_way(|venue| {
            let (folder, mut feed) = (tempdir().unwrap(), worker(venue.settings()));
            let options = venue.publishing().journal(&folder);
            let options = if is_staged { options.release_only_synced() } else { options };
            let publisher = feed.publisher(options).unwrap();
            let mut hearer = Hearer::new(worker(venue.settings()), venue.subscribing());
            feed.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
            let mut next = 1;
            until(|| {
                next += u64::from(next <= COUNT && accepted(offer(&mut feed, publisher, next)));
                feed.poll();
                hearer.turn();
                hearer.next > COUNT
            });
            feed.close_publisher(publisher, PATIENCE).unwrap();
            hearer.until_ended();
            assert_eq!((hearer.told, hearer.next), (vec![JOINED, Told::Ended], COUNT + 1));
            let mut reader = JournalReader::open(folder.path(), 0).unwrap();
            assert!((1..=COUNT).all(|it| reader.read().unwrap().unwrap().data == message(it)));
        });
    }
}

#[test]
fn a_claim_is_refused_as_publishing_would_be() {
    let venue = Venue::new(Way::Ring);
    let mut feed = worker(venue.settings());
    let publisher = feed.publisher(venue.publishing()).unwrap();
    let mut hearer = Hearer::new(worker(venue.settings()), venue.subscribing());
    feed.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
    let limit = feed.publisher_info(publisher).unwrap().max_message;
    feed.claim_publisher_slot(publisher, limit).unwrap().abort();
    for len in [limit + 1, usize::MAX] {
        let refusal = feed.claim_publisher_slot(publisher, len).unwrap_err();
        assert!(matches!(refusal, SendError::ExceedsHistory { .. }), "{refusal}");
    }
    let refused = (1..1000).find(|&it| !accepted(offer(&mut feed, publisher, it))).unwrap();
    hearer.until(|it| it.next == refused);
    until(|| (feed.poll(), accepted(offer(&mut feed, publisher, refused))).1);
    hearer.until(|it| it.next > refused);
    feed.abort_publisher(publisher);
    assert!(matches!(feed.claim_publisher_slot(publisher, 8), Err(SendError::Failed(_))));
}

#[test]
fn the_longest_claims_leave_the_history_able_to_go_round() {
    let venue = Venue::new(Way::Ring);
    let mut feed = worker(venue.settings());
    let publisher = feed.publisher(venue.publishing()).unwrap();
    let mut hearer = Hearer::new(worker(venue.settings()), venue.subscribing());
    feed.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
    let (limit, mut next) = (feed.publisher_info(publisher).unwrap().max_message, 1);
    until(|| {
        if next % 50 != 1 || accepted(feed.claim_publisher_slot(publisher, limit)) {
            next += u64::from(accepted(feed.publish(publisher, message(next))));
        }
        feed.poll();
        hearer.turn();
        hearer.next > 2000
    });
}
