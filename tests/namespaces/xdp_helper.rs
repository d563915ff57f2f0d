//! Programs without any capability on the xdp link, through the helper.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::host::Host;
use crate::support::command::{Running, program, start};
use crate::support::until;
use crate::xdp::{command, has_program, pair_with_queues};

/// Runs the command with only these capabilities.
fn limited(host: &Host, capabilities: &str, socket: &Path, words: &str) -> Running {
    let mut command = program("setpriv");
    command
        .args(["--bounding-set", capabilities, env!("CARGO_BIN_EXE_spinwire")])
        .args(words.split(' '));
    host.enter(|| start(command.env_remove("SPINWIRE_BIND").env("SPINWIRE_XDP_HELPER", socket)))
}

/// With the capabilities that its unit gives it.
fn helper(host: &Host, socket: &Path) -> Running {
    let unit = include_str!("../../packaging/spinwire-xdp.service.in");
    let set = unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet")).unwrap();
    let set = format!("-all{}", set.replace(['=', ' '], "").replace("CAP_", ",+").to_lowercase());
    let mut helper = limited(host, &set, socket, "xdp-helper --device eth0");
    assert!(helper.next_error_line().contains("listening"));
    helper
}

#[test]
#[ignore = "needs root"]
fn a_program_without_capabilities_gets_a_queue_and_outlives_the_helper() {
    let (hosts, folder) = (pair_with_queues(1), tempfile::tempdir().unwrap());
    let (socket, xdp) = (folder.path().join("socket"), "--link xdp --device eth0");
    let unprivileged = |words: &str| limited(&hosts[0], "-all", &socket, &format!("{words} {xdp}"));
    unprivileged("info").end().assert_fails(1, "start `spinwire xdp-helper --device eth0`");

    let helper = helper(&hosts[0], &socket);
    assert!(unprivileged("info").end().text().contains("through the helper"));
    let listener = unprivileged("perf latency --listen 10.9.0.1:7100");
    let report = command(
        &hosts[1],
        &format!("perf latency {xdp} --connect 10.9.0.1:7100 --duration 200ms --json"),
    )
    .end()
    .json();
    assert!(report["counters"][1]["xdp_frames_received"].as_u64() > Some(0), "{report}");
    listener.end().bytes();
    until(|| !has_program(&hosts[0]));

    let mut listener = unprivileged("pipe --listen 10.9.0.1:0");
    let call = listener.next_error_line().replace("listening on", "pipe --connect");
    assert!(has_program(&hosts[0]));
    let mut caller = command(&hosts[1], call.trim());
    drop(helper);
    until(|| !has_program(&hosts[0]));
    caller.feed(vec![7; 300_000]);
    assert!(listener.end().bytes() == vec![7; 300_000]);
}

#[test]
#[ignore = "needs root"]
fn the_helper_redirects_only_what_the_callers_own_socket_would_get() {
    let (hosts, folder) = (pair_with_queues(1), tempfile::tempdir().unwrap());
    let socket = folder.path().join("socket");
    let _helper = helper(&hosts[0], &socket);
    let ask = |stream: &UnixStream, request: &[u8], udp: Option<&UdpSocket>| {
        let (mut message, mut space) = ([0; 1024], [MaybeUninit::uninit(); 64]);
        let (mut control, files) =
            (SendAncillaryBuffer::new(&mut space), Vec::from_iter(udp.map(AsFd::as_fd)));
        message[..request.len()].copy_from_slice(request);
        control.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(stream, &[IoSlice::new(&message)], &mut control, SendFlags::empty()).unwrap();
        std::io::Read::read_exact(&mut &*stream, &mut message).unwrap();
        if message[0] == 1 { Ok(()) } else { Err(String::from_utf8_lossy(&message).into_owned()) }
    };
    let connect = || UnixStream::connect(&socket).unwrap();
    assert!(ask(&connect(), b"\0\x01\x02\0\0\0lo", None).unwrap_err().contains("serves only eth0"));
    let stream = connect();
    ask(&stream, b"\0\x01\x04\0\0\0eth0", None).unwrap();
    let claim = |last: u8, udp: &UdpSocket| ask(&stream, &[1, 0, 10, 9, 0, last, 0], Some(udp));
    let bind = |host: &Host, address| host.enter(|| UdpSocket::bind(address).unwrap());
    for (last, udp) in [
        (1, bind(&hosts[0], "127.0.0.1:0")),
        (2, bind(&hosts[0], "0.0.0.0:0")),
        (1, bind(&hosts[1], "0.0.0.0:0")),
    ] {
        assert!(claim(last, &udp).unwrap_err().contains("does not receive"));
    }
    let udp = bind(&hosts[0], "10.9.0.1:0");
    claim(1, &udp).unwrap();
    std::os::unix::fs::fchown(&udp, Some(65_534), None).unwrap();
    assert!(claim(1, &udp).unwrap_err().contains("another user's"));
}
