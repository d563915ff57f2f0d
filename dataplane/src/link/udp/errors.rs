//! `IP_RECVERR`, without which a send that the queueing discipline drops looks like a success.
//!
//! With it, an ICMP error, which anyone can forge, fails the socket's next call and takes room in
//! its receive buffer. So whoever meets an error turns the option off and repeats the call, and
//! the control thread turns it on again later. A flood then costs one repeat in each such period.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

use super::sys::{is_set, set_option};

/// Turning it off empties the error queue. An IPv4 socket refuses the second option.
pub fn report(socket: &Socket, on: bool) {
    _ = set_option(socket, libc::SOL_IP, libc::IP_RECVERR, on.into());
    _ = set_option(socket, libc::SOL_IPV6, libc::IPV6_RECVERR, on.into());
}

/// For a socket whose error queue another thread waits on and empties. It is never muted.
pub fn keep_errors(socket: &Socket) -> std::io::Result<()> {
    report(socket, true);
    set_option(socket, libc::SOL_SOCKET, libc::SO_SELECT_ERR_QUEUE, 1)
}

/// For a socket on which a call has failed, other than for want of a datagram or of room.
#[cold]
pub fn mute(socket: &Socket) {
    if is_set(socket, libc::SOL_SOCKET, libc::SO_SELECT_ERR_QUEUE) {
        return;
    }
    report(socket, false);
    if socket.take_error().is_ok_and(|error| error.is_some()) {
        // Another core may have queued that one after the queue was emptied.
        report(socket, false);
    }
}

/// For a batch that stopped short, since `sendmmsg` does not say why.
#[cold]
pub fn mute_if_any(socket: &Socket) {
    if poll(&mut [PollFd::new(socket, PollFlags::ERR)], Some(&Timespec::default())) == Ok(1) {
        mute(socket);
    }
}
