//! Huge pages, locked memory and socket buffers.

use rustix::net::{AddressFamily, SocketType, socket, sockopt};
use spinwire_control::settings::{Values, format_size};
use spinwire_dataplane::base::{MemoryError, MemoryOptions, Pool, Region};
use spinwire_perf::units::mebibytes;

use super::{Change, Finding, Patient, Status};

const HUGE_PAGE: usize = 2 << 20;
/// Filling more would take longer than doctor has, so past this the limits are only read.
const LARGEST_TRIAL: usize = 256 << 20;

impl Patient {
    /// The bytes of a worker's send buffers, and then of the receive buffers of each RDMA port.
    fn buffers(&self) -> Vec<usize> {
        let values = Values::of(&self.settings);
        let ports = self.host.preferred_rdma_ports(values).len().min(values.max_ports);
        let counts = [values.send_buffers].into_iter().chain(vec![values.receive_depth; ports]);
        counts.map(|count| count * Pool::STRIDE).collect()
    }

    fn try_mapping(&self, len: usize, how: MemoryOptions) -> Option<Result<Region, MemoryError>> {
        (self.host.is_live() && len <= LARGEST_TRIAL).then(|| Region::new(len, how))
    }
}

pub fn huge_pages(patient @ Patient { host, settings, .. }: &Patient) -> Finding {
    if Values::of(settings).huge_pages == Some(false) {
        return Finding::ok("the settings turn them off");
    }
    let file = |name| format!("/sys/kernel/mm/hugepages/hugepages-2048kB/{name}_hugepages");
    let count = |name| host.value::<usize>(&file(name));
    let Some(reserved) = count("nr") else {
        let advice = "take a kernel with CONFIG_HUGETLBFS, or set huge_pages to false";
        return Finding::warn("the kernel shows no pages of 2 MiB", advice);
    };
    let free = count("free").unwrap_or(0).saturating_sub(count("resv").unwrap_or(0));
    let each: usize = patient.buffers().iter().map(|len| len.div_ceil(HUGE_PAGE)).sum();
    let needed = each * patient.polling.len();
    let found = format!("{free} pages of 2 MiB are free, and each polling worker takes {each}");
    if free < needed {
        // The sysctl counts pages of the default size.
        let is_default = host.field("/proc/meminfo", "Hugepagesize").as_deref() == Some("2048 kB");
        let file = if is_default { "/proc/sys/vm/nr_hugepages".into() } else { file("nr") };
        let change = Change::new(file, reserved, reserved.saturating_add(needed - free));
        return Finding::changing(found, vec![change], "");
    }
    match patient.try_mapping(each * HUGE_PAGE, MemoryOptions { huge_pages: true, lock: false }) {
        Some(Ok(region)) if region.is_huge() => Finding::ok(format!("{found}; mapping them works")),
        Some(_) => Finding::warn(
            format!("{found}, but this process could not map them"),
            "raise its control group's hugetlb limit, or reserve the pages on its NUMA node",
        ),
        None => Finding::ok(found),
    }
}

pub fn locked(patient @ Patient { host, settings, .. }: &Patient) -> Finding {
    const RAISE: &str = "raise it with `ulimit -l unlimited`; for good, put `* - memlock unlimited` \
                         in /etc/security/limits.conf, or LimitMEMLOCK=infinity in the systemd unit \
                         (docker: --ulimit memlock=-1)";
    let Some(limits) = host.field("/proc/self/limits", "Max locked memory") else {
        return Finding::unknown("/proc shows no limits", "see `ulimit -l` in the job's shell");
    };
    let limit = limits.split_whitespace().next().and_then(|soft| soft.parse::<usize>().ok());
    let buffers = patient.buffers();
    let (pool, receives) = (buffers[0], &buffers[1..]);
    // Each port registers the send buffers anew.
    let needed = receives.iter().map(|len| pool + len).sum::<usize>().max(pool);
    let fits = limit.is_none_or(|limit| limit >= needed);
    let found = format!(
        "the limit is {}, and a worker locks {}",
        limit.map_or("unlimited".into(), format_size),
        mebibytes(needed as f64)
    );
    let is_needed = Values::of(settings).lock_memory || !receives.is_empty();
    let (found, shortfall) = match is_needed {
        true => (found, Status::Fail),
        false => (format!("{found} if it uses verbs or lock_memory"), Status::Warn),
    };
    match patient.try_mapping(needed, MemoryOptions { huge_pages: false, lock: true }) {
        Some(Ok(_)) if fits => Finding::ok(format!("{found}; locking that much works")),
        Some(Ok(_)) => Finding::warn(format!("{found}; only a privileged process can"), RAISE),
        Some(Err(error)) if fits => {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), |it| it.to_string());
            let advice = "allow mlock in the seccomp profile, and check the job's memory limit";
            Finding::new(shortfall, format!("{found}, but locking fails: {cause}"), advice)
        }
        Some(Err(_)) => Finding::new(shortfall, format!("{found}; locking that much fails"), RAISE),
        None if fits => Finding::ok(found),
        None => Finding::new(shortfall, found, RAISE),
    }
}

pub fn socket_buffers(Patient { host, settings, .. }: &Patient) -> Finding {
    let wanted = Values::of(settings).socket_buffer;
    let files = ["rmem_max", "wmem_max"].map(|name| format!("/proc/sys/net/core/{name}"));
    let limits = files.each_ref().map(|file| host.value::<usize>(file));
    let granted = match limits {
        _ if host.is_live() => ask_for(wanted).map_err(|error| format!("no UDP socket: {error}")),
        [Some(receive), Some(send)] => Ok([receive.min(wanted), send.min(wanted)]),
        _ => Err("net.core.rmem_max and wmem_max are not recorded".into()),
    };
    let granted = match granted {
        Ok(granted) => granted,
        Err(reason) => return Finding::unknown(reason, "see `sysctl net.core.rmem_max`"),
    };
    let ([receive, send], asked) = (granted.map(format_size), format_size(wanted));
    let found = format!("of {asked}, a socket gets {receive} to receive and {send} to send");
    // A network namespace may hide the limits, but what was granted is the limit.
    let short = files.into_iter().zip(granted).filter(|&(_, limit)| limit < wanted);
    let changes: Vec<_> = short.map(|(file, limit)| Change::new(file, limit, wanted)).collect();
    if changes.is_empty() { Finding::ok(found) } else { Finding::changing(found, changes, "") }
}

fn ask_for(len: usize) -> rustix::io::Result<[usize; 2]> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sockopt::set_socket_recv_buffer_size(&socket, len)?;
    sockopt::set_socket_send_buffer_size(&socket, len)?;
    // The kernel doubles what it grants, to pay for its bookkeeping.
    let receive = sockopt::socket_recv_buffer_size(&socket)?;
    Ok([receive / 2, sockopt::socket_send_buffer_size(&socket)? / 2])
}
