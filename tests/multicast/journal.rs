//! Journals through the library, on every link.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use spinwire::{
    Cause, Delivery, Error, Event, JournalError, JournalOptions, JournalReader, Publisher,
    PublisherOptions, SetupError, Start, Worker,
};
use tempfile::tempdir;

use crate::group::{Hearer, JOINED, Told, Venue, Way, message, offer};
use crate::on_each_way;
use crate::support::{PATIENCE, counter, pattern, until, worker};

fn open(venue: Venue, options: PublisherOptions) -> (Worker, Publisher) {
    let mut worker = worker(venue.settings());
    let publisher = worker.publisher(options).unwrap();
    (worker, publisher)
}

fn publish(feed: &mut Worker, publisher: Publisher, total: u64) {
    until(|| {
        feed.poll();
        offer(feed, publisher, total) == total
    });
}

fn hearer(venue: Venue, start: Start) -> Hearer {
    Hearer::new(worker(venue.settings()), venue.subscribing().start(start))
}

/// The number and the term of each message, which is checked.
fn stored(folder: &Path) -> Vec<(u64, u32)> {
    let (mut reader, mut all) = (JournalReader::open(folder, 0).unwrap(), Vec::new());
    while let Some(entry) = reader.read().unwrap() {
        assert!(entry.data == message(entry.sequence));
        all.push((entry.sequence, entry.term));
    }
    all
}

#[test]
fn j3_a_late_subscriber_and_a_sleeping_one_join_the_live_feed_under_load() {
    on_each_way(|venue| {
        let folder = tempdir().unwrap();
        let (mut feed, publisher) = open(venue, venue.publishing().journal(&folder));
        let mut sleeper = hearer(venue, Start::Now);
        feed.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
        // Ten histories, of which the sleeper takes nothing.
        publish(&mut feed, publisher, 3000);
        let (mut late, mut published) = (hearer(venue, Start::Sequence(5)), 3000);
        let mut is_live = |hearer: &mut Hearer| {
            published = offer(&mut feed, publisher, published + 3);
            feed.poll();
            hearer.next > 1 + counter(&mut hearer.worker, "group_messages_replayed") + 1000
        };
        late.until(&mut is_live);
        sleeper.until(&mut is_live);
        std::thread::scope(|scope| {
            for hearer in [&mut late, &mut sleeper] {
                scope.spawn(|| hearer.until_ended());
            }
            feed.close_publisher(publisher, PATIENCE).unwrap();
        });
        assert_eq!(late.told, [Told::Joined { next: 5, restarted: false }, Told::Ended]);
        assert_eq!(sleeper.told, [JOINED, Told::Ended]);
        assert_eq!([late.next, sleeper.next], [published + 1; 2]);
        assert!(counter(&mut late.worker, "group_messages_replayed") > 2500);
        assert_eq!(stored(folder.path()).len() as u64, published);
    });
}

#[test]
fn j2_what_is_not_synced_yet_is_replayed_and_the_program_can_ask_what_is() {
    on_each_way(|venue| {
        let folder = tempdir().unwrap();
        let journal = JournalOptions::new(folder.path()).sync_interval(Duration::MAX);
        let (mut feed, publisher) = open(venue, venue.publishing().journal(journal));
        publish(&mut feed, publisher, 1000);
        hearer(venue, Start::Oldest).until(|it| it.next == 1001 && it.told == [JOINED]);
        assert_eq!(feed.synced(publisher).unwrap(), Some(0));
        feed.sync_publisher(publisher, PATIENCE).unwrap();
        assert_eq!(feed.synced(publisher).unwrap(), Some(1000));
    });
}

#[test]
fn a_publisher_that_is_not_polled_has_its_messages_synced_also_after_a_silence() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    let (mut feed, publisher) = open(venue, venue.publishing().journal(&folder));
    for sequence in 1..=2 {
        feed.publish(publisher, message(sequence)).unwrap();
        until(|| feed.synced(publisher).unwrap() == Some(sequence));
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[test]
fn only_what_is_synced_is_released_if_that_is_asked_for() {
    on_each_way(|venue| {
        let folder = tempdir().unwrap();
        let (mut feed, publisher) =
            open(venue, venue.publishing().journal(&folder).release_only_synced());
        let mut reader = hearer(venue, Start::Oldest);
        reader.until(|reader| {
            assert!(reader.next <= feed.synced(publisher).unwrap().unwrap() + 1);
            feed.poll();
            offer(&mut feed, publisher, 1000) == 1000 && reader.next > 0
        });
        std::thread::scope(|scope| {
            scope.spawn(|| reader.until_ended());
            feed.close_publisher(publisher, PATIENCE).unwrap();
        });
        assert_eq!((reader.next, reader.told), (1001, vec![JOINED, Told::Ended]));
    });
}

#[test]
fn a_standby_takes_over_at_the_next_number_with_the_times_and_terms_of_the_primary() {
    on_each_way(|venue| {
        let [ours, theirs] = [(); 2].map(|()| tempdir().unwrap());
        let (mut primary, old) = open(venue, venue.publishing().name("feed").journal(&theirs));
        publish(&mut primary, old, 1000);
        let recording = venue.subscribing().start(Start::Oldest).journal(&ours);
        let (mut standby, mut reader) =
            (Hearer::new(worker(venue.settings()), recording), hearer(venue, Start::Oldest));
        standby.until(|it| it.next == 1001);
        // The reader has only a part when the primary goes.
        while !matches!(
            reader.worker.wait_delivery(&mut reader.subscriber, PATIENCE),
            Ok(Delivery::Message { sequence: 9, .. })
        ) {}
        reader.next = 10;
        standby.worker.sync_subscriber(&standby.subscriber, PATIENCE).unwrap();
        assert_eq!(standby.subscriber.synced(), Some(1000));
        primary.abort_publisher(old);

        let Hearer { worker: mut standby, subscriber, .. } = standby;
        drop(subscriber);
        let new = standby.publisher(venue.publishing().journal(&ours)).unwrap();
        let info = standby.publisher_info(new).unwrap();
        assert_eq!((&*info.name, info.term, info.oldest, info.next), ("feed", 2, 1, 1001));
        publish(&mut standby, new, 1500);
        reader.until(|it| it.next == 1501);
        assert!(
            matches!(reader.told[..], [Told::Failed(_), Told::Joined { restarted: true, .. }]),
            "{:?}",
            reader.told
        );
        standby.abort_publisher(new);
        assert!(
            stored(ours.path()).into_iter().eq((1..=1500).map(|it| (it, 1 + u32::from(it > 1000))))
        );
        let time = |folder| JournalReader::open(folder, 3).unwrap().read().unwrap().unwrap().time;
        assert_eq!(time(&ours), time(&theirs));
    });
}

#[test]
fn messages_longer_than_every_buffer_are_replayed_and_recorded() {
    on_each_way(|venue| {
        let ([ours, theirs], sizes) =
            ([(); 2].map(|()| tempdir().unwrap()), [2 << 20, 0, 300_000, 1 << 20]);
        let (mut feed, first) = open(venue, venue.publishing().history(8 << 20).journal(&theirs));
        sizes.iter().for_each(|&size| _ = feed.publish(first, &pattern(size, size)).unwrap());
        feed.abort_publisher(first);
        // Its history is too small for them.
        feed.publisher(venue.publishing().journal(&theirs)).unwrap();
        let mut reader = worker(venue.settings());
        let mut subscriber =
            reader.subscribe(venue.subscribing().start(Start::Oldest).journal(&ours)).unwrap();
        assert!(matches!(
            reader.wait_delivery(&mut subscriber, PATIENCE),
            Ok(Delivery::Joined { next: 1, term: 1, .. })
        ));
        for size in sizes {
            let delivery = reader.wait_delivery(&mut subscriber, PATIENCE).unwrap();
            assert!(
                matches!(delivery, Delivery::Message { data, .. } if data == pattern(size, size))
            );
        }
        drop(subscriber);
        let mut recorded = JournalReader::open(&ours, 0).unwrap();
        assert!(
            sizes.iter().all(|&size| recorded.read().unwrap().unwrap().data == pattern(size, size))
        );
    });
}

#[test]
fn j8_a_subscriber_gets_a_gap_for_a_damaged_message_and_the_publisher_names_the_file() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    let node = spinwire::Node::start(venue.settings()).unwrap();
    let mut feed = node.worker().unwrap();
    let publisher = feed.publisher(venue.publishing().journal(&folder)).unwrap();
    publish(&mut feed, publisher, 1000);
    feed.sync_publisher(publisher, PATIENCE).unwrap();
    let path = folder.path().join("00000000000000000001-00000001.journal");
    let place = 128 + (1..5).map(|it| 28 + message(it).len() as u64).sum::<u64>() + 100;
    let file = std::fs::OpenOptions::new().write(true).open(&path).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &[message(5)[72] ^ 4], place).unwrap();
    let mut reader = hearer(venue, Start::Oldest);
    reader.until(|it| it.next == 1001);
    assert_eq!(reader.told, [JOINED, Told::Gap(5..6)]);
    let names_it = |text: &String| text.contains(path.to_str().unwrap()) && text.contains("5 to 5");
    assert!(node.notices().iter().any(names_it), "{:?}", node.notices());
}

#[test]
fn old_segments_go_by_age_also_from_a_silent_feed_and_the_numbering_stays() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    let journal = JournalOptions::new(folder.path()).retain_for(Duration::from_secs(1));
    let (mut feed, publisher) = open(venue, venue.publishing().journal(journal));
    publish(&mut feed, publisher, 10);
    feed.sync_publisher(publisher, PATIENCE).unwrap();
    until(|| stored(folder.path()).is_empty());
    feed.abort_publisher(publisher);
    let again = feed.publisher(venue.publishing().journal(&folder)).unwrap();
    assert_eq!(feed.publish(again, b"").unwrap(), 11);
}

#[test]
fn a_journal_is_private_and_refuses_a_second_writer_another_name_and_an_old_term() {
    let (venue, parent) = (Venue::new(Way::Ring), tempdir().unwrap());
    let folder = parent.path().join("a/b");
    let options = || venue.publishing().journal(&folder);
    let (mut feed, publisher) = open(venue, options().name("feed").term(5));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(
        [mode(&folder), mode(&folder.read_dir().unwrap().next().unwrap().unwrap().path())],
        [0o700, 0o600]
    );
    let why = |error| match error {
        Error::Setup(SetupError::Journal(error)) => error,
        other => panic!("{other}"),
    };
    assert!(matches!(why(feed.publisher(options()).unwrap_err()), JournalError::Locked(_)));
    assert!(matches!(
        why(feed.subscribe(venue.subscribing().journal(&folder)).unwrap_err()),
        JournalError::Locked(_)
    ));
    feed.abort_publisher(publisher);
    assert!(matches!(
        why(feed.publisher(options().name("other")).unwrap_err()),
        JournalError::OtherName { .. }
    ));
    assert!(matches!(
        why(feed.publisher(options().term(4)).unwrap_err()),
        JournalError::OldTerm { seen: 5, .. }
    ));
    let unkept = feed.publisher(venue.publishing().release_only_synced()).unwrap_err();
    assert!(unkept.to_string().contains("the journal cannot be left out"), "{unkept}");
    let again = feed.publisher(options()).unwrap();
    assert_eq!(feed.publisher_info(again).unwrap().term, 5);
}

#[test]
fn a_named_subscriber_holds_a_publisher_with_a_journal_until_it_is_evicted() {
    on_each_way(|venue| {
        let folder = tempdir().unwrap();
        let (mut feed, publisher) =
            open(venue, venue.publishing().journal(&folder).wait_only_for("vital"));
        let mut vital = Hearer::new(worker(venue.settings().name("vital")), venue.subscribing());
        feed.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
        vital.until(|it| it.next == 1);
        let mut holder = None;
        until(|| {
            assert!(offer(&mut feed, publisher, 1000) < 1000);
            feed.poll();
            if let Some(Event::Held { subscriber, .. }) = feed.next_event() {
                holder = Some(subscriber);
            }
            holder.is_some()
        });
        let holder = holder.unwrap();
        assert!(&*holder.name == "vital" && feed.evict(publisher, holder.id).unwrap());
        publish(&mut feed, publisher, 1000);
        vital.until(|it| it.told.last() == Some(&Told::Failed(Cause::Dropped)));
    });
}
