//! One seed's run: random hosts under random faults, then fair weather and a demand for progress.

use fastrand::Rng;
use spinwire_dataplane::base::{
    Cause, Counter, Limits, MICROSECOND, MILLISECOND, Nanos, new_failure,
};

use spinwire_dataplane::worker::Protection;

use crate::host::Setup;
use crate::network::{Path, Weather};
use crate::workload::{Style, Workload};
use crate::world::{Terms, World};
use crate::{pick, spread};

/// From the end of the faults until everything must have been delivered.
const TIME_TO_SETTLE: Nanos = 2_000 * MILLISECOND;

struct Scenario {
    rng: Rng,
    world: World,
    workload: Workload,
    terms: Terms,
    /// Whether the first two hosts share memory.
    has_rings: bool,
}

/// Panics if the workers break a promise. Returns a summary of the run, which a replay repeats.
pub fn run(seed: u64) -> Vec<u64> {
    let mut scenario = Scenario::new(seed);
    scenario.suffer();
    scenario.settle();
    scenario.part();
    let counters = Counter::ALL
        .iter()
        .map(|&counter| scenario.world.hosts.iter().map(|host| host.count(counter)).sum());
    counters.chain([scenario.world.now]).collect()
}

pub(crate) fn random_setup(rng: &mut Rng, rails: usize, eager_limit: usize, mtu: usize) -> Setup {
    let limits = Limits {
        eager_limit,
        unexpected_bytes: pick(rng, &[0, 4 << 10, 1 << 20]),
        unexpected_messages: pick(rng, &[1, 4, 1000, 1000]),
        copy_bytes: pick(rng, &[64 << 10, 1 << 20]),
        held_packets: pick(rng, &[2, 8, 24, 64]),
        direct_copy: rng.u8(..4) > 0,
        direct_threshold: 0,
        mirror: rails > 1 && rng.bool(),
        awake_peers: pick(rng, &[0, 64]),
        dormant_after: pick(rng, &[0, 100 * MICROSECOND]),
        ..Limits::default()
    };
    // The longest eager message must fit in the pool.
    let buffers = pick(rng, &[12, 24, 64]) + 2 * eager_limit / mtu;
    let pace = spread(rng, 200, 20 * MICROSECOND);
    Setup { limits, buffers, rails, port_room: pick(rng, &[8, 64, 256]), pace }
}

pub(crate) fn random_faults(rng: &mut Rng, fair: Weather, protection: Protection) -> Weather {
    let lateness = spread(rng, MICROSECOND, 2 * MILLISECOND);
    let path_mtu = if rng.u8(..20) == 0 { rng.usize(256..4096) } else { usize::MAX };
    let mut chance = |most: f64| pick(rng, &[0.0, 0.0, most / 10.0, most]);
    Weather {
        loss: chance(0.3),
        bursts: chance(0.02),
        duplication: chance(0.3),
        reordering: chance(0.5),
        damage: if matches!(protection, Protection::None) { 0.0 } else { chance(0.1) },
        strangers: chance(0.1),
        lateness,
        path_mtu,
        ..fair
    }
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (hosts, rails) = (pick(&mut rng, &[2, 2, 3, 4]), pick(&mut rng, &[1, 1, 2, 3]));
        let eager_limit = pick(&mut rng, &[0, 100, 1000, 1000, 5000, 5000, Limits::MAX_EAGER]);
        let any_mtu = rng.usize(256..=4096);
        let mtu = pick(&mut rng, &[256, 1024, 4096, any_mtu]);
        let setups: Vec<_> =
            (0..hosts).map(|_| random_setup(&mut rng, rails, eager_limit, mtu)).collect();
        let protection = pick(
            &mut rng,
            &[Protection::None, Protection::Checksum, Terms::ENCRYPTION, Terms::ENCRYPTION],
        );
        let terms = Terms { mtu, protection, ..Terms::default() };
        let fair = Weather {
            delay: spread(&mut rng, 500, 200 * MICROSECOND),
            rate: pick(&mut rng, &[1, 10, 100]),
            queue: pick(&mut rng, &[4, 32, 4096]) * mtu as u64,
            ..Weather::FAIR
        };
        let style = Style {
            gap: spread(&mut rng, 1, 200 * MICROSECOND),
            largest: pick(&mut rng, &[mtu, 10 * mtu, 40 * mtu]),
            put_back: pick(&mut rng, &[0.0, 0.05, 0.5]),
        };
        let weather = random_faults(&mut rng, fair, terms.protection);
        let mut world = World::new(rng.u64(..), &setups, weather);
        world.timeout = pick(&mut rng, &[10, 10_000]) * MILLISECOND;
        let mut workload = Workload::new(rng.fork(), hosts, style);
        workload.allow(rng.u32(40..200) / hosts as u32);
        Self { has_rings: rng.u8(..8) == 0, rng, world, workload, terms }
    }

    fn connect_all(&mut self) {
        for second in 1..self.world.hosts.len() {
            for first in 0..second {
                if self.world.are_joined(first, second) {
                    continue;
                } else if self.has_rings && second == 1 {
                    let pid = self.rng.bool().then(|| std::process::id() as i32);
                    self.world.connect_shm([0, 1], pid);
                    continue;
                }
                let rng = &mut self.rng;
                let terms = Terms {
                    first: [(); 2]
                        .map(|()| pick(rng, &[0u32, 1 << 31]).wrapping_sub(rng.u32(..100))),
                    handshake: [(); 2].map(|()| spread(rng, 0, 300 * MICROSECOND)),
                    ..self.terms
                };
                self.world.connect([first, second], terms);
            }
        }
    }

    fn run_for(&mut self, span: Nanos) {
        let limit = self.world.now + span;
        while self.world.now < limit {
            self.world.step(limit, |index, host| self.workload.turn(index, host));
        }
    }

    fn suffer(&mut self) {
        while self.workload.has_actions_left() {
            self.connect_all();
            let span = spread(&mut self.rng, 20 * MICROSECOND, 4 * MILLISECOND);
            self.run_for(span);
            self.strike();
        }
        let span = spread(&mut self.rng, 0, 20 * MILLISECOND);
        self.run_for(span);
    }

    fn strike(&mut self) {
        let Self { rng, world, .. } = self;
        let hosts = world.hosts.len();
        let from = rng.usize(..hosts);
        let to = (from + rng.usize(1..hosts)) % hosts;
        match rng.u8(..16) {
            0..3 => {
                let rail = rng.usize(..world.hosts[0].setup.rails);
                world.network.cuts.push(Path { from, to, rail });
            }
            3..6 => world.network.cuts.clear(),
            6..9 => world.pause(from, spread(rng, 0, 60 * MILLISECOND), rng.bool()),
            9..11 => {
                let fair = world.network.weather;
                world.network.weather = random_faults(rng, fair, self.terms.protection);
            }
            11 => {
                world.restart(from);
                self.workload.restart(from);
            }
            12 => self.disconnect(from, to),
            // A key's lifetime passes, with whatever is in flight.
            13 | 14 if world.network.cuts.is_empty() => world.jump(61_000 * MILLISECOND),
            _ => {}
        }
    }

    fn disconnect(&mut self, from: usize, to: usize) {
        let host = &mut self.world.hosts[from];
        if let Some(peer) = host.peers[to] {
            host.driver.disconnect(peer, new_failure(Cause::Aborted, "aborted"));
            self.world.collect(from);
        }
    }

    /// Every pair must connect, carry fresh messages, and deliver all that it has accepted.
    fn settle(&mut self) {
        self.world.heal();
        self.workload.is_settling = true;
        let deadline = self.world.now + TIME_TO_SETTLE;
        for fresh in [0, 6] {
            self.workload.allow(fresh);
            let mut span = 20 * MICROSECOND;
            loop {
                self.connect_all();
                self.run_for(span);
                span += span / 2;
                match self.workload.outstanding(&mut self.world.hosts) {
                    None if self.world.is_calm() => break,
                    what => assert!(self.world.now < deadline, "no progress: {what:?}"),
                }
            }
        }
    }

    /// Every resource must come back.
    fn part(&mut self) {
        let hosts = self.world.hosts.len();
        (0..hosts * hosts).for_each(|pair| self.disconnect(pair / hosts, pair % hosts));
        self.run_for(4 * MILLISECOND);
        for (index, host) in self.world.hosts.iter_mut().enumerate() {
            self.workload.cancel_all(index, host);
            assert!(host.core(|it| it.cx.is_whole()), "host {index} has not got everything back");
        }
        self.workload.audit();
    }
}
