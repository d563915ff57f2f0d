//! The `spinwire` command.

mod blocking;
mod decrypt;
mod doctor;
mod env;
mod exit;
mod fabric;
mod feed;
mod host;
mod info;
mod input;
mod jitter;
mod key;
mod line;
mod link_options;
mod manual;
mod path;
mod perf;
mod ping;
mod pipe;
mod run;
mod selftest;
mod span;
mod stat;
mod tune;
mod xdp_helper;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Kernel-bypass messaging: benchmarks and operator tools.
#[derive(Parser)]
#[command(name = "spinwire", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, load, message rate and bandwidth, and compare results
    #[command(subcommand)]
    Perf(perf::Perf),
    /// Carry the connector's standard input to the listener's standard output
    Pipe(pipe::Pipe),
    /// Start the ranks of a job on this host
    Run(run::Run),
    /// Check, under any launcher, that every rank of a job reaches every other
    Ping(ping::Ping),
    /// Publish each line of standard input to a group
    Pub(feed::Pub),
    /// Print each message of a group as a line
    Sub(feed::Sub),
    /// Keep a group's messages in a journal
    Record(feed::Record),
    /// Print the messages of a journal, or publish them again
    Replay(feed::Replay),
    /// Check a journal, and say what it holds
    Journal(feed::Check),
    /// Make a key, derive narrow credentials, or show which keys are in use
    #[command(subcommand)]
    Key(key::Key),
    /// Decrypt a capture with a key log, for the dissector
    Decrypt(decrypt::Decrypt),
    /// Show the links, devices, sockets and cores that a node would have here
    Info(info::Info),
    /// Ask the InfiniBand subnet administrator for the path to a port
    Path(path::Path),
    /// Check what decides latency and start-up on this host, and give the remedies
    Doctor(doctor::Doctor),
    /// Try every verbs feature between two hosts, measure, and write one report
    Selftest(selftest::Selftest),
    /// Spin on cores, count what interrupts them, and rank them
    Jitter(jitter::Jitter),
    /// Measure this host or a pair, and write a settings file and a script of host changes
    Tune(tune::Tune),
    /// Print the completion script for a shell
    Completions(manual::Completions),
    /// Write a man page for each command
    ManPages(manual::ManPages),
    /// Show the counters of this host's nodes, and what they wait for
    Stat(stat::Stat),
    /// Watch this host's nodes live
    Top(stat::Top),
    /// Check InfiniBand fabrics, and route and plan tori, offline
    #[command(subcommand)]
    Fabric(fabric::Command),
    /// Print the variables that make Open MPI or MPICH run on Spinwire
    Env(env::Env),
    /// Let programs without privileges use the xdp link
    XdpHelper(xdp_helper::XdpHelper),
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Perf(perf) => perf::run(perf),
        Command::Pipe(pipe) => pipe::run(pipe),
        Command::Run(job) => run::run(job),
        Command::Ping(ping) => ping::run(ping),
        Command::Pub(publisher) => publisher.run(),
        Command::Sub(subscriber) => subscriber.run(),
        Command::Record(record) => record.run(),
        Command::Replay(replay) => replay.run(),
        Command::Journal(check) => check.run(),
        Command::Key(key) => key.run(),
        Command::Decrypt(decrypt) => decrypt.run(),
        Command::Info(info) => info::run(info),
        Command::Doctor(doctor) => doctor::run(doctor),
        Command::Selftest(selftest) => selftest::run(selftest),
        Command::Jitter(jitter) => jitter::run(jitter),
        Command::Tune(tune) => tune::run(tune),
        Command::Completions(completions) => completions.run(Arguments::command()),
        Command::ManPages(pages) => pages.run(Arguments::command()),
        Command::Stat(stat) => stat::run(stat),
        Command::Path(path) => path::run(path),
        Command::Top(top) => top.run(),
        Command::Fabric(command) => fabric::run(command),
        Command::XdpHelper(helper) => helper.run(),
        Command::Env(env) => env::run(env),
    }
}

fn main() -> ExitCode {
    exit::status(run(Arguments::parse().command))
}
