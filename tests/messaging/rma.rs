#![allow(unsafe_code, reason = "one test lends memory")]

use std::sync::atomic::Ordering::SeqCst;

use spinwire::{
    Atomic, AtomicOp, Atomics, Buffer, Completion, Datatype, Denial, DenialReason, Error,
    Notification, Number, Operation, Outcome, Region, RegionKey, Rights, SendError, Settings,
};

use crate::every_path;
use crate::support::{PATIENCE, Pair, accepted, counter, pattern, settings, until, with, worker};

const LEN: usize = 4 << 20;

/// `near` is the origin, and `far` has the region.
struct Window {
    pair: Pair,
    region: Region,
    key: RegionKey,
    is_mapped: bool,
}

impl Window {
    fn new(settings: Settings, is_mapped: bool) -> Self {
        let mut pair = Pair::new(settings);
        let region =
            if is_mapped { pair.far.allocate(LEN) } else { pair.far.register(vec![0; LEN]) };
        let mut window =
            Self { pair, region: region.unwrap(), key: RegionKey::from_bits(0), is_mapped };
        window.key = window.grant(Rights::ALL);
        window
    }

    /// A key, which the origin has mapped if the region can be.
    fn grant(&mut self, rights: Rights) -> RegionKey {
        let key = self.pair.far.grant(&mut self.region, rights).unwrap();
        let before = counter(&mut self.pair.near, "accesses_mapped");
        until(|| {
            let Pair { near, to_far, .. } = &mut self.pair;
            let nothing = match rights {
                Rights::READ => near.post_get(*to_far, key.at(0), Vec::new()),
                _ => near.post_put(*to_far, key.at(0), Vec::new()),
            };
            assert_eq!(self.end_of(nothing.unwrap()).outcome, Outcome::Accessed);
            !self.is_mapped || counter(&mut self.pair.near, "accesses_mapped") > before
        });
        key
    }

    #[track_caller]
    fn end_of(&mut self, operation: Operation) -> Completion {
        let mut completion = None;
        self.pair.until(|it| {
            completion = it.near.completion_of(operation);
            completion.is_some()
        });
        completion.unwrap()
    }

    fn flush(&mut self) -> Outcome {
        let flush = self.pair.near.post_flush(self.pair.to_far, 0).unwrap();
        self.end_of(flush).outcome
    }

    fn contents(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.read(offset, &mut bytes);
        bytes
    }

    /// The number after `atomic`, which must fetch `before`.
    #[track_caller]
    fn after<T: Number + PartialEq + std::fmt::Debug>(
        &mut self,
        before: T,
        atomic: Atomic<T>,
    ) -> T {
        self.region.write(8, before.as_bytes());
        let room = vec![0; size_of::<T>()];
        let posted =
            self.pair.near.post_atomics(self.pair.to_far, self.key.at(8), atomic.as_array(), room);
        assert_eq!(self.end_of(posted.unwrap()).data(), before.as_bytes());
        let after = T::read_from_bytes(&self.contents(8, size_of::<T>())).unwrap();
        self.region.write(8, before.as_bytes());
        self.pair.near.atomic(self.pair.to_far, self.key.at(8), atomic).unwrap();
        assert_eq!(self.flush(), Outcome::Accessed);
        assert_eq!(self.contents(8, size_of::<T>()), after.as_bytes(), "without a fetch");
        assert_eq!(self.contents(8 + size_of::<T>(), 4), [0; 4], "its neighbour");
        self.region.write(8, &[0; 8]);
        after
    }
}

/// By a direct copy, through the rings, in datagrams, and in a mapping.
fn every_window() -> impl Iterator<Item = Window> {
    let paths = every_path().into_iter().map(|settings| (settings, false));
    paths
        .chain([(settings("shm"), true)])
        .map(|(settings, is_mapped)| Window::new(settings, is_mapped))
}

fn reason(outcome: Outcome) -> DenialReason {
    let Outcome::Denied(Denial { reason, .. }) = outcome else { panic!("{outcome:?}") };
    reason
}

#[test]
fn puts_and_gets_of_every_size_take_effect_in_the_order_of_their_calls() {
    let sizes = [0, 1, 4, 8, 17, 1400, 5000, 16_384, 16_385, 20_000, 20_000, 70_001, 3 << 20, 9];
    for mut window in every_window() {
        let (key, peer, mut gets) = (window.key, window.pair.to_far, Vec::new());
        for (seed, len) in sizes.into_iter().enumerate() {
            let at = key.at(seed as u64 % 3 * 4);
            match seed % 2 {
                0 => window.pair.until(|it| accepted(it.near.put(peer, at, &pattern(seed, len)))),
                _ => window.pair.until(|it| it.near.post_put(peer, at, pattern(seed, len)).is_ok()),
            }
            window.pair.until(|it| {
                it.near.post_get(peer, at, vec![0; len]).map(|it| gets.push(it)).is_ok()
            });
        }
        for (seed, get) in gets.into_iter().enumerate() {
            assert!(window.end_of(get).data() == pattern(seed, sizes[seed]), "get {seed}");
        }
        assert_eq!(window.flush(), Outcome::Accessed);
        let served = window.region.served();
        assert!(window.is_mapped || (served.reads, served.writes) == (14, 15), "{served:?}");
    }
}

#[test]
fn a_large_access_on_one_host_is_a_direct_copy() {
    let mut window = Window::new(settings("shm"), false);
    let Pair { near, to_far, .. } = &mut window.pair;
    near.post_put(*to_far, window.key.at(0), pattern(1, LEN)).unwrap();
    let get = near.post_get(*to_far, window.key.at(0), vec![0; LEN]).unwrap();
    // Neither has bytes for the origin to move.
    until(|| {
        window.pair.far.poll();
        window.region.served().writes == 2
    });
    assert!(window.end_of(get).data() == pattern(1, LEN));
    assert_eq!(counter(&mut window.pair.far, "transfers_direct"), 1);
}

#[test]
fn gathered_buffers_are_put_and_filled() {
    for mut window in every_window() {
        let (mut from, mut to) = (pattern(1, 300_000), vec![0; 300_000]);
        let pieces = |all: &mut [u8], cut: usize| {
            let (first, second) = all.split_at_mut(cut);
            // SAFETY: both vectors are left alone until the completions.
            unsafe { Buffer::gathered([first, second].map(|it| (it.as_mut_ptr(), it.len()))) }
        };
        let Pair { near, to_far, .. } = &mut window.pair;
        near.post_put(*to_far, window.key.at(3), pieces(&mut from, 77)).unwrap();
        let get = near.post_get(*to_far, window.key.at(3), pieces(&mut to, 200_001)).unwrap();
        assert_eq!(window.end_of(get).outcome, Outcome::Accessed);
        assert!(to == from);
    }
}

#[test]
fn each_atomic_gives_the_right_value() {
    for mut it in every_window() {
        assert_eq!(it.after(5_u64, Atomic::load()), 5);
        assert_eq!(it.after(5_u64, Atomic::swap(u64::MAX)), u64::MAX);
        assert_eq!(it.after(u32::MAX, Atomic::add(3)), 2);
        assert_eq!(it.after(1_i64 << 32, Atomic::add(-1)), (1 << 32) - 1);
        assert_eq!(it.after(1.5_f32, Atomic::add(0.25)), 1.75);
        assert_eq!(it.after(1.5_f64, Atomic::add(-2.0)), -0.5);
        assert_eq!(it.after(1_i32, Atomic::min(-1)), -1);
        assert_eq!(it.after(1_u32, Atomic::min(u32::MAX)), 1);
        assert_eq!(it.after(-5_i64, Atomic::max(2)), 2);
        assert_eq!(it.after(5_u64, Atomic::max(u64::MAX)), u64::MAX);
        assert_eq!(it.after(-1.0_f64, Atomic::min(-2.0)), -2.0);
        assert_eq!(it.after(-1.0_f32, Atomic::max(-2.0)), -1.0);
        assert_eq!(it.after(1.0_f64, Atomic::max(f64::NAN)), 1.0);
        assert_eq!(it.after(0b1100_u64, Atomic::and(0b1010)), 0b1000);
        assert_eq!(it.after(0b1100_u32, Atomic::or(0b1010)), 0b1110);
        assert_eq!(it.after(0b1100_i32, Atomic::xor(0b1010)), 0b0110);
        assert_eq!(it.after(0xaabb_u64, Atomic::masked_swap(0x0ff0, 0x1234)), 0xa23b);
        assert_eq!(it.after(7_u64, Atomic::compare_swap(7, 9)), 9);
        assert_eq!(it.after(7_i32, Atomic::compare_swap(8, 9)), 7);
        assert_eq!(it.after(0.5_f64, Atomic::compare_swap(0.5, 2.0)), 2.0);
    }
}

#[test]
fn an_array_of_atomics_changes_and_fetches_each_number() {
    let bytes =
        |number: fn(u32) -> u32| Vec::from_iter((0..5000).map(number).flat_map(u32::to_ne_bytes));
    for mut window in every_window() {
        window.region.write(4, &bytes(|it| it));
        let (new, expected) = (bytes(|it| it + 10_000), bytes(|it| it & !1));
        let swap = Atomics::new(AtomicOp::CompareSwap, Datatype::U32, &new, &expected);
        let load = Atomics::new(AtomicOp::Load, Datatype::U32, &[], &[]);
        let Pair { near, to_far, .. } = &mut window.pair;
        let posted = [swap, load]
            .map(|it| near.post_atomics(*to_far, window.key.at(4), it, vec![0; 20_000]));
        let [before, after] = posted.map(|it| window.end_of(it.unwrap()).buffer);
        assert!(before == bytes(|it| it));
        assert!(after == bytes(|it| if it % 2 == 0 { it + 10_000 } else { it }));
    }
}

#[test]
fn atomics_whose_parts_do_not_fit_are_refused_at_once() {
    let Window { mut pair, key, .. } = Window::new(settings("shm"), false);
    for (op, datatype, operands, seconds, room, words) in [
        (AtomicOp::Xor, Datatype::F32, 4, 0, 0, "floats"),
        (AtomicOp::Add, Datatype::U64, 12, 0, 0, "whole number"),
        (AtomicOp::CompareSwap, Datatype::U64, 8, 0, 0, "second array"),
        (AtomicOp::Add, Datatype::U32, 8, 0, 4, "old values"),
    ] {
        let atomics = Atomics::new(op, datatype, &[0; 12][..operands], &[0; 12][..seconds]);
        let rejected =
            pair.near.post_atomics(pair.to_far, key.at(0), atomics, vec![0; room]).unwrap_err();
        assert!(
            matches!(rejected.error, SendError::Invalid(text) if text.contains(words)),
            "{rejected}"
        );
    }
}

#[test]
fn atomics_agree_between_a_mapping_records_and_the_owner() {
    const EACH: u64 = 3000;
    let mut target = worker(settings("auto"));
    let mut region = target.allocate(8).unwrap();
    let (key, address) = (target.grant(&mut region, Rights::ATOMIC).unwrap(), target.address());
    let ways =
        [settings("shm"), with(settings("shm"), &[("direct_copy", "false")]), settings("udp")];
    let mut seen = Vec::new();
    std::thread::scope(|scope| {
        let origins = ways.map(|settings| {
            let address = &address;
            scope.spawn(move || {
                let mut origin = worker(settings);
                let peer = origin.connect(address).unwrap();
                let add =
                    |_| origin.fetch_atomic(peer, key.at(0), Atomic::add(1_u64), PATIENCE).unwrap();
                Vec::from_iter((0..EACH).map(add))
            })
        });
        until(|| {
            (target.poll() != 0).then(|| seen.push(region.atomic_u64(0).fetch_add(1, SeqCst)));
            origins.iter().all(|it| it.is_finished())
        });
        origins.into_iter().for_each(|it| seen.extend(it.join().unwrap()));
    });
    seen.sort_unstable();
    assert!(seen.len() as u64 > 3 * EACH && seen.iter().copied().eq(0..seen.len() as u64));
}

#[test]
fn a_wrong_key_range_right_or_alignment_is_denied_and_changes_nothing() {
    for mut window in every_window() {
        let (all, readable, writable) =
            (window.key, window.grant(Rights::READ), window.grant(Rights::WRITE));
        let (wrong, peer, end) =
            (RegionKey::from_bits(all.to_bits() ^ 1), window.pair.to_far, LEN as u64);
        for len in [8, 50_000, 1 << 20] {
            let too_far =
                [all.at(end - len as u64 + 1), all.at(u64::MAX), all.at(u64::MAX - len as u64 / 2)];
            let places = too_far.map(|at| (at, at, DenialReason::Range)).into_iter();
            let others = [
                (wrong.at(0), wrong.at(0), DenialReason::Key),
                (readable.at(0), writable.at(0), DenialReason::Rights),
            ];
            for (to_put, to_get, expected) in places.chain(others) {
                let put = window.pair.near.post_put(peer, to_put, vec![1; len]).unwrap();
                let get = window.pair.near.post_get(peer, to_get, vec![1; len]).unwrap();
                window.pair.near.put(peer, to_put, &vec![1; len]).unwrap();
                let [put, get] = [put, get].map(|it| window.end_of(it));
                assert!(put.buffer == vec![1; len] && get.buffer == vec![1; len]);
                assert_eq!([put.outcome, get.outcome, window.flush()].map(reason), [expected; 3]);
                assert_eq!(window.flush(), Outcome::Accessed, "a denial is reported once");
            }
        }
        for (at, expected) in [
            (all.at(4), DenialReason::Alignment),
            (writable.at(0), DenialReason::Rights),
            (all.at(end), DenialReason::Range),
        ] {
            window.pair.near.atomic(peer, at, Atomic::add(1_u64)).unwrap();
            assert_eq!(reason(window.flush()), expected);
        }
        assert!(window.contents(0, LEN) == vec![0; LEN]);
        assert_eq!(window.after(1_u64, Atomic::add(1)), 2);
    }
}

#[test]
fn a_notification_follows_its_put_and_never_a_denied_one() {
    for mut window in every_window() {
        let Window { pair, region, key, .. } = &mut window;
        let (sizes, mut heard) = ([8, 5000, 100_000, 1 << 20], Vec::new());
        for (seed, len) in sizes.into_iter().enumerate() {
            let (denied, at) = (
                key.at(LEN as u64).notify(3, 99),
                key.at((seed << 20) as u64).notify(3, seed as u64),
            );
            pair.near.post_put(pair.to_far, denied, pattern(seed, len)).unwrap();
            pair.near.put(pair.to_far, at, &pattern(seed, len)).unwrap();
        }
        until(|| {
            pair.near.poll();
            pair.far.poll_with(|_, message| {
                let Notification { immediate, offset, len, .. } =
                    Notification::of(message.data()).unwrap();
                let mut bytes = vec![0; len as usize];
                region.read(offset as usize, &mut bytes);
                assert!(
                    message.channel() == 3
                        && bytes == pattern(immediate as usize, sizes[immediate as usize])
                );
                heard.push(immediate);
            });
            heard.len() >= sizes.len()
        });
        assert_eq!(heard, [0, 1, 2, 3]);
        pair.near.flush(pair.to_far, PATIENCE).unwrap();
    }
}

#[test]
fn a_target_that_never_polls_is_served_behind_a_message_that_waits() {
    for Window { mut pair, key, region: _region, .. } in every_window() {
        let (Pair { near, to_far, .. }, mut got) = (&mut pair, vec![0; 1 << 20]);
        near.send(*to_far, 0, b"nobody takes this").unwrap();
        near.put(*to_far, key.at(8), &pattern(1, 1 << 20)).unwrap();
        near.get(*to_far, key.at(8), &mut got, PATIENCE).unwrap();
        assert!(got == pattern(1, 1 << 20));
        for count in 0..20_u64 {
            assert_eq!(
                near.fetch_atomic(*to_far, key.at(0), Atomic::add(1), PATIENCE).unwrap(),
                count
            );
        }
        near.flush_remote(*to_far, PATIENCE).unwrap();
    }
}

#[test]
fn accesses_before_any_contact_wait_for_it() {
    for settings in every_path() {
        let (mut origin, mut target) = (worker(settings.clone()), worker(settings));
        let mut region = target.register(vec![0; 16]).unwrap();
        let key = target.grant(&mut region, Rights::ALL).unwrap();
        let peer = origin.peer(&target.address()).unwrap();
        origin.put(peer, key.at(0), b"12345678").unwrap();
        origin.atomic(peer, key.at(8), Atomic::add(7_u64)).unwrap();
        origin.finish().unwrap();
        assert_eq!(target.deregister(region).unwrap(), b"12345678\x07\0\0\0\0\0\0\0");
    }
}

#[test]
fn closing_or_finishing_reports_a_denial_that_no_flush_has() {
    for closes in [false, true] {
        let Window { mut pair, key, region: _region, .. } = Window::new(settings("udp"), false);
        pair.near.put(pair.to_far, key.at(LEN as u64), b"x").unwrap();
        let ended =
            if closes { pair.near.close(pair.to_far, PATIENCE) } else { pair.near.finish() };
        assert!(
            matches!(ended, Err(Error::Denied(it)) if it.to_string().contains("past the end")),
            "{ended:?}"
        );
    }
}

#[test]
fn deregistering_ends_accesses_that_are_under_way_and_not_the_connection() {
    for is_put in [true, false] {
        for Window { mut pair, region, key, is_mapped } in every_window() {
            let Pair { near, far, to_far, .. } = &mut pair;
            let post = |_| match is_put {
                true => near.post_put(*to_far, key.at(0), vec![1; LEN]).unwrap(),
                false => near.post_get(*to_far, key.at(0), vec![1; LEN]).unwrap(),
            };
            let posted = Vec::from_iter((0..8).map(post));
            far.poll();
            let mut bytes = far.deregister(region).unwrap();
            assert_eq!(bytes.len(), if is_mapped { 0 } else { LEN });
            bytes.fill(7);
            let mut outcomes = Vec::new();
            for operation in posted {
                let completion = near.wait(operation, PATIENCE).unwrap();
                assert!(!completion.buffer.contains(&7));
                outcomes.push(completion.outcome);
            }
            outcomes.retain(|it| *it != Outcome::Accessed);
            assert!(outcomes.into_iter().all(|it| reason(it) == DenialReason::Key));
            assert!(std::hint::black_box(bytes).iter().all(|&byte| byte == 7));
            let denied = near.get(*to_far, key.at(0), &mut [0; 8], PATIENCE);
            assert!(
                matches!(denied, Err(Error::Denied(it)) if it.reason == DenialReason::Key),
                "{denied:?}"
            );
        }
    }
}

#[test]
fn an_aborted_put_never_brings_what_its_buffer_holds_afterwards() {
    for _ in 0..5 {
        let Window { pair: Pair { mut near, mut far, to_far, .. }, region, key, .. } =
            Window::new(settings("shm"), false);
        let put = near.post_put(to_far, key.at(0), vec![1; LEN]).unwrap();
        until(|| far.poll() > 0 && region.atomic_u32(0).load(SeqCst) != 0);
        near.abort(to_far);
        let mut buffer = near.wait(put, PATIENCE).unwrap().buffer;
        buffer.fill(7);
        (0..100).for_each(|_| _ = far.poll());
        assert!(
            !far.deregister(region).unwrap().contains(&7) && std::hint::black_box(buffer)[0] == 7
        );
    }
}

#[test]
fn notifications_that_nobody_takes_hold_up_no_other_access() {
    for Window { mut pair, key, region: _region, .. } in every_window() {
        let peer = pair.to_far;
        let mut refusals = 0;
        pair.until(|it| {
            refusals = if (0..64).all(|_| accepted(it.near.put(peer, key.at(0).notify(1, 0), b"x")))
            {
                0
            } else {
                refusals + 1
            };
            refusals == 1000
        });
        pair.near.get(peer, key.at(0), &mut [0], PATIENCE).unwrap();
        pair.near.finish().ok();
    }
}

#[test]
fn a_target_can_leave_while_it_is_accessed_without_a_pause() {
    let Window { pair: Pair { mut near, far, to_far, .. }, key, region: _region, .. } =
        Window::new(settings("udp"), false);
    let get =
        |near: &mut spinwire::Worker| near.post_get(to_far, key.at(0), vec![0; 1 << 20]).is_ok();
    assert!((0..8).all(|_| get(&mut near)));
    near.wait_event(PATIENCE).unwrap();
    let leaving = std::thread::spawn(|| drop(far));
    until(|| {
        near.poll();
        near.next_completion().map(|_| get(&mut near));
        leaving.is_finished()
    });
}

#[test]
fn a_chosen_key_opens_one_region_at_a_time() {
    let (mut pair, key) = (Pair::new(settings("shm")), RegionKey::from_bits(1 << 63));
    let [mut first, mut second] = [1, 2].map(|byte| pair.far.register(vec![byte; 1]).unwrap());
    pair.far.grant_as(&mut first, Rights::READ, key).unwrap();
    assert!(matches!(pair.far.grant_as(&mut second, Rights::READ, key), Err(Error::KeyInUse)));
    assert!(
        pair.near
            .grant(&mut second, Rights::ALL)
            .unwrap_err()
            .to_string()
            .contains("another worker")
    );
    drop(first);
    pair.far.grant_as(&mut second, Rights::READ, key).unwrap();
    let mut got = [0];
    pair.near.get(pair.to_far, key.at(0), &mut got, PATIENCE).unwrap();
    assert_eq!(got, [2]);
}

#[test]
fn a_worker_accesses_its_own_region() {
    let (mut worker, mut got) = (worker(settings("shm")), vec![0; LEN]);
    let itself = worker.peer(&worker.address()).unwrap();
    for region in [worker.register(vec![0; LEN]), worker.allocate(LEN)] {
        let mut region = region.unwrap();
        let key = worker.grant(&mut region, Rights::ALL).unwrap();
        for seed in 0..5 {
            worker.put(itself, key.at(0), &pattern(seed, LEN)).unwrap();
            worker.get(itself, key.at(0), &mut got, PATIENCE).unwrap();
            assert!(got == pattern(seed, LEN));
        }
    }
}

#[test]
fn more_memory_than_the_host_has_is_refused() {
    let mut worker = worker(settings("shm"));
    for error in [
        worker.allocate(usize::MAX).unwrap_err(),
        worker.shared_pool(1 << 40, 1 << 40).unwrap_err(),
    ] {
        assert!(error.to_string().contains("cannot reserve"), "{error}");
    }
}
