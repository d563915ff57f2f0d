//! Having the kernel ask the administrator, which any user may.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::{c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{fs, io, ptr};

use rustix::event::{PollFd, PollFlags, poll};
use socket2::SockAddr;
use zerocopy::big_endian::{U16, U64};

use crate::subnet::queries::LONGEST_WAIT;
use crate::subnet::question::{
    LocalPort, NO_PATH, Question, Record, Reply, SILENCE, Source, is_same_partition, mtu_of,
};

const AF_IB: u16 = 27;
/// Only a join in this space gives a new group the MTU and rate of IPoIB's broadcast group, which
/// all of the partition can take. In the other it would get those of its creator's port.
const PORT_SPACE_IPOIB: c_int = 0x0002;
const PORT_SPACE_UDP: c_int = 0x0111;
const ADDRESS_RESOLVED: c_int = 0;
const ROUTE_RESOLVED: c_int = 2;
const GROUP_JOINED: c_int = 12;
/// How often a query is given up for a new one, since older kernels do not repeat it. The one after
/// those is kept, so that a slow administrator's answer still counts, and newer kernels repeat it.
const RESTARTS: u8 = 3;
/// How long a query waits for a late answer after it was last asked for.
const LINGER: Duration = Duration::from_nanos(4 * LONGEST_WAIT);

#[repr(C)]
struct Channel {
    descriptor: c_int,
}

/// The start of `rdma_cm_id`.
#[repr(C)]
struct RawId {
    _objects: [*mut c_void; 4],
    _addresses: [u64; 37],
    path: *const RawPath,
}

/// The start of `ibv_sa_path_rec`.
#[repr(C)]
struct RawPath {
    _gids: [u64; 4],
    lid: U16,
    source_lid: U16,
    _global_route: [u8; 18],
    pkey: U16,
    service_level: u8,
    _mtu_selector: u8,
    mtu: u8,
    _rate_selector: u8,
    rate: u8,
}

/// The start of `rdma_cm_event`, with the parameters of a datagram service.
#[derive(Clone, Copy)]
#[repr(C)]
struct Event {
    id: *mut RawId,
    _listener: *mut RawId,
    kind: c_int,
    status: c_int,
    _private_data: [usize; 2],
    _global_route: [u64; 3],
    lid: u16,
    service_level: u8,
    _path_bits: u8,
    rate: u8,
}

/// `sockaddr_ib`.
#[repr(C, align(8))]
struct IbAddress {
    family: u16,
    pkey: U16,
    flow: u32,
    gid: [u8; 16],
    service_id: U64,
    service_mask: u64,
    scope: u64,
}

library! {
    "librdmacm.so.1":
    rdma_create_event_channel() -> *mut Channel;
    rdma_destroy_event_channel(*mut Channel);
    rdma_create_id(*mut Channel, *mut *mut RawId, *mut c_void, c_int) -> c_int;
    rdma_destroy_id(*mut RawId) -> c_int;
    rdma_bind_addr(*mut RawId, *const c_void) -> c_int;
    rdma_resolve_addr(*mut RawId, *const c_void, *const c_void, c_int) -> c_int;
    rdma_resolve_route(*mut RawId, c_int) -> c_int;
    rdma_join_multicast(*mut RawId, *const c_void, *mut c_void) -> c_int;
    rdma_leave_multicast(*mut RawId, *const c_void) -> c_int;
    rdma_get_cm_event(*mut Channel, *mut *mut Event) -> c_int;
    rdma_ack_cm_event(*mut Event) -> c_int;
}

fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

enum Address {
    Ib(IbAddress),
    Ip(SockAddr),
}

impl Address {
    /// A GID that holds an IPv4 address is given as that address.
    fn new(gid: Ipv6Addr, pkey: u16, service_id: Option<u64>) -> Self {
        if let Some(ip) = gid.to_ipv4_mapped() {
            return Self::Ip(SocketAddrV4::new(ip, 0).into());
        }
        Self::Ib(IbAddress {
            family: AF_IB,
            pkey: pkey.into(),
            flow: 0,
            gid: gid.octets(),
            service_id: service_id.unwrap_or(0).into(),
            service_mask: service_id.map_or(0, |_| u64::MAX),
            scope: 0,
        })
    }

    fn as_ptr(&self) -> *const c_void {
        match self {
            Self::Ib(address) => ptr::from_ref(address).cast(),
            Self::Ip(address) => address.as_ptr().cast(),
        }
    }
}

/// One query or one membership.
struct Id {
    library: &'static Library,
    raw: *mut RawId,
    group: Option<Address>,
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and all of its events are acknowledged.
        unsafe {
            if let Some(group) = &self.group {
                (self.library.rdma_leave_multicast)(self.raw, group.as_ptr());
            }
            (self.library.rdma_destroy_id)(self.raw);
        }
    }
}

/// What the kernel is asking. It ends each with an event.
struct Try {
    id: Id,
    number: u32,
    question: Question,
    restarts: u8,
    asked_at: Instant,
}

/// Linux repeats a query after each tenth of its timeout.
fn timeout_ms(restarts: u8) -> c_int {
    let pause = if restarts == RESTARTS { Duration::from_nanos(LONGEST_WAIT) } else { LINGER };
    10 * pause.as_millis() as c_int
}

pub struct ConnectionManager {
    library: &'static Library,
    channel: *mut Channel,
    port: LocalPort,
    service_id: Option<u64>,
    /// One for each question at most.
    tries: Vec<Try>,
    members: HashMap<Ipv6Addr, Id>,
    /// Groups that were refused on IPoIB's terms, and so may exist on others.
    refused: HashSet<Ipv6Addr>,
    replies: VecDeque<(u32, Reply)>,
}

// SAFETY: librdmacm lets any thread use its objects, and only this value points to them.
unsafe impl Send for ConnectionManager {}

impl ConnectionManager {
    pub fn open(port: &LocalPort, service_id: Option<u64>) -> Result<Self, String> {
        let library = Library::get()?;
        // SAFETY: it has no preconditions.
        let channel = unsafe { (library.rdma_create_event_channel)() };
        if channel.is_null() {
            let error = io::Error::last_os_error();
            return Err(format!("/dev/infiniband/rdma_cm cannot be opened: {error}"));
        }
        let (tries, members, refused, replies) = Default::default();
        let this = Self {
            library,
            channel,
            port: port.clone(),
            service_id,
            tries,
            members,
            refused,
            replies,
        };
        rustix::io::ioctl_fionbio(this.descriptor(), true).map_err(|error| error.to_string())?;
        this.bound(port.gid, PORT_SPACE_UDP)
            .map_err(|error| format!("it cannot bind to {port}: {error}"))?;
        Ok(this)
    }

    /// The port's IPv4 address in its partition, if IPoIB gives it one. Linux takes the terms of a
    /// new group from that interface's broadcast group.
    pub fn ip_of(port: &LocalPort) -> Option<Ipv4Addr> {
        let guid = port.gid.octets()[8..].iter().map(|it| format!(":{it:02x}")).collect::<String>();
        let on_port = |interface: &if_addrs::Interface| {
            let read =
                |what| fs::read_to_string(format!("/sys/class/net/{}/{what}", interface.name));
            let pkey = crate::text::number(read("pkey").ok()?.trim())?;
            let IpAddr::V4(ip) = interface.ip() else { return None };
            let is_ours = read("address").ok()?.trim().ends_with(&guid);
            (is_ours && is_same_partition(pkey, port.pkey)).then_some(ip)
        };
        port.gid
            .to_ipv4_mapped()
            .or_else(|| if_addrs::get_if_addrs().ok()?.iter().find_map(on_port))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel).descriptor) }
    }

    fn bound(&self, to: Ipv6Addr, space: c_int) -> io::Result<Id> {
        let (library, mut raw) = (self.library, ptr::null_mut());
        // SAFETY: the channel is open, and the address outlives the call.
        unsafe {
            check((library.rdma_create_id)(self.channel, &mut raw, ptr::null_mut(), space))?;
            let id = Id { library, raw, group: None };
            check((library.rdma_bind_addr)(raw, Address::new(to, self.port.pkey, None).as_ptr()))?;
            Ok(id)
        }
    }

    fn start_path(&self, to: Ipv6Addr) -> io::Result<Id> {
        let id = self.bound(self.port.gid, PORT_SPACE_UDP)?;
        let from = Address::new(self.port.gid, self.port.pkey, None);
        let to = Address::new(to, self.port.pkey, self.service_id);
        // SAFETY: the object is alive, and the addresses outlive the call.
        check(unsafe {
            (self.library.rdma_resolve_addr)(id.raw, from.as_ptr(), to.as_ptr(), timeout_ms(0))
        })?;
        Ok(id)
    }

    fn start_join(&self, group: Ipv6Addr) -> io::Result<Id> {
        let from = Self::ip_of(&self.port).map_or(self.port.gid, |ip| ip.to_ipv6_mapped());
        let space = if self.refused.contains(&group) { PORT_SPACE_UDP } else { PORT_SPACE_IPOIB };
        let (mut id, group) = (self.bound(from, space)?, Address::new(group, self.port.pkey, None));
        // SAFETY: the object is alive, and the call copies the address.
        check(unsafe {
            (self.library.rdma_join_multicast)(id.raw, group.as_ptr(), ptr::null_mut())
        })?;
        id.group = Some(group);
        Ok(id)
    }

    fn next_event(&self) -> Option<Event> {
        let mut event = ptr::null_mut();
        // SAFETY: the channel is open, and an event is valid until it is acknowledged.
        unsafe {
            check((self.library.rdma_get_cm_event)(self.channel, &mut event)).ok()?;
            let copy = *event;
            (self.library.rdma_ack_cm_event)(event);
            Some(copy)
        }
    }

    fn take_try(&mut self, is_it: impl Fn(&Try) -> bool) -> Option<Try> {
        self.tries.iter().position(is_it).map(|place| self.tries.remove(place))
    }

    /// A membership that the kernel reports lost is made again on the port's own event.
    fn on_event(&mut self, event: Event) {
        let Some(live) = self.take_try(|it| it.id.raw == event.id) else { return };
        let Try { ref id, number, question, .. } = live;
        let reply = match (event.kind, question) {
            (ADDRESS_RESOLVED, _) => {
                let timeout = timeout_ms(live.restarts);
                // SAFETY: the object is alive.
                match check(unsafe { (self.library.rdma_resolve_route)(id.raw, timeout) }) {
                    Ok(()) => return self.tries.push(live),
                    Err(error) => setback(&error, question),
                }
            }
            // SAFETY: the object is alive, and owns the path if it has one.
            (ROUTE_RESOLVED, Question::Path(to)) => match unsafe { (*id.raw).path.as_ref() } {
                Some(path) => Reply::Granted(Record {
                    // It cannot be asked for a pair of LIDs.
                    source_lid: path.source_lid.get() | u16::from(self.port.path_bits),
                    lid: path.lid.get() | u16::from(to.path_bits),
                    service_level: path.service_level,
                    mtu: mtu_of(path.mtu),
                    rate: Some(path.rate),
                    pkey: Some(path.pkey.get()),
                }),
                None => Reply::Refused(NO_PATH.into()),
            },
            (GROUP_JOINED, Question::Join(group)) => {
                self.members.insert(group.gid, live.id);
                Reply::Granted(Record {
                    source_lid: self.port.source_lid(),
                    lid: event.lid,
                    service_level: event.service_level,
                    mtu: None,
                    rate: Some(event.rate),
                    pkey: Some(self.port.pkey),
                })
            }
            _ => setback(&io::Error::from_raw_os_error(event.status.saturating_abs()), question),
        };
        self.reply(number, question, reply);
    }

    fn reply(&mut self, number: u32, question: Question, reply: Reply) {
        if let Question::Join(group) = question
            && !self.refused.remove(&group.gid)
            && matches!(reply, Reply::Doubtful(_))
        {
            self.refused.insert(group.gid);
        }
        self.replies.push_back((number, reply));
    }
}

/// The kernel gives one error number for all of the administrator's refusals, and for its "busy".
fn setback(error: &io::Error, question: Question) -> Reply {
    match (error.raw_os_error(), question) {
        (Some(libc::ETIMEDOUT), _) => Reply::Failed(SILENCE.into()),
        (Some(libc::EINVAL), Question::Path(_)) => Reply::Doubtful(NO_PATH.into()),
        (Some(libc::EINVAL | libc::EADDRNOTAVAIL), _) => Reply::Doubtful(format!(
            "rdma_cm says: {error}; give the port an IPoIB address, and see the subnet manager's log"
        )),
        _ => Reply::Failed(format!("rdma_cm says: {error}; check the port with `ibstat`")),
    }
}

impl Source for ConnectionManager {
    fn ask(&mut self, number: u32, question: Question) {
        let asked_at = Instant::now();
        let restarts = match self.take_try(|it| it.question == question) {
            Some(live) if live.restarts == RESTARTS || matches!(question, Question::Join(_)) => {
                return self.tries.push(Try { number, asked_at, ..live });
            }
            Some(live) => live.restarts + 1,
            None => 0,
        };
        let started = match question {
            Question::Path(to) => to.gid.map(|gid| self.start_path(gid)).ok_or_else(|| {
                let remedy = "name the port by its GID, or run as a user who may use libibumad";
                Reply::Refused(format!("rdma_cm cannot ask by LID; {remedy}"))
            }),
            Question::Join(group) => Ok(self.start_join(group.gid)),
            Question::Leave(group) => {
                self.members.remove(&group.gid);
                self.tries.retain(|it| it.question != Question::Join(group));
                Err(Reply::Granted(Record::default()))
            }
        };
        match started.and_then(|started| started.map_err(|error| setback(&error, question))) {
            Ok(id) => self.tries.push(Try { id, number, question, restarts, asked_at }),
            Err(reply) => self.reply(number, question, reply),
        }
    }

    fn take_reply(&mut self, wait: Duration) -> Option<(u32, Reply)> {
        if self.replies.is_empty() {
            let mut watched = [PollFd::from_borrowed_fd(self.descriptor(), PollFlags::IN)];
            let _ = poll(&mut watched, wait.try_into().ok().as_ref());
            while let Some(event) = self.next_event() {
                self.on_event(event);
            }
            let now = Instant::now();
            self.tries.retain(|it| now - it.asked_at < LINGER);
        }
        self.replies.pop_front()
    }

    fn refresh(&mut self, port: &LocalPort) {
        self.port = port.clone();
        self.tries.clear();
    }

    fn rest(&mut self) {
        self.tries.clear();
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        self.tries.clear();
        self.members.clear();
        // SAFETY: the channel is ours, and nothing that was made on it is left.
        unsafe { (self.library.rdma_destroy_event_channel)(self.channel) };
    }
}
