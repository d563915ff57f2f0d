//! What is tried and measured. Both ends have this table, and an order only names a row.

use serde::Serialize;
use spinwire_perf::units;

pub struct Step {
    pub name: &'static str,
    pub program: Program,
    /// The connector's arguments, apart from where to go and for how long.
    pub words: &'static str,
    /// Over the user's own.
    pub settings: &'static [(&'static str, &'static str)],
    pub shows: Shows,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Path,
    Perf,
    IbSendLat,
    UcxPerftest,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shows {
    /// The service level.
    Path,
    /// That every byte arrives. The counter proves that it came the way in question.
    Feature(&'static str),
    /// The same of a repair. No loss can be ordered, so a counter at zero is no failure.
    Repair(&'static str),
    Figure(Unit),
}

/// Each is named as its key in a result of `perf`.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Unit {
    #[serde(rename = "p50_ns")]
    Latency,
    #[serde(rename = "messages_per_s")]
    Rate,
    #[serde(rename = "bytes_per_s")]
    Bandwidth,
}

impl Unit {
    pub fn show(self, figure: f64) -> String {
        match self {
            Self::Latency => units::nanoseconds(figure),
            Self::Rate => units::messages_per_second(figure),
            Self::Bandwidth => units::bytes_per_second(figure),
        }
    }
}

const ONE_PORT: (&str, &str) = ("max_ports", "1");
const NO_READ: (&str, &str) = ("read_queue_pairs", "0");
/// An adapter drops the datagrams for which no receive is posted.
const SHALLOW_QUEUE: &[(&str, &str)] =
    &[ONE_PORT, ("receive_depth", "64"), ("send_buffers", "1024")];
pub const RAILS: &str = "rails";

const fn perf(name: &'static str, words: &'static str, shows: Shows) -> Step {
    Step { name, program: Program::Perf, words, settings: &[ONE_PORT], shows }
}

const fn other(name: &'static str, program: Program, words: &'static str, shows: Shows) -> Step {
    Step { name, program, words, settings: &[], shows }
}

pub const STEPS: &[Step] = {
    use Program::{IbSendLat, Path, UcxPerftest};
    use Shows::{Feature, Figure, Repair};
    use Unit::{Bandwidth, Latency, Rate};
    &[
        other("path", Path, "", Shows::Path),
        perf("inline", "latency --size 8", Feature("packets_sent")),
        perf("inline-stream", "rate --size 100 --api tag", Feature("packets_sent")),
        perf("not-inline", "rate --size 900 --batch 32", Feature("packets_sent")),
        perf("fragments", "latency --size 12001 --api tag", Feature("packets_sent")),
        Step {
            settings: &[ONE_PORT, NO_READ],
            ..perf("chunks", "bandwidth --size 300001 --api tag", Feature("transfers_pipelined"))
        },
        Step {
            settings: &[ONE_PORT, ("encryption", "false")],
            ..perf("read", "bandwidth --size 3000001 --api tag", Feature("transfers_read"))
        },
        Step {
            settings: &[("mirror", "true")],
            ..perf(RAILS, "bandwidth --size 300001 --api tag", Feature("packets_mirrored"))
        },
        perf("multicast", "fanout --size 900", Feature("group_packets_received")),
        Step {
            settings: SHALLOW_QUEUE,
            ..perf("loss", "incast --ranks 25 --size 900", Repair("packets_repaired"))
        },
        Step {
            settings: SHALLOW_QUEUE,
            ..perf(
                "multicast-loss",
                "fanout --stream --subscribers 4 --size 900",
                Repair("group_packets_resent"),
            )
        },
        perf("latency", "latency --size 8 --api tag", Figure(Latency)),
        other("latency-ib_send_lat", IbSendLat, "-c UD -s 8 -F", Figure(Latency)),
        other("latency-ucx", UcxPerftest, "-t tag_lat -s 8", Figure(Latency)),
        perf("rate", "rate --size 8 --api tag", Figure(Rate)),
        other("rate-ucx", UcxPerftest, "-t tag_bw -s 8", Figure(Rate)),
        perf("bandwidth", "bandwidth --size 1048576 --api tag", Figure(Bandwidth)),
        other("bandwidth-ucx", UcxPerftest, "-t tag_bw -s 1048576", Figure(Bandwidth)),
    ]
};
