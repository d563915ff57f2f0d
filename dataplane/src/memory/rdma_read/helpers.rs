//! The work on reliable connections that may block, which helper threads do, and its failures.

use std::io::ErrorKind;
use std::sync::{Arc, mpsc};

use super::pair::{Fault, Job};
use crate::base::{Counter, Request};
use crate::conduit::Io;
use crate::link::verbs::{CallError, ReliablePair};

/// No connection is opened while the helper threads have this much of our work.
const MAX_JOBS: usize = 32;
const MEMLOCK_NOTICE: &str = "cannot lock enough memory for RDMA READ, so large messages go in \
    chunks, which is slower; raise the limit with `ulimit -l unlimited`, or set read_queue_pairs to 0";

#[derive(Default)]
pub struct Helpers {
    /// Each unfinished job has a clone.
    jobs: Arc<()>,
    has_reported_memlock: bool,
    has_reported_call: bool,
}

impl Helpers {
    pub fn have_room(&self) -> bool {
        Arc::strong_count(&self.jobs) <= MAX_JOBS
    }

    pub fn set_up(
        &self,
        work: impl FnOnce() -> Result<ReliablePair, CallError> + Send + 'static,
        io: &Io,
    ) -> Job {
        let (finished, job) = mpsc::sync_channel(1);
        self.run(move || drop(finished.send(work())), io);
        job
    }

    pub fn run(&self, work: impl FnOnce() + Send + 'static, io: &Io) {
        let ticket = self.jobs.clone();
        io.control.request(Request::Run(Box::new(move || {
            work();
            drop(ticket);
        })));
    }

    pub fn report(&mut self, fault: &Fault, io: &Io) {
        io.counters.bump(Counter::ReadFailures);
        let Fault::Call(CallError { action, source }) = fault else { return };
        // The kernel's two answers to a limit on locked memory: one too low, and one of zero.
        if matches!(source.kind(), ErrorKind::OutOfMemory | ErrorKind::PermissionDenied) {
            if !std::mem::replace(&mut self.has_reported_memlock, true) {
                io.control.request(Request::Notice(MEMLOCK_NOTICE.into()));
            }
        } else if !std::mem::replace(&mut self.has_reported_call, true) {
            io.control.request(Request::Notice(format!(
                "cannot {action} for RDMA READ ({source}), so large messages go in chunks for a \
                 while; if read_failures keeps rising, set read_queue_pairs to 0"
            )));
        }
    }
}
