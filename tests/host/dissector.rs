//! The dissector against the formats in the code, and on a recording of RoCE. `tests/namespaces`
//! has it on live traffic.

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use itertools::Itertools;
use spinwire_dataplane::wire::group::{self, Admission, Beacon, Certificate, Hole, Report};
use spinwire_dataplane::wire::journal::{self, Fetch};
use spinwire_dataplane::wire::*;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::support::pattern;
use crate::tshark::{Packet, decrypted, dissect};

/// The code's name for a field and the protocol's, where they differ.
const RENAMED: [(&str, &str); 8] = [
    ("len", "length"),
    ("tag", "unused"),
    ("immediate", "sent_at"),
    ("words", "summary"),
    ("words", "paused_0"),
    ("words", "paused_64"),
    ("words", "paused_128"),
    ("words", "paused_192"),
];

fn checkout(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A capture of UDP datagrams, of each of which it has at most `snap` bytes.
pub fn pcap(datagrams: &[Vec<u8>], snap: usize) -> Vec<u8> {
    const RAW_IPV4: u32 = 228;
    let mut pcap = [0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 65_535, RAW_IPV4].as_bytes().to_vec();
    for datagram in datagrams {
        let (len, kept) = (datagram.len() as u16, &datagram[..snap.min(datagram.len())]);
        pcap.extend([0, 0, 28 + kept.len() as u32, 28 + u32::from(len)].as_bytes());
        let headers =
            [0x4500, 28 + len, 0, 0, 0x4011, 0, 0x7f00, 1, 0x7f00, 1, 7400, 7401, 8 + len, 0];
        pcap.extend(headers.map(u16::to_be).as_bytes());
        pcap.extend(kept);
    }
    pcap
}

fn dissect_datagrams(datagrams: &[Vec<u8>], snap: usize) -> Vec<Packet> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, pcap(datagrams, snap)).unwrap();
    dissect(file.path())
}

/// A `T` of which every byte differs, and how it prints.
fn sample<T: FromBytes + Debug>() -> (Vec<u8>, String) {
    let bytes = pattern(3, size_of::<T>());
    let printed = format!("{:?}", T::read_from_bytes(&bytes).unwrap());
    (bytes, printed)
}

pub fn header(form: Form) -> Header {
    let header = Header::read_from_bytes(&sample::<Header>().0).unwrap();
    Header { form: form as u8, flags: Flags::PING | 7, credit: 300.into(), ..header }
}

fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    let mut record = vec![0; RecordHeader::size_for(body.len())];
    Record::lay_out(&mut record, kind, 5, body.len()).copy_from_slice(body);
    record
}

/// Holds the fields of `packet` from `first` on to those of a struct, as `Debug` printed it.
#[track_caller]
fn assert_shows(packet: &Packet, first: usize, printed: &str) {
    let (mut name, mut expected) = ("", Vec::new());
    for word in printed.split([' ', ',', '(', ')', '[', ']']) {
        name = word.strip_suffix(':').unwrap_or(name);
        expected.extend(word.parse::<u64>().map(|value| (name, value)));
    }
    let fields = packet.fields.iter().filter(|(name, _)| !name.contains("flags.")).skip(first);
    let shown = fields.flat_map(|(name, text)| {
        let radix = if text.contains([':', 'x']) { 16 } else { 10 };
        let values = text.trim_start_matches("0x").split(':');
        values.map(move |value| (name, u64::from_str_radix(value, radix).ok()))
    });
    let shown = shown.take(expected.len()).collect_vec();
    assert_eq!(shown.len(), expected.len(), "{packet:?}");
    for ((ours, value), (theirs, shown)) in expected.into_iter().zip(shown) {
        let theirs = theirs.rsplit('.').next().unwrap();
        let is_same = theirs.ends_with(ours) || RENAMED.contains(&(ours, theirs));
        assert!(is_same && shown == Some(value), "{ours} is {value}, but {theirs} is {shown:?}");
    }
}

fn bodies() -> Vec<(u8, (Vec<u8>, String))> {
    vec![
        (Kind::TAGGED, sample::<TagHeader>()),
        (Kind::ACTIVE_REQUEST, sample::<RequestToSend>()),
        (Kind::TAGGED_REQUEST, sample::<RequestToSend>()),
        (Kind::CLEAR_TO_SEND, sample::<ClearToSend>()),
        (Kind::DONE, sample::<Done>()),
        (Kind::CHUNK, sample::<ChunkHeader>()),
        (Kind::READ_OPEN, sample::<PairTerms>()),
        (Kind::READ_ACCEPT, sample::<PairTerms>()),
        (Kind::READ_CLOSE, sample::<PairEnd>()),
        (Kind::READ_REFUSE, sample::<PairEnd>()),
        (Kind::READ_REQUEST, sample::<PartRequest>()),
        (Kind::READ_KEY, sample::<PartKey>()),
        (Kind::SIGNALS, sample::<SignalRecord>()),
        (Kind::SHARED, sample::<SharedMessage>()),
        (Kind::NOTIFICATION, sample::<AccessNotification>()),
        (Kind::ACCESS, sample::<AccessHeader>()),
        (Kind::ACCESS_DENIAL, sample::<AccessDenial>()),
        (Kind::REGION_OFFER, sample::<FileOffer>()),
        (Kind::POOL_OFFER, sample::<FileOffer>()),
    ]
}

/// A datagram of each kind that a group has, and how its parts print.
fn group_datagrams() -> Vec<(Vec<u8>, String)> {
    let mut nameless = Report::read_from_bytes(&sample::<Report>().0).unwrap();
    nameless.name_len = 0;
    let report = (nameless.as_bytes().into(), format!("{nameless:?}"));
    let fetch = Fetch { address_len: 0, ..Fetch::read_from_bytes(&sample::<Fetch>().0).unwrap() };
    let fetch = (fetch.as_bytes().into(), format!("{fetch:?}"));
    let key_list = (group::write_key_list([7, 9].into_iter()), "key: 7 9".into());
    let (signature, printed) = sample::<group::Signature>();
    let signature = (signature, format!("signature: {printed}"));
    let kinds = [
        (group::Kind::DATA, vec![]),
        (group::Kind::REPAIR, vec![]),
        (group::Kind::BEACON, vec![key_list.clone(), sample::<Beacon>()]),
        (group::Kind::WELCOME, vec![sample::<Admission>()]),
        (group::Kind::REPORT, vec![report, sample::<Hole>(), sample::<Hole>()]),
        (group::Kind::CERTIFICATE, vec![signature, sample::<Certificate>(), sample::<Admission>()]),
        (group::Kind::CALL, vec![key_list]),
        (group::Kind::KEEPALIVE, vec![sample::<group::Keepalive>()]),
        (group::Kind::FETCH, vec![fetch, sample::<Hole>()]),
        (group::Kind::REPLAY, vec![sample::<journal::Piece>()]),
    ];
    let join = |(kind, parts): (u8, Vec<(Vec<u8>, String)>)| {
        let header = group::Header::new(kind, 0x0605_0403_0201, 4096);
        let header = group::Header { number: 5.into(), salt: 6.into(), key: 3.into(), ..header };
        let clear = group::Header { kind: kind | group::Kind::CLEAR, ..header };
        let (bytes, printed): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        (
            [clear.as_bytes(), &bytes.concat(), &[1; TAG]].concat(),
            format!("{header:?} {}", printed.join(" ")),
        )
    };
    kinds.into_iter().map(join).collect()
}

#[test]
#[ignore = "needs tshark: tests/lab/run"]
fn every_field_of_a_group_is_shown_as_the_code_reads_it_and_a_repair_is_a_resend() {
    let (datagrams, printed): (Vec<_>, Vec<_>) = group_datagrams().into_iter().unzip();
    let packets = dissect_datagrams(&datagrams, usize::MAX);
    packets.iter().zip_eq(printed).for_each(|(packet, printed)| assert_shows(packet, 0, &printed));
    assert_eq!(packets.iter().positions(|packet| packet.has("resend")).collect_vec(), [1]);
}

fn datagrams() -> Vec<Vec<u8>> {
    let packet = |record: Vec<u8>| [header(Form::Side).as_bytes(), &record, &[3, 0, 0, 0]].concat();
    bodies().iter().map(|(kind, (body, _))| packet(record(*kind, body))).collect()
}

#[test]
#[ignore = "needs tshark: tests/lab/run"]
fn every_field_is_shown_as_the_code_reads_it() {
    let packets = dissect_datagrams(&datagrams(), usize::MAX);
    for (packet, (kind, (_, printed))) in packets.iter().zip_eq(bodies()) {
        assert_shows(packet, 0, &format!("{:?}", header(Form::Side)));
        let label = packet
            .fields
            .iter()
            .filter(|it| !it.0.contains("flags."))
            .position(|it| it.0 == "record.label");
        assert_shows(packet, label.unwrap(), &format!("label: 5 {printed}"));
        assert_eq!(packet.get("record.kind"), Some(&*kind.to_string()));
        assert_eq!((packet.get("payload"), packet.get("checksum")), (None, Some("0x00000003")));
    }
}

#[test]
#[ignore = "needs tshark: tests/lab/run"]
fn an_encrypted_packet_shows_its_header_and_nothing_of_its_body() {
    let header = Header { form: Form::Main as u8 | Form::ENCRYPTED, ..header(Form::Main) };
    let record = record(Kind::TAGGED, &sample::<TagHeader>().0);
    let datagram = [header.as_bytes(), &record, &[7; TAG]].concat();
    let packets = dissect_datagrams(&[datagram.repeat(2)], usize::MAX);
    assert_eq!(packets.len(), 2);
    for packet in packets {
        assert_shows(&packet, 0, &format!("{header:?}"));
        assert_eq!(packet.get("tag"), Some(&*["07"; TAG].join(":")));
        assert!(packet.has("ciphertext") && !packet.has("record.kind") && packet.has("encrypted"));
    }
}

fn ack() -> Ack {
    Ack { flags: 0b1001.into(), ..Ack::read_from_bytes(&sample::<Ack>().0).unwrap() }
}

#[test]
#[ignore = "needs tshark: tests/lab/run"]
fn an_acknowledgement_is_shown_with_its_bitmap_and_a_burst_packet_by_packet() {
    let datagram = [header(Form::Ack).as_bytes(), ack().as_bytes(), &[5; SIDE_WINDOW / 8]].concat();
    let packets = dissect_datagrams(&[datagram.repeat(3)], usize::MAX);
    assert_eq!(packets.len(), 3);
    for packet in packets {
        assert_shows(&packet, 0, &format!("{:?} {:?}", header(Form::Ack), ack()));
        assert_eq!(packet.get("ack.side_bitmap"), Some(&*["05"; SIDE_WINDOW / 8].join(":")));
        assert_eq!((packet.get("ack.main_bitmap"), packet.get("rail")), (None, Some("7")));
    }
}

#[test]
#[ignore = "needs tshark: tests/lab/run"]
fn a_piece_of_a_datagram_is_shown_with_its_place() {
    let (header, ack) = (header(Form::Ack), Ack { flags: Ack::PIECE.into(), ..ack() });
    let (piece, printed) = sample::<Piece>();
    let datagram = [header.as_bytes(), ack.as_bytes(), &piece, &[5; 64]].concat();
    let packets = dissect_datagrams(&[datagram], usize::MAX);
    assert_shows(&packets[0], 0, &format!("{header:?} {ack:?} {printed}"));
}

#[test]
#[ignore = "needs tshark: tests/lab/run"]
fn packets_that_are_cut_short_or_garbled_raise_no_error_and_noise_is_left_alone() {
    let (mut random, sound) = (fastrand::Rng::with_seed(1), datagrams());
    assert_eq!(dissect_datagrams(&sound, HEADER + 10).len(), sound.len());
    let mut datagrams = (0..300)
        .map(|len| std::iter::repeat_with(|| random.u8(..)).take(len).collect())
        .collect_vec();
    datagrams.push(Header::new_zeroed().as_bytes().into());
    let noise = datagrams.len();
    let control =
        (0..10).map(|kind| [&b"SPWC"[..], &[1; 29], &[kind], &[9; 150]].concat()).collect_vec();
    let groups = group_datagrams().into_iter().map(|(datagram, _)| datagram);
    let decrypted = |datagram: &Vec<u8>| {
        let form = if datagram[0] == b'S' { b'S' } else { datagram[0] | Form::ENCRYPTED };
        [&[form], &datagram[1..], &[0; TAG]].concat()
    };
    let decrypted = sound.iter().chain(&control).map(decrypted).collect_vec();
    for mut datagram in
        sound.into_iter().chain(decrypted).chain(control).chain(groups).cycle().take(1200)
    {
        let (one, other) = (random.usize(..datagram.len()), random.usize(..2 * datagram.len()));
        datagram[one] = random.u8(..16);
        datagram.truncate(other);
        datagrams.push(datagram);
    }
    let packets = dissect_datagrams(&datagrams, 100);
    assert!(packets.len() > 100 && packets.iter().all(|packet| packet.frame > noise));
}

#[test]
#[ignore = "needs tshark: tests/lab/run"]
fn a_recording_of_roce_gives_back_its_bytes_and_marks_its_resends() {
    let recording = checkout("tests/host/roce.pcap");
    assert!(!String::from_utf8_lossy(&fs::read(&recording).unwrap()).contains("\n1000\n"));
    let packets = dissect(&decrypted(&recording, &checkout("tests/host/roce.keys")));
    let (again, fresh): (Vec<_>, Vec<_>) = packets.iter().partition(|packet| packet.has("resend"));
    assert!(!again.is_empty() && again.iter().all(|packet| packet.has("first_sent_in")));
    assert!(fresh.iter().all(|packet| !packet.has("first_sent_in") && !packet.has("unreadable")));
    let bytes = fresh.iter().flat_map(|packet| packet.all("payload")).flat_map(|it| it.split(':'));
    let text: String =
        bytes.map(|byte| char::from(u8::from_str_radix(byte, 16).unwrap())).collect();
    assert!(text.contains(&(1..=1500).join("\n")), "{text}");
}

/// The tests above show that what the dissector knows is right. This one shows that it knows all.
#[test]
fn no_kind_flag_or_layout_of_the_code_is_missing() {
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let script = read(&checkout("packaging/spinwire.lua"));
    let quoted =
        script.split('"').skip(1).step_by(2).filter(|it| !it.is_empty() && !it.contains(':'));
    let quoted =
        format!(" {} ", quoted.map(|name| name.replace(' ', "_").to_uppercase()).join(" "));
    let constant = |line: &str| {
        let (name, value) = line.trim().strip_prefix("pub const ")?.split_once(": u8 = ")?;
        let (value, shift) =
            value.strip_suffix(';')?.split_once(" << ").unwrap_or((&value[..value.len() - 1], "0"));
        Some((value.parse::<u8>().ok()? << shift.parse::<u8>().ok()?, name.to_owned()))
    };
    let tested = bodies().into_iter().map(|(_, body)| body).chain(group_datagrams());
    let tested = tested
        .map(|(_, printed)| printed)
        .chain([format!("{:?}", ack()), sample::<Piece>().1])
        .join(" ");
    let mut lists = 0;
    for file in fs::read_dir(checkout("dataplane/src/wire")).unwrap() {
        let source = read(&file.unwrap().path());
        for block in source.split("\nimpl ").skip(1) {
            let constants =
                block.lines().take_while(|line| *line != "}").filter_map(constant).sorted();
            // The rail's index shares a byte with the flags, and a group's one flag with its kind.
            let constants = constants.filter(|(_, name)| name != "RAIL" && name != "CLEAR");
            let (values, names): (Vec<_>, Vec<_>) = constants.unzip();
            let is_dense = (0..).zip(&values).all(|(place, &it)| it == place + 1)
                || (0..).zip(&values).all(|(place, &it)| it == values[0] << place);
            assert!(
                names.is_empty() || is_dense && quoted.contains(&format!(" {} ", names.join(" "))),
                "{names:?}"
            );
            lists += usize::from(!names.is_empty());
        }
        for layout in source.split("#[repr(C)]\npub struct ").skip(1) {
            let name = layout.split(' ').next().unwrap();
            // A replay is a stream of bytes, in which a frame starts at no fixed place of a datagram.
            assert!(
                name == "Frame" || tested.contains(&format!("{name} {{")),
                "{name} is not tested"
            );
        }
    }
    assert!(lists >= 5, "the constants have moved");
}
