//! What to measure.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spinwire::LinkKind;

use crate::floor::{Floor, SEGMENT};
use crate::units;

const MAX_SIZE: usize = 1 << 30;
/// For the workloads that have every message copied.
const MAX_COPIED_SIZE: usize = 1 << 20;
const MAX_BATCH: u32 = 4096;
const MAX_BURST: u32 = 1_000_000;
const MAX_DEPTH: u32 = 2_000_000;
const MAX_RANKS: u32 = 64;
const MAX_RATE: u64 = 1_000_000_000;
const MAX_SILENCE: Duration = Duration::from_secs(600);
const MAX_SUBSCRIBERS: u32 = 64;
const MAX_WAITING_BYTES: u64 = 4 << 30;
const SWEEP_END: usize = 64 << 20;

/// The plan cannot be carried out as it was asked for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadPlan(pub(crate) String);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    Am,
    Tag,
    /// Active messages in the library's shared memory.
    Shared,
}

/// Its fields are keys of the JSON report.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "workload", rename_all = "lowercase")]
pub enum Workload {
    Latency,
    Rate(Stream),
    Bandwidth,
    Match { depth: u32 },
    Unexpected { depth: u32 },
    Load(Load),
    Incast(Group),
    Alltoall(Group),
    Handoff,
    First,
    Cold(Cold),
    Fanout(Fanout),
    Put(Target),
    Get(Target),
    Atomic(Target),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub batch: u32,
    /// Whether the sender polls after each send, so that no backlog forms whose messages would share packets.
    #[serde(default)]
    pub lone: bool,
}

impl Stream {
    pub const fn in_batches(batch: u32) -> Self {
        Self { batch, lone: false }
    }
}

/// The region that is accessed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// Whether it is the program's own memory, and not the library's.
    pub registered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// Requests a second.
    pub rate: u64,
    /// How many are due at the same moment.
    pub burst: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub ranks: u32,
    /// How many threads drive the ranks of each process.
    pub threads: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cold {
    pub silence_ns: u64,
    /// The memory that the sender walks through, again and again, during the silence.
    pub evict_bytes: usize,
    /// Whether it calls `keep_warm` meanwhile.
    pub keep_warm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fanout {
    pub subscribers: u32,
    /// One way as fast as it is taken, rather than there and back.
    pub stream: bool,
}

/// A workload in full, as both ends need to know it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    #[serde(flatten)]
    pub workload: Workload,
    pub api: Api,
    pub size: usize,
}

pub struct Plan {
    pub work: Work,
    /// How long each step of a sweep is measured for.
    pub duration: Duration,
    /// Go on doubling the size, or the rate of a load.
    pub sweep: bool,
    /// Interleave with the floor. It needs a partner that is a child process.
    pub floor: bool,
    /// Keep one idle UDP peer connected at each end.
    pub idle_peer: bool,
    /// Check every byte of every message, at a cost to the figures.
    pub verify: bool,
    /// The cores of this end and the other.
    pub cores: Option<[usize; 2]>,
    /// Where to write an HdrHistogram interval log.
    pub interval_log: Option<PathBuf>,
    /// What a fanout publishes to, if not a group of its own choice.
    pub group: Option<spinwire::Group>,
}

impl Plan {
    /// Two seconds of `work`, and nothing else.
    pub fn new(work: Work) -> Self {
        Self {
            work,
            duration: Duration::from_secs(2),
            sweep: false,
            floor: false,
            idle_peer: false,
            verify: false,
            cores: None,
            interval_log: None,
            group: None,
        }
    }
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Rate(_) => "rate",
            Self::Bandwidth => "bandwidth",
            Self::Match { .. } => "match",
            Self::Unexpected { .. } => "unexpected",
            Self::Load(_) => "load",
            Self::Incast(_) => "incast",
            Self::Alltoall(_) => "alltoall",
            Self::Handoff => "handoff",
            Self::First => "first",
            Self::Cold(_) => "cold",
            Self::Fanout(_) => "fanout",
            Self::Put(_) => "put",
            Self::Get(_) => "get",
            Self::Atomic(_) => "atomic",
        }
    }

    /// The region, if this is remote memory access.
    pub(crate) fn target(self) -> Option<Target> {
        match self {
            Self::Put(target) | Self::Get(target) | Self::Atomic(target) => Some(target),
            _ => None,
        }
    }

    /// Whether each message is timed by itself.
    pub fn has_samples(self) -> bool {
        matches!(self, Self::Latency | Self::Load(_) | Self::Handoff | Self::First | Self::Cold(_))
            || matches!(self, Self::Fanout(Fanout { stream: false, .. }))
            || self.target().is_some()
    }

    /// Whether a higher figure is the better one.
    pub fn is_throughput(self) -> bool {
        matches!(self, Self::Rate(_) | Self::Bandwidth | Self::Incast(_) | Self::Alltoall(_))
            || matches!(self, Self::Fanout(Fanout { stream: true, .. }))
    }

    /// What comes before each message, if messages are sent cold.
    pub(crate) fn cold(self) -> Option<Cold> {
        match self {
            // Long enough for the other end to be polling.
            Self::First => Some(Cold { silence_ns: 200_000, ..Cold::default() }),
            Self::Cold(cold) => Some(cold),
            _ => None,
        }
    }
}

impl Work {
    pub(crate) fn check(&self) -> Result<(), BadPlan> {
        let require = |holds: bool, text: &str| holds.then_some(()).ok_or(BadPlan(text.into()));
        let is_copied =
            || require(self.size <= MAX_COPIED_SIZE, "--size is at most 1MiB for this workload");
        require(self.size <= MAX_SIZE, "--size is at most 1GiB")?;
        require(
            self.api != Api::Shared || self.workload == Workload::Latency,
            "only latency has --shared",
        )?;
        match self.workload {
            Workload::Latency | Workload::Bandwidth => Ok(()),
            Workload::Rate(Stream { batch, lone }) => {
                require(
                    !lone || batch == 1,
                    "a batch shares packets; leave out --lone or --batch",
                )?;
                require((1..=MAX_BATCH).contains(&batch), "--batch is from 1 to 4096")
            }
            Workload::Match { depth } | Workload::Unexpected { depth } => {
                require(
                    self.api == Api::Tag,
                    "only tagged messages are matched; leave out --api, or give --api tag",
                )?;
                require((1..=MAX_DEPTH).contains(&depth), "--depth is from 1 to 2000000")?;
                require(
                    u64::from(depth) * self.size as u64 <= MAX_WAITING_BYTES,
                    "--depth times --size is at most 4GiB, all of which the sender holds",
                )
            }
            Workload::Load(Load { rate, burst }) => {
                require((1..=MAX_RATE).contains(&rate), "--rate is from 1 to 1000M")?;
                require((1..=MAX_BURST).contains(&burst), "--burst is from 1 to 1000000")?;
                is_copied()
            }
            Workload::Incast(Group { ranks, threads })
            | Workload::Alltoall(Group { ranks, threads }) => {
                require((2..=MAX_RANKS).contains(&ranks), "--ranks is from 2 to 64")?;
                require((1..=ranks).contains(&threads), "--threads is from 1 to --ranks")?;
                is_copied()
            }
            Workload::Handoff => require(
                self.size == 8 && self.api == Api::Am,
                "the rings carry one 8-byte item and no message; leave out --size and --api",
            ),
            Workload::Fanout(Fanout { subscribers, .. }) => {
                require(self.api == Api::Am, "a group has one kind of message; leave out --api")?;
                let is_sound = (1..=MAX_SUBSCRIBERS).contains(&subscribers);
                require(is_sound, "--subscribers is from 1 to 64")?;
                is_copied()
            }
            Workload::Put(_) | Workload::Get(_) | Workload::Atomic(_) => {
                require(self.api == Api::Am, "an access is no message; leave out --api")?;
                let is_sound = self.size == 8 || !matches!(self.workload, Workload::Atomic(_));
                require(is_sound, "the atomic is on one 8-byte number; leave out --size")
            }
            Workload::First => is_copied(),
            Workload::Cold(Cold { silence_ns, evict_bytes, .. }) => {
                let silence = Duration::from_nanos(silence_ns);
                require(silence <= MAX_SILENCE, "--silence is at most 10min")?;
                require(evict_bytes <= MAX_SIZE, "--evict is at most 1GiB")?;
                is_copied()
            }
        }
    }

    /// The next step of a sweep.
    pub(crate) fn doubled(self) -> Option<Self> {
        match self.workload {
            Workload::Load(load) => (load.rate <= MAX_RATE / 2).then_some(Self {
                workload: Workload::Load(Load { rate: 2 * load.rate, ..load }),
                ..self
            }),
            _ => (self.size < SWEEP_END).then_some(Self { size: (2 * self.size).max(1), ..self }),
        }
    }

    /// What a sweep varies, as a number and as people read it.
    pub(crate) fn step(self) -> (u64, String) {
        match self.workload {
            Workload::Load(Load { rate, .. }) => (rate, units::messages_per_second(rate as f64)),
            _ => (self.size as u64, units::size(self.size)),
        }
    }

    /// The same messages to one peer.
    pub(crate) fn by_unicast(self) -> Self {
        let is_stream = self.workload.is_throughput();
        Self {
            workload: if is_stream {
                Workload::Rate(Stream::in_batches(1))
            } else {
                Workload::Latency
            },
            ..self
        }
    }

    /// The bare loop that does the same job as this work on `link`.
    pub(crate) fn floor(&self, link: LinkKind) -> Result<Floor, BadPlan> {
        use Workload::{Bandwidth, Cold, First, Handoff, Latency, Rate};
        match (link, self.workload, self.size) {
            (_, Handoff, _) | (LinkKind::Shm, Latency | First | Cold(_), 8) => {
                Ok(Floor::CacheLineRing)
            }
            (_, Workload::Fanout(_), _) => Ok(Floor::Unicast),
            (LinkKind::Shm, Rate(_), 8) => Ok(Floor::PackedRing),
            (LinkKind::Shm, Bandwidth, 2..) => Ok(Floor::CrossMemoryAttach),
            (LinkKind::Udp, Latency | First | Cold(_), ..=SEGMENT) => Ok(Floor::PolledSockets),
            (LinkKind::Udp, Bandwidth, 1..) => Ok(Floor::OffloadedSockets),
            _ => Err(BadPlan(format!(
                "this workload has no floor on {link} at {} bytes; floors exist for shm ping-pongs \
                 and rate at 8 bytes, UDP ping-pongs up to {SEGMENT} bytes, and bandwidth on both",
                self.size
            ))),
        }
    }
}

/// All that sets the work apart, but for the kind of message and what a sweep varies.
impl fmt::Display for Workload {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())?;
        match *self {
            Self::Rate(Stream { lone: true, .. }) => out.write_str(" of lone messages"),
            Self::Rate(Stream { batch: count @ 2.., .. }) => write!(out, " in batches of {count}"),
            Self::Load(Load { burst: count @ 2.., .. }) => write!(out, " in bursts of {count}"),
            Self::Match { depth } | Self::Unexpected { depth } => write!(out, " at depth {depth}"),
            Self::Incast(Group { ranks, threads }) | Self::Alltoall(Group { ranks, threads }) => {
                write!(out, " of {ranks} ranks")?;
                if threads == 1 { Ok(()) } else { write!(out, " on {threads} threads a process") }
            }
            Self::Fanout(Fanout { subscribers, stream }) => {
                let plural = if subscribers == 1 { "" } else { "s" };
                let kind = if stream { "rate" } else { "latency" };
                write!(out, " {kind} with {subscribers} subscriber{plural}")
            }
            Self::Cold(Cold { silence_ns, evict_bytes, keep_warm }) => {
                write!(out, " after {:?} of silence", Duration::from_nanos(silence_ns))?;
                if evict_bytes != 0 {
                    write!(out, " spent walking {}", units::size(evict_bytes))?;
                }
                if keep_warm { out.write_str(", kept warm") } else { Ok(()) }
            }
            _ => Ok(()),
        }
    }
}
