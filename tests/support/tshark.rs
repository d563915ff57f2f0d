//! What `tshark` makes of a capture, with our dissector.
#![allow(dead_code, reason = "each test target uses a part")]

use std::path::Path;

use crate::support::command::{program, run, spinwire};

/// One of our packets. A frame may hold several.
#[derive(Debug)]
pub struct Packet {
    pub frame: usize,
    /// In order, and named without `spinwire.`.
    pub fields: Vec<(String, String)>,
}

impl Packet {
    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.fields.iter().filter(move |(it, _)| it == name).map(|(_, value)| value.as_str())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }
}

/// Fails unless every datagram can be decrypted.
pub fn decrypted(capture: &Path, key_log: &Path) -> tempfile::TempPath {
    let out = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::remove_file(&out).unwrap();
    let ended = run(spinwire("decrypt --key-log").arg(key_log).arg(capture).arg("-o").arg(&out));
    assert!(ended.code == Some(0), "{}{}", String::from_utf8_lossy(&ended.output), ended.errors);
    out
}

/// Fails if the dissector does.
pub fn dissect(capture: &Path) -> Vec<Packet> {
    let script = concat!("lua_script:", env!("CARGO_MANIFEST_DIR"), "/packaging/spinwire.lua");
    let mut tshark = program("tshark");
    // An installed copy would clash, and another protocol's port may have been drawn.
    tshark.env("HOME", "/nonexistent").args(["-o", "udp.try_heuristic_first:TRUE", "-X", script]);
    let pdml = run(tshark.args(["-n", "-T", "pdml", "-r"]).arg(capture)).text();
    assert!(!pdml.contains("Lua Error"), "{:?}", pdml.lines().find(|it| it.contains("Lua Error")));
    let document = roxmltree::Document::parse(&pdml).unwrap();
    let mut packets = Vec::new();
    for (frame, node) in (1..).zip(document.descendants().filter(|it| it.has_tag_name("packet"))) {
        for protocol in node.descendants().filter(|it| it.attribute("name") == Some("spinwire")) {
            let fields = protocol.descendants().filter_map(|field| {
                let name = field.attribute("name")?.strip_prefix("spinwire.")?;
                Some((name.into(), field.attribute("show")?.into()))
            });
            packets.push(Packet { frame, fields: fields.collect() });
        }
    }
    packets
}
