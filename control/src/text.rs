//! Text for and from people: reading the files that they save, and showing names and lists.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

const MAX_LINE: u64 = 64 << 10;
const BUFFER: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {error}", file.display())]
    Unreadable { file: PathBuf, error: io::Error },
    #[error("{}, line {line}: {problem}", file.display())]
    AtLine { file: PathBuf, line: usize, problem: String },
}

pub struct Lines {
    file: PathBuf,
    text: BufReader<DecodeReaderBytes<File, Vec<u8>>>,
    line: Vec<u8>,
    number: usize,
}

impl Lines {
    pub fn open(file: &Path) -> Result<Self, Error> {
        let bytes =
            File::open(file).map_err(|error| Error::Unreadable { file: file.into(), error })?;
        let text = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(bytes);
        let text = BufReader::with_capacity(BUFFER, text);
        Ok(Self { file: file.into(), text, line: Vec::new(), number: 0 })
    }

    /// The next line, trimmed, with its number. One that is a `#` comment comes as blank.
    pub fn next_line(&mut self) -> Result<Option<(&str, usize)>, Error> {
        Ok(self.next_untrimmed()?.map(|(line, number)| (content(line), number)))
    }

    /// The next line as it stands, with its end unless the file breaks off, and its number.
    pub fn next_untrimmed(&mut self) -> Result<Option<(&str, usize)>, Error> {
        self.line.clear();
        self.number += 1;
        let length = (self.text.by_ref().take(MAX_LINE).read_until(b'\n', &mut self.line))
            .map_err(|error| Error::Unreadable { file: self.file.clone(), error })?;
        let ended = self.line.ends_with(b"\n");
        let problem = match str::from_utf8(&self.line) {
            _ if length == 0 => return Ok(None),
            Ok(line) if !ended && line.trim().contains('\r') => {
                "lines end in a bare CR; save the file with LF or CRLF line ends".into()
            }
            Ok(line) if ended || length < MAX_LINE as usize => {
                return Ok(Some((line, self.number)));
            }
            _ => format!("the line is over {MAX_LINE} bytes long; is this the right file?"),
        };
        Err(Error::AtLine { file: self.file.clone(), line: self.number, problem })
    }
}

/// A line, trimmed, or nothing if it is a `#` comment.
pub fn content(line: &str) -> &str {
    Some(line.trim()).filter(|line| !line.starts_with('#')).unwrap_or_default()
}

/// A number in decimal or, after `0x`, in hexadecimal.
pub fn number<T: TryFrom<u64>>(word: &str) -> Option<T> {
    let value = match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => word.parse(),
    };
    value.ok()?.try_into().ok()
}

/// The cells of a row of a table, however a spreadsheet or a person has set them apart.
pub fn cells(line: &str) -> impl Iterator<Item = &str> {
    let row = line.split('#').next().unwrap_or_default();
    row.split(|it: char| it.is_whitespace() || matches!(it, ',' | ';' | '"'))
        .filter(|cell| !cell.is_empty())
}

/// The start of a piece of input, safe to show on a terminal.
pub fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}

/// At most `limit` bytes of `text`, with nothing in them that could steer a terminal.
pub fn printable(text: &str, limit: usize) -> String {
    text[..text.floor_char_boundary(limit)].replace(char::is_control, "?")
}

/// Writes `items` with commas between them.
pub fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
