//! Transfers that lose their peer, their link or their locked memory.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule};
use spinwire::{Buffer, Cause, Completion, Node, Operation, Outcome, Worker};

use crate::support::{PATIENCE, counter, pattern, until, worker};
use crate::{LARGE, Source, TAG, Went, how, on, pinned};

/// Long enough to be still under way when a test has seen its first byte.
pub const HUGE: usize = 64 << 20;
const CHILD: &str = "SPINWIRE_TEST_CHILD";

/// The calling test again, in a process that finds `word` in [`CHILD`].
fn again(word: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(["--ignored", "--exact", std::thread::current().name().unwrap()]).env(CHILD, word);
    command
}

fn passes(test: &mut Command) {
    let output = test.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Receives into `room` until READs are landing there.
pub fn begin_receiving(
    receiver: &mut Worker,
    room: &mut [u8],
    mut turn: impl FnMut(),
) -> Operation {
    let (start, chunked) = (room.as_mut_ptr(), counter(receiver, "transfers_pipelined"));
    // SAFETY: the callers keep the room until the receive has completed.
    let buffer = unsafe { Buffer::borrowed(start, room.len()) };
    let receive = receiver.post_receive(TAG, buffer).unwrap();
    until(|| {
        turn();
        receiver.poll();
        // SAFETY: the byte is there, and only the device writes it.
        unsafe { start.read_volatile() != 0 }
    });
    assert_eq!(counter(receiver, "transfers_pipelined"), chunked);
    receive
}

#[track_caller]
pub fn cause_of(completion: Completion) -> Cause {
    let Outcome::Failed(failure) = completion.outcome else { panic!("{completion:?}") };
    failure.cause()
}

#[test]
#[ignore = "needs the lab"]
fn an_abort_at_either_end_returns_buffers_that_are_out_of_reach() {
    for sender_aborts in [false, true] {
        let (mut source, mut receiver) = Source::warm();
        let (at_rest, mut room) = (pinned(), vec![0; HUGE]);
        let to_sender = receiver.peer(&source.worker.address()).unwrap();
        let send = source.worker.post_send(source.peer, TAG, vec![1; HUGE]).unwrap();
        let receive = begin_receiving(&mut receiver, &mut room, || _ = source.worker.poll());
        let under_way = &mut room[..16 << 20];
        if sender_aborts {
            source.worker.abort(source.peer);
            let mut sent = source.worker.completion_of(send).unwrap();
            sent.buffer[..under_way.len()].iter_mut().step_by(4096).for_each(|byte| *byte = 2);
            assert_eq!(cause_of(receiver.wait(receive, PATIENCE).unwrap()), Cause::Dropped);
        } else {
            receiver.abort(to_sender);
            assert_eq!(cause_of(receiver.completion_of(receive).unwrap()), Cause::Aborted);
            under_way.iter_mut().step_by(4096).for_each(|byte| *byte = 0);
            assert_eq!(cause_of(source.worker.wait(send, PATIENCE).unwrap()), Cause::Dropped);
        }
        assert_eq!(pinned(), at_rest);
        std::thread::sleep(Duration::from_millis(500));
        let late = if sender_aborts { 2 } else { 1 };
        assert!(!under_way.iter().step_by(4096).any(|&byte| byte == late));
    }
}

#[test]
#[ignore = "needs the lab"]
fn nothing_lands_once_the_worker_has_gone() {
    let (mut source, mut receiver) = Source::warm();
    let mut room = vec![0; HUGE];
    source.worker.post_send(source.peer, TAG, vec![1; HUGE]).unwrap();
    begin_receiving(&mut receiver, &mut room, || _ = source.worker.poll());
    drop(receiver);
    let under_way = &mut room[..16 << 20];
    under_way.iter_mut().step_by(4096).for_each(|byte| *byte = 0);
    std::thread::sleep(Duration::from_millis(500));
    assert!(under_way.iter().step_by(4096).all(|&byte| byte == 0));
}

#[test]
#[ignore = "needs the lab"]
fn a_sender_killed_in_mid_transfer_fails_the_receive_and_frees_its_place() {
    const KEY: &str = "0123456789abcdef0123456789abcdef";
    if let Ok(address) = std::env::var(CHILD) {
        let mut sender = worker(on("rxe1").key(KEY));
        let peer = sender.dial(address).unwrap();
        while counter(&mut sender, "read_pairs_connected") == 0 {
            sender.send_blocking(peer, TAG + 1, vec![1; LARGE], PATIENCE).unwrap();
        }
        sender.send_blocking(peer, TAG, vec![1; HUGE], PATIENCE).unwrap();
        panic!("it was not killed");
    }
    let node = Node::listen(on("rxe0").key(KEY).read_queue_pairs(1), "127.0.0.1:0").unwrap();
    let mut receiver = node.worker().unwrap();
    let (at_rest, mut room) = (pinned(), vec![0; HUGE]);
    let mut child = again(&node.local_addr().to_string()).stdout(Stdio::null()).spawn().unwrap();
    until(|| {
        receiver.poll();
        if receiver.probe(TAG + 1).is_some() {
            receiver.receive(TAG + 1, vec![0; LARGE], PATIENCE).unwrap();
        }
        receiver.probe(TAG).is_some() && counter(&mut receiver, "read_pairs_connected") == 1
    });
    let peer = receiver.probe(TAG).unwrap().source;
    let receive = begin_receiving(&mut receiver, &mut room, || {});
    child.kill().unwrap();
    child.wait().unwrap();
    receiver.set_peer_timeout(peer, Duration::from_secs(1)).unwrap();
    assert_eq!(cause_of(receiver.wait(receive, PATIENCE).unwrap()), Cause::Dead);
    assert_eq!(pinned(), at_rest);

    Source::new(on("rxe1"), &receiver).send_until_read(&mut receiver);
    assert_eq!(counter(&mut receiver, "read_pairs_evicted"), 0);
}

/// Calls `work` while not even the control thread can drive `worker`.
fn holding_still(worker: &mut Worker, work: impl FnOnce()) {
    let work = |_: &mut spinwire::Sender<'_>| {
        work();
        Ok(())
    };
    worker.batch(work).unwrap();
}

#[test]
#[ignore = "needs the lab"]
fn a_read_on_a_link_that_is_down_ends_in_chunks() {
    let set_link = |state| {
        assert!(
            Command::new("ip").args(["link", "set", "veth1", state]).status().unwrap().success()
        )
    };
    let (mut source, mut receiver) = Source::warm();
    let went = how(&mut receiver, |receiver| {
        let send = source.worker.post_send(source.peer, TAG, pattern(4, LARGE)).unwrap();
        let pin_more = |worker: &mut Worker, before| {
            until(|| {
                worker.poll();
                pinned() > before
            })
        };
        let (mut receive, mut before) = (None, pinned());
        holding_still(&mut source.worker, || {
            receive = receiver.post_receive(TAG, vec![0; LARGE]).ok();
            pin_more(receiver, before);
            before = pinned();
        });
        // The key crosses the link, and the READ finds it down.
        holding_still(receiver, || {
            let packets = counter(&mut source.worker, "packets_sent");
            pin_more(&mut source.worker, before);
            until(|| {
                source.worker.poll();
                counter(&mut source.worker, "packets_sent") > packets
            });
            std::thread::sleep(Duration::from_millis(200));
            set_link("down");
        });
        until(|| {
            receiver.poll();
            counter(receiver, "read_failures") == 1
        });
        set_link("up");
        let [sent, received] = source.finish(receiver, [send, receive.unwrap()]);
        assert!(received.data() == sent.buffer, "{received:?}");
    });
    assert_eq!(went, Went::Chunks);
    source.send_until_read(&mut receiver);
}

fn limit_memlock(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: 1 << 30 };
    // SAFETY: the call only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
}

#[test]
#[ignore = "needs the lab"]
fn a_memlock_limit_means_chunks_and_one_notice() {
    const NOBODY: u32 = 65_534;
    if std::env::var_os(CHILD).is_none() {
        // Root is exempt from the limit.
        limit_memlock(1 << 30);
        return passes(again("").uid(NOBODY));
    }
    let nodes = ["rxe1", "rxe0"].map(|device| Node::start(on(device)).unwrap());
    let [mut sender, mut receiver] = nodes.each_ref().map(|node| node.worker().unwrap());
    let mut source = Source { peer: sender.connect(&receiver.address()).unwrap(), worker: sender };
    // The receiver's buffer lies on one page more than the sender's. So the sender fails with no
    // room, and the receiver with room for the sender's.
    let mut memory = vec![0_u8; 3 * LARGE];
    let first = memory.as_ptr().align_offset(4096);
    let places = [first, first + LARGE.next_multiple_of(4096) + 4095];
    for (room, failures) in [(0, [2, 0]), (LARGE.next_multiple_of(4096), [2, 1])] {
        limit_memlock(pinned() + room);
        until(|| {
            let bytes = pattern(counter(&mut receiver, "messages_received") as usize, LARGE);
            memory[places[0]..][..LARGE].copy_from_slice(&bytes);
            let start = memory.as_mut_ptr();
            // SAFETY: the two do not overlap, and outlive their operations.
            let [from, to] = places.map(|at| unsafe { Buffer::borrowed(start.add(at), LARGE) });
            let went = how(&mut receiver, |receiver| {
                let send = source.worker.post_send(source.peer, TAG, from).unwrap();
                let receive = receiver.post_receive(TAG, to).unwrap();
                assert_eq!(source.finish(receiver, [send, receive])[0].outcome, Outcome::Sent);
            });
            assert!(went == Went::Chunks && memory[places[1]..][..LARGE] == bytes);
            counter(&mut source.worker, "read_failures") >= failures[0]
                && counter(&mut receiver, "read_failures") >= failures[1]
        });
    }
    limit_memlock(1 << 30);
    source.send_until_read(&mut receiver);
    for notices in nodes.map(|node| node.notices()) {
        assert!(notices.len() == 1 && notices[0].contains("ulimit -l"), "{notices:?}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn where_a_fork_would_lose_lent_pages_none_are_lent() {
    if std::env::var_os(CHILD).is_none() {
        return passes(&mut again(""));
    }
    // Unable to ask the kernel, libibverbs takes it for one that does not copy pinned pages.
    let protocol = libc::NETLINK_RDMA as u64;
    let is_rdma = SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, protocol);
    let rules = [(libc::SYS_socket, vec![SeccompRule::new(vec![is_rdma.unwrap()]).unwrap()])];
    let refuse = SeccompAction::Errno(libc::EPROTONOSUPPORT as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules.into(), SeccompAction::Allow, refuse, architecture);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();

    let node = Node::start(on("rxe0")).unwrap();
    let mut receiver = node.worker().unwrap();
    let mut source = Source::new(on("rxe1"), &receiver);
    until(|| {
        assert_eq!(source.send(&mut receiver, LARGE), Went::Chunks);
        counter(&mut receiver, "read_failures") >= 2
    });
    let notices = node.notices();
    assert!(notices.len() == 1 && notices[0].contains("Linux 5.13"), "{notices:?}");
}
