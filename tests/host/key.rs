//! `spinwire key`, and the notice of a new key.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::command::{KEY, listen, run, spinwire, start};

pub fn with_key_file(words: &str, file: &Path) -> Command {
    let mut command = spinwire(words);
    command.env_remove("SPINWIRE_KEY").env("SPINWIRE_KEY_FILE", file);
    command
}

#[test]
fn a_new_key_file_is_private_is_never_replaced_and_is_shown_without_its_key() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("key");
    run(&mut with_key_file("key show", &file)).assert_fails(2, "spinwire key new");
    run(&mut with_key_file("key dial desk", &file)).assert_fails(2, "there is no key file");

    let made = run(spinwire("key new key --json").current_dir(&folder)).json();
    let key = fs::read_to_string(&file).unwrap();
    assert_eq!((key.len(), fs::metadata(&file).unwrap().mode() & 0o777), (65, 0o600));
    run(spinwire("key new").arg(&file)).assert_fails(2, "left as it is");
    assert_eq!(fs::read_to_string(&file).unwrap(), key);

    let elsewhere = run(spinwire("key show --json").env("SPINWIRE_KEY", &key)).json();
    assert_eq!(elsewhere, json!({"source": "SPINWIRE_KEY", "keys": made["keys"]}));
    let next = run(&mut spinwire("key new")).text();
    fs::write(&file, format!("{next}{key}")).unwrap();
    let both = run(&mut with_key_file("key show --json", &file)).json();
    assert!(both["keys"][1] == made["keys"][0] && both["keys"][0] != both["keys"][1]);
    fs::write(&file, format!("{next}{key}").replace('\n', "\r")).unwrap();
    assert_eq!(run(&mut with_key_file("key show --json", &file)).json(), both);
    let typed = format!("{next}{key}").replace('\n', "\r");
    assert_eq!(
        run(spinwire("key show --json").env("SPINWIRE_KEY", typed)).json()["keys"],
        both["keys"]
    );
    let text = run(&mut with_key_file("key show", &file)).text();
    assert!(text.contains(made["keys"][0]["fingerprint"].as_str().unwrap()), "{text}");
    assert!(text.contains(file.to_str().unwrap()) && !text.contains(&key[..8]), "{text}");
}

#[test]
fn a_key_that_is_added_to_a_file_with_no_final_line_end_is_another_key_or_is_pointed_out() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let show = || run(&mut with_key_file("key show --json", file.path()));
    fs::write(&file, KEY).unwrap();
    let old = show().json()["keys"][0].clone();
    for (words, kind) in [("key new", "shared"), ("key dial desk", "dial")] {
        fs::write(&file, KEY).unwrap();
        run(spinwire(words).stdout(fs::File::options().append(true).open(&file).unwrap())).bytes();
        let both = show().json();
        assert!(both["keys"][0] == old && both["keys"][1]["kind"] == kind, "{both}");

        fs::write(&file, [KEY, &run(&mut spinwire(words)).text()].concat()).unwrap();
        let cause = if kind == "dial" { "a line of its own" } else { "no final line end" };
        assert!(show().errors.contains(cause));
    }
}

#[test]
fn a_derived_credential_dials_and_does_no_more() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_permissions(fs::Permissions::from_mode(0o644)).unwrap();
    run(spinwire("key dial desk").stdout(file.reopen().unwrap())).bytes();
    let credential = fs::read_to_string(&file).unwrap();
    assert!(!credential.contains(KEY));
    let holder = |words| with_key_file(words, file.path());
    let held = run(&mut holder("key show --json")).json();
    assert!(held["keys"][0]["kind"] == "dial" && held["keys"][0]["for"] == "desk", "{held}");
    let (listener, address) = listen(&mut spinwire("pipe"));
    let mut dialler = start(holder("pipe --connect").arg(address));
    dialler.feed(b"hello".into());
    assert_eq!(listener.end().text(), "hello");

    let renamed = credential.replace(":desk", ":boss");
    run(spinwire("key show").env("SPINWIRE_KEY", renamed)).assert_fails(2, "was edited");
    run(&mut holder("key dial another")).assert_fails(2, "only credentials");
    run(&mut holder("pipe --listen 127.0.0.1:0")).assert_fails(2, "only credentials");
    run(spinwire("key dial").arg("two\nlines")).assert_fails(2, "is no name");
}

#[test]
fn derived_credentials_subscribe_to_their_groups_and_do_no_more() {
    let credentials = run(&mut spinwire("key subscribe 239.1.2.3:7500 239.1.2.4:7500")).text();
    let holder = |words| {
        let mut command = spinwire(words);
        command.env("SPINWIRE_KEY", &credentials);
        command
    };
    let held = run(&mut holder("key show --json")).json();
    assert!(held["keys"][1]["kind"] == "subscribe" && held["keys"][1]["for"] == "239.1.2.4:7500");
    let (mut publisher, address) =
        listen(&mut spinwire("pub 239.1.2.4:7500 --link udp --wait-for 1"));
    publisher.feed(b"a price\n".into());
    assert_eq!(
        run(holder("sub 239.1.2.4:7500 --link udp --connect").arg(address)).text(),
        "a price\n"
    );

    for words in ["sub 239.1.2.5:7500", "pub 239.1.2.4:7500"] {
        run(&mut holder(words)).assert_fails(2, "only credentials");
    }
    run(&mut spinwire("key subscribe 192.0.2.1:7500")).assert_fails(2, "multicast");
}

#[test]
fn every_command_that_makes_a_key_says_so_while_it_waits_or_if_it_fails() {
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let taken = silent.local_addr().unwrap();
    let ends = ["pipe", "perf latency", "tune --out tuned"].map(|command| {
        ["--listen 127.0.0.1:0".into(), format!("--listen {taken}"), format!("--connect {taken}")]
            .map(|end| format!("{command} {end}"))
    });
    let feeds = [
        "pub 239.1.2.3:7500 --listen 127.0.0.1:0".into(),
        format!("sub 239.1.2.3:7500 --connect {taken}"),
    ];
    for words in ends.into_iter().flatten().chain(feeds) {
        let folder = tempfile::tempdir().unwrap();
        let mut command = with_key_file(&words, &folder.path().join("key"));
        let mut running = start(command.args(["--peer-timeout", "1h"]).current_dir(&folder));
        if words.ends_with(":0") {
            assert!(running.next_error_line().starts_with("listening on"), "{words}");
        }
        let line = running.next_error_line();
        assert!(line.contains("made a new key in"), "{words}: {line}");
    }
}
