//! The process's exit, for a program that frees nothing: its workers deliver what they have accepted,
//! and its nodes say their goodbyes.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::{Duration, Instant};

use spinwire_dataplane::worker::{Departure, give_way};

use super::{ControlThread, Inbox, sys};
use crate::address::WorkerId;
use crate::protocol::LONGEST_GOODBYE;
use crate::sync::lock;

static INBOXES: Mutex<Vec<Weak<Inbox>>> = Mutex::new(Vec::new());
/// The process that last started a node.
static PROCESS: AtomicU32 = AtomicU32::new(0);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

pub fn register(inbox: &Arc<Inbox>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| sys::hook_exit(note_status));
    let mut inboxes = lock(&INBOXES);
    inboxes.retain(|inbox| inbox.strong_count() > 0);
    inboxes.push(Arc::downgrade(inbox));
    PROCESS.store(std::process::id(), Relaxed);
}

extern "C" fn note_status(_: *mut c_void, status: c_int) {
    HAS_FAILED.store(status != 0, Relaxed);
}

pub extern "C" fn at_exit() {
    // In a forked child the mutex may be held by a thread that is not there.
    if PROCESS.load(Relaxed) != std::process::id() {
        return;
    }
    let inboxes: Vec<_> = lock(&INBOXES).iter().filter_map(Weak::upgrade).collect();
    let seize = |inbox: &Arc<Inbox>| inbox.call(ControlThread::seize_workers).unwrap_or_default();
    let mut workers: Vec<_> = inboxes.iter().map(seize).collect();
    wind_up(&mut workers);

    let (waiter, all_dropped) = mpsc::channel();
    for (inbox, workers) in inboxes.iter().zip(&workers) {
        let left = Vec::from_iter(workers.iter().filter(|it| it.1.has_left()).map(|it| it.0));
        let (waiter, is_orderly) =
            (waiter.clone(), left.len() == workers.len() && !HAS_FAILED.load(Relaxed));
        let _ = inbox.run(move |thread| {
            left.into_iter().for_each(|worker| thread.detach(worker));
            // A record that is left behind says that its node has died.
            thread.engine.cx.host.recorder.take_if(|_| is_orderly);
            thread.goodbye_waiters.push(waiter);
            thread.detect_closed_ports();
        });
    }
    drop(waiter);
    let _ = all_dropped.recv_timeout(Duration::from_nanos(LONGEST_GOODBYE));
}

/// All in turn, since they may be each other's peers.
fn wind_up(workers: &mut [Vec<(WorkerId, Departure)>]) {
    let mut idle_since = Instant::now();
    loop {
        let steps = workers.iter_mut().flatten().filter_map(|(_, departure)| departure.step());
        match steps.reduce(usize::max) {
            None => return,
            Some(0) => give_way(idle_since.elapsed()),
            Some(_) => idle_since = Instant::now(),
        }
    }
}

impl ControlThread {
    fn seize_workers(&mut self) -> Vec<(WorkerId, Departure)> {
        let monitors = self.engine.cx.host.monitors.iter_mut();
        let has_failed = HAS_FAILED.load(Relaxed);
        let seized =
            monitors.filter_map(|(&id, it)| Some((id, it.rescue.as_mut()?.seize(has_failed)?)));
        let seized = Vec::from_iter(seized);
        seized.iter().for_each(|&(worker, _)| self.engine.set_leaving(worker));
        seized
    }
}
