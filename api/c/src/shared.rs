//! Messages in the library's shared memory, which a peer on this host gets without a copy.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::{Peer, SharedBuffer, SharedPool, Unsent, Worker};

use crate::active::{spinwire_sender, with_sender};
use crate::foreign::{offer, required, timeout};
use crate::peer::spinwire_peer;
use crate::status::{Refusal, guarded, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// Buffers of one size in the library's shared memory. One thread at a time may use it.
pub struct spinwire_pool {
    pool: SharedPool,
    /// The buffers that the program has, by address.
    taken: BTreeMap<usize, SharedBuffer>,
}

impl spinwire_pool {
    fn remove(&mut self, data: *const c_void) -> Result<SharedBuffer, Refusal> {
        self.taken.remove(&data.addr()).ok_or_else(|| {
            Refusal::invalid(
                "`data` is no buffer of this pool that is yours; pass what spinwire_pool_take gave",
            )
        })
    }

    /// The buffer stays the program's unless it is sent.
    fn send(
        &mut self,
        (data, len): (*const c_void, usize),
        send: impl FnOnce(SharedBuffer) -> Result<u64, Unsent>,
    ) -> Result<u64, Refusal> {
        let mut buffer = self.remove(data)?;
        let refusal = if len > buffer.len() {
            Refusal::invalid(format_args!("the buffer holds only {} bytes", buffer.len()))
        } else {
            buffer.truncate(len);
            let unsent = match send(buffer) {
                Ok(number) => return Ok(number),
                Err(unsent) => unsent,
            };
            buffer = unsent.buffer;
            unsent.error.into()
        };
        self.taken.insert(data.addr(), buffer);
        Err(refusal)
    }
}

/// Makes `count` buffers of `len` bytes each, for spinwire_send_shared on any worker. It holds one
/// descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_pool_new(
    worker: *mut spinwire_worker,
    len: usize,
    count: usize,
    pool: Option<&mut MaybeUninit<Box<spinwire_pool>>>,
) -> spinwire_status {
    let make = |worker: &mut Worker| {
        // Buffers are known by their addresses, so none may be empty.
        let (out, pool) = (required(pool, "pool")?, worker.shared_pool(len.max(1), count)?);
        out.write(Box::new(spinwire_pool { pool, taken: BTreeMap::new() }));
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, make) }
}

/// Frees the pool, with the buffers that the program has taken. Those that were sent still arrive.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_pool_free(pool: Option<Box<spinwire_pool>>) {
    guarded(|| {
        drop(pool);
        Ok(())
    });
}

/// Takes a buffer, which has the bytes of its last message. SPINWIRE_NONE while all are out: poll, and
/// try again.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_pool_take(
    pool: Option<&mut spinwire_pool>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_status {
    guarded(|| {
        let (pool, data) = (required(pool, "pool")?, required(data, "data")?);
        let mut buffer = pool.pool.take().ok_or(Refusal::NONE)?;
        pool.taken.insert(data.write(buffer.as_mut_ptr().cast()).addr(), buffer);
        Ok(())
    })
}

/// Gives back a buffer that will not be sent.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_pool_give_back(
    pool: Option<&mut spinwire_pool>,
    data: *mut c_void,
) -> spinwire_status {
    guarded(|| required(pool, "pool")?.remove(data).map(drop))
}

/// Has the peer map the pool now, so that not even the first message is copied, and polls until it has
/// answered. SPINWIRE_NONE if it cannot: it is on another host, or may not read this process's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_share_pool(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    pool: Option<&spinwire_pool>,
    timeout_ns: i64,
) -> spinwire_status {
    let share = |worker: &mut Worker| {
        let (peer, pool) = (Peer::from_bits(peer), &required(pool, "pool")?.pool);
        worker.share_pool(peer, pool, timeout(timeout_ns))?.then_some(()).ok_or(Refusal::NONE)
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, share) }
}

/// Sends the first `len` bytes of a buffer of the pool as an active message. A peer on this host reads
/// the buffer itself. It goes back to the pool when the peer is done with it, or dead. After an error
/// it is still the caller's, cut to `len`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_send_shared(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    channel: u8,
    pool: Option<&mut spinwire_pool>,
    data: *const c_void,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let send = |worker: &mut Worker| {
        let send = |buffer| worker.send_shared(Peer::from_bits(peer), channel, buffer);
        offer(number, required(pool, "pool")?.send((data, len), send)?)
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, send) }
}

/// spinwire_send_shared, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_send_shared(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    channel: u8,
    pool: Option<&mut spinwire_pool>,
    data: *const c_void,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            let send = |buffer| sender.send_shared(Peer::from_bits(peer), channel, buffer);
            offer(number, required(pool, "pool")?.send((data, len), send)?)
        })
    }
}
