//! What it costs to wake a worker that parks.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use spinwire_dataplane::link::shm::Doorbell;

#[test]
fn a_push_onto_a_ring_wakes_its_worker_without_asking_for_the_process_id() {
    let (doorbell, _) = Doorbell::create().unwrap();
    let rules = [(libc::SYS_getpid, vec![])].into();
    let (refuse, arch) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch.try_into().unwrap());
    let filter = BpfProgram::try_from(filter.unwrap()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // Only for this thread. A call that is refused would pass for a fork, and wake nobody.
            seccompiler::apply_filter(&filter).unwrap();
            doorbell.wake();
        });
    });
    assert!(doorbell.has_rung());
}
