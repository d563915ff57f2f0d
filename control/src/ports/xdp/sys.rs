//! The system calls that no safe wrapper has: `bpf`, ethtool's, and some socket options.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use zerocopy::IntoBytes;

/// From `linux/bpf.h`.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const MAP_DELETE: i32 = 3;
const PROGRAM_LOAD: i32 = 5;
const PROGRAM_BY_ID: i32 = 13;
const MAP_BY_ID: i32 = 14;
const OBJECT_INFO: i32 = 15;
const LINK_CREATE: i32 = 28;
const LINK_BY_ID: i32 = 30;
const LINK_NEXT_ID: i32 = 31;
pub const ARRAY_MAP: u32 = 2;
pub const SOCKET_MAP: u32 = 17;
const XDP_PROGRAM: u32 = 6;
const XDP_ATTACHMENT: u32 = 37;
/// The program allows packets in several buffers, without which no large MTU is allowed.
const HAS_FRAGMENTS: u32 = 1 << 5;

/// # Safety
///
/// Each pointer in `words` is good for what the command does with it.
unsafe fn bpf(command: i32, words: &mut [u32]) -> io::Result<i32> {
    // SAFETY: the caller's promise, and the length is that of the words.
    match unsafe { libc::syscall(libc::SYS_bpf, command, words.as_mut_ptr(), size_of_val(words)) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
///
/// As above, for a command that gives a new descriptor.
unsafe fn open(command: i32, words: &mut [u32]) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    unsafe { bpf(command, words).map(|descriptor| OwnedFd::from_raw_fd(descriptor)) }
}

fn pointer<T: ?Sized>(to: *const T) -> [u32; 2] {
    zerocopy::transmute!(to.expose_provenance() as u64)
}

fn raw(descriptor: &OwnedFd) -> u32 {
    descriptor.as_raw_fd() as u32
}

/// A map from a number to a value of one size.
pub struct Map {
    pub descriptor: OwnedFd,
    value_size: usize,
}

impl Map {
    pub fn create(kind: u32, value_size: usize, entries: u32) -> io::Result<Self> {
        // SAFETY: it takes no pointer.
        let descriptor = unsafe { open(MAP_CREATE, &mut [kind, 4, value_size as u32, entries]) }?;
        Ok(Self { descriptor, value_size })
    }

    fn by_id(id: u32) -> io::Result<Self> {
        // SAFETY: it takes no pointer.
        let descriptor = unsafe { open(MAP_BY_ID, &mut [id]) }?;
        let [_, _, key_size, value_size] = info(&descriptor)?;
        (key_size == 4)
            .then_some(Self { descriptor, value_size: value_size as usize })
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn set(&self, key: u32, value: &[u8]) -> io::Result<()> {
        if value.len() != self.value_size {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // SAFETY: the key and the value have the map's sizes.
        unsafe {
            bpf(
                MAP_UPDATE,
                &mut [[raw(&self.descriptor), 0], pointer(&key), pointer(value)].concat(),
            )
        }
        .map(drop)
    }

    pub fn remove(&self, key: u32) {
        // SAFETY: as above. It fails only if there is no such entry.
        let _ =
            unsafe { bpf(MAP_DELETE, &mut [[raw(&self.descriptor), 0], pointer(&key)].concat()) };
    }
}

/// The first words of an object's description, which for each kind are no pointers.
fn info(object: &OwnedFd) -> io::Result<[u32; 4]> {
    let mut words = [0; 4];
    // SAFETY: the length is that of the words.
    unsafe { bpf(OBJECT_INFO, &mut [[raw(object), 16], pointer(&raw mut words)].concat()) }?;
    Ok(words)
}

/// Loads a program and attaches it, until the link that this returns is closed. Also returns its id.
pub fn attach(
    name: &[u8; 16],
    code: &[u64],
    interface: u32,
    mode: u32,
) -> io::Result<(OwnedFd, u32)> {
    let name: [u32; 4] = zerocopy::transmute!(*name);
    let start = [
        [XDP_PROGRAM, code.len() as u32],
        pointer(code),
        pointer(c"Apache-2.0".as_ptr()),
        [0; 2],
        [0; 2],
        [0, HAS_FRAGMENTS],
    ];
    // SAFETY: the code has that length, and the licence ends with a zero.
    let program = unsafe {
        open(PROGRAM_LOAD, &mut [start.as_flattened(), &name, &[0, XDP_ATTACHMENT]].concat())
    }?;
    // SAFETY: it takes no pointer.
    let link = unsafe { open(LINK_CREATE, &mut [raw(&program), interface, XDP_ATTACHMENT, mode]) }?;
    Ok((link, info(&program)?[1]))
}

/// The name of a program that is loaded, and the ids of its first two maps.
pub fn program(id: u32) -> io::Result<([u8; 16], [u32; 2])> {
    let (mut words, mut maps) = ([0_u32; 20], [0_u32; 2]);
    words[13] = maps.len() as u32;
    words[14..16].copy_from_slice(&pointer(&raw mut maps));
    // SAFETY: the only pointer in the description is to the ids, and their count is beside it.
    unsafe {
        let program = open(PROGRAM_BY_ID, &mut [id])?;
        bpf(
            OBJECT_INFO,
            &mut [[raw(&program), size_of_val(&words) as u32], pointer(&raw mut words)].concat(),
        )?;
    }
    Ok((words[16..].as_bytes().try_into().expect("four words"), maps))
}

/// The link that attaches a program, which then stays attached for us too, and the maps of these ids.
pub fn share(program: u32, maps: [u32; 2]) -> io::Result<(OwnedFd, [Map; 2])> {
    let mut ids = [0; 2];
    loop {
        // SAFETY: neither takes a pointer.
        let link = unsafe {
            bpf(LINK_NEXT_ID, &mut ids)?;
            ids = [ids[1], 0];
            open(LINK_BY_ID, &mut [ids[0]])
        };
        if let Some(link) =
            link.ok().filter(|link| info(link).is_ok_and(|words| words[2] == program))
        {
            return Ok((link, [Map::by_id(maps[0])?, Map::by_id(maps[1])?]));
        }
    }
}

/// The bytes of `ethtool_rxnfc`, which no request here is longer than.
pub type EthtoolRequest = [u8; 192];

/// For a request that lists no rules, since the kernel would write those past its end.
pub fn ethtool(socket: impl AsFd, interface: &str, request: &mut EthtoolRequest) -> io::Result<()> {
    // SAFETY: zeros are a valid request.
    let mut named: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in named.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *place = byte as libc::c_char;
    }
    named.ifr_ifru.ifru_data = request.as_mut_ptr().cast();
    // SAFETY: both outlive the call.
    match unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut named) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has each system call on the socket run its queue's driver, in place of an interrupt.
pub fn prefer_busy_polling(socket: &OwnedFd) -> io::Result<()> {
    const SO_BUSY_POLL: i32 = 46;
    const SO_PREFER_BUSY_POLL: i32 = 69;
    const SO_BUSY_POLL_BUDGET: i32 = 70;
    for (option, value) in
        [(SO_PREFER_BUSY_POLL, 1_i32), (SO_BUSY_POLL, 20), (SO_BUSY_POLL_BUDGET, 64)]
    {
        // SAFETY: the length is that of the value.
        if unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                option,
                (&raw const value).cast(),
                4,
            )
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// A number that no other network namespace has.
pub fn namespace(socket: impl AsFd) -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let (mut cookie, mut len, socket) = (0_u64, 8, socket.as_fd().as_raw_fd());
    // SAFETY: the length is that of the number.
    match unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut len,
        )
    } {
        0 => Ok(cookie),
        _ => Err(io::Error::last_os_error()),
    }
}
