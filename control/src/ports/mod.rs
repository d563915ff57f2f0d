//! A worker's ports as the control thread knows them, and making links of them.
//!
//! Each kind of link has one file here. One that carries datagrams implements [`NetworkPort`] and
//! is opened in [`Ports::open`]; pairing rails and agreeing on terms is common to them all.

pub mod interfaces;
#[cfg(feature = "verbs")]
mod paths;
mod rails;
mod rdma;
pub mod routes;
mod shared;
mod shm;
mod sys;
pub mod udp;
#[cfg(feature = "verbs")]
mod verbs;
#[cfg(feature = "verbs")]
mod verbs_groups;
pub mod xdp;

use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use rdma::Rdma;
pub use shared::SharedPort;
use spinwire_dataplane::base::{Counters, Pool};
use spinwire_dataplane::link::group::{Feed, Role};
use spinwire_dataplane::link::shm::Doorbell;
use spinwire_dataplane::link::{Destination, LinkKind, Port};

use crate::address::WorkerId;
use crate::notices::Notices;
use crate::protocol::message::{Endpoint, LinkCode};
use crate::protocol::{File, Job, Offers, Path, Prepared};
use crate::settings::Values;
use crate::text::list;
use crate::{Error, PortInfo};

/// The control thread's view of one of a worker's ports.
pub trait NetworkPort: Send + Sync {
    fn link(&self) -> LinkCode;

    /// The port's address as a peer that is heard on `path` should know it, which in a proposal is the
    /// one at `to`. It is at most `LONGEST_ENDPOINT` bytes long, and only this link reads it.
    fn address(&self, path: Path, to: Option<&Destination>) -> Vec<u8>;

    /// Whether it is for connections by key, or for those by address.
    fn serves(&self, _by_key: bool) -> bool {
        true
    }

    /// Whether it is offered to one who has `dialled` that address of this host. With none, whether it calls.
    fn is_offered(&self, _dialled: Option<IpAddr>) -> bool {
        true
    }

    /// Whether the peer's port at `theirs` is the one that it listens on.
    fn is_listening_port(&self, _theirs: &[u8]) -> bool {
        false
    }

    /// What the ids of its connections must hold, if it shares the port that the node listens on.
    fn steering(&self) -> Option<u8> {
        None
    }

    /// The address of this host that it would send to `remote` from.
    fn source_ip(&self, _remote: SocketAddr) -> Option<IpAddr> {
        None
    }

    /// The port's address, if peers may know it by an earlier one.
    fn new_address(&self) -> Option<Vec<u8>> {
        None
    }

    /// Takes a peer's `new_address` to the traffic that goes there.
    fn follow_move(&self, _theirs: &[u8]) {}

    /// How well this port suits the peer's port at `theirs`, which is unchecked input. Higher is
    /// better. The error says why it cannot reach that port at all.
    fn affinity(&self, theirs: &[u8], path: Path) -> Result<u8, String>;

    /// Starts to find out what `resolve` must know of `theirs`, and keeps `guard` until it has.
    fn look_up(&self, _theirs: &[u8], _hold: &JobGuard) {}

    /// Makes all that a send to `theirs` needs.
    fn resolve(&self, theirs: &[u8], path: Path) -> Result<Resolved, String>;

    /// The same for a port that is down now, if the link can, so that its rail is taken up later.
    fn resolve_ahead(&self, _theirs: &[u8], _path: Path) -> Option<Resolved> {
        None
    }

    /// The control thread calls this about twice a second.
    fn tidy(&self) {}

    /// Whether `resolve` can take long, and so belongs on a helper thread.
    fn may_block(&self) -> bool;

    /// Readable when a datagram arrives after the worker has armed the port.
    fn descriptor(&self) -> BorrowedFd<'_>;

    fn info(&self, worker: WorkerId) -> PortInfo;
}

/// Why verbs cannot be used.
pub struct Obstacle {
    pub reason: String,
    /// Whether it is an error even when another link is allowed, as a mistake in the settings is.
    pub is_mistake: bool,
}

/// A job goes on when the last of these is dropped.
pub type JobGuard = Arc<dyn Send + Sync>;

/// A port of an RDMA device, which all of a node's workers share.
pub trait Device: Send + Sync {
    /// `device:port`.
    fn name(&self) -> &str;

    fn open_port(&self, context: &Context<'_>) -> Result<Opened, Obstacle>;

    fn has_opened_port(&self) -> bool;

    /// Opens a port of its own for one publisher or subscriber of `group`, which sends from
    /// `context.pool`. It runs on the caller's thread, and may block.
    fn join(
        &self,
        group: SocketAddrV4,
        role: Role,
        context: &Context<'_>,
    ) -> Result<Feed, Obstacle>;

    /// Readable while there are events.
    fn descriptor(&self) -> BorrowedFd<'_>;

    fn take_events(&self, notices: &Notices) -> DeviceNews;

    /// Frees what connections that have ended left behind, and adds to the node's counters.
    fn tidy(&self, counters: &Counters);

    /// What earlier faults and changes have left to be done.
    fn repairs(&self, notices: &Notices) -> Repairs;
}

pub struct Repairs {
    /// Whether workers should poll their ports, to try again what has failed.
    pub needs_workers: bool,
    /// For a thread that may block.
    pub task: Option<Box<dyn FnOnce() + Send>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub enum DeviceNews {
    None,
    /// Workers should poll their ports, which restarts any queue pair that has failed.
    Disturbed,
    /// The descriptor may stay readable, but has nothing more to say.
    Lost,
}

pub struct Resolved {
    pub destination: Destination,
    /// The largest datagram that the path takes.
    pub mtu: usize,
    /// Whether no third host can see the path, or draw its traffic to itself.
    pub is_private: bool,
    /// "from … to …", for people.
    pub description: String,
}

/// What opening a worker's ports takes.
pub struct Context<'a> {
    pub values: &'a Values,
    pub counters: &'a Counters,
    pub notices: &'a Notices,
    /// For links that register it with a device.
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub pool: &'a Pool,
    pub rdma: &'a Rdma,
    pub queues: &'a xdp::Queues,
}

/// A port's two views: the worker's, and the control thread's.
pub type Opened = (Port, Box<dyn NetworkPort>);

pub struct Ports {
    values: Values,
    shm: shm::Shm,
    /// In the order of the worker's own.
    network: Vec<Box<dyn NetworkPort>>,
}

impl Ports {
    pub fn open(
        context: &Context<'_>,
        shared: Option<&SharedPort>,
    ) -> Result<(Self, Vec<Port>), Error> {
        let values = context.values;
        if values.link == Some(LinkKind::Xdp) && values.device.is_empty() {
            let reason = format!(
                "it changes an interface, so it needs one by name; set device to one of {}",
                list(interfaces::names()?.into_iter().filter(|name| name != "lo"))
            );
            return Err(Error::LinkUnavailable { link: LinkKind::Xdp, reason });
        }
        let mut opened = context.rdma.open_ports(context)?;
        // Whoever names only RDMA devices does not want UDP in their place.
        let only_rdma = context.rdma.is_demanded() && interfaces::named(values)?.is_empty();
        if values.allows(LinkKind::Udp) && !only_rdma {
            opened.extend(udp::open(context, shared)?);
        }
        opened.truncate(Doorbell::MAX_PORTS);
        let (ports, network) = opened.into_iter().unzip();
        let this = Self { values: values.clone(), shm: shm::Shm::new(values)?, network };
        this.check_devices()?;
        Ok((this, ports))
    }

    /// A device that was asked for by name is used or refused.
    fn check_devices(&self) -> Result<(), Error> {
        let is_open = |name: &str| {
            let mut devices = self.network.iter().filter_map(|port| port.info(0).device);
            devices.any(|device| rdma::answers_to(&device, name))
        };
        let mut wanted = self.values.device.iter().take(self.values.max_ports);
        match wanted.find(|name| !is_open(name)) {
            Some(name) if self.values.link != Some(LinkKind::Shm) => {
                let mut usable = interfaces::names()?;
                if self.values.allows(LinkKind::Verbs) {
                    usable.extend(rdma::active_ports());
                }
                Err(Error::UnknownDevice { name: name.clone(), usable: list(usable) })
            }
            _ => Ok(()),
        }
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.shm.doorbell
    }

    pub fn doorbell_file(&self) -> &File {
        &self.shm.doorbell_file
    }

    pub fn network(&self) -> &[Box<dyn NetworkPort>] {
        &self.network
    }

    /// For a connection that has lost its fuller description by being dormant.
    pub fn describe_link(&self, port: usize) -> String {
        let PortInfo { link, device, address, .. } = self.network[port].info(0);
        format!("{link} from {address}{}", device.map(|it| format!(" on {it}")).unwrap_or_default())
    }

    /// It names no peer, so that a pulled cable makes one notice however many there are.
    pub fn rail_notice(&self, port: usize, is_up: bool) -> String {
        let PortInfo { device, address, .. } = self.network[port].info(0);
        let place = device.unwrap_or(address);
        if is_up {
            return format!("a rail on {place} that was down is back");
        }
        format!(
            "a rail on {place} is down, so its traffic takes the others; check the cables, \
             switches and firewalls on its way"
        )
    }

    pub fn offers(&self, path: Path, by_key: bool, dialled: Option<IpAddr>) -> Offers {
        let network = self.network.iter().filter(|it| it.serves(by_key) && it.is_offered(dialled));
        let network =
            network.map(|port| Endpoint { link: port.link(), address: port.address(path, None) });
        let mut offers = Offers { endpoints: network.collect(), files: Vec::new() };
        if self.values.allows(LinkKind::Shm) {
            self.shm.offer(path, &mut offers);
        }
        offers
    }

    pub fn moved(&self) -> Vec<Endpoint> {
        let moved = self.network.iter().map(|port| (port.link(), port.new_address()));
        moved.filter_map(|(link, address)| Some(Endpoint { link, address: address? })).collect()
    }

    pub fn follow_move(&self, theirs: &Endpoint) {
        let ports = self.network.iter().filter(|port| port.link() == theirs.link);
        ports.for_each(|port| port.follow_move(&theirs.address));
    }

    pub fn look_up(&self, job: &Job, guard: &JobGuard) {
        if job.link == LinkCode::VERBS {
            rails::look_up(&self.network, job, guard);
        }
    }

    pub fn may_block(&self, job: &Job) -> bool {
        match job.link {
            LinkCode::SHM => self.shm.may_block(job),
            link => self.network.iter().any(|port| port.link() == link && port.may_block()),
        }
    }

    /// The error says why the link cannot be used.
    pub fn prepare(&self, job: &Job) -> Result<Prepared, String> {
        match job.link {
            LinkCode::SHM => self.shm.prepare(job),
            _ => rails::prepare(&self.network, &self.values, job),
        }
    }
}
