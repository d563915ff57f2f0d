//! The socket calls that no crate wraps: batches whose control messages carry a segment size or a time.
#![allow(unsafe_code)]

use std::io;
use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use libc::{c_int, cmsghdr, iovec, mmsghdr, timespec};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::{SockAddr, Socket};

use super::errors;
use crate::base::{MemoryError, MemoryOptions, Region, Stamp, TimeSource};

fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

pub fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let len = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the pointer and length describe `value`.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), len)
    })
    .map(drop)
}

pub fn is_set(socket: &Socket, level: c_int, name: c_int) -> bool {
    get_option(socket, level, name).is_ok_and(|[value]| value != 0)
}

fn get_option<const N: usize>(socket: &Socket, level: c_int, name: c_int) -> io::Result<[u32; N]> {
    let mut figures = [0u32; N];
    let mut len = size_of_val(&figures) as libc::socklen_t;
    // SAFETY: the pointer and length describe `figures`.
    check(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, figures.as_mut_ptr().cast(), &mut len)
    })?;
    Ok(figures)
}

/// How often the kernel has dropped what arrived for `socket`. It wraps.
pub fn drops(socket: &Socket) -> io::Result<u32> {
    const PLACE: usize = libc::SK_MEMINFO_DROPS as usize;
    Ok(get_option::<{ PLACE + 1 }>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO)?[PLACE])
}

/// A control message that holds one number.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control<T> {
    header: cmsghdr,
    value: T,
}

/// A run has the second only if its source is not the route's. A segment size of zero cuts nothing.
#[repr(C)]
struct SendControls {
    segment: Control<u16>,
    /// An `in_pktinfo` or an `in6_pktinfo`.
    source: Control<[u8; 20]>,
}

/// Returns the control message's length.
#[cold]
fn write_source(ip: IpAddr, control: &mut Control<[u8; 20]>) -> usize {
    let (level, kind, len) = match ip {
        IpAddr::V4(ip) => {
            control.value[4..8].copy_from_slice(&ip.octets());
            (libc::SOL_IP, libc::IP_PKTINFO, size_of::<libc::in_pktinfo>())
        }
        IpAddr::V6(ip) => {
            control.value[..16].copy_from_slice(&ip.octets());
            (libc::SOL_IPV6, libc::IPV6_PKTINFO, size_of::<libc::in6_pktinfo>())
        }
    };
    let len = size_of::<cmsghdr>() + len;
    (control.header.cmsg_level, control.header.cmsg_type) = (level, kind);
    control.header.cmsg_len = len as _;
    len
}

fn message(pieces: *mut iovec, count: usize) -> mmsghdr {
    // SAFETY: all zeros is a valid header, with no address and no control message.
    let mut message: mmsghdr = unsafe { mem::zeroed() };
    message.msg_hdr.msg_iov = pieces;
    message.msg_hdr.msg_iovlen = count as _;
    message
}

/// Most runs that one call sends.
pub const MAX_RUNS: usize = 64;
/// Most packets that one call sends.
pub const MAX_PACKETS: usize = 256;

/// Sends each run of packets as one message that the kernel cuts at the first packet's length.
/// A run starts with its destination and its source. Returns how many went; an error is the first run's.
pub fn send_runs<'a>(
    socket: &Socket,
    runs: impl Iterator<Item = (Option<SocketAddr>, Option<IpAddr>, impl Iterator<Item = &'a [u8]>)>,
) -> io::Result<usize> {
    let mut pieces = [const { MaybeUninit::<iovec>::uninit() }; MAX_PACKETS];
    let mut addresses = [const { MaybeUninit::<SockAddr>::uninit() }; MAX_RUNS];
    let mut controls = [const { MaybeUninit::<SendControls>::uninit() }; MAX_RUNS];
    let mut messages = [const { MaybeUninit::<mmsghdr>::uninit() }; MAX_RUNS];
    let mut free_pieces = &mut pieces[..];
    let mut count = 0;
    let slots = messages.iter_mut().zip(addresses.iter_mut().zip(&mut controls));
    for ((to, source, packets), (slot, (address, control))) in runs.zip(slots) {
        let (mut used, mut segment) = (0, 0);
        for packet in packets {
            let piece =
                iovec { iov_base: packet.as_ptr().cast_mut().cast(), iov_len: packet.len() };
            free_pieces[used].write(piece);
            segment = segment.max(packet.len());
            used += 1;
        }
        let run = free_pieces.split_off_mut(..used).expect("they were just filled");
        let header = &mut slot.write(message(run.as_mut_ptr().cast(), used)).msg_hdr;
        if let Some(to) = to {
            let address = address.write(to.into());
            header.msg_name = address.as_ptr().cast_mut().cast();
            header.msg_namelen = address.len();
        }
        if used > 1 || source.is_some() {
            // SAFETY: all zeros are valid control messages.
            let controls = control.write(unsafe { mem::zeroed() });
            let control = &mut controls.segment;
            control.header.cmsg_len = (size_of::<cmsghdr>() + size_of::<u16>()) as _;
            control.header.cmsg_level = libc::SOL_UDP;
            control.header.cmsg_type = libc::UDP_SEGMENT;
            control.value = if used > 1 { segment as u16 } else { 0 };
            let source_len = source.map_or(0, |ip| write_source(ip, &mut controls.source));
            header.msg_control = ptr::from_mut(controls).cast();
            header.msg_controllen = (size_of::<Control<u16>>() + source_len) as _;
        }
        count += 1;
    }
    // SAFETY: the first `count` messages are filled in, and all that they point to is still alive.
    check(unsafe { libc::sendmmsg(socket.as_raw_fd(), messages.as_mut_ptr().cast(), count, 0) })
}

/// Arrivals taken in one call. Each may be a run of datagrams that the kernel has merged.
const SLOTS: usize = 8;
/// Room for the longest run, and a cache line so that the slots do not share cache sets.
const SLOT_SIZE: usize = (64 << 10) + 64;

/// The most datagrams that any kernel merges.
const MAX_MERGED: usize = 128;

/// The control messages of one arrival. A socket asks for these two at most, and the times come first.
#[repr(C)]
union ReceiveControls {
    segment: Control<c_int>,
    stamped: StampedControls,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct StampedControls {
    /// The first is the kernel's own.
    times: Control<[timespec; 3]>,
    segment: Control<c_int>,
}

impl ReceiveControls {
    /// Gives the segment size, or zero, and leaves nothing that could pass for the next arrival's.
    #[inline(always)]
    fn take(&mut self, stamp: &mut Option<Stamp>) -> c_int {
        // SAFETY: any bits are valid in either field.
        unsafe {
            if self.segment.header.cmsg_level != libc::SOL_SOCKET {
                return mem::take(&mut self.segment.value);
            }
            let StampedControls { times, segment } = self.stamped;
            self.stamped = mem::zeroed();
            let timespec { tv_sec, tv_nsec, .. } = times.value[0];
            *stamp = Some(kernel_stamp(tv_sec, tv_nsec));
            segment.value
        }
    }
}

/// From the `timespec` of a socket's timestamp.
pub fn kernel_stamp(seconds: i64, nanoseconds: i64) -> Stamp {
    Stamp::new(TimeSource::Realtime, (seconds * 1_000_000_000 + nanoseconds) as u64)
}

/// The arguments of `recvmmsg`, which are built once.
struct Headers {
    messages: [mmsghdr; SLOTS],
    pieces: [iovec; SLOTS],
    controls: [ReceiveControls; SLOTS],
}

pub struct ReceiveBuffers {
    buffers: Region,
    /// One, which points into itself, so the vector is reached only through its raw pointer.
    headers: Vec<Headers>,
    /// Where the datagrams of the last receive are.
    datagrams: Vec<Range<usize>>,
    /// By slot. Only a batch sets one, and only its reader clears it.
    pub stamps: [Option<Stamp>; SLOTS],
}

// SAFETY: the pointers lead only into memory that this owns.
unsafe impl Send for ReceiveBuffers {}

impl ReceiveBuffers {
    pub fn new(options: MemoryOptions) -> Result<Self, MemoryError> {
        // A huge page would be mostly wasted.
        let buffers =
            Region::new(SLOTS * SLOT_SIZE, MemoryOptions { huge_pages: false, ..options })?;
        // SAFETY: all zeros are valid headers.
        let mut headers: Vec<Headers> = vec![unsafe { mem::zeroed() }];
        let all = headers.as_mut_ptr();
        for slot in 0..SLOTS {
            let iov_base = buffers.as_ptr().wrapping_add(slot * SLOT_SIZE).cast();
            // SAFETY: `all` is the vector's element, which never moves.
            unsafe {
                (*all).pieces[slot] = iovec { iov_base, iov_len: SLOT_SIZE };
                (*all).messages[slot] = message(&raw mut (*all).pieces[slot], 1);
                let header = &mut (*all).messages[slot].msg_hdr;
                header.msg_control = (&raw mut (*all).controls[slot]).cast();
                header.msg_controllen = size_of::<ReceiveControls>() as _;
            }
        }
        let datagrams = vec![0..SLOT_SIZE; SLOTS * MAX_MERGED];
        Ok(Self { buffers, headers, datagrams, stamps: [None; SLOTS] })
    }

    #[inline]
    pub fn datagram(&mut self, index: usize) -> &mut [u8] {
        &mut self.buffers.bytes_mut()[self.datagrams[index].clone()]
    }

    pub fn stamp(&self, index: usize) -> Option<Stamp> {
        self.stamps[self.datagrams[index].start / SLOT_SIZE]
    }

    /// Takes one datagram from a socket that does not merge them. Returns whether there was one.
    #[inline]
    pub fn receive_one(&mut self, socket: &Socket) -> bool {
        match rustix::net::recv(socket, self.buffers.bytes_mut(), RecvFlags::empty()) {
            Ok((len, _)) => self.datagrams[0] = 0..len,
            Err(Errno::AGAIN) => return false,
            Err(_) => return self.receive_past_error(socket),
        }
        true
    }

    #[cold]
    fn receive_past_error(&mut self, socket: &Socket) -> bool {
        errors::mute(socket);
        let received = rustix::net::recv(socket, self.buffers.bytes_mut(), RecvFlags::empty());
        received.map(|(len, _)| self.datagrams[0] = 0..len).is_ok()
    }

    /// Takes a batch of arrivals, and returns how many datagrams they hold.
    #[inline]
    pub fn receive_many(&mut self, socket: &Socket) -> usize {
        let all = self.headers.as_mut_ptr();
        // libc's own wrapper is a cancellation point, which doubles the work around the call.
        // SAFETY: each message points to its own slot of the region, and its own control message.
        let call = || unsafe {
            let messages = &raw mut (*all).messages;
            libc::syscall(libc::SYS_recvmmsg, socket.as_raw_fd(), messages, SLOTS, 0, 0usize)
        };
        let mut result = call();
        if result < 0 && io::Error::last_os_error().raw_os_error() != Some(libc::EAGAIN) {
            errors::mute(socket);
            result = call();
        }
        let mut count = 0;
        for slot in 0..usize::try_from(result).unwrap_or(0) {
            // SAFETY: the headers are ours, and the kernel is done with them.
            let (message, control) =
                unsafe { (&mut (*all).messages[slot], &mut (*all).controls[slot]) };
            message.msg_hdr.msg_controllen = size_of::<ReceiveControls>() as _;
            let segment = match control.take(&mut self.stamps[slot]) {
                size @ 1.. => size as usize,
                _ => SLOT_SIZE,
            };
            let mut first = slot * SLOT_SIZE;
            let end = first + message.msg_len as usize;
            while first < end
                && let Some(datagram) = self.datagrams.get_mut(count)
            {
                *datagram = first..end.min(first + segment);
                (first, count) = (first + segment, count + 1);
            }
        }
        count
    }
}
