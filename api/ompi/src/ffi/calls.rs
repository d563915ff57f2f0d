//! The functions of the module and of its requests. Each trusts its pointers as far as Open MPI's
//! `pml.h` and `request.h` say that it may.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;

use spinwire::Status;

use super::component::NAME;
use super::sys::*;
use super::{Call, Communicator, Data, Message, Process, Request};
use crate::endpoint::status_of;
use crate::{Error, Result, peers, progress, receive, send};

type Comm = *mut ompi_communicator_t;
type Datatype = *mut ompi_datatype_t;
type Mode = mca_pml_base_send_mode_t;
type MpiStatus = ompi_status_public_t;

pub const MODULE: mca_pml_base_module_t = mca_pml_base_module_t {
    pml_add_procs: Some(add_procs),
    pml_del_procs: Some(del_procs),
    pml_enable: Some(enable),
    pml_progress: Some(poll),
    pml_add_comm: Some(add_comm),
    pml_del_comm: Some(del_comm),
    pml_irecv_init: Some(irecv_init),
    pml_irecv: Some(irecv),
    pml_recv: Some(recv),
    pml_isend_init: Some(isend_init),
    pml_isend: Some(isend),
    pml_send: Some(blocking_send),
    pml_iprobe: Some(iprobe),
    pml_probe: Some(probe),
    pml_start: Some(start),
    pml_improbe: Some(improbe),
    pml_mprobe: Some(mprobe),
    pml_imrecv: Some(imrecv),
    pml_mrecv: Some(mrecv),
    pml_dump: Some(dump),
    pml_max_contextid: i32::MAX as u32,
    pml_max_tag: i32::MAX,
    // SAFETY: the rest are flags and optional functions, which differ between the versions.
    ..unsafe { std::mem::zeroed() }
};

#[inline(always)]
fn code(result: Result<()>) -> c_int {
    result.map_or_else(|Error(code)| code, |()| SUCCESS)
}

#[inline(always)]
fn call(
    (start, count, datatype): (*const c_void, usize, Datatype),
    rank: c_int,
    tag: c_int,
    comm: Comm,
) -> Call {
    let data = Data { start: start.cast_mut(), count, datatype };
    Call { data, rank, tag, communicator: Communicator(comm) }
}

/// Gives the program a status, if it wants one, and returns its error. MPI leaves that field alone.
///
/// # Safety
///
/// `to` is null or may be written.
#[inline(always)]
unsafe fn report(status: MpiStatus, to: *mut MpiStatus) -> c_int {
    // SAFETY: the caller's promise.
    if let Some(to) = unsafe { to.as_mut() } {
        (to.MPI_SOURCE, to.MPI_TAG) = (status.MPI_SOURCE, status.MPI_TAG);
        (to._ucount, to._cancelled) = (status._ucount, status._cancelled);
    }
    status.MPI_ERROR
}

unsafe extern "C" fn add_procs(processes: *mut *mut ompi_proc_t, count: usize) -> c_int {
    // SAFETY: there are that many.
    unsafe {
        match mca_pml_base_pml_check_selected(NAME.as_ptr(), processes, count) {
            SUCCESS => code(
                (0..count).try_for_each(|at| peers::meet(Process(*processes.add(at))).map(drop)),
            ),
            error => error,
        }
    }
}

unsafe extern "C" fn del_procs(_: *mut *mut ompi_proc_t, _: usize) -> c_int {
    SUCCESS
}

unsafe extern "C" fn enable(_: bool) -> c_int {
    SUCCESS
}

unsafe extern "C" fn dump(_: Comm, _: c_int) -> c_int {
    MPI_ERR_UNSUPPORTED_OPERATION
}

unsafe extern "C" fn poll() -> c_int {
    progress::poll() as c_int
}

unsafe extern "C" fn add_comm(comm: Comm) -> c_int {
    // SAFETY: it is being added.
    unsafe { Communicator(comm).attach_table() };
    SUCCESS
}

unsafe extern "C" fn del_comm(comm: Comm) -> c_int {
    receive::discard_all(Communicator(comm));
    // SAFETY: it is being deleted.
    unsafe { Communicator(comm).drop_table() };
    SUCCESS
}

unsafe extern "C" fn blocking_send(
    start: *const c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    mode: Mode,
    comm: Comm,
) -> c_int {
    match send::begin(call((start, count, datatype), rank, tag, comm), mode) {
        Ok(Some(request)) => progress::wait(request).MPI_ERROR,
        ended => code(ended.map(drop)),
    }
}

unsafe extern "C" fn isend(
    start: *const c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    mode: Mode,
    comm: Comm,
    out: *mut *mut ompi_request_t,
) -> c_int {
    let begun = send::begin(call((start, count, datatype), rank, tag, comm), mode);
    // SAFETY: `out` is for the request. Open MPI's empty one is always complete.
    code(
        begun.map(|it| unsafe { *out = it.map_or(&raw mut ompi_request_empty, Request::into_raw) }),
    )
}

unsafe extern "C" fn isend_init(
    start: *const c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    mode: Mode,
    comm: Comm,
    out: *mut *mut ompi_request_t,
) -> c_int {
    let call = call((start, count, datatype), rank, tag, comm);
    // SAFETY: `out` is for the request.
    unsafe { *out = Request::persistent(call, Some(mode)).into_raw() };
    SUCCESS
}

unsafe extern "C" fn recv(
    start: *mut c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    comm: Comm,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: Open MPI's promise.
    unsafe {
        match receive::try_copy(call((start, count, datatype), rank, tag, comm)) {
            Some(received) => report(status_of(received), status),
            None => recv_with_request(start, count, datatype, rank, tag, comm, status),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn recv_with_request(
    start: *mut c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    comm: Comm,
    status: *mut MpiStatus,
) -> c_int {
    let received = receive::blocking(call((start, count, datatype), rank, tag, comm));
    // SAFETY: Open MPI's promise.
    unsafe { report(received, status) }
}

unsafe extern "C" fn irecv(
    start: *mut c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    comm: Comm,
    out: *mut *mut ompi_request_t,
) -> c_int {
    let begun = receive::begin(call((start, count, datatype), rank, tag, comm));
    // SAFETY: `out` is for the request.
    code(begun.map(|request| unsafe { *out = request.into_raw() }))
}

unsafe extern "C" fn irecv_init(
    start: *mut c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    comm: Comm,
    out: *mut *mut ompi_request_t,
) -> c_int {
    let call = call((start, count, datatype), rank, tag, comm);
    // SAFETY: `out` is for the request.
    unsafe { *out = Request::persistent(call, None).into_raw() };
    SUCCESS
}

/// Reports what a probe found, and in `is_found` whether it found anything.
///
/// # Safety
///
/// Each pointer is null or may be written.
unsafe fn report_probe(
    found: Result<Option<Status>>,
    is_found: *mut c_int,
    to: *mut MpiStatus,
) -> c_int {
    // SAFETY: the caller's promise.
    code(found.map(|found| unsafe {
        is_found.as_mut().into_iter().for_each(|it| *it = found.is_some().into());
        found.into_iter().for_each(|status| _ = report(status_of(status), to));
    }))
}

unsafe extern "C" fn iprobe(
    rank: c_int,
    tag: c_int,
    comm: Comm,
    is_found: *mut c_int,
    status: *mut MpiStatus,
) -> c_int {
    let found = receive::probe(rank, tag, Communicator(comm), |worker, it| worker.probe(it));
    // SAFETY: Open MPI's promise.
    unsafe { report_probe(found, is_found, status) }
}

unsafe extern "C" fn improbe(
    rank: c_int,
    tag: c_int,
    comm: Comm,
    is_found: *mut c_int,
    out: *mut *mut ompi_message_t,
    status: *mut MpiStatus,
) -> c_int {
    let claimed = receive::probe(rank, tag, Communicator(comm), |worker, it| worker.claim(it));
    // SAFETY: `out` is for the message, and the rest is Open MPI's promise.
    unsafe {
        *out = (&raw mut ompi_message_null).cast();
        let found = claimed.and_then(|claim| {
            let Some(claim) = claim else { return Ok(None) };
            let found = claim.status();
            *out = Message::new(claim, Communicator(comm))?.0;
            Ok(Some(found))
        });
        report_probe(found, is_found, status)
    }
}

fn until_found(mut probe: impl FnMut(&mut c_int) -> c_int) -> c_int {
    let (mut is_found, mut result) = (0, SUCCESS);
    while result == SUCCESS && is_found == 0 {
        result = probe(&mut is_found);
    }
    result
}

unsafe extern "C" fn probe(rank: c_int, tag: c_int, comm: Comm, status: *mut MpiStatus) -> c_int {
    // SAFETY: the same promises.
    until_found(|is_found| unsafe { iprobe(rank, tag, comm, is_found, status) })
}

unsafe extern "C" fn mprobe(
    rank: c_int,
    tag: c_int,
    comm: Comm,
    out: *mut *mut ompi_message_t,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: the same promises.
    until_found(|is_found| unsafe { improbe(rank, tag, comm, is_found, out, status) })
}

unsafe extern "C" fn imrecv(
    start: *mut c_void,
    count: usize,
    datatype: Datatype,
    message: *mut *mut ompi_message_t,
    out: *mut *mut ompi_request_t,
) -> c_int {
    // SAFETY: the message is one of `improbe`'s, which this ends, and `out` is for the request.
    unsafe {
        let message = Message(message.replace((&raw mut ompi_message_null).cast()));
        let begun = receive::begin_claimed(message, Data { start, count, datatype });
        code(begun.map(|request| *out = request.into_raw()))
    }
}

unsafe extern "C" fn mrecv(
    start: *mut c_void,
    count: usize,
    datatype: Datatype,
    message: *mut *mut ompi_message_t,
    status: *mut MpiStatus,
) -> c_int {
    let mut request = std::ptr::null_mut();
    // SAFETY: the same promises, and the request is ours to free.
    unsafe {
        match imrecv(start, count, datatype, message, &mut request) {
            SUCCESS => report(progress::wait(Request::from_raw(request)), status),
            error => error,
        }
    }
}

pub unsafe extern "C" fn start(count: usize, requests: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: there are that many, and those of this type are ours and stay the program's.
    let each = (0..count).map(|at| unsafe { *requests.add(at) }).filter_map(|raw| unsafe {
        (raw.as_ref()?.req_type == OMPI_REQUEST_PML)
            .then(|| ManuallyDrop::new(Request::from_raw(raw)))
    });
    for (active, call, mode) in each.filter_map(|request| request.start()) {
        match mode {
            Some(mode) => send::start(active, call, mode),
            None => receive::start(active, call),
        }
    }
    SUCCESS
}

pub unsafe extern "C" fn free(request: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: it is ours, and is being freed.
    drop(unsafe { Request::from_raw(request.replace((&raw mut ompi_request_null).cast())) });
    SUCCESS
}

pub unsafe extern "C" fn cancel(request: *mut ompi_request_t, _: c_int) -> c_int {
    // SAFETY: it is ours, and stays the program's.
    receive::cancel(&ManuallyDrop::new(unsafe { Request::from_raw(request) }));
    SUCCESS
}
