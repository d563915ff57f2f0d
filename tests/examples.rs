//! The examples, which check their own results. A whole `cargo test` builds them; before this
//! target alone, run `cargo build --examples`.

mod support;

use std::path::Path;

use support::command::{program, run};

fn assert_prints(example: &str, words: &str) {
    let path = Path::new(env!("CARGO_BIN_EXE_spinwire")).with_file_name("examples").join(example);
    for link in ["shm", "udp"] {
        let text =
            run(program(&path).env("SPINWIRE_LINK", link).env("SPINWIRE_IDLE", "yield")).text();
        assert!(text.contains(words), "over {link}: {text}");
    }
}

#[test]
fn the_ping_pong_runs_and_fits_in_25_lines() {
    assert_prints("ping_pong", "returned 200 times");
    assert!(include_str!("../examples/ping_pong.rs").lines().count() <= 25);
}

#[test]
fn the_order_gateway_accounts_for_every_order() {
    assert_prints("order_gateway", " 6000 handled");
}

#[test]
fn the_price_feed_recovers_from_its_gap() {
    assert_prints("price_feed", "recovered from a snapshot");
}

#[test]
fn the_readers_of_the_sequencer_agree_after_its_primary_is_killed() {
    assert_prints("sequencer", "3 readers agree with the standby after 20000 orders");
}

#[test]
fn the_halo_exchange_agrees_with_the_serial_result() {
    assert_prints("halo_exchange", "4 ranks agree");
}

#[test]
fn the_remote_log_has_every_line_whole() {
    assert_prints("remote_log", "600 whole lines");
}
