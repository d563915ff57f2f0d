use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use spinwire_dataplane::wire::journal::Term;
use tempfile::TempDir;
use zerocopy::FromBytes;

use super::appender::Appender;
use super::format::{HEADER, Header, RECORD};
use super::{JournalError, JournalReader, folder, fuzz};

fn message(sequence: u64) -> Vec<u8> {
    vec![sequence as u8; [5, 0, 40, 1, 17][sequence as usize % 5]]
}

fn append(appender: &mut Appender, count: u64) {
    appender.begin((Term::numbered(1), 7), b"feed", 0, 1).unwrap();
    (appender.next..appender.next + count).for_each(|it| appender.append(it, 1, &message(it)));
    appender.write().unwrap();
}

/// One that was closed, with so many messages in each segment, and the paths of those.
fn journal(segments: &[u64]) -> (TempDir, Vec<PathBuf>) {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut appender = Appender::open(folder.path()).unwrap();
    segments.iter().for_each(|&count| append(&mut appender, count));
    appender.append_closing(1);
    appender.write().unwrap();
    let paths =
        folder::all(folder.path()).unwrap().iter().map(|it| it.path(folder.path())).collect();
    (folder, paths)
}

/// The messages, which are checked, and the damage.
fn read(folder: &Path, from: u64) -> (Vec<u64>, Vec<Range<u64>>) {
    let (mut reader, mut all) = (JournalReader::open(folder, from).unwrap(), (vec![], vec![]));
    loop {
        match reader.read() {
            Ok(None) => return all,
            Ok(Some(entry)) => {
                assert_eq!(entry.data, message(entry.sequence));
                all.0.push(entry.sequence);
            }
            Err(JournalError::Damaged { missed, .. }) => all.1.push(missed),
            Err(error) => panic!("{error}"),
        }
    }
}

/// Where each of these messages ends, in a segment that starts with the first.
fn ends(messages: Range<u64>) -> Vec<usize> {
    let add = |end: &mut usize, sequence| {
        *end += RECORD + message(sequence).len();
        Some(*end)
    };
    messages.scan(HEADER, add).collect()
}

#[test]
fn j1_a_journal_cut_at_any_byte_opens_with_every_whole_message_and_goes_on() {
    let whole = fs::read(&journal(&[3, 8]).1[1]).unwrap();
    for cut in HEADER..=whole.len() {
        // What a power cut leaves beyond the data: nothing, zeros, or another file's bytes.
        for rest in [&[][..], &[0; 300], &[0xa5; 300]] {
            let (folder, paths) = journal(&[3, 8]);
            let mut bytes = fs::read(&paths[1]).unwrap();
            let torn = [&bytes[..cut], rest].concat();
            bytes.truncate(bytes.iter().zip(&torn).take_while(|(a, b)| a == b).count());
            fs::write(&paths[1], torn).unwrap();
            let last = 3 + ends(4..12).into_iter().filter(|&end| end <= bytes.len()).count() as u64;
            assert_eq!(read(folder.path(), 0), ((1..=last).collect(), vec![]), "cut at {cut}");
            append(&mut Appender::open(folder.path()).unwrap(), 2);
            assert_eq!(read(folder.path(), 0), ((1..=last + 2).collect(), vec![]), "cut at {cut}");
        }
    }
}

#[test]
fn a_newest_segment_that_is_cut_within_its_header_is_damage_and_its_numbers_are_not_reused() {
    for cut in 0..HEADER {
        let (folder, paths) = journal(&[3, 8]);
        fs::write(&paths[1], &fs::read(&paths[1]).unwrap()[..cut]).unwrap();
        let (messages, damage) = read(folder.path(), 0);
        assert_eq!((messages, damage.len()), (vec![1, 2, 3], 1), "cut at {cut}");
        assert!(matches!(Appender::open(folder.path()), Err(JournalError::Damaged { .. })));
        assert!(paths[1].exists());
    }
}

#[test]
fn j8_a_flipped_bit_is_named_with_its_range_and_never_read() {
    let (folder, paths) = journal(&[4, 5, 3]);
    for (path, held) in paths.iter().zip([1..5, 5..10, 10..13]) {
        let (whole, ends) = (fs::read(path).unwrap(), ends(held.clone()));
        for place in 0..ends[ends.len() - 1] {
            let mut bytes = whole.clone();
            bytes[place] ^= 1 << (place % 8);
            fs::write(path, bytes).unwrap();
            let hit = held.start + ends.iter().filter(|&&end| end <= place).count() as u64;
            let lost = if place < HEADER { held.clone() } else { hit..hit + 1 };
            let (messages, damage) = read(folder.path(), 0);
            assert!(messages.into_iter().eq((1..13).filter(|it| !lost.contains(it))), "at {place}");
            // Nothing tells how far the last segment went, so no writer may guess at it.
            let is_open_ended = place < HEADER && held.end == 13;
            assert_eq!(damage, [if is_open_ended { 10..10 } else { lost }], "at {place}");
            assert_eq!(
                Appender::open(folder.path()).ok().map(|it| it.next),
                (!is_open_ended).then_some(13)
            );
        }
        fs::write(path, whole).unwrap();
    }
}

#[test]
fn a_segment_that_is_cut_short_or_missing_is_damage_and_one_that_has_expired_is_not() {
    let (folder, paths) = journal(&[4, 5, 3]);
    let mut early = JournalReader::open(folder.path(), 4).unwrap();
    fs::write(&paths[1], &fs::read(&paths[1]).unwrap()[..ends(5..7)[1]]).unwrap();
    assert_eq!(read(folder.path(), 0).1, vec![7..10; 1]);
    assert_eq!(read(folder.path(), 8), (vec![10, 11, 12], vec![8..10; 1]));
    assert_eq!(read(folder.path(), 10).1, []);
    fs::remove_file(&paths[1]).unwrap();
    assert_eq!(read(folder.path(), 0).1, vec![5..10; 1]);
    fs::remove_file(&paths[0]).unwrap();
    assert_eq!(read(folder.path(), 0), (vec![10, 11, 12], vec![]));
    assert_eq!([(); 2].map(|()| early.read().unwrap().unwrap().sequence), [4, 10]);
}

#[test]
fn j6_any_number_is_found_without_an_index_however_many_a_segment_has() {
    let (folder, _) = journal(&[0, 50, 0, 0, 300_000, 1]);
    for from in (1..60).chain((0..300_052).step_by(997).skip(1)).chain([300_050, 300_051]) {
        let mut reader = JournalReader::open(folder.path(), from).unwrap();
        assert_eq!(reader.read().unwrap().unwrap().sequence, from);
    }
    assert_eq!(read(folder.path(), 300_052), (vec![], vec![]));
}

#[test]
fn a_message_that_holds_a_journal_is_not_taken_for_records() {
    let (inner, (folder, _)) = (fs::read(&journal(&[500]).1[0]).unwrap(), journal(&[1]));
    let mut appender = Appender::open(folder.path()).unwrap();
    append(&mut appender, 0);
    appender.append(2, 1, &inner);
    appender.write().unwrap();
    drop(appender);
    assert_eq!(Appender::open(folder.path()).unwrap().next, 3);
}

#[test]
fn a_reader_follows_a_writer_through_its_segments() {
    let (folder, _) = journal(&[0]);
    let mut reader = JournalReader::open(folder.path(), 0).unwrap();
    let mut appender = Appender::open(folder.path()).unwrap();
    for sequence in 1..20 {
        assert!(reader.read().unwrap().is_none());
        append(&mut appender, 1);
        assert_eq!(reader.read().unwrap().unwrap().sequence, sequence);
    }
}

#[test]
fn a_later_version_is_refused_by_name() {
    let (folder, paths) = journal(&[2]);
    let mut bytes = fs::read(&paths[0]).unwrap();
    let (header, _) = Header::mut_from_prefix(&mut bytes).unwrap();
    header.version = 2.into();
    header.checksum = header.expected_checksum().into();
    fs::write(&paths[0], &bytes).unwrap();
    assert!(matches!(Appender::open(folder.path()), Err(JournalError::Version { version: 2, .. })));
    assert_eq!(fs::read(&paths[0]).unwrap(), bytes);
}

#[test]
fn the_fuzz_target_bears_seeded_files() {
    let (sound, mut rng) = (fs::read(&journal(&[20]).1[0]).unwrap(), fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let mut bytes = [&[rng.u8(..)], &sound[..], &sound[..rng.usize(..sound.len())]].concat();
        for _ in 0..rng.usize(..60) {
            let place = rng.usize(..bytes.len());
            bytes[place] = [0, 0xff, rng.u8(..)][rng.usize(..3)];
        }
        fuzz(&bytes);
    }
}
