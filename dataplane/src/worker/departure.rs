//! Winding a worker up at the process's exit, for an owner that has not dropped it.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::gate::Seizure;
use super::lifecycle;

/// How long another thread has to come out of its handler. It may be waiting for the one that exits.
const HANDLER_PATIENCE: Duration = Duration::from_secs(2);

/// The exiting thread drives it. Keep it until the process is about to end, as it holds the owner.
pub struct Departure {
    seizure: Seizure<Engine>,
    /// Then nobody may take what was sent for all that was meant to be.
    has_failed: bool,
    stage: Stage,
}

enum Stage {
    /// The owner may be inside, since then.
    Waiting(Instant),
    /// It is never dropped: frames that called `exit` may be using it, and nothing needs freeing.
    Leaving(Box<ManuallyDrop<Engine>>),
    Left,
    /// Its peers will find it dead.
    Abandoned,
}

impl Departure {
    pub(super) fn new(seizure: Seizure<Engine>, has_failed: bool) -> Self {
        Self { seizure, has_failed, stage: Stage::Waiting(Instant::now()) }
    }

    /// Returns the work done, or nothing once there is no more to do.
    pub fn step(&mut self) -> Option<usize> {
        let stage = std::mem::replace(&mut self.stage, Stage::Abandoned);
        let (stage, work) = catch_unwind(AssertUnwindSafe(|| self.advance(stage))).ok()?;
        self.stage = stage;
        matches!(self.stage, Stage::Waiting(_) | Stage::Leaving(_)).then_some(work)
    }

    /// Whether every connection has been ended.
    pub fn has_left(&self) -> bool {
        matches!(self.stage, Stage::Left)
    }

    fn advance(&mut self, stage: Stage) -> (Stage, usize) {
        match stage {
            Stage::Waiting(since) => match self.seizure.take() {
                Poll::Ready(Some(engine)) => (self.begin(engine), 1),
                Poll::Pending if since.elapsed() < HANDLER_PATIENCE => (stage, 0),
                _ => (Stage::Abandoned, 0),
            },
            Stage::Leaving(mut engine) => match engine.wind_up(!self.has_failed) {
                Some(work) => (Stage::Leaving(engine), work),
                None => (end(&mut engine, !self.has_failed), 0),
            },
            over => (over, 0),
        }
    }

    fn begin(&self, engine: Engine) -> Stage {
        let mut engine = Box::new(ManuallyDrop::new(engine));
        // A message that is half written would go out with the others.
        if engine.core.is_filling {
            return end(&mut engine, false);
        }
        engine.core.abort_slot();
        lifecycle::end_loans(&mut engine.core);
        engine.core.uncork();
        if self.has_failed {
            engine.core.groups.close_all();
            std::mem::forget(std::mem::take(&mut engine.core.groups));
        }
        Stage::Leaving(engine)
    }
}

fn end(engine: &mut Engine, is_orderly: bool) -> Stage {
    lifecycle::end_all(&mut engine.core, is_orderly);
    engine.core.groups.close_all();
    Stage::Left
}
