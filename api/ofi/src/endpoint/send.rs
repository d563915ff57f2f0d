//! Sends.

use spinwire::{Buffer, SendError};

use super::Endpoint;
use super::arguments::{Destination, Options};
use super::request::{Request, Role};
use crate::attributes::check_inject_size;
use crate::errno::{Errno, Result};
use crate::sys::*;

const ACKNOWLEDGED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
pub const UNSUPPORTED: u64 = FI_FENCE | FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

impl Endpoint {
    #[inline(always)]
    pub fn inject(&mut self, destination: Destination, bytes: &[u8]) -> Result<()> {
        check_inject_size(bytes.len())?;
        let Some(known) = self.peers.get(destination.to) else {
            return Err(self.unknown(destination.to));
        };
        let sent = self.operations.worker.send_tagged(known.peer, destination.envelope(), bytes);
        let number = sent.map_err(|error| known.explain(error))?;
        let direction = &self.completions.send;
        if let Some(counter) = &direction.counter {
            if direction.default_flags & ACKNOWLEDGED != 0 {
                // The count says that the message has arrived, so it must wait for that.
                let request = Request::new(0, FI_SEND | destination.kind.flag(), 0);
                self.unacknowledged.push(known.peer, number, request);
                return Ok(());
            }
            counter.count(true);
        }
        known.last_injected = number;
        Ok(())
    }

    /// `buffer` is told whether it must make a copy, as the program wants its memory back at once.
    #[inline(always)]
    pub fn send(
        &mut self,
        destination: Destination,
        options: Options,
        buffer: impl FnOnce(bool) -> Result<Buffer>,
    ) -> Result<()> {
        let Some(known) = self.peers.get(destination.to) else {
            return Err(self.unknown(destination.to));
        };
        let flags = self.completions.send.flags(options);
        if flags & UNSUPPORTED != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        let mut request = Request::new(options.context, FI_SEND | destination.kind.flag(), flags);
        let mut envelope = destination.envelope();
        if flags & FI_MATCH_COMPLETE != 0 {
            envelope = envelope.synchronous();
        } else if flags & ACKNOWLEDGED != 0 {
            let number = self.operations.worker.progress(known.peer).sent + 1;
            request.role = Role::Acknowledged(known.peer, number);
        }
        let posted =
            self.operations.send(request, known.peer, envelope, buffer(flags & FI_INJECT != 0)?);
        posted.or_else(|error| match known.explain(error) {
            SendError::Failed(failure) => self.completions.fail_at_once(request, failure),
            error => Err(error.into()),
        })
    }
}
