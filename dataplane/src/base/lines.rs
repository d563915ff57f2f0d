//! Copying and zeroing what another core has just written.
//!
//! Above 2 KiB the C library may use string instructions, which on an EPYC are slow to fetch such lines.
//! Intel's processors are left to it.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::ops::RangeInclusive;

use super::is_intel;

const SHORT: usize = 2048;
/// The lengths at which [`copy_lines`] is the faster way out of a ring. Into one it is slower.
pub const LOOP_LENGTHS: RangeInclusive<usize> = SHORT..=8192;

#[inline(never)]
pub fn copy_lines(to: &mut [u8], from: &[u8]) {
    let to = &mut to[..from.len()];
    #[cfg(target_arch = "x86_64")]
    if !is_intel() && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { copy_in_a_loop(to, from) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn copy_in_a_loop(to: &mut [u8], from: &[u8]) {
    let ((places, last_place), (lines, rest)) = (to.as_chunks_mut::<64>(), from.as_chunks());
    for (place, line) in places.iter_mut().zip(lines) {
        *place = *line;
        // Or the compiler would call the C library after all.
        black_box(());
    }
    last_place.copy_from_slice(rest);
}

#[inline(always)]
pub fn zero_lines(bytes: &mut [u8]) {
    if bytes.len() <= SHORT { bytes.fill(0) } else { zero_in_parts(bytes) }
}

#[inline(never)]
fn zero_in_parts(bytes: &mut [u8]) {
    let each = if is_intel() { bytes.len() } else { SHORT };
    bytes.chunks_mut(each).for_each(|part| black_box(part).fill(0));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_given_bytes_change_at_any_length_and_alignment() {
        let from = Vec::from_iter((0..3000).map(|it| (it % 250 + 2) as u8));
        for (start, len) in (0..64).flat_map(|it| (2040..2120).map(move |len| (it, len))) {
            let (mut ours, mut plain) = ([1; 2200], [1; 2200]);
            copy_lines(&mut ours[start..], &from[3..][..len]);
            plain[start..][..len].copy_from_slice(&from[3..][..len]);
            assert!(ours == plain);
            zero_lines(&mut ours[start + 1..][..len]);
            plain[start + 1..][..len].fill(0);
            assert!(ours == plain);
        }
    }
}
