//! A scratch folder with a fabric's files, to run commands in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use serde_json::Value;
use tempfile::TempDir;

use crate::wiring::{Plan, Wiring};

pub const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fabric/recorded");

/// Three leaves with three hosts each, two spines, and an aggregation node in every switch.
pub const TREE: &str = "tree-3x2-updn";

pub struct Site(TempDir);

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A sound torus with plain names and numbers.
pub fn torus(radix: [usize; 3], hosts: usize) -> Wiring {
    Plan::torus(radix, hosts).wire(&mut Rng::with_seed(0))
}

impl Site {
    pub fn of(wiring: &Wiring) -> Self {
        let site = Self(TempDir::new().unwrap());
        wiring.save(site.0.path(), &wiring.config(&mut Rng::with_seed(0)));
        site
    }

    /// A copy of a recorded case, by its name or its full path.
    pub fn recorded(case: impl AsRef<Path>) -> Self {
        let site = Self(TempDir::new().unwrap());
        for file in fs::read_dir(Path::new(RECORDED).join(case)).unwrap().map(Result::unwrap) {
            site.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
        }
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Replaces the first `from`, which must be there.
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        let text = self.read(name);
        assert!(text.contains(from), "{name} lacks {from:?}");
        self.write(name, text.replacen(from, to, 1));
    }

    /// Runs `spinwire fabric` with these words and the site's topology and configuration.
    pub fn run(&self, words: &str) -> Ran {
        let mut command = Command::new(env!("CARGO_BIN_EXE_spinwire"));
        command
            .current_dir(&self.0)
            .arg("fabric")
            .args(words.split(' '))
            .args(["--topology", "fabric.net"]);
        if !["check", "init", "--tables"].iter().any(|it| words.contains(it)) {
            command.args(["--torus", "torus-2QoS.conf"]);
        }
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    /// On standard output or error.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(
            self.stdout.contains(words) || self.stderr.contains(words),
            "no {words:?} in {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:#?}"))
    }
}
