//! Choosing the link of a new publisher or subscriber, and opening its feeds there.

use std::net::SocketAddr;
use std::sync::Arc;

use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::group::{Feed, Role};

use super::options::{Feeds, Unicast};
use super::shared::SharedSockets;
use super::{rails, udp};
use crate::Error;
use crate::ports::{Context, Obstacle, interfaces};

/// Joins by verbs, or else by IP multicast. A link that was asked for is used or refused, and any
/// other gives way to the next with a notice. Verbs does so only on a host that can join no group
/// at all, since the ends that have joined would not be heard. Also gives the names of the rails.
pub fn join(
    feeds: &Feeds,
    role: Role,
    shared: Option<(&Arc<SharedSockets>, u64)>,
    context: &Context<'_>,
) -> Result<(Vec<Feed>, Vec<String>), Error> {
    let (values, devices, groups) = (context.values, context.rdma.for_groups(), feeds.groups());
    // Feed B takes the second rail, or shares the first.
    let assign = |rails: usize| {
        let has_b = feeds.b.is_some() || rails > 1 && !values.device.is_empty();
        groups.into_iter().zip([0, 1 % rails]).take(1 + usize::from(has_b))
    };
    // Only routers heed a hop limit, so UD multicast cannot be kept on the host.
    if role == Role::Publisher && values.multicast_ttl == 0 {
        if values.link == Some(LinkKind::Verbs) {
            let reason = "multicast_ttl is 0, but UD multicast always reaches the subnet; raise it, \
                          or leave link unset to keep the group on this host";
            return Err(Error::LinkUnavailable { link: LinkKind::Verbs, reason: reason.into() });
        }
    } else if !devices.is_empty() {
        let join = |(group, rail): (_, usize)| {
            let (device, on) = (devices[rail], devices[rail].name().to_string());
            let joined = match group {
                SocketAddr::V4(group) => device.join(group, role, context),
                _ => Err(Obstacle {
                    reason: "UD multicast takes IPv4 groups only".into(),
                    is_mistake: false,
                }),
            };
            match joined {
                Ok(feed) => Ok((feed, on)),
                Err(Obstacle { reason, is_mistake }) => {
                    Err((Error::Join { group, on, reason }, is_mistake))
                }
            }
        };
        match assign(devices.len()).map(join).collect::<Result<_, _>>() {
            Err((error, false)) if !context.rdma.is_demanded() => context.notices.add(format!(
                "{error}; it goes by IP multicast instead, and meets only the ends that do too"
            )),
            joined => return joined.map_err(|(error, _)| error),
        }
    }
    if !values.allows(LinkKind::Udp) {
        return Ok(Default::default());
    }
    let usable = shared.map_or_else(rails::usable, |(sockets, _)| sockets.usable());
    let joined = rails::rails(values, &usable, groups[0]).and_then(|rails| {
        let join = |(feed, (group, rail)): (_, (_, usize))| {
            let shared = shared.map(|(sockets, id)| (sockets, (id, feed)));
            Ok((udp::join(group, &rails[rail], role, shared, context)?, rails[rail].to_string()))
        };
        assign(rails.len()).enumerate().map(join).collect()
    });
    match joined {
        // Subscribers on other hosts must not be lost to a lack of descriptors.
        Err(error @ Error::System { .. }) => Err(error),
        Err(error) if values.link.is_none() && interfaces::named(values)?.is_empty() => {
            context.notices.add(format!("group {} stays on this host: {error}", feeds.a));
            Ok(Default::default())
        }
        joined => joined,
    }
}

pub fn open_unicast(
    all: &[Unicast],
    context: &Context<'_>,
) -> Result<(Vec<Feed>, Vec<SocketAddr>), Error> {
    let mut listening = Vec::new();
    let open = |unicast: &Unicast| match unicast {
        Unicast::Listen(address) => udp::listen(*address, context).map(|(feed, bound)| {
            listening.push(bound);
            feed
        }),
        Unicast::Connect(address) => udp::connect(*address, context),
        Unicast::ConnectByName(name) => udp::connect_by_name(name, context),
    };
    match context.values.link {
        Some(LinkKind::Shm) => Ok(Default::default()),
        Some(LinkKind::Verbs) => Err(Error::LinkUnavailable {
            link: LinkKind::Verbs,
            reason: "a group goes by unicast only over UDP; use multicast, or another link".into(),
        }),
        _ => Ok((all.iter().map(open).collect::<Result<_, _>>()?, listening)),
    }
}
