//! Packets are encrypted as the protocol's page says, whichever variant their sender's CPU prefers.

use aegis::aegis128l::Aegis128L;
use aegis::aegis128x2::Aegis128X2;
use aegis::aegis128x4::Aegis128X4;
use spinwire_dataplane::wire::{Flags, Form, HEADER, Key, Kind, TAG};

const KEY: Key = Key(*b"sixteen bytes...");
const NUMBER: u64 = 0x8000_0001_0000_0002;

/// Each kind of packet at lengths around the thresholds, with the bytes that stay in the clear.
fn packets() -> impl Iterator<Item = (Vec<u8>, usize)> {
    let kinds =
        [(Form::Main, Kind::CHUNK, 0), (Form::Side, Kind::DONE, 8), (Form::Side, Kind::CHUNK, 24)];
    kinds.into_iter().flat_map(|(form, kind, clear)| {
        [24, 248, 256, 1016, 1024, 1048, 4056].map(|len| {
            let mut packet: Vec<u8> = (0..HEADER + len).map(|at| (at % 251) as u8).collect();
            (packet[0], packet[1], packet[HEADER]) = (form as u8 | Form::ENCRYPTED, 0, kind);
            (packet, HEADER + clear)
        })
    })
}

fn as_documented(packet: &[u8], clear: usize, is_wide: bool) -> Vec<u8> {
    let (mut header, body) = (packet[..clear].to_vec(), &packet[clear..]);
    header[1] |= if is_wide { Flags::WIDE } else { 0 };
    let nonce = |last: u128| (u128::from(NUMBER) | last << 120).to_le_bytes();
    let (body, tag): (_, [u8; TAG]) = match body.len() {
        _ if is_wide => Aegis128X4::new(&KEY.0, &nonce(3)).encrypt(body, &header),
        ..1024 => Aegis128L::new(&KEY.0, &nonce(0)).encrypt(body, &header),
        _ => Aegis128X2::new(&KEY.0, &nonce(1)).encrypt(body, &header),
    };
    [&header[..], &body, &tag].concat()
}

#[test]
fn sealing_in_place_and_from_a_source_give_the_documented_bytes() {
    for (packet, clear) in packets() {
        let mut in_place = [&packet[..], &[0; TAG]].concat();
        let mut from_source = in_place.clone();
        from_source[clear..].fill(0xee);
        KEY.seal_packet(NUMBER.into(), &mut in_place, None);
        KEY.seal_packet(NUMBER.into(), &mut from_source, Some(&packet[clear..]));
        assert_eq!(in_place, as_documented(&packet, clear, in_place[1] & Flags::WIDE != 0));
        assert_eq!(from_source, in_place);
    }
}

#[test]
fn either_width_opens_and_no_bit_in_the_clear_can_change() {
    for ((packet, clear), is_wide) in packets().flat_map(|it| [(it.clone(), false), (it, true)]) {
        let mut sealed = as_documented(&packet, clear, is_wide);
        for bit in 0..8 * clear {
            let mut altered = sealed.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert!(!KEY.open_packet(NUMBER.into(), &mut altered), "bit {bit}");
        }
        for len in 0..clear + TAG {
            assert!(!KEY.open_packet(NUMBER.into(), &mut sealed[..len].to_vec()), "{len} bytes");
        }
        assert!(KEY.open_packet(NUMBER.into(), &mut sealed));
        assert_eq!(sealed[2..packet.len()], packet[2..]);
    }
}
