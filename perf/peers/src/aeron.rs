//! Aeron's C client and driver over IPC or UDP, by its fastest calls: an exclusive publication, claimed
//! space, and one image polled directly. The rest of its tuning comes from `AERON_` variables.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{slice, thread};

use anyhow::{Context, Result, ensure};
use rusteron_media_driver::bindings::{
    AERON_PUBLICATION_ADMIN_ACTION as ADMIN_ACTION,
    AERON_PUBLICATION_BACK_PRESSURED as BACK_PRESSURED, aeron_buffer_claim_commit as commit,
    aeron_exclusive_publication_try_claim as try_claim, aeron_header_t, aeron_image_poll,
};
use rusteron_media_driver::{
    Aeron, AeronContext, AeronDriver, AeronDriverContext, AeronExclusivePublication, AeronImage,
    AeronSubscription, Handlers,
};

use crate::rounds::{Transport, until};

const PATIENCE: Duration = Duration::from_secs(10);
const FRAGMENTS_IN_A_POLL: usize = 256;

/// The driver has to zero what was read before more can be sent, and two cores leave it none of its
/// own. So a sender that has no room runs it, as Aeron advises for small hosts, and a thread does so
/// now and then for everything else.
pub struct Driver(Arc<Mutex<AeronDriver>>);

impl Driver {
    pub fn launch() -> Result<Self> {
        let driver = AeronDriver::new(&AeronDriverContext::new()?)?;
        driver.start(true)?;
        let driver = Arc::new(Mutex::new(driver));
        let weak = Arc::downgrade(&driver);
        thread::spawn(move || {
            while weak.upgrade().is_some_and(|driver| Self(driver).turn().is_ok()) {
                thread::sleep(Duration::from_millis(2));
            }
        });
        Ok(Self(driver))
    }

    fn turn(&self) -> Result<()> {
        self.0.lock().expect("a panic aborts").main_do_work()?;
        Ok(())
    }
}

/// Where each end receives on UDP, the leader first. `perf/compare/contender` gives them these addresses.
const ENDPOINTS: [&CStr; 2] =
    [c"aeron:udp?endpoint=10.9.0.1:7000", c"aeron:udp?endpoint=10.9.0.2:7000"];

/// Each field needs those after it.
pub struct Streams<'a> {
    incoming: AeronImage,
    outgoing: AeronExclusivePublication,
    _subscription: AeronSubscription,
    _client: Aeron,
    /// Over IPC only the leader has one.
    driver: Option<&'a Driver>,
    /// The same, if it carries the messages. Each end then runs its own, with no other core on the way.
    network: Option<&'a Driver>,
}

impl<'a> Streams<'a> {
    pub fn open(driver: Option<&'a Driver>, leads: bool, is_udp: bool) -> Result<Self> {
        let client = Aeron::new(&AeronContext::new()?)?;
        client.start()?;
        let [ours, theirs] = if leads { [1, 2] } else { [2, 1] };
        let channel = |end: i32| if is_udp { ENDPOINTS[end as usize - 1] } else { c"aeron:ipc" };
        let outgoing = client
            .async_add_exclusive_publication(channel(theirs), ours)?
            .poll_blocking(PATIENCE)?;
        let subscription = client
            .async_add_subscription(channel(ours), theirs, Handlers::NONE, Handlers::NONE)?
            .poll_blocking(PATIENCE)?;
        until(|| Ok(outgoing.is_connected() && subscription.is_connected()))?;
        let incoming = subscription.image_at_index(0).context("the other process left")?;
        let network = driver.filter(|_| is_udp);
        Ok(Self {
            incoming,
            outgoing,
            _subscription: subscription,
            _client: client,
            driver,
            network,
        })
    }
}

/// These call the C library itself. The crate's wrappers copy each claim, which slows a stream.
impl Transport for Streams<'_> {
    #[inline(always)]
    fn try_send(&mut self, number: u64) -> Result<bool> {
        let mut claim = MaybeUninit::uninit();
        // SAFETY: the publication is alive, and the call fills the claim in if it succeeds.
        let position =
            unsafe { try_claim(self.outgoing.get_inner(), size_of::<u64>(), claim.as_mut_ptr()) };
        if position < 0 {
            let is_passing = [BACK_PRESSURED, ADMIN_ACTION].map(i64::from).contains(&position);
            ensure!(is_passing, "Aeron refused a message with {position}");
            return self.driver.map(Driver::turn).transpose().map(|_| false);
        }
        // SAFETY: the claim is for these eight bytes, and is committed once.
        unsafe {
            claim.assume_init_ref().data.cast::<u64>().write_unaligned(number);
            commit(claim.as_mut_ptr());
        }
        self.network.map(Driver::turn).transpose().map(|_| true)
    }

    #[inline(always)]
    fn poll(&mut self, take: impl FnMut(u64)) -> Result<bool> {
        self.network.map(Driver::turn).transpose()?;
        let fragments = poll_image(&self.incoming, take);
        ensure!(fragments >= 0, "Aeron failed to poll");
        Ok(fragments as usize == FRAGMENTS_IN_A_POLL)
    }
}

#[inline(always)]
fn poll_image<F: FnMut(u64)>(image: &AeronImage, mut take: F) -> i32 {
    unsafe extern "C-unwind" fn on_fragment<F: FnMut(u64)>(
        take: *mut c_void,
        bytes: *const u8,
        length: usize,
        _: *mut aeron_header_t,
    ) {
        // SAFETY: Aeron passes back the closure below, and a fragment of that length.
        let (take, bytes) =
            unsafe { (&mut *take.cast::<F>(), slice::from_raw_parts(bytes, length)) };
        take(bytes.try_into().map_or(u64::MAX, u64::from_ne_bytes));
    }
    let take = (&raw mut take).cast();
    // SAFETY: the image is alive, and the closure outlives the call.
    unsafe {
        aeron_image_poll(image.get_inner(), Some(on_fragment::<F>), take, FRAGMENTS_IN_A_POLL)
    }
}
