//! How `sub` and `replay` print a message.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::time::SystemTime;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use clap::Args;
use spinwire::Bookmark;

use crate::blocking::Blocking;

const OUTPUT_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct Form {
    /// Print each message as a line of JSON, with its number, its time and its bytes in base64
    #[arg(long)]
    json: bool,
}

impl Form {
    pub fn open(&self) -> io::Result<Output> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        Ok(Output {
            file: BufWriter::with_capacity(OUTPUT_BYTES, Blocking(file)),
            is_json: self.json,
        })
    }
}

pub struct Output {
    file: BufWriter<Blocking<File>>,
    is_json: bool,
}

impl Output {
    /// `about` also gives the time of a message that comes from a journal.
    pub fn print(
        &mut self,
        data: &[u8],
        about: impl FnOnce() -> (Bookmark, Option<SystemTime>),
    ) -> io::Result<()> {
        if !self.is_json {
            self.file.write_all(data)?;
            return self.file.write_all(b"\n");
        }
        let (Bookmark { sequence, origin }, time) = about();
        let time = time.unwrap_or_else(SystemTime::now).duration_since(SystemTime::UNIX_EPOCH);
        let (time, data) =
            (time.unwrap_or_default().as_nanos(), Base64Display::new(data, &BASE64_STANDARD));
        writeln!(
            self.file,
            r#"{{"sequence":{sequence},"origin":{origin},"time_ns":{time},"base64":"{data}"}}"#
        )
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
