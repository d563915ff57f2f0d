//! What can be asked, and what comes back.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

pub const UNICAST_LIDS: RangeInclusive<u16> = 1..=0xbfff;
/// Set in the P_Key of a partition's full members.
pub const FULL_MEMBER: u16 = 0x8000;

/// The port that asks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalPort {
    pub device: String,
    pub number: u8,
    /// The first of its LIDs.
    pub lid: u16,
    /// The low bits of the LID that is used.
    pub path_bits: u8,
    pub gid: Ipv6Addr,
    pub pkey: u16,
}

impl LocalPort {
    #[cfg(test)]
    pub fn example() -> Self {
        Self { device: "a".into(), number: 1, lid: 3, path_bits: 0, gid: 3.into(), pkey: 0xffff }
    }

    pub fn as_destination(&self) -> Port {
        Port { gid: Some(self.gid), path_bits: self.path_bits, lid: Some(self.lid) }
    }

    pub fn source_lid(&self) -> u16 {
        self.lid | u16::from(self.path_bits)
    }

    /// The GID that Linux's rdma_cm gives an IPv4 group, so that all ways of joining meet.
    pub fn group_gid(&self, group: Ipv4Addr) -> Ipv6Addr {
        let prefix = Ipv6Addr::new(0xff12, 0x4001, self.pkey | FULL_MEMBER, 0, 0, 0, 0, 0);
        Ipv6Addr::from_bits(prefix.to_bits() | u128::from(group.to_bits() & 0x0fff_ffff))
    }
}

pub fn is_same_partition(one: u16, other: u16) -> bool {
    (one ^ other) & !FULL_MEMBER == 0
}

impl fmt::Display for LocalPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.device, self.number)
    }
}

/// A destination. The administrator is asked by GID if that is known, as a LID can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub gid: Option<Ipv6Addr>,
    /// The low bits of the LID that it is reached by.
    pub path_bits: u8,
    /// The first of its LIDs.
    pub lid: Option<u16>,
}

impl Port {
    pub fn destination_lid(self) -> Option<u16> {
        Some(self.lid? | u16::from(self.path_bits))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub gid: Ipv6Addr,
    /// The level to ask for, should the group not exist yet.
    pub service_level: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    Path(Port),
    Join(Group),
    Leave(Group),
}

/// Completes "cannot …".
impl fmt::Display for Question {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(Port { lid: Some(lid), .. }) => {
                write!(formatter, "get the path to LID {lid}")
            }
            Self::Path(Port { gid, .. }) => {
                write!(formatter, "get the path to GID {}", gid.unwrap_or(Ipv6Addr::UNSPECIFIED))
            }
            Self::Join(group) => write!(formatter, "join the group {}", group.gid),
            Self::Leave(group) => write!(formatter, "leave the group {}", group.gid),
        }
    }
}

/// The way to a port or a group. What a source cannot tell is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Record {
    pub source_lid: u16,
    pub lid: u16,
    pub service_level: u8,
    /// In bytes.
    pub mtu: Option<u16>,
    /// An `ibv_rate`.
    pub rate: Option<u8>,
    pub pkey: Option<u16>,
}

impl Record {
    /// Whether packets could be sent along it, as the answer to `question`.
    pub(super) fn fits(&self, question: Question) -> bool {
        let lids = match question {
            Question::Path(_) => UNICAST_LIDS,
            Question::Join(_) => 0xc000..=0xfffe,
            Question::Leave(_) => return true,
        };
        lids.contains(&self.lid)
            && self.service_level < 16
            && self.mtu.is_none_or(|mtu| mtu.is_power_of_two() && (256..=4096).contains(&mtu))
            && self.rate.is_none_or(|rate| rate < 64)
    }

    /// In Gbit/s, if the rate's code is one that we know.
    pub fn gigabits_per_s(&self) -> Option<f64> {
        RATES_FROM_CODE_2.get(usize::from(self.rate?.checked_sub(2)?)).copied()
    }
}

/// In Gbit/s.
const RATES_FROM_CODE_2: [f64; 23] = [
    2.5, 10., 30., 5., 20., 40., 60., 80., 120., 14., 56., 112., 168., 25., 100., 200., 300., 28.,
    50., 400., 600., 800., 1200.,
];

/// The code of the highest rate that is at most `gigabits_per_s`, or else of the lowest.
pub fn rate_code(gigabits_per_s: u16) -> u8 {
    let within = (2..).zip(RATES_FROM_CODE_2).filter(|(_, rate)| *rate <= gigabits_per_s.into());
    within.max_by(|one, other| one.1.total_cmp(&other.1)).map_or(2, |(code, _)| code)
}

/// The bytes that an MTU's code stands for. A code out of range gives a size that fits nothing.
pub fn mtu_of(code: u8) -> Option<u16> {
    Some(128 << (code & 0x3f).min(6))
}

/// The error names the cause and the remedy.
pub type Outcome = Result<Record, String>;

/// What one try brings. Texts follow "cannot get the path: ".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Granted(Record),
    Refused(String),
    /// A refusal, or a busy administrator: the source cannot tell which.
    Doubtful(String),
    /// Another try may do better.
    Failed(String),
}

/// Something that answers questions.
pub trait Source: Send {
    /// Starts one try. Its reply carries `id`, and may never come.
    fn ask(&mut self, id: u32, question: Question);

    fn take_reply(&mut self, wait: Duration) -> Option<(u32, Reply)>;

    /// Reads again all that a change of the subnet may have touched.
    fn refresh(&mut self, port: &LocalPort);

    /// False once its last request could not even be sent.
    fn can_send(&self) -> bool {
        true
    }

    fn has_manager_moved(&mut self) -> bool {
        false
    }

    /// No question is open any more.
    fn rest(&mut self) {}
}

pub const SILENCE: &str =
    "the subnet administrator does not answer; check the subnet manager with `sminfo`";
pub const NO_PATH: &str = "the subnet administrator knows no such path; \
     check that the port is up, and in this subnet and partition";
