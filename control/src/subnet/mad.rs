//! The management datagrams of the subnet administration class.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::question::{FULL_MEMBER, Group, LocalPort, NO_PATH, Port, Record, Reply, mtu_of};

pub const LEN: usize = 256;
pub const CLASS: u8 = 3;
pub const CLASS_VERSION: u8 = 2;

const GET: u8 = 0x01;
const SET: u8 = 0x02;
const DELETE: u8 = 0x15;
const RESPONSE: u8 = 0x80;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;
/// The selector of an MTU or a rate.
const EXACTLY: u8 = 2 << 6;
const INVALID_REQUEST: u16 = 0x0200;
/// The status of a join to a group that does not exist.
const TOO_FEW_COMPONENTS: u16 = 0x0600;
/// The key that rdma_cm makes its groups with.
const GROUP_QKEY: u32 = 0x0123_4567;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    base_version: u8,
    class: u8,
    class_version: u8,
    method: u8,
    status: U16,
    /// The kernel takes the upper half of the transaction id.
    _not_ours: [u8; 6],
    id: U32,
    attribute: U16,
    _unused: [u8; 30],
    components: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PathRecord {
    service_id: U64,
    gid: [u8; 16],
    source_gid: [u8; 16],
    lid: U16,
    source_lid: U16,
    _global_route: [u8; 5],
    reversible_and_count: u8,
    pkey: U16,
    class_and_level: U16,
    mtu: u8,
    rate: u8,
}

impl PathRecord {
    const SERVICE_ID: u64 = 0b11;
    const GIDS: u64 = 0b11 << 2;
    const LIDS: u64 = 0b11 << 4;
    const REVERSIBLE_COUNT_AND_PKEY: u64 = 0b111 << 11;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MemberRecord {
    gid: [u8; 16],
    port_gid: [u8; 16],
    qkey: U32,
    lid: U16,
    mtu: u8,
    _traffic_class: u8,
    pkey: U16,
    rate: u8,
    _lifetime: u8,
    level_and_route: U32,
    scope_and_state: u8,
}

impl MemberRecord {
    const GIDS_AND_STATE: u64 = 0b11 | 1 << 16;
    /// Also the Q_Key, MTU, traffic class, P_Key, rate, service level and flow label.
    const ALL_FOR_A_NEW_GROUP: u64 = Self::GIDS_AND_STATE | 1 << 2 | 0b11_1111 << 4 | 0b11 << 12;
}

/// The codes of a new group's MTU and rate. Left to itself, OpenSM would give it those of its
/// creator's port, which slower ports cannot join.
#[derive(Clone, Copy)]
pub struct GroupLimits {
    pub mtu: u8,
    pub rate: u8,
}

#[derive(Clone, Copy)]
pub enum Request {
    /// Without `by_lids`, it is the path between the ports' first LIDs.
    Path {
        to: Port,
        by_lids: bool,
        service_id: Option<u64>,
    },
    Join(Group),
    Create(Group, GroupLimits),
    Leave(Group),
}

impl Request {
    pub fn encode(self, id: u32, from: &LocalPort) -> [u8; LEN] {
        let member = |method, group, components, GroupLimits { mtu, rate }| {
            let record = MemberRecord { mtu, rate, ..member_record(group, from) };
            datagram(id, method, MEMBER_RECORD, components, record.as_bytes())
        };
        let any = GroupLimits { mtu: 0, rate: 0 };
        match self {
            Self::Path { to, by_lids, service_id } => {
                let (components, record) = path_record(to, by_lids, service_id, from);
                datagram(id, GET, PATH_RECORD, components, record.as_bytes())
            }
            Self::Join(group) => member(SET, group, MemberRecord::GIDS_AND_STATE, any),
            Self::Create(group, GroupLimits { mtu, rate }) => {
                let exact = GroupLimits { mtu: EXACTLY | mtu, rate: EXACTLY | rate };
                member(SET, group, MemberRecord::ALL_FOR_A_NEW_GROUP, exact)
            }
            Self::Leave(group) => member(DELETE, group, MemberRecord::GIDS_AND_STATE, any),
        }
    }
}

fn datagram(id: u32, method: u8, attribute: u16, components: u64, record: &[u8]) -> [u8; LEN] {
    let header = Header {
        base_version: 1,
        class: CLASS,
        class_version: CLASS_VERSION,
        method,
        id: id.into(),
        attribute: attribute.into(),
        components: components.into(),
        ..Header::new_zeroed()
    };
    let mut bytes = [0; LEN];
    let (head, rest) = bytes.split_at_mut(size_of::<Header>());
    head.copy_from_slice(header.as_bytes());
    rest[..record.len()].copy_from_slice(record);
    bytes
}

fn path_record(
    to: Port,
    by_lids: bool,
    service_id: Option<u64>,
    from: &LocalPort,
) -> (u64, PathRecord) {
    let record = PathRecord {
        service_id: service_id.unwrap_or(0).into(),
        gid: to.gid.map_or([0; 16], |gid| gid.octets()),
        source_gid: from.gid.octets(),
        lid: to.destination_lid().unwrap_or(0).into(),
        source_lid: from.source_lid().into(),
        // One path, which also serves the way back: RDMA READ needs that.
        reversible_and_count: 0x81,
        pkey: from.pkey.into(),
        ..PathRecord::new_zeroed()
    };
    let ends = to.gid.map_or(0, |_| PathRecord::GIDS) | if by_lids { PathRecord::LIDS } else { 0 };
    let service = service_id.map_or(0, |_| PathRecord::SERVICE_ID);
    (ends | service | PathRecord::REVERSIBLE_COUNT_AND_PKEY, record)
}

fn member_record(group: Group, from: &LocalPort) -> MemberRecord {
    MemberRecord {
        gid: group.gid.octets(),
        port_gid: from.gid.octets(),
        qkey: GROUP_QKEY.into(),
        pkey: (from.pkey | FULL_MEMBER).into(),
        level_and_route: (u32::from(group.service_level) << 28).into(),
        scope_and_state: 1,
        ..MemberRecord::new_zeroed()
    }
}

pub enum Response {
    Reply(Reply),
    NoSuchGroup,
}

/// The transaction id of a request or a response.
pub fn id(bytes: &[u8]) -> Option<u32> {
    Header::read_from_prefix(bytes).ok().map(|(header, _)| header.id.get())
}

/// `None` for what is no response to a request of ours.
pub fn decode(bytes: &[u8], from: &LocalPort) -> Option<Response> {
    let (header, body) = Header::read_from_prefix(bytes).ok()?;
    if header.class != CLASS || header.method & RESPONSE == 0 {
        return None;
    }
    let refuse = |what| {
        Reply::Refused(format!(
            "the subnet administrator {what} (status {:#06x}); see the subnet manager's log",
            header.status
        ))
    };
    Some(Response::Reply(match (header.attribute.get(), header.status.get()) {
        (PATH_RECORD, 0) => {
            let (path, _) = PathRecord::read_from_prefix(body).ok()?;
            Reply::Granted(Record {
                source_lid: path.source_lid.get(),
                lid: path.lid.get(),
                service_level: (path.class_and_level.get() & 0xf) as u8,
                mtu: mtu_of(path.mtu),
                rate: Some(path.rate & 0x3f),
                pkey: Some(path.pkey.get()),
            })
        }
        (MEMBER_RECORD, 0) => {
            let (member, _) = MemberRecord::read_from_prefix(body).ok()?;
            Reply::Granted(Record {
                source_lid: from.source_lid(),
                lid: member.lid.get(),
                service_level: (member.level_and_route.get() >> 28) as u8,
                mtu: mtu_of(member.mtu),
                rate: Some(member.rate & 0x3f),
                pkey: Some(member.pkey.get()),
            })
        }
        (_, 0) => return None,
        (MEMBER_RECORD, TOO_FEW_COMPONENTS) => return Some(Response::NoSuchGroup),
        (MEMBER_RECORD, INVALID_REQUEST) => Reply::Refused(
            "the subnet administrator refuses, as it does when a group's MTU or rate is above the \
             port's; lower multicast_mtu and multicast_rate at every end, or see the subnet \
             manager's log"
                .into(),
        ),
        (_, 0x0001 | 0x0100) => Reply::Failed(
            "the subnet administrator is busy or out of resources; see the subnet manager's log"
                .into(),
        ),
        (PATH_RECORD, 0x0300 | 0x0500) => Reply::Refused(NO_PATH.into()),
        (_, 0x0002) => refuse("redirects the request, which is not followed"),
        (_, 0x0700) => refuse("denies the request"),
        _ => refuse("rejects the request"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_busy_is_worth_another_try_and_no_bytes_cause_a_panic() {
        let from = LocalPort::example();
        let request = Request::Path { to: from.as_destination(), by_lids: false, service_id: None }
            .encode(7, &from);
        assert!(id(&request) == Some(7) && decode(&request, &from).is_none());
        let answered = |status: u16| {
            let mut bytes = request;
            bytes[3] |= RESPONSE;
            bytes[4..6].copy_from_slice(&status.to_be_bytes());
            bytes
        };
        let reply = |bytes: &[u8]| match decode(bytes, &from) {
            Some(Response::Reply(reply)) => Some(reply),
            _ => None,
        };
        assert!(matches!(reply(&answered(0x0001)), Some(Reply::Failed(_))));
        assert_eq!(reply(&answered(0x0300)), Some(Reply::Refused(NO_PATH.into())));
        assert!(
            matches!(reply(&answered(0x0700)), Some(Reply::Refused(it)) if it.contains("denies"))
        );
        for len in 0..LEN {
            assert_eq!(reply(&answered(0)[..len]).is_some(), len >= 112, "{len}");
        }
    }
}
