//! One port's dealings with the administrator.
//!
//! They run on a thread that exists only while a question is open. Others share one short lock with
//! it, under which nothing waits for the network, so a silent administrator holds up nobody.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use spinwire_dataplane::base::{MILLISECOND, Nanos};

use super::mad::GroupLimits;
use super::queries::{Limits, Queries, QueryCounts, Step};
use super::question::{Group, LocalPort, Outcome, Question, Reply, rate_code};
use super::shared_cache::FileCache;
use super::sources::{Origin, Sources};
use super::{Error, group_lock};
use crate::settings::Values;
use crate::sync::lock;
use crate::sync::without_signals;

/// The longest that a new question waits while the thread listens for replies.
const TURN: Duration = Duration::from_millis(2);
/// How often silence has us look whether the subnet manager has moved.
const LOOK_INTERVAL: Nanos = 500 * MILLISECOND;

#[derive(Clone)]
pub struct Options {
    pub service_id: Option<u64>,
    pub table: Option<PathBuf>,
    /// Whether the administrator is asked for paths at all.
    pub asks_paths: bool,
    /// How long a question is tried before those who wait for it are told that it failed.
    pub patience: Duration,
    pub group_limits: GroupLimits,
    /// Where the host's processes meet. Without it, no answer is shared and no group is left.
    pub shared_folder: Option<PathBuf>,
}

impl Options {
    pub fn new(values: &Values) -> Self {
        Self {
            service_id: values.service_id,
            table: values.path_table.clone(),
            asks_paths: values.path_table.is_none() && values.service_level.is_none(),
            // A connection that waits for a path must hear why it fails before it times out.
            patience: values.peer_timeout * 3 / 4,
            group_limits: GroupLimits {
                mtu: (values.multicast_mtu / 128).ilog2() as u8,
                rate: rate_code(values.multicast_rate),
            },
            shared_folder: Some("/dev/shm".into()),
        }
    }
}

type Waiter = Box<dyn FnOnce(Outcome) + Send>;
type Listener = Box<dyn Fn(Question, &Outcome) + Send + Sync>;

pub struct Client {
    shared: Arc<Shared>,
    process: u32,
    shared_folder: Option<PathBuf>,
    /// Why answers are not shared with other processes, though they should be.
    pub unshared: Option<String>,
}

struct Shared {
    state: Mutex<State>,
    /// The thread holds these for as long as it runs.
    outside: Mutex<(Sources, FileCache)>,
    listener: Listener,
}

struct State {
    queries: Queries,
    waiters: BTreeMap<Question, Vec<Waiter>>,
    /// With the number of memberships.
    groups: HashMap<Ipv6Addr, (Group, usize)>,
    port: LocalPort,
    has_changed: bool,
    lacks_way_to_join: bool,
    is_running: bool,
    thread: Option<JoinHandle<()>>,
}

/// The same clock in every process of the host.
fn now() -> Nanos {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_nanos() as Nanos
}

impl Client {
    /// `listener` hears of every record that is new or has changed, and of every failure, before
    /// any who wait for it. It runs on the client's thread.
    pub fn new(
        port: LocalPort,
        options: Options,
        listener: impl Fn(Question, &Outcome) + Send + Sync + 'static,
    ) -> Self {
        let limits = if options.table.is_some() { Limits::TABLE } else { Limits::ADMINISTRATOR };
        let folder = options.shared_folder.as_ref().filter(|_| options.asks_paths);
        let cache = folder.map(|folder| FileCache::open(folder, &port, options.service_id));
        let unshared = cache.as_ref().and_then(|it| it.as_ref().err()).map(ToString::to_string);
        let state = Mutex::new(State {
            queries: Queries::new(limits, options.patience.as_nanos() as Nanos, fastrand::u64(..)),
            waiters: BTreeMap::new(),
            groups: HashMap::new(),
            port: port.clone(),
            has_changed: false,
            lacks_way_to_join: false,
            is_running: false,
            thread: None,
        });
        let cache = cache.and_then(Result::ok).unwrap_or_default();
        let shared_folder = options.shared_folder.clone();
        let outside = Mutex::new((Sources::new(port, options), cache));
        let shared = Arc::new(Shared { state, outside, listener: Box::new(listener) });
        Self { shared, process: std::process::id(), shared_folder, unshared }
    }

    /// Opens the source of paths, and says which it is. It waits while a question is open.
    pub fn origin(&self) -> Result<Origin, Error> {
        lock(&self.shared.outside).0.for_paths()
    }

    /// Leaves the groups that dead processes have left the port in. Call it before the first join.
    pub fn leave_abandoned_groups(&self) {
        let Some(folder) = &self.shared_folder else { return };
        for gid in group_lock::abandoned(folder, self.port().gid) {
            let mut state = lock(&self.shared.state);
            state.queries.leave(now(), Group { gid, service_level: 0 });
            self.start(state);
        }
    }

    /// After a join has failed: whether this host can join no group at all.
    pub fn lacks_way_to_join(&self) -> bool {
        lock(&self.shared.state).lacks_way_to_join
    }

    pub fn port(&self) -> LocalPort {
        lock(&self.shared.state).port.clone()
    }

    /// Calls `then` with the outcome: now if it is at hand, or else on the client's thread.
    pub fn ask(&self, question: Question, then: impl FnOnce(Outcome) + Send + 'static) {
        let mut state = lock(&self.shared.state);
        if let Some(outcome) = state.queries.ask(now(), question) {
            drop(state);
            return then(outcome);
        }
        state.waiters.entry(question).or_default().push(Box::new(then));
        self.start(state);
    }

    pub fn wait_for(&self, question: Question) -> Outcome {
        let (sender, receiver) = mpsc::sync_channel(1);
        self.ask(question, move |outcome| drop(sender.send(outcome)));
        receiver.recv().unwrap_or_else(|_| Err(format!("cannot {question}: the node is stopping")))
    }

    /// How `question` was last settled.
    pub fn latest(&self, question: Question) -> Outcome {
        let latest = lock(&self.shared.state).queries.latest(question);
        latest
            .unwrap_or_else(|| Err(format!("cannot {question}: the subnet is changing; try again")))
    }

    /// Makes the port a member until the last such handle is dropped. Ask its
    /// [`question`](Membership::question) to have the join sent.
    pub fn membership(self: &Arc<Self>, group: Group) -> Membership {
        let mut state = lock(&self.shared.state);
        let (group, count) = state.groups.entry(group.gid).or_insert((group, 0));
        *count += 1;
        Membership { client: self.clone(), group: *group }
    }

    /// The subnet manager has moved or restarted, or the port has changed: all is asked again.
    pub fn on_change(&self, port: LocalPort) {
        let mut state = lock(&self.shared.state);
        (state.port, state.has_changed) = (port, true);
        state.queries.on_change(now());
        self.start(state);
    }

    /// What has been counted since the last call.
    pub fn take_counts(&self) -> QueryCounts {
        std::mem::take(&mut lock(&self.shared.state).queries.counts)
    }

    /// The thread takes the caller's cores, which for the control thread are not the polling ones.
    fn start(&self, mut state: MutexGuard<'_, State>) {
        if state.is_running {
            return;
        }
        let (shared, previous) = (self.shared.clone(), state.thread.take());
        let builder = thread::Builder::new().name("spinwire-subnet".into());
        let run = move || {
            previous.map(JoinHandle::join);
            shared.run();
        };
        match without_signals(|| builder.spawn(run)) {
            Ok(thread) => (state.thread, state.is_running) = (Some(thread), true),
            Err(error) => {
                let waiters = std::mem::take(&mut state.waiters);
                drop(state);
                let failure = format!("cannot start a thread: {error}; check `ulimit -u`");
                waiters.into_values().flatten().for_each(|then| then(Err(failure.clone())));
            }
        }
    }
}

impl Drop for Client {
    /// No thread may outlive the node. Leaving groups can keep this one for a second.
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // The thread, the locks and the memberships are the parent's.
            return std::mem::forget(self.shared.clone());
        }
        let mut state = lock(&self.shared.state);
        state.queries.wind_down();
        let (waiters, thread) = (std::mem::take(&mut state.waiters), state.thread.take());
        drop((state, waiters));
        thread.filter(|it| it.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}

impl Shared {
    fn run(&self) {
        let (sources, cache) = &mut *lock(&self.outside);
        let (mut replies, mut next_look) = (Vec::new(), 0);
        loop {
            let mut state = lock(&self.state);
            if std::mem::take(&mut state.has_changed) {
                let port = state.port.clone();
                drop(state);
                cache.wipe();
                sources.refresh(port);
                continue;
            }
            for (id, reply) in replies.drain(..) {
                state.queries.on_reply(now(), id, reply, cache);
            }
            if state.queries.is_idle() {
                state.is_running = false;
                drop(state);
                return sources.rest();
            }
            let steps = state.queries.advance(now(), cache);
            drop(state);

            let mut is_unheard = false;
            for step in steps {
                match step {
                    Step::Ask { id, question, is_retry } => {
                        is_unheard |= is_retry;
                        if matches!(question, Question::Join(_)) {
                            let lacks_way = sources.lacks_way_to_join();
                            lock(&self.state).lacks_way_to_join = lacks_way;
                        }
                        let refusal = sources.ask(id, question).err();
                        replies.extend(refusal.map(|reason| (id, Reply::Refused(reason))));
                    }
                    Step::Settle { question, outcome, is_news } => {
                        self.settle(question, &outcome, is_news);
                    }
                }
            }
            if is_unheard && now() >= next_look {
                next_look = now() + LOOK_INTERVAL;
                self.look_for_manager(sources);
            }
            if !lock(&self.state).queries.is_idle() {
                replies.extend(sources.take_replies(TURN));
            }
        }
    }

    fn settle(&self, question: Question, outcome: &Outcome, is_news: bool) {
        if is_news {
            (self.listener)(question, outcome);
        }
        let waiters = lock(&self.state).waiters.remove(&question);
        waiters.into_iter().flatten().for_each(|then| then(outcome.clone()));
    }

    fn look_for_manager(&self, sources: &mut Sources) {
        if sources.has_manager_moved() {
            let mut state = lock(&self.state);
            state.has_changed = true;
            state.queries.on_change(now());
        }
    }
}

pub struct Membership {
    client: Arc<Client>,
    group: Group,
}

impl Membership {
    pub fn gid(&self) -> Ipv6Addr {
        self.group.gid
    }

    pub fn question(&self) -> Question {
        Question::Join(self.group)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.client.process != std::process::id() {
            return;
        }
        let mut state = lock(&self.client.shared.state);
        match state.groups.get_mut(&self.group.gid) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => {
                state.groups.remove(&self.group.gid);
                state.queries.leave(now(), self.group);
                let waiters = state.waiters.remove(&self.question());
                self.client.start(state);
                drop(waiters);
            }
        }
    }
}
