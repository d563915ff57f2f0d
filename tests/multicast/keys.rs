//! Encryption, rotation and credentials, between `spinwire pub` and `sub` with key files.

use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use spinwire_control::simulated::{Keyring, Secret};
use spinwire_dataplane::wire::Key;
use spinwire_dataplane::wire::group::{Header, decrypt};
use tempfile::{NamedTempFile, TempDir};

use crate::commands::{await_note, command, expect, pass};
use crate::group::{Venue, Way};
use crate::on_each_way;
use crate::support::command::{Running, numbered_lines, run, start};
use crate::support::until;

const OLD: &str = "the-key-that-this-fleet-has-had-so-far";
const NEW: &str = "the-key-that-this-fleet-is-moving-to";

struct KeyFile(TempDir);

impl KeyFile {
    fn new(lines: &[&str]) -> Self {
        let file = Self(tempfile::tempdir().unwrap());
        file.draft(lines).persist(file.path()).unwrap();
        file
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("key")
    }

    #[track_caller]
    fn is_named_in(&self, text: &str) {
        assert!(text.contains(self.path().to_str().unwrap()), "{text}");
    }

    fn draft(&self, lines: &[&str]) -> NamedTempFile {
        let draft = NamedTempFile::new_in(&self.0).unwrap();
        fs::write(&draft, lines.join("\n")).unwrap();
        draft
    }

    /// Returns once its one reader has taken up the change. That opens a changed file three
    /// times, and no more until it has.
    fn rewrite(&self, lines: &[&str]) {
        let (draft, watch) = (self.draft(lines), inotify::init(CreateFlags::NONBLOCK).unwrap());
        // Events that are all alike would be merged.
        inotify::add_watch(&watch, draft.path(), WatchFlags::OPEN | WatchFlags::CLOSE_NOWRITE)
            .unwrap();
        draft.persist(self.path()).unwrap();
        let mut space = [MaybeUninit::uninit(); 1024];
        let (mut events, mut readings) = (inotify::Reader::new(watch, &mut space), 0);
        until(|| {
            readings += u32::from(events.next().is_ok_and(|it| it.events() == ReadFlags::OPEN));
            thread::sleep(Duration::from_millis(1));
            readings == 4
        });
    }

    fn command(&self, venue: Venue, name: &str, flags: &str) -> Command {
        let unicast_flag = if name == "pub" { "--listen" } else { "--connect" };
        let mut command = command(venue, name, unicast_flag, flags);
        command.env_remove("SPINWIRE_KEY").env("SPINWIRE_KEY_FILE", self.path());
        command
    }

    fn start(&self, venue: Venue, name: &str, flags: &str) -> Running {
        start(&mut self.command(venue, name, flags))
    }
}

fn credential(key: &str, venue: Venue) -> String {
    Keyring::parse(key, "a test").unwrap().subscribe_credentials(venue.group()).unwrap().remove(0)
}

/// An edited credential with the check that its holder can work out for it.
fn rechecked(line: &str) -> String {
    let (kind, rest) = line.split_at("spinwire-subscribe:".len());
    let (secret, public, group) = (&rest[..64], &rest[64..128], &rest[136..]);
    let checked = format!("{kind}{public}{group}");
    let check = Secret::new(&hex::decode(secret).unwrap()).short_tag::<4>(checked.as_bytes());
    format!("{kind}{secret}{public}{}{group}", hex::encode(check))
}

#[test]
fn a_feed_moves_to_a_new_key_in_mid_stream_with_no_line_lost() {
    on_each_way(|venue| {
        let [old, new] = [OLD, NEW].map(|key| credential(key, venue));
        let files = [OLD, OLD, &old].map(|key| KeyFile::new(&[key]));
        let mut publisher = files[0].start(venue, "pub", "--wait-for 2");
        let mut subscribers = [1, 2].map(|index| files[index].start(venue, "sub", ""));
        let mut lines = (1..).map(|number| numbered_lines([number]));
        let mut pass_one = || {
            let line = lines.next().unwrap();
            pass(&mut publisher, &mut subscribers[0], &line);
            expect(&mut subscribers[1], &line);
        };
        pass_one();
        // The first subscriber never has both keys.
        let steps: [&[(usize, &[&str])]; 3] =
            [&[(0, &[NEW, OLD]), (2, &[&old, &new])], &[(1, &[NEW])], &[(0, &[NEW]), (2, &[&new])]];
        for step in steps {
            thread::scope(|scope| {
                let files = &files;
                let rewrite =
                    |&(index, lines): &(usize, _)| scope.spawn(move || files[index].rewrite(lines));
                let rewrites: Vec<_> = step.iter().map(rewrite).collect();
                while !rewrites.iter().all(|rewrite| rewrite.is_finished()) {
                    pass_one();
                    thread::sleep(Duration::from_millis(2));
                }
            });
        }
        pass_one();
        publisher.feed(Vec::new());
        for ended in subscribers.map(Running::end).into_iter().chain([publisher.end()]) {
            assert!(!ended.errors.contains("warning"), "{}", ended.errors);
            assert_eq!(ended.text(), "");
        }
    });
}

#[test]
fn dropping_a_key_ends_the_subscriptions_that_only_it_let_in() {
    on_each_way(|venue| {
        let files = [&[NEW, OLD][..], &[NEW], &[OLD], &[NEW]].map(KeyFile::new);
        let mut publisher = files[0].start(venue, "pub", "--wait-for 3");
        let [mut kept, mut leaving] = [1, 3].map(|index| files[index].start(venue, "sub", ""));
        let mut revoked = start(files[2].command(venue, "sub", "").env("SPINWIRE_NAME", "revoked"));
        pass(&mut publisher, &mut kept, "before\n");
        expect(&mut revoked, "before\n");
        expect(&mut leaving, "before\n");

        files[3].draft(&["a key that no publisher has ever had"]).persist(files[3].path()).unwrap();
        let left = leaving.end();
        files[0].rewrite(&[NEW]);
        await_note(&mut publisher, "subscriber revoked is let go, as the key that let it in");
        pass(&mut publisher, &mut kept, "after\n");
        for (ended, file) in [(revoked.end(), &files[2]), (left, &files[3])] {
            file.is_named_in(&ended.errors);
            assert!(ended.errors.contains("no longer has a key in common"), "{}", ended.errors);
            assert!(ended.output.is_empty() && ended.code == Some(1));
        }
        let mut again = files[2].start(venue, "sub", "");
        await_note(&mut again, "the same SPINWIRE_KEY");
    });
}

#[test]
fn ends_with_different_keys_each_name_their_file() {
    on_each_way(|venue| {
        let files = [OLD, NEW].map(|key| KeyFile::new(&[key]));
        let mut publisher = files[0].start(venue, "pub", "--wait-for 1");
        let mut subscriber = files[1].start(venue, "sub", "");
        files[1].is_named_in(&await_note(&mut subscriber, "the same SPINWIRE_KEY"));
        // By multicast, a subscriber sends nothing to a publisher that it cannot read.
        if venue.way != Way::Multicast {
            files[0].is_named_in(&await_note(&mut publisher, "the same SPINWIRE_KEY"));
        }
    });
}

#[test]
fn a_credential_subscribes_to_its_group_and_does_nothing_else() {
    on_each_way(|venue| {
        let (line, other) = (credential(OLD, venue), Venue::new(venue.way));
        let (shared, narrow) = (KeyFile::new(&[OLD]), KeyFile::new(&[&line]));
        for (venue, name, refusal) in
            [(venue, "pub", "none that may publish"), (other, "sub", "none that may subscribe to")]
        {
            let ended = run(&mut narrow.command(venue, name, ""));
            assert!(ended.code != Some(0) && ended.errors.contains(refusal), "{}", ended.errors);
        }
        let mut publisher = shared.start(venue, "pub", "--wait-for 1");

        // One for another group under this one's name, and one that expects another publisher.
        let stolen =
            credential(OLD, other).replace(&other.group().to_string(), &venue.group().to_string());
        let secret_end = "spinwire-subscribe:".len() + 64;
        let misled = [&line[..secret_end], &credential(NEW, venue)[secret_end..]].concat();
        for (line, cause) in [(stolen, "another key"), (misled, "cannot prove the shared key")] {
            run(&mut KeyFile::new(&[&line]).command(venue, "sub", ""))
                .assert_fails(2, "was edited");
            let file = KeyFile::new(&[&rechecked(&line)]);
            let cause = if venue.way == Way::Ring { "prove no key in common" } else { cause };
            file.is_named_in(&await_note(&mut file.start(venue, "sub", ""), cause));
        }

        let subscriber = narrow.start(venue, "sub", "");
        publisher.feed(b"99.5\n".into());
        assert_eq!(subscriber.end().text(), "99.5\n");
        publisher.end().bytes();
    });
}

#[test]
fn a_file_that_does_not_change_is_not_read_again() {
    let (venue, file) = (Venue::new(Way::Ring), KeyFile::new(&[OLD]));
    let mut subscriber = file.start(venue, "sub", "");
    await_note(&mut subscriber, "waiting for a publisher");
    file.rewrite(&[NEW]);
    let watch = inotify::init(CreateFlags::NONBLOCK).unwrap();
    let events = WatchFlags::OPEN | WatchFlags::ACCESS | WatchFlags::CLOSE_NOWRITE;
    inotify::add_watch(&watch, file.path(), events).unwrap();
    let mut space = [MaybeUninit::uninit(); 1024];
    let (mut events, mut unread) = (inotify::Reader::new(watch, &mut space), 0);
    until(|| {
        match events.next().map(|it| it.events()) {
            Ok(ReadFlags::ACCESS) => unread = 0,
            Ok(ReadFlags::OPEN) => unread += 1,
            _ => thread::sleep(Duration::from_millis(10)),
        }
        unread == 3
    });
}

/// It has the Unix sockets that release 0.1 has for this key and group.
#[test]
fn an_end_of_version_1_on_this_host_is_named_with_both_versions() {
    let (venue, file) = (Venue::new(Way::Ring), KeyFile::new(&[OLD]));
    let purpose = format!("spinwire doors 1 {}", venue.group());
    let tag = hex::encode(Secret::new(OLD.as_bytes()).short_tag::<8>(purpose.as_bytes()));
    let address = |index: u32| {
        SocketAddrUnix::new_abstract_name(format!("spinwire/group/{tag}/{index}").as_bytes())
            .unwrap()
    };
    let socket = || {
        let flags = SocketFlags::CLOEXEC;
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap()
    };
    const BOTH: &str = "version 1 of the multicast protocol, and this end version 2";

    let old_publisher = socket();
    rustix::net::bind(&old_publisher, &address(0)).unwrap();
    rustix::net::listen(&old_publisher, 8).unwrap();
    assert!(await_note(&mut file.start(venue, "sub", ""), BOTH).contains("a publisher on this"));

    let mut publisher = file.start(venue, "pub", "--wait-for 1");
    until(|| (1..32).any(|index| rustix::net::connect(socket(), &address(index)).is_ok()));
    assert!(await_note(&mut publisher, BOTH).contains("a subscriber on this"));
}

/// All that `pub` sends to its group for one line, with `encryption` as given for it and for `sub`.
/// Also gives the keys that each has logged.
fn capture(line: &str, encryption: [&str; 2]) -> (Vec<Vec<u8>>, [Vec<Key>; 2]) {
    let (venue, file) = (Venue::new(Way::Multicast), KeyFile::new(&[OLD]));
    let group: SocketAddrV4 = venue.group().to_string().parse().unwrap();
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    rustix::net::bind(&socket, &group).unwrap();
    let socket = UdpSocket::from(socket);
    socket.join_multicast_v4(group.ip(), &Ipv4Addr::LOCALHOST).unwrap();

    let logs = ["pub", "sub"].map(|name| file.0.path().join(name));
    let [mut publisher, mut subscriber] =
        [(0, "pub", "--wait-for 1"), (1, "sub", "")].map(|(index, name, flags)| {
            let mut command = file.command(venue, name, flags);
            command.env("SPINWIRE_NAME", "a secret name").env("SPINWIRE_KEY_LOG", &logs[index]);
            start(command.env("SPINWIRE_ENCRYPTION", encryption[index]))
        });
    pass(&mut publisher, &mut subscriber, line);
    let logged = |path: &PathBuf| {
        let text = fs::read_to_string(path).unwrap();
        let digits = text.lines().filter_map(|line| line.strip_prefix("FEED ")?.split_once(' '));
        let key = |(_, digits)| Key(u128::from_str_radix(digits, 16).unwrap().to_be_bytes());
        digits.map(key).collect::<Vec<_>>()
    };
    until(|| logs.iter().all(|log| logged(log).len() == 2));

    socket.set_nonblocking(true).unwrap();
    let mut buffer = vec![0; 1 << 16];
    let receive = || socket.recv(&mut buffer).ok().map(|len| buffer[..len].to_vec());
    (std::iter::from_fn(receive).collect(), logs.each_ref().map(logged))
}

fn holds(datagrams: &[Vec<u8>], text: &str) -> bool {
    datagrams.iter().any(|datagram| datagram.windows(text.len()).any(|it| it == text.as_bytes()))
}

#[test]
fn a_capture_holds_no_payload_unless_both_ends_allow_it_and_either_key_log_decrypts_it() {
    const ORDER: &str = "sell 5000 at 99.5";
    for encryption in [["auto", "auto"], ["false", "auto"], ["auto", "false"], ["false", "false"]] {
        let (datagrams, logs) = capture(&format!("{ORDER}\n"), encryption);
        assert_eq!(holds(&datagrams, ORDER), encryption == ["false"; 2]);
        assert!(!holds(&datagrams, "a secret name"));
        for keys in logs {
            let decrypted = |datagram: &Vec<u8>| {
                let mut copies = keys.iter().map(|key| (key, datagram.clone()));
                copies.find_map(|(key, mut copy)| decrypt(key, &mut copy).then_some(copy)).unwrap()
            };
            let plain: Vec<_> = datagrams.iter().map(decrypted).collect();
            assert!(holds(&plain, ORDER) && holds(&plain, "a secret name"));
            assert!(plain.iter().all(|it| Header::parse(it).unwrap().0.is_clear()));
        }
    }
}
