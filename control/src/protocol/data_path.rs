//! How a listener learns where a caller's data comes from, which NAT may hide and change.
//!
//! The caller's data port sends only to the listening port. So a control message that leaves from there
//! takes the data's mapping, keeps it alive, and shows it to the listener's control thread.

use std::net::{IpAddr, SocketAddr};

use spinwire_dataplane::base::{MILLISECOND, Nanos};
use spinwire_dataplane::link::{Destination, udp};
use spinwire_dataplane::worker::{RailRoute, Vitals};

use super::message::Body;
use super::{Attention, Medium};

/// The least time between two commands to a worker, and to one that does not take them.
const PAUSE: Nanos = MILLISECOND;
const OCCUPIED_PAUSE: Nanos = 1000 * MILLISECOND;

/// Of a connection by key that has one rail of UDP.
pub struct DataPath {
    pub port: usize,
    /// The last that the worker was given.
    destination: udp::Destination,
    /// Of the last *locate*, sent or taken.
    sequence: u64,
    /// At the caller, the worker's count of datagrams at the last look.
    heard: u64,
    /// At the listener, whether `destination` comes of a *locate*, and when the worker was last told.
    is_located: bool,
    told_at: Option<Nanos>,
}

impl DataPath {
    pub fn of(medium: &Medium, initiator: bool) -> Option<Box<Self>> {
        let Medium::Network { rails, .. } = medium else { return None };
        let &[RailRoute { port, destination: Destination::Udp(destination) }] = &rails[..] else {
            return None;
        };
        let this =
            Self { port, destination, sequence: 0, heard: 0, is_located: false, told_at: None };
        (!initiator || destination.steering != 0).then(|| this.into())
    }

    /// What the caller is to send now, and where. Data that arrives shows that the mapping holds.
    pub fn locate(&mut self, vitals: &Vitals) -> Option<(SocketAddr, Body)> {
        if std::mem::replace(&mut self.heard, vitals.heard()) != self.heard {
            return None;
        }
        self.sequence += 1;
        Some((self.destination.address, Body::Locate(self.sequence)))
    }

    /// Takes a *locate* at the listener. Gives what the worker is to try, and whether that is new.
    pub fn follow(
        &mut self,
        now: Nanos,
        (sequence, from): (u64, SocketAddr),
        (vitals, attention): (&Vitals, Attention),
        unrouted_source: impl FnOnce(usize) -> Option<IpAddr>,
    ) -> Option<(Destination, bool)> {
        let pause = if attention.occupied { OCCUPIED_PAUSE } else { PAUSE };
        if sequence <= self.sequence || self.told_at.is_some_and(|it| now < it + pause) {
            return None;
        }
        self.sequence = sequence;
        let before = self.destination;
        if !std::mem::replace(&mut self.is_located, true) || from != before.address {
            let routed = udp::Destination::new(from).steered(before.steering);
            self.destination =
                unrouted_source(self.port).map_or(routed, |ip| routed.leaving_from(ip));
        }
        let is_new = self.destination != before;
        (is_new || vitals.is_moving()).then(|| {
            self.told_at = Some(now);
            (Destination::Udp(self.destination), is_new)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_hears_of_a_new_address_until_that_answers_and_never_from_a_replay() {
        let [first, second] = [1, 2].map(|port| SocketAddr::from(([192, 0, 2, 1], port)));
        let rails = vec![RailRoute {
            port: 0,
            destination: Destination::Udp(udp::Destination::new(first)),
        }];
        let medium = Medium::Network { mtu: 1000, checksum: false, encryption: true, rails };
        assert!(DataPath::of(&medium, true).is_none());
        let (mut path, vitals, mut now) =
            (DataPath::of(&medium, false).unwrap(), Vitals::default(), 0);
        let mut follow = |locate| {
            now += PAUSE;
            path.follow(now, locate, (&vitals, Attention::default()), |_| None).map(|it| it.1)
        };
        assert_eq!(
            [(1, first), (1, second), (2, second)].map(&mut follow),
            [None, None, Some(true)]
        );
        vitals.set_moving(true);
        assert_eq!([(2, first), (3, second)].map(&mut follow), [None, Some(false)]);
        vitals.set_moving(false);
        assert_eq!(follow((4, second)), None);
    }
}
