//! The names of a journal's segments.

use std::path::{Path, PathBuf};

use spinwire_dataplane::wire::group::FAR;

use super::error::{JournalError, cannot};

/// Segments are in the order of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    pub first: u64,
    /// Counts segments, since one without a message has the `first` of the next.
    pub serial: u64,
}

impl SegmentName {
    pub fn path(self, folder: &Path) -> PathBuf {
        folder.join(self.text())
    }

    fn text(self) -> String {
        format!("{:020}-{:08}.journal", self.first, self.serial)
    }

    fn parse(text: &str) -> Option<Self> {
        let (first, serial) = text.strip_suffix(".journal")?.split_once('-')?;
        let name = Self { first: first.parse().ok()?, serial: serial.parse().ok()? };
        ((1..FAR).contains(&name.first) && name.serial < FAR && name.text() == text).then_some(name)
    }
}

/// Folds the segments, in no order.
fn fold<T>(
    folder: &Path,
    start: T,
    mut add: impl FnMut(T, SegmentName) -> T,
) -> Result<T, JournalError> {
    let folded = std::fs::read_dir(folder).and_then(|mut entries| {
        entries.try_fold(start, |all, entry| {
            let name = entry?.file_name().to_str().and_then(SegmentName::parse);
            Ok(name.into_iter().fold(all, &mut add))
        })
    });
    folded.map_err(cannot("list", folder))
}

pub fn first(
    folder: &Path,
    fits: impl Fn(SegmentName) -> bool,
) -> Result<Option<SegmentName>, JournalError> {
    fold(folder, None, |best: Option<_>, it| best.into_iter().chain(fits(it).then_some(it)).min())
}

pub fn last(
    folder: &Path,
    fits: impl Fn(SegmentName) -> bool,
) -> Result<Option<SegmentName>, JournalError> {
    fold(folder, None, |best, it| best.max(fits(it).then_some(it)))
}

pub fn all(folder: &Path) -> Result<Vec<SegmentName>, JournalError> {
    let mut names = fold(folder, Vec::new(), |mut names, it| {
        names.push(it);
        names
    })?;
    names.sort();
    Ok(names)
}
