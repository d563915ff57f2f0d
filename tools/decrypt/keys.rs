//! The keys of a key log, and the datagrams that they open.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use hex::FromHex;
use itertools::Itertools;
use serde::Serialize;
use spinwire_control::ControlMessage;
use spinwire_dataplane::base::MAX_PACKET;
use spinwire_dataplane::wire::{ConnectionId, Form, HEADER, Header, Key, MAIN_WINDOW, TAG, group};

use super::chain::Chain;

/// What an encrypted datagram shows of its key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum KeyId {
    Control(u64),
    Data(u64),
    Feed(u64),
}

impl KeyId {
    /// Nothing unless `bytes` start as an encrypted datagram of ours does.
    fn of(bytes: &[u8]) -> Option<Self> {
        if let Some(message) = ControlMessage::parse(bytes) {
            return (!message.is_refusal()).then_some(Self::Control(message.header.connection));
        }
        let header = Header::of(bytes)?;
        let is_data = Form::is_known((header.form & !Form::KEY_PHASE) ^ Form::ENCRYPTED)
            && (1..=MAIN_WINDOW).contains(&header.credit.get().into());
        if is_data {
            return Some(Self::Data(header.id().0));
        }
        // No stream has come as far as the top byte of its position.
        let (header, _) = group::Header::parse(bytes)?;
        let is_feed =
            (1..=group::Kind::KEEPALIVE).contains(&header.kind()) && header.position < 1 << 56;
        is_feed.then_some(Self::Feed(header.epoch()))
    }
}

/// Counts of datagrams.
#[derive(Default, Serialize)]
pub struct Tally {
    pub decrypted: u64,
    pub no_key: u64,
    pub cut_short: u64,
    pub wrong_tag: u64,
}

impl Tally {
    pub fn left(&self) -> u64 {
        self.no_key + self.cut_short + self.wrong_tag
    }
}

#[derive(Default)]
pub struct Keys {
    /// Control messages and feeds have several. The one that fitted last comes first.
    logged: HashMap<KeyId, Vec<Key>>,
    chains: HashMap<u64, Chain>,
    pub tally: Tally,
}

impl Keys {
    pub fn read(&mut self, log: impl Read) -> Result<()> {
        let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(log);
        for (line, number) in BufReader::new(text).split(b'\n').zip(1..) {
            let line = String::from_utf8_lossy(&line?).trim().to_ascii_uppercase();
            if !line.is_empty() && !line.starts_with('#') {
                let (id, key) = parse(&line).with_context(|| {
                    format!(
                        "line {number} is no line of a key log; give the file that key_log names"
                    )
                })?;
                self.logged.entry(id).or_default().push(key);
            }
        }
        Ok(())
    }

    /// Offload may have left a burst as one `payload`. All its datagrams but the last are equally long.
    pub fn decrypt(&mut self, payload: &mut [u8], is_whole: bool) {
        let Some(first) = KeyId::of(payload) else { return };
        let starts_another = |&at: &usize| {
            KeyId::of(&payload[at..]).is_some_and(|id| id == first || self.logged.contains_key(&id))
        };
        let second = (HEADER + TAG..payload.len().min(MAX_PACKET + 1)).find(starts_another);
        let len = second.unwrap_or(payload.len());
        let count = payload.len().div_ceil(len);
        for (datagram, place) in payload.chunks_mut(len).zip(1..) {
            if !is_whole && place == count {
                self.tally.cut_short += 1;
            } else if let Some(id) = KeyId::of(datagram) {
                self.open(id, datagram);
            }
        }
    }

    fn open(&mut self, id: KeyId, datagram: &mut [u8]) {
        if datagram.ends_with(&[0; TAG]) {
            return self.tally.decrypted += 1;
        }
        if matches!(id, KeyId::Feed(_))
            && group::Header::parse(datagram).is_some_and(|(header, _)| header.is_clear())
        {
            return;
        }
        let Some(keys) = self.logged.get_mut(&id) else { return self.tally.no_key += 1 };
        let clear = match id {
            KeyId::Control(_) => {
                try_each(keys, |key| Some(ControlMessage::parse(datagram)?.decrypt(key)?.0))
            }
            KeyId::Feed(_) => try_each(keys, |key| {
                let mut copy = datagram.to_vec();
                group::decrypt(key, &mut copy).then_some(copy)
            }),
            KeyId::Data(id) => {
                let start = || Chain::new(ConnectionId(id), keys[0]);
                self.chains.entry(id).or_insert_with(start).open(datagram)
            }
        };
        let Some(clear) = clear else { return self.tally.wrong_tag += 1 };
        let (body, tag) = datagram.split_at_mut(clear.len() - TAG);
        body.copy_from_slice(&clear[..body.len()]);
        tag.fill(0);
        self.tally.decrypted += 1;
    }
}

fn try_each(keys: &mut [Key], open: impl Fn(&Key) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    let (place, clear) = keys.iter().enumerate().find_map(|(at, key)| Some((at, open(key)?)))?;
    keys[..=place].rotate_right(1);
    Some(clear)
}

fn parse(line: &str) -> Option<(KeyId, Key)> {
    let (kind, id, key) = line.split_whitespace().collect_tuple()?;
    let kind = match kind {
        "CONTROL" => KeyId::Control,
        "DATA" => KeyId::Data,
        "FEED" => KeyId::Feed,
        _ => return None,
    };
    Some((kind(u64::from_str_radix(id, 16).ok()?), Key(FromHex::from_hex(key).ok()?)))
}
