//! Our program on one interface, which all who have a queue there share. It goes when the last of them does.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use super::netlink::{Link, Netlink};
use super::program::{self, Claims, NAME, PORTS};
use super::sys::{self, Map};
use super::{Refusal, steering};
use crate::fork::ClosedOnFork;
use crate::settings::XdpMode;
use crate::sync::lock;

/// Queues beyond these are not used.
pub const QUEUES: u32 = 256;

pub struct Attachment {
    _closed_on_fork: ClosedOnFork,
    _link: OwnedFd,
    program: u32,
    pub claims: Map,
    pub sockets: Map,
}

impl Attachment {
    pub fn join(
        netlink: &Netlink,
        interface: &Link,
        mode: Option<XdpMode>,
    ) -> Result<Arc<Self>, Refusal> {
        static OURS: Mutex<Vec<Weak<Attachment>>> = Mutex::new(Vec::new());
        let mut ours = lock(&OURS);
        ours.retain(|it| it.strong_count() != 0);
        // Another process may attach it, or be the last to leave, between our look and our call.
        let mut tries = 1..;
        let attachment = loop {
            let link =
                netlink.link(interface.index).map_err(Refusal::failed("look at the interface"))?;
            let joined = match link.program {
                Some(id) => match ours.iter().filter_map(Weak::upgrade).find(|it| it.program == id)
                {
                    Some(same) => return Ok(same),
                    None => Self::share(&link, id),
                },
                None => Self::attach(&link, mode),
            };
            let has_changed =
                || netlink.link(link.index).is_ok_and(|now| now.program != link.program);
            if joined.is_ok() || !has_changed() || tries.next() == Some(5) {
                break Arc::new(joined?);
            }
        };
        ours.push(Arc::downgrade(&attachment));
        Ok(attachment)
    }

    fn new(link: OwnedFd, program: u32, [claims, sockets]: [Map; 2]) -> Self {
        let _closed_on_fork = ClosedOnFork::new([link.as_fd()].into_iter());
        Self { _closed_on_fork, _link: link, program, claims, sockets }
    }

    fn attach(interface: &Link, mode: Option<XdpMode>) -> Result<Self, Refusal> {
        let make = |kind, size, count| {
            Map::create(kind, size, count).map_err(Refusal::failed("make a BPF map"))
        };
        let maps = [
            make(sys::ARRAY_MAP, size_of::<Claims>(), QUEUES)?,
            make(sys::SOCKET_MAP, 4, QUEUES * PORTS as u32)?,
        ];
        let attach = |mode| {
            let code = program::assemble(
                &maps[0].descriptor,
                &maps[1].descriptor,
                mode == XdpMode::Generic,
            );
            let flag = if mode == XdpMode::Generic { 1 << 1 } else { 1 << 2 };
            sys::attach(NAME, &code, interface.index, flag)
        };
        let (link, program) = match mode {
            Some(mode) => attach(mode),
            // A program in veth's driver takes segmentation offload from the other end, and gains nothing.
            None if interface.is_veth => attach(XdpMode::Generic),
            None => attach(XdpMode::Native).or_else(|_| attach(XdpMode::Generic)),
        }
        .map_err(|error| match error.kind() {
            io::ErrorKind::Unsupported => Refusal::Other(format!(
                "the driver of {} has no native XDP; leave xdp_mode unset",
                interface.name
            )),
            _ => Refusal::failed("attach an XDP program")(error),
        })?;
        steering::clear_all(interface);
        Ok(Self::new(link, program, maps))
    }

    fn share(Link { name: interface, .. }: &Link, id: u32) -> Result<Self, Refusal> {
        let unseen = |error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => Refusal::Unprivileged(format!(
                "{interface} has XDP program {id} already, and sharing one of ours between processes takes CAP_SYS_ADMIN"
            )),
            _ => Refusal::failed("open the interface's XDP program")(error),
        };
        let (name, maps) = sys::program(id).map_err(unseen)?;
        if name != *NAME {
            let name = String::from_utf8_lossy(&name);
            return Err(Refusal::Other(format!(
                "{interface} has another XDP program, {:?} with id {id}, which is never displaced; stop what \
                 attached it, or use the udp link",
                name.trim_end_matches('\0')
            )));
        }
        sys::share(id, maps).map(|(link, maps)| Self::new(link, id, maps)).map_err(unseen)
    }
}
