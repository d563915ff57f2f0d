//! Key files that change under running nodes.

use std::io::Write;
use std::path::Path;

use spinwire::{Cause, Event, Node, Peer, Settings};

use crate::support::{self, until};
use crate::talker::{Talker, says};

const OLD: &str = "the-key-that-the-fleet-has-had-so-far";
const NEW: &str = "the-key-that-the-fleet-is-moving-to";

fn replace(path: &Path, keys: &[&str]) {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap()).unwrap();
    writeln!(draft, "{}", keys.join("\n")).unwrap();
    draft.persist(path).unwrap();
}

/// Returns the caller's handle, and the listener's.
fn dial(caller: &mut Talker, listener: &mut Talker) -> (Peer, Peer) {
    let there = caller.dial(listener.node.local_addr()).unwrap();
    listener.events.clear();
    listener.until(|it| !it.events.is_empty());
    let Event::Up { peer, .. } = listener.events[0] else { panic!("{:?}", listener.events) };
    (there, peer)
}

#[test]
fn a_connection_moves_to_a_new_key_and_one_that_cannot_is_ended() {
    for link in ["shm", "udp"] {
        let folder = tempfile::tempdir().unwrap();
        let files = ["listener", "moving", "left behind"].map(|name| folder.path().join(name));
        files.iter().for_each(|file| replace(file, &[OLD]));
        let settings = |file: &Path| -> Settings {
            support::with(support::settings(link), &[("peer_timeout", "3s")]).key_file(file)
        };
        let mut listener = Talker::on(Node::listen(settings(&files[0]), "127.0.0.1:0").unwrap());
        let [mut moving, mut left] = [1, 2].map(|index| Talker::start(&settings(&files[index])));
        let (to_listener, to_moving) = dial(&mut moving, &mut listener);
        let (from_left, to_left) = dial(&mut left, &mut listener);

        files[..2].iter().for_each(|file| replace(file, &[NEW, OLD]));
        // Each end reads its file within a second, which is four heartbeats, and tells in the next.
        let (mut total, beats) = (0, moving.count("heartbeats_sent") + 8);
        let mut talk = |moving: &mut Talker, listener: &mut Talker| {
            total += 3;
            until(|| moving.step(to_listener, total) & listener.step(to_moving, total));
            std::thread::sleep(std::time::Duration::from_millis(10));
        };
        while moving.count("heartbeats_sent") < beats {
            talk(&mut moving, &mut listener);
        }
        files[..2].iter().for_each(|file| replace(file, &[NEW]));
        while listener.failures(to_left).is_empty() {
            talk(&mut moving, &mut listener);
        }
        talk(&mut moving, &mut listener);

        says(listener.down(to_left), &["has none of the keys", "listener"]);
        let failure = left.down(from_left);
        assert_eq!(failure.cause(), Cause::Refused);
        says(failure, &["no longer accepts the key", "left behind"]);
        says(
            left.dial(listener.node.local_addr()).unwrap_err(),
            &["refused this end's key", "left behind"],
        );
    }
}
