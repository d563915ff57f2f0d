//! The life of a record, and reading ones that are old, damaged or made up.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::process::{Resource, Rlimit, setrlimit};
use spinwire::Node;
use spinwire_control::record::Reading;

use crate::process::{Process, alone};
use crate::support::command::run;
use crate::support::{until, worker};
use crate::talker::{Talker, says};
use crate::{Folder, first_peer, of_kind};

/// What a node of the first release left when it was killed. Never renew it.
pub const SAMPLE: &[u8] = include_bytes!("version-1.stat");

pub fn plant(folder: &Folder, number: usize, bytes: &[u8]) -> PathBuf {
    let path = folder.path().join(format!("spinwire-1-{number:016x}.stat"));
    fs::write(&path, bytes).unwrap();
    path
}

fn word(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize
}

/// The sample with some JSON replaced by as much, and checksums as the manual gives them.
pub fn forged(from: &str, to: &str) -> Vec<u8> {
    assert_eq!(from.len(), to.len());
    let mut bytes = SAMPLE.to_vec();
    for block in [12, 16, 20].map(|at| word(SAMPLE, at)) {
        let end = block + 16 + word(SAMPLE, block + 4);
        let json = str::from_utf8(&SAMPLE[block + 16..end]).unwrap().replace(from, to);
        bytes[block + 16..end].copy_from_slice(json.as_bytes());
        let checksum = crc_fast::crc32_iscsi(&bytes[block + 4..end]);
        bytes[block..block + 4].copy_from_slice(&checksum.to_le_bytes());
    }
    assert!(bytes != SAMPLE);
    bytes
}

fn age(path: &PathBuf, seconds: u64) {
    File::open(path)
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_secs(seconds))
        .unwrap();
}

#[test]
fn a_record_of_version_1_is_read() {
    let folder = Folder::new();
    plant(&folder, 0, SAMPLE);
    let [node] = &folder.nodes()[..] else { panic!() };
    assert!(node["name"] == "sample-gateway" && node["job"] == "orders" && node["rank"] == 2);
    assert!(node["state"] == "dead" && node["counters"]["messages_sent"] == 30);
    assert!(
        first_peer(node)["link"] == "udp"
            && first_peer(node)["counters"]["messages_received"] == 30
    );
    says(of_kind(&first_peer(node)["waits"], "receive").unwrap(), &["tag 42"]);
    assert_eq!(node["errors"][0]["count"], 3);
    assert!(first_peer(node)["encrypted"].is_null());
}

#[test]
fn a_state_that_was_half_written_gives_way_to_the_one_before() {
    let uptimes = [16, 20].map(|which| {
        let (folder, mut bytes) = (Folder::new(), SAMPLE.to_vec());
        bytes[word(SAMPLE, which) + 40] ^= 1;
        plant(&folder, 0, &bytes);
        folder.nodes()[0]["uptime_ns"].as_u64().unwrap()
    });
    let folder = Folder::new();
    plant(&folder, 0, SAMPLE);
    assert!(
        uptimes[0] != uptimes[1] && folder.nodes()[0]["uptime_ns"] == uptimes[0].max(uptimes[1])
    );
}

#[test]
fn an_unusable_file_is_named_with_the_reason_and_the_rest_are_shown() {
    let mut later = SAMPLE.to_vec();
    later[8] = 2;
    for (bytes, reason) in [
        (later, "version 2"),
        (SAMPLE[..100].to_vec(), "damaged"),
        (b"this is some other program's file".to_vec(), "not a node's record"),
        (forged("\"probes\"", "\"a} 1 #\""), "damaged"),
        (forged("\"rescues\"", "\"peers\"  "), "damaged"),
    ] {
        let folder = Folder::new();
        let path = plant(&folder, 0, &bytes);
        run(&mut folder.command("stat 1")).assert_fails(2, reason);
        plant(&folder, 1, SAMPLE);
        let ended = run(&mut folder.command("stat"));
        says(&ended.errors, &[path.to_str().unwrap(), reason]);
        says(ended.text(), &["sample-gateway"]);
    }
}

#[test]
fn damage_anywhere_gives_a_true_state_or_none() {
    let (folder, mut chance) = (Folder::new(), fastrand::Rng::with_seed(9));
    let starts = [0, word(SAMPLE, 12), word(SAMPLE, 16), word(SAMPLE, 20)];
    let mut outcomes = [0; 2];
    for _ in 0..200 {
        let mut bytes = SAMPLE.to_vec();
        for _ in 0..chance.usize(1..4) {
            bytes[starts[chance.usize(..4)] + chance.usize(..32)] = chance.u8(..);
        }
        bytes.truncate(chance.usize(..4 * SAMPLE.len()));
        plant(&folder, 0, &bytes);
        let records = Reading::take(folder.path(), None).unwrap().records;
        assert!(
            records
                .iter()
                .all(|it| it.about.name == "sample-gateway" && it.state.counters[0] == 30)
        );
        outcomes[records.len()] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?}");
}

#[test]
fn made_up_text_cannot_steer_a_terminal_and_new_keys_and_states_are_passed_over() {
    let folder = Folder::new();
    plant(&folder, 0, &forged("sample-gateway", r"\u001b[2J\nabc"));
    for form in ["stat", "stat 1", "stat --prometheus"] {
        says(folder.text(form), &["?[2J?abc"]);
    }
    plant(&folder, 0, &forged("\"release\"", "\"novelty\""));
    assert_eq!(folder.nodes()[0]["release"], "");
    plant(&folder, 0, &forged("not_polling", "meditating!"));
    assert_eq!(folder.nodes()[0]["workers"][0]["state"], "unknown");
}

#[test]
fn a_node_clears_the_old_and_the_surplus_dead_but_never_the_living() {
    let folder = Folder::new();
    let child = Process::spawn(&folder.settings("shm", "sleeper"), |stage| {
        let _node = Node::start(stage.settings).unwrap();
        stage.line.say("started");
        stage.line.hear();
    });
    child.line.expect("started");
    child.stop();
    let living = folder.files().remove(0);
    age(&living, 400 * 86_400);
    // Their pid, 1, is that of a live process.
    let old = plant(&folder, 1000, SAMPLE);
    age(&old, 2 * 86_400);
    let unrelated = folder.path().join("spinwire-notes.stat");
    fs::write(&unrelated, "mine").unwrap();
    age(&unrelated, 2 * 86_400);
    let recent = Vec::from_iter((0..260).map(|number| plant(&folder, number, b"dead")));
    (0..).zip(&recent).for_each(|(number, path)| age(path, 100 + 60 * number));
    let elsewhere = Folder::new();
    let [young, lone] = [3600, 2 * 86_400].map(|seconds| {
        let path = plant(&elsewhere, seconds as usize, SAMPLE);
        age(&path, seconds);
        path
    });

    let nodes = [&folder, &elsewhere].map(|it| Node::start(it.settings("shm", "tidy")).unwrap());
    until(|| !old.exists() && !lone.exists());
    drop(nodes);
    assert_eq!(recent.iter().position(|path| !path.exists()), Some(256));
    assert!(living.exists() && unrelated.exists() && young.exists());
    assert_eq!(folder.files().len(), 258);
}

#[test]
fn the_dead_do_not_crowd_out_the_living() {
    let folder = Folder::new();
    plant(&folder, 0, SAMPLE);
    let id = folder.nodes()[0]["id"].as_str().unwrap().to_owned();
    for number in 0..10 {
        let path = plant(&folder, number, &forged(&id, &format!("{number:016x}")));
        age(&path, 3600 * (10 - number as u64));
    }
    let _living = worker(folder.settings("shm", "living"));
    let text = folder.text("stat --interval 0");
    says(&text, &["living", "node, 1h", "node, 4h", "older dead nodes left out: 6"]);
    assert_eq!(text.matches("this is its last state").count(), 4);
    assert_eq!(folder.text("stat --job orders").matches("this is its last state").count(), 10);
    assert_eq!(folder.nodes().len(), 11);
    says(folder.text("stat --job odrers"), &["no nodes of job \"odrers\" in"]);
}

#[test]
fn a_record_that_is_removed_comes_back_and_one_that_is_turned_off_is_never_made() {
    let folder = Folder::new();
    let _quiet = worker(folder.settings("shm", "quiet").stat(false));
    assert!(folder.files().is_empty());
    let node = worker(folder.settings("shm", "tidied"));
    fs::remove_file(&folder.files()[0]).unwrap();
    folder.node_when("tidied", |node| node["state"] == "running");
    drop(node);
    assert!(folder.files().is_empty());
}

#[test]
fn a_forked_child_does_not_keep_a_dead_parents_record_alive() {
    // The usual temporary folder may be on an overlay, where a child does keep it.
    let folder = Folder(tempfile::tempdir_in("/dev/shm").unwrap());
    let mut parent = Process::spawn(&folder.settings("shm", "parent"), |stage| {
        let _node = Node::start(stage.settings).unwrap();
        // SAFETY: the child only writes, waits for the line to close, and leaves.
        unsafe {
            if libc::fork() == 0 {
                stage.line.say("forked");
                libc::read(0, [0_u8; 1].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
        std::thread::sleep(crate::PATIENCE);
    });
    parent.line.expect("forked");
    parent.kill();
    assert_eq!(folder.nodes()[0]["state"], "dead");
}

#[test]
fn a_node_that_cannot_make_its_record_runs_with_a_notice() {
    let folder = Folder::new();
    let mut homeless =
        Talker::start(&folder.settings("udp", "homeless").stat_dir("/no/such/folder"));
    homeless.has_one_notice(&["cannot see this node", "/no/such/folder", "stat_dir"]);
    homeless.converse(&mut Talker::on(homeless.node.clone()), 5);

    alone(&folder.settings("udp", "limited"), |stage| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(8192), maximum: Some(8192) }).unwrap();
        Talker::start(&stage.settings).has_one_notice(&["ulimit -f"]);
    });
    assert!(folder.files().is_empty());
}
