//! What every command owes its caller: a man page, completion, no colour in a pipe, and no panic
//! when the reader leaves.

use std::fs::File;
use std::io::Read;
use std::process::Command;

use crate::support::command::{program, run, spinwire, start};

/// One quick run of each command that prints a result by itself.
const RUNS: &[&str] = &[
    "--help",
    "--version",
    "completions zsh",
    "doctor --timeout 100s",
    "doctor --timeout 100s --json",
    "fabric init --topology ring-3/fabric.net",
    "fabric check --topology ring-3/fabric.net --tables ring-3",
    "fabric what-if --topology ring-3/fabric.net --torus ring-3/torus-2QoS.conf",
    "info",
    "info --settings",
    "jitter --duration 1ms",
    "key new",
    "key show",
    "perf latency --duration 1ms",
    "ping",
    "stat",
    "stat --json",
    "run -n 2 -- echo hello",
];

fn command(words: &str) -> Command {
    let mut command = spinwire(words);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fabric/recorded"));
    command.env("SPINWIRE_IDLE", "yield").env("TERM", "xterm");
    command.env_remove("NO_COLOR").env_remove("CLICOLOR").env_remove("CLICOLOR_FORCE");
    command
}

/// Every command and subcommand below `words`, as the help lists them.
fn commands_below(words: &str) -> Vec<String> {
    let help = run(&mut spinwire(&format!("{words} -h"))).text();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names =
        listed.take_while(|line| !line.is_empty()).filter_map(|line| line[2..].split(' ').next());
    let commands = names.filter(|name| !["", "help"].contains(name));
    let commands = commands.map(|name| format!("{words} {name}").trim().to_owned());
    commands.flat_map(|command| [commands_below(&command), vec![command]].concat()).collect()
}

#[test]
fn a_pipe_gets_no_colour_and_closing_it_changes_no_status() {
    for words in RUNS {
        let read = run(&mut command(words));
        assert!(!read.output.is_empty(), "{words}: {}", read.errors);
        assert!(!read.output.contains(&0x1b) && !read.errors.contains('\x1b'), "{words}");
        let (_, closed) = std::io::pipe().unwrap();
        let mut unread = command(words);
        let status = unread.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap();
        assert_eq!(status.code(), read.code, "{words}");
    }
}

#[test]
fn a_terminal_gets_colour_unless_the_user_wants_none() {
    for no_colour in [None, Some(("NO_COLOR", "1"))] {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let doctor = start(command("doctor").envs(no_colour).stdout(terminal.slave));
        let (mut screen, mut line) = (File::from(terminal.master), [0; 8]);
        screen.read_exact(&mut line).unwrap();
        assert_eq!(line.contains(&0x1b), no_colour.is_none());
        drop(doctor);
    }
}

#[test]
fn every_command_has_a_man_page_and_help_that_survives_a_closed_pipe() {
    let folder = tempfile::tempdir().unwrap();
    run(spinwire("man-pages --out").arg(folder.path())).text();
    let commands = commands_below("");
    assert!(commands.iter().any(|command| command == "fabric what-if"), "{commands:?}");
    for words in commands {
        let page = folder.path().join(format!("spinwire-{}.1", words.replace(' ', "-")));
        assert!(std::fs::read_to_string(page).expect(&words).contains(".SH SYNOPSIS"));
        let (_, closed) = std::io::pipe().unwrap();
        assert_eq!(run(spinwire(&format!("{words} --help")).stdout(closed)).code, Some(0));
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = run(&mut spinwire("completions bash")).text();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    let complete = r#". "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _spinwire "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
    for (typed, offered) in
        [("doc", "doctor"), ("jitter --thr", "--threshold"), ("info --link v", "verbs")]
    {
        let mut bash = program("bash");
        bash.args(["-c", complete]).arg(file.path()).arg("spinwire").args(typed.split(' '));
        assert_eq!(run(&mut bash).text().trim(), offered);
    }
}
