//! The two calls that no safe wrapper covers.
#![allow(unsafe_code)]

use std::mem;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use crate::protocol::Enclosure;

/// The C library runs `hook` at `exit`, or when this library is unloaded.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: it takes a plain function, and fails only for lack of memory.
    unsafe { libc::atexit(hook) };
}

/// Receives a datagram with its descriptors and its sender's process.
///
/// A sender outside our PID namespace shows as process 0, which rustix's types cannot hold.
pub fn receive_with_enclosure(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
) -> Option<(usize, Enclosure)> {
    // Room for credentials and a few descriptors. The kernel closes any that do not fit.
    let mut control = [0_u64; 8];
    let mut part = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    // SAFETY: zeros are a valid header, with no address and no buffers.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
    message.msg_control = control.as_mut_ptr().cast();
    message.msg_controllen = size_of_val(&control) as _;
    // SAFETY: the header points to live buffers of the lengths that it states.
    let len =
        unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut message, libc::MSG_CMSG_CLOEXEC) };
    let len = usize::try_from(len).ok()?;

    let mut enclosure = Enclosure::default();
    // SAFETY: the kernel wrote well-formed, aligned items into `control`, and each descriptor in
    // them is newly ours. It cuts credentials short only if they do not come first, and they do.
    unsafe {
        let mut item = libc::CMSG_FIRSTHDR(&raw const message);
        while !item.is_null() {
            let data = libc::CMSG_DATA(item);
            let data_len = (*item).cmsg_len as usize - libc::CMSG_LEN(0) as usize;
            match ((*item).cmsg_level, (*item).cmsg_type) {
                (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
                    let files =
                        std::slice::from_raw_parts(data.cast(), data_len / size_of::<RawFd>());
                    enclosure
                        .files
                        .extend(files.iter().map(|&it| Arc::new(OwnedFd::from_raw_fd(it))));
                }
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) => {
                    enclosure.pid = Some((*data.cast::<libc::ucred>()).pid).filter(|&pid| pid > 0);
                }
                _ => {}
            }
            item = libc::CMSG_NXTHDR(&raw const message, item);
        }
    }
    Some((len, enclosure))
}
