//! Fills the rings of the subscribers that are served from the journal, each in turn.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use spinwire_dataplane::multicast::{FrameWriter, ReplayRequest};
use spinwire_dataplane::wire::journal::Frame;

use super::syncer::Disk;
use super::{JournalError, JournalReader};

/// The bytes that one gets in its turn.
const TURN: u64 = 128 << 10;
/// Subscribers do not call when they have made room. The pause doubles while none has.
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

struct Replay {
    request: ReplayRequest,
    ring: FrameWriter,
    reader: Option<JournalReader>,
    /// The first message that no frame has covered.
    next: u64,
    /// Where the journal is known to go on, and whether the reader is at that message.
    ahead: (u64, bool),
}

impl Replay {
    /// Fills the ring for a turn. The journal's files have all before `written`.
    fn fill(&mut self, disk: &Disk, written: u64) -> Result<(), JournalError> {
        let (end, limit) = (self.request.range.end, self.ring.position() + TURN);
        let reader = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert(JournalReader::open(&disk.options.folder, self.next)?),
        };
        while self.next < end && self.ring.position() < limit {
            let (frame, body, next) = match self.ahead {
                (ahead, _) if ahead > self.next => {
                    (Frame::new(Frame::GAP, ahead.min(end), 0, Default::default()), &[][..], ahead)
                }
                (ahead, true) if ahead == self.next => {
                    let (frame, body) = reader.current();
                    (frame, body, ahead + 1)
                }
                _ if self.next >= written => break,
                _ => {
                    match reader.advance() {
                        Ok(true) => self.ahead = (reader.sequence(), true),
                        // Its end has been cut off under us.
                        Ok(false) => self.ahead = (written, false),
                        Err(error @ JournalError::Damaged { .. }) => {
                            disk.notice(format!("a replay has a gap: {error}"))
                        }
                        Err(error) => return Err(error),
                    }
                    continue;
                }
            };
            if !self.ring.put(&frame, body) {
                break;
            }
            self.next = next;
        }
        Ok(())
    }
}

pub struct Replayer {
    disk: Arc<Disk>,
    replays: Vec<Replay>,
    pause: Duration,
}

impl Replayer {
    pub fn new(disk: Arc<Disk>) -> Self {
        Self { disk, replays: Vec::new(), pause: SHORTEST_PAUSE }
    }

    /// Returns how long it can wait to be woken.
    pub fn step(&mut self) -> Duration {
        let (disk, mut has_moved) = (&*self.disk, false);
        while let Some(request) = disk.status.replays.pop() {
            let (ring, next) = (FrameWriter::new(request.ring.clone()), request.range.start);
            self.replays.push(Replay { request, ring, reader: None, next, ahead: (0, false) });
        }
        let written = disk.status.written.load(SeqCst);
        self.replays.retain_mut(|replay| {
            let before = replay.ring.position();
            // Its subscriber asks again, and is told that it has stalled.
            let is_sound = replay.request.owner.strong_count() > 0
                && replay
                    .fill(disk, written)
                    .inspect_err(|it| disk.notice(format!("a replay has failed: {it}")))
                    .is_ok();
            if replay.ring.position() != before {
                replay.ring.commit();
                replay.request.waker.wake();
                has_moved = true;
            }
            is_sound && replay.next < replay.request.range.end
        });
        if has_moved || self.replays.is_empty() {
            self.pause = SHORTEST_PAUSE;
            return if has_moved { Duration::ZERO } else { Duration::MAX };
        }
        let longer = LONGEST_PAUSE.min(2 * self.pause);
        std::mem::replace(&mut self.pause, longer)
    }
}
