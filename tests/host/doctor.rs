//! Doctor on recorded hosts.

use crate::support::command::{run, spinwire};
use crate::tree::{CPUS, PORT, Tree};

#[test]
fn what_a_virtual_machine_hides_is_unknown_and_what_it_shows_is_judged() {
    let tree = Tree::recorded("virtual-machine");
    tree.put(&format!("{CPUS}/isolated"), "1");
    let diagnosis = tree.doctor("");
    for hidden in ["hypervisor", "isolation", "smt", "governor", "idle_states", "numa"] {
        diagnosis.says(hidden, "warn", &["unknown: "]);
    }
    diagnosis.says("cores", "ok", &["polls on 1"]);
    diagnosis.says("clock_source", "ok", &["tsc"]);
    diagnosis.says("interrupts", "warn", &["virtio1-req.0 (IRQ 36", "echo 0 > /proc/irq/36/"]);
    diagnosis.says("nohz_full", "warn", &["CONFIG_NO_HZ_FULL", "nohz_full=1 "]);
    diagnosis.says("rdma_ports", "ok", &["none"]);
    tree.doctor("--link verbs").says("rdma_ports", "fail", &["ib_uverbs"]);
    tree.doctor("--cores 0-1").says("nohz_full", "warn", &["nohz_full=1 ", "leave core 0"]);
}

#[test]
fn each_fault_of_an_untuned_server_has_its_exact_remedy() {
    let diagnosis = Tree::server().doctor("");
    diagnosis.says("hypervisor", "ok", &[]);
    diagnosis.says("locked_memory", "fail", &["8MiB", "12.2 MiB", "ulimit -l unlimited"]);
    for (name, found, remedy) in [
        ("isolation", "cores 6-7", "isolcpus=managed_irq,domain,6-7"),
        ("nohz_full", "cores 6-7", "nohz_full=6-7 rcu_nocbs=6-7"),
        ("smt", "cores 2-3", "echo 0 > /sys/devices/system/cpu/cpu3/online"),
        ("governor", "powersave", "echo performance > /sys/devices/system/cpu/cpu6/cpufreq/"),
        ("idle_states", "enter C6 (170 us to wake)\n", "cpu7/cpuidle/state2/disable"),
        ("interrupts", "3b:00.0 (IRQ 92, 812 so far)\n", "echo 4-5 > /proc/irq/92/smp_aff"),
        ("clock_source", "hpet", "echo tsc > "),
        ("numa", "node 0, at a distance of 21", "from 0-1,4-5"),
        ("huge_pages", "takes 8", "sysctl -w vm.nr_hugepages=16"),
        ("socket_buffers", "208KiB", "sysctl -w net.core.rmem_max=4194304"),
        ("cross_memory_attach", "is 1", "sysctl -w kernel.yama.ptrace_scope=0"),
        ("cross_memory_attach", "is 1", "under one launcher need no change"),
        ("rdma_gids", "no routable", "ip address add ADDRESS/PREFIX dev ens1"),
        ("mtu", "1500", "ip link set ens1 mtu 9000"),
    ] {
        diagnosis.says(name, "warn", &[found, remedy]);
    }
}

#[test]
fn a_slower_port_takes_no_memory_unless_it_is_named() {
    let tree = Tree::server();
    tree.set(
        "/sys/class/infiniband/mlx5_1/ports/1/state = 4: ACTIVE
         /sys/class/infiniband/mlx5_1/ports/1/rate = 25 Gb/sec (1X EDR)",
    );
    tree.doctor("").says("locked_memory", "fail", &["12.2 MiB"]);
    tree.doctor("--device mlx5_0 --device mlx5_1").says("locked_memory", "fail", &["24.4 MiB"]);
}

#[test]
fn a_tuned_server_passes_all_that_a_recording_can_show() {
    let tree = Tree::server();
    tree.set(&format!(
        "{CPUS}/isolated = 1,5
         {CPUS}/nohz_full = 1,5
         {CPUS}/cpu5/cpufreq/scaling_governor = performance
         {CPUS}/cpu5/cpuidle/state2/disable = 1
         /sys/devices/system/clocksource/clocksource0/current_clocksource = tsc
         /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages = 8
         /proc/self/limits = Max locked memory    unlimited    unlimited    bytes
         /proc/sys/kernel/yama/ptrace_scope = 0
         /proc/sys/net/core/rmem_max = 8388608
         /proc/sys/net/core/wmem_max = 4194304
         /sys/class/net/ens1/mtu = 9000
         {PORT}/gids/11 = 0000:0000:0000:0000:0000:ffff:c000:0201
         {PORT}/gid_attrs/types/11 = RoCE v2
         {PORT}/gid_attrs/ndevs/11 = ens1"
    ));
    assert_eq!(tree.doctor("--cores 5").not_ok(), ["start_up"]);
    tree.doctor("--cores 1,5").says("smt", "warn", &["one physical core"]);

    // Programs start outside the isolated cores.
    tree.put("/proc/self/status", "Cpus_allowed_list:\t0,2-4,6-7");
    tree.doctor("").says("isolation", "warn", &["cores = [1, 5]", "taskset -c 0-7"]);
    tree.doctor("--cores 5").says("cores", "fail", &["taskset -c 0,2-7"]);
    tree.doctor("--cores 9").says("cores", "fail", &["no core 9"]);
}

#[test]
fn the_tightest_quota_above_the_process_counts_in_either_version_of_control_groups() {
    let tree = Tree::recorded("virtual-machine");
    tree.doctor("").says("cpu_quota", "ok", &[]);
    tree.put("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
    tree.doctor("").says("cpu_quota", "warn", &["0.50 cores", "echo -1 > /sys/fs/cgroup/cpu/"]);
    tree.put("/proc/self/cgroup", "0::/pod $(id)/job/step");
    tree.doctor("").says("cpu_quota", "warn", &["unknown"]);
    tree.set(
        "/sys/fs/cgroup/pod $(id)/job/step/cpu.max = max 100000
         /sys/fs/cgroup/pod $(id)/job/cpu.max = 400000 100000
         /sys/fs/cgroup/pod $(id)/cpu.max = 150000 100000",
    );
    tree.doctor("").says(
        "cpu_quota",
        "warn",
        &["1.50", "max > '/sys/fs/cgroup/pod $(id)/cpu.max'"],
    );
}

#[test]
fn rdma_ports_are_judged_by_their_state_and_their_gids() {
    let tree = Tree::recorded("soft-roce");
    let diagnosis = tree.doctor("");
    diagnosis.says("rdma_gids", "ok", &["rxe0:1 sends from GID 1 (192.0.2.1, RoCE v2)", "rxe1:1"]);
    diagnosis.says("mtu", "ok", &["veth0 takes 4200"]);
    let config = tree.locate("/spinwire.toml");
    for (index, status, found) in [(0, "warn", "no router passes"), (2, "fail", "has no GID 2")] {
        tree.put("/spinwire.toml", &format!("gid_index = {index}"));
        let mut doctor = crate::tree::doctor("--root");
        let diagnosis =
            crate::tree::Diagnosis::of(doctor.arg(tree.root()).arg("--config").arg(&config));
        diagnosis.says("rdma_gids", status, &[found, "set it to 1"]);
    }
    tree.put("/sys/class/infiniband/rxe1/ports/1/state", "1: DOWN");
    tree.doctor("").says("rdma_ports", "ok", &["is active", "is down"]);
    tree.doctor("--device rxe1").says("rdma_ports", "fail", &["cable"]);

    let tree = Tree::server();
    tree.put(&format!("{PORT}/link_layer"), "InfiniBand");
    tree.doctor("").says("subnet_administrator", "warn", &["unknown", "mlx5_0:1"]);
    tree.put(&format!("{PORT}/state"), "2: INIT");
    tree.doctor("").says("rdma_ports", "warn", &["subnet manager"]);
}

#[test]
fn a_tree_with_next_to_nothing_in_it_is_unknown_and_one_with_nothing_is_refused() {
    let tree = Tree::recorded("virtual-machine");
    for folder in ["/proc", "/sys"] {
        std::fs::remove_dir_all(tree.locate(folder)).unwrap();
    }
    run(spinwire("doctor --root").arg(tree.root())).assert_fails(2, "no cores are listed");
    tree.put(&format!("{CPUS}/online"), "0-3");
    let diagnosis = tree.doctor("");
    for name in
        ["cpu_quota", "smt", "interrupts", "clock_source", "locked_memory", "socket_buffers"]
    {
        diagnosis.says(name, "warn", &["unknown: "]);
    }
    run(&mut spinwire("doctor --cores 3-1")).assert_fails(2, "2,4-7");
}

#[test]
fn a_check_that_hangs_is_unknown_and_doctor_ends() {
    let tree = Tree::recorded("virtual-machine");
    let file = tree.locate("/proc/interrupts");
    std::fs::remove_file(&file).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &file, rustix::fs::Mode::RWXU).unwrap();
    let report = run(spinwire("doctor --timeout 100ms --root").arg(tree.root())).text();
    assert!(report.contains("warn  interrupts: unknown: no answer within 100ms"), "{report}");
}

#[test]
fn a_hosts_text_cannot_steer_the_terminal() {
    let tree = Tree::server();
    tree.put(&format!("{CPUS}/cpu7/cpufreq/scaling_governor"), "a\x1b[2J\nok  b");
    let report = run(spinwire("doctor --timeout 100s --root").arg(tree.root())).output;
    assert!(String::from_utf8(report).unwrap().contains("a?[2J?ok  b"));
}

#[test]
fn it_says_what_a_trusted_roce_fabric_would_gain_in_the_clear_and_warns_of_a_key_log() {
    let tree = Tree::server();
    let diagnosis = tree.doctor("");
    diagnosis.says("encryption", "ok", &["mlx5_0:1", "`encryption = false`", "RDMA READ"]);
    diagnosis.says("key_log", "ok", &[]);
    let mut doctor = crate::tree::doctor("--root");
    doctor.arg(tree.root()).env("SPINWIRE_ENCRYPTION", "false");
    let diagnosis = crate::tree::Diagnosis::of(doctor.env("SPINWIRE_KEY_LOG", "/var/keys"));
    diagnosis.says("encryption", "ok", &["it is off"]);
    diagnosis.says("key_log", "warn", &["/var/keys", "unset key_log"]);
    tree.put(&format!("{PORT}/link_layer"), "InfiniBand");
    tree.doctor("").says("encryption", "ok", &["except for unicast within an InfiniBand subnet"]);
}

#[test]
fn a_strict_reverse_path_filter_is_a_fault_only_beside_a_second_interface() {
    let tree = Tree::recorded("virtual-machine");
    tree.set("/proc/sys/net/ipv4/conf/all/rp_filter = 1");
    tree.doctor("").says("rp_filter", "ok", &["no second interface"]);
    tree.set("/sys/class/net/ens2/device/vendor = 0x15b3");
    tree.doctor("").says("rp_filter", "warn", &["sysctl -w net/ipv4/conf/ens2/rp_filter=2"]);
    tree.set("/proc/sys/net/ipv4/conf/ens2/rp_filter = 2");
    tree.doctor("--device ens2").says("rp_filter", "ok", &["not strict on ens2"]);
}
