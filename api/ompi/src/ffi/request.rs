//! Requests. The program holds a [`Request`], and while that is under way the worker holds an
//! [`Active`]. Either may let go first, and the last returns it to a pool.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, offset_of};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use spinwire::{Operation, Peer};

use super::object::{release, retain};
use super::sys::*;
use super::{Communicator, Data, Shared, Span, Staging, calls, uses_threads};

/// The values of `req_complete`, but for the address of a waiter.
const PENDING: *mut c_void = null_mut();
const COMPLETED: *mut c_void = std::ptr::without_provenance_mut(1);

/// A chain of unused requests.
static POOL: Shared<*mut Inner> = Shared::new(null_mut());

/// The arguments of a send or a receive.
#[derive(Clone, Copy)]
pub struct Call {
    pub data: Data,
    pub rank: c_int,
    pub tag: c_int,
    pub communicator: Communicator,
}

#[repr(C)]
struct Inner {
    base: ompi_request_t,
    holders: AtomicU32,
    next_unused: *mut Inner,
    /// Of a receive: its last operation, and the bits of the peer that it names, or zero.
    operation: Cell<Operation>,
    source: Cell<u64>,
    staging: Cell<Option<Box<Staging>>>,
    /// Of a persistent request: what each start does, with the mode if it is a send.
    call: Option<(Call, Option<mca_pml_base_send_mode_t>)>,
}

const _: () = assert!(offset_of!(Inner, base) == 0);

pub struct Request(*mut Inner);

impl Request {
    /// A request that is under way from the start.
    #[inline(always)]
    pub fn start_new(communicator: Communicator) -> (Self, Active) {
        let request = Self::new(communicator, 2);
        request.reset();
        let active = Active(Self(request.0));
        (request, active)
    }

    pub fn persistent(call: Call, mode: Option<mca_pml_base_send_mode_t>) -> Self {
        let request = Self::new(call.communicator, 1);
        // SAFETY: nothing else has it yet, and the call's datatype is live.
        unsafe {
            retain(call.data.datatype.cast());
            let Inner { base, call: kept, .. } = &mut *request.0;
            (base.req_persistent, base.req_state) = (true, OMPI_REQUEST_INACTIVE);
            (base.req_complete, base.req_status) = (COMPLETED, ompi_request_empty.req_status);
            *kept = Some((call, mode));
        }
        request
    }

    #[inline(always)]
    fn new(communicator: Communicator, holders: u32) -> Self {
        // SAFETY: an unused request is the pool's alone, and the communicator is live.
        unsafe {
            let inner = POOL.with(|first| {
                let inner = if first.is_null() { allocate() } else { *first };
                *first = (*inner).next_unused;
                inner
            });
            retain(communicator.0.cast());
            (*inner).base.req_mpi_object.comm = communicator.0;
            (*inner).base.req_complete_cb = None;
            (*inner).holders = holders.into();
            Self(inner)
        }
    }

    #[inline(always)]
    fn reset(&self) {
        // SAFETY: nothing waits for a request that is not under way.
        let base = unsafe { &mut (*self.0).base };
        (base.req_complete, base.req_state) = (PENDING, OMPI_REQUEST_ACTIVE);
    }

    /// Puts a persistent request under way, and gives what it is to do.
    pub fn start(&self) -> Option<(Active, Call, Option<mca_pml_base_send_mode_t>)> {
        // SAFETY: we hold it, and this field never changes meanwhile.
        let (call, mode) = unsafe { (*self.0).call }?;
        self.reset();
        self.add_holders(1);
        Some((Active(Self(self.0)), call, mode))
    }

    /// Returns how many there were.
    #[inline(always)]
    fn add_holders(&self, change: i32) -> u32 {
        // SAFETY: we hold it.
        let holders = unsafe { &(*self.0).holders };
        if uses_threads() {
            return holders.fetch_add(change as u32, AcqRel);
        }
        let before = holders.load(Relaxed);
        holders.store(before.wrapping_add_signed(change), Relaxed);
        before
    }

    /// # Safety
    ///
    /// `raw` came from [`Self::into_raw`], and the result is dropped only if Open MPI is freeing it.
    #[inline(always)]
    pub(super) unsafe fn from_raw(raw: *mut ompi_request_t) -> Self {
        Self(raw.cast())
    }

    #[inline(always)]
    pub(super) fn into_raw(self) -> *mut ompi_request_t {
        ManuallyDrop::new(self).0.cast()
    }

    /// Only for a program with one thread.
    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        // SAFETY: we hold it.
        unsafe { (*self.0).base.req_complete == COMPLETED }
    }

    /// Open MPI's own wait, in which one thread polls and the others sleep.
    pub fn wait_among_threads(&self) {
        // SAFETY: we hold it.
        unsafe { spinwire_request_wait(self.0.cast()) }
    }

    /// Of one that is complete.
    #[inline(always)]
    pub fn status(&self) -> ompi_status_public_t {
        // SAFETY: we hold it.
        unsafe { (*self.0).base.req_status }
    }

    /// Of a receive. The handle of any other, or of one that has ended, is unknown to the worker.
    pub fn operation(&self) -> Operation {
        // SAFETY: we hold it, and the endpoint's lock guards the field.
        unsafe { (*self.0).operation.get() }
    }
}

impl Drop for Request {
    #[inline(always)]
    fn drop(&mut self) {
        if self.add_holders(-1) != 1 {
            return;
        }
        // SAFETY: we are the last to hold it.
        unsafe {
            let inner = &mut *self.0;
            if inner.base.req_persistent || inner.base.req_f_to_c_index != MPI_UNDEFINED {
                make_plain(inner);
            }
            inner.base.req_state = OMPI_REQUEST_INVALID;
            let communicator = inner.base.req_mpi_object.comm;
            POOL.with(|first| inner.next_unused = std::mem::replace(first, self.0));
            release(communicator.cast());
        }
    }
}

/// Undoes what made a request persistent, or gave it a handle in Fortran.
#[cold]
fn make_plain(inner: &mut Inner) {
    inner.base.req_persistent = false;
    // SAFETY: the request is ours alone, and `persistent` retained the datatype.
    unsafe {
        spinwire_request_fini(&mut inner.base);
        inner.call.take().into_iter().for_each(|(call, _)| release(call.data.datatype.cast()));
    }
}

#[cold]
fn allocate() -> *mut Inner {
    let inner = Box::leak(Box::new(Inner {
        // SAFETY: a C structure, which is constructed below.
        base: unsafe { std::mem::zeroed() },
        holders: 0.into(),
        next_unused: null_mut(),
        operation: Operation::from_bits(0).into(),
        source: 0.into(),
        staging: None.into(),
        call: None,
    }));
    // SAFETY: it is where it will stay.
    unsafe { spinwire_request_construct(&mut inner.base) };
    inner.base.req_type = OMPI_REQUEST_PML;
    inner.base.req_start = Some(calls::start);
    inner.base.req_free = Some(calls::free);
    inner.base.req_cancel = Some(calls::cancel);
    inner
}

pub(super) fn empty_pool() {
    POOL.with(|first| {
        while !first.is_null() {
            // SAFETY: a box of `allocate`, and the pool's alone.
            *first = unsafe { Box::from_raw(*first) }.next_unused;
        }
    });
}

/// The right and the duty to complete a request.
pub struct Active(Request);

impl Active {
    /// Its number as an operation's user data, which is never zero.
    #[inline(always)]
    pub fn word(&self) -> u64 {
        self.0.0.expose_provenance() as u64
    }

    /// Leaves it with an operation that has its [word](Self::word).
    #[inline(always)]
    pub fn leave(self) {
        std::mem::forget(self);
    }

    /// The same for a receive.
    #[inline(always)]
    pub fn leave_with(self, operation: Operation, source: Option<Peer>) {
        // SAFETY: we hold it, and the endpoint's lock guards the fields.
        unsafe {
            (*self.0.0).operation.set(operation);
            (*self.0.0).source.set(source.map_or(0, Peer::to_bits));
        }
        self.leave();
    }

    /// The one that was left with the operation of `completion`.
    #[inline(always)]
    pub fn of(completion: &spinwire::Completion) -> Option<Self> {
        let inner = with_exposed_provenance_mut::<Inner>(completion.user_data as usize);
        (!inner.is_null()).then(|| Self(Request(inner)))
    }

    /// The peer that it names, if it is the receive that was left with `operation`.
    pub fn source(&self, operation: Operation) -> Option<Peer> {
        // SAFETY: we hold it.
        let bits = unsafe { (*self.0.0).source.get() };
        (self.0.operation() == operation && bits != 0).then_some(Peer::from_bits(bits))
    }

    /// Keeps `staging` until the request completes.
    pub fn keep(&self, staging: Box<Staging>) -> Span {
        let span = staging.span();
        // SAFETY: the field is for whoever has the `Active`.
        unsafe { (*self.0.0).staging.set(Some(staging)) };
        span
    }

    /// Whether [`Self::complete_plain`] will do.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        // SAFETY: we hold it, and there is no other thread.
        !uses_threads()
            && unsafe {
                let inner = &mut *self.0.0;
                inner.base.req_complete_cb.is_none()
                    && inner.staging.get_mut().is_none()
                    && *inner.holders.get_mut() == 2
            }
    }

    /// As [`Self::complete`], but it runs no callback and frees nothing, so a poll may call it.
    #[inline(always)]
    pub fn complete_plain(self, status: ompi_status_public_t) {
        // SAFETY: the program holds it too, and there is no other thread.
        unsafe {
            let inner = self.0.into_raw().cast::<Inner>();
            ((*inner).base.req_status, (*inner).holders) = (status, 1.into());
            if (*inner).base.req_complete == PENDING {
                (*inner).base.req_complete = COMPLETED;
            } else {
                spinwire_request_complete(inner.cast());
            }
        }
    }

    /// A callback of the request's may free it, start it again, or make any other call.
    pub fn complete(self, status: ompi_status_public_t) {
        // SAFETY: we hold it, and nothing reads the status until it is complete.
        unsafe {
            (*self.0.0).staging.take().into_iter().for_each(|it| it.unpack(status._ucount));
            (*self.0.0).base.req_status = status;
            spinwire_request_complete(self.0.0.cast());
        }
    }
}
