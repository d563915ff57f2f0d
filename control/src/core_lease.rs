//! Which cores the polling threads of all processes have, as far as one network namespace sees.
//!
//! Each thread holds an abstract Unix socket that is named after its core, so a crash leaves nothing
//! behind. The names are only advice: nothing is ever sent to them, and nobody waits for one.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::fork::ClosedOnFork;

/// More threads than this on one core are not counted.
const SEATS: usize = 16;

/// Tells other processes that a thread polls on a core, until it is dropped.
pub struct CoreLease {
    _closed_on_fork: ClosedOnFork,
    _socket: UnixDatagram,
}

impl CoreLease {
    /// Has `choose` pick a core, given one entry for each lease on any of `cores`. It is asked again
    /// if another process was quicker. Without a lease, as when descriptors run out, the choice stands.
    pub fn take(
        cores: &[usize],
        mut choose: impl FnMut(&[usize]) -> usize,
    ) -> (usize, Option<Self>) {
        let mut attempts = 0;
        loop {
            let held = survey(cores);
            let core = choose(&Vec::from_iter(held.iter().map(|&(core, _)| core)));
            let seat = (0..SEATS).find(|&seat| !held.contains(&(core, seat)));
            attempts += 1;
            match seat.map(|seat| Self::bind(core, seat)) {
                Some(Err(error))
                    if error.kind() == io::ErrorKind::AddrInUse
                        && attempts < SEATS + cores.len() => {}
                lease => return (core, lease.and_then(Result::ok)),
            }
        }
    }

    fn bind(core: usize, seat: usize) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&name(core, seat)?)?;
        socket.shutdown(Shutdown::Read)?;
        Ok(Self {
            _closed_on_fork: ClosedOnFork::new([socket.as_fd()].into_iter()),
            _socket: socket,
        })
    }
}

fn survey(cores: &[usize]) -> Vec<(usize, usize)> {
    let Ok(probe) = UnixDatagram::unbound() else { return Vec::new() };
    let seats = cores.iter().flat_map(|&core| (0..SEATS).map(move |seat| (core, seat)));
    seats
        .filter(|&(core, seat)| name(core, seat).and_then(|it| probe.connect_addr(&it)).is_ok())
        .collect()
}

fn name(core: usize, seat: usize) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("spinwire/core/{core}/{seat}"))
}
