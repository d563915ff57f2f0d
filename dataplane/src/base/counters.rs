//! Counts of everything that a node sends, repairs and drops.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Declares each counter once, so that its name and meaning cannot drift from the code.
macro_rules! counters {
    ($set:ident: $($variant:ident $name:literal $meaning:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $set { $(#[doc = $meaning] $variant,)* }

        impl $set {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }

            /// Whether it only ever rises. The meaning of any other says "now", or it names a peer.
            pub fn rises(self) -> bool {
                let mut words = self.meaning().split(|letter: char| !letter.is_alphabetic());
                !words.any(|word| word == "now") && !self.name().ends_with("_peer")
            }
        }
    };
}
pub(super) use counters;

counters! {
    Counter:
    // Worker
    MessagesSent "messages_sent" "Messages accepted for sending.",
    MessagesReceived "messages_received" "Messages handed to the program or to tag matching.",
    SendsRefused "sends_refused" "Sends that met back-pressure.",
    Rescues "rescues" "Times that the control thread drove the worker for its owner.",
    EventsDropped "events_dropped" "Events discarded because the program did not collect them.",
    PeersDormant "peers_dormant" "Idle peers whose state is now packed away.",

    // Datagrams
    PacketsSent "packets_sent" "Datagrams sent with data, repeats left out.",
    PacketsReceived "packets_received" "Datagrams received with a valid connection id.",
    PacketsResent "packets_resent" "Datagrams sent again.",
    PacketsRepaired "packets_repaired" "Datagrams whose repeat came first, as the original was lost or late.",
    AcksSent "acks_sent" "Datagrams sent without data: acknowledgements and pings.",
    CoalescingTimeouts "coalescing_timeouts" "Times that sends were held for a poll that did not come, and the control thread sent them.",
    Probes "probes" "Times that an acknowledgement was overdue.",
    CreditStalls "credit_stalls" "Times that data waited for the receiver's credit.",
    RailFailovers "rail_failovers" "Times that a silent rail's traffic moved to another.",
    RailsDown "rails_down" "Rails that are now down, counted once for each peer.",
    PacketsMirrored "packets_mirrored" "Copies of datagrams sent on a second rail.",
    KeysRenewed "keys_renewed" "Times that a connection moved on to its next key.",
    DroppedMalformed "dropped_malformed" "Datagrams dropped as cut short or not in our format.",
    DroppedChecksum "dropped_checksum" "Datagrams dropped for a wrong checksum.",
    DroppedForged "dropped_forged" "Encrypted datagrams dropped for a wrong tag: they were damaged or forged.",
    DroppedToken "dropped_token" "Datagrams dropped as from another job or an earlier connection.",
    DroppedDuplicate "dropped_duplicate" "Datagrams dropped because they had arrived before, on this rail or another.",
    DroppedNoRoom "dropped_no_room" "Datagrams dropped for want of room to hold them; they are sent again.",

    // Large messages
    TransfersDirect "transfers_direct" "Large messages received straight from the sender's memory.",
    TransfersPipelined "transfers_pipelined" "Large messages that were asked for in pieces through the link.",
    TransfersRead "transfers_read" "Large messages received by RDMA READ.",
    ReadPairsConnected "read_pairs_connected" "Reliable queue pairs connected for RDMA READ.",
    ReadPairsEvicted "read_pairs_evicted" "Idle reliable queue pairs closed to make room for another.",
    ReadCacheFull "read_cache_full" "Times that there was no room for another reliable queue pair.",
    ReadFailures "read_failures" "Reliable queue pairs given up for a failed set-up, registration or READ.",
    DirectCopyRefused "direct_copy_refused" "Large messages for which a direct copy was forbidden or failed.",
    UnexpectedMessages "unexpected_messages" "Tagged messages now waiting for a receive.",
    UnexpectedBytes "unexpected_bytes" "Bytes now held for tagged messages that wait for a receive.",
    UnexpectedHeaviestPeer "unexpected_heaviest_peer" "Index of the peer with most waiting when a cap was last reached.",

    // Remote memory access
    AccessesSent "accesses_sent" "Puts, gets and atomics that a peer was asked to do.",
    AccessesMapped "accesses_mapped" "Puts, gets and atomics done in place, in a peer's region that is mapped here.",
    AccessesServed "accesses_served" "Puts, gets and atomics done for peers.",
    AccessesDenied "accesses_denied" "Requests of peers denied for a wrong key, range, right or alignment.",
    MessagesLent "messages_lent" "Messages lent to a peer on this host, in place of a copy.",

    // Links
    LinkSendErrors "link_send_errors" "Datagrams that a link failed to send; they are sent again.",
    LinkBacklogs "link_backlogs" "Times that datagrams had to wait for room in a send queue.",
    UdpKernelDrops "udp_kernel_drops" "Arrivals that the kernel dropped, mostly for a full socket buffer.",
    UdpQueueDrops "udp_queue_drops" "Datagrams that this host's queueing discipline or interface refused; they are sent again.",
    XdpFramesSent "xdp_frames_sent" "Datagrams sent through AF_XDP, and not through the socket.",
    XdpFramesReceived "xdp_frames_received" "Datagrams received through AF_XDP, and not through the socket.",
    XdpDrops "xdp_drops" "Arrivals that AF_XDP dropped, mostly for a full ring.",
    VerbsQueueRestarts "verbs_queue_restarts" "Times that a queue pair was restarted after an error.",

    // Multicast
    GroupMessagesPublished "group_messages_published" "Messages accepted for publishing.",
    GroupMessagesReceived "group_messages_received" "Messages handed to a subscriber's program.",
    GroupMessagesMissed "group_messages_missed" "Messages that subscribers lost to gaps.",
    GroupMessagesReplayed "group_messages_replayed" "Messages that subscribers got from a publisher's journal.",
    GroupGaps "group_gaps" "Gaps that subscribers were told of.",
    GroupPacketsSent "group_packets_sent" "Datagrams of new data that publishers made, each counted once.",
    GroupPacketsResent "group_packets_resent" "Datagrams of repair that publishers made, each counted once.",
    GroupBytesResent "group_bytes_resent" "Bytes of those repairs.",
    GroupBytesSent "group_bytes_sent" "Bytes of every datagram sent for groups, on every feed, without the link's headers.",
    GroupPacketsReceived "group_packets_received" "Datagrams that brought a subscriber new data.",
    GroupUnneeded "group_unneeded" "Datagrams of data that a subscriber had already, or had no room or no key for yet.",
    GroupRequests "group_requests" "Reports by which a subscriber asked for repair.",
    GroupRequestsMerged "group_requests_merged" "Holes that a publisher was asked for while their repair was on its way.",
    GroupMalformed "group_malformed" "Datagrams of groups dropped as cut short or not in our format.",
    GroupUnproven "group_unproven" "Datagrams of groups dropped as damaged or made with another key.",

    // Control thread
    PeersConnected "peers_connected" "Connections made.",
    PeersFailed "peers_failed" "Connections that could not be made, or that ended other than by a close.",
    PeersStalled "peers_stalled" "Times that a peer's program had not polled for the peer timeout.",
    HeartbeatsSent "heartbeats_sent" "Times that a watched or awaited peer was probed.",
    SubnetQueries "subnet_queries" "Requests for an InfiniBand path or a group, repeats included.",
    SubnetRetries "subnet_retries" "Those that were repeats, for want of a good answer.",
    SubnetAnswersShared "subnet_answers_shared" "Paths taken from another process of this host.",
    ControlMalformed "control_malformed" "Control datagrams dropped as cut short or not in our format.",
    ControlUnproven "control_unproven" "Control datagrams dropped for a wrong key or secret.",
    ControlRefusals "control_refusals" "Refusals sent to those who tried to connect.",
}

impl Counter {
    pub fn is_of_control_thread(self) -> bool {
        (Self::PeersConnected as usize..=Self::ControlRefusals as usize).contains(&(self as usize))
    }
}

/// A set of counters with one writing thread at a time and any number of readers.
#[derive(Clone, Default)]
pub struct Counters(Arc<Block>);

#[repr(align(128))]
struct Block([AtomicU64; Counter::ALL.len()]);

impl Default for Block {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Counters {
    #[inline]
    pub fn get(&self, counter: Counter) -> u64 {
        self.0.0[counter as usize].load(Relaxed)
    }

    #[inline]
    pub fn set(&self, counter: Counter, value: u64) {
        self.0.0[counter as usize].store(value, Relaxed);
    }

    /// A plain load and store: a locked addition would cost more than a whole send.
    #[inline]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.set(counter, self.get(counter).wrapping_add(amount));
    }

    #[inline]
    pub fn bump(&self, counter: Counter) {
        self.add(counter, 1);
    }
}
