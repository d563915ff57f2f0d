//! How a verbs port comes by the path to each destination, and to each group.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use spinwire_dataplane::base::{Counter, Counters};
use spinwire_dataplane::link::verbs::{Adapter, Destination, Endpoint, Network, Path, PortInfo};

use super::{JobGuard, Obstacle};
use crate::notices::Notices;
use crate::settings::Values;
use crate::subnet::{
    Client, Group, LocalPort, Membership, Options, Outcome, Port, Question, Record,
};

pub struct Paths {
    adapter: Arc<Adapter>,
    rules: Rules,
    /// RoCE has no subnet administrator.
    client: Option<Arc<Client>>,
    has_moved: AtomicBool,
}

/// A peer's port. Each end chooses which of its own LIDs is used, so both ways take one pair of
/// LIDs, as a reliable queue pair demands.
pub struct Remote {
    pub endpoint: Endpoint,
    path_bits: u8,
}

impl Remote {
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let endpoint = Endpoint::from_bytes(bytes)?;
        let path_bits = bytes.get(endpoint.to_bytes().len()).copied().unwrap_or(0);
        (path_bits < 128).then_some(Self { endpoint, path_bits })
    }

    fn question(&self) -> Question {
        let Self { endpoint: Endpoint { gid, lid, .. }, path_bits } = *self;
        Question::Path(Port { gid: Some(gid), path_bits, lid: Some(lid) })
    }
}

/// What the settings say of every path.
#[derive(Clone, Copy)]
struct Rules {
    service_level: Option<u8>,
    source_path_bits: u8,
    traffic_class: u8,
}

impl Rules {
    /// Without a record, a level that is not set is 0, which on RoCE is the default priority.
    fn path(self, record: Option<&Record>, destination_path_bits: u8) -> Path {
        let Self { service_level, source_path_bits, traffic_class } = self;
        Path {
            service_level: service_level.or(record.map(|it| it.service_level)).unwrap_or(0),
            static_rate: record.and_then(|record| record.rate).unwrap_or(0),
            source_path_bits,
            destination_path_bits,
            traffic_class,
        }
    }
}

/// The class that the host has set for a RoCE port, in NVIDIA's driver or else for rdma_cm. It
/// leads to the switches' lossless queue.
fn class_of_host(PortInfo { device, number, .. }: &PortInfo) -> Option<u8> {
    let read = |file: String, label: &str| {
        let text = fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| line.strip_prefix(label)?.trim().parse().ok())
    };
    let of_rdma_cm = format!("/sys/kernel/config/rdma_cm/{device}/ports/{number}/default_roce_tos");
    read(format!("/sys/class/infiniband/{device}/tc/{number}/traffic_class"), "Global tclass=")
        .or_else(|| read(of_rdma_cm, ""))
}

/// Takes a record that has changed to the traffic that uses it.
fn follow(
    adapter: &Adapter,
    rules: Rules,
    question: Question,
    outcome: &Outcome,
) -> Result<(), String> {
    let record = outcome.as_ref()?;
    let (gid, path_bits) = match question {
        Question::Path(Port { gid: Some(gid), path_bits, .. }) => (gid, path_bits),
        Question::Join(Group { gid, .. }) => (gid, 0),
        _ => return Ok(()),
    };
    adapter
        .redirect(gid, record.lid, rules.path(Some(record), path_bits))
        .map_err(|error| error.to_string())
}

impl Paths {
    pub fn open(
        adapter: Arc<Adapter>,
        port: &PortInfo,
        values: &Values,
        notices: &Notices,
    ) -> Result<Self, Obstacle> {
        let Values { service_level, source_path_bits, traffic_class, .. } = *values;
        let of_host = || class_of_host(port).filter(|_| !port.is_infiniband);
        let traffic_class = traffic_class.or_else(of_host).unwrap_or(0);
        let has_moved = AtomicBool::new(false);
        let rules = Rules { service_level, source_path_bits, traffic_class };
        adapter.check(rules.path(None, 0))?;
        let Endpoint { network: Network::InfiniBand, lid, gid, pkey, .. } = adapter.endpoint()
        else {
            return Ok(Self { adapter, rules, client: None, has_moved });
        };
        let (device, number) = (port.device.clone(), port.number);
        let local = LocalPort { device, number, lid, path_bits: source_path_bits, gid, pkey };
        let (followed, told) = (Arc::downgrade(&adapter), notices.clone());
        let client = Client::new(local, Options::new(values), move |question, outcome| {
            let Some(adapter) = Weak::upgrade(&followed) else { return };
            if let Err(reason) = follow(&adapter, rules, question, outcome) {
                // It names no peer, so that thousands of them make one notice.
                let cause = reason.split_once(": ").map_or(&*reason, |(_, cause)| cause);
                told.add(format!("RDMA port {} lacks a path or a group: {cause}", adapter.name()));
            }
        });
        if service_level.is_none() {
            let refuse = |error: crate::subnet::Error| error.to_string();
            let origin = client
                .origin()
                .map_err(|error| Obstacle { reason: refuse(error), is_mistake: true })?;
            if let Some(caveat) = origin.caveat(values) {
                notices.add(caveat.into());
            }
            if let Some(reason) = &client.unshared {
                notices.add(format!(
                    "each process asks for its own paths, as /dev/shm cannot share them: {reason}"
                ));
            }
        }
        client.leave_abandoned_groups();
        Ok(Self { adapter, rules, client: Some(Arc::new(client)), has_moved })
    }

    /// What a peer makes a [`Remote`] of.
    pub fn address(&self, endpoint: Endpoint) -> Vec<u8> {
        let path_bits = Some(self.rules.source_path_bits).filter(|&bits| bits != 0);
        endpoint.to_bytes().into_iter().chain(path_bits).collect()
    }

    /// Whether the port has ever had another LID, by which peers may still know it.
    pub fn has_moved(&self) -> bool {
        self.has_moved.load(Relaxed)
    }

    /// Moves all traffic for a port to the LID that it says it has now.
    pub fn follow_move(&self, remote: &Remote) {
        let Remote { endpoint: Endpoint { gid, lid, .. }, path_bits } = *remote;
        match self.asked() {
            Some(client) => client.ask(remote.question(), drop),
            // If it fails, the next heartbeat tries again.
            None => _ = self.adapter.redirect(gid, lid, self.rules.path(None, path_bits)),
        }
    }

    fn asked(&self) -> Option<&Client> {
        self.client.as_deref().filter(|_| self.rules.service_level.is_none())
    }

    /// Keeps `guard` until [`Self::resolve`] has what it needs.
    pub fn look_up(&self, remote: &Remote, guard: &JobGuard) {
        let (Some(client), guard) = (self.asked(), guard.clone()) else { return };
        client.ask(remote.question(), move |_| drop(guard));
    }

    /// The same as [`Self::look_up`], for a thread that may block.
    pub fn wait_for(&self, remote: &Remote) -> Result<(), String> {
        self.asked().map_or(Ok(()), |client| client.wait_for(remote.question()).map(drop))
    }

    pub fn path_to_group(&self, record: Option<&Record>) -> Path {
        self.rules.path(record, 0)
    }

    /// A destination, and the largest datagram that the path to it takes, if it has a limit.
    pub fn resolve(&self, remote: &Remote) -> Result<(Destination, Option<u16>), String> {
        let record = self.asked().map(|client| client.latest(remote.question())).transpose()?;
        let located =
            Endpoint { lid: record.map_or(remote.endpoint.lid, |it| it.lid), ..remote.endpoint };
        let made =
            self.adapter.resolve(&located, self.rules.path(record.as_ref(), remote.path_bits));
        let made = made.map_err(|error| error.to_string())?;
        record.map_or(Ok(()), |record| self.catch_up(remote.question(), record))?;
        Ok((made, record.and_then(|record| record.mtu)))
    }

    /// For what has just been made from `used`, and so has missed any record that came meanwhile.
    pub fn catch_up(&self, question: Question, mut used: Record) -> Result<(), String> {
        while let Some(Ok(latest)) = self.client.as_ref().map(|client| client.latest(question))
            && latest != used
        {
            follow(&self.adapter, self.rules, question, &Ok(latest))?;
            used = latest;
        }
        Ok(())
    }

    /// Joins at the administrator, if there is one. This blocks.
    pub fn join(&self, group: Ipv4Addr) -> Result<Option<(Membership, Record)>, String> {
        let Some(client) = &self.client else { return Ok(None) };
        let port = client.port();
        // A path that crosses no link shows the QoS level alone, which is what a group must have.
        let own_level =
            || client.wait_for(Question::Path(port.as_destination())).map(|it| it.service_level);
        let service_level = self.rules.service_level.map_or_else(own_level, Ok)?;
        let membership = client.membership(Group { gid: port.group_gid(group), service_level });
        let record = client.wait_for(membership.question())?;
        Ok(Some((membership, record)))
    }

    pub fn lacks_way_to_join(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.lacks_way_to_join())
    }

    pub fn on_subnet_change(&self) {
        let (Some(client), Endpoint { lid, gid, pkey, .. }) =
            (&self.client, self.adapter.endpoint())
        else {
            return;
        };
        self.has_moved.fetch_or(lid != client.port().lid, Relaxed);
        client.on_change(LocalPort { lid, gid, pkey, ..client.port() });
    }

    /// Only the control thread may write the node's counters.
    pub fn count(&self, counters: &Counters) {
        let Some(tally) = self.client.as_ref().map(|client| client.take_counts()) else { return };
        counters.add(Counter::SubnetQueries, tally.queries);
        counters.add(Counter::SubnetRetries, tally.retries);
        counters.add(Counter::SubnetAnswersShared, tally.shared);
    }
}
