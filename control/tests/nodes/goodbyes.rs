//! Orderly ends, by processes that leave at once.

use std::process;
use std::sync::mpsc;
use std::time::Duration;

use spinwire_control::Settings;
use spinwire_dataplane::base::{Cause, Peer};
use spinwire_dataplane::worker::Request;

use crate::child::Caller;
use crate::stand_in::{StandIn, settings, udp};

const CROWD: usize = 1000;

fn patient(settings: Settings) -> Settings {
    settings.peer_timeout(Duration::from_secs(600)).ring_size(128 << 10).stat(false)
}

/// Keeps a node's control thread from its sockets while it is being dropped there.
struct Pause(mpsc::Sender<()>);

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.send(()).unwrap();
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn pause(worker: &StandIn) {
    let (sender, has_begun) = mpsc::channel();
    worker.parts.control.request(Request::Discard(Box::new(Pause(sender))));
    has_begun.recv().unwrap();
}

#[test]
fn a_node_that_is_dropped_closes_a_thousand_connections_to_one_that_is_paused() {
    for settings in [settings(), udp()].map(patient) {
        let (listener, caller) = (StandIn::listen(settings.clone()), StandIn::start(settings));
        for _ in 0..CROWD {
            caller.dial(&listener);
            drop((caller.connected(), listener.connected()));
        }
        pause(&listener);
        drop(caller);
        (0..CROWD).for_each(|_| _ = listener.ended(Cause::Closed, &[]));
    }
}

/// Has a process make `count` connections, close them, and `leave`.
fn close_and(count: usize, settings: Settings, leave: fn(&StandIn) -> !) {
    let settings = patient(settings);
    if let Some(listener) = Caller::listener() {
        let worker = StandIn::start(settings);
        let connect = |_| worker.link.dial(&[listener]).map(|_| worker.connected().0).unwrap();
        let peers: Vec<Peer> = (0..count).map(connect).collect();
        worker.ended(Cause::Dropped, &["aborted"]);
        peers[1..].iter().for_each(|&peer| worker.release(peer, Cause::Closed, 7));
        leave(&worker);
    }
    let listener = StandIn::listen(settings);
    let mut caller = Caller::spawn(&[], &listener);
    let peers: Vec<Peer> = (0..count).map(|_| listener.connected().0).collect();
    // That tells it to go.
    listener.release(peers[0], Cause::Aborted, 0);
    pause(&listener);
    assert!(caller.wait().success());
    (1..count).for_each(|_| assert_eq!(listener.ended(Cause::Closed, &[]).1, Some(7)));
}

#[test]
fn exit_waits_for_goodbyes_on_this_host() {
    close_and(CROWD, settings(), |_| process::exit(0));
}

#[test]
fn exit_waits_for_goodbyes_on_the_network() {
    close_and(CROWD, udp(), |_| process::exit(0));
}

#[test]
#[allow(unsafe_code)]
fn a_goodbye_has_left_once_requests_are_served() {
    close_and(2, settings(), |worker| {
        worker.link.await_requests();
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit(0) }
    });
}
