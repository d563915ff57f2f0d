//! How a verbs port comes by the path to each destination, and to each group.

use std::net::Ipv4Addr;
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
    fn path(self, record: Option<&Record>) -> Path {
        let Self { service_level, source_path_bits, traffic_class } = self;
        Path {
            service_level: service_level.or(record.map(|it| it.service_level)).unwrap_or(0),
            static_rate: record.and_then(|record| record.rate).unwrap_or(0),
            source_path_bits,
            traffic_class,
        }
    }
}

fn question(remote: &Endpoint) -> Question {
    Question::Path(Port { gid: Some(remote.gid), lid: Some(remote.lid) })
}

/// Takes a record that has changed to the traffic that uses it.
fn follow(
    adapter: &Adapter,
    rules: Rules,
    question: Question,
    outcome: &Outcome,
) -> Result<(), String> {
    let record = outcome.as_ref()?;
    let (Question::Path(Port { gid: Some(gid), .. }) | Question::Join(Group { gid, .. })) =
        question
    else {
        return Ok(());
    };
    adapter.redirect(gid, record.lid, rules.path(Some(record))).map_err(|error| error.to_string())
}

impl Paths {
    pub fn open(
        adapter: Arc<Adapter>,
        port: &PortInfo,
        values: &Values,
        notices: &Notices,
    ) -> Result<Self, Obstacle> {
        let Values { service_level, source_path_bits, traffic_class, .. } = *values;
        let rules = Rules { service_level, source_path_bits, traffic_class };
        adapter.check(rules.path(None))?;
        let Endpoint { network: Network::InfiniBand, lid, gid, pkey, .. } = adapter.endpoint()
        else {
            return Ok(Self { adapter, rules, client: None });
        };
        let local = LocalPort { device: port.device.clone(), number: port.number, lid, gid, pkey };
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
        Ok(Self { adapter, rules, client: Some(Arc::new(client)) })
    }

    fn asked(&self) -> Option<&Client> {
        self.client.as_deref().filter(|_| self.rules.service_level.is_none())
    }

    /// Keeps `guard` until [`Self::resolve`] has what it needs.
    pub fn look_up(&self, remote: &Endpoint, guard: &JobGuard) {
        let (Some(client), guard) = (self.asked(), guard.clone()) else { return };
        client.ask(question(remote), move |_| drop(guard));
    }

    /// The same as [`Self::look_up`], for a thread that may block.
    pub fn wait_for(&self, remote: &Endpoint) -> Result<(), String> {
        self.asked().map_or(Ok(()), |client| client.wait_for(question(remote)).map(drop))
    }

    pub fn path(&self, record: Option<&Record>) -> Path {
        self.rules.path(record)
    }

    /// A destination, and the largest datagram that the path to it takes, if it has a limit.
    pub fn resolve(&self, remote: &Endpoint) -> Result<(Destination, Option<u16>), String> {
        let record = self.asked().map(|client| client.latest(question(remote))).transpose()?;
        let located = Endpoint { lid: record.map_or(remote.lid, |it| it.lid), ..*remote };
        let made = self.adapter.resolve(&located, self.path(record.as_ref()));
        let made = made.map_err(|error| error.to_string())?;
        record.map_or(Ok(()), |record| self.catch_up(question(remote), record))?;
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

    pub fn on_subnet_change(&self) {
        let (Some(client), Endpoint { lid, gid, pkey, .. }) =
            (&self.client, self.adapter.endpoint())
        else {
            return;
        };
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
