//! Sleeping and rescues, with a stand-in for the control thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::*;
use crate::base::{Cause, Clock, Counters, MemoryOptions, Pool, new_failure, new_peer};
use crate::link::shm::Doorbell;

struct OnRequest<F>(F);

impl<F: Fn() + Send> Control for OnRequest<F> {
    fn request(&self, _: Request) {
        self.0();
    }
}

/// A worker that has mail about `ended` peers, each of which makes it ask something of `control`.
fn parts(ended: u32, control: impl Fn() + Send + 'static) -> Parts {
    let mailbox = Mailbox::new(Doorbell::create().unwrap().0);
    for peer in (0..ended).map(|index| new_peer(index, 1)) {
        mailbox.post(Command::Ended { peer, failure: new_failure(Cause::Dead, ""), handled: None });
    }
    Parts {
        limits: Limits::default(),
        clock: Clock::monotonic(),
        counters: Counters::default(),
        ports: Vec::new(),
        pool: Pool::new(8, MemoryOptions::default()).unwrap(),
        mailbox,
        surveys: Arc::default(),
        control: Box::new(OnRequest(control)),
    }
}

#[test]
fn a_call_that_the_last_poll_answers_is_not_slept_through() {
    const LONG: Duration = Duration::from_secs(60);
    const SHORT: Duration = Duration::from_millis(5);
    let (mut driver, _) = Driver::new(parts(0, || {})).unwrap();
    let mut doze = |meanwhile: fn(&Doorbell), limit| {
        assert!(driver.prepare_to_sleep());
        meanwhile(driver.doorbell());
        assert_eq!(driver.poll(), Some(0));
        let start = Instant::now();
        driver.sleep(limit);
        start.elapsed()
    };
    assert!(doze(Doorbell::wake, LONG) < LONG);
    assert!(doze(|doorbell| doorbell.ring_for_peer(0), LONG) < LONG);
    assert!(doze(|_| {}, SHORT) >= SHORT, "with no call it sleeps");
}

#[test]
fn a_panic_in_a_rescue_leaves_the_worker_unusable_and_says_so() {
    let (mut driver, mut rescuer) = Driver::new(parts(1, || panic!("staged"))).unwrap();
    assert_eq!([rescuer.rescue(), rescuer.rescue()], [Rescued::Occupied; 2]);
    assert_eq!((driver.poll(), driver.core(|_| ())), (None, None));
    assert!(driver.take_rescue_panic());
}

#[test]
fn a_rescue_takes_no_further_step_once_the_owner_is_back() {
    let requests_made = |owner_returns: bool| {
        let made = Arc::new(AtomicUsize::new(0));
        let count = made.clone();
        let mut engine = Engine::new(parts(100, move || _ = count.fetch_add(1, Relaxed)));
        rescue::visit(&mut engine, &|| owner_returns && made.load(Relaxed) > 0);
        made.load(Relaxed)
    };
    // Two for each peer, and a step obeys 16 commands.
    assert_eq!((requests_made(false), requests_made(true)), (200, 32));
}
