//! The lines of PMI-1: `cmd=name key=value ...`, one each way.

/// The longest line that either end of ours takes. A list of missing ranks can be long.
pub const LONGEST_LINE: usize = 64 << 10;
/// The key under which `spinwire run` lists the ranks that are not at the barrier. Its refusal of a
/// barrier has a field of that name too.
pub const MISSING: &str = "spinwire.missing";
/// The key under which a launcher says which ranks share a host.
pub const MAPPING: &str = "PMI_process_mapping";

pub struct Line(String);

impl Line {
    /// Takes the first whole line out of `bytes`.
    pub fn take(bytes: &mut Vec<u8>) -> Option<Self> {
        let end = bytes.iter().position(|&byte| byte == b'\n')?;
        let line = Self(String::from_utf8_lossy(&bytes[..end]).into());
        bytes.drain(..=end);
        Some(line)
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn field(&self, key: &str) -> Option<&str> {
        self.0.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn command(&self) -> &str {
        self.field("cmd").unwrap_or_default()
    }

    /// Some answers that cannot fail carry no code.
    pub fn is_success(&self) -> bool {
        self.field("rc").is_none_or(|code| code == "0")
    }
}
