//! `spinwire info`.

mod support;

use serde_json::json;
use support::command::{run, spinwire};

#[test]
fn it_lists_the_links_and_sockets_inside_the_port_range() {
    let host = run(spinwire("info --json").env("SPINWIRE_PORT_RANGE", "21000-21999")).json();
    assert_eq!(host["cores"], json!(spinwire::allowed_cores()));
    assert_eq!(host["port_range"], json!([21000, 21999]));
    for link in host["links"].as_array().unwrap() {
        let is_optional = link["name"] == "verbs" || link["name"] == "xdp";
        assert!(link["available"] == true || is_optional && link["reason"].is_string(), "{link}");
    }
    for purpose in ["control", "udp"] {
        let socket = host["sockets"].as_array().unwrap().iter().find(|it| it["purpose"] == purpose);
        assert!(socket.unwrap()["address"].as_str().unwrap().starts_with("127.0.0.1:21"), "{host}");
    }
    assert!(run(&mut spinwire("info")).text().contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let file = format!("{}/info-{}.toml", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::write(&file, "link = \"verbs\"\nidle = \"park\"\nmax_peers = 7\n").unwrap();
    let mut command = spinwire("info --settings --json --link udp --config");
    command.arg(&file).env("SPINWIRE_LINK", "shm").env("SPINWIRE_IDLE", "yield");
    let all = run(&mut command).json();
    std::fs::remove_file(&file).unwrap();
    let setting =
        |name| all["settings"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    assert_eq!(
        ["link", "idle", "max_peers"].map(|name| &setting(name)["value"]),
        ["udp", "yield", "7"]
    );
    assert_eq!(setting("max_peers")["origin"], format!("{file}:3"));
    assert_eq!(["link", "idle"].map(|name| &setting(name)["origin"]), ["--link", "SPINWIRE_IDLE"]);
    let meaning = setting("max_peers")["meaning"].as_str().unwrap();
    assert!(meaning.contains("most peers"));
    assert!(run(&mut spinwire("info --settings")).text().contains(meaning));
}

#[test]
fn a_misspelt_setting_or_device_is_wrong_usage() {
    run(spinwire("info").env("SPINWIRE_LNIK", "udp")).assert_fails(2, "SPINWIRE_LINK");
    run(&mut spinwire("info --link udp --device no-such-device")).assert_fails(2, "choose from");
}

#[test]
fn each_socket_says_whether_it_is_encrypted() {
    for (setting, udp) in [("auto", true), ("false", false)] {
        let host = run(spinwire("info --json").env("SPINWIRE_ENCRYPTION", setting)).json();
        for (purpose, encrypted) in [("control", true), ("shm", false), ("udp", udp)] {
            let mut sockets = host["sockets"].as_array().unwrap().iter();
            assert_eq!(
                sockets.find(|it| it["purpose"] == purpose).unwrap()["encrypted"],
                encrypted
            );
        }
    }
    assert!(run(&mut spinwire("info")).text().contains("; encrypted; buffers"));
}

#[test]
fn running_out_of_descriptors_is_not_blamed_on_memory() {
    let under = |limit| {
        let script = format!(r#"ulimit -n {limit} && exec "$0" info"#);
        run(support::command::program("sh").args(["-c", &script, env!("CARGO_BIN_EXE_spinwire")]))
    };
    let errors: String = (8..24).map(|limit| under(limit).errors).collect();
    assert!(errors.contains("`ulimit -n`") && !errors.contains("memory limit"), "{errors}");
}
