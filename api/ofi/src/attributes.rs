//! What the provider advertises, and how that is fitted to a program's hints.

use std::ffi::CStr;

use crate::errno::{self, explained};
use crate::sys::*;

/// The name of the provider, of its one fabric and of its one domain.
pub const NAME: &CStr = c"spinwire";
/// Within the default eager limit, where a send without a completion is the cheapest.
pub const INJECT_SIZE: usize = 16 << 10;
pub const IOV_LIMIT: usize = 256;
/// The eighth byte of a message's immediate data says whether the sender gave any.
pub const DATA_SIZE: usize = 7;
pub const MAX_ERROR_TEXT: usize = 512;
const QUEUE_DEPTH: usize = 1 << 22;
const MAX_OBJECTS: usize = 1 << 10;
/// Fields of one bit each, so any mask will do.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// The bytes of one array of atomics, whose operands are copied.
pub const MAX_ATOMIC_SIZE: usize = 64 << 20;
const MAX_REGIONS: usize = 1 << 20;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const ACCESSES: u64 = FI_RMA | FI_ATOMIC;
const ORIGIN: u64 = FI_READ | FI_WRITE;
pub const TARGET: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const SEND_CAPS: u64 = MESSAGES | ACCESSES | FI_SEND | ORIGIN;
const RECEIVE_CAPS: u64 =
    MESSAGES | ACCESSES | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV | TARGET | FI_RMA_EVENT;
const CAPS: u64 = SEND_CAPS | RECEIVE_CAPS | REACH;

/// Messages keep their order, and so do accesses. The one kind may overtake the other.
const ORDER: u64 = FI_ORDER_SAS
    | (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW)
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);
/// `FI_MR_BASIC`, which demands keys of the provider's and virtual addresses.
const BASIC_REGISTRATION: i32 = 1;
const MAX_SIZE: usize = isize::MAX as usize;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub const SEND_DEFAULTS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub const RECEIVE_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// The numbers of an `fi_info`. In hints, zero means no preference.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub caps: u64,
    pub address_format: u32,
    pub send: fi_tx_attr,
    pub receive: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
}

impl Attributes {
    /// The control thread gives that to all but multi-receives, which only a poll can fill.
    fn wants_automatic_progress(&self) -> bool {
        *{ self.domain }.data_progress() == FI_PROGRESS_AUTO
    }

    /// Those of `FI_SEND` and `FI_RECV` whose queue an endpoint needs.
    pub fn directions(&self) -> u64 {
        self.caps & (FI_SEND | FI_RECV) | if self.caps & ORIGIN == 0 { 0 } else { FI_SEND }
    }
}

/// The attributes that meet `hints`, or the name of a hint that cannot be met.
pub fn fit(hints: &Attributes) -> Result<Attributes, &'static str> {
    let advertised = advertise(hints);
    let Attributes { send, receive, endpoint, domain, .. } = hints;
    let within = |wanted: u64, offered: u64| wanted & !offered == 0;
    let contexts =
        [endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx];
    let objects = [domain.cq_cnt, domain.ep_cnt, domain.cntr_cnt];
    let objects = objects.into_iter().chain([domain.tx_ctx_cnt, domain.rx_ctx_cnt]);
    let checks = [
        ("caps", within(hints.caps | send.caps | receive.caps | domain.caps, CAPS)),
        ("addr_format", hints.address_format == FI_FORMAT_UNSPEC),
        ("type", matches!(endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM)),
        ("protocol", endpoint.protocol == FI_PROTO_UNSPEC),
        ("op_flags", within(send.op_flags, SEND_DEFAULTS)),
        ("op_flags", within(receive.op_flags, RECEIVE_DEFAULTS)),
        ("msg_order", within(send.msg_order | receive.msg_order, ORDER)),
        ("comp_order", send.comp_order | receive.comp_order == 0),
        ("inject_size", send.inject_size <= INJECT_SIZE),
        ("size", send.size.max(receive.size) <= QUEUE_DEPTH),
        ("iov_limit", send.iov_limit.max(receive.iov_limit) <= IOV_LIMIT),
        ("rma_iov_limit", send.rma_iov_limit <= 1),
        ("context count", contexts.iter().all(|&count| count <= 1)),
        ("shared contexts", domain.max_ep_stx_ctx | domain.max_ep_srx_ctx == 0),
        ("auth_key", endpoint.auth_key_size | domain.auth_key_size == 0),
        ("data_progress", !hints.wants_automatic_progress() || hints.caps & FI_MULTI_RECV == 0),
        ("mr_mode", hints.caps & ACCESSES == 0 || domain.mr_mode != BASIC_REGISTRATION),
        ("max_msg_size", endpoint.max_msg_size <= advertised.endpoint.max_msg_size),
        ("count of objects", objects.max() <= Some(MAX_OBJECTS)),
        ("mr_key_size", domain.mr_key_size <= advertised.domain.mr_key_size),
        ("mr_iov_limit", domain.mr_iov_limit <= advertised.domain.mr_iov_limit),
        ("mr_cnt", domain.mr_cnt <= advertised.domain.mr_cnt),
        ("cq_data_size", domain.cq_data_size <= DATA_SIZE),
    ];
    checks.iter().find(|(_, is_met)| !is_met).map_or(Ok(advertised), |(name, _)| Err(name))
}

fn capabilities(hints: &Attributes) -> u64 {
    let all_unless_chosen = |all: u64| if hints.caps & all == 0 { all } else { hints.caps & all };
    let mut caps = hints.caps | all_unless_chosen(MESSAGES | ACCESSES) | REACH;
    if caps & MESSAGES != 0 {
        // A directed receive gives meaning to an argument that is otherwise ignored, so it must be asked for.
        caps |= all_unless_chosen(FI_SEND | FI_RECV) | all_unless_chosen(CAPS) & FI_DIRECTED_RECV;
        caps |= if hints.wants_automatic_progress() { 0 } else { FI_MULTI_RECV };
    }
    if caps & ACCESSES != 0 {
        caps |= all_unless_chosen(ORIGIN | TARGET) | all_unless_chosen(CAPS) & FI_RMA_EVENT;
    }
    caps
}

fn advertise(hints: &Attributes) -> Attributes {
    let or = |wanted: u32, otherwise: u32| if wanted == 0 { otherwise } else { wanted };
    let caps = capabilities(hints);
    let level = if hints.send.op_flags & LEVELS == 0 { FI_INJECT_COMPLETE } else { 0 };
    let mut advertised = Attributes {
        caps,
        address_format: FI_FORMAT_UNSPEC,
        send: fi_tx_attr {
            caps: caps & SEND_CAPS,
            op_flags: hints.send.op_flags | level,
            msg_order: ORDER,
            inject_size: INJECT_SIZE,
            size: QUEUE_DEPTH,
            iov_limit: IOV_LIMIT,
            rma_iov_limit: 1,
            ..Default::default()
        },
        receive: fi_rx_attr {
            caps: caps & RECEIVE_CAPS,
            op_flags: hints.receive.op_flags,
            msg_order: ORDER,
            size: QUEUE_DEPTH,
            iov_limit: IOV_LIMIT,
            ..Default::default()
        },
        endpoint: fi_ep_attr {
            type_: FI_EP_RDM,
            protocol_version: 1,
            max_msg_size: MAX_SIZE,
            max_order_raw_size: MAX_SIZE,
            max_order_war_size: MAX_SIZE,
            max_order_waw_size: MAX_SIZE,
            mem_tag_format: match hints.endpoint.mem_tag_format {
                0 => ANY_TAG_FORMAT,
                format => format,
            },
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..Default::default()
        },
        domain: fi_domain_attr {
            // MPICH accepts only the very model that it asked for.
            threading: or(hints.domain.threading, FI_THREAD_SAFE),
            control_progress: or(hints.domain.control_progress, FI_PROGRESS_AUTO),
            resource_mgmt: FI_RM_ENABLED,
            av_type: hints.domain.av_type,
            mr_iov_limit: 1,
            mr_cnt: MAX_REGIONS,
            mr_key_size: size_of::<u64>(),
            cq_data_size: DATA_SIZE,
            cq_cnt: MAX_OBJECTS,
            ep_cnt: MAX_OBJECTS,
            tx_ctx_cnt: MAX_OBJECTS,
            rx_ctx_cnt: MAX_OBJECTS,
            cntr_cnt: MAX_OBJECTS,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            caps: REACH,
            max_err_data: MAX_ERROR_TEXT,
            ..Default::default()
        },
    };
    *advertised.domain.data_progress() =
        if hints.wants_automatic_progress() { FI_PROGRESS_AUTO } else { FI_PROGRESS_MANUAL };
    advertised
}

#[inline(always)]
pub fn check_inject_size(len: usize) -> errno::Result<()> {
    if len > INJECT_SIZE {
        return Err(explained(FI_EMSGSIZE, "the message is over inject_size; use a plain send"));
    }
    Ok(())
}
