//! The host that leads.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Result;

use super::end::{End, Host, Run};
use super::listener::{Order, Started};
use super::outcome::{Outcome, Status};
use super::process::{Process, Transcript};
use super::steps::{Program, RAILS, STEPS, Step};
use crate::line::Line;
use crate::span::SECOND;

pub struct Connector {
    pub line: Line,
    pub end: End,
    pub listener: Host,
    /// The listener's name or address.
    pub host: String,
    pub service_level: Option<u8>,
    pub duration: Duration,
    pub limit: Duration,
}

impl Connector {
    /// The data paths on which `step` runs.
    pub fn data_paths(&self, step: &Step) -> &'static [Option<&'static str>] {
        let is_direct = self.end.host.has_direct_path() || self.listener.has_direct_path();
        match step.program {
            Program::Perf if is_direct => &[Some("mlx5"), Some("libibverbs")],
            Program::Perf => &[Some("libibverbs")],
            _ => &[None],
        }
    }

    /// It fails only if the listener is lost.
    pub fn run(&mut self, place: usize, data_path: Option<&'static str>) -> Result<Outcome> {
        let (step, Self { service_level, duration, limit, .. }) = (&STEPS[place], &*self);
        let run = Run {
            step: place,
            avoids_direct_path: data_path == Some("libibverbs"),
            service_level: *service_level,
            duration: *duration,
            limit: *limit,
        };
        let outcome = Outcome::new(step, data_path);
        if step.program == Program::Path {
            return Ok(self.ask_path(outcome));
        }
        if step.name == RAILS
            && [&self.end.host, &self.listener].iter().any(|it| it.rails().count() < 2)
        {
            return Ok(outcome.with(Status::Skip, "it needs two ports on each host"));
        }
        let port = match self.line.ask(&Order::Start(run))? {
            Started::Listening(port) => port,
            Started::NotInstalled => {
                return Ok(outcome.with(Status::Skip, "not installed on the listener"));
            }
            Started::Failed(theirs) => return Ok(outcome.judge(None, Some(theirs))),
        };
        let ours = self.end.command(run, &self.host, port, false).map(Process::start);
        let ours = match ours {
            Ok(Ok(process)) => Ok(process.end(run.limit)),
            Ok(Err(error)) if error.kind() == ErrorKind::NotFound => {
                Err((Status::Skip, "not installed on the connector".into()))
            }
            Ok(Err(error)) => Err((Status::Fail, error.to_string())),
            Err(error) => Err((Status::Fail, format!("{error:#}"))),
        };
        let has_succeeded = ours.as_ref().is_ok_and(|ours| ours.failure.is_none());
        let theirs = self.line.ask(&Order::End(if has_succeeded { run.limit } else { SECOND }))?;
        Ok(match ours {
            Ok(ours) => outcome.judge(Some(ours), Some(theirs)),
            Err((status, why)) => outcome.with(status, why),
        })
    }

    fn ask_path(&mut self, outcome: Outcome) -> Outcome {
        let command = match self.listener.port() {
            Ok(port) if port.lid.is_none() => return outcome.with(Status::Skip, "RoCE has none"),
            port => port.and_then(|port| self.end.path_to(&port)),
        };
        match command.map(|command| Transcript::of(command, self.limit)) {
            Ok(answer) => {
                let level = answer.output["sl"].as_u64().and_then(|level| level.try_into().ok());
                self.service_level = self.service_level.or(level);
                outcome.judge(Some(answer), None)
            }
            Err(error) => outcome.with(Status::Fail, format!("{error:#}")),
        }
    }
}
