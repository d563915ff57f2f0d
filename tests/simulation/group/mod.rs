//! The shipping publishers and subscribers of one group, on a simulated clock and network.

mod key_log;
mod programs;
mod stand_ins;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use spinwire_control::journal::{Journal, JournalOptions, Tasks};
use spinwire_control::simulated::{Keyring, for_worker};
use spinwire_dataplane::base::{
    Clock, Counter, Counters, MICROSECOND, MILLISECOND, MemoryOptions, NEVER, Nanos, Pool,
};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::group::{Feed, Reach, Role};
use spinwire_dataplane::link::shm::{
    BroadcastReader, ByteRing, ControlBlock, Doorbell, Mailbox, Waker,
};
use spinwire_dataplane::link::sim::{self, Cable};
use spinwire_dataplane::multicast::{
    GroupKeys, History, JournalGuard, LocalPublisher, LocalSubscriber, OpenReplay, Policy,
    Prepared, Publication, PublisherConfig, PublisherInfo, ReplayRequest, Resources, RingStatus,
    Start, SubscriberConfig, Subscription, first_wanted,
};
use spinwire_dataplane::wire::Key;
use spinwire_dataplane::wire::journal::Incarnation;

pub use self::key_log::{KeyLog, beacon_offset};
pub use self::programs::{Account, Hearer, Speaker, Told};
use self::stand_ins::{Address, Callers, Calls, Helper, to};
use crate::network::{Network, Path, Weather};

pub const KEY: &str = "the-key-of-the-groups-that-are-simulated";
pub const NEW_KEY: &str = "the-key-to-which-those-groups-may-move";
pub const TIMEOUT: Nanos = 500 * MILLISECOND;
/// The destination that stands for every subscriber.
const GROUP: usize = usize::MAX;
/// The time from one poll to the next, while there is work.
const PACE: Nanos = 2 * MICROSECOND;

/// Each copy of a datagram passes its sender's port, which must not space them as no switch would.
pub const FAIR: Weather = Weather { rate: 100_000, ..Weather::FAIR };

/// How the next publisher or subscriber is made.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    /// The text of a key file.
    pub key: &'static str,
    pub wants_encryption: bool,
    pub group_port: u16,
    pub feeds: usize,
    pub mtu: usize,
    /// Datagrams that can wait at a port.
    pub port_room: usize,
    /// Whether subscribers call host 0, in place of multicast.
    pub is_unicast: bool,
    pub history: usize,
    pub policy: Policy,
    pub repair_percent: u8,
    pub repair_rate: u64,
    pub max_rate: Option<u64>,
    pub link: LinkKind,
    pub is_observer: bool,
    /// The only subscriber that is waited for.
    pub awaited: Option<&'static str>,
    pub max_wait: Nanos,
    /// The folder of its journal, among the arena's.
    pub journal: Option<&'static str>,
    pub releases_synced: bool,
    pub retain_bytes: u64,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            key: KEY,
            wants_encryption: true,
            group_port: 7500,
            feeds: 1,
            mtu: 1472,
            port_room: 256,
            is_unicast: false,
            history: 64 << 10,
            policy: Policy::Wait,
            repair_percent: 25,
            repair_rate: 32 << 20,
            max_rate: None,
            link: LinkKind::Verbs,
            is_observer: false,
            awaited: None,
            max_wait: NEVER,
            journal: None,
            releases_synced: false,
            retain_bytes: u64::MAX,
        }
    }
}

impl Style {
    pub fn group(&self) -> SocketAddr {
        ([239, 0, 0, 1], self.group_port).into()
    }

    /// All that the lines of a key file give for the group.
    pub fn keys(&self, lines: &[&str]) -> GroupKeys {
        let keyring = Keyring::parse(&lines.join("\n"), "a check").expect("keys");
        for_worker(&keyring.group_secrets(&[self.group()], Role::Subscriber))
    }
}

pub enum Part {
    Speaker(Box<Speaker>),
    Hearer(Box<Hearer>),
    Gone,
}

pub struct Member {
    pub part: Part,
    /// Nothing of it runs before this.
    pub stopped_until: Nanos,
    /// Its journal, whose disk takes nothing before that time.
    pub journal: Option<Tasks>,
    pub disk_busy_until: Nanos,
    pub counters: Counters,
    pub doorbell: Doorbell,
    /// The host that its beacons name, which is itself.
    pub address: Arc<AtomicU32>,
    pub notices: Arc<Mutex<Vec<String>>>,
    key_changes: Mailbox<GroupKeys>,
    cables: Vec<(Arc<Cable>, Option<Calls>)>,
    wake_at: Nanos,
}

/// A publisher's epoch, or a subscriber's identity.
pub fn id_of(host: usize) -> u64 {
    host as u64 + 1
}

pub struct Arena {
    pub style: Style,
    pub network: Network,
    pub members: Vec<Member>,
    pub now: Nanos,
    pub key_log: KeyLog,
    clock: Clock,
    hand: Arc<quanta::Mock>,
    agenda: BinaryHeap<Reverse<(Nanos, usize)>>,
    folders: Option<tempfile::TempDir>,
}

impl Arena {
    pub fn new(seed: u64, style: Style) -> Self {
        let (clock, hand) = Clock::simulated();
        let network = Network::new(Rng::with_seed(seed), FAIR);
        let (members, agenda, key_log, folders) = Default::default();
        Self { style, network, members, now: 0, key_log, clock, hand, agenda, folders }
    }

    /// Adds a member that is yet to be given its part.
    fn resources<T>(&mut self, name: &str, is_publisher: bool) -> Resources<T> {
        let (style, host) = (self.style, self.members.len());
        let address = Arc::new(AtomicU32::new(host as u32));
        let feed = |_| {
            let (port, cable) = sim::port(style.link, style.port_room);
            let calls = (is_publisher && style.is_unicast).then(Calls::default);
            let reach = match (&calls, is_publisher) {
                (Some(calls), _) => Reach::Callers(Box::new(Callers(calls.clone()))),
                (None, true) => Reach::Group(to(GROUP)),
                (None, false) if style.is_unicast => Reach::Publisher(to(0)),
                (None, false) => Reach::Announced,
            };
            let membership = Arc::new(Address(address.clone()));
            (Feed::new(port, style.mtu, reach, membership), (cable, calls))
        };
        let (feeds, cables) = (0..style.feeds).map(feed).unzip();
        let (counters, doorbell) = (Counters::default(), Doorbell::create().expect("a doorbell").0);
        let (keys, key_changes) = (style.keys(&[style.key]), Mailbox::new(doorbell.clone()));
        // Calls have nothing to decrypt, so nobody else logs their keys.
        keys.iter().for_each(|key| self.key_log.add(0, key.epoch_key(0)));
        let helper = Helper { key_log: self.key_log.clone(), notices: Arc::default() };
        self.members.push(Member {
            part: Part::Gone,
            stopped_until: 0,
            journal: None,
            disk_busy_until: 0,
            counters: counters.clone(),
            doorbell: doorbell.clone(),
            address,
            notices: helper.notices.clone(),
            key_changes: key_changes.clone(),
            cables,
            wake_at: NEVER,
        });
        self.wake(host, self.now);
        Resources {
            id: id_of(host),
            name: name.into(),
            group: style.group(),
            keys,
            key_changes,
            seed: Key(u128::from(id_of(host)).to_le_bytes()),
            wants_encryption: style.wants_encryption,
            timeout: TIMEOUT,
            place: 0,
            shared: None,
            feeds,
            pool: Pool::new(1, MemoryOptions::default()).expect("a pool"),
            inbox: Mailbox::new(doorbell),
            control: Box::new(helper),
            clock: self.clock.clone(),
            counters,
        }
    }

    fn cast(&mut self, part: Part) -> usize {
        let host = self.members.len() - 1;
        self.members[host].part = part;
        host
    }

    pub fn folder(&mut self, journal: &str) -> PathBuf {
        // A sync costs nothing there.
        self.folders
            .get_or_insert_with(|| tempfile::tempdir_in("/dev/shm").expect("a folder"))
            .path()
            .join(journal)
    }

    fn open_journal(&mut self) -> Option<Journal> {
        let options = JournalOptions::new(self.folder(self.style.journal?));
        let options = options.segment_size(128 << 10).retain_bytes(self.style.retain_bytes);
        Some(Journal::open(&options.sync_interval(Default::default())).expect("a journal"))
    }

    /// Gives a journal's tasks to the latest member.
    fn keep(&mut self, tasks: Tasks) -> JournalGuard {
        self.members.last_mut().expect("a member").journal = Some(tasks);
        Box::new(())
    }

    /// What its journal has yet to write is lost.
    pub fn kill(&mut self, host: usize) {
        (self.members[host].part, self.members[host].journal) = (Part::Gone, None);
    }

    pub fn add_publisher(&mut self, name: &str) -> usize {
        let Style { history, policy, repair_percent, repair_rate, max_rate, .. } = self.style;
        let (resources, (mut history, files)) =
            (self.resources(name, true), History::create(history, false).expect("a history"));
        let staging =
            self.style.releases_synced.then(|| History::create(self.style.history, false));
        let (staging, staging_files) = staging.map(|it| it.expect("a history")).unzip();
        let journal = self.open_journal().map(|journal| {
            let (rings, waker) = (
                (&mut history, staging_files.as_ref().unwrap_or(&files)),
                resources.inbox.waker.clone(),
            );
            journal
                .publish((name, resources.id, None), rings, staging, waker, |it| Ok(self.keep(it)))
                .expect("a term")
        });
        let incarnation = Incarnation {
            term: journal.as_ref().map(|it| it.term).unwrap_or_default(),
            epoch: resources.id,
            first: history.next(),
        };
        let status = journal.as_ref().map(|it| it.status.clone());
        let (awaited, max_wait) =
            (self.style.awaited.into_iter().map(Into::into).collect(), self.style.max_wait);
        let usual = PublisherConfig::new(policy, repair_percent, repair_rate, max_rate);
        let config = PublisherConfig { awaited, max_wait, journal, ..usual };
        self.cast(Part::Speaker(Box::new(Speaker {
            inbox: resources.inbox.clone(),
            publication: Publication::new(resources, history, config),
            events: Vec::new(),
            holders: Vec::new(),
            published: incarnation.first - 1,
            incarnation,
            status,
            queue: VecDeque::new(),
            spacing: PACE,
            next_at: 0,
            files,
        })))
    }

    pub fn add_subscriber(&mut self, start: Start) -> usize {
        let resources = self.resources(&format!("host {}", self.members.len()), false);
        let (inbox, journal) = (resources.inbox.clone(), self.open_journal());
        let start = journal.as_ref().and_then(Journal::start).unwrap_or(start);
        let recorder = journal
            .map(|it| it.record(inbox.waker.clone(), |it| Ok(self.keep(it))).expect("a ring"));
        let config = SubscriberConfig { start, is_observer: self.style.is_observer, recorder };
        let mut subscription = Subscription::new(resources, config);
        self.cast(Part::Hearer(Box::new(Hearer {
            subscriber: subscription.subscriber(),
            subscription,
            accounts: BTreeMap::new(),
            messages: Vec::new(),
            busy_until: 0,
            is_trusting: true,
            inbox,
        })))
    }

    /// Adds a subscriber without feeds that reads the ring of `publisher`.
    pub fn add_neighbour(&mut self, publisher: usize, start: Start) -> usize {
        let feeds = std::mem::take(&mut self.style.feeds);
        let host = self.add_subscriber(start);
        self.style.feeds = feeds;
        self.introduce(host, publisher, start);
        host
    }

    /// Gives `host` the ring of `publisher`. Returns what tells each of the other's death.
    pub fn introduce(&mut self, host: usize, publisher: usize, start: Start) -> Arc<RingStatus> {
        let (slot, doorbell) = (host as u8, self.members[host].doorbell.clone());
        let (is_observer, waker) =
            (self.style.is_observer, Waker { doorbell: doorbell.clone(), addressee: None });
        let (speaker, status) = (self.speaker(publisher), Arc::<RingStatus>::default());
        let ring = BroadcastReader::open(&speaker.files[0], false).expect("a ring");
        let control = ControlBlock::open(&speaker.files[1], false).expect("a control block");
        speaker.inbox.post(LocalSubscriber {
            id: id_of(host),
            name: format!("host {host}").into(),
            wanted: first_wanted(start),
            is_early: false,
            is_observer,
            timeout: TIMEOUT,
            slot,
            doorbell,
            status: status.clone(),
            history: None,
        });
        let (journal, latest) = (speaker.status.clone(), Mutex::new(Arc::new(())));
        let open_replay: OpenReplay = Arc::new(move |range| {
            let (ring, owner) = (ByteRing::create().expect("a ring").0, Arc::new(()));
            let request = ReplayRequest {
                range,
                ring: ring.clone(),
                waker: waker.clone(),
                owner: Arc::downgrade(&owner),
            };
            *latest.lock().expect("no panic") = owner;
            journal.as_ref().ok_or("there is no journal")?.request_replay(request);
            Ok(ring)
        });
        let name = speaker.publication.info().name;
        let neighbour = LocalPublisher {
            incarnation: speaker.incarnation,
            open_replay,
            name,
            timeout: TIMEOUT,
            ring,
            control,
            slot,
            status: status.clone(),
        };
        self.hearer(host).inbox.post(Prepared::Local(neighbour));
        status
    }

    pub fn give_keys(&mut self, host: usize, keys: GroupKeys) {
        keys.iter().for_each(|key| self.key_log.add(0, key.epoch_key(0)));
        self.members[host].key_changes.post(keys);
        self.wake(host, self.now);
    }

    /// As if the key file of `host` now had these lines.
    pub fn set_keys(&mut self, host: usize, lines: &[&str]) {
        self.give_keys(host, self.style.keys(lines));
    }

    /// How many of its notices have `words`.
    pub fn notices(&self, host: usize, words: &str) -> usize {
        let notices = self.members[host].notices.lock().expect("no panic");
        notices.iter().filter(|notice| notice.contains(words)).count()
    }

    pub fn speaker(&mut self, host: usize) -> &mut Speaker {
        let Part::Speaker(speaker) = &mut self.members[host].part else { panic!("no publisher") };
        speaker
    }

    pub fn hearer(&mut self, host: usize) -> &mut Hearer {
        let Part::Hearer(hearer) = &mut self.members[host].part else { panic!("no subscriber") };
        hearer
    }

    pub fn account(&mut self, subscriber: usize, publisher: usize) -> &Account {
        self.hearer(subscriber).accounts.entry(id_of(publisher)).or_default()
    }

    pub fn count(&self, host: usize, counter: Counter) -> u64 {
        self.members[host].counters.get(counter)
    }

    /// Has `publisher` publish `count` more messages of `len` bytes, as soon as it can.
    pub fn publish(&mut self, publisher: usize, count: usize, len: usize) {
        self.speaker(publisher).queue.extend(std::iter::repeat_n(len, count));
        self.wake(publisher, self.now);
    }

    /// Has `publisher` end, waits until it has delivered everything, and closes it.
    #[track_caller]
    pub fn finish(&mut self, publisher: usize) {
        self.until(|arena| arena.speaker(publisher).queue.is_empty());
        self.speaker(publisher).publication.end();
        self.wake(publisher, self.now);
        self.until(|arena| arena.speaker(publisher).publication.is_delivered());
        self.speaker(publisher).publication.close();
        self.run_for(60 * MILLISECOND);
    }

    /// Runs until `is_done`, which is asked every 100 µs, for at most 20 s.
    #[track_caller]
    pub fn until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let limit = self.now + 20_000 * MILLISECOND;
        while !is_done(self) {
            assert!(self.now < limit, "no end: {:?}", self.publishers());
            self.run_for(100 * MICROSECOND);
        }
    }

    fn publishers(&mut self) -> Vec<PublisherInfo> {
        let info = |member: &mut Member| match &mut member.part {
            Part::Speaker(speaker) => Some(speaker.publication.info()),
            _ => None,
        };
        self.members.iter_mut().filter_map(info).collect()
    }

    pub fn run_for(&mut self, span: Nanos) {
        let end = self.now + span;
        loop {
            let turn = self.agenda.peek().map_or(NEVER, |Reverse((time, _))| *time);
            let next = turn.min(self.network.next_event()).min(end).max(self.now);
            self.hand.increment(next - std::mem::replace(&mut self.now, next));
            if next == end {
                return;
            }
            while let Some((path, datagram)) = self.network.arrival(self.now) {
                self.deliver(path, datagram);
            }
            while let Some(&Reverse((time, host))) = self.agenda.peek().filter(|it| it.0.0 <= next)
            {
                self.agenda.pop();
                if self.members[host].wake_at == time {
                    self.take_turn(host);
                }
            }
        }
    }

    fn wake(&mut self, host: usize, time: Nanos) {
        let member = &mut self.members[host];
        if time.max(member.stopped_until) < member.wake_at {
            member.wake_at = time.max(member.stopped_until);
            self.agenda.push(Reverse((member.wake_at, host)));
        }
    }

    fn deliver(&mut self, path: Path, datagram: Vec<u8>) {
        match self.members.get(path.to).and_then(|member| member.cables.get(path.rail)) {
            Some((_, Some(calls))) => {
                calls.lock().expect("no panic").push_back((path.from, datagram))
            }
            Some((cable, None)) => drop(cable.incoming.push(datagram)),
            None => return,
        }
        self.wake(path.to, self.now);
    }

    fn take_turn(&mut self, host: usize) {
        let (member, now) = (&mut self.members[host], self.now);
        member.wake_at = NEVER;
        if now < member.stopped_until {
            return self.wake(host, now);
        }
        member.journal.iter_mut().for_each(|tasks| tasks.step(now >= member.disk_busy_until));
        let is_rung = member.doorbell.answer().mail();
        let deadline = match &mut member.part {
            Part::Speaker(speaker) => speaker.take_turn(now, is_rung),
            Part::Hearer(hearer) => hearer.take_turn(now, is_rung, member.cables.is_empty()),
            Part::Gone => return,
        };
        let has_input = member.cables.iter().any(|(cable, calls)| {
            !cable.incoming.is_empty()
                || calls.as_ref().is_some_and(|calls| !calls.lock().expect("no panic").is_empty())
        });
        let again = if member.doorbell.has_rung() { now } else { deadline };
        let again = again.min(if has_input { now + 10 * MICROSECOND } else { NEVER });
        let again = again.min(if member.journal.is_some() { now + MILLISECOND } else { NEVER });
        self.wake(host, again.max(now + PACE));
        self.launch(host);
    }

    fn launch(&mut self, from: usize) {
        for (rail, (cable, _)) in self.members[from].cables.iter().enumerate() {
            while let Some((sim::Destination(to), datagram)) = cable.outgoing.pop() {
                let is_subscriber =
                    |&host: &usize| matches!(self.members[host].part, Part::Hearer(_));
                let group =
                    (0..if to == GROUP { self.members.len() } else { 0 }).filter(is_subscriber);
                for to in group.chain((to != GROUP).then_some(to)) {
                    self.network.send(self.now, Path { from, to, rail }, datagram.clone());
                }
            }
        }
    }
}
