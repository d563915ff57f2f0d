//! Which data path a node takes on an mlx5 adapter, and what `spinwire info` says of it.
#![cfg(feature = "verbs")]

#[path = "support/soft_mlx5.rs"]
mod soft_mlx5;
mod support;

use soft_mlx5::Card;
use support::command::{run, spinwire};

/// The data path, and the reason in the notice if there is one.
fn choice(keys: &str, variables: &[(&str, &str)]) -> (String, Option<String>) {
    let card = Card::add(keys);
    let mut info = spinwire(&format!("info --link verbs --device {}", card.name));
    info.env("SPINWIRE_SERVICE_LEVEL", "0").envs(variables.iter().copied());
    let (text, host) = (run(&mut info).text(), run(info.arg("--json")).json());
    let port = host["sockets"].as_array().unwrap().iter().find(|it| it["purpose"] == "verbs");
    let path = port.unwrap()["data_path"].as_str().unwrap();
    assert!(text.contains(&format!("data path {path}")), "{text}");
    let notice = format!("RDMA port {}:1 goes through libibverbs: ", card.name);
    let notices = host["notices"].as_array().unwrap();
    let reason = notices.iter().find_map(|it| it.as_str().unwrap().strip_prefix(&notice));
    (path.into(), reason.map(String::from))
}

#[test]
#[ignore = "needs the software adapter; use tests/lab/run"]
fn the_direct_path_is_the_default_on_each_kind_of_network() {
    for keys in ["", "needs_grh=1", "mtu=256", "link=roce"] {
        assert_eq!(choice(keys, &[]), ("mlx5".into(), None), "{keys}");
    }
}

#[test]
#[ignore = "needs the software adapter; use tests/lab/run"]
fn libibverbs_serves_otherwise_and_a_notice_says_why() {
    for (keys, variables, expected) in [
        ("", &[("SPINWIRE_MLX5_DIRECT", "false")][..], "mlx5_direct is false"),
        ("", &[("MLX5_CQE_SIZE", "128")], "unset MLX5_CQE_SIZE"),
        ("", &[("MLX5_QP_SIGNATURE", "1")], "MLX5_QP_SIGNATURE"),
        ("loss=100", &[], "datagrams to itself did not arrive"),
    ] {
        let (path, reason) = choice(keys, variables);
        assert!(path == "libibverbs" && reason.as_ref().unwrap().contains(expected), "{reason:?}");
    }
}
