//! The direct path beside libmlx5. Twin queues are given the same work, and must leave the same
//! bytes in their rings, doorbell records and registers, but for their own numbers and addresses.
//!
//! These are unit tests of `link/verbs/sys/mlx5`. The software adapter's registers are plain
//! memory, so they can be read back.

#[path = "../../../tests/support/soft_mlx5.rs"]
mod soft_mlx5;

use std::net::Ipv6Addr;
use std::sync::Arc;

use rdma_sys::{ibv_ah_attr, ibv_gid, ibv_global_route};

use super::*;
use crate::base::{MAX_PACKET, MemoryOptions, Pool, Region};
use crate::link::verbs::sys::{
    AddressHandle, Channel, Device, Outgoing, ReceiveQueue, Registration, SendQueue, Target,
};

const DEPTH: usize = 32;
const INLINE: usize = 444;
const QKEY: u32 = 0x1234_5678;
const LID: u16 = 0x1230;

/// Has the adapter do all that is posted.
fn step() {
    // SAFETY: the model's function has this type.
    unsafe {
        let step = libc::dlsym(libc::RTLD_DEFAULT, c"soft_mlx5_step".as_ptr());
        mem::transmute::<*mut c_void, Option<extern "C" fn()>>(step).expect("use tests/lab/run")();
    }
}

fn peek<T>(at: *const T, len: usize) -> Vec<u8> {
    // SAFETY: the tests name only rings, records and registers of live queues.
    unsafe { std::slice::from_raw_parts(at.cast(), len) }.to_vec()
}

/// libmlx5 maps registers for writing only.
fn allow_reading(register: *mut u8) {
    let page = register.map_addr(|address| address & !(rustix::param::page_size() - 1));
    // SAFETY: the page is mapped, and loses no right.
    assert_eq!(unsafe { libc::mprotect(page.cast(), 1, libc::PROT_READ | libc::PROT_WRITE) }, 0);
}

fn word(at: *const u32) -> u32 {
    u32::from_be_bytes(peek(at, 4).try_into().unwrap())
}

fn domain(keys: &str) -> Arc<Domain> {
    let card = soft_mlx5::Card::add(&format!("lid={LID} lmc=2 {keys}"));
    Domain::new(Device::open(&card.name).unwrap(), true).unwrap()
}

fn handle(domain: &Arc<Domain>, global: Option<(u8, &str)>, dlid: u16) -> Arc<AddressHandle> {
    let (sgid_index, gid) = global.unwrap_or((0, "::"));
    let dgid = ibv_gid { raw: gid.parse::<Ipv6Addr>().unwrap().octets() };
    let attributes = ibv_ah_attr {
        grh: ibv_global_route { dgid, flow_label: 0, sgid_index, hop_limit: 9, traffic_class: 106 },
        dlid,
        sl: 5,
        src_path_bits: 3,
        static_rate: 16,
        is_global: global.is_some().into(),
        port_num: 1,
    };
    Arc::new(AddressHandle::new(domain, attributes).unwrap())
}

fn send_queue(domain: &Arc<Domain>, memory: &Arc<Registration>, is_direct: bool) -> SendQueue {
    let queue = SendQueue::new(domain, memory, DEPTH, INLINE, is_direct).unwrap();
    queue.pair().start(1, 0, QKEY).unwrap();
    assert_eq!((queue.is_direct(), queue.inline_limit()), (is_direct, INLINE));
    queue
}

/// What one doorbell has left behind.
#[derive(Debug, PartialEq)]
struct Posted {
    record: u32,
    entries: Vec<Vec<u8>>,
    /// Both halves.
    register: Vec<u8>,
}

/// Zeroes the queue pair's number, once it is checked, and the padding after the entry.
fn normalize(entry: &mut [u8], queue_pair: u32, len: usize) {
    assert_eq!(entry[4..7], queue_pair.to_be_bytes()[1..]);
    entry[4..7].fill(0);
    let end = entry_len(len);
    entry.iter_mut().take(end.next_multiple_of(BLOCK)).skip(end).for_each(|byte| *byte = 0);
}

fn entry_len(len: usize) -> usize {
    BLOCK + if len <= INLINE { 4 + len } else { SEGMENT }
}

fn observe(queue: &mut SendQueue, lengths: &[usize], post: impl FnOnce(&mut SendQueue)) -> Posted {
    let (layout, number) = (pair_layout(queue.pair()).unwrap(), queue.pair().number());
    let (record, half) = (layout.records.wrapping_add(1), layout.register_size as usize);
    let mut block = word(record);
    // SAFETY: the register is plain memory here.
    unsafe { layout.register.write_bytes(0, 2 * half) };
    post(queue);
    let mut entries = Vec::new();
    for &len in lengths {
        let mut entry = Vec::new();
        while entry.len() < entry_len(len) {
            let place = (block % layout.sends.count) as usize * BLOCK;
            entry.extend(peek(layout.sends.start.wrapping_add(place), BLOCK));
            block += 1;
        }
        normalize(&mut entry, number, len);
        entries.push(entry);
    }
    let mut register = peek(layout.register, 2 * half);
    let written = register.chunks_mut(half).find(|half| half[..8] != [0; 8]).unwrap();
    normalize(written, number, *lengths.last().unwrap());
    Posted { record: word(record), entries, register }
}

/// Posts at least `blocks` blocks on each twin: alone and in chains, with and without signals.
fn compare_sends(domain: &Arc<Domain>, targets: &[Target], blocks: usize) {
    let mut pool = Pool::new(1, MemoryOptions::default()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let packet = pool.take().unwrap();
    let memory = Arc::new(Registration::for_sending(domain, pool.region()).unwrap());
    let mut twins = [true, false].map(|is_direct| send_queue(domain, &memory, is_direct));
    let ring = pair_layout(twins[0].pair()).unwrap().sends.count as usize;
    twins.iter().for_each(|it| allow_reading(pair_layout(it.pair()).unwrap().register));
    let (mut posted, mut sends, mut incomplete) = (0, 0, 0);
    // Entries that cross the ring's end: short, otherwise inline, and with a pointer.
    let mut wrapped = [0; 3];
    while posted < blocks || wrapped.contains(&0) {
        let count = if random.u8(..4) == 0 { random.usize(2..6) } else { 1 };
        let most = [60, 60, 200, INLINE + 1, MAX_PACKET];
        let mut len = || random.choice(most).map(|most| random.usize(1..=most)).unwrap();
        let lengths: Vec<_> = (0..count).map(|_| len()).collect();
        let target = &targets[random.usize(..targets.len())];
        random.fill(&mut pool.bytes_mut(packet)[..INLINE]);
        let packet = pool.bytes(packet);
        (sends, incomplete) = (sends + 1, incomplete + count);
        let signal = (incomplete > DEPTH / 2).then_some(sends);
        let mut is_short = false;
        let [direct, library] = twins.each_mut().map(|queue| {
            observe(queue, &lengths, |queue| {
                let (&len, others) = lengths.split_last().unwrap();
                if queue.try_post_short(target, || packet, len, || count == 1 && signal.is_none()) {
                    return is_short = true;
                }
                for &len in others {
                    queue.stage(Outgoing { target, packet, len, signal: None });
                }
                assert!(queue.post(Outgoing { target, packet, len, signal }).is_ok());
            })
        });
        assert_eq!(direct, library, "{lengths:?} at block {posted}");
        for (entry, &len) in direct.entries.iter().zip(&lengths) {
            let kind = if is_short { 0 } else { 1 + usize::from(len > INLINE) };
            wrapped[kind] += usize::from(posted % ring + entry.len() / BLOCK > ring);
            posted += entry.len() / BLOCK;
        }
        assert_eq!(direct.record as usize, posted % (1 << 16));
        if let Some(signal) = signal {
            step();
            for queue in &mut twins {
                let completions =
                    std::iter::from_fn(|| queue.poll()).map(|it| (it.id, it.succeeded));
                assert_eq!(completions.collect::<Vec<_>>(), [(signal, true)]);
            }
            let [direct, library] = twins.each_ref().map(|it| word(completions(it.pair()).records));
            assert_eq!(direct, library);
            incomplete = 0;
        }
    }
}

fn completions(pair: &QueuePair) -> CompletionLayout {
    // SAFETY: the kind and the layout are a completion queue's.
    unsafe { layout(&pair.domain, COMPLETION_QUEUE, &pair.completions.raw) }.unwrap()
}

#[test]
#[ignore = "needs the software adapter"]
fn sends_on_infiniband_are_those_of_libmlx5_until_the_counter_wraps() {
    let domain = domain("gids=fe80::1,fe80::2");
    let targets = [
        Target::new(handle(&domain, None, 0xbeef), 0xab_cdef, QKEY),
        Target::new(handle(&domain, Some((1, "fe80::1234:5678")), 7), 2, 1),
        Target::new(handle(&domain, Some((0, "ff12:4001:ffff::9")), 0xc001), 0xff_ffff, QKEY),
    ];
    compare_sends(&domain, &targets, (1 << 16) + 1000);
}

#[test]
#[ignore = "needs the software adapter"]
fn sends_on_roce_are_those_of_libmlx5() {
    let domain = domain("link=roce gids=fe80::1/v1,fe80::1,192.0.2.1");
    let targets = [
        Target::new(handle(&domain, Some((0, "fe80::2")), 0), 0xab_cdef, QKEY),
        Target::new(handle(&domain, Some((1, "fe80::2")), 0), 2, 1),
        Target::new(handle(&domain, Some((2, "::ffff:192.0.2.2")), 0), 3, QKEY),
        Target::new(handle(&domain, Some((2, "::ffff:239.1.2.3")), 0), 0xff_ffff, QKEY),
    ];
    compare_sends(&domain, &targets, 5000);
}

/// The receive ring with addresses from the start of the buffers, then the doorbell records of the
/// ring and of its completions, and the register that arms.
fn receiving_state(queue: &mut ReceiveQueue, buffers: u64) -> (Vec<(u32, u64)>, [u32; 4]) {
    queue.arm();
    let (layout, completions) = (pair_layout(queue.pair()).unwrap(), completions(queue.pair()));
    let entry = |index| {
        let at = layout.receives.start.cast::<u32>().wrapping_add(4 * index);
        let [len, _key, high, low] = [0, 1, 2, 3].map(|step| word(at.wrapping_add(step)));
        (len, (u64::from(high) << 32 | u64::from(low)).saturating_sub(buffers))
    };
    allow_reading(completions.registers);
    let register = completions.registers.wrapping_add(0x20).cast::<u32>();
    assert_eq!(word(register.wrapping_add(1)), completions.number);
    let records =
        [layout.records, completions.records, completions.records.wrapping_add(1), register];
    ((0..layout.receives.count as usize).map(entry).collect(), records.map(|at| word(at)))
}

#[test]
#[ignore = "needs the software adapter"]
fn receives_and_arming_are_those_of_libmlx5() {
    let domain = domain("");
    let mut pool = Pool::new(1, MemoryOptions::default()).unwrap();
    let packet = pool.take().unwrap();
    let memory = Arc::new(Registration::for_sending(&domain, pool.region()).unwrap());
    let mut sender = send_queue(&domain, &memory, false);
    // The second has fewer buffers than its ring has entries.
    for depth in [64, 80] {
        let mut twins = [true, false].map(|is_direct| {
            let buffers = Region::new(ReceiveQueue::bytes_for(depth), MemoryOptions::default());
            let (buffers, channel) = (buffers.unwrap(), Channel::new(&domain).unwrap());
            let start = buffers.as_ptr().addr() as u64;
            let mut queue =
                ReceiveQueue::new(&domain, &channel, buffers, depth, is_direct, false).unwrap();
            queue.pair().start(1, 0, QKEY).unwrap();
            queue.post_all().unwrap();
            assert_eq!(queue.is_direct(), is_direct);
            (Target::new(handle(&domain, None, LID), queue.pair().number(), QKEY), queue, start)
        });
        for group in 0..40 {
            let [direct, library] = twins.each_mut().map(|(target, queue, start)| {
                for number in 0..16 {
                    let len = 1 + (group * 16 + number) * 6;
                    pool.bytes_mut(packet).fill(len as u8);
                    let packet = pool.bytes(packet);
                    assert!(sender.post(Outgoing { target, packet, len, signal: Some(1) }).is_ok());
                    step();
                    assert!(sender.poll().is_some());
                    assert_eq!(
                        queue.poll::<false>(&mut None).unwrap().ok().as_deref(),
                        Some(&packet[..len])
                    );
                    assert!(queue.poll::<false>(&mut None).is_none());
                }
                queue.post_group().unwrap();
                receiving_state(queue, *start)
            });
            assert_eq!(direct, library);
            let taken = 16 * (group as u32 + 1);
            // A new queue counts as armed, so each group has raised an event.
            let arming = (taken / 16 % 4) << 28 | taken;
            assert_eq!(direct.1, [taken + depth as u32, taken, arming, arming]);
        }
    }
}
