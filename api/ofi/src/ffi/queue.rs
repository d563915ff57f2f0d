//! `fi_cq`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::with_exposed_provenance_mut as address;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Release};

use super::call::{call, counting};
use super::memory::copy_text_out;
use super::object::{DomainObject, Object, header, pointer};
use super::unsupported::table;
use super::wait::{self, Signals, wait};
use crate::attributes::MAX_ERROR_TEXT;
use crate::domain::{Domain, ReadResult};
use crate::errno::{Errno, Result};
use crate::queue::{CompletionError, CompletionQueue, Entry};
use crate::sys::*;
use crate::wait_object::Waiting;

/// What Open MPI 4.1 asks for. Its earlier releases follow the context of every error entry.
const NEEDS_CONTEXTS: u32 = version(1, 5);

pub type QueueObject = Object<fid_cq, Own>;

pub struct Own {
    pub key: usize,
    waiting: Waiting,
    needs_contexts: bool,
    is_signalled: AtomicBool,
    /// The text of the last error, for a program that brings no buffer for it.
    text: Mutex<[c_char; MAX_ERROR_TEXT]>,
}

static BASE: fi_ops = table!(fi_ops { close: close, control: control, } unsupported: bind ops_open);

/// The calls for entries of type `Format`. Each format is the start of the next wider one.
const fn calls<Format>() -> fi_ops_cq {
    table!(fi_ops_cq {
        read: read::<Format>,
        readfrom: read_from::<Format>,
        sread: read_waiting::<Format>,
        sreadfrom: read_from_waiting::<Format>,
        readerr: read_error,
        signal: signal,
        strerror: explain,
    })
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    opened: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let (DomainObject { shared, own: interface, .. }, attributes) =
            (DomainObject::at(domain), &mut *attributes);
        let (waiting, needs_contexts) =
            (Waiting::new(attributes.wait_obj)?, *interface == NEEDS_CONTEXTS);
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        let calls = match attributes.format {
            _ if attributes.flags & !FI_AFFINITY != 0 => return Err(Errno(FI_EBADFLAGS)),
            FI_CQ_FORMAT_CONTEXT => const { &calls::<fi_cq_entry>() },
            FI_CQ_FORMAT_MSG => const { &calls::<fi_cq_msg_entry>() },
            FI_CQ_FORMAT_DATA => const { &calls::<fi_cq_data_entry>() },
            FI_CQ_FORMAT_TAGGED => const { &calls::<fi_cq_tagged_entry>() },
            _ => return Err(Errno(FI_ENOSYS)),
        };
        let key = shared.control(|domain| domain.queues.insert(CompletionQueue::default()));
        let own = Own {
            key,
            waiting,
            needs_contexts,
            is_signalled: false.into(),
            text: [0; MAX_ERROR_TEXT].into(),
        };
        let public = fid_cq { fid: header(FI_CLASS_CQ, context, &BASE), ops: pointer(calls) };
        *opened = QueueObject::open(public, shared, own);
        Ok(())
    })
}

unsafe extern "C" fn close(queue: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        QueueObject::close(queue, |it| it.shared.control(|domain| domain.close_queue(it.own.key)))
    })
}

unsafe extern "C" fn control(queue: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe { wait::control(&QueueObject::at(queue).own.waiting, command, argument) })
}

impl QueueObject {
    pub fn try_wait(&self) -> Result<()> {
        let (key, object) = (self.own.key, self.own.waiting.object()?);
        self.shared.try_wait(object, |domain, is_news| {
            let bound = domain.queues[key].endpoints.clone();
            let (work, is_armed) = domain.arm(&bound, object, is_news)?;
            let is_signalled = self.own.is_signalled.swap(false, AcqRel);
            Ok((work, is_armed && !is_signalled && domain.queues[key].is_empty()))
        })
    }

    #[inline(always)]
    fn count(&self, result: ReadResult) -> Result<usize> {
        if let ReadResult::Entries(count) = result {
            return Ok(count);
        }
        Err(if let ReadResult::ErrorNext = result {
            self.error_of_read()
        } else {
            Errno(FI_EAGAIN)
        })
    }

    /// For a program that needs contexts, the read itself gives a failure that has none.
    #[cold]
    fn error_of_read(&self) -> Errno {
        let pop = |domain: &mut Domain| domain.queues[self.own.key].pop_failure_without_context();
        let failure = self.own.needs_contexts.then(|| self.shared.data(pop, |_| false));
        failure.flatten().unwrap_or(Errno(FI_EAVAIL))
    }
}

#[inline(always)]
fn widest(entry: Entry) -> fi_cq_tagged_entry {
    let Entry { context, flags, len, buffer, data, tag } = entry;
    fi_cq_tagged_entry { op_context: address(context), flags, len, buf: address(buffer), data, tag }
}

/// # Safety
///
/// `entries` has room for `room` of them.
#[inline(never)]
unsafe fn poll<Format>(queue: &QueueObject, entries: *mut Format, room: usize) -> ReadResult {
    let key = queue.own.key;
    let result = queue.shared.data(
        #[inline(always)]
        move |domain| {
            // SAFETY: the place is below `room`, and a format is the start of the widest.
            domain.read(key, room, move |place, entry| unsafe {
                entries.add(place).write(std::mem::transmute_copy(&widest(entry)));
            })
        },
        |result| !matches!(result, ReadResult::Idle),
    );
    match result {
        ReadResult::Entries(1..) | ReadResult::Working => queue.shared.yielding.after_work(),
        // Errors too, as a program that waits by peeking gets one each time.
        _ => queue.shared.yielding.after_empty_poll(),
    }
    result
}

unsafe extern "C" fn read<Format>(queue: *mut fid_cq, entries: *mut c_void, room: usize) -> isize {
    // SAFETY: the rules.
    counting(|| unsafe {
        let queue = QueueObject::at(queue);
        queue.count(poll::<Format>(queue, entries.cast(), room))
    })
}

unsafe extern "C" fn read_waiting<Format>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    room: usize,
    _condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the rules.
    let queue = unsafe { QueueObject::at(queue) };
    let attempt = |worked: &mut bool| {
        // SAFETY: the rules.
        let result = unsafe { poll::<Format>(queue, entries.cast(), room) };
        *worked = matches!(result, ReadResult::Working);
        let count = queue.count(result);
        let is_over = count != Err(Errno(FI_EAGAIN)) || queue.own.is_signalled.swap(false, AcqRel);
        is_over.then_some(count)
    };
    counting(|| wait(timeout, Signals::EndTheWait, attempt).unwrap_or(Err(Errno(FI_EAGAIN))))
}

/// Without `FI_SOURCE`, no entry has a source.
unsafe fn without_sources(count: isize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: the rules: there is a source for each entry.
    (0..count).for_each(|place| unsafe { sources.offset(place).write(NO_ADDRESS) });
    count
}

unsafe extern "C" fn read_from<Format>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    room: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the rules.
    unsafe { without_sources(read::<Format>(queue, entries, room), sources) }
}

unsafe extern "C" fn read_from_waiting<Format>(
    queue: *mut fid_cq,
    entries: *mut c_void,
    room: usize,
    sources: *mut fi_addr_t,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the rules.
    unsafe {
        without_sources(read_waiting::<Format>(queue, entries, room, condition, timeout), sources)
    }
}

unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    // SAFETY: the rules.
    let own = &unsafe { QueueObject::at(queue) }.own;
    own.is_signalled.store(true, Release);
    own.waiting.signal();
    0
}

unsafe extern "C" fn read_error(queue: *mut fid_cq, error: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: the rules. Fields are written one by one, as an older program's entry is shorter.
    counting(|| unsafe {
        let queue = QueueObject::at(queue);
        let popped =
            queue.shared.data(|domain| domain.queues[queue.own.key].pop_error(), |_| false);
        let (entry, cause) = popped.ok_or(Errno(FI_EAGAIN))?;
        error.cast::<fi_cq_tagged_entry>().write(widest(entry));
        (*error).olen = if let CompletionError::Truncated { excess } = cause { excess } else { 0 };
        (*error).err = cause.errno().0 as c_int;
        (*error).prov_errno = (*error).err;
        let (mut text, mut room) = ((*error).err_data, (*error).err_data_size);
        if let Some(words) = cause.text() {
            let mut own = queue.own.text.lock().map_err(|_| Errno(FI_EOTHER))?;
            if room == 0 || text.is_null() {
                (text, room) = (own.as_mut_ptr().cast(), own.len());
            }
            room = copy_text_out(words.as_bytes(), text.cast(), room);
        } else if room == 0 || text.is_null() {
            (text, room) = (std::ptr::null_mut(), 0);
        } else {
            // Nothing is written, as some programs leave both fields unset for a peek that misses.
            room = 0;
        }
        ((*error).err_data, (*error).err_data_size) = (text, room);
        Ok(1)
    })
}

/// An error's data is its text, if it has one.
unsafe extern "C" fn explain(
    _: *mut fid_cq,
    number: c_int,
    data: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the rules: `data` is what `read_error` gave.
    unsafe {
        let text = match number as u32 {
            FI_ETRUNC => c"the message is longer than its receive's buffer",
            FI_ECANCELED => c"the receive was cancelled",
            FI_ENOMSG => c"no message matches",
            _ if data.is_null() => c"the peer has failed",
            _ => CStr::from_ptr(data.cast()),
        };
        if buffer.is_null() || copy_text_out(text.to_bytes(), buffer, room) == 0 {
            return text.as_ptr();
        }
        buffer
    }
}
