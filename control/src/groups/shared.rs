//! The UDP sockets that a worker's publishers and subscribers share, once they are more than a few.
//!
//! Publishers share one on each rail, and a report finds its own by the epoch. Subscribers share those of
//! their groups' port, and a datagram finds its own by the address that it was sent to. The worker reads
//! them all through one epoll set.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use socket2::Socket;
use spinwire_dataplane::base::{MAX_PACKET, Stamp};
use spinwire_dataplane::link::group::{Received, Role, SharedPorts};
use spinwire_dataplane::link::shm::Doorbell;
use spinwire_dataplane::link::{Capabilities, udp};
use spinwire_dataplane::wire::group::Header;

use super::handle::GroupHandle;
use super::rails::{self, Rail, cannot_join, unspecified};
use crate::Error;
use crate::ports::interfaces::Interface;
use crate::protocol::File;
use crate::sync::lock;

/// So many of a worker's publishers, and as many of its subscribers, have ports of their own. Those are
/// quicker, and take a megabyte each.
const SEATS: usize = 4;
/// The groups that Linux lets one socket join by default.
const MOST_GROUPS: usize = 20;
/// Sockets read in one poll, and the datagrams taken from them together.
const SOCKETS: usize = 8;
const BATCH: usize = 256;
/// Listing the interfaces takes longer than all the rest of opening an end, so a list is kept this long.
const LIST_LIFETIME: Duration = Duration::from_millis(200);

/// What one worker has of this.
#[derive(Default)]
pub struct Sharing {
    seats: [Arc<()>; 2],
    pub(super) sockets: OnceLock<Arc<SharedSockets>>,
    /// What the control thread has told, so that only the first end waits for it.
    pub(crate) lent: OnceLock<(Doorbell, File, Arc<OwnedFd>)>,
    pub(super) is_listening: AtomicBool,
}

impl Sharing {
    /// The right to ports of one's own, for as long as it is held.
    pub(super) fn seat(&self, role: Role) -> Option<Arc<()>> {
        let seats = &self.seats[role as usize];
        (Arc::strong_count(seats) <= SEATS).then(|| seats.clone())
    }
}

/// What tells whom a datagram is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Selector {
    Epoch(u64),
    Group(IpAddr),
}

struct SharedSocket {
    socket: Arc<Socket>,
    capabilities: Capabilities,
    rail: Rail,
    /// What subscribers have bound it to. Publishers' have the port 0 here.
    address: SocketAddr,
    /// The id and the feed of each that uses it.
    ends: BTreeMap<Selector, (u64, usize)>,
}

pub struct SharedSockets {
    pub woken: Arc<SegQueue<u64>>,
    epoll: OwnedFd,
    /// Keeps the set's entry at the control thread.
    handle: GroupHandle,
    /// By descriptor. Only the opening and closing of an end contend with the worker.
    sockets: Mutex<BTreeMap<u64, SharedSocket>>,
    usable: Mutex<Option<(Instant, Vec<Interface>)>>,
}

/// One feed's part in a socket, which lasts until this is dropped.
pub struct Share {
    pub socket: Arc<Socket>,
    pub capabilities: Capabilities,
    all: Arc<SharedSockets>,
    selector: Selector,
}

impl SharedSockets {
    pub fn new(handle: GroupHandle) -> io::Result<Self> {
        let (epoll, woken, sockets) =
            (epoll::create(CreateFlags::CLOEXEC)?, Arc::default(), Mutex::default());
        Ok(Self { woken, epoll, handle, sockets, usable: Mutex::default() })
    }

    pub fn usable(&self) -> Vec<Interface> {
        let mut usable = lock(&self.usable);
        usable.take_if(|(listed_at, _)| listed_at.elapsed() > LIST_LIFETIME);
        usable.get_or_insert_with(|| (Instant::now(), rails::usable())).1.clone()
    }

    /// For the publisher and feed `end`. `open` makes a socket if there is none.
    pub fn publish(
        self: &Arc<Self>,
        end: (u64, usize),
        (group, rail): (SocketAddr, &Rail),
        options: &udp::Options,
        open: impl FnOnce() -> Result<Socket, Error>,
    ) -> Result<Share, Error> {
        let (address, selector) = ((unspecified(group), 0).into(), Selector::Epoch(end.0));
        let socket = self.find(address, rail, selector, usize::MAX);
        let socket = socket.map_or_else(|| open().map(Arc::new), Ok)?;
        let share = self.add(socket, address, rail, options, (selector, end));
        share.map_err(|error| cannot_join(group, &rail.name, error))
    }

    pub fn subscribe(
        self: &Arc<Self>,
        end: (u64, usize),
        (group, rail): (SocketAddr, &Rail),
        options: &udp::Options,
    ) -> io::Result<Share> {
        let (mut address, selector) =
            ((unspecified(group), group.port()).into(), Selector::Group(group.ip()));
        let known = self.find(address, rail, selector, MOST_GROUPS);
        let socket = match known.filter(|socket| rail.join(socket, group.ip()).is_ok()) {
            Some(socket) => socket,
            None => {
                // Another program may have the port on one of the host's own addresses.
                let socket = rail.member(address).or_else(|_| {
                    address = group;
                    rail.member(group)
                })?;
                match group {
                    SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
                    SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
                }
                rail.join(&socket, group.ip())?;
                socket.into()
            }
        };
        self.add(socket, address, rail, options, (selector, end))
    }

    fn find(
        &self,
        address: SocketAddr,
        rail: &Rail,
        selector: Selector,
        most: usize,
    ) -> Option<Arc<Socket>> {
        let has_room = |it: &SharedSocket| it.ends.len() < most && !it.ends.contains_key(&selector);
        let sockets = lock(&self.sockets);
        let found =
            sockets.values().find(|it| it.address == address && it.rail == *rail && has_room(it));
        found.map(|it| it.socket.clone())
    }

    fn add(
        self: &Arc<Self>,
        socket: Arc<Socket>,
        address: SocketAddr,
        rail: &Rail,
        options: &udp::Options,
        (selector, end): (Selector, (u64, usize)),
    ) -> io::Result<Share> {
        let (mut sockets, token) = (lock(&self.sockets), socket.as_raw_fd() as u64);
        let shared = match sockets.entry(token) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let capabilities = udp::share(&socket, options)?;
                epoll::add(&self.epoll, &socket, EventData::new_u64(token), EventFlags::IN)?;
                let (socket, rail, ends) = (socket.clone(), rail.clone(), BTreeMap::new());
                place.insert(SharedSocket { socket, capabilities, rail, address, ends })
            }
        };
        shared.ends.insert(selector, end);
        Ok(Share { socket, capabilities: shared.capabilities, all: self.clone(), selector })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let (mut sockets, token) = (lock(&self.all.sockets), self.socket.as_raw_fd() as u64);
        let Some(shared) = sockets.get_mut(&token) else { return };
        shared.ends.remove(&self.selector);
        if let Selector::Group(group) = self.selector {
            _ = shared.rail.leave(&self.socket, group);
        }
        if shared.ends.is_empty() {
            _ = epoll::delete(&self.all.epoll, &self.socket);
            sockets.remove(&token);
        }
    }
}

/// Takes a datagram. Gives its length, whom it is for unless it is junk, and any timestamp.
fn receive_one(
    socket: &Socket,
    buffer: &mut [u8],
) -> Option<(usize, Option<Selector>, Option<Stamp>)> {
    let (mut parts, mut control) = ([IoSliceMut::new(buffer)], [0_u64; 16]);
    let control = Some(zerocopy::IntoBytes::as_mut_bytes(&mut control[..]));
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, control, MsgFlags::empty()).ok()?;
    let (mut group, mut stamp) = (None, None);
    message.cmsgs().into_iter().flatten().for_each(|it| match it {
        ControlMessageOwned::Ipv4PacketInfo(it) => {
            group = Some(it.ipi_addr.s_addr.to_ne_bytes().into())
        }
        ControlMessageOwned::Ipv6PacketInfo(it) => group = Some(it.ipi6_addr.s6_addr.into()),
        ControlMessageOwned::ScmTimestampsns(it) => {
            stamp = Some(udp::kernel_stamp(it.system.tv_sec(), it.system.tv_nsec()));
        }
        _ => {}
    });
    let len = message.bytes;
    let epoch = || Header::parse(&buffer[..len]).map(|(header, _)| Selector::Epoch(header.epoch()));
    Some((len, group.map(Selector::Group).or_else(epoch), stamp))
}

impl SharedPorts for SharedSockets {
    fn receive(&self, deliver: &mut dyn FnMut(u64, Received)) -> usize {
        let (sockets, mut space) = (lock(&self.sockets), [MaybeUninit::uninit(); SOCKETS]);
        let ready = (!sockets.is_empty())
            .then(|| epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())));
        let Some(Ok((events @ [_, ..], _))) = ready else { return 0 };
        let (mut buffer, mut count) = ([0; MAX_PACKET], 0);
        for shared in events.iter().filter_map(|event| sockets.get(&event.data.u64())) {
            for _ in 0..BATCH / events.len() {
                let Some((len, selector, stamp)) = receive_one(&shared.socket, &mut buffer) else {
                    break;
                };
                if let Some(&(id, feed)) = selector.and_then(|it| shared.ends.get(&it)) {
                    deliver(id, Received { feed, datagram: &mut buffer[..len], stamp });
                }
                count += 1;
            }
        }
        count
    }

    fn next_woken(&self) -> Option<u64> {
        self.woken.pop()
    }

    fn watch(&self) {
        self.handle.registration.watch_feed(self.epoll.as_fd());
    }
}
