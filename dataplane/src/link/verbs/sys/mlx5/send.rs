//! A send queue.
//!
//! An entry's first block is its control segment and address vector. Then comes the datagram behind
//! its length, or a pointer to it. Whole blocks are copied, and the adapter ignores what is left over.

use std::mem::transmute;

use super::barrier::{self, Wide};
use super::completions::{CompletionRing, SENT};
use super::{AddressVector, BLOCK, QueuePair, SEGMENT, Segment, data_segment, pair_layout};
use crate::base::MAX_PACKET;
use crate::link::verbs::sys::completion_queue::Completion;

type Block = [Segment; 4];
type Packet = [u8; MAX_PACKET];

const OPCODE_SEND: u64 = 0x0a;
const SIGNALLED: u32 = 0x08;
const INLINE: u32 = 1 << 31;
/// The size of the length before an inline datagram.
const PREFIX: usize = 4;

pub struct SendRing {
    start: *mut u8,
    /// One less than the number of blocks.
    mask: usize,
    /// The block where the next entry starts, as the adapter counts.
    next: u16,
    /// What is the same in the first eight bytes of every entry.
    control: u64,
    record: *mut u32,
    /// The half of the BlueFlame register whose turn it is, and the size of a half.
    register: *mut u8,
    register_size: usize,
    /// A datagram that is shorter than this can take `post_short`.
    short_end: usize,
    inline_limit: usize,
    key: u32,
    /// Where the last staged entry starts.
    last: u16,
    /// The signal of the last signalled entry that started in each block.
    signals: Box<[u64]>,
    completions: CompletionRing,
}

impl SendRing {
    /// # Safety
    /// `pair` outlives the ring's use. No more than `depth` sends are ever incomplete.
    pub unsafe fn new(pair: &QueuePair, depth: usize, key: u32) -> Option<Self> {
        // Only a thread domain's register is ours alone. libmlx5 has locks for the others.
        pair.thread_domain.as_ref()?;
        let (layout, inline_limit) = (pair_layout(pair)?, pair.inline_limit);
        let (count, register_size) = (layout.sends.count as usize, layout.register_size as usize);
        let longest = 1 + (PREFIX + inline_limit).div_ceil(BLOCK);
        if count < depth * longest || layout.register.addr() & register_size != 0 {
            return None;
        }
        let record = layout.records.wrapping_add(1);
        let has_short = register_size >= 2 * BLOCK;
        Some(Self {
            start: layout.sends.start,
            mask: count - 1,
            // SAFETY: the record lives as long as the queue pair.
            next: u32::from_be(unsafe { record.read_volatile() }) as u16,
            control: (OPCODE_SEND << 32 | u64::from(pair.number()) << 8).to_be(),
            record,
            register: layout.register,
            register_size,
            short_end: if has_short { inline_limit.min(BLOCK - PREFIX) + 1 } else { 0 },
            inline_limit,
            key,
            last: 0,
            signals: vec![0; count].into(),
            completions: CompletionRing::new(pair, SENT)?,
        })
    }

    /// Whether a datagram fits inline in an entry of two blocks, and that in the register.
    #[inline(always)]
    pub fn is_short(&self, len: usize) -> bool {
        len < self.short_end
    }

    /// Sends such a datagram without a signal, when nothing is staged. It does what `stage` and
    /// `ring` would, from the processor's registers.
    #[inline(always)]
    pub fn post_short(&mut self, to: AddressVector, packet: &Packet, len: usize) {
        let at = self.next;
        let entry = [self.head(to, PREFIX + len, 0), inline_start(packet, len)];
        self.write(at, entry[0]);
        self.write(at.wrapping_add(1), entry[1]);
        self.next = at.wrapping_add(2);
        // SAFETY: a ring with short datagrams has room for two blocks in its register.
        self.announce(|register| unsafe {
            copy(register, entry[0]);
            copy(register.add(BLOCK), entry[1]);
        });
    }

    /// Writes an entry that the adapter does not hear of until [`ring`](Self::ring).
    #[inline]
    pub fn stage(&mut self, to: AddressVector, packet: &Packet, len: usize, signal: Option<u64>) {
        let (at, is_inline) = (self.next, len <= self.inline_limit);
        let size = if is_inline { PREFIX + len } else { SEGMENT };
        self.write(at, self.head(to, size, signal.map_or(0, |_| SIGNALLED)));
        let second = match is_inline {
            true => inline_start(packet, len),
            false => [data_segment(packet.as_ptr(), len, self.key), [0; 4], [0; 4], [0; 4]],
        };
        self.write(at.wrapping_add(1), second);
        (self.last, self.next) = (at, at.wrapping_add(2));
        for &rest in packet[BLOCK - PREFIX..].as_chunks::<BLOCK>().0.iter().take((size - 1) / BLOCK)
        {
            self.write(self.next, zerocopy::transmute!(rest));
            self.next = self.next.wrapping_add(1);
        }
        if let Some(signal) = signal {
            self.signals[usize::from(at) & self.mask] = signal;
        }
    }

    /// Tells the adapter of the `staged` entries. One alone is copied to it, which spares it a read
    /// across the bus. For more it gets the start of the last, and fetches them all.
    #[inline]
    pub fn ring(&mut self, staged: usize) {
        let (last, blocks) = (self.last, self.next.wrapping_sub(self.last));
        let (start, mask) = (self.start, self.mask);
        let block = |step| start.wrapping_add(((usize::from(last) + step) & mask) * BLOCK);
        let fits = staged == 1 && usize::from(blocks) * BLOCK <= self.register_size;
        // SAFETY: the blocks are in the ring, and no more is written than the register takes.
        self.announce(|register| unsafe {
            if fits {
                for step in 0..blocks.into() {
                    copy(register.add(step * BLOCK), block(step).cast::<Block>().read());
                }
            } else {
                register.cast::<u64>().write_volatile(block(0).cast::<u64>().read());
            }
        });
    }

    #[inline(always)]
    fn announce(&mut self, write_register: impl FnOnce(*mut u8)) {
        let (register, record, count) = (self.register, self.record, u32::from(self.next).to_be());
        // A busy adapter reads the record without being asked, and then the entries that it covers
        // and the buffers that they point to.
        barrier::stores();
        // SAFETY: the promise made to `new`.
        unsafe { record.write_volatile(count) };
        // The adapter may drop a copied entry and go by the record, which must not be the old one.
        barrier::flush();
        write_register(register);
        // Or the entry would wait in the write-combining buffer, and the next could overtake it.
        barrier::flush();
        // The adapter may still be reading this half when the next entry comes.
        self.register = register.map_addr(|address| address ^ self.register_size);
    }

    /// The first block of the next entry, which `size` more bytes follow.
    #[inline(always)]
    fn head(&self, [first, second, third]: AddressVector, size: usize, flags: u32) -> Block {
        let segments = ((BLOCK + SEGMENT - 1 + size) / SEGMENT) as u64;
        let control = self.control | (u64::from(self.next) << 40 | segments).to_be();
        [zerocopy::transmute!([control, flags.to_be().into()]), first, second, third]
    }

    #[inline(always)]
    fn write(&self, block: u16, bytes: Block) {
        // SAFETY: the block is in the ring, and free by the promise made to `new`.
        unsafe { copy(self.start.add((usize::from(block) & self.mask) * BLOCK), bytes) }
    }

    /// The identifier of a failed send without a signal is that of an earlier send, or zero.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        // SAFETY: the promise made to `new`.
        unsafe {
            let (entry, succeeded) = self.completions.poll()?;
            let id = self.signals[usize::from(u16::from_be(entry.counter)) & self.mask];
            self.completions.release();
            Some(Completion { id, succeeded, len: 0, cycles: None })
        }
    }
}

/// The second block of an inline entry.
#[inline(always)]
fn inline_start(packet: &Packet, len: usize) -> Block {
    let segment = |at: usize| -> Segment {
        zerocopy::transmute!(*packet[at..].first_chunk::<SEGMENT>().expect("a packet is longer"))
    };
    let [a, b, c, _] = segment(0);
    [[(len as u32 | INLINE).to_be(), a, b, c], segment(12), segment(28), segment(44)]
}

/// In ascending order and each byte once, which a register needs and `memcpy` does not promise.
///
/// # Safety
/// `to` is an aligned block that we may write.
#[inline(always)]
unsafe fn copy(to: *mut u8, block: Block) {
    for (index, segment) in block.into_iter().enumerate() {
        // SAFETY: the caller's promise, and any bits are a vector.
        unsafe { to.cast::<Wide>().add(index).write_volatile(transmute::<Segment, Wide>(segment)) };
    }
}
