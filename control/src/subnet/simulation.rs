//! The state machine against a seeded administrator that is slow, loses queries and restarts.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use spinwire_dataplane::base::{MILLISECOND as MS, Nanos};

use super::queries::{CacheEntry, LONGEST_WAIT, Limits, Queries, SharedCache, Step};
use super::question::{Group, NO_PATH, Outcome, Port, Question, Record, Reply};

const PATIENCE: Nanos = 20_000 * MS;
const UNKNOWN: u16 = 9999;
const GROUP: Group = Group { gid: std::net::Ipv6Addr::from_bits(0xff12 << 112), service_level: 0 };

impl SharedCache for BTreeMap<Port, CacheEntry> {
    fn read(&mut self, port: Port) -> Option<CacheEntry> {
        self.get(&port).copied()
    }

    fn write(&mut self, port: Port, entry: CacheEntry) {
        self.insert(port, entry);
    }
}

fn path(lid: u16) -> Question {
    Question::Path(Port { gid: Some(u128::from(lid).into()), path_bits: 0, lid: Some(lid) })
}

struct Rank {
    queries: Queries,
    /// The last that each question was settled with, and when.
    settled: BTreeMap<Question, (Nanos, Outcome)>,
    is_dead: bool,
}

/// One host and the administrator.
struct World {
    now: Nanos,
    ranks: Vec<Rank>,
    cache: BTreeMap<Port, CacheEntry>,
    chance: Rng,
    delay: Nanos,
    loss: f64,
    /// How many more queries get the reply by which rdma_cm says both "busy" and "no".
    doubts: usize,
    /// How often the administrator has restarted, which its answers depend on.
    life: u16,
    replies: Vec<(Nanos, usize, u32, Reply)>,
    asked: Vec<(Nanos, usize, Question)>,
}

impl World {
    fn new(seed: u64, ranks: usize) -> Self {
        let mut chance = Rng::with_seed(seed);
        let rank = |_| Rank {
            queries: Queries::new(Limits::ADMINISTRATOR, PATIENCE, chance.u64(..)),
            settled: BTreeMap::new(),
            is_dead: false,
        };
        let (ranks, (cache, replies, asked)) = ((0..ranks).map(rank).collect(), Default::default());
        Self {
            now: MS,
            ranks,
            cache,
            chance,
            delay: 0,
            loss: 0.,
            doubts: 0,
            life: 0,
            replies,
            asked,
        }
    }

    fn truth(&self, question: Question) -> Record {
        let lid = match question {
            Question::Path(port) => port.gid.unwrap().to_bits() as u16,
            _ => 0xc000,
        } + self.life;
        Record { lid, service_level: (lid % 16) as u8, ..Record::default() }
    }

    fn ask(&mut self, rank: usize, question: Question) -> Option<Outcome> {
        self.ranks[rank].queries.ask(self.now, question)
    }

    fn restart(&mut self) {
        self.life += 1;
        self.ranks.iter_mut().for_each(|rank| rank.queries.on_change(self.now));
    }

    fn serve(&mut self, rank: usize, id: u32, question: Question) {
        self.asked.push((self.now, rank, question));
        let reply = match self.chance.f64() {
            draw if draw < self.loss * 0.9 => return,
            draw if draw < self.loss * 0.95 => Reply::Failed("busy".into()),
            draw if draw < self.loss => {
                Reply::Granted(Record { service_level: 16, ..self.truth(question) })
            }
            _ if self.doubts > 0 => {
                self.doubts -= 1;
                Reply::Doubtful(NO_PATH.into())
            }
            _ if question == path(UNKNOWN) => Reply::Refused(NO_PATH.into()),
            _ => Reply::Granted(self.truth(question)),
        };
        let delay = self.chance.u64(self.delay / 2..=self.delay);
        self.replies.push((self.now + delay, rank, id, reply));
    }

    fn step(&mut self, length: Nanos) {
        for (_, rank, id, reply) in self.replies.extract_if(.., |reply| reply.0 <= self.now) {
            if !self.ranks[rank].is_dead {
                self.ranks[rank].queries.on_reply(self.now, id, reply, &mut self.cache);
            }
        }
        for index in (0..self.ranks.len()).filter(|&it| !self.ranks[it].is_dead).collect::<Vec<_>>()
        {
            for step in self.ranks[index].queries.advance(self.now, &mut self.cache) {
                match step {
                    Step::Ask { id, question, .. } => self.serve(index, id, question),
                    Step::Settle { question, outcome, .. } => {
                        self.ranks[index].settled.insert(question, (self.now, outcome));
                    }
                }
            }
        }
        self.now += length;
    }

    fn run_for(&mut self, span: Nanos) {
        (0..span / (20 * MS)).for_each(|_| self.step(20 * MS));
    }

    #[track_caller]
    fn run_until_idle(&mut self, step: Nanos) {
        let end = self.now + 3 * PATIENCE;
        while self.ranks.iter().any(|rank| !rank.is_dead && !rank.queries.is_idle()) {
            assert!(self.now < end, "questions stay open");
            self.step(step);
        }
    }

    #[track_caller]
    fn assert_all_know(&self, questions: impl Iterator<Item = Question>, why: &str) {
        for question in questions {
            for rank in self.ranks.iter().filter(|rank| !rank.is_dead) {
                assert_eq!(rank.settled[&question].1, Ok(self.truth(question)), "{why}");
                assert_eq!(rank.queries.latest(question), Some(Ok(self.truth(question))), "{why}");
            }
        }
    }
}

#[test]
fn all_ranks_together_ask_once_for_each_destination() {
    let mut world = World::new(0, 16);
    world.delay = 20 * MS;
    for rank in 0..16 {
        (0..3).flat_map(|_| 1..=100).for_each(|lid| assert_eq!(world.ask(rank, path(lid)), None));
    }
    world.run_until_idle(5 * MS);
    world.assert_all_know((1..=100).map(path), "at first");
    assert_eq!(world.ask(5, path(7)), Some(Ok(world.truth(path(7)))));
    assert_eq!(world.asked.len(), 100);

    world.restart();
    world.run_until_idle(5 * MS);
    world.assert_all_know((1..=100).map(path), "after a restart");
    assert_eq!(world.asked.len(), 200);
}

#[test]
fn a_quick_administrator_is_asked_no_faster_than_the_limit() {
    let mut world = World::new(0, 1);
    (1..=300).for_each(|lid| drop(world.ask(0, path(lid))));
    world.run_until_idle(MS / 2);
    for (before, (at, ..)) in world.asked.iter().enumerate() {
        assert!((before as u64) < 16 + (at - MS) / MS + 1, "query {before} at {at} ns");
    }
    assert!(world.asked.len() == 300 && world.now < 320 * MS);
}

#[test]
fn silence_brings_backoff_with_jitter_and_then_a_failure_on_time() {
    let tries = |seed| {
        let mut world = World::new(seed, 1);
        world.loss = 1.;
        world.ask(0, path(1));
        world.run_until_idle(5 * MS);
        let (at, outcome) = &world.ranks[0].settled[&path(1)];
        assert!(*at == MS + PATIENCE && outcome.as_ref().unwrap_err().contains("path to LID 1"));
        world.asked.windows(2).map(|pair| pair[1].0 - pair[0].0).collect::<Vec<_>>()
    };
    let (gaps, others) = (tries(1), tries(2));
    assert!(gaps[0] <= 250 * MS && gaps != others);
    assert!(
        gaps[3..].iter().all(|gap| (LONGEST_WAIT / 2..=LONGEST_WAIT).contains(gap)),
        "{gaps:?}"
    );
}

#[test]
fn a_silent_administrator_gets_one_window_at_a_time() {
    let mut world = World::new(0, 1);
    (world.delay, world.ranks[0].queries) =
        (100 * PATIENCE, Queries::new(Limits::ADMINISTRATOR, 2000 * MS, 0));
    (1..=500).for_each(|lid| drop(world.ask(0, path(lid))));
    world.run_until_idle(20 * MS);
    assert!(world.asked.windows(17).all(|span| span[16].0 - span[0].0 >= 125 * MS));
    assert_eq!(world.ranks[0].settled.values().filter(|it| it.1.is_err()).count(), 500);
}

#[test]
fn an_answer_counts_though_it_is_slower_than_every_timeout() {
    let mut world = World::new(0, 1);
    world.delay = 3 * LONGEST_WAIT;
    world.ask(0, path(1));
    world.run_until_idle(20 * MS);
    world.assert_all_know([path(1)].into_iter(), "slow");
}

#[test]
fn a_refusal_is_final_at_once_but_not_for_ever() {
    let mut world = World::new(0, 1);
    world.ask(0, path(UNKNOWN));
    world.run_for(40 * MS);
    assert!(world.ask(0, path(UNKNOWN)).unwrap().unwrap_err().contains("no such path"));
    world.run_for(1000 * MS);
    assert_eq!((world.asked.len(), world.ask(0, path(UNKNOWN))), (1, None));
}

#[test]
fn a_refusal_that_may_mean_busy_is_final_only_at_the_fourth_try() {
    for (doubts, is_granted) in [(3, true), (100, false)] {
        let mut world = World::new(0, 1);
        world.doubts = doubts;
        world.ask(0, path(1));
        world.run_until_idle(20 * MS);
        assert_eq!(world.ranks[0].settled[&path(1)].1.is_ok(), is_granted);
        assert!(world.asked.len() == 4 && world.now < 2000 * MS);
    }
}

#[test]
fn one_rank_takes_over_from_one_that_died_asking() {
    let mut world = World::new(0, 8);
    world.delay = 50 * MS;
    (0..8).for_each(|rank| drop(world.ask(rank, path(1))));
    world.step(MS);
    world.ranks[world.asked[0].1].is_dead = true;
    world.run_until_idle(MS);
    world.assert_all_know([path(1)].into_iter(), "after a death");
    assert!(world.asked.len() == 2 && world.now < 400 * MS);
}

#[test]
fn notes_that_cannot_be_true_are_passed_over() {
    let (good, late) = (World::new(0, 0).truth(path(1)), 400_000 * MS);
    let wrong = Record { lid: 77, ..good };
    for entry in [
        CacheEntry::Asking { until: Nanos::MAX },
        CacheEntry::Answer { asked_at: Nanos::MAX, record: wrong },
        CacheEntry::Answer { asked_at: 0, record: wrong },
        CacheEntry::Answer { asked_at: late, record: Record { lid: 0xc001, ..good } },
        CacheEntry::Answer { asked_at: late, record: Record { mtu: Some(100), ..good } },
    ] {
        let (mut world, Question::Path(port)) = (World::new(0, 1), path(1)) else { unreachable!() };
        world.now = late;
        world.cache.insert(port, entry);
        world.ask(0, path(1));
        world.run_for(40 * MS);
        world.assert_all_know([path(1)].into_iter(), &format!("{entry:?}"));
    }
}

#[test]
fn a_peer_with_a_new_lid_is_asked_for_again() {
    let mut world = World::new(0, 1);
    let renumbered = Question::Path(Port { gid: Some(1.into()), path_bits: 0, lid: Some(2) });
    for question in [path(1), renumbered] {
        assert_eq!(world.ask(0, question), None);
        world.run_until_idle(MS);
    }
    assert_eq!((world.asked.len(), world.ranks[0].queries.latest(path(1))), (2, None));
}

#[test]
fn a_new_connection_does_not_queue_behind_the_renewal_of_old_paths() {
    let mut world = World::new(0, 1);
    world.delay = 40 * MS;
    (1..=500).for_each(|lid| drop(world.ask(0, path(lid))));
    world.run_until_idle(20 * MS);
    world.restart();
    world.run_for(1020 * MS);
    let asked_at = world.now;
    assert!(world.asked.len() < 900 && world.ask(0, path(501)).is_none());
    world.run_until_idle(20 * MS);
    assert!(world.ranks[0].settled[&path(501)].0 - asked_at <= 100 * MS);
}

#[test]
fn a_group_is_joined_again_until_it_is_left_and_a_join_never_overtakes_a_leave() {
    let (mut world, join, leave) =
        (World::new(0, 1), Question::Join(GROUP), Question::Leave(GROUP));
    world.delay = 40 * MS;
    world.ask(0, join);
    world.run_until_idle(MS);
    world.ranks[0].queries.leave(world.now, GROUP);
    world.ask(0, join);
    world.run_until_idle(MS);
    let [_, (left_at, _, left), (joined_at, _, joined)] = world.asked[..] else { panic!() };
    assert!((left, joined) == (leave, join) && joined_at - left_at >= 20 * MS);

    world.loss = 1.;
    world.restart();
    world.run_for(5 * PATIENCE);
    world.loss = 0.;
    world.run_until_idle(20 * MS);
    world.assert_all_know([join].into_iter(), "after a long absence");

    world.ranks[0].queries.leave(world.now, GROUP);
    world.restart();
    world.asked.clear();
    world.run_until_idle(20 * MS);
    assert_eq!(world.asked.iter().map(|it| it.2).collect::<Vec<_>>(), [leave]);
}

#[test]
fn whatever_the_administrator_does_all_end_with_its_last_word() {
    for seed in 0..40 {
        let mut world = World::new(seed, 3);
        let mut waiting = HashMap::new();
        for _ in 0..6 {
            world.loss = [0., 0.3, 0.7, 1.][world.chance.usize(..4)];
            world.delay = [MS, 300 * MS, 3000 * MS][world.chance.usize(..3)];
            match world.chance.u8(..6) {
                0 | 1 => world.restart(),
                2 => world.ranks[2].is_dead = true,
                _ => {}
            }
            for _ in 0..10 {
                let (rank, lid) = (world.chance.usize(..2), world.chance.u16(1..=20));
                world.ask(2, path(lid));
                if world.ask(rank, path(lid)).is_none() {
                    waiting.insert((rank, lid), world.now);
                }
            }
            let span = world.chance.u64(..3000 * MS);
            world.run_for(span);
        }
        (world.loss, world.delay) = (0., MS);
        world.run_until_idle(20 * MS);
        for ((rank, lid), since) in waiting {
            let (at, outcome) = &world.ranks[rank].settled[&path(lid)];
            assert!(*at >= since, "seed {seed}");
            assert_eq!(*outcome, Ok(world.truth(path(lid))), "seed {seed}");
        }
    }
}
