//! Sending and receiving management datagrams.

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint, c_void};
use std::net::Ipv6Addr;
use std::time::Duration;
use std::{io, mem, ptr, slice};

use crate::subnet::mad;
use crate::subnet::question::{LocalPort, is_same_partition};

const ACTIVE: c_uint = 4;
const DEFAULT_PARTITION: u16 = 0x7fff;
/// The administrator answers to this GUID in every subnet.
const ADMINISTRATOR_GUID: u128 = 2;
/// The queue pair of every port's management services, and its key.
const SERVICES: c_int = 1;
const SERVICES_QKEY: c_int = 0x8001_0000_u32.cast_signed();

#[repr(C)]
struct RawPort {
    device: [u8; 20],
    number: c_int,
    lid: c_uint,
    lmc: c_uint,
    manager_lid: c_uint,
    manager_level: c_uint,
    state: c_uint,
    _physical: [c_uint; 3],
    gid: [u64; 2],
    pkey_count: c_uint,
    pkeys: *mut u16,
    link_layer: [u8; 20],
}

/// `ib_mad_addr_t`.
#[derive(Default)]
#[repr(C, align(8))]
struct RawAddress {
    _local_route_and_limits: [u8; 16],
    gid: [u8; 16],
    _flow_and_partition: [u8; 16],
}

library! {
    "libibumad.so.3":
    umad_get_port(*const c_char, c_int, *mut RawPort) -> c_int;
    umad_release_port(*mut RawPort) -> c_int;
    umad_open_port(*const c_char, c_int) -> c_int;
    umad_close_port(c_int) -> c_int;
    umad_get_fd(c_int) -> c_int;
    umad_register(c_int, c_int, c_int, u8, *mut c_long) -> c_int;
    umad_get_mad(*mut c_void) -> *mut u8;
    umad_set_addr(*mut c_void, c_int, c_int, c_int, c_int) -> c_int;
    umad_set_grh(*mut c_void, *mut RawAddress) -> c_int;
    umad_set_pkey(*mut c_void, c_int) -> c_int;
    umad_send(c_int, c_int, *mut c_void, c_int, c_int, c_int) -> c_int;
    umad_poll(c_int, c_int) -> c_int;
    umad_recv(c_int, *mut c_void, *mut c_int, c_int) -> c_int;
    umad_status(*mut c_void) -> c_int;
}

/// For calls that return a negated error number.
fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}

/// The way to the subnet manager.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Manager {
    lid: u16,
    service_level: u8,
    pkey_index: u16,
}

pub struct Facts {
    /// With no partition chosen.
    pub port: LocalPort,
    pub lmc: u32,
    pub pkeys: Vec<u16>,
    pub manager: Manager,
}

/// An active InfiniBand port. The library chooses where there is no `device`, or `number` is 0.
pub fn facts(device: Option<&str>, number: u8) -> Result<Facts, String> {
    let library = Library::get().map_err(|error| format!("{error}; install libibumad"))?;
    let device = device.map(CString::new).transpose().map_err(|error| error.to_string())?;
    let name = device.as_deref().map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: all zeros is a valid value for the call to fill in. If it succeeds, the table of
    // partitions is null or as long as it says, until it is released.
    let (raw, pkeys) = unsafe {
        let mut raw: RawPort = mem::zeroed();
        check((library.umad_get_port)(name, number.into(), &mut raw))
            .map_err(|_| "libibumad finds none; check with `ibstat`")?;
        let table =
            (!raw.pkeys.is_null()).then(|| slice::from_raw_parts(raw.pkeys, raw.pkey_count as _));
        let pkeys = table.unwrap_or_default().to_vec();
        (library.umad_release_port)(&mut raw);
        (raw, pkeys)
    };
    let port = LocalPort {
        device: CStr::from_bytes_until_nul(&raw.device)
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
        number: raw.number as u8,
        lid: raw.lid as u16,
        path_bits: 0,
        gid: <[u8; 16]>::into(zerocopy::transmute!(raw.gid)),
        pkey: 0,
    };
    if raw.link_layer.starts_with(b"Ethernet") {
        return Err(format!("{port} is a RoCE port, which needs no path records"));
    } else if raw.state != ACTIVE {
        return Err(format!("{port} is down; check its cable and the subnet manager"));
    }
    let index = pkeys.iter().position(|&pkey| is_same_partition(pkey, DEFAULT_PARTITION));
    let manager = Manager {
        lid: raw.manager_lid as u16,
        service_level: raw.manager_level as u8,
        pkey_index: index.unwrap_or(0) as u16,
    };
    Ok(Facts { port, lmc: raw.lmc, pkeys, manager })
}

/// Room for the library's header, whose size varies, and then a datagram.
type Buffer = [u64; (128 + mad::LEN) / 8];

pub struct Arrival {
    pub bytes: Vec<u8>,
    /// If so, the bytes are our own request.
    pub has_timed_out: bool,
}

pub struct Agent {
    library: &'static Library,
    port: c_int,
    agent: c_int,
}

impl Agent {
    pub fn open(port: &LocalPort, class: u8, version: u8) -> Result<Self, String> {
        let library = Library::get()?;
        let name = CString::new(port.device.as_str()).map_err(|error| error.to_string())?;
        // SAFETY: the name ends in a zero.
        let port = check(unsafe { (library.umad_open_port)(name.as_ptr(), port.number.into()) })
            .map_err(|_| "/dev/infiniband/umad* cannot be opened, as is usual for all but root")?;
        let mut this = Self { library, port, agent: 0 };
        // SAFETY: the port is open. With no mask of methods, the agent gets only replies.
        let agent = unsafe {
            libc::fcntl((library.umad_get_fd)(port), libc::F_SETFD, libc::FD_CLOEXEC);
            (library.umad_register)(port, class.into(), version.into(), 0, ptr::null_mut())
        };
        this.agent =
            check(agent).map_err(|error| format!("no agent can be registered: {error}"))?;
        Ok(this)
    }

    /// With `subnet`, which is any GID in it, the datagram has a global route header.
    pub fn send(
        &self,
        to: Manager,
        subnet: Option<Ipv6Addr>,
        bytes: &[u8; mad::LEN],
        timeout: Duration,
    ) -> io::Result<()> {
        let Self { library, port, agent } = *self;
        let mut buffer: Buffer = [0; _];
        let buffer = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer has room for the header and the datagram.
        let result = unsafe {
            (library.umad_get_mad)(buffer).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            let (lid, level) = (to.lid.into(), to.service_level.into());
            (library.umad_set_addr)(buffer, lid, SERVICES, level, SERVICES_QKEY);
            if let Some(subnet) = subnet {
                let gid = (subnet.to_bits() >> 64 << 64 | ADMINISTRATOR_GUID).to_be_bytes();
                (library.umad_set_grh)(buffer, &mut RawAddress { gid, ..RawAddress::default() });
            }
            (library.umad_set_pkey)(buffer, to.pkey_index.into());
            (library.umad_send)(port, agent, buffer, mad::LEN as _, timeout.as_millis() as _, 0)
        };
        check(result).map(drop)
    }

    pub fn receive(&self, wait: Duration) -> Option<Arrival> {
        let Self { library, port, .. } = *self;
        let (mut buffer, mut len): (Buffer, _) = ([0; _], mad::LEN as c_int);
        let buffer = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer has room for the header and `len` bytes, and no more are read from it.
        unsafe {
            check((library.umad_poll)(port, wait.as_millis() as _)).ok()?;
            if (library.umad_recv)(port, buffer, &mut len, 0) < 0 {
                // A device that has gone stays readable.
                std::thread::sleep(wait);
                return None;
            }
            let len = (len.max(0) as usize).min(mad::LEN);
            let bytes = slice::from_raw_parts((library.umad_get_mad)(buffer), len).to_vec();
            Some(Arrival { bytes, has_timed_out: (library.umad_status)(buffer) != 0 })
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // SAFETY: the port is ours.
        unsafe { (self.library.umad_close_port)(self.port) };
    }
}
