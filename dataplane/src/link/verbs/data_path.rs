//! Whether a port's datagrams take the direct mlx5 path, and the self-test that decides it.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::{Adapter, Options, Path};
use crate::base::{Counters, MemoryOptions, Pool};
use crate::link::Destination;

/// The self-test's datagrams are in turn inline, short, and read by the adapter. The last is signalled.
const LENGTHS: [usize; 3] = [187, 57, 251];
const DATAGRAMS: usize = 16;
/// It waits in steps, so that a pause of the whole process does not count.
const STEP: Duration = Duration::from_micros(500);
const STEPS: usize = 4000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DataPath {
    /// We write and read the queues of an mlx5 device ourselves.
    Mlx5,
    /// On an mlx5 device, with the reason.
    Libibverbs(Option<String>),
}

impl fmt::Display for DataPath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(if *self == Self::Mlx5 { "mlx5" } else { "libibverbs" })
    }
}

impl DataPath {
    fn instead_of_direct(reason: impl ToString) -> Self {
        Self::Libibverbs(Some(reason.to_string()))
    }

    /// From its adapter's choice, and whether its receiving and sending halves are direct.
    pub(super) fn of_port(chosen: Option<&Self>, is_direct: [bool; 2]) -> Self {
        match (chosen, is_direct) {
            (Some(chosen @ Self::Libibverbs(_)), _) => chosen.clone(),
            (_, [true, true]) => Self::Mlx5,
            (_, [true, false]) => Self::instead_of_direct(
                "a send queue got no doorbell register of its own; lower send_queues",
            ),
            (_, [false, _]) => Self::instead_of_direct(
                "its queues are not in the usual format; unset MLX5_CQE_SIZE and MLX5_QP_SIGNATURE",
            ),
        }
    }

    /// For an mlx5 device.
    pub(super) fn choose(adapter: &Arc<Adapter>, options: &Options) -> Self {
        if !options.direct {
            return Self::instead_of_direct("mlx5_direct is false");
        }
        self_test(adapter, options).unwrap_or_else(|error| {
            Self::instead_of_direct(format!("the self-test of the direct path failed: {error}"))
        })
    }
}

/// Has a small port send to itself in each way, and wake its watcher.
fn self_test(
    adapter: &Arc<Adapter>,
    options: &Options,
) -> Result<DataPath, Box<dyn std::error::Error>> {
    let (memory, depth) = (MemoryOptions::default(), 2 * DATAGRAMS);
    let small = Options {
        send_queues: 1,
        send_depth: depth,
        receive_depth: depth,
        memory,
        ..options.clone()
    };
    let mut pool = Pool::new(DATAGRAMS, memory)?;
    let (mut port, handle) = adapter.open_port_with(&small, &pool, Counters::default())?;
    if handle.data_path != DataPath::Mlx5 {
        return Ok(handle.data_path);
    }
    let to = Destination::Verbs(adapter.resolve(&handle.endpoint(), Path::default())?);
    let datagram = |number: usize| (0..LENGTHS[number % 3]).map(|at| (at + number) as u8).collect();
    let sent: Vec<Vec<u8>> = (0..DATAGRAMS).map(datagram).collect();
    port.receiver.arm();
    for datagram in &sent {
        let packet = pool.take().expect("there is one for each");
        pool.bytes_mut(packet)[..datagram.len()].copy_from_slice(datagram);
        port.transmitter.send(&to, packet, datagram.len(), &mut pool);
        pool.release(packet);
    }
    let (mut arrived, mut problem) = (Vec::new(), "");
    for _ in 0..STEPS {
        port.receiver.receive(|datagram| arrived.push(datagram.to_vec()));
        port.transmitter.reap_now(&mut pool);
        problem = match () {
            _ if arrived.len() < DATAGRAMS => "did not arrive",
            _ if arrived != sent => return Err("datagrams to itself arrived damaged".into()),
            _ if pool.available() < DATAGRAMS => "did not complete",
            _ if !is_readable(&handle) => "raised no event",
            _ => return Ok(DataPath::Mlx5),
        };
        std::thread::sleep(STEP);
    }
    Err(format!("datagrams to itself {problem}").into())
}

fn is_readable(descriptor: impl AsFd) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
