//! The AF_XDP link: UDP's datagrams, in frames that pass the kernel's network stack by.
//!
//! A port is a UDP port with a faster way beside it. Whatever that way cannot take, in either
//! direction, goes through the socket, so it is never needed for a datagram to arrive.

pub mod frame;
mod next_hops;
mod queue;
mod receive;
mod ring;
mod transmit;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use next_hops::{NextHop, Shared};
pub use queue::{Layout, Queue};
pub use receive::Receiver;
pub use transmit::Transmitter;

use super::{Capabilities, LinkKind, Port};
use crate::base::Counters;

/// An AF_XDP socket that a port's datagrams are redirected to, until `claim` is dropped.
pub struct Redirected {
    pub socket: OwnedFd,
    pub claim: Box<dyn Send>,
}

/// Gives a UDP port the faster way.
pub fn open(
    port: Port,
    (queue, redirected): (&Arc<Queue>, Redirected),
    shared: &Arc<Shared>,
    counters: &Counters,
) -> io::Result<Port> {
    let Port {
        transmitter: super::Transmitter::Udp(out),
        receiver: super::Receiver::Udp(back),
        capabilities,
    } = port
    else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    Ok(Port {
        transmitter: super::Transmitter::Xdp(Transmitter::new(out, queue, shared, counters)),
        receiver: super::Receiver::Xdp(Receiver::new(back, (queue, redirected), shared, counters)?),
        capabilities: Capabilities {
            kind: LinkKind::Xdp,
            capacity: capabilities.capacity.min(queue.layout.receive_ring() as usize),
            polls_by_system_call: queue.layout.busy_polls,
            ..capabilities
        },
    })
}
