//! The launchers of MPICH, Open MPI and Slurm, each with six ranks on two hosts.

use std::process::Command;

use crate::calls::every_call;
use crate::hosts::script;
use crate::support::command::{program, run};
use crate::{SPINWIRE, bad_report, is_playing, play};

fn prefix_of(mpi: &str) -> String {
    run(script("mpi/install").arg(mpi)).text().trim().into()
}

/// `launcher` followed by `words`, with two hosts for it to use.
fn on_two_hosts(launcher: &str, words: &str) -> Command {
    let mut command = script("lab/with-hosts");
    command.args(["2", launcher]).args(words.split_whitespace());
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command
}

fn try_out(launcher: impl Fn() -> Command) {
    if is_playing("rank") {
        return every_call();
    }
    assert_eq!(play(&mut launcher(), "rank"), 6);

    // Rank 4 cannot reach the other host, and the findings are too long for one value of PMI.
    let job =
        r#"r=${PMI_RANK-$PMIX_RANK}; [ $r != 4 ] || set -- --link shm; exec "$0" ping --json "$@""#;
    let report = bad_report(&run(launcher()
        .args(["sh", "-c", job, SPINWIRE])
        .env("SPINWIRE_PEER_TIMEOUT", "60s")));
    assert_eq!(
        [&report["hosts"], &report["pairs_ok"], &report["pairs_failed"]],
        [2, 24, 6],
        "{report}"
    );
    assert_eq!(
        [&report["failed"][0]["from_host"], &report["failed"][0]["to_host"]],
        ["host0", "host1"]
    );
}

#[test]
#[ignore = "needs root, and MPICH from conda-forge; tests/lab/run runs it"]
fn under_hydra() {
    let words = "-launcher ssh -launcher-exec /run/bin/lab-ssh -hosts host0:3,host1:3 -n 6";
    try_out(|| on_two_hosts(&format!("{}/bin/mpiexec", prefix_of("mpich")), words));
}

#[test]
#[ignore = "needs root, and Open MPI from conda-forge; tests/lab/run runs it"]
fn under_mpirun_of_open_mpi_5() {
    let words = "--prtemca plm_ssh_agent lab-ssh --bind-to none --host host0:3,host1:3 -n 6";
    try_out(|| on_two_hosts(&format!("{}/bin/mpirun", prefix_of("openmpi")), words));
}

#[test]
#[ignore = "needs root and Debian's Open MPI; tests/lab/run runs it"]
fn under_mpirun_of_debian() {
    let words = "--mca plm_rsh_agent lab-ssh --bind-to none --host host0:3,host1:3 -n 6";
    try_out(|| on_two_hosts("mpirun.openmpi", words));
}

#[test]
#[ignore = "needs root and Debian's Slurm; tests/lab/run runs it"]
fn under_slurm() {
    if !is_playing("rank") && !is_playing("user") {
        return assert_eq!(play(&mut script("lab/with-slurm"), "user"), 1);
    }
    let srun = |mpi: &str| {
        let mut command = program("srun");
        command
            .args(["--mpi", mpi, "--nodes=2", "--ntasks-per-node=3"])
            .env_remove("SPINWIRE_BIND");
        command
    };
    try_out(|| srun("pmi2"));
    if is_playing("user") {
        try_out(|| srun("pmix"));
        let one_is_late = r#"[ $PMIX_RANK != 4 ] || exec sleep 600; exec "$0" ping"#;
        let job = ["--kill-on-bad-exit", "sh", "-c", one_is_late, SPINWIRE];
        let ended = run(srun("pmix").env("SLURM_PMIX_TIMEOUT", "1").args(job));
        assert!(ended.errors.contains("within its PMIxTimeout"), "{}", ended.errors);
        run(srun("none").args([SPINWIRE, "ping"])).assert_fails(1, "add --mpi=pmi2");
    }
}

#[test]
#[ignore = "needs root, and MPICH from conda-forge; tests/lab/run runs it"]
fn an_mpich_program_runs_under_our_launcher() {
    let python = format!("{}/bin/python", prefix_of("mpich"));
    let mpi = |code: &str| {
        let code = format!("from mpi4py.MPI import COMM_WORLD as world\n{code}");
        run(script("lab/with-hosts").args(["0", SPINWIRE, "run", "-n", "3", &python, "-c", &code]))
    };
    assert_eq!(mpi("print(world.allreduce(world.rank + 1))").text(), "6\n".repeat(3));
    mpi("world.Abort(5) if world.rank == 1 else world.Barrier()").assert_fails(5, "rank 1");
}
