//! Tuning a pair of hosts. One connection lasts throughout, and on it the connector has the
//! listener start a new node for each trial.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use spinwire::{HostPort, Settings};
use spinwire_control::settings::Values;

use super::knobs::suits;
use super::outcome::Outcome;
use super::placing::Ranking;
use super::trial::{Overrides, overridden, value_of};
use crate::host::{CoreSet, printable};
use crate::line::{Line, PATIENCE, Protocol};
use crate::span::SECOND;

const TUNE: Protocol = Protocol { command: "tune", version: 1 };

#[derive(Serialize, Deserialize)]
enum Order {
    /// Answered by a [`Ranking`].
    Rank(Duration),
    /// Answered by the port at which a follower waits, or by why there is none.
    Follow(Overrides),
    /// Answered by nothing but `null`.
    Finish(Outcome),
}

/// The listener, as the connector knows it.
pub struct Remote {
    line: Line,
    address: HostPort,
}

impl Remote {
    pub fn dial(settings: &Settings, address: HostPort) -> Result<Self> {
        Ok(Self { line: Line::dial(TUNE, settings, &address)?, address })
    }

    pub fn rank(&mut self, duration: Duration) -> Result<Ranking> {
        self.line.ask(&Order::Rank(duration))
    }

    /// Where a follower with these settings waits.
    pub fn prepare(&mut self, overrides: &Overrides) -> Result<HostPort> {
        let port: Result<u16, String> = self.line.ask(&Order::Follow(overrides.clone()))?;
        let port = port.map_err(|reason| anyhow!("at the listener: {}", printable(&reason)))?;
        Ok(self.address.with_port(port))
    }

    pub fn finish(mut self, outcome: Outcome) -> Result<()> {
        self.line.ask(&Order::Finish(outcome))
    }
}

/// Serves one connector, and returns what that has found.
pub fn serve(settings: &Settings, address: SocketAddr, cores: &CoreSet) -> Result<Outcome> {
    let (mut line, _) = Line::accept(TUNE, settings, address)?;
    let mut follower = None::<Follower>;
    loop {
        match line.hear()? {
            Order::Rank(duration) => {
                line.tell(&Ranking::measure(cores, settings, true, duration.min(PATIENCE))?)?;
            }
            Order::Follow(mut overrides) => {
                overrides.retain(|name, value| suits(Values::of(settings), name, value));
                // The last has to free its ports and its memory, unless its leader never came.
                follower.take().map(|last| last.recv_timeout(SECOND));
                let news = follower.insert(follow(overridden(settings, &overrides)?, address));
                line.tell(&news.recv()?)?;
            }
            Order::Finish(outcome) => return line.tell(&()).map(|()| adopted(settings, outcome)),
        }
    }
}

/// The connector's choices as they bear on this end, whose settings need not be the same.
fn adopted(settings: &Settings, mut outcome: Outcome) -> Outcome {
    for choice in &mut outcome.settings {
        let own = value_of(settings, &choice.name).unwrap_or_default();
        if choice.after == choice.before
            || !suits(Values::of(settings), &choice.name, &choice.after)
        {
            choice.after.clone_from(&own);
        }
        choice.before = own;
    }
    outcome
}

/// Gives the port or an error, and is disconnected at the end.
type Follower = mpsc::Receiver<Result<u16, String>>;

fn follow(settings: Settings, mut address: SocketAddr) -> Follower {
    let (news, follower) = mpsc::channel();
    address.set_port(0);
    std::thread::spawn(move || {
        // A send fails only if the news is no longer wanted.
        let listening = |at: SocketAddr| drop(news.send(Ok(at.port())));
        if let Err(error) = spinwire_perf::follow(settings, address, None, listening) {
            drop(news.send(Err(format!("{error:#}"))));
        }
    });
    follower
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_listener_takes_only_changes_of_knobs_and_shrinks_no_queue() {
        let choices = [
            ("socket_buffer", "4MiB", "16MiB", "64MiB"),
            ("send_buffers", "2048", "8192", "8192"),
            ("held_packets", "8192", "8192", "100"),
            ("eager_limit", "16KiB", "4KiB", "4KiB"),
            ("key_file", "auto", "/elsewhere", "auto"),
        ];
        let settings = choices.map(
            |(name, before, after, _)| json!({"name": name, "before": before, "after": after}),
        );
        let outcome = json!({
            "link": "udp", "cores": [1, 1], "cores_before": [1, 1], "settings": settings, "results": [],
        });
        let own = Settings::default().socket_buffer(64 << 20).held_packets(100);
        let adopted = adopted(&own, serde_json::from_value(outcome).unwrap()).settings;
        assert_eq!(Vec::from_iter(adopted.iter().map(|it| &it.after)), choices.map(|it| it.3));
        assert_eq!(adopted[0].before, "64MiB");
    }
}
