//! `spinwire decrypt`: copies a capture, with our datagrams decrypted in place.
//!
//! The tag of each that is decrypted becomes zeros, by which the dissector knows it. No other byte of the
//! file changes.

mod capture;
mod chain;
#[cfg(test)]
mod fuzz;
mod keys;

use std::fs::{File, OpenOptions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use capture::Capture;
use clap::Args;
use keys::{Keys, Tally};

use crate::exit::{bad_input, print, verdict};

/// Wireshark itself takes no frame of over 256 KiB.
const LONGEST_BLOCK: usize = 4 << 20;

#[derive(Args)]
pub struct Decrypt {
    /// A pcap or pcapng file of UDP or RoCE
    capture: PathBuf,
    /// What the key_log setting made a node write. Repeat it for more nodes
    #[arg(long, value_name = "FILE", required = true)]
    key_log: Vec<PathBuf>,
    /// The file to make, which only its owner can read
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Decrypt {
    pub fn run(self) -> Result<ExitCode> {
        let Self { capture, key_log, out, json } = &self;
        let unreadable = |path: &PathBuf, error: anyhow::Error| {
            bad_input(error.context(format!("cannot read {}", path.display())))
        };
        let mut keys = Keys::default();
        let open = |path| File::open(path).map_err(anyhow::Error::from);
        for log in key_log {
            open(log).and_then(|file| keys.read(file)).map_err(|it| unreadable(log, it))?;
        }
        let mut input = open(capture)
            .and_then(|file| Capture::new(file, LONGEST_BLOCK))
            .map_err(|it| unreadable(capture, it))?;
        let mut output = BufWriter::new(self.create()?);

        let unwritable = || format!("cannot write {}", out.display());
        let ending = loop {
            match input.next_block(|payload, is_whole| keys.decrypt(payload, is_whole)) {
                Ok(Some(block)) => output.write_all(&block).with_context(unwritable)?,
                ending => break ending,
            }
        };
        output.flush().with_context(unwritable)?;
        if *json {
            print(serde_json::to_string(&keys.tally)?)
        } else {
            print(report(&keys.tally))
        }?;
        ending.map_err(|it| unreadable(capture, it))?;
        Ok(verdict(keys.tally.left() == 0))
    }

    fn create(&self) -> Result<File> {
        let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&self.out);
        let failed = || format!("cannot make {}; give --out a new name", self.out.display());
        created.with_context(failed).map_err(bad_input)
    }
}

fn report(tally @ Tally { decrypted, no_key, cut_short, wrong_tag }: &Tally) -> String {
    let causes = [
        (no_key, "have no key in the log; set key_log at either end before it connects"),
        (cut_short, "were captured only in part; capture with no snapshot length"),
        (wrong_tag, "fit no key of their connection: they were damaged or forged"),
    ];
    let causes =
        causes.iter().filter(|it| *it.0 > 0).map(|(count, why)| format!("\n  {count} {why}"));
    format!(
        "decrypted {decrypted} datagrams, and could not decrypt {}{}",
        tally.left(),
        String::from_iter(causes)
    )
}
