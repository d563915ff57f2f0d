//! The settings of an adapter and its ports.

use super::Error;
use crate::base::MemoryOptions;

#[derive(Clone, Debug)]
pub struct Options {
    /// The partition, by value. Without one, the first of which the port is a full member.
    pub pkey: Option<u16>,
    pub qkey: u32,
    /// Without one, the most routable entry.
    pub gid_index: Option<u8>,
    /// Sending queue pairs a port. Each destination keeps to one.
    pub send_queues: usize,
    /// Sends in flight on each sending queue pair.
    pub send_depth: usize,
    /// Receive buffers a port.
    pub receive_depth: usize,
    /// The longest datagram to copy into the send queue, if the device allows it.
    pub inline: usize,
    /// Whether to use thread domains and extended completion queues where the provider has them.
    pub extensions: bool,
    /// Whether to write the queues of an mlx5 device directly.
    pub direct: bool,
    /// Whether to note when each datagram arrives, if the device can.
    pub timestamps: bool,
    pub memory: MemoryOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pkey: None,
            qkey: 0x5350_494e,
            gid_index: None,
            send_queues: 1,
            send_depth: 256,
            receive_depth: 1024,
            // With its headers, this fills the 256 bytes that ConnectX takes in one write.
            inline: 188,
            extensions: true,
            direct: true,
            timestamps: false,
            memory: MemoryOptions { huge_pages: true, lock: false },
        }
    }
}

impl Options {
    const MAX_SEND_QUEUES: usize = 64;

    /// `max_depth` is the device's limit.
    pub(super) fn check(&self, place: &str, max_depth: usize) -> Result<(), Error> {
        if self.qkey >> 31 != 0 {
            return Err(Error::Setting(format!(
                "Q_Key {:#x} is reserved for privileged use; choose one below 0x80000000",
                self.qkey
            )));
        }
        for (what, value, range) in [
            ("number of send queues", self.send_queues, 1..=Self::MAX_SEND_QUEUES),
            ("send depth", self.send_depth, 32..=max_depth),
            ("receive depth", self.receive_depth, 64..=max_depth),
        ] {
            if !range.contains(&value) {
                let (least, most) = range.into_inner();
                return Err(Error::Setting(format!(
                    "{place}: the {what} is {value}; choose from {least} to {most}"
                )));
            }
        }
        Ok(())
    }
}
