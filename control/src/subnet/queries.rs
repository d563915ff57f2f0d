//! What to ask the administrator, and when: a state machine without I/O.
//!
//! Thousands of hosts share one administrator, which answers overload with silence. So each
//! question is asked once for all who want its answer, few are out at a time, and tries back off.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::RangeInclusive;

use fastrand::Rng;
use spinwire_dataplane::base::{MILLISECOND, NEVER, Nanos};

use super::question::{Group, Outcome, Port, Question, Record, Reply, SILENCE};

const SECOND: Nanos = 1000 * MILLISECOND;
/// A try waits for half to all of this, which doubles with each try.
const FIRST_WAIT: Nanos = 250 * MILLISECOND;
pub const LONGEST_WAIT: Nanos = 2 * SECOND;
/// A slow administrator's reply counts if it is to one of this many last tries.
const TRIES_HEARD: usize = 8;
/// The pause after a change. Every port of the subnet hears of it at once, and must not ask at once.
const SETTLING: RangeInclusive<Nanos> = 100 * MILLISECOND..=SECOND;
/// How long a failure is given out before the question is put again, and how long it is kept.
const FAILURE_STANDS: Nanos = SECOND;
const FAILURE_KEPT: Nanos = 60 * SECOND;
/// How long a question that nobody waits for may stay open before that is reported.
const WORRY: Nanos = 30 * SECOND;
const LEAVING: Nanos = SECOND;
/// After a change, a port may take a while to be found again.
const REFUSALS_OF_A_KNOWN_PATH: u8 = 8;
/// How many refusals that may mean "busy" are tried again.
const DOUBTS: u8 = 3;
/// More than a subnet has ports and groups.
const MOST_QUESTIONS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Limits {
    pub per_second: u64,
    /// The most tries out at a time, and the largest burst.
    pub window: usize,
}

impl Limits {
    pub const ADMINISTRATOR: Self = Self { per_second: 1000, window: 16 };
    pub const TABLE: Self = Self { per_second: 1_000_000, window: 1024 };
}

/// Where the processes of a host tell each other what they have asked and heard.
pub trait SharedCache {
    fn read(&mut self, port: Port) -> Option<CacheEntry>;
    fn write(&mut self, port: Port, entry: CacheEntry);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, borsh::BorshSerialize, borsh::BorshDeserialize)]
pub enum CacheEntry {
    /// It runs out, so a process that dies or stops is no worse than a lost query.
    Asking {
        until: Nanos,
    },
    Answer {
        asked_at: Nanos,
        record: Record,
    },
}

/// How long an answer in the shared cache is believed.
const NOTE_STANDS: Nanos = 300 * SECOND;

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Ask {
        id: u32,
        question: Question,
        is_retry: bool,
    },
    /// Those who wait can go on. `is_news` unless it only confirms the last record.
    Settle {
        question: Question,
        outcome: Outcome,
        is_news: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueryCounts {
    pub queries: u64,
    pub retries: u64,
    /// Answers taken from the cache.
    pub shared: u64,
}

/// A question that is open.
struct Round {
    opened: Nanos,
    due: Nanos,
    deadline: Nanos,
    is_awaited: bool,
    /// Whether the last try is unanswered, and so has a place in the window until `due`.
    is_out: bool,
    tries: u32,
    refusals: u8,
    ids: VecDeque<u32>,
    trouble: Option<String>,
}

impl Round {
    fn new(due: Nanos, deadline: Nanos, is_awaited: bool) -> Self {
        let (ids, trouble) = Default::default();
        let (opened, is_out, tries, refusals) = (due, false, 0, 0);
        Self { opened, due, deadline, is_awaited, is_out, tries, refusals, ids, trouble }
    }

    fn fills_window(&self, now: Nanos) -> bool {
        self.is_out && now < self.due
    }
}

pub struct Queries {
    /// The last good answers. They stay in use while they are asked for again.
    records: BTreeMap<Question, Record>,
    failures: BTreeMap<Question, (Nanos, String)>,
    rounds: BTreeMap<Question, Round>,
    /// What each try that still counts has asked, and when.
    tries: HashMap<u32, (Question, Nanos)>,
    last_id: u32,
    /// When a steady flow at the full rate would have sent all tries so far.
    paced_until: Nanos,
    changed_at: Nanos,
    limits: Limits,
    patience: Nanos,
    chance: Rng,
    steps: Vec<Step>,
    pub counts: QueryCounts,
}

impl Queries {
    pub fn new(limits: Limits, patience: Nanos, seed: u64) -> Self {
        let (records, failures, rounds, tries, steps, counts) = Default::default();
        let (last_id, paced_until, changed_at, chance) = (0, 0, 0, Rng::with_seed(seed));
        Self {
            records,
            failures,
            rounds,
            tries,
            last_id,
            paced_until,
            changed_at,
            limits,
            patience,
            chance,
            steps,
            counts,
        }
    }

    /// The outcome if it is at hand. Otherwise a [`Step::Settle`] brings it, within the patience.
    pub fn ask(&mut self, now: Nanos, question: Question) -> Option<Outcome> {
        let deadline = now + self.patience;
        if let Some(round) = self.rounds.get_mut(&question) {
            (round.deadline, round.is_awaited) = (round.deadline.min(deadline), true);
            return None;
        }
        let failed_lately =
            self.failures.get(&question).is_some_and(|it| now < it.0 + FAILURE_STANDS);
        if failed_lately || self.records.contains_key(&question) {
            return self.latest(question);
        }
        if self.records.len() + self.failures.len() + self.rounds.len() >= MOST_QUESTIONS {
            return Some(Err(format!("more than {MOST_QUESTIONS} ports and groups are in use")));
        }
        self.rounds.insert(question, Round::new(now, deadline, true));
        None
    }

    /// How `question` was last settled.
    pub fn latest(&self, question: Question) -> Option<Outcome> {
        let failure = self.failures.get(&question).map(|(_, reason)| Err(reason.clone()));
        failure.or_else(|| self.records.get(&question).copied().map(Ok))
    }

    pub fn leave(&mut self, now: Nanos, group: Group) {
        self.records.remove(&Question::Join(group));
        self.close(Question::Join(group));
        self.rounds.entry(Question::Leave(group)).or_insert(Round::new(now, now + LEAVING, true));
    }

    /// Gives up all questions but leaves, and settles none of them.
    pub fn wind_down(&mut self) {
        self.rounds.retain(|question, _| matches!(question, Question::Leave(_)));
        self.records.clear();
    }

    /// The subnet manager has moved or restarted, or a LID has changed: all is asked again.
    pub fn on_change(&mut self, now: Nanos) {
        self.changed_at = now;
        self.failures.clear();
        self.tries.clear();
        let due = now + self.chance.u64(SETTLING);
        for round in self.rounds.values_mut() {
            *round = Round::new(now + SETTLING.start(), round.deadline, round.is_awaited);
        }
        for &question in self.records.keys() {
            self.rounds.entry(question).or_insert(Round::new(due, due + WORRY, false));
        }
    }

    pub fn on_reply(&mut self, now: Nanos, id: u32, reply: Reply, cache: &mut dyn SharedCache) {
        let Some((question, asked_at)) = self.tries.remove(&id) else { return };
        let Some(round) = self.rounds.get_mut(&question) else { return };
        round.is_out &= round.ids.back() != Some(&id);
        match reply {
            Reply::Granted(record) if record.fits(question) => {
                if let Question::Path(port) = question {
                    cache.write(port, CacheEntry::Answer { asked_at, record });
                }
                self.grant(question, record);
            }
            Reply::Granted(record) => {
                round.trouble = Some(format!(
                    "the answer is unusable ({record:?}); check the subnet manager's log"
                ));
            }
            Reply::Failed(trouble) => round.trouble = Some(trouble),
            Reply::Doubtful(trouble) if round.refusals < DOUBTS => {
                (round.refusals, round.trouble) = (round.refusals + 1, Some(trouble));
            }
            Reply::Refused(reason) | Reply::Doubtful(reason) => {
                round.refusals = round.refusals.saturating_add(1);
                if let Question::Path(port) = question {
                    // Others need not wait for an answer that will not come.
                    cache.write(port, CacheEntry::Asking { until: now });
                    if round.refusals >= REFUSALS_OF_A_KNOWN_PATH {
                        self.records.remove(&question);
                    }
                }
                self.fail(now, question, &reason);
            }
        }
    }

    /// All that is to be done now.
    pub fn advance(&mut self, now: Nanos, cache: &mut dyn SharedCache) -> Vec<Step> {
        self.failures.retain(|_, (at, _)| now < *at + FAILURE_KEPT);
        let overdue = self.rounds.iter_mut().filter(|(_, round)| round.deadline <= now);
        let overdue: Vec<_> = overdue.map(|(&it, round)| (it, round.trouble.take())).collect();
        for (question, trouble) in overdue {
            self.fail(now, question, trouble.as_deref().unwrap_or(SILENCE));
        }

        let mut room = self.room(now);
        let due = self.rounds.iter().filter(|(_, round)| round.due <= now);
        let mut due: Vec<_> = due.map(|(&it, round)| (!round.is_awaited, round.due, it)).collect();
        due.sort_unstable();
        for (.., question) in due {
            if room == 0 {
                break;
            } else if !self.is_held_back(question) && !self.is_left_to_others(now, question, cache)
            {
                self.send(now, question, cache);
                room -= 1;
            }
        }
        std::mem::take(&mut self.steps)
    }

    pub fn is_idle(&self) -> bool {
        self.rounds.is_empty() && self.steps.is_empty()
    }

    /// How many tries the window and the rate allow.
    fn room(&self, now: Nanos) -> usize {
        let out = self.rounds.values().filter(|round| round.fills_window(now)).count();
        let ahead = self.paced_until.saturating_sub(now).div_ceil(SECOND / self.limits.per_second);
        self.limits.window.saturating_sub(out.max(ahead as usize))
    }

    /// A join that overtook our own leave would be undone by it.
    fn is_held_back(&self, question: Question) -> bool {
        let Question::Join(Group { gid, .. }) = question else { return false };
        let leave = |service_level| Question::Leave(Group { gid, service_level });
        self.rounds.range(leave(0)..=leave(u8::MAX)).next().is_some()
    }

    /// Whether another process has the answer, or is asking for it.
    fn is_left_to_others(
        &mut self,
        now: Nanos,
        question: Question,
        cache: &mut dyn SharedCache,
    ) -> bool {
        let Question::Path(port) = question else { return false };
        let believed = self.changed_at.max(now.saturating_sub(NOTE_STANDS))..=now;
        match (cache.read(port), self.rounds.get_mut(&question)) {
            (Some(CacheEntry::Answer { asked_at, record }), _)
                if believed.contains(&asked_at) && record.fits(question) =>
            {
                self.counts.shared += 1;
                self.grant(question, record);
            }
            (Some(CacheEntry::Asking { until }), Some(round))
                if now < until && until - now <= LONGEST_WAIT =>
            {
                let pause = ((now - round.opened) / 8).clamp(MILLISECOND, 100 * MILLISECOND);
                (round.due, round.is_out) = (until.min(now + pause), false);
            }
            _ => return false,
        }
        true
    }

    fn send(&mut self, now: Nanos, question: Question, cache: &mut dyn SharedCache) {
        let Some(round) = self.rounds.get_mut(&question) else { return };
        let (wait, is_retry) =
            ((FIRST_WAIT << round.tries.min(8)).min(LONGEST_WAIT), round.tries > 0);
        round.tries = round.tries.saturating_add(1);
        (round.due, round.is_out) = (now + self.chance.u64(wait / 2..=wait), true);
        if let Question::Path(port) = question {
            cache.write(port, CacheEntry::Asking { until: round.due });
        }
        self.last_id = self.last_id.wrapping_add(1);
        if round.ids.len() == TRIES_HEARD {
            round.ids.pop_front().map(|oldest| self.tries.remove(&oldest));
        }
        round.ids.push_back(self.last_id);
        self.tries.insert(self.last_id, (question, now));
        self.paced_until = self.paced_until.max(now) + SECOND / self.limits.per_second;
        self.counts.queries += 1;
        self.counts.retries += u64::from(is_retry);
        self.steps.push(Step::Ask { id: self.last_id, question, is_retry });
    }

    fn grant(&mut self, question: Question, record: Record) {
        self.close(question);
        self.failures.remove(&question);
        if let Question::Path(port @ Port { gid: Some(_), .. }) = question {
            // What was known under the port's earlier LIDs is void.
            let with = |lid| Question::Path(Port { lid, ..port });
            let lids = with(None)..=with(Some(u16::MAX));
            self.records.extract_if(lids, |other, _| *other != question).for_each(drop);
        }
        if !matches!(question, Question::Leave(_)) {
            let is_news = self.records.insert(question, record) != Some(record);
            self.steps.push(Step::Settle { question, outcome: Ok(record), is_news });
        }
    }

    /// The question stays open if traffic may be using its last answer.
    fn fail(&mut self, now: Nanos, question: Question, reason: &str) {
        match self.rounds.get_mut(&question) {
            Some(round) if self.records.contains_key(&question) => {
                (round.deadline, round.is_awaited) = (NEVER, false);
            }
            _ => self.close(question),
        }
        if !matches!(question, Question::Leave(_)) {
            let reason = format!("cannot {question}: {reason}");
            self.failures.insert(question, (now, reason.clone()));
            self.steps.push(Step::Settle { question, outcome: Err(reason), is_news: true });
        }
    }

    fn close(&mut self, question: Question) {
        for id in self.rounds.remove(&question).into_iter().flat_map(|round| round.ids) {
            self.tries.remove(&id);
        }
    }
}
