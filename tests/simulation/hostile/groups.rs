//! A publisher with a subscriber on the network and one on its ring, under a script that has the key.

use std::cell::{Cell, RefCell};
use std::mem::offset_of;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use spinwire_dataplane::base::{MICROSECOND, MILLISECOND, SharedRegion};
use spinwire_dataplane::multicast::{Policy, Start};
use spinwire_dataplane::wire::group::{Beacon, HEADER, Kind, OVERHEAD, seal};

use super::{LINES, Script};
use crate::group::{Arena, KEY, NEW_KEY, Style, beacon_offset};

const PUBLISHER: usize = 0;
const SUBSCRIBERS: [usize; 2] = [1, 2];
/// The control block's three lines of the publisher's, and the neighbour's slot.
const CONTROL_LINES: [usize; 4] = [1536, 1664, 1792, 4096 + 128 * SUBSCRIBERS[1]];

/// Forges and drops datagrams, changes keys, and overwrites the ring and the control block. Nobody may
/// panic or spin.
pub fn groups(script: &[u8]) {
    let mut script = Script(script);
    let how = script.byte();
    let style = Style {
        policy: if how & 1 == 0 { Policy::Wait } else { Policy::NeverWait },
        is_unicast: how & 2 != 0,
        feeds: 1 + usize::from(how & 4 != 0),
        mtu: 512,
        wants_encryption: how & 0x40 == 0,
        journal: (script.byte() & 3 == 0).then_some("feed"),
        ..Style::default()
    };
    let mut arena = Arena::new(0, style);
    let (seen, to_drop) = (Rc::new(RefCell::new(Vec::new())), Rc::new(Cell::new(0u8)));
    let (record, mask) = (seen.clone(), to_drop.clone());
    arena.network.filter = Some(Box::new(move |path, datagram| {
        record.borrow_mut().push((path, datagram.to_vec()));
        mask.replace(mask.get() >> 1) & 1 == 0
    }));
    arena.add_publisher("feed");
    if arena.style.journal.take().is_some() {
        // So that a start in the past needs a replay.
        arena.publish(PUBLISHER, 8, style.history / 6);
        arena.run_for(3 * MILLISECOND);
    }
    let files = &mut arena.speaker(PUBLISHER).files;
    let control =
        SharedRegion::open(&files[1], 1..=usize::MAX, false).expect("our own control block");
    // The real ring cannot be written to, so the neighbour may be given this in its place.
    let (ring, file) = SharedRegion::create("scribbled", style.history, false).expect("a ring");
    if how & 8 != 0 {
        files[0] = file;
    }
    arena.style.wants_encryption = how & 0x80 == 0;
    let start = [Start::Now, Start::Oldest, Start::Sequence(3), Start::Sequence(u64::MAX)];
    let start = start[usize::from(how >> 4 & 3)];
    for host in [arena.add_subscriber(start), arena.add_neighbour(PUBLISHER, start)] {
        arena.hearer(host).is_trusting = false;
    }

    for _ in 0..LINES {
        if script.0.is_empty() {
            break;
        }
        let line = script.byte();
        let mut scribble = |region: &SharedRegion, place| {
            let word = region.word(place);
            word.store(script.mangle(word.load(Relaxed)), Relaxed);
        };
        match line & 31 {
            which @ 0..4 => {
                scribble(&control, CONTROL_LINES[usize::from(which)] + 8 * usize::from(line >> 5))
            }
            4 => scribble(&ring, 8 * usize::from(line >> 5)),
            5..10 => {
                let count = usize::from(script.byte() % 8);
                arena.publish(PUBLISHER, count, script.size().min(style.history / 4));
            }
            10 => arena.speaker(PUBLISHER).publication.end(),
            11 => {
                let host = SUBSCRIBERS[usize::from(script.byte() & 1)];
                arena.hearer(host).busy_until = arena.now + script.number() as u64 * MICROSECOND;
            }
            12..14 => to_drop.set(script.byte()),
            14 => {
                let which = usize::from(script.byte());
                let files = [&[KEY][..], &[NEW_KEY, KEY], &[KEY, NEW_KEY], &[NEW_KEY]];
                arena.set_keys(which & 1, files[which >> 1 & 3]);
            }
            _ => {
                let real = seen.borrow().iter().nth_back(usize::from(script.byte() % 16)).cloned();
                if let Some((path, datagram)) = real {
                    let (key, datagram) = arena.key_log.open(&datagram).expect("a logged key");
                    let mut datagram = forge(datagram, &mut script);
                    seal(&key, &mut datagram);
                    arena.network.inject(arena.now, path, datagram);
                }
            }
        }
        arena.run_for([0, 1, 4, 10, 100, 300, 2000, 60_000][usize::from(line >> 5)] * MICROSECOND);
    }
    arena.run_for(2 * MILLISECOND);
    arena.speaker(PUBLISHER).publication.info();
}

fn forge(mut datagram: Vec<u8>, script: &mut Script) -> Vec<u8> {
    let how = script.byte();
    if how & 1 != 0 {
        // A later age or count, without which it would be dropped as a repeat.
        let place = beacon_offset(&datagram).unwrap_or(HEADER + 8);
        let later = (u64::from(script.byte()) << 40).to_le_bytes();
        datagram.iter_mut().skip(place).zip(later).for_each(|(to, from)| *to = from);
    }
    if how & 0x0e == 2 {
        datagram[9] = script.byte() & (Kind::CLEAR | 15);
    }
    if how & 0x30 == 0x10 {
        datagram.resize(OVERHEAD + script.number() % 256, script.byte());
    }
    for _ in 0..how >> 6 {
        let place = 8 + 4 * usize::from(script.byte() % 56);
        if let Some(word) = datagram.get_mut(place..).and_then(<[u8]>::first_chunk_mut) {
            *word = script.mangle(u64::from_le_bytes(*word)).to_le_bytes();
        }
    }
    // A new publisher with a history of 1 GiB is sound, and would only take long.
    if let Some(beacon) = beacon_offset(&datagram)
        && let Some(history @ 18..=30) = datagram.get_mut(beacon + offset_of!(Beacon, history))
    {
        *history = 17;
    }
    datagram
}
