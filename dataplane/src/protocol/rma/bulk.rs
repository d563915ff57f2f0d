//! A large put or get at its origin, where the bytes can move without passing through the conduit.
//!
//! On one host the target does the copying, in steps, so either end can stop it at any of them. With RDMA, the
//! end that takes the bytes reads them.

use super::access::{Access, Kept, send_request};
use super::{LARGE_GET, LARGE_PUT, Via};
use crate::memory::{Buffer, Reach, Transfer, Turn};
use crate::wire::Verb;

/// Each of the first three waits for an answer.
pub(super) enum Bulk {
    /// A target on this host is copying to or from the transfer's buffer.
    Invited(Transfer),
    /// The target is reading the access's buffer by RDMA.
    Pulled,
    Borrowing,
    Reading(Transfer),
    /// Whether all was read.
    Returning(bool),
    /// Whether all has moved, unless the last answer says otherwise.
    Ending(Reach, bool),
}

pub(super) enum Step {
    Waiting,
    Worked,
    Requested,
    /// It has taken effect, was denied, or must go in pieces.
    Over,
}

fn request(verb: u8, access: &Access, address: u64, via: &mut Via) -> bool {
    let fill = |to: &mut [u8]| to.copy_from_slice(&address.to_ne_bytes());
    send_request(verb.into(), (access.at, 0, access.len), (8, fill), via.endpoint, &mut via.cx.io)
}

impl Bulk {
    /// Whether an access that has not begun should go this way.
    pub fn suits(access: &Access, via: &Via) -> bool {
        matches!(access.kept, Kept::Put | Kept::Get)
            && !access.is_indirect
            && via.mover.is_direct(&access.buffer, &via.endpoint.conduit, &via.cx.io)
    }

    /// Sends the first request. Nothing if that must wait, or if the access now `is_indirect`.
    pub fn begin(access: &mut Access, via: &mut Via) -> Option<Self> {
        let (address, is_put) = (access.buffer.address(), matches!(access.kept, Kept::Put));
        if !via.mover.is_local() {
            let (verb, stage) =
                if is_put { (Verb::PULL, Self::Pulled) } else { (Verb::LEND, Self::Borrowing) };
            return request(verb, access, address, via).then_some(stage);
        }
        let mut transfer = Transfer::direct(0, 0, std::mem::take(&mut access.buffer));
        access.is_indirect = !via.mover.invite(&mut transfer, &via.cx.io);
        if !access.is_indirect
            && request(if is_put { Verb::PULL } else { Verb::PUSH }, access, address, via)
        {
            return Some(Self::Invited(transfer));
        }
        access.buffer = via.mover.end_invitation(transfer);
        None
    }

    /// Takes one step, given that every request has been answered.
    pub fn step(&mut self, access: &mut Access, via: &mut Via) -> Step {
        let (peer, ending) =
            (via.endpoint.peer, |is_whole| Self::Ending(Reach::default(), is_whole));
        let step;
        (*self, step) = match std::mem::replace(self, Self::Pulled) {
            Self::Pulled => {
                let pins = via.cx.reads.revoke(peer, LARGE_PUT, &via.cx.io);
                (Self::Ending(Reach { write: None, pins }, true), Step::Worked)
            }
            Self::Invited(transfer) => {
                access.buffer = via.mover.end_invitation(transfer);
                (ending(true), Step::Worked)
            }
            Self::Borrowing if access.denial.is_some() => (ending(false), Step::Worked),
            Self::Borrowing => {
                // The address is not used, but zero would say that there is none.
                let transfer = Transfer::direct(LARGE_GET, 1, std::mem::take(&mut access.buffer));
                (Self::Reading(transfer), Step::Worked)
            }
            Self::Reading(mut transfer) => {
                let (mover, mut means) = via.means();
                mover.step(&mut transfer, &mut Turn::Free, &mut means);
                match transfer.outcome() {
                    None => (Self::Reading(transfer), Step::Waiting),
                    Some(is_whole) => {
                        access.buffer = transfer.buffer;
                        (Self::Returning(is_whole), Step::Worked)
                    }
                }
            }
            Self::Returning(is_whole) => {
                match request(Verb::RETURN, access, is_whole.into(), via) {
                    true => (ending(is_whole), Step::Requested),
                    false => (Self::Returning(is_whole), Step::Waiting),
                }
            }
            Self::Ending(mut reach, is_whole) => {
                access.is_indirect |= !is_whole;
                let step = if reach.is_over() { Step::Over } else { Step::Waiting };
                (Self::Ending(reach, is_whole), step)
            }
        };
        step
    }

    /// Gives up on a connection that is ending. Returns what can still reach the access's buffer.
    pub fn cancel(self, buffer: &mut Buffer, via: &mut Via) -> Reach {
        let (peer, cx) = (via.endpoint.peer, &mut *via.cx);
        match self {
            Self::Pulled => Reach { write: None, pins: cx.reads.revoke(peer, LARGE_PUT, &cx.io) },
            Self::Invited(transfer) | Self::Reading(transfer) => {
                cx.reads.stop_reading(peer, &cx.io);
                let reach;
                (reach, *buffer) = via.mover.cancel(transfer, &cx.io);
                reach
            }
            Self::Ending(reach, _) => reach,
            Self::Borrowing | Self::Returning(_) => Reach::default(),
        }
    }
}
