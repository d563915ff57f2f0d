//! A completion queue that one thread at a time polls.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use rdma_sys::*;

use super::library::Owned;
use super::{Channel, Domain};
use crate::link::verbs::error::CallError;

pub struct Completion {
    pub id: u64,
    pub succeeded: bool,
    /// Of a receive that succeeded.
    pub len: u32,
    /// When it completed, on the adapter's clock, if that was asked for and the queue has it.
    pub cycles: Option<u64>,
}

/// The calls of an extended queue, which takes no lock and decodes only what is asked for. On mlx5
/// that saves a third of a poll.
#[derive(Clone, Copy)]
struct Extended {
    start_poll: unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int,
    read_byte_len: unsafe extern "C" fn(*mut ibv_cq_ex) -> u32,
    end_poll: unsafe extern "C" fn(*mut ibv_cq_ex),
}

pub struct CompletionQueue {
    pub(super) raw: Owned<ibv_cq>,
    extended: Option<Extended>,
    read_cycles: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u64>,
    poll_attributes: ibv_poll_cq_attr,
}

impl CompletionQueue {
    /// The caller keeps `domain` and `channel` for longer than the queue.
    pub(super) fn new(
        domain: &Domain,
        channel: Option<&Channel>,
        depth: usize,
        is_stamped: bool,
    ) -> Result<Self, CallError> {
        let (library, context) = (domain.library(), domain.device().context.raw());
        let channel = channel.map_or(ptr::null_mut(), |channel| channel.raw.raw());
        let (mut fields, mut read_cycles) = (ibv_create_cq_wc_flags::IBV_WC_EX_WITH_BYTE_LEN, None);
        if is_stamped {
            fields |= ibv_create_cq_wc_flags::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
        }
        let own = |raw| {
            // SAFETY: both calls below make what this destroys.
            unsafe { Owned::new("create a completion queue", raw, library.ibv_destroy_cq) }
        };
        // SAFETY: the context and the channel are open, and all zeros are valid attributes. An
        // extended queue starts with a plain one.
        let extended = domain.extensions.create_cq_ex.and_then(|create| unsafe {
            let queue = create(
                context,
                &mut ibv_cq_init_attr_ex {
                    cqe: depth as u32,
                    channel,
                    wc_flags: fields.0.into(),
                    comp_mask: ibv_cq_init_attr_mask::IBV_CQ_INIT_ATTR_MASK_FLAGS.0,
                    flags: ibv_create_cq_attr_flags::IBV_CREATE_CQ_ATTR_SINGLE_THREADED.0,
                    ..std::mem::zeroed()
                },
            );
            let raw = own(queue.cast()).ok()?;
            let calls = Extended {
                start_poll: (*queue).start_poll?,
                read_byte_len: (*queue).read_byte_len?,
                end_poll: (*queue).end_poll?,
            };
            read_cycles = (*queue).read_completion_ts.filter(|_| is_stamped);
            Some((raw, Some(calls)))
        });
        let (raw, extended) = match extended {
            Some(made) => made,
            None => {
                let create = library.ibv_create_cq;
                // SAFETY: the context and the channel are open.
                (
                    own(unsafe { create(context, depth as c_int, ptr::null_mut(), channel, 0) })?,
                    None,
                )
            }
        };
        Ok(Self { raw, extended, read_cycles, poll_attributes: ibv_poll_cq_attr { comp_mask: 0 } })
    }

    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        self.poll_for::<false>()
    }

    #[inline(always)]
    pub fn poll_for<const IS_STAMPED: bool>(&mut self) -> Option<Completion> {
        let Some(calls) = &self.extended else { return self.poll_plain() };
        let queue = self.raw.raw().cast::<ibv_cq_ex>();
        // SAFETY: the queue is an extended one, and is read between the start and end of a poll.
        unsafe {
            if (calls.start_poll)(queue, &mut self.poll_attributes) != 0 {
                return None;
            }
            let len = (calls.read_byte_len)(queue);
            let cycles = self.read_cycles.filter(|_| IS_STAMPED).map(|read| read(queue));
            let (id, status) = ((*queue).wr_id, (*queue).status);
            (calls.end_poll)(queue);
            Some(Completion { id, succeeded: status == ibv_wc_status::IBV_WC_SUCCESS, len, cycles })
        }
    }

    #[inline]
    fn poll_plain(&mut self) -> Option<Completion> {
        std::hint::cold_path();
        let mut entry = MaybeUninit::<ibv_wc>::zeroed();
        // SAFETY: the queue is alive, and all zeros is a valid entry for it to fill in.
        let entry = unsafe {
            (ibv_poll_cq(self.raw.raw(), 1, entry.as_mut_ptr()) > 0)
                .then(|| entry.assume_init_ref())?
        };
        let succeeded = entry.status == ibv_wc_status::IBV_WC_SUCCESS;
        Some(Completion { id: entry.wr_id, succeeded, len: entry.byte_len, cycles: None })
    }
}
