//! The subcommands: their arguments, and what they print.

mod check;
mod draw;
mod init;
mod inputs;
mod link_report;
mod path;
mod path_in_tables;
mod report;
mod route;
mod what_if;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Compute and check the tables that OpenSM's torus-2QoS engine would load
    Route(route::Arguments),
    /// Check any fabric for credit loops, unreachable pairs, slow links and link load
    Check(check::Arguments),
    /// Judge named failures, or every single link and switch failure
    WhatIf(what_if::Arguments),
    /// Show each hop between two hosts, by a fabric's own tables or by torus-2QoS
    Path(path::Arguments),
    /// Write torus-2QoS.conf from the cabling, and point out miscabling
    Init(init::Arguments),
    /// Draw the torus as SVG, with failures, datelines, link load and a path
    Draw(draw::Arguments),
}

pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Route(arguments) => route::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::WhatIf(arguments) => what_if::run(&arguments),
        Command::Path(arguments) => path::run(&arguments),
        Command::Init(arguments) => init::run(&arguments),
        Command::Draw(arguments) => draw::run(&arguments),
    }
}
