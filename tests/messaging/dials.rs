//! Dialling that does not block: lists of addresses, failures and redial.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use spinwire::{Cause, Dial, DialOptions, Event, Failure, Node, Peer, Settings, Worker};

use crate::support::{PATIENCE, settings, with, worker};

const BRIEF: Duration = Duration::from_millis(20);

fn keyed(link: &str) -> Settings {
    settings(link).key("a key of more than thirty-two characters")
}

fn listen(settings: Settings, address: SocketAddr) -> (Worker, SocketAddr) {
    let node = Node::listen(settings, address).unwrap();
    (node.worker().unwrap(), node.local_addr())
}

fn listener(settings: Settings) -> (Worker, SocketAddr) {
    listen(settings, ([127, 0, 0, 1], 0).into())
}

fn stranger() -> (Worker, SocketAddr) {
    listener(settings("udp").key("another key, also of more than thirty-two characters"))
}

/// A port that answers nothing.
fn silent() -> (UdpSocket, SocketAddr) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

#[track_caller]
fn up(worker: &mut Worker, of: Dial) -> (Peer, usize) {
    match worker.wait_event(PATIENCE).unwrap() {
        Event::Up { peer, dial, address, .. } if dial == Some(of) => (peer, address.unwrap()),
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn down(worker: &mut Worker, of: Peer) {
    let event = worker.wait_event(PATIENCE).unwrap();
    assert!(matches!(event, Event::Down { peer, .. } if peer == of), "{event:?}");
}

#[track_caller]
fn failed(worker: &mut Worker, of: Dial) -> (Failure, bool) {
    match worker.wait_event(PATIENCE).unwrap() {
        Event::DialFailed { dial, failure, is_final, .. } if dial == of => (failure, is_final),
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn nothing_follows(worker: &mut Worker) {
    assert_eq!(worker.wait_event(Duration::from_millis(300)).ok(), None);
}

#[test]
fn a_dial_passes_silent_and_refusing_addresses_and_takes_the_first_that_connects() {
    for link in ["shm", "udp"] {
        let ((_socket, silent), (_stranger, refusing)) = (silent(), stranger());
        let ((mut first, third), (mut second, fourth)) =
            (listener(keyed(link)), listener(keyed(link)));
        let mut caller = worker(with(keyed(link), &[("peer_timeout", "60s")]));
        let by_name = format!(" localhost:{}\r\n", third.port());
        let list = [silent.to_string(), refusing.to_string(), by_name, fourth.to_string()];
        let options = DialOptions::new(list).attempt_timeout(Duration::from_secs(3));
        let dial = caller.start_dial(options).unwrap();
        let (peer, address) = up(&mut caller, dial);
        assert_eq!((address, caller.link(peer).unwrap().to_string()), (2, link.into()));
        caller.send_tagged(peer, 1, b"order").unwrap();
        assert_eq!(first.receive(1, vec![0; 8], PATIENCE).unwrap().data(), b"order");
        assert!(matches!(first.next_event(), Some(Event::Up { dial: None, address: None, .. })));

        drop(first);
        down(&mut caller, peer);
        nothing_follows(&mut caller);
        second.poll();
        assert_eq!(second.next_event(), None);
    }
}

#[test]
fn a_dial_that_fails_gives_one_event_which_names_each_address() {
    let ((_socket, silent), (_stranger, refusing)) = (silent(), stranger());
    let mut caller = worker(with(keyed("udp"), &[("peer_timeout", "3s"), ("max_peers", "1")]));
    let dial = caller.start_dial(DialOptions::new([silent, refusing])).unwrap();
    let (failure, is_final) = failed(&mut caller, dial);
    let text = failure.to_string();
    assert!(is_final && failure.cause() == Cause::Dead, "{text}");
    assert!(text.starts_with(&format!("{silent} did not connect within 3s")), "{text}");
    assert!(text.contains(&format!(". {refusing} ")) && !text.contains("peer "), "{text}");
    nothing_follows(&mut caller);

    // The one handle that the worker may have is free again.
    let dial = caller.start_dial(refusing).unwrap();
    let (failure, _) = failed(&mut caller, dial);
    assert!(failure.cause() == Cause::Refused && failure.to_string().contains("key"), "{failure}");
}

#[test]
fn a_blocking_dial_that_fails_leaves_no_event() {
    let ((_socket, silent), (_stranger, refusing)) = (silent(), stranger());
    let mut caller = worker(with(keyed("udp"), &[("peer_timeout", "200ms")]));
    for address in [silent, refusing] {
        caller.dial(address).unwrap_err();
        nothing_follows(&mut caller);
    }
}

#[test]
fn redial_moves_to_the_standby_and_stops_with_a_close() {
    for link in ["shm", "udp"] {
        let ((primary, first), (mut standby, second)) =
            (listener(keyed(link)), listener(keyed(link)));
        let mut caller = worker(keyed(link));
        let options = DialOptions::new([first, second]).attempt_timeout(Duration::from_secs(3));
        let dial = caller.start_dial(options.redial(true)).unwrap();
        let (earlier, address) = up(&mut caller, dial);
        assert_eq!(address, 0);
        drop(primary);
        down(&mut caller, earlier);
        // As a program that tidies up after any `Down` does.
        caller.abort(earlier);
        let (later, address) = up(&mut caller, dial);
        assert!(address == 1 && later != earlier);
        caller.send_tagged(later, 1, b"again").unwrap();
        assert_eq!(standby.receive(1, vec![0; 8], PATIENCE).unwrap().data(), b"again");

        caller.close(later, PATIENCE).unwrap();
        down(&mut caller, later);
        assert_eq!(caller.wait_event(Duration::from_millis(3500)).ok(), None);
    }
}

#[test]
fn a_connection_that_fails_while_it_is_being_closed_is_not_made_again() {
    let (mut gateway, address) = listener(keyed("udp"));
    let mut caller = worker(keyed("udp"));
    let dial = caller.start_dial(DialOptions::new([address]).redial(true)).unwrap();
    let (peer, _) = up(&mut caller, dial);
    let Event::Up { peer: theirs, .. } = gateway.wait_event(PATIENCE).unwrap() else { panic!() };
    gateway.send(theirs, 0, b"").unwrap();
    // The close is the first call that polls, and it waits for a message that nothing handles.
    caller.on_message(0, move |_, _| gateway.abort(theirs));
    caller.send(peer, 1, b"").unwrap();
    caller.close(peer, PATIENCE).unwrap_err();
    down(&mut caller, peer);
    assert_eq!(caller.wait_event(Duration::from_secs(1)).ok(), None);
}

#[test]
fn redial_reports_failures_and_goes_on_until_a_listener_starts() {
    let (socket, address) = silent();
    let mut caller = worker(with(keyed("udp"), &[("peer_timeout", "2s")]));
    let options = DialOptions::new([address]).redial(true).attempt_timeout(BRIEF);
    let dial = caller.start_dial(options).unwrap();
    assert!(!failed(&mut caller, dial).1);
    drop(socket);
    let _listener = listen(keyed("udp"), address);
    loop {
        match caller.wait_event(PATIENCE).unwrap() {
            Event::DialFailed { is_final: false, .. } => {}
            event => {
                break assert!(matches!(event, Event::Up { dial: Some(it), .. } if it == dial));
            }
        }
    }
}

#[test]
fn a_dial_that_is_stopped_at_any_moment_adds_no_event() {
    for link in ["shm", "udp"] {
        let (_listener, address) = listener(keyed(link));
        let mut caller = worker(keyed(link));
        for step in 0..40 {
            let options = DialOptions::new([address]).redial(true).attempt_timeout(BRIEF);
            let dial = caller.start_dial(options).unwrap();
            std::thread::sleep(Duration::from_micros(step * 100));
            (0..step % 2).for_each(|_| _ = caller.poll());
            caller.stop_dial(dial);
            while let Some(event) = caller.next_event() {
                assert!(
                    matches!(event, Event::Up { dial: Some(it), .. } if it == dial),
                    "{event:?}"
                );
            }
        }
        nothing_follows(&mut caller);
    }
}

#[test]
fn what_is_no_address_is_refused_at_once() {
    let mut caller = worker(keyed("udp"));
    for text in ["gateway", "gateway:0", ":7400", "gateway:http", "one:1,two:2", "udp://one:1", ""]
    {
        let error = caller.start_dial(DialOptions::new(["127.0.0.1:1", text])).unwrap_err();
        assert!(error.to_string().starts_with(&format!("{text:?} is not an address")), "{error}");
    }
    let error = caller.start_dial(DialOptions::new([""; 0])).unwrap_err();
    assert!(error.to_string().contains("no address"), "{error}");
}
