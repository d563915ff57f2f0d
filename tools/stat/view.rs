//! A node with its numbers named and its rates worked out. This is the JSON that `stat` prints.

use std::collections::BTreeMap;

use serde::Serialize;
use spinwire_control::record::{self, Column, Columns, Duty, Feed, Life, Record, Wait};

use super::findings::{self, Finding};
use super::sample::Sample;

#[derive(Serialize)]
pub struct Node<'a> {
    pub pid: u32,
    /// Whether `pid` is that of another PID namespace than the reader's.
    pub foreign_pid: bool,
    pub id: &'a str,
    pub name: &'a str,
    pub job: Option<&'a str>,
    pub rank: Option<u32>,
    pub user: &'a str,
    pub release: &'a str,
    pub address: &'a str,
    pub state: Life,
    pub age_ns: u64,
    pub uptime_ns: u64,
    #[serde(flatten)]
    pub figures: Figures<'a>,
    pub findings: Vec<Finding>,
    pub notices: Vec<Repeated<'a>>,
    pub errors: Vec<Repeated<'a>>,
    pub workers: Vec<Worker<'a>>,
    pub workers_left_out: u64,
}

#[derive(Serialize)]
pub struct Repeated<'a> {
    pub text: &'a str,
    pub count: u64,
    pub last_ago_ns: u64,
}

#[derive(Serialize)]
pub struct Worker<'a> {
    pub worker: u32,
    pub state: Duty,
    pub unpolled_ns: u64,
    pub thread: Option<u32>,
    pub core: Option<u32>,
    pub core_wait_ns: Option<u64>,
    /// The part of the interval in which its thread was ready to run, and had no core.
    pub core_wait_share: Option<f64>,
    #[serde(flatten)]
    pub figures: Figures<'a>,
    pub survey_age_ns: u64,
    pub waits: &'a [Wait],
    pub links: Vec<Link<'a>>,
    pub peers: Vec<Peer<'a>>,
    pub peers_left_out: u64,
    pub feeds: &'a [Feed],
}

#[derive(Serialize)]
pub struct Link<'a> {
    pub link: &'a str,
    pub peers: u64,
    #[serde(flatten)]
    pub figures: Figures<'a>,
}

#[derive(Serialize)]
pub struct Peer<'a> {
    pub peer: &'a str,
    pub name: &'a str,
    pub link: Option<&'a str>,
    pub encrypted: Option<bool>,
    pub proven_name: Option<&'a str>,
    pub still_ns: u64,
    pub waits: &'a [Wait],
    #[serde(flatten)]
    pub figures: Figures<'a>,
}

#[derive(Serialize)]
pub struct Figures<'a> {
    #[serde(skip)]
    pub columns: &'a [Column],
    pub counters: BTreeMap<&'a str, u64>,
    /// Each second, for those that rise. Empty without two states to compare.
    pub rates: BTreeMap<&'a str, f64>,
}

impl<'a> Figures<'a> {
    /// `earlier` holds the same counters as they were `elapsed` nanoseconds before.
    fn new(
        columns: &'a [Column],
        values: &[u64],
        earlier: Option<&Vec<u64>>,
        elapsed: u64,
    ) -> Self {
        let named = || columns.iter().zip(values);
        let changes = named().zip(earlier.filter(|_| elapsed > 0).into_iter().flatten());
        let rates = changes.filter(|((column, _), _)| column.rises).map(|((column, now), then)| {
            (&*column.name, now.saturating_sub(*then) as f64 * 1e9 / elapsed as f64)
        });
        let counters = named().map(|(column, value)| (&*column.name, *value));
        Self { columns, counters: counters.collect(), rates: rates.collect() }
    }

    pub fn get(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    pub fn rate(&self, name: &str) -> Option<f64> {
        self.rates.get(name).copied()
    }

    /// Datagrams dropped for any reason.
    pub fn drops(&self) -> u64 {
        let is_drop = |name: &str| name.starts_with("dropped_") || name.ends_with("_drops");
        self.counters.iter().filter(|it| is_drop(it.0)).fold(0, |sum, it| sum.saturating_add(*it.1))
    }
}

pub fn nodes<'a>(latest: &'a Sample, earlier: Option<&Sample>) -> Vec<Node<'a>> {
    let node = |record: &'a Record| {
        let Record { about, state, life, user, age } = record;
        let before = earlier.and_then(|it| it.find(about)).filter(|_| *life == Life::Running);
        let context = Context { latest, earlier, record, before };
        let age_ns = age.as_nanos() as u64;
        let repeated = |line: &'a record::Line| Repeated {
            text: &line.text,
            count: line.count,
            last_ago_ns: state.at_ns.saturating_sub(line.last_at_ns).saturating_add(age_ns),
        };
        let counted = before.map(|before| &before.state.counters);
        let mut node = Node {
            pid: about.pid,
            foreign_pid: !latest.shares_pids_with(about),
            id: &about.id,
            name: &about.name,
            job: about.job.as_deref(),
            rank: about.rank,
            user,
            release: &about.release,
            address: &about.address,
            state: *life,
            age_ns,
            uptime_ns: state.at_ns,
            figures: Figures::new(&about.columns.node, &state.counters, counted, context.elapsed()),
            findings: Vec::new(),
            notices: state.notices.iter().map(repeated).collect(),
            errors: state.errors.iter().map(repeated).collect(),
            workers: state.workers.iter().map(|worker| context.worker(worker)).collect(),
            workers_left_out: state.workers_left_out,
        };
        node.findings = findings::of(&node);
        node
    };
    latest.records.iter().map(node).collect()
}

/// One node in two samples.
struct Context<'a, 'b> {
    latest: &'a Sample,
    earlier: Option<&'b Sample>,
    record: &'a Record,
    before: Option<&'b Record>,
}

impl<'a> Context<'a, '_> {
    fn elapsed(&self) -> u64 {
        self.before.map_or(0, |before| self.record.state.at_ns.saturating_sub(before.state.at_ns))
    }

    fn worker(&self, worker: &'a record::Worker) -> Worker<'a> {
        let Record { about, state, life, .. } = self.record;
        let Columns { worker: columns, traffic, .. } = &about.columns;
        let before =
            self.before.and_then(|it| it.state.workers.iter().find(|it| it.id == worker.id));
        let surveyed =
            before.map_or(0, |it| worker.surveyed_at_ns.saturating_sub(it.surveyed_at_ns));
        let link = |link: &'a record::Link| {
            let same = before.and_then(|it| it.links.iter().find(|it| it.link == link.link));
            let figures =
                Figures::new(traffic, &link.counters, same.map(|it| &it.counters), surveyed);
            Link { link: &link.link, peers: link.peers, figures }
        };
        let peer = |peer: &'a record::Peer| {
            let same = before.and_then(|it| it.peers.iter().find(|it| it.peer == peer.peer));
            Peer {
                peer: &peer.peer,
                name: &peer.name,
                link: peer.link.as_deref(),
                encrypted: peer.encrypted,
                proven_name: peer.proven_name.as_deref(),
                still_ns: peer.still_ns,
                waits: &peer.waits,
                figures: Figures::new(
                    traffic,
                    &peer.counters,
                    same.map(|it| &it.counters),
                    surveyed,
                ),
            }
        };

        // The number may by now, or in our namespace, be another thread's.
        let number =
            worker.thread.filter(|_| *life != Life::Dead && self.latest.shares_pids_with(about));
        let thread_in = |sample: &Sample| sample.threads.get(&number?).copied();
        let thread = thread_in(self.latest);
        let core_wait_share = self.earlier.and_then(|earlier| {
            let waited = thread?.waited_ns.saturating_sub(thread_in(earlier)?.waited_ns);
            Some((waited as f64 / (self.latest.taken - earlier.taken).as_nanos() as f64).min(1.0))
        });
        let counted = before.map(|before| &before.counters);
        Worker {
            worker: worker.id,
            state: worker.duty,
            unpolled_ns: worker.unpolled_ns,
            thread: worker.thread,
            core: thread.map(|thread| thread.core),
            core_wait_ns: thread.map(|thread| thread.waited_ns),
            core_wait_share,
            figures: Figures::new(columns, &worker.counters, counted, self.elapsed()),
            survey_age_ns: state.at_ns.saturating_sub(worker.surveyed_at_ns),
            waits: &worker.waits,
            links: worker.links.iter().map(link).collect(),
            peers: worker.peers.iter().map(peer).collect(),
            peers_left_out: worker.peers_left_out,
            feeds: &worker.feeds,
        }
    }
}
