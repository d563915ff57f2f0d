//! A third host on the path, which reads everything and passes it on as it likes.

use std::collections::HashSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use spinwire::Event;

use crate::host::{CONTROL_PORT, DATA_PORT, Host};
use crate::talker::bytes;

/// Each end's own address, and the relay's on the other end's cable, which it gives out as its own.
const OWN: [&str; 2] = ["10.9.1.1", "10.9.2.1"];
const ADVERTISED: [&str; 2] = ["10.9.2.2", "10.9.1.2"];
const NAME: &str = "a private name";

/// What a host that has seen a control message can answer to it: "wrong node" and "no such connection".
fn refusals(seen: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let swapped = [&seen[..17], &seen[25..33], &seen[17..25]].concat();
    [(1, 0xff), (4, 0)].into_iter().map(move |(refusal, as_stranger)| {
        let mut bytes = [&swapped[..], &[0, refusal]].concat();
        (bytes[6], bytes[17]) = (bytes[6] ^ 1, bytes[17] ^ as_stranger);
        bytes
    })
}

/// Relays one port towards the end `to`, and returns all that it has seen.
fn relay(sockets: &[UdpSocket; 2], to: usize, is_over: &AtomicBool) -> Vec<Vec<u8>> {
    let port = sockets[0].local_addr().unwrap().port();
    let send = |bytes: &[u8], to: usize| {
        // A full buffer is one more loss.
        let _ = sockets[1 - to].send_to(bytes, (OWN[to].parse::<Ipv4Addr>().unwrap(), port));
    };
    let (mut dice, mut buffer) = (fastrand::Rng::with_seed(to as u64), [0; 4096]);
    let (mut seen, mut late) = (Vec::<Vec<u8>>::new(), Vec::new());
    while !is_over.load(Relaxed) {
        let Ok(len) = sockets[to].recv(&mut buffer) else { continue };
        let (mut datagram, place) = (buffer[..len].to_vec(), dice.usize(..len));
        seen.push(datagram.clone());
        // Heartbeats only, since refusals of a hello are believed in the end.
        if port == CONTROL_PORT && matches!(datagram[33], 6 | 7) {
            refusals(&datagram).for_each(|refusal| send(&refusal, 1 - to));
        }
        match dice.u8(..32) {
            0 | 1 => datagram[place] ^= 1 << dice.u8(..8),
            2 => datagram[place % 24] ^= 1 << dice.u8(..8),
            3 => datagram.truncate(place),
            4 => datagram.truncate(place & !7),
            5..9 => send(&seen[dice.usize(..seen.len())], to),
            9 => send(&datagram, 1 - to),
            10 | 11 => {
                late.push(datagram);
                continue;
            }
            12..15 if !late.is_empty() => send(&late.swap_remove(dice.usize(..late.len())), to),
            _ => {}
        }
        send(&datagram, to);
    }
    seen
}

/// Ends the relays, also when the test fails.
struct Over<'a>(&'a AtomicBool);

impl Drop for Over<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
#[ignore = "needs root"]
fn a_relay_that_flips_replays_truncates_and_reorders_reads_nothing_and_ends_nothing() {
    let (hosts, middle) = ([Host::new(), Host::new()], Host::new());
    hosts[0].cable(&middle, "eth0", ["10.9.1.1/24", "10.9.1.2/24"]);
    hosts[1].cable(&middle, "eth1", ["10.9.2.1/24", "10.9.2.2/24"]);
    let sockets = [DATA_PORT, CONTROL_PORT].map(|port| {
        ADVERTISED.map(|address| {
            let socket = middle.enter(|| UdpSocket::bind((address, port)).unwrap());
            socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
            socket
        })
    });
    let [mut near, mut far] = [0, 1].map(|end| {
        hosts[end].start(&[
            ("bind", OWN[end]),
            ("advertise", ADVERTISED[end]),
            ("name", NAME),
            ("peer_timeout", "5s"),
        ])
    });

    let is_over = &AtomicBool::new(false);
    let seen: Vec<_> = std::thread::scope(|scope| {
        let over = Over(is_over);
        let ways = sockets.iter().flat_map(|pair| [(pair, 0), (pair, 1)]);
        let relays: Vec<_> =
            ways.map(|(pair, to)| scope.spawn(move || relay(pair, to, is_over))).collect();
        // Each message is checked as it arrives.
        while near.count("heartbeats_sent") < 5 {
            near.converse(&mut far, 22);
            std::thread::sleep(Duration::from_millis(100));
        }
        drop(over);
        relays.into_iter().flat_map(|relay| relay.join().unwrap()).collect()
    });

    for talker in [&mut near, &mut far] {
        assert!(matches!(talker.events[..], [Event::Up { .. }]), "{:?}", talker.events);
        for reason in ["dropped_forged", "dropped_duplicate", "dropped_malformed"] {
            assert!(talker.count(reason) > 0, "{reason}");
        }
    }
    let private: HashSet<_> =
        bytes(0, 1 << 17).windows(NAME.len()).chain([NAME.as_bytes()]).collect();
    assert!(seen.iter().flat_map(|it| it.windows(NAME.len())).all(|it| !private.contains(it)));
}
