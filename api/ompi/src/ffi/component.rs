//! The component as Open MPI finds, starts and ends it.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use super::sys::*;
use super::{calls, request};
use crate::Error;
use crate::endpoint::{self, Endpoint};

pub const NAME: &CStr = c"spinwire";

/// Open MPI tries a `pml` that it does not know only if the user names it, so this matters little.
const PRIORITY: c_int = 60;

static mut COUNTERS_DIR: *mut c_char = null_mut();

#[unsafe(no_mangle)]
static mut mca_pml_spinwire_component: mca_pml_base_component_t = mca_pml_base_component_t {
    pmlm_version: mca_base_component_t {
        mca_major_version: MCA_BASE_VERSION_MAJOR,
        mca_minor_version: MCA_BASE_VERSION_MINOR,
        mca_release_version: MCA_BASE_VERSION_RELEASE,
        mca_project_name: padded(c"ompi"),
        mca_project_major_version: OMPI_MAJOR_VERSION,
        mca_project_minor_version: OMPI_MINOR_VERSION,
        mca_project_release_version: OMPI_RELEASE_VERSION,
        mca_type_name: padded(c"pml"),
        mca_type_major_version: 2,
        mca_type_minor_version: PML_MINOR_VERSION as c_int,
        mca_type_release_version: 0,
        mca_component_name: padded(NAME),
        mca_component_major_version: number(env!("CARGO_PKG_VERSION_MAJOR")),
        mca_component_minor_version: number(env!("CARGO_PKG_VERSION_MINOR")),
        mca_component_release_version: number(env!("CARGO_PKG_VERSION_PATCH")),
        mca_open_component: None,
        mca_close_component: None,
        mca_query_component: None,
        mca_register_component_params: Some(register),
        mca_component_flags: 0,
        reserved: [0; _],
    },
    pmlm_data: mca_base_component_data_t { param_field: 0, reserved: [0; _] },
    pmlm_init: Some(init),
    pmlm_finalize: Some(finalize),
};

static mut MODULE: mca_pml_base_module_t = calls::MODULE;

const fn padded<const LEN: usize>(name: &CStr) -> [c_char; LEN] {
    let (mut padded, mut at) = ([0; LEN], 0);
    while at < name.count_bytes() {
        padded[at] = name.to_bytes()[at] as c_char;
        at += 1;
    }
    padded
}

const fn number(digits: &str) -> c_int {
    let Ok(number) = c_int::from_str_radix(digits, 10) else { panic!("not a number") };
    number
}

/// The first call, from `ompi_info` too. Until it has passed, no structure of Open MPI's can be trusted:
/// they change with its version and with how it was configured.
unsafe extern "C" fn register() -> c_int {
    let library = loaded_library();
    let mut digest = DefaultHasher::new();
    digest.write(&std::fs::read(library).unwrap_or_default());
    if format!("{:x}", digest.finish()) != env!("OPEN_MPI_DIGEST") {
        spinwire_mpi::fatal(format_args!(
            "the pml component was built for Open MPI {}, and {} is another build; run `spinwire env \
             openmpi` again with this one on the PATH, or `make install` with MPICC naming its mpicc",
            env!("OPEN_MPI_NAME"),
            library.display()
        ));
        return NOT_AVAILABLE;
    }
    // SAFETY: all that it keeps is static.
    unsafe {
        mca_base_component_var_register(
            &raw const mca_pml_spinwire_component.pmlm_version,
            c"counters_dir".as_ptr(),
            c"A folder to which each rank writes its counters in MPI_Finalize".as_ptr(),
            MCA_BASE_VAR_TYPE_STRING,
            null_mut(),
            0,
            0,
            OPAL_INFO_LVL_4,
            MCA_BASE_VAR_SCOPE_READONLY,
            (&raw mut COUNTERS_DIR).cast(),
        );
    }
    SUCCESS
}

/// The file of the libmpi that has loaded us.
fn loaded_library() -> &'static Path {
    // SAFETY: the name is the loader's, which keeps it while we depend on the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(ompi_mpi_abort as *const _, &mut info);
        path(info.dli_fname).unwrap_or(Path::new("libmpi"))
    }
}

/// # Safety
///
/// `name` is null, or a string that outlasts the result.
unsafe fn path<'a>(name: *const c_char) -> Option<&'a Path> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    (!name.is_empty()).then(|| OsStr::from_bytes(name.to_bytes()).as_ref())
}

unsafe extern "C" fn init(
    priority: *mut c_int,
    has_progress_threads: bool,
    has_threads: bool,
) -> *mut mca_pml_base_module_t {
    spinwire_mpi::report_panics();
    // SAFETY: it reads a parameter.
    if unsafe { spinwire_tolerates_faults() } {
        // Open MPI would read our requests as those of its own pml.
        Error::fatal(
            "the component has no MPI fault tolerance; leave out --with-ft, or set OMPI_MCA_pml=ob1",
        );
        return null_mut();
    }
    let Ok(endpoint) = Endpoint::open().map_err(Error::fatal) else { return null_mut() };
    let address = endpoint.worker.address().to_bytes();
    // SAFETY: the bytes are copied, and Open MPI gave the pointer to be written.
    unsafe {
        if spinwire_modex_send(address.as_ptr().cast(), address.len()) != SUCCESS {
            Error::fatal("the launcher did not take this rank's address");
            return null_mut();
        }
        spinwire_prepare(&raw mut MODULE, has_progress_threads, has_threads);
        *priority = PRIORITY;
    }
    endpoint::install(Some(endpoint));
    &raw mut MODULE
}

unsafe extern "C" fn finalize() -> c_int {
    // Dropping the endpoint delivers all that its worker accepted.
    if let Some(mut endpoint) = endpoint::install(None)
        // SAFETY: Open MPI keeps the value until it closes the component.
        && let Some(folder) = unsafe { path(COUNTERS_DIR) }
        && let Err(why) = spinwire_mpi::save_counters(&mut endpoint.worker, folder)
    {
        spinwire_mpi::fatal(format_args!(
            "{why}; have pml_spinwire_counters_dir name a writable folder"
        ));
    }
    request::empty_pool();
    SUCCESS
}
