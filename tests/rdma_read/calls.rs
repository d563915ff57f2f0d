//! Which threads call the driver, and with what, as the lab's kernel traces it.

use std::fs;
use std::io::Write;

use spinwire::Cause;

use crate::cables::{Fault, run};
use crate::faults::{HUGE, begin_receiving, cause_of};
use crate::support::{PATIENCE, until, worker};
use crate::{LARGE, Source, TAG, Went, on};

const TRACING: &str = "/sys/kernel/tracing";
/// All of these sleep for a real device.
const CALLS: [&str; 5] = ["reg_user_mr", "dereg_mr", "create_qp", "modify_qp", "destroy_qp"];
const RELAXED_ORDERING: u32 = 1 << 20;

/// Traces the calls until it is dropped.
struct Trace(#[allow(dead_code, reason = "it unmounts")] Fault);

impl Trace {
    fn start() -> Self {
        run(&format!("mount -t tracefs tracefs {TRACING}"));
        let this = Self(Fault(vec![format!("umount {TRACING}")]));
        let mut probes = fs::File::create(format!("{TRACING}/kprobe_events")).unwrap();
        for call in CALLS {
            let probe = format!("p:rxe/{call} rxe_{call} thread=$comm access=$arg5:u32\n");
            probes.write_all(probe.as_bytes()).unwrap();
        }
        fs::write(format!("{TRACING}/events/rxe/enable"), "1").unwrap();
        this
    }

    fn lines(&self, call: &str) -> Vec<String> {
        let all = fs::read_to_string(format!("{TRACING}/trace")).unwrap();
        all.lines().filter(|line| line.contains(&format!("(rxe_{call}+"))).map(Into::into).collect()
    }

    fn clear(&self) {
        fs::write(format!("{TRACING}/trace"), "").unwrap();
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        fs::write(format!("{TRACING}/events/rxe/enable"), "0").unwrap();
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_polling_thread_makes_no_call_that_sleeps_and_all_memory_has_relaxed_ordering() {
    let trace = Trace::start();
    let are_relaxed = |lines: Vec<String>| {
        let access = |line: &String| line.rsplit_once("access=").unwrap().1.parse::<u32>().unwrap();
        assert!(lines.len() >= 4, "{lines:?}");
        assert!(lines.iter().all(|line| access(line) & RELAXED_ORDERING != 0), "{lines:?}");
    };
    let mut receiver = worker(on("rxe0"));
    let mut source = Source::new(on("rxe1"), &receiver);
    are_relaxed(trace.lines("reg_user_mr"));
    trace.clear();

    source.send_until_read(&mut receiver);
    assert_eq!(source.send(&mut receiver, 4 * LARGE), Went::Read);
    // The sender polls through a failure. The receiver's abort waits, so another thread calls it.
    let (mut room, to_sender) = (vec![0; HUGE], receiver.peer(&source.worker.address()).unwrap());
    let send = source.worker.post_send(source.peer, TAG, vec![1; HUGE]).unwrap();
    begin_receiving(&mut receiver, &mut room, || _ = source.worker.poll());
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("aborting".into());
        thread.spawn_scoped(scope, || receiver.abort(to_sender)).unwrap();
    });
    assert_eq!(cause_of(source.worker.wait(send, PATIENCE).unwrap()), Cause::Dropped);
    until(|| trace.lines("destroy_qp").len() == 2);

    are_relaxed(trace.lines("reg_user_mr"));
    assert_eq!(trace.lines("reg_user_mr").len(), trace.lines("dereg_mr").len());
    for call in CALLS {
        let mut lines = trace.lines(call);
        assert!(!lines.is_empty(), "{call}");
        lines.retain(|line| !line.contains("thread=\"spinwire-helper\""));
        lines.retain(|line| !(call == "dereg_mr" && line.contains("thread=\"aborting\"")));
        assert!(lines.is_empty(), "{lines:?}");
    }
}
