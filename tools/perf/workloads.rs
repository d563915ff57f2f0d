//! The flags of each workload, and the plan that they make.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand, ValueEnum};
use spinwire_control::settings::{parse_duration, parse_size};
use spinwire_perf::{Cold, Fanout, Group, Load, Plan, Stream, Target, Work, Workload};

use super::results::{Pictures, parse_output};
use crate::link_options::LinkOptions;

#[derive(Subcommand)]
pub enum Benchmark {
    /// Ping-pong; reports half the round trip
    Latency {
        /// Build the messages in the library's shared memory, and hand them over without a copy
        #[arg(long, conflicts_with = "api")]
        shared: bool,
        #[command(flatten)]
        options: Sweepable,
    },
    /// A put to the other end's memory, and its flush; reports the whole time
    Put(Accessing),
    /// A get from the other end's memory; reports the whole time
    Get(Accessing),
    /// A fetch-and-add of 8 bytes in the other end's memory; reports the whole time
    Atomic {
        #[command(flatten)]
        memory: Memory,
        #[command(flatten)]
        options: Options,
    },
    /// A one-way stream of small messages, each sent by its own call and counted on arrival
    Rate {
        /// Send this many messages in each explicit batch
        #[arg(long, value_name = "N", default_value_t = 1)]
        batch: u32,
        /// Poll after each send, so that on a network each message has a packet of its own
        #[arg(long)]
        lone: bool,
        #[command(flatten)]
        options: Sweepable,
    },
    /// A one-way stream of large messages into the receiver's own buffer
    Bandwidth(Sweepable),
    /// Requests at a fixed rate; reports the round trip from each one's scheduled moment
    Load {
        /// Requests a second, such as 5000, 250k or 1.5M
        #[arg(long, value_name = "N", default_value = "100k", value_parser = parse_rate)]
        rate: u64,
        /// Schedule this many requests for the same moment, at the same mean rate
        #[arg(long, value_name = "N", default_value_t = 1)]
        burst: u32,
        /// Go on doubling the rate until it is more than can be answered
        #[arg(long)]
        sweep: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Many ranks stream to one; reports the messages that it takes
    Incast(Grouped),
    /// Each rank streams to every other; reports the messages that all take
    Alltoall(Grouped),
    /// From a publisher to its last subscriber, set against unicast; reports half the round trip
    Fanout {
        /// How many subscribers each message goes to. One thread drives them all
        #[arg(long, value_name = "N", default_value_t = 1)]
        subscribers: u32,
        /// Report instead the rate of a one-way stream, each message published by its own call
        #[arg(long)]
        stream: bool,
        /// The group to use; the way back has the last bit of its address flipped [default: one in
        /// 239.192.0.0/16, port 7500]
        #[arg(long)]
        group: Option<spinwire::Group>,
        #[command(flatten)]
        options: Options,
    },
    /// From an application's thread to a poller and back through its rings; half the round trip
    Handoff(Floored),
    /// The first message of a new connection; reports half the round trip, and page faults
    First(Floored),
    /// One message after a silence; reports half the round trip, and page faults
    Cold {
        /// How long both ends poll in vain before each message
        #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_span)]
        silence: Duration,
        /// Have the sender walk this much memory for every 50 us that it polls, as a program's own work does
        #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
        evict: usize,
        /// Have the sender call keep_warm after each walk, or every 50 us
        #[arg(long)]
        keep_warm: bool,
        #[command(flatten)]
        options: Floored,
    },
    /// The time to receive each of many waiting tagged messages, in reverse order
    Match {
        /// How many messages wait
        #[arg(long, value_name = "N", default_value_t = 20_000)]
        depth: u32,
        #[command(flatten)]
        options: Options,
    },
    /// The memory that tagged messages hold while no receive matches them
    Unexpected {
        /// How many messages wait
        #[arg(long, value_name = "N", default_value_t = 1_000_000)]
        depth: u32,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Api {
    /// Active messages
    Am,
    /// Tagged messages
    Tag,
}

/// The options of a workload that has floors and a size sweep.
#[derive(Args)]
pub struct Sweepable {
    /// Measure every power of two from 1 B to 64 MiB
    #[arg(long, conflicts_with_all = ["size", "floor"])]
    sweep: bool,
    #[command(flatten)]
    options: Floored,
}

#[derive(Args)]
pub struct Memory {
    /// Access the program's own memory, which a peer on its host cannot map, and not the library's
    #[arg(long)]
    registered: bool,
}

#[derive(Args)]
pub struct Accessing {
    /// Measure every power of two from 1 B to 64 MiB
    #[arg(long, conflicts_with = "size")]
    sweep: bool,
    #[command(flatten)]
    memory: Memory,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Floored {
    /// Interleave with a bare loop that has no protocol, and report the ratio
    #[arg(long, conflicts_with_all = ["listen", "connect"])]
    floor: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Grouped {
    /// How many workers take part
    #[arg(long, value_name = "N", default_value_t = 8)]
    ranks: u32,
    /// How many threads drive the ranks of each of the two processes
    #[arg(long, value_name = "N", default_value_t = 1)]
    threads: u32,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Options {
    /// The bytes in a message [default: 8; 1MiB for bandwidth; 1KiB for unexpected; 32 for fanout]
    #[arg(long, value_parser = parse_size)]
    size: Option<usize>,
    /// How long to measure, after a warm-up [default: 2s; 200ms for each step of a sweep; 20
    /// silences for cold]
    #[arg(long, value_parser = parse_span)]
    duration: Option<Duration>,
    /// The kind of message [default: am; tag for match and unexpected]
    #[arg(long, ignore_case = true)]
    api: Option<Api>,
    /// The cores of the reporting end and the other [default: the first two of the cores
    /// setting, or the last two allowed; none between hosts]
    #[arg(long, value_name = "A,B", value_parser = parse_cores)]
    cores: Option<[usize; 2]>,
    /// Keep one idle UDP peer connected at each end
    #[arg(long)]
    idle_peer: bool,
    /// Check every byte of every message, at a cost to the figures
    #[arg(long)]
    verify: bool,
    /// Serve one connector, which chooses the workload and reports
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "report", "plot", "hdr_log"])]
    pub listen: Option<String>,
    /// Measure against a listener, and start no second process
    #[arg(long, value_name = "ADDR")]
    pub connect: Option<String>,
    /// Print one JSON object, which `perf show` and `perf diff` read
    #[arg(long)]
    pub json: bool,
    /// Write the samples as an HdrHistogram interval log
    #[arg(long, value_name = "FILE.hlog", value_parser = parse_output)]
    hdr_log: Option<PathBuf>,
    #[command(flatten)]
    pub pictures: Pictures,
    /// This is the second process, started with its parent's arguments.
    #[arg(long, hide = true)]
    pub child: bool,
    #[command(flatten)]
    pub link: LinkOptions,
}

fn parse_span(text: &str) -> Result<Duration> {
    let span = Duration::from_millis(1)..=Duration::from_secs(365 * 86_400);
    Some(parse_duration(text)?).filter(|it| span.contains(it)).context("give from 1ms to 365days")
}

fn parse_cores(text: &str) -> Result<[usize; 2]> {
    let parse = |(first, second): (&str, &str)| {
        Some([first.trim().parse().ok()?, second.trim().parse().ok()?])
    };
    text.split_once(',').and_then(parse).context("write two core numbers, such as 2,3")
}

/// Unlike a size, a rate counts in thousands.
fn parse_rate(text: &str) -> Result<u64> {
    parse_size::parse_size(text.trim()).ok().context("write a rate such as 5000, 250k or 1.5M")
}

impl Grouped {
    fn split(self, workload: fn(Group) -> Workload) -> (Workload, Sweepable) {
        (workload(Group { ranks: self.ranks, threads: self.threads }), self.options.plain())
    }
}

impl Accessing {
    fn split(self, workload: fn(Target) -> Workload) -> (Workload, Sweepable) {
        let target = Target { registered: self.memory.registered };
        (workload(target), Sweepable { sweep: self.sweep, ..self.options.plain() })
    }
}

impl Floored {
    fn plain(self) -> Sweepable {
        Sweepable { sweep: false, options: self }
    }
}

impl Options {
    fn plain(self) -> Sweepable {
        Floored { floor: false, options: self }.plain()
    }
}

impl Benchmark {
    fn split(self) -> (Workload, Sweepable) {
        match self {
            Self::Latency { options, .. } => (Workload::Latency, options),
            Self::Put(accessing) => accessing.split(Workload::Put),
            Self::Get(accessing) => accessing.split(Workload::Get),
            Self::Atomic { memory, options } => {
                Accessing { sweep: false, memory, options }.split(Workload::Atomic)
            }
            Self::Rate { batch, lone, options } => {
                (Workload::Rate(Stream { batch, lone }), options)
            }
            Self::Bandwidth(options) => (Workload::Bandwidth, options),
            Self::Load { rate, burst, sweep, options } => {
                (Workload::Load(Load { rate, burst }), Sweepable { sweep, ..options.plain() })
            }
            Self::Incast(grouped) => grouped.split(Workload::Incast),
            Self::Alltoall(grouped) => grouped.split(Workload::Alltoall),
            Self::Fanout { subscribers, stream, options, .. } => {
                let fanout = Fanout { subscribers, stream };
                (Workload::Fanout(fanout), Floored { floor: true, options }.plain())
            }
            Self::Handoff(options) => (Workload::Handoff, options.plain()),
            Self::First(options) => (Workload::First, options.plain()),
            Self::Cold { silence, evict, keep_warm, options } => {
                let silence_ns = silence.as_nanos() as u64;
                let cold = Cold { silence_ns, evict_bytes: evict, keep_warm };
                (Workload::Cold(cold), options.plain())
            }
            Self::Match { depth, options } => (Workload::Match { depth }, options.plain()),
            Self::Unexpected { depth, options } => {
                (Workload::Unexpected { depth }, options.plain())
            }
        }
    }

    pub fn plan(self) -> (Plan, Options) {
        let group = if let Self::Fanout { group, .. } = self { group } else { None };
        let is_shared = matches!(self, Self::Latency { shared: true, .. });
        let (workload, Sweepable { sweep, options: Floored { floor, options } }) = self.split();
        let (api, size) = match workload {
            Workload::Load(_) => (Api::Am, 8),
            _ if sweep => (Api::Am, 1),
            Workload::Bandwidth => (Api::Am, 1 << 20),
            Workload::Fanout(_) => (Api::Am, 32),
            Workload::Match { .. } => (Api::Tag, 8),
            Workload::Unexpected { .. } => (Api::Tag, 1 << 10),
            _ => (Api::Am, 8),
        };
        let api = match options.api.unwrap_or(api) {
            _ if is_shared => spinwire_perf::Api::Shared,
            Api::Am => spinwire_perf::Api::Am,
            Api::Tag => spinwire_perf::Api::Tag,
        };
        let usual = Plan::new(Work { workload, api, size: options.size.unwrap_or(size) });
        let duration = options.duration.unwrap_or(match workload {
            Workload::Cold(cold) => 20 * Duration::from_nanos(cold.silence_ns),
            _ if sweep => Duration::from_millis(200),
            _ => usual.duration,
        });
        let Options { idle_peer, verify, cores, .. } = options;
        let interval_log = options.hdr_log.clone();
        let work = usual.work;
        (
            Plan { work, duration, sweep, floor, idle_peer, verify, cores, interval_log, group },
            options,
        )
    }
}
