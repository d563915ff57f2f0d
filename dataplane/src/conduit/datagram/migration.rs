//! Following a peer to another address. Data goes there only once a ping that went there is answered.

use std::mem::swap;

use super::Connection;
use crate::conduit::Io;
use crate::link::Destination;
use crate::wire::{Flags, PacketNumber};

/// An answer may take as long as so many tries.
const MOST_PINGS: usize = 16;

pub struct Candidate {
    destination: Destination,
    /// They went nowhere else.
    pings: Vec<PacketNumber>,
}

impl Connection {
    /// Pings `destination` in place of the first rail's. `is_new` if it is not the one tried last.
    #[cold]
    pub fn try_destination(&mut self, destination: Destination, is_new: bool, io: &mut Io) {
        let pings = self.candidate.take().filter(|_| !is_new).map(|it| it.pings);
        let mut candidate = Candidate { destination, pings: pings.unwrap_or_default() };
        swap(&mut candidate.destination, &mut self.path.rails[0].destination);
        self.inbound.send_ack(0, Flags::PING, &mut self.path, io);
        io.network.flush();
        swap(&mut candidate.destination, &mut self.path.rails[0].destination);
        candidate.pings.truncate(MOST_PINGS - 1);
        candidate.pings.insert(0, self.path.last_number());
        self.candidate = Some(candidate.into());
    }

    pub fn is_moving(&self) -> bool {
        self.candidate.is_some()
    }

    /// The peer has said that the latest datagram that it has is `named`.
    #[cold]
    pub(super) fn move_if_answered(&mut self, named: PacketNumber) {
        if let Some(candidate) = self.candidate.take_if(|it| it.pings.contains(&named)) {
            self.path.rails[0].destination = candidate.destination;
        }
    }
}
