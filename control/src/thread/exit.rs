//! Holding the process's exit until its goodbyes are said, for a program that frees nothing.

use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::Duration;

use super::{Inbox, sys};
use crate::protocol::LONGEST_GOODBYE;
use crate::sync::lock;

static INBOXES: Mutex<Vec<Weak<Inbox>>> = Mutex::new(Vec::new());

pub fn register(inbox: &Arc<Inbox>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| sys::at_exit(await_goodbyes));
    let mut inboxes = lock(&INBOXES);
    inboxes.retain(|inbox| inbox.strong_count() > 0);
    inboxes.push(Arc::downgrade(inbox));
}

extern "C" fn await_goodbyes() {
    // In a forked child the mutex may be held by a thread that is not there.
    let Ok(inboxes) = INBOXES.try_lock() else { return };
    let (waiter, all_dropped) = mpsc::channel();
    for inbox in inboxes.iter().filter_map(Weak::upgrade) {
        let waiter = waiter.clone();
        let _ = inbox.run(move |thread| {
            thread.goodbye_waiters.push(waiter);
            thread.detect_closed_ports();
        });
    }
    drop((inboxes, waiter));
    let _ = all_dropped.recv_timeout(Duration::from_nanos(LONGEST_GOODBYE));
}
