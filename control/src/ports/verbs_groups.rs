//! Feeds on UD multicast. Attaching a queue pair is local, so the network is told as well: on
//! InfiniBand through the subnet administrator, and on RoCE v2 by IGMP.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{Domain, Socket, Type};
use spinwire_dataplane::base::Pool;
use spinwire_dataplane::link::group::{Feed, Membership, Reach, Role};
use spinwire_dataplane::link::verbs::{Endpoint, Handle, Network};
use spinwire_dataplane::link::{Destination, Port, Transmitter};

use super::paths::{Paths, Remote};
use super::{Context, Obstacle};
use crate::subnet::Record;

/// rdma_cm does not tell a group's MTU. IPoIB's groups, whose terms it copies, have this one.
const USUAL_MTU: u16 = 2048;

struct Member {
    handle: Handle,
    paths: Arc<Paths>,
    /// The network sends us the group for as long as these are kept.
    _at_administrator: Option<crate::subnet::Membership>,
    _by_igmp: Option<Socket>,
}

pub fn join(
    (mut port, handle): (Port, Handle),
    paths: &Arc<Paths>,
    group: Ipv4Addr,
    role: Role,
    context: &Context<'_>,
) -> Result<Feed, Obstacle> {
    // The other ends are likely to be in the group, and would not hear this one on another link.
    let fatal = |reason| Obstacle { reason, is_mistake: true };
    let explain = |error: spinwire_dataplane::link::verbs::Error| fatal(error.to_string());
    let (adapter, local) = (handle.adapter(), handle.endpoint());
    let (at_administrator, record) = paths
        .join(group)
        .map_err(|reason| Obstacle { reason, is_mistake: !paths.lacks_way_to_join() })?
        .unzip();
    let (gid, by_igmp) = match &at_administrator {
        Some(membership) => (membership.gid(), None),
        None => on_ethernet(&local, group, role)?,
    };
    let lid = record.map_or(0, |record| record.lid);
    let reach = match role {
        Role::Subscriber => adapter.attach(&mut port, gid, lid).map(|()| Reach::Announced),
        Role::Publisher => adapter
            .resolve_group(
                gid,
                lid,
                paths.path_to_group(record.as_ref()),
                context.values.multicast_ttl,
            )
            .map(|to| Reach::Group(Destination::Verbs(to))),
    };
    let reach = reach.map_err(explain)?;
    if let Some((membership, record)) = at_administrator.as_ref().zip(record) {
        paths.catch_up(membership.question(), record).map_err(fatal)?;
    }
    let limit = record.map_or(u16::MAX, |Record { mtu, .. }| mtu.unwrap_or(USUAL_MTU));
    let member = Member {
        handle,
        paths: paths.clone(),
        _at_administrator: at_administrator,
        _by_igmp: by_igmp,
    };
    Ok(Feed::new(port, local.mtu.min(limit).into(), reach, Arc::new(member)))
}

/// The GID that Linux's rdma_cm would give the group, and a subscriber's IP membership. Without
/// that, switches that snoop and Soft-RoCE deliver nothing.
fn on_ethernet(
    local: &Endpoint,
    group: Ipv4Addr,
    role: Role,
) -> Result<(Ipv6Addr, Option<Socket>), Obstacle> {
    let gid = group.to_ipv6_mapped();
    if local.network == Network::RoceV1 {
        return Ok(((0xff0e << 112 | gid.to_bits()).into(), None));
    }
    let ip = local.gid.to_ipv4_mapped().ok_or_else(|| {
        let reason = format!(
            "its GID, {}, is not an IPv4 address; give the interface one, or change gid_index",
            local.gid
        );
        Obstacle { reason, is_mistake: false }
    })?;
    // It is bound to no port, so it receives nothing itself.
    let join = || {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        socket.join_multicast_v4(&group, &ip).map(|()| socket)
    };
    let socket = (role == Role::Subscriber).then(join).transpose().map_err(|error| {
        let reason = format!(
            "the IP group cannot be joined from {ip}: {error}; run in that interface's network \
             namespace"
        );
        Obstacle { reason, is_mistake: true }
    })?;
    Ok((gid, socket))
}

impl Membership for Member {
    fn announce(&self, address: &mut Vec<u8>) {
        address.extend(self.paths.address(self.handle.endpoint()));
    }

    fn resolve(&self, address: &[u8]) -> Result<Destination, String> {
        let remote = Remote::from_bytes(address).ok_or("the publisher's address is malformed")?;
        self.handle.endpoint().reach(&remote.endpoint)?;
        self.paths.wait_for(&remote)?;
        self.paths.resolve(&remote).map(|(to, _)| Destination::Verbs(to))
    }

    fn spare_transmitter(&self, pool: &Pool) -> Option<Transmitter> {
        self.handle.adapter().open_transmitter(pool).ok()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.handle.as_fd())
    }
}
