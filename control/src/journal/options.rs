//! Saying how a journal is kept.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Error;
use crate::error::require;

const SMALLEST_SEGMENT: u64 = 4 << 10;

/// Where and how a journal is kept. A plain path stands for the defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct JournalOptions {
    pub(crate) folder: PathBuf,
    pub(super) sync_interval: Duration,
    pub(super) retain_bytes: Option<u64>,
    pub(super) retain_for: Option<Duration>,
    segment_size: u64,
}

impl JournalOptions {
    /// The defaults for `folder`, which is made if it is not there. Everything is kept for good.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            sync_interval: Duration::from_millis(10),
            retain_bytes: None,
            retain_for: None,
            segment_size: 128 << 20,
        }
    }

    /// The least time from one sync to the next while nobody waits for one. The default is 10 ms.
    pub fn sync_interval(self, interval: Duration) -> Self {
        Self { sync_interval: interval, ..self }
    }

    /// Removes the oldest segments while the journal takes more than `bytes`, which is at least 16 KiB.
    pub fn retain_bytes(self, bytes: u64) -> Self {
        Self { retain_bytes: Some(bytes), ..self }
    }

    /// Removes each segment whose last message is older than `age`, which is at least a second.
    pub fn retain_for(self, age: Duration) -> Self {
        Self { retain_for: Some(age), ..self }
    }

    /// The size at which a new segment file is begun: at least 4 KiB, and 128 MiB by default. A quarter
    /// of [`retain_bytes`](Self::retain_bytes) is taken if that is less.
    pub fn segment_size(self, bytes: u64) -> Self {
        Self { segment_size: bytes, ..self }
    }

    pub(super) fn full_segment(&self) -> u64 {
        self.segment_size.min(self.retain_bytes.map_or(u64::MAX, |bytes| bytes / 4))
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let Self { folder, segment_size: size, retain_bytes, retain_for, .. } = self;
        require(!folder.as_os_str().is_empty(), "journal's folder", folder, "a path")?;
        require(*size >= SMALLEST_SEGMENT, "segment size", size, "4 KiB or more")?;
        let bytes = retain_bytes.unwrap_or(u64::MAX);
        require(bytes >= 4 * SMALLEST_SEGMENT, "size to retain", bytes, "16 KiB or more")?;
        let age = retain_for.unwrap_or(Duration::MAX);
        require(age.as_secs() > 0, "age to retain", age, "a second or more")
    }
}

impl<P: AsRef<Path>> From<P> for JournalOptions {
    fn from(folder: P) -> Self {
        Self::new(folder.as_ref())
    }
}
