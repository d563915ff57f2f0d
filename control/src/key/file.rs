//! Reading and making a key file. Its text passes only through memory that no core dump holds.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::Keyring;
use super::secret::{hidden_memory, wiping};
use crate::Error;

/// Room for some 5,000 credentials.
const LARGEST: usize = 1 << 20;
/// Unoptimised, the decoder's vector code takes about half of this.
const DECODING_STACK: usize = 64 << 10;

pub fn default_path() -> Result<PathBuf, Error> {
    let name = PathBuf::from("spinwire/key");
    match dirs::config_dir() {
        Some(folder) => Ok(folder.join(name)),
        None => Err(Error::KeyFile { path: name, error: io::Error::other("HOME is not set") }),
    }
}

pub fn read(path: &Path) -> Result<Keyring, Error> {
    let failed = |error| Error::KeyFile { path: path.into(), error };
    let mut file = File::open(path).map_err(failed)?;
    let metadata = file.metadata().map_err(failed)?;
    // Root may share one with a group, as Kubernetes and systemd do.
    if metadata.mode() & if metadata.uid() == 0 { 0o027 } else { 0o077 } != 0 {
        return Err(Error::ExposedKey { path: path.into() });
    }
    parse(&mut file, path)
}

fn parse(file: &mut impl Read, path: &Path) -> Result<Keyring, Error> {
    let failed = |error| Error::KeyFile { path: path.into(), error };
    // Only the pages that are used take memory.
    let mut memory = hidden_memory(4 * LARGEST).map_err(failed)?;
    let text = wiping::<DECODING_STACK, _>(|| read_text(file, &mut memory)).map_err(failed)?;
    Keyring::parse(text, &format!("{path:?}"))
}

fn read_text<'a>(file: &mut impl Read, memory: &'a mut [u8]) -> io::Result<&'a str> {
    let (raw, text) = memory.split_at_mut(LARGEST);
    let mut len = 0;
    while let more @ 1.. = file.read(&mut raw[len..])? {
        len += more;
    }
    let (_, _, written, is_damaged) =
        encoding_rs::UTF_8.new_decoder().decode_to_utf8(&raw[..len], text, true);
    if len == LARGEST {
        return Err(io::Error::other("a key file must be smaller than 1 MiB"));
    }
    let text = str::from_utf8(&text[..written]).ok().filter(|it| !is_damaged && !it.contains('\0'));
    text.ok_or_else(|| io::Error::other("it is not text; save it as UTF-8"))
}

/// Writes a new key and a line end.
pub fn write_new_key(to: &mut impl Write) -> io::Result<()> {
    let mut memory = hidden_memory(32 + 65)?;
    let (random, line) = memory.split_at_mut(32);
    super::fill_with_random(random)?;
    hex::encode_to_slice(&*random, &mut line[..64]).expect("two digits for each byte");
    line[64] = b'\n';
    to.write_all(line)
}

/// Returns whether this call made the file. Processes that start together all end up with the one key
/// that reached the name first.
pub fn create(path: &Path) -> io::Result<bool> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    write_new_key(&mut draft)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        made => Ok(made.is_ok()),
    }
}

/// Reads `bytes` as a key file. If they are one, other line ends must give the same keys, and the
/// credentials that are made from them must read back.
#[doc(hidden)]
pub fn fuzz(mut bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Ok(ring) = parse(&mut bytes, Path::new("fuzz")) else { return };
    let summary = |text: &str| Some(Vec::from_iter(Keyring::parse(text, "").ok()?.summary()));
    assert!(["\r", "\r\n"].iter().all(|end| summary(&text.replace('\n', end)) == summary(&text)));
    let name = text.lines().next_back().unwrap_or_default();
    if let Ok(lines) = ring.dial_credentials(name) {
        let holder =
            Keyring::parse(&lines.join("\n"), "").expect("credentials that were just made");
        assert_eq!(holder.dials(name), ring.accepts(name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn garbled_key_files_are_refused_or_read_alike_with_any_line_ends() {
        let key = "0123456789abcdef".repeat(4);
        let ring = Keyring::parse(&key, "a test").unwrap();
        let group: std::net::SocketAddrV4 = "239.1.2.3:7500".parse().unwrap();
        let made = [ring.dial_credentials("desk"), ring.subscribe_credentials(group)];
        let [dial, subscribe] = made.map(|lines| lines.unwrap().remove(0));
        let words =
            [&*key, &dial, &subscribe, "\n", "\n", "\n", "\r", " ", "#", "\"", "\u{feff}", "é"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let text: String = (0..random.u8(1..8)).filter_map(|_| random.choice(words)).collect();
            let mut bytes = text.into_bytes();
            fuzz(&bytes);
            let place = random.usize(..bytes.len());
            bytes[place] = random.u8(..);
            fuzz(&bytes);
        }
    }
}
