//! Finding, opening and querying devices.

use std::ffi::{CStr, c_int};
use std::os::fd::{AsFd, BorrowedFd};
use std::{io, mem};

use rdma_sys::*;

use super::library::{Library, Owned, RawEvent, check};
use crate::link::verbs::error::CallError;
use crate::link::verbs::{Error, Gid, Network, PortInfo};

const LINK_LAYER_ETHERNET: u8 = 2;
const FLAG_GRH_REQUIRED: u8 = 1;

pub struct Device {
    pub(super) library: &'static Library,
    pub(super) context: Owned<ibv_context>,
    name: String,
    port_count: u8,
    max_depth: usize,
    has_multicast: bool,
}

/// The calls that only some providers have.
#[derive(Clone, Copy, Default)]
pub(super) struct Extensions {
    pub create_cq_ex: Option<Create<ibv_cq_init_attr_ex, ibv_cq_ex>>,
    pub alloc_td: Option<Create<ibv_td_init_attr, ibv_td>>,
    pub dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> c_int>,
    pub alloc_parent_domain: Option<Create<ibv_parent_domain_init_attr, ibv_pd>>,
    pub query_device_ex: Option<QueryDevice>,
    pub query_rt_values:
        Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> c_int>,
}

type QueryDevice = unsafe extern "C" fn(
    *mut ibv_context,
    *const ibv_query_device_ex_input,
    *mut ibv_device_attr_ex,
    usize,
) -> c_int;

type Create<Attributes, Object> =
    unsafe extern "C" fn(*mut ibv_context, *mut Attributes) -> *mut Object;

pub enum AsyncEvent {
    PortUp(u8),
    PortDown(u8),
    /// Its LID, its tables or its subnet manager.
    PortChanged(u8),
    /// With its number.
    QueueFailed(u32),
    Fatal,
    Other,
}

/// Shows `visit` each InfiniBand or RoCE device. iWARP has no datagrams.
fn each_device(library: &Library, mut visit: impl FnMut(String, *mut ibv_device)) {
    let mut count = 0;
    // SAFETY: the list holds `count` devices, which are valid until it is freed.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return;
        }
        for &device in std::slice::from_raw_parts(list, count as usize) {
            if (*device).transport_type == ibv_transport_type::IBV_TRANSPORT_IB {
                let name = CStr::from_ptr((library.ibv_get_device_name)(device));
                visit(name.to_string_lossy().into_owned(), device);
            }
        }
        (library.ibv_free_device_list)(list);
    }
}

pub(super) fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<(), CallError> {
    rustix::io::ioctl_fionbio(descriptor, true)
        .map_err(|error| CallError { action: "set up an event descriptor", source: error.into() })
}

impl Device {
    pub fn names() -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        each_device(Library::get()?, |name, _| names.push(name));
        names.sort();
        Ok(names)
    }

    pub fn open(name: &str) -> Result<Self, Error> {
        let library = Library::get()?;
        let mut opened = None;
        each_device(library, |found, device| {
            if found == name {
                // SAFETY: the device is valid while it is visited, and a context outlives the list.
                opened = Some(unsafe {
                    let context = (library.ibv_open_device)(device);
                    Owned::new(
                        "open the device under /dev/infiniband",
                        context,
                        library.ibv_close_device,
                    )
                });
            }
        });
        let opened = opened.ok_or(Error::NoDevice)?;
        opened.and_then(|context| Self::new(library, context, name)).map_err(|error| error.at(name))
    }

    fn new(
        library: &'static Library,
        context: Owned<ibv_context>,
        name: &str,
    ) -> Result<Self, CallError> {
        // SAFETY: all zeros is a valid value for the call to fill in.
        let limits = unsafe {
            let mut limits: ibv_device_attr = mem::zeroed();
            check("query the device", (library.ibv_query_device)(context.raw(), &mut limits))?;
            limits
        };
        let (port_count, max_depth) = (limits.phys_port_cnt, limits.max_qp_wr.min(limits.max_cqe));
        let (max_depth, has_multicast) = (max_depth as usize, limits.max_mcast_grp > 0);
        let device =
            Self { library, context, name: name.into(), port_count, max_depth, has_multicast };
        set_nonblocking(device.as_fd())?;
        Ok(device)
    }

    /// The caller keeps the device for longer.
    pub(super) fn allocate_domain(&self) -> Result<Owned<ibv_pd>, CallError> {
        // SAFETY: the context is open.
        unsafe {
            let raw = (self.library.ibv_alloc_pd)(self.context.raw());
            Owned::new("allocate a protection domain", raw, self.library.ibv_dealloc_pd)
        }
    }

    /// rdma-sys has wrappers for these, but they find none on a 64-bit host.
    pub(super) fn extensions(&self) -> Extensions {
        let context = self.context.raw();
        // SAFETY: a context with this mark is the end of a `verbs_context`, which has had these
        // fields since before the oldest library that we load.
        unsafe {
            if (*context).abi_compat.addr() != usize::MAX {
                return Extensions::default();
            }
            let all: *const verbs_context =
                context.wrapping_byte_sub(mem::offset_of!(verbs_context, context)).cast();
            let verbs_context { create_cq_ex, alloc_td, dealloc_td, alloc_parent_domain, .. } =
                *all;
            let verbs_context { query_device_ex, query_rt_values, .. } = *all;
            Extensions {
                create_cq_ex,
                alloc_td,
                dealloc_td,
                alloc_parent_domain,
                query_device_ex,
                query_rt_values,
            }
        }
    }

    /// The most work requests in one queue.
    pub fn max_depth(&self) -> usize {
        self.max_depth
    }

    pub fn ports(&self) -> Result<Vec<PortInfo>, CallError> {
        (1..=self.port_count).map(|number| self.port(number)).collect()
    }

    pub fn port(&self, number: u8) -> Result<PortInfo, CallError> {
        // SAFETY: all zeros is a valid value for the call to fill in.
        let port = unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            check(
                "query the port",
                (self.library.ibv_query_port)(self.context.raw(), number, &mut port),
            )?;
            port
        };
        Ok(PortInfo {
            device: self.name.clone(),
            number,
            is_active: port.state == ibv_port_state::IBV_PORT_ACTIVE,
            is_infiniband: port.link_layer != LINK_LAYER_ETHERNET,
            mtu: 128 << port.active_mtu.clamp(ibv_mtu::IBV_MTU_256, ibv_mtu::IBV_MTU_4096),
            megabits_per_s: megabits_per_s(port.active_width, port.active_speed),
            lid: port.lid,
            lmc: port.lmc,
            needs_grh: port.flags & FLAG_GRH_REQUIRED != 0,
            has_multicast: self.has_multicast,
            gids: self.gids(number, port.gid_tbl_len as usize)?,
            pkeys: (0..port.pkey_tbl_len).map(|index| self.pkey(number, index)).collect(),
        })
    }

    fn gids(&self, port: u8, table_len: usize) -> Result<Vec<Gid>, CallError> {
        let room = table_len.max(1) * usize::from(self.port_count);
        let mut entries = Vec::<ibv_gid_entry>::with_capacity(room);
        let (context, size) = (self.context.raw(), size_of::<ibv_gid_entry>());
        // SAFETY: the call fills in at most `room` entries, and says how many.
        unsafe {
            let count =
                (self.library._ibv_query_gid_table)(context, entries.as_mut_ptr(), room, 0, size);
            entries.set_len(usize::try_from(count).map_err(|_| CallError {
                action: "read the GID table",
                source: io::Error::from_raw_os_error(-count as i32),
            })?);
        }
        let networks = [Network::InfiniBand, Network::RoceV1, Network::RoceV2];
        let gid = |entry: &ibv_gid_entry| {
            Some(Gid {
                index: entry.gid_index.try_into().ok()?,
                network: *networks.get(entry.gid_type as usize)?,
                // SAFETY: every view of the union is plain bytes.
                address: unsafe { entry.gid.raw }.into(),
            })
        };
        Ok(entries.iter().filter(|entry| entry.port_num == port.into()).filter_map(gid).collect())
    }

    /// Zero, which is no partition, if the entry cannot be read.
    fn pkey(&self, port: u8, index: u16) -> u16 {
        let mut pkey = 0;
        // SAFETY: the call writes one number.
        unsafe { (self.library.ibv_query_pkey)(self.context.raw(), port, index.into(), &mut pkey) };
        u16::from_be(pkey)
    }

    pub fn next_event(&self) -> Option<AsyncEvent> {
        use ibv_event_type::*;
        let of_pairs = [IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR];
        // SAFETY: all zeros is a valid value for the call to fill in, and any bits are a number.
        // Destroying an object waits until its events are acknowledged.
        let (kind, port, pair) = unsafe {
            let mut event: RawEvent = mem::zeroed();
            if (self.library.ibv_get_async_event)(self.context.raw(), &mut event) != 0 {
                // A device that has been removed stays readable, with an error.
                let is_gone = io::Error::last_os_error().raw_os_error() == Some(libc::EIO);
                return is_gone.then_some(AsyncEvent::Fatal);
            }
            let names_pair = of_pairs.map(|it| it as u32).contains(&event.kind);
            let pair = names_pair.then(|| (*event.element.qp).qp_num);
            (self.library.ibv_ack_async_event)(&mut event);
            (event.kind, event.element.port_num as u8, pair)
        };
        let is = |kinds: &[ibv_event_type]| kinds.iter().any(|&known| known as u32 == kind);
        Some(if is(&[IBV_EVENT_PORT_ACTIVE]) {
            AsyncEvent::PortUp(port)
        } else if is(&[IBV_EVENT_PORT_ERR]) {
            AsyncEvent::PortDown(port)
        } else if is(&[IBV_EVENT_LID_CHANGE, IBV_EVENT_GID_CHANGE, IBV_EVENT_PKEY_CHANGE])
            || is(&[IBV_EVENT_SM_CHANGE, IBV_EVENT_CLIENT_REREGISTER])
        {
            AsyncEvent::PortChanged(port)
        } else if let Some(number) = pair {
            AsyncEvent::QueueFailed(number)
        } else if is(&[IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR]) {
            AsyncEvent::Fatal
        } else {
            AsyncEvent::Other
        })
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw()).async_fd) }
    }
}

/// Both arguments have one bit set, which indexes a table of the specification's.
fn megabits_per_s(width: u8, speed: u8) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const PER_LANE: [u32; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let look_up =
        |table: &[u32], bit: u8| table.get(bit.trailing_zeros() as usize).map_or(0, |&n| n);
    look_up(&LANES, width) * look_up(&PER_LANE, speed)
}
