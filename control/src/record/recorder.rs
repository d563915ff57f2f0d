//! The control thread's round of gathering a node's state and writing it down.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use spinwire_dataplane::base::{
    self, Cause, Clock, Counter, Counters, Depth, Failure, Flow, MILLISECOND, Nanos,
};
use spinwire_dataplane::worker::{Command, Surveys};

use super::observer::{Observer, worker_counters};
use super::writer::Writer;
use super::{About, Column, Columns, Line, State, folder, pid_namespace};
use crate::address::WorkerId;
use crate::notices::{Notices, Repeated};
use crate::protocol::{Attention, Directory, Profile};
use crate::settings::{Group, Values};
use crate::text::list;
use crate::text::printable;

/// A state is written once in this while for each `PACE_BYTES` of it, which bounds the cost.
const PACE: Nanos = 100 * MILLISECOND;
const PACE_BYTES: usize = 8 << 10;
/// How long before a writing the workers are asked. Each is looked at twice in this while.
const LEAD: Nanos = 25 * MILLISECOND;
const RETRY_AFTER: Nanos = 10_000 * MILLISECOND;
/// When old records are first cleared, and how often from then on.
const FIRST_CLEARING: Nanos = 1000 * MILLISECOND;
const CLEAR_EVERY: Nanos = 3600 * FIRST_CLEARING;
/// One node in this many does so as it starts, in case none lives that long.
const EARLY_CLEARERS: u64 = 16;
/// Rows for peers: in all, and the least and the most for one worker.
const ROWS: usize = 128;
const WORKER_ROWS: (usize, usize) = (2, 64);
const LONGEST_LINE: usize = 600;

pub struct Recorder {
    about: About,
    folder: PathBuf,
    group: Option<String>,
    writer: Option<Writer>,
    clock: Clock,
    counters: Counters,
    /// What workers that are gone had counted.
    bygone: Counters,
    notices: Notices,
    workers: BTreeMap<WorkerId, Observer>,
    /// In the engine's running time.
    next_writing: Nanos,
    next_clearing: Nanos,
}

impl Recorder {
    /// A node that cannot have a record runs without, with a notice, and tries again now and then.
    pub fn start(
        profile: &Profile,
        values: &Values,
        clock: Clock,
        counters: Counters,
        notices: Notices,
    ) -> Self {
        let about = About {
            id: profile.node.to_string(),
            pid: std::process::id(),
            pid_namespace: pid_namespace(),
            name: profile.name.clone(),
            job: values.job.clone(),
            rank: values.rank,
            release: env!("CARGO_PKG_VERSION").into(),
            address: list(profile.locator.endpoints()),
            columns: columns(),
        };
        let mut recorder = Self {
            about,
            // The program may change its working folder.
            folder: std::path::absolute(&values.stat_dir).unwrap_or_default(),
            group: values.stat_group.clone(),
            writer: None,
            clock,
            counters,
            bygone: Counters::default(),
            notices,
            workers: BTreeMap::new(),
            next_writing: 0,
            next_clearing: if profile.node.0.is_multiple_of(EARLY_CLEARERS) {
                0
            } else {
                FIRST_CLEARING
            },
        };
        recorder.write(0);
        recorder
    }

    pub fn attach(
        &mut self,
        worker: WorkerId,
        counters: Counters,
        surveys: Arc<Surveys>,
        directory: Arc<Mutex<Directory>>,
    ) {
        self.workers.insert(worker, Observer::new(counters, surveys, directory));
    }

    pub fn detach(&mut self, worker: WorkerId) {
        if let Some(Observer { counters, .. }) = self.workers.remove(&worker) {
            let totals = node_counters().filter(|counter| counter.rises());
            totals.for_each(|counter| self.bygone.add(counter, counters.get(counter)));
        }
    }

    pub fn looked_at(&mut self, worker: WorkerId, attention: Attention, longest_gap: Nanos) {
        if let Some(observer) = self.workers.get_mut(&worker) {
            observer.looked_at(attention, longest_gap);
        }
    }

    /// Takes note of what the control thread tells a worker.
    pub fn overhear(&mut self, worker: WorkerId, command: &Command) {
        let Some(Observer { stalled, .. }) = self.workers.get_mut(&worker) else { return };
        if let Command::Stalled { peer } = command {
            stalled.insert(*peer);
        } else if let Command::Resumed { peer } = command {
            stalled.remove(peer);
        } else if let Command::Ended { failure, .. } | Command::DialFailed { failure, .. } = command
            && failure.cause() != Cause::Closed
        {
            self.notices.add_error(failure.to_string());
        }
    }

    pub fn released(&mut self, worker: WorkerId, peer: base::Peer, failure: &Failure) {
        self.workers.entry(worker).and_modify(|observer| _ = observer.stalled.remove(&peer));
        // The one failure that a worker finds by itself.
        if failure.cause() == Cause::Protocol {
            self.notices.add_error(failure.to_string());
        }
    }

    pub fn next_writing(&self) -> Nanos {
        self.next_writing
    }

    pub fn tend(&mut self, now: Nanos) {
        if now >= self.next_writing {
            self.write(now);
        } else if now + LEAD >= self.next_writing {
            let rows = (ROWS / self.workers.len().max(1)).clamp(WORKER_ROWS.0, WORKER_ROWS.1);
            self.workers.values_mut().for_each(|observer| observer.ask(rows));
        }
    }

    fn write(&mut self, now: Nanos) {
        if now >= self.next_clearing {
            self.next_clearing = now + CLEAR_EVERY;
            // What is wrong with the folder is told when our own record cannot be made.
            let _ = folder::clear_old(&self.folder);
        }
        let state = self.state(now);
        self.writer.take_if(|writer| !writer.is_intact());
        let wait = match &mut self.writer {
            Some(writer) => PACE * writer.write(state).div_ceil(PACE_BYTES) as Nanos,
            None => {
                self.writer = self.create(state);
                if self.writer.is_some() { PACE } else { RETRY_AFTER }
            }
        };
        // On the grid of the looks at workers, so that it takes no wake of its own.
        self.next_writing = (now + wait - PACE / 2).next_multiple_of(PACE);
    }

    fn create(&self, state: State) -> Option<Writer> {
        let created = Writer::create(&self.folder, &self.about, state).inspect_err(|error| {
            self.notices.add(format!(
                "`spinwire stat` cannot see this node, as it has no file in {}: {error}; mend that, \
                 name another folder with stat_dir, or set stat to false",
                self.folder.display()
            ));
        });
        let writer = created.ok()?;
        if let Some(group) = &self.group
            && Group::number(group).is_none_or(|number| writer.share_with(number).is_err())
        {
            self.notices.add(format!(
                "the group {group} cannot be let in to read this node's counters; stat_group must \
                 be one of the groups that `id` lists"
            ));
        }
        Some(writer)
    }

    fn state(&mut self, running_time: Nanos) -> State {
        let at_ns = self.clock.now();
        let workers = self.workers.iter_mut().map(|(&id, it)| it.report(id, running_time));
        let workers = workers.collect();
        let sets =
            self.workers.values().map(|it| &it.counters).chain([&self.counters, &self.bygone]);
        let total = |counter| sets.clone().map(|set| set.get(counter)).fold(0, u64::wrapping_add);
        let line = |repeated: &Repeated| Line {
            text: printable(&repeated.text, LONGEST_LINE),
            count: repeated.count,
            last_at_ns: at_ns.saturating_sub(repeated.last.elapsed().as_nanos() as Nanos),
        };
        let lists = self.notices.lists();
        State {
            at_ns,
            counters: node_counters().map(total).collect(),
            workers,
            workers_left_out: 0,
            notices: lists.notices.iter().map(line).collect(),
            errors: lists.errors.iter().rev().map(line).collect(),
        }
    }
}

/// Those that can be added up.
fn node_counters() -> impl Iterator<Item = Counter> {
    Counter::ALL.iter().copied().filter(|&counter| counter != Counter::UnexpectedHeaviestPeer)
}

fn columns() -> Columns {
    let column = |name: &str, rises, meaning: &str| Column {
        name: name.into(),
        rises,
        meaning: meaning.into(),
    };
    let counter = |it: Counter| column(it.name(), it.rises(), it.meaning());
    let depths = Depth::ALL.iter().map(|it| column(it.name(), it.rises(), it.meaning()));
    Columns {
        node: node_counters().map(counter).collect(),
        worker: worker_counters().map(counter).chain(depths).collect(),
        traffic: Flow::ALL.iter().map(|it| column(it.name(), it.rises(), it.meaning())).collect(),
    }
}
