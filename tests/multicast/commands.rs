//! `spinwire pub` and `sub` between real processes.

use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::group::{Venue, Way};
use crate::on_each_way;
use crate::support::command::{
    Running, listen, nonblocking_pipe, numbered_lines, read_late, run, spinwire, start,
    under_memlock,
};
use crate::support::until;

/// For the tests that wait for it, or show that it does not strike.
const TIMEOUT: &str = "--peer-timeout 3s";
const BEYOND_TIMEOUT: Duration = Duration::from_millis(3500);

pub fn command(venue: Venue, name: &str, unicast_flag: &str, flags: &str) -> Command {
    let link = if venue.way == Way::Ring { "shm" } else { "udp" };
    let mut command = spinwire(&format!("{name} {} --link {link} {flags}", venue.group()));
    command.args(venue.unicast().iter().flat_map(|it| [unicast_flag.into(), it.to_string()]));
    command.env("SPINWIRE_PEER_TIMEOUT", "60s");
    // Or the socket of a stalled subscriber may hold all that it is meant to miss.
    command.env("SPINWIRE_SOCKET_BUFFER", "256KiB");
    command
}

fn publisher(venue: Venue, flags: &str) -> Running {
    start(&mut command(venue, "pub", "--listen", flags))
}

fn subscriber(venue: Venue, flags: &str) -> Running {
    start(&mut command(venue, "sub", "--connect", flags))
}

/// A publisher and its subscriber, whose first line has come through with the input still open.
fn under_way(venue: Venue, publishing: &str, subscribing: &str) -> (Running, Running) {
    let mut publisher = publisher(venue, &format!("--wait-for 1 {publishing}"));
    // A subscriber with a short timeout would give up on a publisher that is slow to start.
    if let Some(SocketAddr::V4(address)) = venue.unicast() {
        let entry = format!(": {:08X}:", u32::from_ne_bytes(address.ip().octets()));
        until(|| std::fs::read_to_string("/proc/net/udp").unwrap().contains(&entry));
    }
    let mut subscriber = subscriber(venue, subscribing);
    pass(&mut publisher, &mut subscriber, "hello\n");
    (publisher, subscriber)
}

pub fn pass(publisher: &mut Running, subscriber: &mut Running, lines: &str) {
    publisher.child.stdin.as_mut().unwrap().write_all(lines.as_bytes()).unwrap();
    expect(subscriber, lines);
}

pub fn expect(subscriber: &mut Running, lines: &str) {
    let mut printed = vec![0; lines.len()];
    subscriber.child.stdout.as_mut().unwrap().read_exact(&mut printed).unwrap();
    assert!(printed == lines.as_bytes());
}

pub fn await_note(running: &mut Running, words: &str) -> String {
    let mut notes = std::iter::repeat_with(|| running.next_error_line());
    notes
        .find(|note| note.is_empty() || note.contains(words))
        .filter(|it| !it.is_empty())
        .expect(words)
}

#[test]
fn any_lines_reach_every_subscriber_byte_for_byte_whoever_starts_first() {
    let long = [b'x'; 1_500_000];
    let input = [b"\nplain\n\n\ndos\r\n\xff\xfe\0\n", &long[..], b"\nno newline"].concat();
    on_each_way(|venue| {
        let early = subscriber(venue, "");
        let mut publisher = publisher(venue, "--wait-for 2");
        publisher.feed(input.clone());
        thread::sleep(Duration::from_millis(200));
        for subscriber in [subscriber(venue, ""), early].map(|it| thread::spawn(|| it.end())) {
            assert!(subscriber.join().unwrap().bytes() == [&input[..], b"\n"].concat());
        }
        assert_eq!(publisher.end().text(), "");
    });
}

#[test]
fn an_empty_input_ends_the_subscriber_with_no_line() {
    on_each_way(|venue| {
        let mut publisher = publisher(venue, "--wait-for 1");
        publisher.feed(Vec::new());
        assert_eq!(subscriber(venue, "").end().text(), "");
        publisher.end().bytes();
    });
}

/// The processor time that it has had, in hundredths of a second.
fn ticks(running: &Running) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", running.child.id())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
}

#[test]
fn a_silent_input_is_no_death_and_both_ends_sleep_through_it() {
    on_each_way(|venue| {
        let (mut publisher, mut subscriber) = under_way(venue, TIMEOUT, TIMEOUT);
        let before = ticks(&publisher) + ticks(&subscriber);
        thread::sleep(BEYOND_TIMEOUT);
        // Spinning, they would have a third of two cores. A busy machine only lowers this.
        let used = ticks(&publisher) + ticks(&subscriber) - before;
        assert!(used < 150, "the two ends used {used}0 ms of processor time");
        pass(&mut publisher, &mut subscriber, "again\n");
        publisher.feed(Vec::new());
        assert_eq!(subscriber.end().text(), "");
        assert_eq!(publisher.end().code, Some(0));
    });
}

#[test]
fn a_stalled_output_holds_up_the_input_and_loses_nothing() {
    let input = numbered_lines(1..=20_000);
    on_each_way(|venue| {
        let (mut publisher, subscriber) =
            under_way(venue, &format!("--history 64k {TIMEOUT}"), TIMEOUT);
        let taken = publisher.feed(input.clone().into());
        until(|| taken.load(Relaxed) > 0);
        thread::sleep(BEYOND_TIMEOUT);
        assert!(taken.load(Relaxed) < 1 << 20, "all of it was taken in");
        assert!(subscriber.end().text() == input);
        publisher.end().bytes();
    });
}

#[test]
fn a_publisher_that_never_waits_leaves_a_stalled_subscriber_its_exact_gaps() {
    const LAST: u64 = 20_000;
    on_each_way(|venue| {
        let (mut publisher, subscriber) = under_way(venue, "--never-wait --history 64k", "");
        let input = numbered_lines(2..=LAST);
        publisher.child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let ended = subscriber.end();
        ended.assert_fails(1, "gap");
        let mut expected: Vec<_> = (2..=LAST).collect();
        for gap in ended.errors.lines().filter_map(|line| line.split_once("missed messages ")) {
            let words: Vec<_> = gap.1.split(' ').collect();
            let missed = words[0].parse().unwrap()..=words[2].parse().unwrap();
            expected.retain(|number| !missed.contains(number));
        }
        assert!(ended.output == numbered_lines(expected).as_bytes(), "{}", ended.errors);
        publisher.end().assert_fails(1, "has had a gap");
    });
}

#[test]
fn a_publisher_that_waits_for_nobody_ends_in_spite_of_a_stalled_subscriber() {
    on_each_way(|venue| {
        let mut publisher = publisher(venue, &format!("--never-wait --history 64k {TIMEOUT}"));
        let mut subscriber = subscriber(venue, "--from 1");
        pass(&mut publisher, &mut subscriber, "hello\n");
        publisher.feed(numbered_lines(2..=20_000).into());
        let ended = publisher.end();
        assert!(ended.code == Some(0) && ended.errors.contains("gets a gap"), "{ended:?}");
        subscriber.end().assert_fails(1, "gap");
    });
}

#[test]
fn a_late_subscriber_starts_where_it_asks() {
    on_each_way(|venue| {
        let (mut publisher, mut first) = under_way(venue, "--name prices", "");
        pass(&mut publisher, &mut first, "two\nthree\n");
        let [mut oldest, mut third, mut now] =
            ["--from OLDEST", "--from 3", ""].map(|flags| subscriber(venue, flags));
        expect(&mut oldest, "hello\ntwo\nthree\n");
        expect(&mut third, "three\n");
        await_note(&mut now, "joined publisher prices at message 4");
        publisher.feed(b"four\n".into());
        for subscriber in [first, oldest, third, now] {
            assert_eq!(subscriber.end().text(), "four\n");
        }
        publisher.end().bytes();
    });
}

#[test]
fn a_start_beyond_a_running_publisher_fails_at_once_and_its_very_next_line_does_not() {
    on_each_way(|venue| {
        let (mut publisher, first) = under_way(venue, "--name prices", "");
        let ended = subscriber(venue, "--from 3").end();
        ended.assert_fails(1, "publisher prices has not reached message 3: its next is 2");
        assert!(ended.output.is_empty() && ended.errors.lines().count() == 1, "{ended:?}");
        let mut resumed = subscriber(venue, "--from 2");
        await_note(&mut resumed, "waiting for message 2 of publisher prices");
        publisher.feed(Vec::new());
        assert_eq!([first, resumed, publisher].map(|it| it.end().code), [Some(0); 3]);
    });
}

#[test]
fn a_nonblocking_input_and_output_are_waited_for() {
    let (venue, lines) = (Venue::new(Way::Ring), numbered_lines(1..=5000));
    let ((input, mut feeder), (printed, output)) = (nonblocking_pipe(0), nonblocking_pipe(1));
    let subscriber = start(command(venue, "sub", "--connect", "").stdout(output));
    let publisher = start(command(venue, "pub", "--listen", "--wait-for 1").stdin(input));
    thread::scope(|scope| {
        let lines = lines.as_bytes();
        scope.spawn(move || {
            thread::sleep(Duration::from_millis(300));
            feeder.write_all(lines)
        });
        assert!(read_late(printed) == lines);
    });
    assert_eq!([subscriber, publisher].map(|it| it.end().code), [Some(0); 2]);
}

#[test]
fn a_subscriber_follows_several_publishers_until_the_last_has_ended() {
    for venue in [Way::Ring, Way::Multicast].map(Venue::new) {
        let (mut first, mut subscriber) = under_way(venue, "", "");
        let mut second = publisher(venue, "--wait-for 1");
        pass(&mut second, &mut subscriber, "second\n");
        first.feed(Vec::new());
        first.end().bytes();
        second.feed(b"last\n".into());
        assert_eq!(subscriber.end().text(), "last\n");
        second.end().bytes();
    }
}

#[test]
fn a_killed_publisher_fails_its_subscriber() {
    on_each_way(|venue| {
        let (publisher, subscriber) = under_way(venue, "--name prices", TIMEOUT);
        drop(publisher);
        subscriber.end().assert_fails(1, "publisher prices is dead");
    });
}

#[test]
fn a_subscriber_goes_on_with_a_publisher_that_is_started_anew() {
    let venue = Venue::new(Way::Multicast);
    let (first, subscriber) = under_way(venue, "--name prices", "");
    drop(first);
    let mut second = publisher(venue, "--name prices --wait-for 1");
    second.feed(b"again\n".into());
    let ended = subscriber.end();
    assert_eq!(ended.output, b"again\n");
    ended.assert_fails(1, "started anew");
    assert_eq!(second.end().code, Some(0));
}

#[test]
fn a_killed_subscriber_fails_the_publisher_and_the_others_get_everything() {
    let input = numbered_lines(2..=2_000);
    on_each_way(|venue| {
        let (mut publisher, killed) = under_way(venue, &format!("--history 64k {TIMEOUT}"), "");
        let mut other = subscriber(venue, "--from oldest");
        expect(&mut other, "hello\n");
        drop(killed);
        publisher.feed(input.clone().into());
        assert!(other.end().text() == input);
        publisher.end().assert_fails(1, " to 2000");
    });
}

#[test]
fn a_subscriber_that_falls_back_from_the_ring_has_every_line_or_fails_the_publisher() {
    let group = Venue::new(Way::Multicast).group();
    let mut publisher = start(&mut spinwire(&format!("pub {group} --wait-for 1 --history 16MiB")));
    let mut input = publisher.child.stdin.take().unwrap();
    input.write_all(b"first\n").unwrap();
    // One that started with the publisher would be given line 1 in any case.
    await_note(&mut publisher, "key");
    let settings = [("SPINWIRE_LOCK_MEMORY", "true"), ("SPINWIRE_SEND_BUFFERS", "1024")];
    let mut subscriber =
        start(under_memlock(8192, &spinwire(&format!("sub {group}"))).envs(settings));
    await_note(&mut subscriber, "ring is not used");
    until(|| {
        thread::sleep(Duration::from_millis(20));
        input.write_all(b"later\n").unwrap();
        rustix::io::ioctl_fionread(subscriber.child.stdout.as_ref().unwrap()).unwrap() > 0
    });
    drop(input);
    // Which it is depends on whether the publisher saw it on the ring before it declined.
    if subscriber.end().text().starts_with("first\n") {
        assert_eq!(publisher.end().code, Some(0));
    } else {
        publisher.end().assert_fails(1, "is not known to have lines 1 to");
    }
}

fn interrupt(mut running: Running) {
    kill_process(Pid::from_child(&running.child), Signal::TERM).unwrap();
    // Waiting would close it.
    let _input = running.child.stdin.take();
    assert_eq!(running.child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn an_interrupted_publisher_says_so_before_it_dies() {
    on_each_way(|venue| {
        let (publisher, subscriber) = under_way(venue, "", "");
        interrupt(publisher);
        subscriber.end().assert_fails(1, "gone without ending");
    });
}

#[test]
fn an_interrupted_onlooker_holds_nobody_up_and_fails_nothing() {
    on_each_way(|venue| {
        let (mut publisher, subscriber) = under_way(venue, "", "");
        let mut onlooker = self::subscriber(venue, "--from oldest");
        expect(&mut onlooker, "hello\n");
        interrupt(onlooker);
        publisher.feed(b"two\n".into());
        assert_eq!(subscriber.end().text(), "two\n");
        let ended = publisher.end();
        assert!(ended.code == Some(0) && !ended.errors.contains("dead"), "{ended:?}");
    });
}

#[test]
fn a_signal_ends_a_subscriber_whose_output_is_blocked() {
    let (mut publisher, mut subscriber) = under_way(Venue::new(Way::Ring), "", "");
    publisher.feed(vec![b'x'; 2_000_000]);
    expect(&mut subscriber, "x");
    interrupt(subscriber);
}

#[test]
fn a_closed_output_ends_the_subscriber_quietly_and_a_full_one_does_not() {
    on_each_way(|venue| {
        let mut publisher = publisher(venue, "--wait-for 2");
        let (_, closed) = std::io::pipe().unwrap();
        let subscribing = || command(venue, "sub", "--connect", "");
        let unread = start(subscribing().stdout(closed));
        let full = start(subscribing().stdout(File::create("/dev/full").unwrap()));
        publisher.child.stdin.as_mut().unwrap().write_all(b"one\n").unwrap();
        assert_eq!(unread.end().code, Some(0));
        full.end().assert_fails(1, "cannot write to standard output");
        publisher.feed(b"two\n".into());
        publisher.end().assert_fails(1, " to 2");
    });
}

#[test]
fn lines_that_were_taken_and_never_written_fail_the_publisher() {
    on_each_way(|venue| {
        let full = File::create("/dev/full").unwrap().into();
        let closed = std::io::pipe().unwrap().1.into();
        for (output, status) in [(full, 1), (closed, 0)] {
            let output: std::process::Stdio = output;
            let mut publisher = publisher(venue, "--wait-for 1");
            publisher.feed(b"one\ntwo\n".into());
            let subscriber = start(command(venue, "sub", "--connect", "").stdout(output));
            publisher.end().assert_fails(1, "is not known to have lines 1 to 2");
            assert_eq!(subscriber.end().code, Some(status));
        }
    });
}

#[test]
fn a_publisher_waits_for_a_last_line_that_is_taken_and_not_yet_written() {
    on_each_way(|venue| {
        let (mut publisher, mut subscriber) = under_way(venue, TIMEOUT, "");
        publisher.feed(vec![b'x'; 500_000]);
        expect(&mut subscriber, "x");
        thread::sleep(Duration::from_millis(500));
        drop(subscriber);
        publisher.end().assert_fails(1, "is not known to have lines 2 to 2");
    });
}

#[test]
fn a_line_that_is_too_long_fails_both_ends_after_the_lines_before_it() {
    on_each_way(|venue| {
        let (mut publisher, subscriber) = under_way(venue, "--history 64k", "");
        let length = if venue.way == Way::Ring { 17_000 } else { 9_000_000 };
        publisher.feed([b"two\n", &*vec![b'x'; length], b"\nfour\n"].concat());
        publisher.end().assert_fails(2, "line 3 is longer than");
        let ended = subscriber.end();
        ended.assert_fails(1, "gone without ending");
        assert_eq!(ended.output, b"two\n");
    });
}

#[test]
fn with_a_wrong_key_nothing_is_printed_and_both_ends_name_the_key() {
    on_each_way(|venue| {
        let mut publisher = publisher(venue, "--wait-for 1");
        publisher.feed(b"secret\n".into());
        let mut stranger = command(venue, "sub", "--connect", "");
        let mut stranger = start(stranger.env("SPINWIRE_KEY", "x".repeat(32)));
        await_note(&mut stranger, "key");
        await_note(&mut publisher, "key");
        assert_eq!(subscriber(venue, "").end().text(), "secret\n");
        stranger.child.kill().unwrap();
        assert_eq!(stranger.end().output, b"");
    });
}

#[test]
fn a_listener_tells_its_port_and_a_connector_gives_up_after_the_peer_timeout() {
    let group = Venue::new(Way::Unicast).group();
    let (mut publisher, address) = listen(&mut spinwire(&format!("pub {group} --wait-for 1")));
    publisher.feed(b"one\n".into());
    let subscribing =
        |flags| run(&mut spinwire(&format!("sub {group} --connect {address} {flags}")));
    assert_eq!(subscribing("--peer-timeout 60s").text(), "one\n");
    publisher.end().bytes();
    subscribing("--peer-timeout 100ms").assert_fails(1, "no publisher answered");
}

#[test]
fn wrong_usage_is_named() {
    let group = Venue::new(Way::Ring).group();
    for (words, complaint) in [
        ("pub 127.0.0.1:7500".into(), "multicast address"),
        ("sub 239.1.2.3".into(), "and a port"),
        (format!("sub {group} --from 0"), "a number from 1"),
        (format!("sub {group} --connect nowhere"), "host:port"),
        (format!("pub {group} --history 100k"), "power of two"),
        (format!("pub {group} --wait-for 20000"), "16384"),
        (format!("pub {group} --device nothing0"), "nothing0"),
    ] {
        run(&mut spinwire(&words)).assert_fails(2, complaint);
    }
    run(spinwire(&format!("pub {group}")).stdin(File::open("/").unwrap()))
        .assert_fails(2, "cannot read standard input");
}
