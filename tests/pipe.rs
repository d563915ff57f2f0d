//! `spinwire pipe` between real processes.

mod support;

use std::fs::File;
use std::io::{Read, Write};
use std::net::UdpSocket;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use support::command::{Running, listen, nonblocking_pipe, read_late, run, spinwire, start};
use support::{pattern, until};

const LINKS: [&str; 2] = ["shm", "udp"];
const PEER_TIMEOUT: Duration = Duration::from_secs(3);

/// A listener and its connector.
fn pipe(link: &str) -> (Running, Running) {
    let words = format!("pipe --link {link} --peer-timeout {PEER_TIMEOUT:?}");
    let (listener, address) = listen(&mut spinwire(&words));
    (listener, start(spinwire(&words).args(["--connect", &address])))
}

/// Shows that a line comes through while the input is still open.
fn pass_a_line(listener: &mut Running, connector: &mut Running) {
    let mut line = [0; 6];
    connector.child.stdin.as_mut().unwrap().write_all(b"hello\n").unwrap();
    listener.child.stdout.as_mut().unwrap().read_exact(&mut line).unwrap();
    assert_eq!(&line, b"hello\n");
}

/// Runs `test` on each link at once.
fn on_each_link(test: impl Fn(Running, Running) + Sync) {
    thread::scope(|scope| {
        for link in LINKS {
            let test = &test;
            let run = move || {
                let (listener, connector) = pipe(link);
                test(listener, connector);
            };
            thread::Builder::new().name(link.into()).spawn_scoped(scope, run).unwrap();
        }
    });
}

#[test]
fn input_of_any_length_arrives_intact() {
    for length in [0, 1, 9_000_001] {
        on_each_link(|listener, mut connector| {
            connector.feed(pattern(1, length));
            assert!(listener.end().bytes() == pattern(1, length));
            assert_eq!(connector.end().text(), "");
        });
    }
}

#[test]
fn a_nonblocking_input_and_output_are_waited_for() {
    let ((input, mut feeder), (printed, output)) = (nonblocking_pipe(0), nonblocking_pipe(1));
    let (listener, address) = listen(spinwire("pipe").stdout(output));
    let connector = start(spinwire("pipe").args(["--connect", &address]).stdin(input));
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(300));
        feeder.write_all(&pattern(1, 500_000))
    });
    assert!(read_late(printed) == pattern(1, 500_000));
    assert_eq!([listener, connector].map(|it| it.end().code), [Some(0); 2]);
}

#[test]
fn the_connector_may_start_first() {
    let address = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut connector =
        start(&mut spinwire(&format!("pipe --peer-timeout 60s --connect {address}")));
    connector.feed(b"early".into());
    thread::sleep(Duration::from_millis(300));
    assert_eq!(run(&mut spinwire(&format!("pipe --listen {address}"))).text(), "early");
    connector.end().bytes();
}

#[test]
fn a_stalled_reader_holds_up_the_input_and_loses_nothing() {
    const LENGTH: usize = 32 << 20;
    on_each_link(|listener, mut connector| {
        let taken = connector.feed(pattern(2, LENGTH));
        until(|| taken.load(Relaxed) > 0);
        thread::sleep(PEER_TIMEOUT + Duration::from_secs(1));
        assert!(taken.load(Relaxed) < 9 << 20, "the two ends hold 4 MiB each");
        assert!(listener.end().bytes() == pattern(2, LENGTH));
        connector.end().bytes();
    });
}

#[test]
fn a_closed_output_fails_both_ends() {
    on_each_link(|mut listener, mut connector| {
        drop(listener.child.stdout.take());
        connector.feed(b"x".into());
        listener.end().assert_fails(1, "cannot write to standard output");
        connector.end().assert_fails(1, "the listener says: cannot write to standard output");
    });
}

#[test]
fn a_full_output_fails_both_ends() {
    let (listener, address) = listen(spinwire("pipe").stdout(File::create("/dev/full").unwrap()));
    let mut connector = start(spinwire("pipe").args(["--connect", &address]));
    connector.feed(b"x".into());
    listener.end().assert_fails(1, "No space left");
    connector.end().assert_fails(1, "No space left");
}

#[test]
fn a_second_connector_is_told_that_the_listener_is_busy() {
    for link in LINKS {
        let words = format!("pipe --link {link}");
        let (mut listener, address) = listen(&mut spinwire(&words));
        let connect = || start(spinwire(&words).args(["--connect", &address]));
        let mut first = connect();
        pass_a_line(&mut listener, &mut first);
        for _ in 0..2 {
            let mut second = connect();
            second.feed(b"second".into());
            second.end().assert_fails(1, "busy with another connector");
        }
        first.feed(b"first".into());
        assert_eq!(listener.end().text(), "first");
    }
}

#[test]
fn a_killed_listener_is_noticed_while_the_input_is_blocked() {
    on_each_link(|mut listener, mut connector| {
        pass_a_line(&mut listener, &mut connector);
        let _still_open = connector.child.stdin.take();
        drop(listener);
        connector.end().assert_fails(1, "not all of the input is known to have arrived");
    });
}

#[test]
fn a_killed_connector_is_noticed_while_the_output_is_blocked() {
    on_each_link(|mut listener, mut connector| {
        pass_a_line(&mut listener, &mut connector);
        let _never_read = listener.child.stdout.take();
        let taken = connector.feed(vec![7; 32 << 20]);
        until(|| taken.load(Relaxed) > 400_000);
        drop(connector);
        listener.end().assert_fails(1, "the output is incomplete");
    });
}

#[test]
fn an_unreadable_input_fails_both_ends() {
    for input in [File::open("/"), File::create("/dev/null")] {
        let (listener, address) = listen(&mut spinwire("pipe"));
        let mut connector = spinwire(&format!("pipe --connect {address}"));
        run(connector.stdin(input.unwrap())).assert_fails(2, "cannot read standard input");
        listener.end().assert_fails(1, "aborted");
    }
}

#[test]
fn a_wrong_key_is_refused_and_the_listener_goes_on() {
    let (listener, address) = listen(&mut spinwire("pipe"));
    let connect = || spinwire(&format!("pipe --peer-timeout 3s --connect {address}"));
    run(connect().env("SPINWIRE_KEY", "x".repeat(32))).assert_fails(1, "key");
    let mut connector = start(&mut connect());
    connector.feed(b"right".into());
    assert_eq!(listener.end().text(), "right");
}

#[test]
fn a_benchmark_is_not_mistaken_for_a_connector() {
    let (listener, address) = listen(&mut spinwire("pipe"));
    run(&mut spinwire(&format!("perf latency --connect {address}"))).assert_fails(1, "error");
    let ended = listener.end();
    ended.assert_fails(1, "is not `spinwire pipe`");
    assert!(ended.output.is_empty());
}
