//! What a process that has read a key file leaves behind.

use std::fs;
use std::io::{Read, Write};
use std::time::Duration;

use hmac::{Hmac, Mac};
use itertools::Itertools;

use crate::key::with_key_file;
use crate::support::command::{listen, program, run, start};

fn hmac(key: &[u8], bytes: &[u8]) -> Vec<u8> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(key).unwrap();
    mac.chain_update(bytes).finalize().into_bytes().to_vec()
}

/// Each 16 bytes of a secret: as they are, as HMAC pads them, and as SHA-256 loads them.
fn traces(secret: &[u8]) -> Vec<Vec<u8>> {
    let padded = [0, 0x36, 0x5c].map(|pad| secret.iter().map(|byte| byte ^ pad).collect_vec());
    let loaded = |it: &Vec<u8>| it.chunks(4).flat_map(|word| word.iter().rev()).copied().collect();
    let forms = padded.iter().flat_map(|form| [form.clone(), loaded(form)]);
    forms.flat_map(|form| form.chunks(16).map(Vec::from).collect_vec()).collect()
}

#[test]
#[ignore = "needs gdb: tests/lab/run"]
fn no_core_dump_stat_file_or_log_of_a_listener_or_a_dialler_holds_the_key() {
    let folder = tempfile::tempdir().unwrap();
    let [shared, narrow] = ["shared", "narrow"].map(|name| folder.path().join(name));
    run(with_key_file("key new", &shared).arg(&shared)).text();
    let key = fs::read_to_string(&shared).unwrap();
    let credential = run(&mut with_key_file("key dial desk", &shared)).text();
    fs::copy(&shared, &narrow).and_then(|_| fs::write(&narrow, &credential)).unwrap();
    let secret = hmac(b"spinwire shared key", key.trim().as_bytes());
    let derived = hmac(&secret, b"spinwire dial desk");
    // So these are the right bytes to look for.
    assert!(credential.contains(&hex::encode(&derived)));
    let secrets = [key.trim().into(), secret, hex::encode(&derived).into(), derived];
    let traces = secrets.iter().flat_map(|secret| traces(secret)).collect_vec();
    let mut starts = vec![false; 1 << 16];
    let start_of = |bytes: &[u8]| usize::from(bytes[0]) << 8 | usize::from(bytes[1]);
    traces.iter().for_each(|trace| starts[start_of(trace)] = true);
    let assert_clean = |what: &str, bytes: &[u8]| {
        let likely = bytes.windows(16).filter(|it| starts[start_of(it)]);
        let found = likely.filter_map(|it| traces.iter().position(|trace| trace == it));
        assert_eq!(found.collect_vec(), [0; 0], "these traces are in {what}");
    };

    for file in [&shared, &narrow] {
        let pipe = |file| {
            let mut command = with_key_file("pipe --link udp --peer-timeout 60s", file);
            command.env("SPINWIRE_STAT_DIR", folder.path());
            command
        };
        let (mut listener, address) = listen(&mut pipe(&shared));
        let mut dialler = start(pipe(file).args(["--connect", &address]));
        dialler.child.stdin.as_mut().unwrap().write_all(b"a payload").unwrap();
        listener.child.stdout.as_mut().unwrap().read_exact(&mut [0; 9]).unwrap();
        // The file is read again each second.
        std::thread::sleep(Duration::from_millis(1500));
        for (end, pid) in [("a listener", listener.child.id()), ("a dialler", dialler.child.id())] {
            run(program("gcore").arg(pid.to_string()).current_dir(&folder)).bytes();
            let path = folder.path().join(format!("core.{pid}"));
            let core = fs::read(&path).and_then(|it| fs::remove_file(path).map(|()| it)).unwrap();
            let core = core.chunks(4096).filter(|page| *page != [0; 4096]).collect_vec().concat();
            assert!(core.windows(9).any(|it| it == b"a payload"), "the heap is missing");
            assert_clean(&format!("the core of {end}"), &core);
        }
        let files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let (one, other) = files.filter(|it| it.extension().is_some()).collect_tuple().unwrap();
        [one, other].iter().for_each(|it| assert_clean("a stat file", &fs::read(it).unwrap()));
        drop(dialler.child.stdin.take());
        [dialler, listener]
            .into_iter()
            .for_each(|it| assert_clean("a log", it.end().errors.as_bytes()));
    }
}
