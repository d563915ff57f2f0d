//! Two live workers, and a script that tampers with what passes between them.
//!
//! Any bytes are a script. Whatever it does, neither worker may panic or spin, and once they have
//! parted each must have all of its resources back.

mod groups;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use spinwire_dataplane::base::{
    Cause, Limits, MICROSECOND, Nanos, SharedRegion, TimeSource, new_failure,
};
use spinwire_dataplane::link::shm::RING_SIZES;
use spinwire_dataplane::memory::{AtomicOp, Atomics, Datatype};
use spinwire_dataplane::protocol::rma::{RegionKey, Rights};
use spinwire_dataplane::protocol::{Envelope, Selector};
use spinwire_dataplane::wire::{Drain, HEADER, MAX_RECORD};

pub use self::groups::groups;
use crate::host::{Host, Setup};
use crate::network::{Path, Weather};
use crate::payload;
use crate::world::{Terms, World};

/// Steps of the world for which the workers run after each line of a script.
const STEPS: usize = 6;
const LINES: usize = 200;
const KEY: RegionKey = RegionKey::from_bits(1);

struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn number(&mut self) -> usize {
        usize::from(self.byte()) | usize::from(self.byte()) << 8
    }

    fn size(&mut self) -> usize {
        usize::from(self.byte()) << (self.byte() % 10)
    }

    /// A word that differs from `old` by a little, by a few bits, or wholly.
    fn mangle(&mut self, old: u64) -> u64 {
        let (how, shift) = (self.byte(), self.byte() % 8 * 8);
        match how % 4 {
            0 => old.wrapping_add((i64::from(self.byte() as i8) as u64) << shift),
            1 => old ^ (self.number() as u64) << shift,
            2 => old | u64::MAX >> shift,
            _ => u64::from_le_bytes(std::array::from_fn(|_| self.byte())),
        }
    }
}

fn world() -> World {
    let limits = Limits {
        eager_limit: 1000,
        max_message: 64 << 10,
        unexpected_bytes: 2000,
        unexpected_messages: 8,
        copy_bytes: 64 << 10,
        held_packets: 16,
        direct_threshold: 0,
        ..Limits::default()
    };
    let setup = Setup { limits, buffers: 32, rails: 2, port_room: 32, pace: 2 * MICROSECOND };
    World::new(0, &[setup; 2], Weather::FAIR)
}

/// Forges datagrams with a valid connection id, each from a real one.
pub fn packets(script: &[u8]) {
    let mut world = world();
    world.connect([0, 1], Terms { mtu: 512, first: [u32::MAX - 3; 2], ..Terms::default() });
    let (seen, to_drop) =
        (Rc::new(RefCell::new(Vec::<(Path, Vec<u8>)>::new())), Rc::new(RefCell::new(0u8)));
    let (record, mask) = (seen.clone(), to_drop.clone());
    world.network.filter = Some(Box::new(move |path, datagram| {
        record.borrow_mut().push((path, datagram.to_vec()));
        mask.replace_with(|mask| *mask >> 1) & 1 == 0
    }));
    follow(&mut world, Script(script), |world, script| {
        let seen = seen.borrow();
        let how = script.byte();
        let Some((path, mut datagram)) = seen.iter().nth_back(usize::from(how % 8)).cloned() else {
            return;
        };
        if how & 0x80 != 0 {
            *to_drop.borrow_mut() = script.byte();
            return;
        } else if how & 0x40 != 0 {
            datagram.resize(HEADER + script.number() % 512, 0);
        }
        for _ in 0..how >> 3 & 7 {
            // Before the connection id or past it, and on every field's boundary.
            let place =
                [0, 16 + 2 * usize::from(script.byte() % 64)][usize::from(script.byte() > 40)];
            if let Some(word) = datagram.get_mut(place..).and_then(<[u8]>::first_chunk_mut) {
                *word = script.mangle(u64::from_le_bytes(*word)).to_le_bytes();
            }
        }
        // It comes before the original, if that is still on its way.
        world.network.inject(world.now, path, datagram);
    });
}

/// Overwrites the rings and the shared words. Direct copies are refused, as they would write
/// wherever a forged address pointed in this very process.
pub fn rings(script: &[u8]) {
    let mut world = world();
    let file = world.connect_shm([0, 1], None);
    let region = SharedRegion::open(&file, 1..=usize::MAX, false).expect("our own segment");
    follow(&mut world, Script(script), |_, script| {
        let how = usize::from(script.byte());
        let ring = 4096 + (how >> 1 & 3) * (RING_SIZES.start() + MAX_RECORD);
        let place = match how & 1 {
            0 => 128 * (how >> 4) + (how & 8),
            _ => ring + 8 * (script.number() % (16 << (how >> 3 & 7))),
        };
        let word = region.word(place);
        word.store(script.mangle(word.load(Relaxed)), Relaxed);
    });
}

fn follow(world: &mut World, mut script: Script, mut tamper: impl FnMut(&mut World, &mut Script)) {
    let mut refuses = [false; 2];
    let _regions = [0, 1].map(|index| {
        world.hosts[index].core(|core| {
            let mut region = core.cx.regions.register(vec![0; 64 << 10].into()).expect("one piece");
            core.cx.regions.grant(&mut region, Rights::ALL, Some(KEY));
            region
        })
    });
    run(world, refuses, 10 * MICROSECOND);
    for _ in 0..LINES {
        if script.0.is_empty() {
            break;
        }
        let line = script.byte();
        let index = usize::from(line & 1);
        match line >> 1 & 15 {
            call @ (0..7 | 8) => {
                make_call(&mut world.hosts[index], 1 - index, call, &mut script);
                world.collect(index);
            }
            7 => refuses[index] ^= true,
            _ => tamper(world, &mut script),
        }
        run(world, refuses, [0, 0, 0, 1, 4, 10, 100, 50_000][usize::from(line >> 5)] * MICROSECOND);
    }
    run(world, [false; 2], 100 * MICROSECOND);
    for (index, host) in world.hosts.iter_mut().enumerate() {
        host.driver.disconnect(host.peer(1 - index), new_failure(Cause::Aborted, "aborted"));
        host.core(|core| {
            while let Some(claim) = core.claim(Selector::any()) {
                core.receive_claimed(claim, Vec::new().into()).expect("its own claim");
            }
            while core.next_completion().is_some() {}
            assert!(core.cx.is_whole());
        });
    }
}

fn make_call(host: &mut Host, other: usize, call: u8, script: &mut Script) {
    let (peer, data) = (host.peer(other), payload(0, script.size()));
    let from_peer = Selector::any().source(peer);
    // Any answer will do: the connection may have been cut off.
    match call {
        0 => _ = host.sender(|it| it.send(peer, script.byte() % 2, data)),
        1 => _ = host.sender(|it| it.send_timed(peer, 0, data, TimeSource::Monotonic)),
        2 => _ = host.sender(|it| it.send_tagged(peer, 0, data)),
        3 => {
            _ = host.sender(|it| it.post_send(peer, Envelope::new(1).synchronous(), data.to_vec()))
        }
        4 => _ = host.core(|it| it.post_receive(from_peer, data.to_vec().into())),
        5 => {
            _ = host
                .driver
                .batch(|it| (0..20).all(|_| it.send(peer, 1, payload(0, data.len() % 300)).is_ok()))
        }
        6 => host.core(|it| it.inquire(peer, Drain::Copies)),
        _ => {
            let (how, at) = (script.byte(), KEY.at(script.size() as u64));
            let at = if how & 4 != 0 { at.notify(0, 0) } else { at };
            let add = Atomics::new(AtomicOp::Add, Datatype::U32, data, &[]);
            host.sender(|it| match how & 3 {
                0 => _ = it.put(peer, at, data),
                1 => _ = it.post_put(peer, at, data.to_vec()),
                2 => _ = it.post_get(peer, at, data.to_vec()),
                _ => _ = it.post_atomics(peer, at, add, data.to_vec()),
            });
        }
    }
}

fn run(world: &mut World, refuses: [bool; 2], span: Nanos) {
    let limit = world.now + span;
    world.hosts.iter_mut().for_each(|host| host.wake_in(0));
    for _ in 0..STEPS * span.div_ceil(MICROSECOND).min(10) as usize {
        world.step(limit, |index, host| {
            host.poll(|_, message| {
                std::hint::black_box(message.data().last());
                if refuses[index] {
                    message.put_back();
                }
            });
        });
    }
}
