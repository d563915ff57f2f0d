//! The warnings that the InfiniBand tools print, which people capture along with the output.

use std::path::Path;

use crate::exit;
use crate::fabric::wording::counted;

/// How the libraries' messages begin. They go to standard error, which is not buffered, so they
/// may land in the middle of a line of the output.
const OPENINGS: [&str; 3] = ["ibwarn: ", "ibpanic: ", "SubnGet("];

/// The lines of one kind that were passed over in a file.
#[derive(Default)]
pub struct Skipped {
    count: usize,
    first_line: usize,
}

/// Where in a line a message begins. It runs to the end of the line.
pub fn start(line: &str) -> Option<usize> {
    let opening = OPENINGS.iter().filter(|it| line.contains(*it)).filter_map(|it| line.find(it));
    opening.min().or_else(|| (line.contains("iberror: ") || names_source(line)).then_some(0))
}

/// `src/query_smp.c:199; umad (DR path …) bad status 110`
fn names_source(line: &str) -> bool {
    line.contains(".c:") && line.split_whitespace().next().is_some_and(|it| it.contains(".c:"))
}

impl Skipped {
    pub fn add(&mut self, line: usize) {
        if self.count == 0 {
            self.first_line = line;
        }
        self.count += 1;
    }

    pub fn warn(&self, path: &Path, what: &str) {
        if self.count > 0 {
            exit::note(format_args!(
                "warning: {}, line {}: skipped {} {what}",
                path.display(),
                self.first_line,
                counted(self.count, "line")
            ));
        }
    }
}
