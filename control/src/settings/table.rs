//! Every setting, declared once.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use spinwire_dataplane::base::{MAX_PACKET, MemoryOptions};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::shm::RING_SIZES;
use spinwire_dataplane::worker::Limits;

use super::kinds::{
    Auto, Choice, File, Flag, Folder, Group, Hex, Ip, Kind, List, Name, Number, Ports, PowerOfTwo,
    Size, Span,
};
use super::{Idle, Origin, Settings, XdpMode};
use crate::limits::LONGEST_NAME;
use crate::limits::MOST_PEERS;
use crate::limits::MOST_RAILS;
use crate::limits::SMALLEST_MTU;

pub const PEER_TIMEOUT: Span = Span(Duration::from_millis(10)..=Duration::from_secs(7 * 86_400));

const LINKS: Choice<LinkKind> = Choice(&[
    ("shm", LinkKind::Shm),
    ("udp", LinkKind::Udp),
    ("verbs", LinkKind::Verbs),
    ("xdp", LinkKind::Xdp),
]);
const XDP_MODES: Choice<XdpMode> =
    Choice(&[("native", XdpMode::Native), ("generic", XdpMode::Generic)]);
const IDLES: Choice<Idle> =
    Choice(&[("spin", Idle::Spin), ("yield", Idle::Yield), ("park", Idle::Park)]);
const TEBIBYTE: usize = 1 << 40;

/// One setting, with its type erased.
pub struct Declaration {
    pub name: &'static str,
    pub meaning: &'static str,
    pub expected: fn() -> String,
    pub show: fn(&Values) -> String,
    pub assign: fn(&mut Values, &str) -> Option<()>,
}

/// Makes the field, the builder method and the declaration of each setting from one line:
/// `name: Type [what the builder takes] = default, kind;`.
macro_rules! settings {
    ($($(#[doc = $meaning:literal])+
       $name:ident: $type:ty [$argument:ty => $convert:expr] = $default:expr, $kind:expr;)*) => {
        /// The value of every setting.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Values { $($(#[doc = $meaning])+ pub $name: $type,)* }

        impl Default for Values {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Settings {$(
            $(#[doc = $meaning])+
            #[must_use]
            pub fn $name(mut self, value: $argument) -> Self {
                self.values.$name = $convert(value);
                self.origins.insert(stringify!($name), Origin::Program);
                self
            }
        )*}

        pub const DECLARATIONS: &[Declaration] = &[$(Declaration {
            name: stringify!($name),
            meaning: concat!($($meaning),+).trim_ascii(),
            expected: || Kind::<$type>::expected(&$kind),
            show: |values| $kind.show(&values.$name),
            assign: |values, text| $kind.parse(text).map(|value| values.$name = value),
        },)*];
    };
}

fn same<T>(value: T) -> T {
    value
}

fn some<T>(value: impl Into<T>) -> Option<T> {
    Some(value.into())
}

fn each<T>(values: impl IntoIterator<Item = impl Into<T>>) -> Vec<T> {
    values.into_iter().map(Into::into).collect()
}

settings! {
    /// What peers and tools call this node. By default, its host's name and its process id.
    name: Option<String> [impl Into<String> => some] = None, Auto(Name(LONGEST_NAME));
    /// The job that tools show this node under.
    job: Option<String> [impl Into<String> => some] = None, Auto(Name(256));
    /// The rank in that job that tools show for this node.
    rank: Option<u32> [u32 => Some] = None, Auto(Number(0..=u32::MAX as u64));
    /// The link to every peer. By default shared memory, else verbs, else UDP. A link that is
    /// named is used or refused, never swapped. `xdp` takes a `device`, and leaves peers on this host to shared memory.
    link: Option<LinkKind> [LinkKind => Some] = None, Auto(LINKS);
    /// The RDMA devices (`dev` or `dev:port`) or network interfaces to use, one rail each.
    device: Vec<String> [impl IntoIterator<Item = impl Into<String>> => each]
        = Vec::new(), List(MOST_RAILS, Name(64));
    /// RDMA devices not to use, and network interfaces not to advertise. It cannot be given with
    /// `device`.
    exclude_device: Vec<String> [impl IntoIterator<Item = impl Into<String>> => each]
        = Vec::new(), List(64, Name(64));
    /// The most ports of one link that a worker opens.
    max_ports: usize [usize => same] = MOST_RAILS, Number(1..=MOST_RAILS as u64);
    /// Whether each small message is sent on two rails, so that a loss on one costs no time. It
    /// governs what this end sends.
    mirror: bool [bool => same] = Limits::default().mirror, Flag;
    /// How long a peer may be silent before it is dead, and how long connecting keeps trying. Unless
    /// this is set, a peer on shared memory is waited for as long as its process lives.
    peer_timeout: Duration [Duration => same] = Duration::from_secs(10), PEER_TIMEOUT;
    /// Whether a connection ends when `peer_timeout` runs out. If not, a silent peer is waited for
    /// until it is known to be gone. Groups always time out.
    fail_on_timeout: bool [bool => same] = true, Flag;
    /// How long a rank that joins a job waits for the others, and, if over 10s, for any answer of the launcher.
    join_timeout: Duration [Duration => same] = Duration::from_secs(300), PEER_TIMEOUT;
    /// The most peers that one worker knows at a time.
    max_peers: usize [usize => same] = 1 << 20, Number(1..=MOST_PEERS as u64);
    /// The peers of one worker that keep their whole state however long they are idle. Those that
    /// are watched, or on shared memory, always do.
    awake_peers: usize [usize => same] = Limits::default().awake_peers, Number(0..=1 << 24);
    /// How long any other peer is idle before its state is packed away, until its next message.
    dormant_after: Duration [Duration => same]
        = Duration::from_nanos(Limits::default().dormant_after), PEER_TIMEOUT;
    /// What a poller does when there is no work: keep spinning, yield its core, or sleep.
    idle: Idle [Idle => same] = Idle::Spin, IDLES;
    /// The cores that pollers take first, in order, when the program names none. After them come
    /// the other allowed cores, by the host's topology.
    cores: Vec<usize> [impl IntoIterator<Item = usize> => Vec::from_iter]
        = Vec::new(), List(1024, Number(0..=1023));

    /// The address that sockets bind to. By default the one listened on, or else all of them.
    bind: Option<IpAddr> [impl Into<IpAddr> => some] = None, Auto(Ip { wildcard: true });
    /// The addresses at which peers are told to find this node. By default the bound one, or else
    /// those of the interfaces.
    advertise: Vec<IpAddr> [impl IntoIterator<Item = impl Into<IpAddr>> => each]
        = Vec::new(), List(2, Ip { wildcard: false });
    /// The UDP ports that sockets may take: one for the node, and one for each rail of each worker.
    port_range: Option<RangeInclusive<u16>> [RangeInclusive<u16> => Some] = None, Auto(Ports);
    /// The file that holds the key when `SPINWIRE_KEY` is not set. By default `spinwire/key` in the
    /// user's config folder. It is made on first use.
    key_file: Option<PathBuf> [impl Into<PathBuf> => some] = None, Auto(File);
    /// Whether datagrams are encrypted. By default they are, except between two hosts of one
    /// InfiniBand subnet. They are if either end asks, so `false` needs both.
    encryption: Option<bool> [bool => Some] = None, Auto(Flag);
    /// A file to which the keys of connections and feeds are added, so that a capture can be
    /// decrypted. By default there is none.
    key_log: Option<PathBuf> [impl Into<PathBuf> => some] = None, Auto(File);
    /// The traffic class byte of every packet: the DSCP value times four. By default 0, or on RoCE
    /// the class that the host has set for the port.
    traffic_class: Option<u8> [u8 => Some] = None, Auto(Number(0..=255));
    /// The time to live of multicast datagrams: 0 keeps them on the host, 1 on the subnet, and each
    /// further one lets them pass a router.
    multicast_ttl: u8 [u8 => same] = 1, Number(0..=255);
    /// The largest datagram to send, without the IP and UDP headers. The routes and the peer may
    /// lower it.
    mtu: Option<usize> [usize => Some] = None, Auto(Size(SMALLEST_MTU..=MAX_PACKET));
    /// The send and receive buffer to ask for on each UDP port.
    socket_buffer: usize [usize => same] = 4 << 20, Size(4 << 10..=1 << 30);
    /// Whether datagrams that are not encrypted carry a checksum of Spinwire's own. By default they do
    /// on UDP and not on verbs. They do if either end asks.
    checksum: Option<bool> [bool => Some] = None, Auto(Flag);
    /// Whether the kernel or the adapter notes when each datagram arrives here, so that timed messages
    /// have a time of arrival. It slows receiving a little.
    timestamps: bool [bool => same] = false, Flag;

    /// The size of each shared-memory ring. The end that makes contact decides.
    ring_size: usize [usize => same] = 256 << 10, PowerOfTwo(Size(RING_SIZES));
    /// A worker's buffers for outgoing packets, of 4 KiB each.
    send_buffers: usize [usize => same] = 2048, Number(1024..=1 << 20);
    /// Whether buffers use reserved huge pages. By default they do if there are enough; `true` also
    /// gives a notice if there are not, as verbs always does.
    huge_pages: Option<bool> [bool => Some] = None, Auto(Flag);
    /// Whether buffers and rings are locked into memory.
    lock_memory: bool [bool => same] = false, Flag;

    /// The largest message that is sent without asking the receiver first.
    eager_limit: usize [usize => same]
        = Limits::default().eager_limit, Size(0..=Limits::MAX_EAGER);
    /// The largest active message, sent or received. Tagged messages have no limit.
    max_message: usize [usize => same]
        = Limits::default().max_message, Size(Limits::MAX_EAGER..=TEBIBYTE);
    /// The bytes of tagged messages that may wait for a receive. From half of it, senders keep the
    /// bytes and send only headers.
    unexpected_bytes: usize [usize => same]
        = Limits::default().unexpected_bytes, Size(0..=TEBIBYTE);
    /// The tagged messages that may wait for a receive. Past it senders get back-pressure.
    unexpected_messages: usize [usize => same]
        = Limits::default().unexpected_messages, Number(1..=1 << 30);
    /// The memory that tagged messages may take beyond those two caps. It is used step by step, while the
    /// program polls and takes none of a waiting sender's messages. MPI ranks have an eighth of the host's.
    unexpected_overflow: usize [usize => same]
        = Limits::default().unexpected_overflow, Size(0..=TEBIBYTE);
    /// The bytes held for copies of messages that cannot leave at once, and again for large active
    /// messages that are arriving. One peer gets half at most.
    copy_bytes: usize [usize => same] = Limits::default().copy_bytes, Size(64 << 10..=TEBIBYTE);
    /// The packets held because they came out of order, or because the program is not taking them.
    held_packets: usize [usize => same] = Limits::default().held_packets, Number(64..=1 << 20);
    /// Whether large messages may be copied straight between two programs' memory: on one host, or
    /// by RDMA READ.
    direct_copy: bool [bool => same] = Limits::default().direct_copy, Flag;
    /// Shared memory: the smallest message that is copied directly. Below it, two copies through a
    /// ring are faster than the system calls, so it is copied directly only if its sender stops polling.
    direct_threshold: usize [usize => same] = Limits::default().direct_threshold, Size(0..=TEBIBYTE);

    /// Whether the node keeps a file of its counters, for `spinwire stat` and `spinwire top`.
    stat: bool [bool => same] = true, Flag;
    /// The folder of those files. Keep it in memory, as a slow disk would hold up heartbeats.
    stat_dir: PathBuf [impl Into<PathBuf> => Into::into] = PathBuf::from("/dev/shm"), Folder;
    /// A group of the node's user that may read its file too. By default only that user may.
    stat_group: Option<String> [impl Into<String> => some] = None, Auto(Group);

    /// Verbs: the partition key. By default the first of which the port is a full member.
    pkey: Option<u16> [u16 => Some] = None, Auto(Hex(1..=0xffff));
    /// Verbs: the queue key of this node's queue pairs.
    qkey: u32 [u32 => same] = 0x5350_494e, Hex(0..=0x7fff_ffff);
    /// Verbs: one service level for every destination, in place of each path's own. On some
    /// InfiniBand fabrics a wrong one can deadlock the network.
    service_level: Option<u8> [u8 => Some] = None, Auto(Number(0..=15));
    /// Verbs: the service id that InfiniBand paths are asked for with. The subnet's QoS policy
    /// chooses a level by it.
    service_id: Option<u64> [u64 => Some] = None, Auto(Hex(0..=u64::MAX));
    /// Verbs: a table of InfiniBand service levels in the format of `path-sl.tsv`, to read in place
    /// of asking the subnet administrator.
    path_table: Option<PathBuf> [impl Into<PathBuf> => some] = None, Auto(File);
    /// Verbs: the low bits of the LID that this node sends from and is sent to, on a port that has
    /// several.
    source_path_bits: u8 [u8 => same] = 0, Number(0..=127);
    /// Verbs: the MTU of an InfiniBand group that this node makes through libibumad. A port with a
    /// smaller one cannot join.
    multicast_mtu: usize [usize => same] = 2048, PowerOfTwo(Size(1024..=4096));
    /// Verbs: the rate of such a group, in Gbit/s, rounded down to one of InfiniBand's. Publishers
    /// keep to it, and a slower port cannot join.
    multicast_rate: u16 [u16 => same] = 10, Number(3..=1200);
    /// Verbs: the entry of the port's GID table to send from. By default a routable one.
    gid_index: Option<u8> [u8 => Some] = None, Auto(Number(0..=255));
    /// Verbs: the queue pairs that send, on each port. A peer's traffic stays on one.
    send_queues: usize [usize => same] = 1, Number(1..=16);
    /// Verbs: the sends that each of those can have posted. An adapter may allow fewer, as ConnectX does over 8192.
    send_depth: usize [usize => same] = 256, Number(32..=1 << 15);
    /// Verbs: the receive buffers posted on each port.
    receive_depth: usize [usize => same] = 1024, Number(64..=1 << 15);
    /// Verbs: whether the queues of an mlx5 adapter are written directly, and not through libibverbs.
    mlx5_direct: bool [bool => same] = true, Flag;
    /// AF_XDP: where the interface's program runs, if this node is the first to attach it. By default in
    /// the driver where that can, but not on veth.
    xdp_mode: Option<XdpMode> [XdpMode => Some] = None, Auto(XDP_MODES);
    /// AF_XDP: the socket of the helper that serves a program without privileges. By default
    /// `/run/spinwire-xdp/socket`.
    xdp_helper: Option<PathBuf> [impl Into<PathBuf> => some] = None, Auto(File);
    /// Verbs: the reliable queue pairs that a worker keeps on each port for RDMA READ. A peer takes one
    /// for each direction. With 0, large messages go in chunks.
    read_queue_pairs: usize [usize => same] = Limits::default().read_queue_pairs, Number(0..=1024);
    /// Verbs: the smallest message that is received by RDMA READ. Below it, registering the memory
    /// costs more than copying it.
    read_threshold: usize [usize => same] = Limits::default().read_threshold, Size(4 << 10..=TEBIBYTE);
}

impl Values {
    pub(crate) fn limits(&self) -> Limits {
        Limits {
            eager_limit: self.eager_limit,
            max_message: self.max_message,
            unexpected_bytes: self.unexpected_bytes,
            unexpected_messages: self.unexpected_messages,
            unexpected_overflow: self.unexpected_overflow,
            copy_bytes: self.copy_bytes,
            held_packets: self.held_packets,
            direct_copy: self.direct_copy,
            direct_threshold: self.direct_threshold,
            read_queue_pairs: self.read_queue_pairs,
            read_threshold: self.read_threshold,
            mirror: self.mirror,
            awake_peers: self.awake_peers,
            dormant_after: self.dormant_after.as_nanos() as u64,
        }
    }

    pub(crate) fn memory(&self) -> MemoryOptions {
        MemoryOptions { huge_pages: self.huge_pages != Some(false), lock: self.lock_memory }
    }

    pub(crate) fn allows(&self, link: LinkKind) -> bool {
        let is_beside_xdp = matches!(link, LinkKind::Shm | LinkKind::Udp);
        self.link.is_none_or(|only| only == link || only == LinkKind::Xdp && is_beside_xdp)
    }
}
