//! `spinwire run`, with shell scripts for ranks.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use crate::shell_ranks;
use crate::support::command::{Running, program, run, spinwire, start};
use crate::support::until;

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

/// Starts a job, and waits for the first `count` lines of its output.
fn start_and_read(flags: &str, script: &str, count: usize) -> (Running, Vec<String>) {
    let mut job = start(&mut shell_ranks(flags, script));
    let output = BufReader::new(job.child.stdout.as_mut().unwrap());
    let lines = output.lines().take(count).map(Result::unwrap).collect();
    (job, lines)
}

fn signal(job: &Running, signal: Signal) {
    kill_process(Pid::from_child(&job.child), signal).unwrap();
}

fn is_running(process: &str) -> bool {
    // An ended process that nobody has collected has no program.
    Path::new("/proc").join(process).join("exe").exists()
}

#[test]
fn each_rank_knows_its_place_and_only_rank_0_reads_the_input() {
    let mut job = start(&mut shell_ranks(
        "-n 3",
        r#"echo "$PMI_RANK/$PMI_SIZE $(cat)"; echo "e$PMI_RANK" >&2"#,
    ));
    job.child.stdin.take().unwrap().write_all(b"typed").unwrap();
    let ended = job.end();
    assert_eq!(sorted_lines(&ended.errors), ["e0", "e1", "e2"]);
    assert_eq!(sorted_lines(&ended.text()), ["0/3 typed", "1/3 ", "2/3 "]);
}

#[test]
fn lines_stay_whole_even_if_written_in_parts_or_never_ended() {
    let script = r#"r=$PMI_RANK; for i in $(seq 200); do printf "$r-"; printf '%05000d' 0; echo "-$r"; done; printf "end$r""#;
    let text = run(&mut shell_ranks("-n 4", script)).text();
    let zeros = "0".repeat(5000);
    let lines = (0..4).flat_map(|rank| vec![format!("{rank}-{zeros}-{rank}"); 200]);
    assert!(lines.chain((0..4).map(|rank| format!("end{rank}"))).eq(sorted_lines(&text)));
}

#[test]
fn one_ranks_bytes_pass_unchanged_however_long_the_line() {
    let bytes = run(&mut shell_ranks("-n 1", r"head -c 3000000 /dev/zero; printf '\377'")).bytes();
    assert!(bytes == [vec![0; 3_000_000], vec![255]].concat());
}

#[test]
fn ranks_are_bound_to_cores_of_their_own_and_park_when_they_must_share() {
    let cores = spinwire::allowed_cores();
    let script = r#"echo "$(grep Cpus_allowed_list /proc/self/status | cut -f2) $SPINWIRE_IDLE""#;
    let seen = |flags: String| {
        BTreeSet::from_iter(run(&mut shell_ranks(&flags, script)).text().lines().map(String::from))
    };
    let each = |idle| BTreeSet::from_iter(cores.iter().map(|core| format!("{core} {idle}")));
    assert_eq!(seen(format!("-n {}", cores.len())), each(""));
    assert_eq!(seen(format!("-n {}", cores.len() + 1)), each("park"));
    let unbound = run(program("sh").args(["-c", script])).text();
    assert_eq!(seen(format!("--no-bind -n {}", cores.len())), [unbound.replace('\n', "")].into());
    let mut chosen = shell_ranks(&format!("-n {}", cores.len() + 1), "echo $SPINWIRE_IDLE");
    assert!(run(chosen.env("SPINWIRE_IDLE", "spin")).text().lines().all(|idle| idle == "spin"));
}

#[test]
fn the_first_failing_rank_ends_the_job_with_its_status() {
    for (failure, status, words) in [
        ("exit 7", 7, "rank 1 exited with status 7"),
        ("kill -KILL $$", 137, "rank 1 was killed by SIGKILL"),
        ("echo cmd=abort exitcode=9 >&$PMI_FD", 9, "rank 1 aborted the job"),
        ("echo cmd=abort exitcode=256 >&$PMI_FD", 1, "rank 1 aborted the job"),
    ] {
        let script = format!("trap '' TERM; [ $PMI_RANK != 1 ] || {{ {failure}; }}; sleep 600");
        run(spinwire("run -n 3 --grace 50ms -- bash -c").arg(script)).assert_fails(status, words);
    }
}

#[test]
fn a_request_to_spawn_gets_one_answer_however_many_lines_it_has() {
    let script = r#"
        for n in 1 2; do printf '%s\n' mcmd=spawn 'arg1=a cmd=abort' totspawns=2 spawnssofar=$n endcmd; done >&$PMI_FD
        echo cmd=get_appnum >&$PMI_FD
        for n in 1 2; do read -r answer code _ <&$PMI_FD; echo $answer $code; done"#;
    let answers = run(spinwire("run -n 1 -- bash -c").arg(script)).text();
    assert_eq!(answers, "cmd=spawn_result rc=1\ncmd=appnum rc=0\n");
}

#[test]
fn a_lower_rank_that_fails_in_consequence_is_not_blamed() {
    let script = r#"echo "$PMI_RANK $$ $PPID"; exec sleep 600"#;
    let (job, mut lines) = start_and_read("-n 2", script, 2);
    lines.sort_unstable();
    let id = |rank: usize, word| lines[rank].split(' ').nth(word).unwrap();
    let send = |process: &str, signal| {
        kill_process(Pid::from_raw(process.parse().unwrap()).unwrap(), signal).unwrap();
    };
    let await_state = |process: &str, state: &str| {
        until(|| fs::read_to_string(format!("/proc/{process}/stat")).unwrap().contains(state));
    };
    // As on a busy host, the supervisor gets to run only when both have ended.
    let supervisor = id(0, 2);
    send(supervisor, Signal::STOP);
    await_state(supervisor, ") T ");
    for (rank, signal) in [(1, Signal::KILL), (0, Signal::TERM)] {
        send(id(rank, 1), signal);
        await_state(id(rank, 1), ") Z ");
    }
    send(supervisor, Signal::CONT);
    job.end().assert_fails(137, "rank 1 was killed by SIGKILL");
}

#[test]
fn a_filter_that_a_rank_leaves_behind_finishes_its_output() {
    let script = "exec > >(sleep 0.2; cat); echo kept";
    assert_eq!(run(spinwire("run -n 1 --grace 10m -- bash -c").arg(script)).text(), "kept\n");
}

#[test]
fn signals_reach_every_rank() {
    let script = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo ready; while :; do sleep 0.05; done 2>&-";
    let (mut job, _) = start_and_read("-n 3 --grace 60s", script, 3);
    signal(&job, Signal::USR1);
    let output = BufReader::new(job.child.stdout.as_mut().unwrap());
    assert!(output.lines().take(3).map(Result::unwrap).eq(["usr1"; 3]));
    signal(&job, Signal::TERM);
    assert_eq!(job.end().text(), "term\n".repeat(3));
}

#[test]
fn a_signal_ends_the_job_though_ranks_ignore_it_and_nobody_reads_their_output() {
    let (mut job, _) =
        start_and_read("-n 2 --grace 50ms", "trap '' TERM; \"$0\" ping >&2; exec yes", 1);
    let _stalled = job.child.stdout.take();
    signal(&job, Signal::TERM);
    job.end().assert_fails(137, "killed by SIGKILL");
}

#[test]
fn a_signal_ends_the_job_though_nobody_reads_its_errors_either() {
    let (_stalled, mut errors) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&errors, true).unwrap();
    while errors.write(&[0; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&errors, false).unwrap();
    let mut job = shell_ranks("-n 1", "echo ready; exec sleep 600").stderr(errors).spawn().unwrap();
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    kill_process(Pid::from_child(&job), Signal::TERM).unwrap();
    until(|| job.try_wait().unwrap().is_some());
    assert_eq!(job.wait().unwrap().code(), Some(143));
}

#[test]
fn no_process_outlives_the_job_however_it_ends() {
    let script = "echo $PPID; echo $$; setsid sleep 600 & echo $!; (sleep 600 & echo $!); cat";
    for victim in ["the command", "the supervisor", "nobody"] {
        let (mut job, processes) = start_and_read("-n 1 --grace 500ms", script, 4);
        assert!(processes.iter().all(|process| is_running(process)));
        match victim {
            "the command" => signal(&job, Signal::KILL),
            "the supervisor" => {
                kill_process(Pid::from_raw(processes[0].parse().unwrap()).unwrap(), Signal::KILL)
                    .unwrap();
            }
            _ => drop(job.child.stdin.take()),
        }
        until(|| !processes.iter().any(|process| is_running(process)));
        assert_eq!(job.end().code == Some(0), victim == "nobody");
    }
}

#[test]
fn a_process_that_the_shell_started_beside_the_job_is_spared() {
    let script = r#"exec "$0" run -n 2 echo hello > >(cat >/dev/null; sleep 0.2; echo spared)"#;
    assert_eq!(run(program("bash").args(["-c", script, crate::SPINWIRE])).text(), "spared\n");
}

#[test]
fn a_reader_that_leaves_ends_the_job_and_a_full_disk_fails_it() {
    let (mut job, _) = start_and_read("-n 2", "exec yes", 1);
    job.child.stdout = None;
    job.end().assert_fails(141, "SIGPIPE");
    let full = fs::File::create("/dev/full").unwrap();
    run(spinwire("run -n 2 echo hello").stdout(full)).assert_fails(1, "No space left");
}

#[test]
fn wrong_usage_is_named() {
    for (arguments, words) in [
        ("-n 2 -- no-such-program", "\"no-such-program\" was not found"),
        ("-n 2 -- /etc/passwd", "cannot be run"),
        ("-n 2 --", "<COMMAND>"),
        ("-- true", "--ranks"),
        ("-n 0 -- true", "1..=4096"),
        ("-n 1000000 -- true", "1..=4096"),
        ("-n -1 -- true", "'-1' for '--ranks"),
        ("-n two -- true", "'two' for '--ranks"),
    ] {
        run(&mut spinwire(&format!("run {arguments}"))).assert_fails(2, words);
    }
    let limited =
        run(program("sh").args(["-c", r#"ulimit -n 64; "$0" run -n 50 true"#, crate::SPINWIRE]));
    limited.assert_fails(1, "50 ranks need 182 open files");
}
