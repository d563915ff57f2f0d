//! An adapter's clock, in whose cycles it stamps what arrives.

use std::mem;
use std::sync::Arc;

use rdma_sys::*;

use super::Domain;
use super::device::Extensions;
use crate::base::{MILLISECOND, Nanos, Stamp, TimeSource};

/// Reading the clock takes a trip over the bus. Two that differ by 100 ppm drift by 100 ns in this time.
const COMPARE_EVERY: Nanos = MILLISECOND;

pub struct AdapterClock {
    domain: Arc<Domain>,
    kilohertz: u64,
    /// The high bits that a stamp does not have.
    unused_bits: u32,
    /// Its cycles and the monotonic time, at one moment.
    compared: (u64, u64),
}

impl AdapterClock {
    /// Nothing unless the device stamps completions, and lets us read its clock.
    pub fn new(domain: &Arc<Domain>) -> Option<Self> {
        let Extensions { query_device_ex, create_cq_ex, .. } = domain.extensions;
        let (query, context) = (create_cq_ex.and(query_device_ex)?, domain.device().context.raw());
        // SAFETY: the context is open, all zeros are valid, and the call is told how much to fill in.
        let device = unsafe {
            let (input, mut device): (_, ibv_device_attr_ex) = mem::zeroed();
            (query(context, &input, &mut device, size_of_val(&device)) == 0).then_some(device)?
        };
        let (kilohertz, unused_bits) =
            (device.hca_core_clock, device.completion_timestamp_mask.leading_zeros());
        let mut clock = Self { domain: domain.clone(), kilohertz, unused_bits, compared: (0, 0) };
        (kilohertz != 0 && unused_bits < u64::BITS).then(|| clock.compare())??;
        Some(clock)
    }

    fn compare(&mut self) -> Option<()> {
        let (query, context) =
            (self.domain.extensions.query_rt_values?, self.domain.device().context.raw());
        // SAFETY: the context is open, and all zeros are valid values for the call to fill in.
        let read = || unsafe {
            let comp_mask = ibv_values_mask::IBV_VALUES_MASK_RAW_CLOCK.0;
            let mut values = ibv_values_ex { comp_mask, ..mem::zeroed() };
            // The cycles are where the nanoseconds would be.
            (query(context, &mut values) == 0).then_some(values.raw_clock.tv_nsec as u64)
        };
        let (cycles, now) = TimeSource::Monotonic.compare(read);
        self.compared = (cycles?, now);
        Some(())
    }

    pub fn stamp(&mut self, cycles: u64) -> Option<Stamp> {
        if TimeSource::Monotonic.now_ns() > self.compared.1 + COMPARE_EVERY {
            self.compare()?;
        }
        let (then, ns) = self.compared;
        let since = (cycles.wrapping_sub(then) << self.unused_bits) as i64 >> self.unused_bits;
        let since = i128::from(since) * i128::from(MILLISECOND) / i128::from(self.kilohertz);
        Some(Stamp::new(TimeSource::Monotonic, (i128::from(ns) + since).try_into().ok()?))
    }
}
