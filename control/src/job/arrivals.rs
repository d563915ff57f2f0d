//! Which ranks of one host have reached a barrier, for launchers that do not say who is late.
//!
//! A rank shows that it has reached a barrier by holding a name in the abstract socket namespace.
//! That costs nothing until someone asks, and a crash leaves nothing behind.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use sha2::{Digest, Sha256};

use super::Place;

pub struct Arrivals {
    /// Stands for the job, whose own name may be too long.
    job: String,
    rank: usize,
    held: Option<UnixDatagram>,
}

impl Arrivals {
    pub fn new(place: &Place) -> Self {
        Self { job: hex::encode(&Sha256::digest(&place.job)[..12]), rank: place.rank, held: None }
    }

    pub fn announce(&mut self, barrier: u64) {
        self.held = None;
        // Without the name, the worst is that another's error lists this rank too.
        self.held = self.name(self.rank, barrier).and_then(|it| UnixDatagram::bind_addr(&it)).ok();
    }

    pub fn missing(&self, ranks: &[usize], barrier: u64) -> Vec<usize> {
        let look = |rank| UnixDatagram::unbound()?.connect_addr(&self.name(rank, barrier)?);
        let is_missing = |&rank: &usize| {
            rank != self.rank
                && look(rank).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        };
        ranks.iter().copied().filter(is_missing).collect()
    }

    pub fn keep_until_exit(&mut self) {
        std::mem::forget(self.held.take());
    }

    fn name(&self, rank: usize, barrier: u64) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("spinwire/job/{}/{rank}/{barrier}", self.job))
    }
}
