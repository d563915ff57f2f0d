//! `libpmix`, loaded at run time: the few calls and types of its stable ABI that a rank needs.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{env, ptr, slice};

use libloading::Library;

use crate::Error;

const FILE: &str = "libpmix.so.2";
pub const EVERY_RANK: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;

pub type Status = c_int;
const SUCCESS: Status = 0;
pub const TIMED_OUT: Status = -24;
const NOT_FOUND: Status = -46;
/// A call that does not block has finished already, and will not call back.
const DONE_AT_ONCE: Status = -157;

const BOOL: u16 = 1;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    integer: c_int,
    number: u32,
    text: *mut c_char,
    bytes: ByteObject,
    /// As large as the largest member that is left out.
    room: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    start: *mut u8,
    len: usize,
}

/// A `pmix_info_t`: one option of a call.
#[repr(C)]
pub struct Directive {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Directive {
    pub fn flag(name: &str) -> Self {
        Self::new(name, Value { kind: BOOL, data: Data { flag: true } })
    }

    pub fn seconds(name: &str, time: Duration) -> Self {
        let integer = time.as_secs_f64().ceil() as c_int;
        Self::new(name, Value { kind: INT, data: Data { integer } })
    }

    fn new(name: &str, value: Value) -> Self {
        let mut key = [0; 512];
        key[..name.len()].copy_from_slice(name.as_bytes());
        Self { key, flags: 0, value }
    }
}

pub enum Datum {
    Number(u32),
    Text(String),
    Bytes(Vec<u8>),
}

type Callback = extern "C" fn(Status, *mut c_void);
type Directives = *const Directive;

struct Calls {
    init: unsafe extern "C" fn(*mut Process, Directives, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *const Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(
        *const Process,
        usize,
        Directives,
        usize,
        Callback,
        *mut c_void,
    ) -> Status,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        Directives,
        usize,
        *mut *mut Value,
    ) -> Status,
    finalize: unsafe extern "C" fn(Directives, usize) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Calls {
    /// The library stays loaded, as its threads may outlive any use of it.
    fn load() -> Result<Self, libloading::Error> {
        // An Open MPI outside the loader's path says where it is, and has its own copy there.
        let own = env::var_os("OMPI_LIBDIR_LOC").map(|folder| PathBuf::from(folder).join(FILE));
        let path = own.filter(|path| path.exists()).unwrap_or(FILE.into());
        // SAFETY: it is the system's or the launcher's libpmix, whose standard fixes these signatures.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                describe: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}

pub struct Client {
    calls: Calls,
    own: Process,
}

impl Client {
    pub fn start() -> Result<Self, Error> {
        let calls = Calls::load().map_err(|error| {
            Error::Launcher(format!(
                "the launcher speaks PMIx, and {FILE} cannot be loaded: {error}; put its folder on \
                 LD_LIBRARY_PATH, or under Slurm use --mpi=pmi2"
            ))
        })?;
        let mut client = Self { calls, own: Process { namespace: [0; 256], rank: 0 } };
        // SAFETY: it fills in one process, and takes no directives.
        let init = || unsafe { (client.calls.init)(&mut client.own, ptr::null(), 0) };
        // It starts a thread, which should not take the program's signals.
        let status = crate::sync::without_signals(init);
        client.check("reach the launcher", status).map(|()| client)
    }

    pub fn rank(&self) -> u32 {
        self.own.rank
    }

    pub fn namespace(&self) -> String {
        let name = CStr::from_bytes_until_nul(&self.own.namespace).unwrap_or_default();
        name.to_string_lossy().into()
    }

    pub fn check(&self, action: &str, status: Status) -> Result<(), Error> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: every status has a static text.
        let reason = unsafe { CStr::from_ptr((self.calls.describe)(status)) }.to_string_lossy();
        Err(Error::Launcher(format!(
            "PMIx could not {action}: {reason}; see the launcher's own output, and check that no \
             rank has ended and that {FILE} is of the launcher's version"
        )))
    }

    pub fn put(&self, key: &str, bytes: &[u8]) -> Result<(), Error> {
        let bytes = ByteObject { start: bytes.as_ptr().cast_mut(), len: bytes.len() };
        let (key, value) = (c_string(key), Value { kind: BYTE_OBJECT, data: Data { bytes } });
        // SAFETY: it copies the key and the bytes before it returns.
        self.check("store a value", unsafe {
            (self.calls.put)(GLOBAL_SCOPE, key.as_ptr(), &value)
        })?;
        // SAFETY: it takes no arguments.
        self.check("publish a value", unsafe { (self.calls.commit)() })
    }

    pub fn get(
        &self,
        rank: u32,
        key: &str,
        directives: &[Directive],
    ) -> Result<Option<Datum>, Error> {
        let (process, key, mut value) =
            (Process { rank, ..self.own }, c_string(key), ptr::null_mut());
        let (first, count) =
            (directives.first().map_or(ptr::null(), ptr::from_ref), directives.len());
        // SAFETY: all arguments outlive the call, which blocks.
        match unsafe { (self.calls.get)(&process, key.as_ptr(), first, count, &mut value) } {
            NOT_FOUND | TIMED_OUT => Ok(None),
            // SAFETY: on success the value is ours.
            status => self.check("fetch a value", status).map(|()| unsafe { take(value) }),
        }
    }

    /// Enters a barrier of the whole job, and gives the channel on which its end comes.
    pub fn fence(&self, collects: bool) -> Receiver<Status> {
        /// What the library may look at until it calls back.
        struct Fence(Process, Directive, Sender<Status>);

        extern "C" fn finish(status: Status, fence: *mut c_void) {
            // SAFETY: it is the box from below, and this runs once for each.
            let fence = unsafe { Box::from_raw(fence.cast::<Fence>()) };
            let _ = fence.2.send(status);
        }

        let (sender, receiver) = mpsc::channel();
        let everyone = Process { rank: EVERY_RANK, ..self.own };
        let fence =
            Box::into_raw(Box::new(Fence(everyone, Directive::flag("pmix.collect"), sender)));
        // SAFETY: the box lives until `finish` frees it.
        let status = unsafe {
            let directives = if collects { &raw const (*fence).1 } else { ptr::null() };
            (self.calls.fence)(
                &raw const (*fence).0,
                1,
                directives,
                collects.into(),
                finish,
                fence.cast(),
            )
        };
        if status != SUCCESS {
            finish(if status == DONE_AT_ONCE { SUCCESS } else { status }, fence.cast());
        }
        receiver
    }

    pub fn finalize(&self) {
        // SAFETY: it takes no directives, and later calls only give errors.
        unsafe { (self.calls.finalize)(ptr::null(), 0) };
    }
}

/// Copies a value that the library has allocated with `malloc`, and frees it.
unsafe fn take(value: *mut Value) -> Option<Datum> {
    // SAFETY: the kind says which member is set, and what that points to belongs to the value.
    unsafe {
        let (datum, contents) = match *value.as_ref()? {
            Value { kind: UINT32, data: Data { number } } => {
                (Some(Datum::Number(number)), ptr::null_mut())
            }
            Value { kind: STRING, data: Data { text } } if !text.is_null() => {
                (Some(Datum::Text(CStr::from_ptr(text).to_string_lossy().into())), text.cast())
            }
            Value { kind: BYTE_OBJECT, data: Data { bytes } } if !bytes.start.is_null() => {
                let copy = slice::from_raw_parts(bytes.start, bytes.len).to_vec();
                (Some(Datum::Bytes(copy)), bytes.start.cast())
            }
            _ => (None, ptr::null_mut()),
        };
        libc::free(contents);
        libc::free(value.cast());
        datum
    }
}

fn c_string(key: &str) -> CString {
    CString::new(key).expect("our keys hold no zero")
}
