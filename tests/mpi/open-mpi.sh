# shellcheck shell=bash disable=SC2034,SC2154
# The suites for Debian's Open MPI that are about the component, for `case` to source.

compile() { mpicc.openmpi -std=gnu11 -Wall -Wextra -Werror -g -pthread -o "$1" "$sources/$1.c"; }

is_version_4() { [[ $(ompi_info -V) == *'MPI v4.'* ]]; }

suite_interface() {
    compile component
    # Windows are then made of messages, as between hosts. Open MPI 4 cannot do that among threads, nor 5 at all.
    (if is_version_4; then export OMPI_MCA_osc=pt2pt; fi && launch ./component single)
    grep 'tests passed' job.log
    launch ./component multiple
    grep 'tests passed' job.log
}

# said COUNT PATTERN: the job has printed so many lines of ours, which match, and no rank has crashed.
said() { [[ $(grep -ac '^spinwire: ' job.log) == "$1" && $(grep -ac "^spinwire: .*$2" job.log) == "$1" ]] && ! grep 'Signal:' job.log; }

# ends_in_error COMMAND...: and not at its time limit.
ends_in_error() {
    local status=0
    "$@" || status=$?
    ((status != 0 && status != 124))
}

suite_faults() {
    compile faults
    # mpirun would otherwise end the job before rank 0 has noticed.
    if is_version_4; then placement=(--enable-recovery); else placement=(--runtime-options recoverable); fi
    launch ./faults dies || true
    grep -x 'received 1000, then failed 1 1 1' job.log
    said 1 'rank 1: '
    launch ./faults exits || true
    grep -x 'received 1000' job.log
    said 0 .
    placement=()
    local status=0
    launch ./faults fails || status=$?
    ((status == 3))
    # shellcheck disable=SC2016
    ends_in_error launch sh -c '[ "$OMPI_COMM_WORLD_RANK" = 0 ] && link=shm || link=udp; SPINWIRE_LINK=$link exec ./faults refuses'
    said 1 link
    SPINWIRE_EAGER_LIMIT=x ranks=1 ends_in_error launch ./faults exits
    said 1 SPINWIRE_EAGER_LIMIT
    program cancel
}

suite_sessions() {
    compile sessions
    launch ./sessions world
    launch ./sessions alone
    placement=(--with-ft ulfm)
    # With that flag, mpirun's status is 0 though every rank fails.
    ranks=1 launch ./sessions world
    said 1 'fault tolerance'
}

# Under another Open MPI, the component is not selected; and if the user insists, it refuses in a line.
suite_foreign() {
    local insisting=(OMPI_MCA_pml=spinwire OMPI_MCA_opal_mca_base_component_path="$component:SYSTEM_DEFAULT")
    selection=$("$built/spinwire" env openmpi --provider-dir "$built" --component-dir "$component" 2>note.log)
    grep -q 'does not fit' note.log
    eval "$selection"
    program cancel
    ranks=1 ends_in_error launch env "${insisting[@]}" ./programs cancel
    said 1 'another build'
}

suite_bursts() {
    compile bursts
    launch ./bursts
    jq -sre 'map(.counters.coalescing_timeouts) | add | select(. > 0) | "\(.) windows left by the alarm"' counters/*.json
}

# Every digit must be as on Open MPI's own transport.
suite_lammps() {
    local lammps=(lmp -log none -in "$sources/../../perf/compare/melt.lammps")
    launch env OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_mpi_yield_when_idle=1 "${lammps[@]}"
    sed -n '/^ *Step/,/^Loop/{/^Loop/!p}' job.log >expected
    launch "${lammps[@]}"
    sed -n '/^ *Step/,/^Loop/{/^Loop/!p}' job.log | cmp - expected
    echo "$(grep -c '^ *[0-9]' expected) steps agree"
}
