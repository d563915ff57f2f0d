//! Giving a worker's UDP ports the way of AF_XDP. The worker has one queue of each interface, which a
//! [`Lease`] holds in this process if it has the privileges, and otherwise in the [helper](serve).

mod attachment;
mod follower;
mod groups;
mod helper;
mod lease;
mod netlink;
mod program;
mod steering;
mod sys;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

pub use helper::serve;
use spinwire_dataplane::link::xdp::{self, Queue, Redirected, Shared};
use spinwire_dataplane::link::{LinkKind, Port, udp};

use self::follower::{Follower, Origin};
use self::helper::Client;
use self::lease::{Lease, Terms, Wanted};
use self::netlink::Netlink;
use super::Context;
use crate::Error;
use crate::fork::ClosedOnFork;
use crate::settings::Values;
use crate::sync::lock;

/// Where the helper listens, unless `xdp_helper` says otherwise.
pub const HELPER: &str = "/run/spinwire-xdp/socket";

/// Why a queue or a port cannot be had.
enum Refusal {
    /// The helper may be able to.
    Unprivileged(String),
    Other(String),
}

impl Refusal {
    fn failed(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => Self::Unprivileged(format!(
                "it takes CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF to {action}"
            )),
            Some(libc::EMFILE) => {
                Self::Other(format!("cannot {action}: {error}; raise `ulimit -n`"))
            }
            Some(libc::ENODEV) => {
                Self::Other(format!("cannot {action}: {error}; `ip link` lists the interfaces"))
            }
            _ => Self::Other(format!(
                "cannot {action}: {error}; it takes Linux 6.4 with CONFIG_XDP_SOCKETS and CONFIG_BPF_SYSCALL, or else use the udp link"
            )),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Unprivileged(text) | Self::Other(text)) = self;
        formatter.write_str(text)
    }
}

enum Broker {
    Own(Box<Lease>),
    Helper(Client),
}

impl Broker {
    /// The helper does this by itself.
    fn review(&mut self) {
        if let Self::Own(lease) = self {
            lease.review();
        }
    }
}

/// Dropping it gives a port's datagrams back to its socket.
struct Claim {
    _closed_on_fork: ClosedOnFork,
    broker: Arc<Mutex<Broker>>,
    port: u8,
}

impl Drop for Claim {
    fn drop(&mut self) {
        match &mut *lock(&self.broker) {
            Broker::Own(lease) => lease.release(self.port.into()),
            Broker::Helper(client) => client.release(self.port),
        }
    }
}

struct Leased {
    _closed_on_fork: ClosedOnFork,
    device: String,
    terms: Terms,
    queue: Arc<Queue>,
    broker: Arc<Mutex<Broker>>,
}

/// One worker's queues.
#[derive(Default)]
pub struct Queues(Mutex<Vec<Leased>>);

/// Where a port is, and how it sends.
pub struct Place<'a> {
    pub device: &'a str,
    /// The device's address that the port receives at, or its group.
    pub ip: IpAddr,
    /// Its number on a shared port, or zero.
    pub steering: u8,
    pub publishes: bool,
}

/// What the control thread keeps of a port that has the faster way.
pub struct Bypass {
    shared: Arc<Shared>,
    /// What it has been given, for people.
    pub detail: String,
    _follower: Follower,
}

impl Bypass {
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.arrivals.as_fd()
    }
}

fn lease(device: &str, values: &Values) -> Result<Leased, Refusal> {
    let (broker, terms, [socket, memory]) = match Lease::open(device, values.xdp_mode) {
        Ok((lease, terms, files)) => (Broker::Own(lease.into()), terms, files),
        Err(Refusal::Unprivileged(cause)) => {
            let path = values.xdp_helper.as_deref().unwrap_or(HELPER.as_ref());
            let client = Client::connect(path).map_err(|error| {
                Refusal::Other(format!(
                    "{cause}, and no helper can be reached at {} ({error}); run as root, or start `spinwire xdp-helper \
                     --device {device}` and join its group",
                    path.display()
                ))
            })?;
            let (terms, files) = client.open(device)?;
            (Broker::Helper(client), terms, files)
        }
        Err(other) => return Err(other),
    };
    let queue = Queue::new(terms.layout(), socket, &memory)
        .map_err(Refusal::failed("map a queue's rings"))?;
    let _closed_on_fork = ClosedOnFork::new([queue.socket().as_fd()].into_iter());
    Ok(Leased {
        _closed_on_fork,
        device: device.into(),
        terms,
        queue,
        broker: Arc::new(Mutex::new(broker)),
    })
}

/// Gives a UDP port the faster way, if the settings ask for it and its queue has room for another.
pub fn bypass(
    port: Port,
    udp: &udp::Handle,
    place: Place,
    context: &Context<'_>,
) -> Result<(Port, Option<Bypass>), Error> {
    if context.values.link != Some(LinkKind::Xdp) {
        return Ok((port, None));
    }
    let mut all = lock(&context.queues.0);
    let open = || {
        let leased = match all.iter().position(|it| it.device == place.device) {
            Some(known) => &all[known],
            None => all.push_mut(lease(place.device, context.values)?),
        };
        leased.open(port, udp, &place, context)
    };
    open().map_err(|refusal| Error::LinkUnavailable {
        link: LinkKind::Xdp,
        reason: refusal.to_string(),
    })
}

impl Leased {
    fn open(
        &self,
        port: Port,
        udp: &udp::Handle,
        place: &Place,
        context: &Context<'_>,
    ) -> Result<(Port, Option<Bypass>), Refusal> {
        let (failed, device) = (Refusal::failed("set up an AF_XDP port"), &self.device);
        let (wanted, copy) = (
            Wanted {
                ip: place.ip,
                steering: place.steering,
                timestamps: port.capabilities.has_timestamps,
            },
            || udp.as_fd().try_clone_to_owned(),
        );
        let claimed = match &mut *lock(&self.broker) {
            Broker::Own(lease) => lease.claim(copy().map_err(&failed)?, wanted)?,
            Broker::Helper(client) => client.claim(udp.as_fd(), wanted)?,
        };
        let Some((claimed, socket)) = claimed else {
            let most = program::PORTS;
            context.notices.add(format!("a worker has at most {most} ports on {device} with AF_XDP, so further groups go through sockets"));
            return Ok((port, None));
        };
        let _closed_on_fork = ClosedOnFork::new([socket.as_fd()].into_iter());
        let claim =
            Box::new(Claim { _closed_on_fork, broker: self.broker.clone(), port: claimed.port });
        let (local, bound) =
            (SocketAddr::new(place.ip, udp.local_address.port()), udp.local_address.ip());
        let open = || {
            let (netlink, shared) = (Netlink::open()?, Shared::new(udp)?);
            let link = netlink.link_named(device)?;
            let carrier = netlink.link(link.vlan.map_or(link.index, |it| it.1))?;
            claimed
                .unsteered
                .iter()
                .for_each(|why| context.notices.add(self.unsteered(&carrier.name, local, why)));
            let origin = Origin {
                interface: link.index,
                local,
                is_bound: [
                    !bound.is_unspecified() && !bound.is_multicast(),
                    socket2::SockRef::from(udp).device()?.is_some(),
                ],
                traffic_class: context.values.traffic_class.unwrap_or(0),
                multicast_ttl: place.publishes.then_some(context.values.multicast_ttl),
            };
            let _follower = Follower::start(origin, &shared, self.broker.clone(), copy()?)?;
            let port = xdp::open(
                port,
                (&self.queue, Redirected { socket, claim }),
                &shared,
                context.counters,
            )?;
            Ok((
                port,
                Some(Bypass { shared, detail: self.describe(carrier.is_generic), _follower }),
            ))
        };
        open().map_err(failed)
    }

    fn describe(&self, is_generic: bool) -> String {
        let Terms { queue, queues, is_zero_copy, busy_polls, .. } = self.terms;
        let mode = if is_generic { "generic" } else { "native" };
        let copies = if is_zero_copy { "zero copy" } else { "with a copy" };
        let polls = if busy_polls { "busy polling" } else { "by interrupt" };
        let through = if matches!(*lock(&self.broker), Broker::Helper(_)) {
            ", through the helper"
        } else {
            ""
        };
        format!("queue {queue} of {queues}, {mode} mode, {copies}, {polls}{through}")
    }

    fn unsteered(&self, carrier: &str, to: SocketAddr, why: &str) -> String {
        let (flow, ip, port, queue) =
            (if to.is_ipv4() { "udp4" } else { "udp6" }, to.ip(), to.port(), self.terms.queue);
        format!(
            "{carrier} does not steer port {port} to queue {queue} ({why}), so packets on its other queues go through the \
             socket; as root, let it with `ethtool -K {carrier} ntuple on`, or fix the port with port_range and run `ethtool -N \
             {carrier} flow-type {flow} dst-ip {ip} dst-port {port} action {queue}`, or for one worker `ethtool -L {carrier} combined 1`"
        )
    }
}
