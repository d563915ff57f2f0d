//! Devices of the software adapter, for tests under `tests/lab/with-soft-mlx5`, which lists the keys.
#![allow(dead_code, reason = "each test target uses a part")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A device of one test's own. Other tests run beside it, so each names the devices that it uses.
pub struct Card {
    pub name: String,
    host: PathBuf,
}

/// A datagram's line of the trace, by field.
pub type Traced = BTreeMap<String, String>;

impl Card {
    pub fn add(keys: &str) -> Self {
        static ADDED: AtomicUsize = AtomicUsize::new(0);
        let name = format!("test{}_{}", std::process::id(), ADDED.fetch_add(1, Relaxed));
        Self::add_to(Path::new("/sys"), &name, keys)
    }

    /// For processes whose `SYSFS_PATH` is `host`.
    pub fn add_to(host: &Path, name: &str, keys: &str) -> Self {
        let card = Self { name: name.into(), host: host.into() };
        card.run("add", keys);
        card
    }

    pub fn set(&self, keys: &str) {
        self.run("set", keys);
    }

    pub fn get(&self, key: &str) -> u32 {
        self.run("get", key).trim().parse().unwrap()
    }

    /// All that has been sent from it.
    pub fn trace(&self) -> Vec<Traced> {
        let file = std::env::var("SOFT_MLX5_TRACE").expect("use tests/lab/run");
        let all = std::fs::read_to_string(file).unwrap_or_default();
        let own = format!(" device {} ", self.name);
        all.split_inclusive('\n').filter(|line| line.contains(&own)).flat_map(parse_trace).collect()
    }

    fn run(&self, verb: &str, keys: &str) -> String {
        let mut command = Command::new("soft-mlx5");
        command
            .args([verb, &self.name])
            .args(keys.split_whitespace())
            .env("SYSFS_PATH", &self.host);
        let output = command.output().expect("use tests/lab/run");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Leaves out a last line that is still being written.
pub fn parse_trace(text: &str) -> Vec<Traced> {
    let fields = |line: &str| {
        let mut words = line.split_whitespace().map(String::from);
        std::iter::from_fn(|| words.next().zip(words.next())).collect()
    };
    text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(fields).collect()
}
