//! The host that starts what it is told to.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use spinwire::Settings;

use super::end::{End, Run};
use super::process::{Process, Transcript};
use super::steps::{Program, STEPS};
use crate::exit::{print, verdict};
use crate::host::printable;
use crate::line::{Line, Protocol};

pub const SELFTEST: Protocol = Protocol { command: "selftest", version: 1 };

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// With the limit for each program. Answered by a [`Host`](super::end::Host).
    Describe(Duration),
    /// Answered by [`Started`].
    Start(Run),
    /// With the time that the process may still take. Answered by its [`Transcript`].
    End(Duration),
    /// Answered by `null`.
    Finish { summary: String, passed: bool },
}

#[derive(Serialize, Deserialize)]
pub enum Started {
    Listening(u16),
    NotInstalled,
    Failed(Transcript),
}

pub fn serve(settings: &Settings, address: SocketAddr) -> Result<ExitCode> {
    let (mut line, address) = Line::accept(SELFTEST, settings, address)?;
    let (mut end, mut process) = (None, None::<Process>);
    loop {
        match (line.hear()?, &end) {
            (Order::Describe(limit), _) => {
                line.tell(&end.insert(End::new(settings, limit)?).host)?
            }
            (Order::Start(run), Some(end)) => {
                let started = start(end, run, address, &mut process).unwrap_or_else(|error| {
                    let failure = Some(format!("{error:#}"));
                    Started::Failed(Transcript { failure, ..Transcript::default() })
                });
                line.tell(&started)?;
            }
            (Order::Start(_), None) => anyhow::bail!("the connector began without a greeting"),
            (Order::End(limit), _) => {
                line.tell(&process.take().map(|it| it.end(limit)).unwrap_or_default())?;
            }
            (Order::Finish { summary, passed }, _) => {
                line.tell(&())?;
                print(format_args!("{}; the connector has the report", printable(&summary)))?;
                return Ok(verdict(passed));
            }
        }
    }
}

/// The other programs meet by TCP, at the number of our own UDP port.
fn start(end: &End, run: Run, at: SocketAddr, slot: &mut Option<Process>) -> Result<Started> {
    let command = end.command(run, &at.ip().to_string(), at.port(), true)?;
    let mut process = match Process::start(command) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Started::NotInstalled),
        process => process?,
    };
    let port = match STEPS[run.step].program {
        Program::Perf => process.watch(run.limit, Process::announced_port),
        _ => process.watch(run.limit, |_| listens_by_tcp(at.port()).then_some(at.port())),
    };
    let Some(port) = port else { return Ok(Started::Failed(process.end(Duration::ZERO))) };
    *slot = Some(process);
    Ok(Started::Listening(port))
}

/// A trial connection would be taken for the client.
fn listens_by_tcp(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let port = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|row| {
        let cells = Vec::from_iter(row.split_whitespace());
        matches!(cells[..], [_, local, _, LISTEN, ..] if local.ends_with(&port))
    })
}
