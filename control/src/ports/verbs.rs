//! Verbs ports: one for each worker on each RDMA port.

use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use spinwire_dataplane::base::Counters;
use spinwire_dataplane::link::group::{Feed, Role};
use spinwire_dataplane::link::verbs::{self, Adapter, DataPath, Event, Network};
use spinwire_dataplane::link::{Destination, LinkKind, Port};

use super::paths::{Paths, Remote};
use super::rdma::{Choice, Skipped};
use super::{
    Context, Device, DeviceNews, JobGuard, NetworkPort, Obstacle, Opened, Repairs, Resolved,
};
use crate::PortInfo;
use crate::address::WorkerId;
use crate::notices::Notices;
use crate::protocol::Path;
use crate::protocol::message::LinkCode;
use crate::settings::Values;

impl From<verbs::Error> for Obstacle {
    fn from(error: verbs::Error) -> Self {
        Self { is_mistake: matches!(error, verbs::Error::Setting(_)), reason: error.to_string() }
    }
}

/// The ports in `named`, or else those of the fastest class that has any that work.
pub fn open_devices(
    values: &Values,
    named: Vec<String>,
    notices: &Notices,
) -> Result<Choice, Obstacle> {
    let selection = verbs::Selection { include: named, exclude: values.exclude_device.clone() };
    let is_named = !selection.include.is_empty();
    let ports = verbs::survey()?;
    let ports = verbs::select(&ports, &selection)?;
    let (mut devices, mut skipped) = (Vec::new(), Vec::new());
    for class in ports.chunk_by(|one, other| is_named || one.class() == other.class()) {
        // A slower network must not stand in for one whose settings are wrong.
        let is_settled =
            !devices.is_empty() || skipped.iter().any(|(_, it): &Skipped| it.is_mistake);
        for port in class {
            let unwanted =
                |reason: &str| Err(Obstacle { reason: reason.into(), is_mistake: false });
            let opened = if is_settled {
                unwanted(
                    "a faster port, or one of InfiniBand, is preferred; name it in device to use it",
                )
            } else if devices.len() == values.max_ports {
                unwanted("they are past max_ports")
            } else {
                match open_device(port, values, notices) {
                    Err(obstacle) if is_named => return Err(obstacle),
                    opened => opened,
                }
            };
            match opened {
                Ok(device) => devices.push(device),
                Err(obstacle) => skipped.push((port.to_string(), obstacle)),
            }
        }
    }
    Ok((devices, skipped))
}

fn open_device(
    port: &verbs::PortInfo,
    values: &Values,
    notices: &Notices,
) -> Result<Arc<dyn Device>, Obstacle> {
    let options = verbs::Options {
        pkey: values.pkey,
        qkey: values.qkey,
        gid_index: values.gid_index,
        send_queues: values.send_queues,
        send_depth: values.send_depth,
        receive_depth: values.receive_depth,
        direct: values.mlx5_direct,
        timestamps: values.timestamps,
        memory: values.memory(),
        ..verbs::Options::default()
    };
    let adapter = Adapter::open(port, &options)?;
    let paths = Arc::new(Paths::open(adapter.clone(), port, values, notices)?);
    let (has_multicast, has_opened_port) = (port.has_multicast, AtomicBool::new(false));
    Ok(Arc::new(VerbsDevice { adapter, paths, has_multicast, has_opened_port }))
}

struct VerbsDevice {
    adapter: Arc<Adapter>,
    paths: Arc<Paths>,
    has_multicast: bool,
    has_opened_port: AtomicBool,
}

impl VerbsDevice {
    fn open(&self, context: &Context<'_>) -> Result<(Port, verbs::Handle), verbs::Error> {
        let opened = self.adapter.open_port(context.pool, context.counters.clone());
        opened.inspect(|(port, _)| {
            self.has_opened_port.store(true, Relaxed);
            if context.values.timestamps && !port.capabilities.has_timestamps {
                context.notices.add(format!(
                    "RDMA port {} gives no timestamps, so its messages have no time of arrival; \
                     use the udp link for those, or unset timestamps",
                    self.adapter.name()
                ));
            }
        })
    }
}

impl Device for VerbsDevice {
    fn name(&self) -> &str {
        self.adapter.name()
    }

    fn open_port(&self, context: &Context<'_>) -> Result<Opened, Obstacle> {
        let (port, handle) = self.open(context)?;
        let is_worth_saying = match (context.values.huge_pages, context.pool.region().is_huge()) {
            // The pool has had its notice, or the user wants no huge pages.
            (Some(true), false) | (Some(false), _) => false,
            (_, pool_is_huge) => !(pool_is_huge && handle.has_huge_pages),
        };
        if is_worth_saying {
            context.notices.add(
                "there are too few huge pages for the verbs buffers, so ordinary pages are used; \
                 raise vm.nr_hugepages, or set huge_pages to false"
                    .into(),
            );
        }
        if let DataPath::Libibverbs(Some(reason)) = &handle.data_path {
            let name = self.name();
            context.notices.add(format!("RDMA port {name} goes through libibverbs: {reason}"));
        }
        Ok((port, Box::new(VerbsPort { handle, paths: self.paths.clone() })))
    }

    fn has_opened_port(&self) -> bool {
        self.has_opened_port.load(Relaxed)
    }

    fn join(
        &self,
        group: SocketAddrV4,
        role: Role,
        context: &Context<'_>,
    ) -> Result<Feed, Obstacle> {
        // A publisher could send, but subscribers with the same adapter would not be there.
        if !self.has_multicast {
            let reason = "the adapter has no UD multicast; name a network interface in device, or \
                          set link to udp";
            return Err(Obstacle { reason: reason.into(), is_mistake: false });
        }
        let refuse = |error: verbs::Error| Obstacle {
            reason: error.to_string(),
            is_mistake: self.has_opened_port(),
        };
        let opened = self.open(context).map_err(refuse)?;
        super::verbs_groups::join(opened, &self.paths, *group.ip(), role, context)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.adapter.as_fd()
    }

    fn take_events(&self, notices: &Notices) -> DeviceNews {
        let events = self.adapter.events();
        for event in &events {
            let text = match event {
                Event::Down => "went down; its traffic waits, or moves to another rail",
                Event::Readdressed => {
                    "has a new address; its connections may have to be made again"
                }
                Event::Lost => "has failed for good; see `dmesg`, and start a new node",
                Event::Up | Event::QueueFailed | Event::SubnetChanged => continue,
            };
            notices.add(format!("RDMA port {} {text}", self.name()));
        }
        if events.contains(&Event::SubnetChanged) {
            self.paths.on_subnet_change();
        }
        match events.last() {
            None => DeviceNews::None,
            Some(Event::Lost) => DeviceNews::Lost,
            Some(_) => DeviceNews::Disturbed,
        }
    }

    fn tidy(&self, counters: &Counters) {
        self.paths.count(counters);
        self.adapter.sweep(Instant::now());
    }

    fn repairs(&self, notices: &Notices) -> Repairs {
        if self.adapter.take_replaced() {
            notices.add(format!(
                "RDMA port {} has replaced a queue pair that could not be restarted; its \
                 connections may have to be made again",
                self.name()
            ));
        }
        let stale = self.adapter.has_stale_destinations().then(|| self.adapter.clone());
        Repairs {
            needs_workers: self.adapter.awaits_repair(),
            task: stale.map(|adapter| Box::new(move || adapter.renew_destinations()) as _),
        }
    }
}

struct VerbsPort {
    handle: verbs::Handle,
    paths: Arc<Paths>,
}

impl VerbsPort {
    /// The peer's port, and the largest datagram to it.
    fn locate(&self, theirs: &[u8]) -> Result<(Remote, usize), String> {
        let remote = Remote::from_bytes(theirs).ok_or("the peer's address is malformed")?;
        self.handle.endpoint().reach(&remote.endpoint).map(|mtu| (remote, mtu))
    }
}

impl NetworkPort for VerbsPort {
    fn link(&self) -> LinkCode {
        LinkCode::VERBS
    }

    fn address(&self, _: Path, _: Option<&Destination>) -> Vec<u8> {
        self.paths.address(self.handle.endpoint())
    }

    fn new_address(&self) -> Option<Vec<u8>> {
        self.paths.has_moved().then(|| self.paths.address(self.handle.endpoint()))
    }

    fn follow_move(&self, theirs: &[u8]) {
        if self.handle.endpoint().network == Network::InfiniBand {
            self.locate(theirs).iter().for_each(|(remote, _)| self.paths.follow_move(remote));
        }
    }

    /// On RoCE, the longer two addresses agree, the likelier that they share a network.
    fn affinity(&self, theirs: &[u8], _: Path) -> Result<u8, String> {
        let (local, (remote, _)) = (self.handle.endpoint(), self.locate(theirs)?);
        let shared_bits =
            (local.gid.to_bits() ^ remote.endpoint.gid.to_bits()).leading_zeros() as u8;
        Ok(if local.network == Network::InfiniBand { u8::MAX } else { shared_bits })
    }

    fn look_up(&self, theirs: &[u8], guard: &JobGuard) {
        self.locate(theirs).iter().for_each(|(remote, _)| self.paths.look_up(remote, guard));
    }

    fn resolve(&self, theirs: &[u8], _: Path) -> Result<Resolved, String> {
        let (adapter, (remote, mtu)) = (self.handle.adapter(), self.locate(theirs)?);
        let (destination, limit) = self.paths.resolve(&remote)?;
        let mtu = limit.map_or(mtu, |limit| mtu.min(limit.into()));
        let description =
            format!("from {} on {} to {}", self.handle.endpoint(), adapter.name(), remote.endpoint);
        let [ours, theirs] =
            [self.handle.endpoint(), remote.endpoint].map(|it| it.gid.to_bits() >> 64);
        let is_private = remote.endpoint.network == Network::InfiniBand && ours == theirs;
        Ok(Resolved { destination: Destination::Verbs(destination), mtu, is_private, description })
    }

    fn may_block(&self) -> bool {
        self.handle.endpoint().network != Network::InfiniBand
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    fn info(&self, worker: WorkerId) -> PortInfo {
        let (adapter, endpoint) = (self.handle.adapter(), self.handle.endpoint());
        PortInfo {
            worker,
            link: LinkKind::Verbs,
            device: Some(adapter.name().into()),
            address: format!("queue pair {} at {endpoint}", endpoint.queue_pair),
            detail: format!("MTU {}; {}", endpoint.mtu, adapter.gid()),
            data_path: Some(self.handle.data_path.to_string()),
        }
    }
}
