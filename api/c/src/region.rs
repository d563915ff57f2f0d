//! Regions: memory that peers may access.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::{Notification, Region, RegionKey, Rights, Worker};

use crate::active::spinwire_message;
use crate::foreign::{buffer, offer, required, slice};
use crate::status::{Refusal, guarded, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// Memory that peers can put to, get from and change atomically, once they have a key to it.
pub struct spinwire_region {
    region: Region,
    /// Of its worker, so that another's cannot take it away.
    owner: spinwire::Address,
}

/// The right to get. Join several rights with `|`.
pub const SPINWIRE_READ: u32 = 1;
/// The right to put.
pub const SPINWIRE_WRITE: u32 = 2;
/// The right to atomics, which can both show and change a number.
pub const SPINWIRE_ATOMIC: u32 = 4;

/// The news of an access that has taken effect.
#[repr(C)]
pub struct spinwire_notification {
    pub immediate: u64,
    pub key: u64,
    pub offset: u64,
    pub len: u64,
    /// For later versions.
    pub reserved: u64,
}

fn rights_in(bits: u32) -> Result<Rights, Refusal> {
    if bits & !(SPINWIRE_READ | SPINWIRE_WRITE | SPINWIRE_ATOMIC) != 0 {
        return Err(Refusal::invalid(
            "there is no such right; join SPINWIRE_READ, SPINWIRE_WRITE and SPINWIRE_ATOMIC",
        ));
    }
    let all = [
        (SPINWIRE_READ, Rights::READ),
        (SPINWIRE_WRITE, Rights::WRITE),
        (SPINWIRE_ATOMIC, Rights::ATOMIC),
    ];
    Ok(all.iter().filter(|(bit, _)| bits & bit != 0).fold(Rights::NONE, |sum, (_, it)| sum | *it))
}

fn boxed(region: Region, worker: &Worker) -> Box<spinwire_region> {
    Box::new(spinwire_region { region, owner: worker.address() })
}

/// Makes a region of the program's own memory, which must stay valid until spinwire_deregister.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_register(
    worker: *mut spinwire_worker,
    data: *mut c_void,
    len: usize,
    region: Option<&mut MaybeUninit<Box<spinwire_region>>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            required(region, "region")?.write(boxed(worker.register(buffer(data, len)?)?, worker));
            Ok(())
        })
    }
}

/// Makes a region of `len` zeros in the library's shared memory, which starts on a page at `*data`.
/// Peers on this host map it, and then access it without this process. It holds one descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_allocate(
    worker: *mut spinwire_worker,
    len: usize,
    region: Option<&mut MaybeUninit<Box<spinwire_region>>>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_status {
    let allocate = |worker: &mut Worker| {
        let made = required(region, "region")?.write(boxed(worker.allocate(len)?, worker));
        offer(data, made.region.as_ptr().cast())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, allocate) }
}

/// Makes a random key that opens the region, with `rights`, to any peer that is told it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_grant(
    worker: *mut spinwire_worker,
    region: Option<&mut spinwire_region>,
    rights: u32,
    key: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let grant = |worker: &mut Worker| {
        let (region, key) = (required(region, "region")?, required(key, "key")?);
        key.write(worker.grant(&mut region.region, rights_in(rights)?)?.to_bits());
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, grant) }
}

/// As spinwire_grant, with a key of the caller's choosing, which peers may be able to guess.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_grant_as(
    worker: *mut spinwire_worker,
    region: Option<&mut spinwire_region>,
    rights: u32,
    key: u64,
) -> spinwire_status {
    let grant = |worker: &mut Worker| {
        let region = &mut required(region, "region")?.region;
        Ok(worker.grant_as(region, rights_in(rights)?, RegionKey::from_bits(key))?)
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, grant) }
}

/// Makes the region's keys useless, ends the accesses that are under way, and frees the region. Nothing
/// touches the memory afterwards. It waits for no peer. Call it before the worker is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_deregister(
    worker: *mut spinwire_worker,
    region: *mut spinwire_region,
) -> spinwire_status {
    // SAFETY: passed on from the caller, who had the region from a box and gives it up.
    unsafe {
        with_worker(worker, |worker| {
            if required(region.as_ref(), "region")?.owner != worker.address() {
                return Err(Refusal::invalid(
                    "the region is another worker's; use the worker that made it",
                ));
            }
            Ok(worker.deregister(Box::from_raw(region).region).map(drop)?)
        })
    }
}

/// Counts the gets and the changes that have taken effect, apart from those of peers that have mapped
/// the region. Any thread may ask, and either output may be null.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_region_served(
    region: Option<&spinwire_region>,
    reads: Option<&mut MaybeUninit<u64>>,
    writes: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    guarded(|| {
        let served = required(region, "region")?.region.served();
        offer(reads, served.reads).and(offer(writes, served.writes))
    })
}

/// Reads an active message as a notification, or gives SPINWIRE_NONE if it has another length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_notification_of(
    message: Option<&spinwire_message>,
    notification: Option<&mut MaybeUninit<spinwire_notification>>,
) -> spinwire_status {
    guarded(|| {
        let message = required(message, "message")?;
        // SAFETY: passed on from the caller.
        let data = unsafe { slice(message.data.cast(), message.len, "message") }?;
        let Notification { immediate, key, offset, len, .. } =
            Notification::of(data).ok_or(Refusal::NONE)?;
        let shown =
            spinwire_notification { immediate, key: key.to_bits(), offset, len, reserved: 0 };
        required(notification, "notification")?.write(shown);
        Ok(())
    })
}
