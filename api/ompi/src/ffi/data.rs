//! The program's data as a call describes it, and the copies made of data that cannot be used in place.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spinwire::Buffer;

use super::object::{release, retain};
use super::sys::*;
use crate::{Error, Result};

/// How many [`Staging`]s of receives there are.
static STAGED_RECEIVES: AtomicUsize = AtomicUsize::new(0);

/// `count` items of a datatype. MPI has the program leave them alone until the call or its request ends.
#[derive(Clone, Copy)]
pub struct Data {
    pub(super) start: *mut c_void,
    pub(super) count: usize,
    pub(super) datatype: *mut ompi_datatype_t,
}

/// Bytes in one piece, of the program's or of a [`Staging`], which last as long as their request.
#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::null_mut(), len: 0 };

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// MPI allows a null pointer to no data, and a slice does not.
    #[inline(always)]
    fn non_null(self) -> *mut u8 {
        self.start.map_addr(|address| address.max(1))
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: nothing writes the data of a send.
        unsafe { std::slice::from_raw_parts(self.non_null(), self.len) }
    }

    #[inline(always)]
    pub fn room(&mut self) -> &mut [u8] {
        // SAFETY: nothing else touches the data of a receive.
        unsafe { std::slice::from_raw_parts_mut(self.non_null(), self.len) }
    }

    #[inline(always)]
    pub fn lend(self) -> Buffer {
        // SAFETY: a request ends only after its operation.
        unsafe { Buffer::borrowed(self.start, self.len) }
    }
}

impl Data {
    #[inline(always)]
    fn layout(&self) -> &opal_datatype_t {
        // SAFETY: the datatype is live, and does not change once it is committed.
        unsafe { &(*self.datatype).super_ }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.layout().size * self.count
    }

    /// The bytes themselves, if they are in one piece and in order.
    #[inline(always)]
    pub fn span(self) -> Option<Span> {
        let has = |flag| i32::from(self.layout().flags) & flag != 0;
        let is_whole = has(OPAL_DATATYPE_FLAG_NO_GAPS) || {
            std::hint::cold_path();
            self.len() == 0 || self.count == 1 && has(OPAL_DATATYPE_FLAG_CONTIGUOUS)
        };
        let start = self.start.cast::<u8>().wrapping_offset(self.layout().true_lb);
        is_whole.then_some(Span { start, len: self.len() })
    }
}

/// The packed form of data. It holds on to the datatype, which the program may free meanwhile.
pub struct Staging {
    span: Span,
    data: Data,
    purpose: Purpose,
}

#[derive(PartialEq)]
enum Purpose {
    Send,
    /// The memory is a part of what the program gave to `MPI_Buffer_attach`.
    BufferedSend,
    Receive,
}

impl Staging {
    pub fn for_send(data: Data) -> Result<Box<Self>> {
        Self::new(data, Purpose::Send)
    }

    pub fn for_buffered_send(data: Data) -> Result<Box<Self>> {
        Self::new(data, Purpose::BufferedSend)
    }

    pub fn for_receive(data: Data) -> Result<Box<Self>> {
        Self::new(data, Purpose::Receive)
    }

    /// Whether a receive may have ended, by rescue, whose data only a poll gives to the program.
    #[inline(always)]
    pub fn may_await_unpacking() -> bool {
        STAGED_RECEIVES.load(Relaxed) != 0
    }

    fn new(data: Data, purpose: Purpose) -> Result<Box<Self>> {
        let len = data.len();
        // SAFETY: the datatype is live, and `len` bytes are packed into as many.
        unsafe {
            let (start, class) = match purpose {
                Purpose::Send => (libc::malloc(len), MPI_ERR_NO_MEM),
                Purpose::BufferedSend => {
                    (mca_pml_base_bsend_request_alloc_buf(len), MPI_ERR_BUFFER)
                }
                Purpose::Receive => (libc::calloc(len, 1), MPI_ERR_NO_MEM),
            };
            if start.is_null() {
                return Err(Error(class));
            } else if purpose == Purpose::Receive {
                STAGED_RECEIVES.fetch_add(1, Relaxed);
            } else {
                spinwire_pack(data.start, data.count, data.datatype, start, len);
            }
            retain(data.datatype.cast());
            Ok(Box::new(Self { span: Span { start: start.cast(), len }, data, purpose }))
        }
    }

    pub fn span(&self) -> Span {
        self.span
    }

    /// Gives the program the first `len` bytes, which a receive has written.
    pub fn unpack(&self, len: usize) {
        let (Data { start, count, datatype }, len) = (self.data, len.min(self.span.len));
        if self.purpose == Purpose::Receive && len != 0 {
            // SAFETY: the receive's request has not ended.
            unsafe { spinwire_unpack(start, count, datatype, self.span.start.cast(), len) }
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.purpose == Purpose::Receive {
            STAGED_RECEIVES.fetch_sub(1, Relaxed);
        }
        // SAFETY: what `new` took.
        unsafe {
            match self.purpose {
                Purpose::BufferedSend => {
                    _ = mca_pml_base_bsend_request_free(self.span.start.cast())
                }
                _ => libc::free(self.span.start.cast()),
            }
            release(self.data.datatype.cast());
        }
    }
}
