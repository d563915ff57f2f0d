//! The settings that tune turns, and the work that shows the effect of each.

use spinwire_control::settings::{Values, parse_size};
use spinwire_perf::{Api, Stream, Work, Workload};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub const PING: Work = Work { workload: Workload::Latency, api: Api::Am, size: 8 };
pub const BULK: Work = stream(MIB);

const fn stream(size: usize) -> Work {
    Work { workload: Workload::Bandwidth, api: Api::Tag, size }
}

pub const fn batches_of(batch: u32) -> Work {
    Work { workload: Workload::Rate(Stream::in_batches(batch)), ..PING }
}

pub struct Knob {
    pub name: &'static str,
    pub links: &'static [&'static str],
    pub present: fn(&Values) -> usize,
    /// In rising order.
    pub rungs: &'static [usize],
    pub kind: Kind,
    /// For two values: the work that must gain, and work that must not lose.
    pub trial: fn([usize; 2]) -> [Work; 2],
}

#[derive(PartialEq)]
pub enum Kind {
    /// It moves up or down, for as long as each step gains.
    Threshold,
    /// Each larger size is tried. None smaller is, since one pair does not show what many peers need.
    Queue,
}

/// Whether a host with `values` takes up what the other end of a pair has chosen.
pub fn suits(values: &Values, name: &str, chosen: &str) -> bool {
    KNOBS.iter().find(|knob| knob.name == name).is_some_and(|knob| {
        knob.kind == Kind::Threshold
            || parse_size(chosen).is_ok_and(|it| it > (knob.present)(values))
    })
}

const fn queue(
    name: &'static str,
    links: &'static [&'static str],
    present: fn(&Values) -> usize,
    rungs: &'static [usize],
) -> Knob {
    Knob { name, links, present, rungs, kind: Kind::Queue, trial: |_| [BULK, PING] }
}

/// Queues come first, as the best threshold depends on them.
pub const KNOBS: &[Knob] = &[
    Knob {
        trial: |_| [stream(4 * KIB), PING],
        ..queue("ring_size", &["shm"], |it| it.ring_size, &[256 * KIB, MIB, 4 * MIB])
    },
    queue("socket_buffer", &["udp"], |it| it.socket_buffer, &[4 * MIB, 16 * MIB]),
    queue("send_depth", &["verbs"], |it| it.send_depth, &[256, 1024]),
    queue("receive_depth", &["verbs"], |it| it.receive_depth, &[1024, 4096]),
    queue("send_buffers", &["udp", "verbs"], |it| it.send_buffers, &[2048, 8192]),
    queue("held_packets", &["udp", "verbs"], |it| it.held_packets, &[2048, 8192]),
    Knob {
        name: "eager_limit",
        links: &["shm", "udp", "verbs"],
        present: |it| it.eager_limit,
        rungs: &[KIB, 2 * KIB, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB],
        kind: Kind::Threshold,
        // A message as long as the higher limit is eager under that one alone.
        trial: |[one, other]| {
            let stream = stream(one.max(other));
            [Work { workload: Workload::Latency, ..stream }, stream]
        },
    },
    Knob {
        name: "read_threshold",
        links: &["verbs"],
        present: |it| it.read_threshold,
        rungs: &[64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB],
        kind: Kind::Threshold,
        trial: |[one, other]| [stream(one.min(other)), PING],
    },
];
