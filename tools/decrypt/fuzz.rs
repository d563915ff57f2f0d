//! The fuzz target of this command, which `fuzz/captures.rs` also uses.

use std::io::Cursor;

use spinwire_dataplane::wire::{Form, HEADER, Header, Key, TAG};
use zerocopy::{FromZeros, IntoBytes};

use super::capture::Capture;
use super::keys::Keys;

const KEY: Key = Key([7; 16]);

fn datagram() -> Vec<u8> {
    let form = Form::Main as u8 | Form::ENCRYPTED;
    let header = Header { form, connection: 1.into(), credit: 1.into(), ..Header::new_zeroed() };
    let mut datagram = [header.as_bytes(), b"the body", &[0; TAG]].concat();
    KEY.seal(0, &mut datagram, HEADER);
    datagram
}

/// Reads `bytes` as a key log, and as a capture, whose copy may differ only where something was
/// decrypted. Gives how many datagrams were.
pub fn decrypt(bytes: &[u8]) -> u64 {
    let _ = Keys::default().read(bytes);
    let mut keys = Keys::default();
    let log = ["CONTROL", "DATA", "FEED"].map(|kind| format!("{kind} 1 {}\n", hex::encode(KEY.0)));
    keys.read(log.concat().as_bytes()).expect("a sound log");
    // The search for a connection's first datagram may take seconds.
    keys.decrypt(&mut datagram(), true);
    assert_eq!(std::mem::take(&mut keys.tally.decrypted), 1);

    let Ok(mut capture) = Capture::new(Cursor::new(bytes.to_vec()), 2048) else { return 0 };
    let mut rest = bytes;
    loop {
        let before = keys.tally.decrypted;
        match capture.next_block(|payload, is_whole| keys.decrypt(payload, is_whole)) {
            Ok(Some(block)) => {
                let original = rest.split_off(..block.len()).expect("no more than there is");
                assert!(!block.is_empty() && (block == original || keys.tally.decrypted > before));
            }
            Ok(None) => break assert!(rest.is_empty(), "the end is lost without a word"),
            Err(_) => break,
        }
    }
    keys.tally.decrypted
}

#[test]
fn garbled_captures_are_copied_or_refused() {
    let mut frame = Vec::new();
    let headers = etherparse::PacketBuilder::ethernet2([0; 6], [0; 6]).ipv4([1; 4], [2; 4], 64);
    headers.udp(7400, 7401).write(&mut frame, &datagram().repeat(2)).unwrap();
    let (len, padded) = (frame.len() as u32, frame.len().next_multiple_of(4));
    let pcap = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 65_535, 1, 0, 0, len, len];
    let pcap = [pcap.as_bytes(), &frame].concat();
    frame.resize(padded, 0);
    let block_len = 32 + padded as u32;
    let start = [0x0a0d_0d0a_u32, 28, 0x1a2b_3c4d, 1, !0, !0, 28, 1, 20, 1, 0, 20];
    let packet = [6, block_len, 0, 0, 0, len, len];
    let pcapng = [start.as_bytes(), packet.as_bytes(), &frame, block_len.as_bytes()].concat();

    assert_eq!(decrypt([&start[..], &[0x8000_0001, 11, 0, 0]].concat().as_bytes()), 0);

    let mut random = fastrand::Rng::with_seed(1);
    for sound in [pcap, pcapng] {
        assert_eq!(decrypt(&sound), 2);
        for _ in 0..200 {
            let mut garbled = sound.clone();
            (0..2).for_each(|_| garbled[random.usize(..sound.len())] = random.u8(..));
            decrypt(&garbled);
            decrypt(&garbled[..random.usize(..sound.len())]);
        }
    }
}
