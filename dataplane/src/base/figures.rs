//! Figures that no counter holds: a survey works them out from a worker's state.

use std::ops::{Index, IndexMut};

use super::counters::counters;

counters! {
    Flow:
    MessagesSent "messages_sent" "Messages accepted for sending.",
    MessagesReceived "messages_received" "Messages handed to the program or to tag matching.",
    PacketsSent "packets_sent" "Datagrams sent with data, repeats left out.",
    PacketsReceived "packets_received" "Datagrams received with a valid connection id.",
    PacketsResent "packets_resent" "Datagrams sent again.",
    PacketsRepaired "packets_repaired" "Datagrams whose repeat came first, as the original was lost or late.",
    Probes "probes" "Times that an acknowledgement was overdue.",
    CreditStalls "credit_stalls" "Times that data waited for the receiver's credit.",
    DroppedMalformed "dropped_malformed" "Datagrams dropped for a header that cannot be right.",
    DroppedChecksum "dropped_checksum" "Datagrams dropped for a wrong checksum.",
    DroppedForged "dropped_forged" "Encrypted datagrams dropped for a wrong tag.",
    DroppedToken "dropped_token" "Datagrams dropped as from another job or an earlier connection.",
    DroppedDuplicate "dropped_duplicate" "Datagrams dropped because they had arrived before.",
    DroppedNoRoom "dropped_no_room" "Datagrams dropped for want of room to hold them.",
    MessagesUnhandled "messages_unhandled" "Messages sent that the peer is now yet to handle.",
    MessagesDeferred "messages_deferred" "Messages from the peer now set aside, as they or earlier ones of their channel were not taken.",
    PacketsInFlight "packets_in_flight" "Datagrams now sent and not acknowledged.",
    PacketsQueued "packets_queued" "Datagrams now waiting for credit or for the congestion window.",
    PacketsHeld "packets_held" "Places now taken by datagrams that wait for a repair or for the program.",
    BacklogBytes "backlog_bytes" "Bytes now waiting for the handshake, or as replies for room.",
    SendsOffered "sends_offered" "Large or synchronous sends now waiting for the receiver.",
    TransfersArriving "transfers_arriving" "Large messages now on their way in.",
    ReceivesPosted "receives_posted" "Receives now naming the peer, among the worker's oldest 1,024.",
    UnexpectedMessages "unexpected_messages" "Messages now waiting for a receive, among the worker's oldest 1,024.",
    UnexpectedBytes "unexpected_bytes" "Bytes now held for those messages.",
    RailsDown "rails_down" "Rails that now give no answer.",
    RoundTripNs "round_trip_ns" "The smoothed round trip now; for a link, its slowest peer's. Zero on shared memory.",
}

counters! {
    Depth:
    Peers "peers" "Peers now connected or connecting, and not dormant.",
    ReceivesPosted "receives_posted" "Receives now waiting for a message.",
    CompletionsWaiting "completions_waiting" "Operations now ended and not collected.",
    SendBuffersUsed "send_buffers_used" "Packet buffers now in use, of `send_buffers`.",
    PacketsHeld "packets_held" "Packets now held, of `held_packets`.",
    CopyBytes "copy_bytes" "Bytes now held for copies of outgoing messages, of `copy_bytes`.",
    LandingBytes "landing_bytes" "Bytes now held for arriving active messages, of `copy_bytes`.",
    BacklogBytes "backlog_bytes" "Bytes now waiting for a handshake, or as replies for room.",
    DeferredBytes "deferred_bytes" "Bytes now held for messages that are set aside.",
    LongestPollGapNs "longest_poll_gap_ns" "The longest gap seen between two polls, from the first until now.",
    RecentPollGapNs "recent_poll_gap_ns" "The same, from five to ten seconds ago until now.",
}

/// The traffic of one peer, or of one link.
#[derive(Clone, Copy, Default)]
pub struct Flows(pub [u64; Flow::ALL.len()]);

impl Index<Flow> for Flows {
    type Output = u64;

    fn index(&self, flow: Flow) -> &u64 {
        &self.0[flow as usize]
    }
}

impl IndexMut<Flow> for Flows {
    fn index_mut(&mut self, flow: Flow) -> &mut u64 {
        &mut self.0[flow as usize]
    }
}
