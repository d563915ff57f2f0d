//! The UDP link: one unconnected, non-blocking socket a port.

mod connected;
mod destination;
mod errors;
mod receive;
mod socket;
mod sys;
mod transmit;

pub use destination::Destination;
pub use errors::{keep_errors, mute};
pub use receive::Receiver;
pub use socket::{
    Handle, Options, datagram_within, largest_datagram, open, second_transmitter, share,
    transmitter,
};
pub use sys::kernel_stamp;
pub use transmit::Transmitter;
