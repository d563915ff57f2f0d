//! Two origins access one target under random faults, and a model says what each must see.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use spinwire_dataplane::base::{MICROSECOND, MILLISECOND};
use spinwire_dataplane::memory::{Atomic, AtomicOp, Atomics, Datatype};
use spinwire_dataplane::protocol::rma::{Notification, RegionKey, Rights};
use spinwire_dataplane::protocol::{Operation, Outcome};

use super::seeds::check_some_seeds;
use crate::host::Host;
use crate::network::Weather;
use crate::scenario::{random_faults, random_setup};
use crate::world::{Terms, World};
use crate::{payload, pick, spread};

/// Each origin has a share of the region to itself. A counter for both comes before those.
const SHARE: usize = 100_000;
const KEY: RegionKey = RegionKey::from_bits(1);

enum Expected {
    Bytes(Vec<u8>),
    Count,
    Denial,
    /// Whether an access without a completion was denied since the last flush.
    Flush(bool),
}

#[derive(Default)]
struct Origin {
    model: Vec<u8>,
    calls_left: u32,
    expected: VecDeque<(Operation, Expected)>,
    was_denied: bool,
    counts: Vec<u64>,
    /// The notifications that must come, in order.
    notices: VecDeque<u64>,
}

impl Origin {
    fn call(&mut self, index: usize, host: &mut Host, rng: &mut Rng) {
        let len = pick(rng, &[0, 8, 8, 200, 3000, 20_000, SHARE]) / 8 * 8;
        let (start, is_denied) = (rng.usize(..=SHARE - len) / 8 * 8, rng.u8(..8) == 0);
        let offset = if is_denied { 2 * SHARE + 16 - len } else { 8 + (index - 1) * SHARE + start };
        let (notice, mut at) = ((rng.u8(..4) == 0).then(|| rng.u64(..)), KEY.at(offset as u64));
        at = notice.map_or(at, |notice| at.notify(0, notice));
        let (peer, data, old) =
            (host.peer(0), payload(rng.usize(..1000), len), &mut self.model[start..][..len]);
        let (xor, call) = (Atomics::new(AtomicOp::Xor, Datatype::U64, data, &[]), rng.u8(..8));
        let (add, fetched) = (Atomic::add(1_u64), Expected::Bytes(old.to_vec()));
        let posted = host.sender(|it| match call {
            0 | 1 => it.put(peer, at, data).ok().map(|()| None),
            2 => Some(Some((
                it.post_put(peer, at, data.to_vec()).ok()?,
                Expected::Bytes(data.to_vec()),
            ))),
            3 | 4 => Some(Some((it.post_get(peer, at, vec![0; len]).ok()?, fetched))),
            5 => Some(Some((it.post_atomics(peer, at, xor, vec![0; len]).ok()?, fetched))),
            6 => Some(Some((
                it.post_atomics(peer, KEY.at(0), add.as_array(), vec![0; 8]).ok()?,
                Expected::Count,
            ))),
            _ => Some(Some((
                it.post_flush(peer, 0).ok()?,
                Expected::Flush(std::mem::take(&mut self.was_denied)),
            ))),
        });
        let Some(mut posted) = posted else { return };
        match call {
            6.. => {}
            _ if is_denied => {
                self.was_denied |= posted.is_none();
                posted.iter_mut().for_each(|(_, expected)| *expected = Expected::Denial);
            }
            0..3 => old.copy_from_slice(data),
            5 => old.iter_mut().zip(data).for_each(|(old, operand)| *old ^= operand),
            _ => {}
        }
        self.notices.extend(notice.filter(|_| call < 6 && !is_denied));
        self.expected.extend(posted);
        self.calls_left -= 1;
    }

    fn turn(&mut self, index: usize, host: &mut Host, rng: &mut Rng) {
        host.poll(|_, _| unreachable!("an origin gets no message"));
        while let Some(completion) = host.core(|it| it.next_completion()) {
            let (operation, expected) = self.expected.pop_front().expect("one completion each");
            assert_eq!(completion.operation, operation, "in order");
            match (expected, &completion.outcome) {
                (Expected::Bytes(bytes), Outcome::Accessed) => assert!(completion.buffer == bytes),
                (Expected::Count, Outcome::Accessed) => {
                    self.counts
                        .push(u64::from_ne_bytes(completion.buffer.try_into().expect("a word")));
                }
                (Expected::Denial | Expected::Flush(true), Outcome::Denied(_)) => {}
                (Expected::Flush(false), Outcome::Accessed) => {}
                (_, outcome) => panic!("unexpectedly {outcome:?}"),
            }
        }
        (0..rng.u32(..4).min(self.calls_left)).for_each(|_| self.call(index, host, rng));
    }
}

fn run(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let (rails, mtu) = (pick(&mut rng, &[1, 1, 2]), pick(&mut rng, &[256, 1024, 4096]));
    let setups = [(); 3].map(|()| random_setup(&mut rng, rails, 16 << 10, mtu));
    let terms = Terms { mtu, protection: Terms::ENCRYPTION, ..Terms::default() };
    let weather = random_faults(&mut rng, Weather::FAIR, terms.protection);
    let mut world = World::new(rng.u64(..), &setups, weather);
    let pid = rng.bool().then(|| std::process::id() as i32);
    if rng.bool() {
        drop(world.connect_shm([0, 1], pid))
    } else {
        world.connect([0, 1], terms)
    }
    world.connect([0, 2], terms);
    let region = world.hosts[0].core(|core| {
        let mut region =
            core.cx.regions.register(vec![0; 8 + 2 * SHARE].into()).expect("one piece");
        core.cx.regions.grant(&mut region, Rights::ALL, Some(KEY));
        region
    });
    let mut origins =
        [(); 2].map(|()| Origin { model: vec![0; SHARE], calls_left: 30, ..Origin::default() });
    let is_settled = |host: &mut Host| {
        let peer = host.peer(0);
        host.core(|it| it.status(peer).is_delivered)
    };
    for round in 0.. {
        let is_through =
            |it: &Origin| it.calls_left == 0 && it.expected.is_empty() && it.notices.is_empty();
        if origins.iter().all(is_through) && world.hosts[1..].iter_mut().all(is_settled) {
            break;
        }
        assert!(round < 2000, "no progress");
        match round {
            ..10 => world.pause(rng.usize(..3), spread(&mut rng, 0, 5 * MILLISECOND), rng.bool()),
            10 => world.heal(),
            _ => {}
        }
        let limit = world.now + MILLISECOND;
        while world.now < limit {
            world.step(limit, |index, host| {
                match index {
                    0 => {
                        _ = host.poll(|_, message| {
                            let notice = Notification::of(message.data()).map(|it| it.immediate);
                            assert_eq!(
                                notice,
                                origins[message.peer().index() - 1].notices.pop_front()
                            );
                        })
                    }
                    _ => origins[index - 1].turn(index, host, &mut rng),
                }
                host.wake_in(50 * MICROSECOND);
            });
        }
    }
    let mut counts = Vec::new();
    for (index, origin) in origins.into_iter().enumerate() {
        let mut share = vec![0; SHARE];
        region.read(8 + index * SHARE, &mut share);
        assert!(share == origin.model);
        counts.extend(origin.counts);
    }
    counts.sort_unstable();
    assert!(counts.into_iter().eq(0..region.atomic_u64(0).load(SeqCst)));
}

#[test]
fn each_access_takes_effect_once_and_in_its_turn() {
    check_some_seeds("each_access", 100, run);
}
