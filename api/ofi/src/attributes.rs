//! What the provider advertises, and how that is fitted to a program's hints.

use std::ffi::CStr;

use crate::errno::{self, explained};
use crate::sys::*;

/// The name of the provider, of its one fabric and of its one domain.
pub const NAME: &CStr = c"spinwire";
/// The default eager limit. Up to it, a send without a completion is the cheapest.
pub const INJECT_SIZE: usize = 16 << 10;
pub const IOV_LIMIT: usize = 256;
/// The eighth byte of a message's immediate data says whether the sender gave any.
pub const DATA_SIZE: usize = 7;
pub const MAX_ERROR_TEXT: usize = 512;
const QUEUE_DEPTH: usize = 1 << 22;
const MAX_OBJECTS: usize = 1 << 10;
/// Fields of one bit each, so any mask will do.
const ANY_TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

const KINDS: u64 = FI_MSG | FI_TAGGED;
const DIRECTIONS: u64 = FI_SEND | FI_RECV;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const SEND_CAPS: u64 = KINDS | FI_SEND;
const RECEIVE_CAPS: u64 = KINDS | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV;
const CAPS: u64 = SEND_CAPS | RECEIVE_CAPS | REACH;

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

/// The attributes that meet `hints`, or the name of a hint that cannot be met.
pub fn fit(hints: &Attributes) -> Result<Attributes, &'static str> {
    let advertised = advertise(hints);
    let Attributes { send, receive, endpoint, domain, .. } = hints;
    let within = |wanted: u64, offered: u64| wanted & !offered == 0;
    let contexts =
        [endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, domain.max_ep_tx_ctx, domain.max_ep_rx_ctx];
    let checks = [
        ("caps", within(hints.caps | send.caps | receive.caps | domain.caps, CAPS)),
        ("addr_format", hints.address_format == FI_FORMAT_UNSPEC),
        ("type", matches!(endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM)),
        ("protocol", endpoint.protocol == FI_PROTO_UNSPEC),
        ("op_flags", within(send.op_flags, SEND_DEFAULTS)),
        ("op_flags", within(receive.op_flags, RECEIVE_DEFAULTS)),
        ("msg_order", within(send.msg_order | receive.msg_order, FI_ORDER_SAS)),
        ("comp_order", send.comp_order | receive.comp_order == 0),
        ("inject_size", send.inject_size <= INJECT_SIZE),
        ("size", send.size.max(receive.size) <= QUEUE_DEPTH),
        ("iov_limit", send.iov_limit.max(receive.iov_limit) <= IOV_LIMIT),
        ("rma_iov_limit", send.rma_iov_limit == 0),
        ("context count", contexts.iter().all(|&count| count <= 1)),
        ("shared contexts", domain.max_ep_stx_ctx | domain.max_ep_srx_ctx == 0),
        ("auth_key", endpoint.auth_key_size | domain.auth_key_size == 0),
        ("data_progress", domain.data_progress != FI_PROGRESS_AUTO),
        ("cq_data_size", domain.cq_data_size <= DATA_SIZE),
    ];
    checks.iter().find(|(_, is_met)| !is_met).map_or(Ok(advertised), |(name, _)| Err(name))
}

fn advertise(hints: &Attributes) -> Attributes {
    let or = |wanted: u32, otherwise: u32| if wanted == 0 { otherwise } else { wanted };
    let all_unless_chosen =
        |wanted: u64, all: u64| if wanted & all == 0 { all } else { wanted & all };
    // A directed receive gives meaning to an argument that is otherwise ignored, so it must be asked for.
    let caps = all_unless_chosen(hints.caps, KINDS)
        | all_unless_chosen(hints.caps, DIRECTIONS)
        | all_unless_chosen(hints.caps, CAPS) & FI_DIRECTED_RECV
        | FI_MULTI_RECV
        | REACH;
    let level = if hints.send.op_flags & LEVELS == 0 { FI_INJECT_COMPLETE } else { 0 };
    Attributes {
        caps,
        address_format: FI_FORMAT_UNSPEC,
        send: fi_tx_attr {
            caps: caps & SEND_CAPS,
            op_flags: hints.send.op_flags | level,
            msg_order: FI_ORDER_SAS,
            inject_size: INJECT_SIZE,
            size: QUEUE_DEPTH,
            iov_limit: IOV_LIMIT,
            ..Default::default()
        },
        receive: fi_rx_attr {
            caps: caps & RECEIVE_CAPS,
            op_flags: hints.receive.op_flags,
            msg_order: FI_ORDER_SAS,
            size: QUEUE_DEPTH,
            iov_limit: IOV_LIMIT,
            ..Default::default()
        },
        endpoint: fi_ep_attr {
            type_: FI_EP_RDM,
            protocol_version: 1,
            max_msg_size: isize::MAX as usize,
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
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            av_type: or(hints.domain.av_type, FI_AV_TABLE),
            // MPICH refuses a domain without keys, though it uses none of ours.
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
    }
}

#[inline(always)]
pub fn check_inject_size(len: usize) -> errno::Result<()> {
    if len > INJECT_SIZE {
        return Err(explained(FI_EMSGSIZE, "the message is over inject_size; use a plain send"));
    }
    Ok(())
}
