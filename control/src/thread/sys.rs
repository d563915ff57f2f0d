//! What no safe wrapper covers.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use crate::protocol::Enclosure;

/// It runs at `exit`, or when this library is unloaded. Unlike an `atexit` handler it comes after all
/// of the program's own handlers and destructors, which may still use their workers.
#[used]
// SAFETY: the section lists functions of this type. The lowest number runs last.
#[unsafe(link_section = ".fini_array.00100")]
static EXIT_HOOK: extern "C" fn() = super::exit::at_exit;

/// Has the hook run, and before it `note_status`.
pub fn hook_exit(note_status: extern "C" fn(*mut c_void, c_int)) {
    // A linker takes from a static library only what is referred to.
    std::hint::black_box(&raw const EXIT_HOOK);
    unsafe extern "C" {
        static __dso_handle: u8;
        fn __cxa_atexit(
            handler: extern "C" fn(*mut c_void, c_int),
            argument: *mut c_void,
            library: *const u8,
        ) -> c_int;
    }
    // Only glibc passes the status. Its `on_exit` would be left dangling by `dlclose`.
    if cfg!(target_env = "gnu") {
        // SAFETY: it takes a plain function, and fails only for lack of memory.
        unsafe { __cxa_atexit(note_status, std::ptr::null_mut(), &raw const __dso_handle) };
    }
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
