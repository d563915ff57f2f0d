//! How every subcommand ends: 0 for success, 1 for a failure or a negative verdict, 2 for wrong
//! usage or an unreadable input.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context;

use crate::blocking::Blocking;

/// An error that the user mends by changing the command line or an input file.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct BadInput(anyhow::Error);

/// Marks an error as wrong usage or unreadable input. Context may be added before or after.
pub fn bad_input(error: impl Into<anyhow::Error>) -> anyhow::Error {
    BadInput(error.into()).into()
}

/// The status of a command that ran to its end and has printed its verdict.
pub fn verdict(positive: bool) -> ExitCode {
    if positive { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints a result and a line end. Unlike `println!`, it takes a reader that has left, as in
/// `spinwire … | head`, for no error, so the status still tells the verdict.
pub fn print(result: impl Display) -> anyhow::Result<()> {
    print_to(Blocking(io::stdout().lock()), result).context("cannot write to standard output")
}

fn print_to(output: impl Write, result: impl Display) -> io::Result<()> {
    let mut output = BufWriter::new(output);
    match writeln!(output, "{result}").and_then(|()| output.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Prints progress, a warning or an error on standard error.
pub fn note(message: impl Display) {
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(Blocking(io::stderr().lock()), "{message}");
}

/// Reports the error of a subcommand, if any, and gives the status of the process.
pub fn status(outcome: anyhow::Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        note(format_args!("error: {error:#}"));
        ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
    })
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn bad_input_keeps_its_status_and_causes_under_context() {
        let error = bad_input(anyhow!("no such file").context("a.net")).context("topology");
        assert_eq!(format!("{error:#}"), "topology: a.net: no such file");
        assert_eq!(status(Err(error)), ExitCode::from(2));
    }

    #[test]
    fn other_errors_are_failures() {
        assert_eq!(status(Err(anyhow!("the peer died"))), ExitCode::FAILURE);
    }

    #[test]
    fn a_reader_that_left_is_no_error_but_a_full_disk_is() {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        assert!(print_to(writer, "result").is_ok());
        assert!(print_to(std::fs::File::create("/dev/full").unwrap(), "result").is_err());
    }
}
