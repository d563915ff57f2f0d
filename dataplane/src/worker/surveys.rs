//! How surveys pass between the control thread, which makes and frees them, and a worker.

use crossbeam_utils::atomic::AtomicCell;

use super::ring_readers::RingReaders;
use super::{Core, Survey};

/// One survey is out at a time: ask again only when the last has been collected.
#[derive(Default)]
pub struct Surveys {
    blank: AtomicCell<Option<Box<Survey>>>,
    complete: AtomicCell<Option<Box<Survey>>>,
}

impl Surveys {
    /// The worker starts on it at its next upkeep, be that its owner's or a rescue's.
    pub fn ask(&self, rows: usize) {
        self.blank.store(Some(Survey::blank(rows)));
    }

    pub fn collect(&self) -> Option<Box<Survey>> {
        self.complete.take()
    }

    /// Takes a step of the survey that is `under_way`, or of one that has been asked for.
    pub(super) fn answer(
        &self,
        under_way: &mut Option<Box<Survey>>,
        core: &mut Core,
        readers: &RingReaders,
    ) {
        let Some(mut survey) = under_way.take().or_else(|| self.blank.take()) else { return };
        if survey.step(core, |index| readers.has_records(index)) {
            survey.thread = THREAD.with(|thread| *thread);
            self.complete.store(Some(survey));
        } else {
            *under_way = Some(survey);
        }
    }
}

// Kept, since asking is a system call.
thread_local!(static THREAD: u32 = rustix::thread::gettid().as_raw_pid().cast_unsigned());
