//! The traffic whose instructions `run` counts: `instructions LINK am|tag|duplex MESSAGES`.
//!
//! Callgrind slows the program so much that every timer would fire at every poll. So the workers'
//! clock moves a microsecond a turn, and `stage.c` stops the control threads' clock.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::hint::black_box;
use std::net::Ipv4Addr;
use std::time::Duration;

use spinwire::{LinkKind, Node, Peer, Selector, Settings, Worker};
use spinwire_dataplane::base::spinwire_advance_clock;

const MESSAGE: [u8; 8] = [7; 8];
const IN_FLIGHT: usize = 16;
/// As in `stage.h`.
const CONNECTING_TURNS: usize = 64;
const WARM_UP_TURNS: usize = 512;
const LATE: i32 = 75;

struct End {
    worker: Worker,
    peer: Peer,
    room: Vec<u8>,
}

/// Callgrind counts only inside these.
impl End {
    #[inline(never)]
    fn counted_send_active(&mut self) {
        self.worker.send(self.peer, 0, black_box(&MESSAGE)).unwrap();
    }

    #[inline(never)]
    fn counted_receive_active(&mut self) -> usize {
        let mut arrived = 0;
        self.worker.poll_with(|_, message| arrived += usize::from(message.data() == MESSAGE));
        arrived
    }

    #[inline(never)]
    fn counted_send_tagged(&mut self) {
        self.worker.send_tagged(self.peer, 1, black_box(&MESSAGE)).unwrap();
    }

    /// Each receive is posted when the last has ended.
    #[inline(never)]
    fn counted_receive_tagged(&mut self) -> usize {
        if !self.room.is_empty() {
            let room = std::mem::take(&mut self.room);
            self.worker.post_receive(Selector::new(1).source(self.peer), room).unwrap();
        }
        self.worker.poll();
        self.worker
            .next_completion()
            .map(|completion| self.room = completion.buffer)
            .is_some()
            .into()
    }
}

/// Returns how many are still missing at the first poll that brings none.
fn receive_all(end: &mut End, receive: fn(&mut End) -> usize, mut count: usize) -> usize {
    while count > 0
        && let arrived @ 1.. = receive(end)
    {
        count -= arrived;
    }
    count
}

/// The clocks stand still, so the workers must not wait for acknowledgements as they do at a normal exit.
fn exit(status: i32) -> ! {
    unsafe extern "C" {
        safe fn _exit(status: i32) -> !;
    }
    _exit(status)
}

fn staged(name: &CStr) -> extern "C" fn() {
    unsafe extern "C" {
        fn dlsym(library: *mut c_void, name: *const c_char) -> Option<extern "C" fn()>;
    }
    // SAFETY: null stands for every library, and the functions of `stage.h` have this type.
    unsafe { dlsym(std::ptr::null_mut(), name.as_ptr()) }.expect("use perf/instructions/run")
}

/// The `name` mlx5 demands the direct path, and verbs the other. Encrypted is UDP, and udp is in the clear.
fn connected(link: LinkKind, name: &str) -> [End; 2] {
    let settings = Settings::default().link(link).bind(Ipv4Addr::LOCALHOST).service_level(0);
    let settings = settings.peer_timeout(Duration::from_secs(3600));
    let settings = settings.mlx5_direct(name == "mlx5").encryption(name == "encrypted");
    let workers = [(); 2].map(|()| {
        let node = Node::start(settings.clone()).unwrap();
        let worker = node.worker().unwrap();
        let has_fallen_back = node.notices().iter().any(|it| it.contains("through libibverbs"));
        assert_eq!(has_fallen_back, name == "verbs", "{:?}", node.notices());
        worker
    });
    let mut addresses = workers.each_ref().map(Worker::address).into_iter().rev();
    workers.map(|mut worker| {
        let peer = worker.peer(&addresses.next().unwrap()).unwrap();
        End { worker, peer, room: MESSAGE.into() }
    })
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [name, api, messages] = &arguments[..] else { panic!("use perf/instructions/run") };
    let link = match name.as_str() {
        "shm" => LinkKind::Shm,
        "udp" | "encrypted" => LinkKind::Udp,
        "verbs" | "mlx5" => LinkKind::Verbs,
        _ => panic!("there is no link {name}"),
    };
    let send = if api == "tag" { End::counted_send_tagged } else { End::counted_send_active };
    let receive =
        if api == "tag" { End::counted_receive_tagged } else { End::counted_receive_active };
    let (send, receive) = black_box((send, receive));
    let (forth, back) = if api == "duplex" { (IN_FLIGHT, IN_FLIGHT) } else { (1, 0) };
    let [stop_clock, step_adapter, start_counting] =
        [c"stage_stop_clock", c"stage_step_adapter", c"stage_start_counting"].map(staged);

    spinwire_advance_clock(1);
    let [from, to] = &mut connected(link, name);
    let (mut from, mut to) = (from, to);
    let first_counted = CONNECTING_TURNS + WARM_UP_TURNS;
    for turn in 0..first_counted + messages.parse::<usize>().unwrap() / (forth + back) {
        match turn {
            CONNECTING_TURNS => stop_clock(),
            _ if turn == first_counted => start_counting(),
            _ => {}
        }
        // One message at a time, until both ends have credit for more.
        let (forth, back) = if turn < CONNECTING_TURNS { (1, 0) } else { (forth, back) };
        spinwire_advance_clock(1000);
        (0..forth).for_each(|_| send(from));
        (0..back).for_each(|_| send(to));
        let mut missing = [forth, back];
        loop {
            step_adapter();
            if turn < CONNECTING_TURNS {
                std::thread::sleep(Duration::from_millis(1));
            }
            for (end, missing) in [&mut *to, &mut *from].into_iter().zip(&mut missing) {
                if *missing > 0 {
                    *missing = receive_all(end, receive, *missing);
                }
            }
            if missing == [0, 0] {
                break;
            } else if turn >= first_counted {
                exit(LATE);
            }
            spinwire_advance_clock(1000);
            if missing[1] == 0 {
                from.worker.poll();
            }
        }
        (from, to) = (to, from);
    }
    assert_eq!(from.worker.link(from.peer), Some(link));
    exit(0);
}
