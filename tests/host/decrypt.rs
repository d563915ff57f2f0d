//! `spinwire decrypt` on made-up captures. `tests/namespaces` has it on live traffic.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::MetadataExt;

use itertools::Itertools;
use serde_json::{Value, json};
use spinwire_dataplane::wire::{Form, HEADER, Header, Key, TAG};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::dissector::{header, pcap};
use crate::support::command::{Ended, listen, program, run, spinwire, start};
use crate::support::{PATIENCE, pattern};

const KEY: Key = Key(*b"sixteen of these");
/// An initiator's and a responder's.
const IDS: [u64; 2] = [0x8123_4567_8900_0001, 0x0fff_ffff_f000_0002];

fn log() -> String {
    IDS.map(|id| format!("DATA {id:016x} {}\n", hex::encode(KEY.0))).concat()
}

/// A datagram as it is sent, and as it is to be decrypted.
fn datagram(id: u64, renewals: usize, number: u64, len: usize) -> [Vec<u8>; 2] {
    let header = Header {
        form: Form::Main as u8 | Form::ENCRYPTED | (Form::KEY_PHASE * (renewals % 2) as u8),
        connection: id.into(),
        packet_number: (number as u32).into(),
        ..header(Form::Main)
    };
    let clear = [header.as_bytes(), &pattern(renewals, len), &[0; TAG]].concat();
    let (key, mut sealed) = ((0..renewals).fold(KEY, |key, _| key.next()), clear.clone());
    key.seal((number | u64::from(id == IDS[0]) << 63).into(), &mut sealed, HEADER);
    [sealed, clear]
}

fn sides(datagrams: &[[Vec<u8>; 2]]) -> [Vec<Vec<u8>>; 2] {
    [0, 1].map(|side| datagrams.iter().map(|it| it[side].clone()).collect())
}

struct Folder(TempDir);

impl Folder {
    fn with(capture: &[u8], log: impl AsRef<[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("in"), capture).unwrap();
        fs::write(folder.path().join("log"), log).unwrap();
        Self(folder)
    }

    fn decrypt(&self) -> Ended {
        run(spinwire("decrypt in --key-log log -o out --json").current_dir(&self.0))
    }

    fn out(&self) -> Vec<u8> {
        fs::read(self.0.path().join("out")).unwrap()
    }
}

#[test]
fn a_capture_that_begins_late_is_followed_through_renewals_wraps_gaps_and_bursts() {
    let late = (20 << 32) - 2;
    let places = [(5001, 0), (5001, 1), (5002, 3), (5001, 2), (5003, 4), (5500, 2 << 32)];
    let mut datagrams = (places.into_iter().cartesian_product(IDS))
        .map(|((renewals, step), id)| datagram(id, renewals, late + step, 64))
        .collect_vec();
    let burst = [(0, 1400), (1, 1400), (0, 1400), (0, 8)]
        .map(|(end, len)| datagram(IDS[end], 5500, late + (2 << 32) + 1, len));
    datagrams.extend([sides(&burst).map(|it| it.concat()), [(); 2].map(|()| b"not ours".into())]);
    let [sealed, clear] = sides(&datagrams).map(|it| pcap(&it, usize::MAX));
    let folder = Folder::with(&sealed, log());
    assert_eq!(folder.decrypt().json()["decrypted"], 16);
    assert!(folder.out() == clear);
    assert_eq!(fs::metadata(folder.0.path().join("out")).unwrap().mode() & 0o777, 0o600);
    folder.decrypt().assert_fails(2, "a new name");
}

#[test]
fn what_cannot_be_decrypted_is_counted_by_cause_and_left_as_it_was() {
    let [first, mut damaged, long, last] =
        [8, 8, 200, 8].map(|len| datagram(IDS[0], 0, 0x2345_6790, len));
    damaged[0][HEADER] ^= 1;
    let left = [&damaged, &long, &datagram(77, 0, 1, 8)].map(|it| [(); 2].map(|()| it[0].clone()));
    let [sealed, clear] = sides(&[&[first], &left[..], &[last]].concat()).map(|it| pcap(&it, 100));
    let folder = Folder::with(&sealed, log());
    let ended = folder.decrypt();
    let tally: Value = serde_json::from_slice(&ended.output).unwrap();
    assert_eq!(tally, json!({"decrypted": 2, "no_key": 1, "cut_short": 1, "wrong_tag": 1}));
    assert!(ended.code == Some(1) && folder.out() == clear);
}

#[test]
fn a_log_reads_as_an_editor_saved_it_and_bad_files_are_named() {
    let datagrams = [1, 2].map(|number| datagram(IDS[1], 0, 0xffff_fff0 + number, 8));
    let [sealed, clear] = sides(&datagrams).map(|it| pcap(&it, usize::MAX));
    let edited = format!("\u{feff}# of Monday\n\n{}", log().to_lowercase()).replace('\n', " \r\n");
    let folder = Folder::with(&sealed, edited.encode_utf16().collect_vec().as_bytes());
    assert!(folder.decrypt().code == Some(0) && folder.out() == clear);

    Folder::with(&sealed, &log()[..100]).decrypt().assert_fails(2, "log: line 2 is no line");
    Folder::with(log().as_bytes(), log()).decrypt().assert_fails(2, "neither pcap nor pcapng");
    let folder = Folder::with(&sealed[..sealed.len() - 1], log());
    folder.decrypt().assert_fails(2, "after frame 1;");
    assert!(folder.out() == pcap(&[datagrams[0][1].clone()], usize::MAX));

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        let mut garbled = sealed.clone();
        (0..3).for_each(|_| garbled[random.usize(20..sealed.len())] = random.u8(..));
        let ended = Folder::with(&garbled, "").decrypt();
        assert!(matches!(ended.code, Some(0..=2)), "{}", ended.errors);
    }
}

#[test]
fn either_ends_log_opens_a_handshake_that_fails_and_repeats_add_no_line() {
    let folder = tempfile::tempdir().unwrap();
    let logs = ["caller", "listener"].map(|name| folder.path().join(name));
    let relay = UdpSocket::bind("127.0.0.1:0").unwrap();
    relay.set_read_timeout(Some(PATIENCE)).unwrap();
    let receive = || {
        let mut buffer = [0; 1500];
        relay.recv_from(&mut buffer).map(|(len, from)| (buffer[..len].to_vec(), from)).unwrap()
    };
    let (_listener, address) = listen(spinwire("pipe").env("SPINWIRE_KEY_LOG", &logs[1]));
    let dial = format!("pipe --connect {}", relay.local_addr().unwrap());
    let _caller = start(spinwire(&dial).env("SPINWIRE_KEY_LOG", &logs[0]));
    // Hellos pass, and their answers do not.
    let (mut datagrams, mut answers) = (Vec::new(), 0);
    while answers < 2 {
        let (datagram, from) = receive();
        match from.to_string() == address {
            true => answers += 1,
            false => _ = relay.send_to(&datagram, &address).unwrap(),
        }
        datagrams.push(datagram);
    }
    for log in logs.map(|log| fs::read_to_string(log).unwrap()) {
        let tally = Folder::with(&pcap(&datagrams, usize::MAX), &log).decrypt().json();
        assert!(tally["decrypted"] == datagrams.len() && log.lines().count() == 1, "{tally}");
    }
}

#[test]
#[ignore = "needs editcap: tests/lab/run"]
fn pcapng_keeps_its_form_and_its_comments() {
    let datagram = datagram(IDS[0], 0, 0x2345_6790, 8);
    let [sealed, clear] = datagram.map(|datagram| {
        let folder = Folder::with(&pcap(&[datagram], usize::MAX), "");
        let mut editcap = program("editcap");
        run(editcap.args(["-F", "pcapng", "-a", "1:odd", "in", "out"]).current_dir(&folder.0))
            .bytes();
        folder.out()
    });
    let folder = Folder::with(&sealed, log());
    assert!(folder.decrypt().json()["decrypted"] == 1 && folder.out() == clear);
}
