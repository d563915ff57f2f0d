//! A capture file block by block, and where in each frame our bytes would be.

use std::io::Read;

use anyhow::{Result, anyhow, bail};
use etherparse::{EtherType, LaxSlicedPacket, TransportSlice};
use pcap_parser::traits::{PcapNGPacketBlock, PcapReaderIterator};
use pcap_parser::{Block, Linktype, PcapBlockOwned, PcapError};

const ROCE_PORT: u16 = 4791;

pub struct Capture {
    reader: Box<dyn PcapReaderIterator + Send>,
    /// Of each interface of this section.
    links: Vec<Linktype>,
    frames: u64,
    is_pcapng: bool,
}

impl Capture {
    pub fn new(file: impl Read + Send + 'static, longest_block: usize) -> Result<Self> {
        let reader = pcap_parser::create_reader(longest_block, file).map_err(|_| {
            anyhow!("it is neither pcap nor pcapng; `editcap` converts other forms, and unpacks")
        })?;
        Ok(Self { reader, links: Vec::new(), frames: 0, is_pcapng: false })
    }

    /// The bytes of the next block. If it has a payload of UDP or RoCE, `edit` has had that, and whether
    /// all of it was captured.
    pub fn next_block(&mut self, edit: impl FnOnce(&mut [u8], bool)) -> Result<Option<Vec<u8>>> {
        let (len, payload) = loop {
            let next = if self.is_block_too_short() {
                Err(PcapError::ReadError)
            } else {
                self.reader.next()
            };
            match next {
                Ok((len, block)) => {
                    self.is_pcapng = matches!(block, PcapBlockOwned::NG(_));
                    let frame = frame_in(&block, &mut self.links);
                    self.frames += u64::from(frame.is_some());
                    let payload = frame.and_then(|(link, frame)| payload_of(link, frame));
                    break (len, payload.map(|(it, is_whole)| (it.as_ptr_range(), is_whole)));
                }
                Err(PcapError::Eof) => return Ok(None),
                Err(PcapError::Incomplete(_)) => {}
                Err(_) => bail!(
                    "it is cut short or damaged after frame {}; the output ends there",
                    self.frames
                ),
            }
            self.reader.refill().map_err(|error| anyhow!("{error}"))?;
        };
        let mut block = self.reader.data()[..len].to_vec();
        if let Some((span, is_whole)) = payload {
            let offset = |byte: *const u8| byte.addr() - self.reader.data().as_ptr().addr();
            edit(&mut block[offset(span.start)..offset(span.end)], is_whole);
        }
        self.reader.consume(len);
        Ok(Some(block))
    }

    /// The parser's arithmetic overflows on one of under 12 bytes. No sound block reads so in either order.
    fn is_block_too_short(&self) -> bool {
        let len = self.reader.data().get(4..8).filter(|_| self.is_pcapng);
        matches!(len, Some([..12, 0, 0, 0] | [0, 0, 0, ..12]))
    }
}

/// Keeps `links` current.
fn frame_in<'a>(
    block: &'a PcapBlockOwned<'_>,
    links: &mut Vec<Linktype>,
) -> Option<(Linktype, &'a [u8])> {
    match block {
        PcapBlockOwned::Legacy(packet) => return Some((*links.first()?, packet.data)),
        PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
            return Some((*links.get(packet.if_id as usize)?, packet.packet_data()));
        }
        PcapBlockOwned::LegacyHeader(header) => links.push(header.network),
        PcapBlockOwned::NG(Block::InterfaceDescription(it)) => links.push(it.linktype),
        PcapBlockOwned::NG(Block::SectionHeader(_)) => links.clear(),
        PcapBlockOwned::NG(_) => {}
    }
    None
}

fn payload_of(link: Linktype, frame: &[u8]) -> Option<(&[u8], bool)> {
    let after = |header: usize, type_at: usize| {
        let (header, rest) = frame.split_at_checked(header)?;
        let ether_type = EtherType(u16::from_be_bytes(*header[type_at..].first_chunk()?));
        Some(LaxSlicedPacket::from_ether_type(ether_type, rest))
    };
    let packet = match link {
        Linktype::ETHERNET => after(14, 12),
        Linktype::LINUX_SLL => after(16, 14),
        Linktype::LINUX_SLL2 => after(20, 0),
        Linktype::RAW | Linktype::IPV4 | Linktype::IPV6 => LaxSlicedPacket::from_ip(frame).ok(),
        _ => None,
    };
    let TransportSlice::Udp(udp) = packet?.transport? else { return None };
    let (payload, is_whole) = (udp.payload(), udp.slice().len() >= udp.length().into());
    if udp.destination_port() != ROCE_PORT {
        return Some((payload, is_whole));
    }
    // A datagram's two transport headers come first, and padding to a word and a CRC last.
    const UD_SEND_ONLY: u8 = 100;
    let &[UD_SEND_ONLY, flags, ..] = payload else { return None };
    let trailer = if is_whole { usize::from(flags >> 4 & 3) + 4 } else { 0 };
    Some((payload.get(20..payload.len().checked_sub(trailer)?)?, is_whole))
}
