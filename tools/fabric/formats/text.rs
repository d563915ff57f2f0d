//! Reading text line by line, with errors that name file and line, and writing files whole.

use std::borrow::Cow;
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use spinwire_control::text::{self, Lines};
pub use spinwire_control::text::{cells, content, quoted};

use crate::exit::bad_input;

const BUFFER: usize = 256 << 10;

/// Hands over each line that is not blank or a `#` comment, trimmed, with its number.
pub fn for_each_line(path: &Path, mut read: impl FnMut(&str, usize) -> Result<()>) -> Result<()> {
    let mut lines = Lines::open(path).map_err(bad_input)?;
    while let Some((whole, number)) = lines.next_untrimmed().map_err(bad_input)? {
        let whole = without_escapes(whole);
        let line = content(&whole);
        if !line.is_empty()
            && let Err(mut cause) = read(line, number)
        {
            if !whole.ends_with('\n') {
                cause = anyhow!("{cause:#}; the file ends within this line, and may be incomplete");
            }
            return Err(at_line(path, number, cause));
        }
    }
    Ok(())
}

/// The log of a terminal has the codes of its prompt, even at the start of a tool's output.
pub fn without_escapes(line: &str) -> Cow<'_, str> {
    if line.contains('\x1b') { console::strip_ansi_codes(line) } else { line.into() }
}

pub fn at_line(path: &Path, number: usize, cause: anyhow::Error) -> anyhow::Error {
    bad_input(cause.context(format!("{}, line {number}", path.display())))
}

/// A number in decimal or, after `0x`, in hexadecimal.
pub fn number<T: TryFrom<u64>>(word: Option<&str>, what: &str) -> Result<T> {
    let word = word.with_context(|| format!("the {what} is missing"))?;
    text::number(word).with_context(|| format!("{} is not a valid {what}", quoted(word)))
}

/// A number from 0 to 15.
pub fn nibble(word: Option<&str>, what: &str) -> Result<u8> {
    let value = number(word, what)?;
    ensure!(value < 16, "{what} {value} is over 15");
    Ok(value)
}

/// Replaces a file in one step, so that a failure leaves the old one as it was.
pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let attempt = || -> io::Result<()> {
        let write_to = |file: &File| {
            let mut output = BufWriter::with_capacity(BUFFER, file);
            write(&mut output).and_then(|()| output.flush())
        };
        // Renaming would replace a link or a device such as /dev/stdout, not write to it.
        if path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
            return write_to(&File::create(path)?);
        }
        let folder = path.parent().unwrap_or(path);
        let draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        write_to(draft.as_file())?;
        Ok(draft.persist(path).map(drop)?)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}
