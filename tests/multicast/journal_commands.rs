//! `pub --journal`, `record`, `replay` and `journal`.

use std::io::{BufRead, BufReader, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::{Value, json};
use spinwire::JournalReader;
use tempfile::tempdir;

use crate::group::{Venue, Way};
use crate::on_each_way;
use crate::support::command::{Ended, Running, numbered_lines, run, spinwire, start};
use crate::support::until;

/// `words` start with `pub`, `sub`, `record` or `replay … --to`, and go on after the bar.
fn end(venue: Venue, words: &str) -> Command {
    let (command, rest) = words.split_once('|').unwrap_or((words, ""));
    let link = if venue.way == Way::Ring { "shm" } else { "udp" };
    let publishes = command.starts_with("pub") || command.starts_with("replay");
    let (flag, history) =
        if publishes { ("--listen", "--history 64KiB") } else { ("--connect", "") };
    let unicast = venue.unicast().map(|it| format!("{flag} {it}")).unwrap_or_default();
    spinwire(&format!("{command} {} --link {link} {unicast} {history} {rest}", venue.group()))
}

fn journalled(venue: Venue, words: &str, folder: &Path) -> Running {
    start(end(venue, words).arg("--journal").arg(folder))
}

fn publish(venue: Venue, words: &str, folder: &Path, lines: RangeInclusive<u64>) -> Ended {
    let mut publisher = journalled(venue, words, folder);
    publisher.feed(numbered_lines(lines).into());
    publisher.end()
}

fn type_in(publisher: &mut Running, lines: RangeInclusive<u64>) {
    publisher.child.stdin.as_mut().unwrap().write_all(numbered_lines(lines).as_bytes()).unwrap();
}

fn on(words: &str, folder: &Path) -> Ended {
    run(spinwire(words).arg(folder))
}

fn await_stored(folder: &Path, sequence: u64) {
    until(|| {
        JournalReader::open(folder, sequence).is_ok_and(|mut it| it.read().unwrap().is_some())
    });
}

fn signal(process: &Running, signal: Signal) {
    kill_process(Pid::from_child(&process.child), signal).unwrap();
}

#[test]
fn a_feed_goes_on_after_a_restart_and_is_served_recorded_and_replayed() {
    on_each_way(|venue| {
        let [kept, copy] = [(); 2].map(|()| tempdir().unwrap());
        let alone = publish(venue, "pub", kept.path(), 1..=2000);
        assert!(alone.code == Some(0) && !alone.errors.contains("nobody"), "{alone:?}");
        let reader = start(&mut end(venue, "sub | --from 7"));
        let reader = std::thread::spawn(|| reader.end());
        let recorder = journalled(venue, "record", copy.path());
        publish(venue, "pub | --wait-for 2", kept.path(), 2001..=4000).bytes();
        assert!(reader.join().unwrap().text() == numbered_lines(7..=4000));
        assert_eq!(recorder.end().text(), "");

        // A recorder that has been away goes on where it was.
        publish(venue, "pub", kept.path(), 4001..=5000).bytes();
        let recorder = journalled(venue, "record", copy.path());
        publish(venue, "pub | --wait-for 1", kept.path(), 5001..=5010).bytes();
        recorder.end().bytes();
        for folder in [kept.path(), copy.path()] {
            let about = on("journal --json", folder).json();
            assert_eq!(
                [&about["first"], &about["last"], &about["messages"], &about["term"]],
                [1, 5010, 5010, 1]
            );
            assert!(on("replay --from 3999", folder).text() == numbered_lines(3999..=5010));
        }
    });
}

#[test]
fn a_plain_feed_is_recorded_and_another_is_not_mixed_into_its_journal() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    for (name, refusal) in
        [("a", None), ("a", Some("does not have messages 1 to 9")), ("b", Some("does not have"))]
    {
        let recorder = journalled(venue, "record", folder.path());
        let mut publisher = start(&mut end(venue, &format!("pub | --wait-for 1 --name {name}")));
        publisher.feed(numbered_lines(1..=9).into());
        match refusal {
            None => drop((publisher.end().bytes(), recorder.end().bytes())),
            Some(words) => recorder.end().assert_fails(1, words),
        }
        assert_eq!(on("replay", folder.path()).text(), numbered_lines(1..=9));
    }
}

#[test]
fn j9_readers_follow_the_standby_and_the_paused_primary_is_told_when_it_wakes() {
    for way in [Way::Ring, Way::Multicast] {
        let (venue, [ours, theirs]) = (Venue::new(way), [(); 2].map(|()| tempdir().unwrap()));
        let mut reader = start(&mut end(venue, "sub | --follow"));
        let mut lines = BufReader::new(reader.child.stdout.take().unwrap()).lines();
        let mut expect = |numbers: RangeInclusive<u64>| {
            numbers
                .for_each(|it| assert_eq!(lines.next().unwrap().unwrap().trim(), it.to_string()));
        };
        let standby = journalled(venue, "record", ours.path());
        let mut primary = journalled(venue, "pub | --wait-for 2", theirs.path());
        type_in(&mut primary, 1..=100);
        expect(1..=100);
        await_stored(ours.path(), 100);
        signal(&primary, Signal::STOP);
        signal(&standby, Signal::TERM);
        standby.end();
        let mut successor = journalled(venue, "pub", ours.path());
        type_in(&mut successor, 101..=200);
        expect(101..=200);
        type_in(&mut primary, 9001..=9200);
        signal(&primary, Signal::CONT);
        primary.end().assert_fails(1, "is superseded");
        successor.feed(numbered_lines(201..=210).into());
        successor.end().bytes();
        expect(201..=210);
        assert!(lines.next().is_none());
        let ended = reader.end();
        assert!(
            ended.code == Some(0) && ended.errors.contains("term 2; reading on from message 101"),
            "{ended:?}"
        );
    }
}

#[test]
fn only_the_death_of_its_primary_gives_record_the_status_to_take_over_on() {
    for (how, status) in [(Some(Signal::KILL), 3), (Some(Signal::TERM), 3), (None, 0)] {
        let (venue, [first, second]) =
            (Venue::new(Way::Ring), [(); 2].map(|()| tempdir().unwrap()));
        let mut primary = journalled(venue, "pub", first.path());
        let standby = journalled(venue, "record", second.path());
        type_in(&mut primary, 1..=3);
        await_stored(second.path(), 3);
        assert_eq!(journalled(venue, "record", second.path()).end().code, Some(1));
        match how {
            Some(how) => signal(&primary, how),
            None => drop(primary.child.stdin.take()),
        }
        assert_eq!(standby.end().code, Some(status));
    }
}

#[test]
fn a_publisher_that_is_stopped_on_a_full_disk_names_what_it_has_not_stored() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    let mut publisher = journalled(venue, "pub", folder.path());
    type_in(&mut publisher, 1..=1);
    await_stored(folder.path(), 1);
    let limit = Rlimit { current: Some(256), maximum: None };
    prlimit(Some(Pid::from_child(&publisher.child)), Resource::Fsize, limit).unwrap();
    type_in(&mut publisher, 2..=2);
    while !publisher.next_error_line().contains("the journal waits, and tries again") {}
    signal(&publisher, Signal::TERM);
    assert!(publisher.end().errors.contains("to 2 have not reached the journal's disk"));
}

#[test]
fn j5_a_second_writer_is_refused_and_the_lock_dies_with_its_holder() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    let mut first = journalled(venue, "pub", folder.path());
    type_in(&mut first, 1..=3);
    await_stored(folder.path(), 3);
    publish(venue, "pub", folder.path(), 7..=7).assert_fails(1, "has a writer already");
    drop(first);
    publish(venue, "pub", folder.path(), 4..=5).bytes();
    assert_eq!(on("replay", folder.path()).text(), numbered_lines(1..=5));
}

#[test]
fn j7_a_full_disk_holds_the_publisher_with_a_warning_and_leaves_no_hole() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    let mut publisher = journalled(venue, "pub | --never-wait", folder.path());
    type_in(&mut publisher, 1..=1);
    await_stored(folder.path(), 1);
    let process = Some(Pid::from_child(&publisher.child));
    let limit =
        |current| prlimit(process, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    limit(Some(100_001));
    let taken = publisher.feed(numbered_lines(2..=50_000).into());
    while !publisher.next_error_line().contains("the journal waits, and tries again") {}
    std::thread::sleep(Duration::from_millis(200));
    assert!(taken.load(std::sync::atomic::Ordering::Relaxed) < 2 << 20);
    assert_eq!(on("journal --json", folder.path()).json()["last"], (100_001 - 128) / (28 + 99));
    limit(None);
    publisher.end().bytes();
    assert!(on("replay", folder.path()).text() == numbered_lines(1..=50_000));
}

#[test]
fn j1_a_writer_killed_at_a_thousand_random_moments_leaves_only_whole_messages() {
    let (venue, mut rng, mut with_more) = (Venue::new(Way::Ring), fastrand::Rng::with_seed(1), 0);
    for _ in 0..20 {
        // A killed process loses nothing that the kernel has, so a disk would only take longer.
        let (folder, mut last) = (tempfile::tempdir_in("/dev/shm").unwrap(), 0);
        for _ in 0..50 {
            let mut command = end(venue, "pub | --retain-size 256KiB --journal");
            let mut publisher = start(command.arg(folder.path()).env("SPINWIRE_STAT", "false"));
            let (mut input, before) = (publisher.child.stdin.take().unwrap(), last);
            let lines = move |from| numbered_lines(from..from + 100);
            let typist = std::thread::spawn(move || {
                (before + 1..)
                    .step_by(100)
                    .try_for_each(|from| input.write_all(lines(from).as_bytes()))
            });
            // One in five may still be opening the journal.
            if rng.u8(..5) > 0 {
                let is_there = |mut reader: JournalReader| reader.read().unwrap().is_some();
                while !JournalReader::open(folder.path(), last + 1).is_ok_and(is_there) {
                    assert!(publisher.child.try_wait().unwrap().is_none(), "{:?}", publisher.end());
                    std::thread::sleep(Duration::from_micros(500));
                }
            }
            std::thread::sleep(Duration::from_micros(rng.u64(..5000)));
            drop(publisher);
            typist.join().unwrap().unwrap_err();
            let Ok(mut reader) = JournalReader::open(folder.path(), 0) else { continue };
            let mut next = None;
            while let Some(entry) = reader.read().unwrap() {
                assert_eq!(
                    next.replace(entry.sequence + 1).unwrap_or(entry.sequence),
                    entry.sequence
                );
                assert!(entry.data == format!("{:99}", entry.sequence).as_bytes());
            }
            last = next.map_or(0, |next| next - 1);
            assert!(last >= before);
            with_more += usize::from(last > before);
        }
    }
    assert!(with_more > 700, "{with_more}");
}

#[test]
fn j4_j8_replay_and_journal_tell_of_what_is_removed_and_of_what_is_damaged() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    publish(venue, "pub | --retain-size 64KiB", folder.path(), 1..=2000).bytes();
    let mut paths = Vec::from_iter(folder.path().read_dir().unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    let size: u64 = paths.iter().map(|it| it.metadata().unwrap().len()).sum();
    assert!((48 << 10..=64 << 10).contains(&size), "{size}");
    let first = on("journal --json", folder.path()).json()["first"].as_u64().unwrap();
    assert!(on("replay", folder.path()).text() == numbered_lines(first..=2000));
    assert!(on("replay --from Oldest", folder.path()).text() == numbered_lines(first..=2000));
    assert_eq!(on("replay --from 2001", folder.path()).text(), "");
    on("replay --from 2002", folder.path()).assert_fails(1, "ends before message 2001");
    on("replay --from 2", folder.path())
        .assert_fails(1, &format!("lacks messages 2 to {}", first - 1));

    let mut bytes = std::fs::read(&paths[0]).unwrap();
    bytes[128 + 3 * (28 + 99) + 50] ^= 1;
    std::fs::write(&paths[0], bytes).unwrap();
    let (replayed, checked) = (on("replay", folder.path()), on("journal --json", folder.path()));
    for ended in [&replayed, &checked] {
        ended.assert_fails(1, &format!("messages {0} to {0} are lost", first + 3));
        ended.assert_fails(1, paths[0].to_str().unwrap());
    }
    assert!(replayed.output == numbered_lines(first..first + 3).as_bytes());
    let about: Value = serde_json::from_slice(&checked.output).unwrap();
    assert_eq!([&about["last"], &about["missing"]], [2000, 1]);
    on("journal", &folder.path().join("nothing")).assert_fails(2, "cannot list");
    on("replay", tempdir().unwrap().path()).assert_fails(2, "holds no journal");
}

#[test]
fn replay_to_a_group_keeps_the_recorded_pauses_or_shortens_them() {
    let (venue, folder) = (Venue::new(Way::Ring), tempdir().unwrap());
    let mut publisher = journalled(venue, "pub", folder.path());
    type_in(&mut publisher, 1..=1);
    await_stored(folder.path(), 1);
    std::thread::sleep(Duration::from_millis(800));
    publisher.feed(numbered_lines(2..=1000).into());
    publisher.end().bytes();
    for (speed, least) in [("1", 800), ("0.5", 1600), ("max", 0)] {
        let (reader, begun) = (start(&mut end(venue, "sub")), Instant::now());
        let words =
            format!("replay {} --to | --wait-for 1 --speed {speed}", folder.path().display());
        let replayer = start(&mut end(venue, &words));
        assert!(reader.end().text() == numbered_lines(1..=1000));
        replayer.end().bytes();
        assert!(begun.elapsed().as_millis() >= least);
    }
}

#[test]
fn a_reader_that_sleeps_or_has_exited_holds_nobody_that_has_chosen_so() {
    on_each_way(|venue| {
        for (publishes, subscribes) in
            [("", "--observer"), ("--only-for x", ""), ("--max-wait 50ms", ""), ("", "")]
        {
            // Nothing reads its output.
            let mut reader = start(&mut end(venue, &format!("sub | {subscribes}")));
            let mut publisher = start(
                end(venue, &format!("pub | --wait-for 1 {publishes}"))
                    .env("SPINWIRE_PEER_TIMEOUT", "1h"),
            );
            publisher.feed(numbered_lines(1..=20_000).into());
            if publishes.is_empty() && subscribes.is_empty() {
                assert!(publisher.next_error_line().contains("waiting for subscriber"));
                drop(reader.child.stdout.take());
            }
            let is_excused = publishes.contains("only") || !subscribes.is_empty();
            assert_eq!(publisher.end().code, Some(if is_excused { 0 } else { 1 }));
        }
    });
}

/// Never write it anew: it stands for what users have stored.
#[test]
fn a_journal_of_version_1_reads_whole_and_is_carried_on() {
    let (kept, folder) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/multicast/journal-1"),
        tempdir().unwrap(),
    );
    for file in kept.read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    publish(Venue::new(Way::Ring), "pub", folder.path(), 6..=6).bytes();
    let about = on("journal --json", folder.path()).json();
    assert_eq!(
        [&about["name"], &about["term"], &about["messages"]],
        [&json!("prices"), &json!(2), &json!(6)]
    );
    let lines = on("replay --json", folder.path()).text();
    let expected: [&[u8]; 5] = [b"one", b"", b"\xff\0\r", b"four", b"five"];
    for ((line, data), sequence) in lines.lines().zip(expected).zip(1..) {
        let message: Value = serde_json::from_str(line).unwrap();
        assert_eq!(BASE64_STANDARD.decode(message["base64"].as_str().unwrap()).unwrap(), data);
        assert_eq!(message["sequence"], sequence);
        assert!(message["time_ns"].as_u64().unwrap() > 1_700_000_000_000_000_000);
    }
    assert_eq!(
        about["runs"].as_array().unwrap().iter().map(|it| &it["term"]).collect::<Vec<_>>(),
        [1, 2, 2]
    );
}
