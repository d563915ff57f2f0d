//! What encryption costs on this host, and what gives its keys away.

use itertools::Itertools;
use spinwire_control::settings::Values;

use super::{Finding, Patient};

/// It is never a warning: only the operator knows whether a fabric can be trusted.
pub fn cost(Patient { host, settings, .. }: &Patient) -> Finding {
    const GAIN: &str = "would give RDMA READ back to large messages, and spare the cipher";
    let values = Values::of(settings);
    let ports = host.active_rdma_ports(values);
    let roce = ports.iter().filter(|port| !port.is_infiniband).join(", ");
    Finding::ok(match values.encryption {
        Some(false) => "it is off, except with peers that ask for it".into(),
        _ if !roce.is_empty() => format!(
            "RoCE on {roce} is encrypted; if every host of that fabric is trusted, \
             `encryption = false` at both ends {GAIN}"
        ),
        _ if ports.is_empty() => "UDP is encrypted, and there is no RDMA to lose by it".into(),
        Some(true) => format!("InfiniBand is encrypted; within a subnet, `auto` {GAIN}"),
        None => "it is on, except for unicast within an InfiniBand subnet".into(),
    })
}

pub fn key_log(Patient { settings, .. }: &Patient) -> Finding {
    match &Values::of(settings).key_log {
        None => Finding::ok("none is kept"),
        Some(path) => Finding::warn(
            format!("the keys of all connections and feeds are written to {path:?}"),
            "once the capture is taken, unset key_log and remove that file",
        ),
    }
}
