//! Dials that do not block. Each makes passes over its addresses, with one attempt at a time, so that it
//! never has two connections. A worker hears of an attempt only if its handshake is done.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};

use spinwire_dataplane::base::{
    Cause, Dial, Failure, MILLISECOND, NEVER, Nanos, Peer, new_failure,
};
use spinwire_dataplane::worker::Command;

use super::{ControlThread, SystemHost, canonical};
use crate::address::WorkerId;
use crate::key::KeyStore;
use crate::names::HostPort;
use crate::protocol::Host;
use crate::{DialOptions, Error};

type Engine = crate::protocol::Engine<SystemHost>;

/// An attempt's time doubles with each pass until it is this long.
const LONG_ATTEMPT: Nanos = 2000 * MILLISECOND;

enum Outcome {
    Connected,
    Failed(Failure),
    /// The connection was up, and has ended.
    Lost,
}

/// What the engine has to say of the attempts of dials.
#[derive(Default)]
pub struct Attempts {
    /// Those that no worker has heard of, each with the place of its address in the list.
    unheard: HashMap<Peer, (Dial, usize)>,
    outcomes: VecDeque<(Dial, Outcome)>,
}

impl Attempts {
    /// The commands that a worker gets for one of the engine's.
    pub fn translate(&mut self, command: Command) -> [Option<Command>; 2] {
        match &command {
            &Command::Connected { peer, .. }
                if let Some((dial, address)) = self.unheard.remove(&peer) =>
            {
                self.outcomes.push_back((dial, Outcome::Connected));
                [Some(Command::Dialled { peer, dial, address }), Some(command)]
            }
            Command::Ended { peer, failure, .. }
                if let Some(&(dial, _)) = self.unheard.get(peer) =>
            {
                self.outcomes.push_back((dial, Outcome::Failed(failure.clone())));
                [None, None]
            }
            _ => [None, Some(command)],
        }
    }

    pub fn redial(&mut self, dial: Dial, failure: Option<Failure>) {
        self.outcomes.push_back((dial, failure.map_or(Outcome::Lost, Outcome::Failed)));
    }
}

struct Target {
    name: HostPort,
    /// From the last look-up that gave any.
    endpoints: Vec<SocketAddr>,
    is_being_looked_up: bool,
    /// How its last attempt failed, in words that follow its name.
    trouble: Option<(Cause, String)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Until the next pass.
    Resting,
    LookingUp,
    Calling(Peer),
    /// For an outcome.
    Waiting,
}

struct Dialler {
    dial: Dial,
    worker: WorkerId,
    targets: Vec<Target>,
    /// The one whose turn it is.
    at: usize,
    redials: bool,
    stage: Stage,
    due: Nanos,
    first_timeout: Nanos,
    /// That of each attempt in this pass.
    timeout: Nanos,
    /// No pass starts sooner, so that a listener which refuses or hangs up is not flooded.
    next_pass: Nanos,
    /// The program is told of the first pass that fails after this.
    deadline: Nanos,
}

impl Dialler {
    fn on_timer(&mut self, engine: &mut Engine, keys: &KeyStore) {
        match self.stage {
            Stage::Resting => {
                self.next_pass = engine.now().saturating_add(self.timeout);
                self.attempt(0, engine, keys);
            }
            Stage::LookingUp => self.fail(Cause::Dead, NO_NAME_SERVER.into(), engine),
            Stage::Calling(peer) if let Some(text) = engine.silence_of(self.worker, peer) => {
                self.fail(Cause::Dead, text, engine);
            }
            // The engine ends an attempt that was answered.
            Stage::Calling(_) | Stage::Waiting => self.due = NEVER,
        }
    }

    fn attempt(&mut self, at: usize, engine: &mut Engine, keys: &KeyStore) {
        (self.at, self.stage) = (at, Stage::LookingUp);
        self.start_timer(engine.now());
        let (dial, target) = (self.dial, &mut self.targets[at]);
        if let Ok(endpoint) = target.name.0.trim().parse() {
            target.endpoints = vec![canonical(endpoint)];
        } else if !target.is_being_looked_up {
            // A name server may take many seconds, so each look-up has a thread that nobody waits for.
            let (name, inbox) = (target.name.clone(), engine.cx.host.inbox.clone());
            let started =
                std::thread::Builder::new().name("spinwire-name".into()).spawn(move || {
                    let found = name.to_socket_addrs().map(|all| all.map(canonical).collect());
                    let _ = inbox.run(move |thread| thread.on_looked_up(dial, at, found));
                });
            match started {
                Ok(_) => target.is_being_looked_up = true,
                Err(error) => return self.on_looked_up(at, Err(error), engine, keys),
            }
        }
        self.call(engine, keys);
    }

    fn start_timer(&mut self, now: Nanos) {
        let left = self.deadline.saturating_sub(now).max(self.first_timeout);
        self.due = now.saturating_add(self.timeout.min(left));
    }

    fn on_looked_up(
        &mut self,
        at: usize,
        found: std::io::Result<Vec<SocketAddr>>,
        engine: &mut Engine,
        keys: &KeyStore,
    ) {
        let target = &mut self.targets[at];
        target.is_being_looked_up = false;
        let outcome = found.map(|endpoints| target.endpoints = endpoints);
        match (self.stage, outcome) {
            _ if at != self.at => {}
            (Stage::Calling(peer), Ok(())) => {
                engine.dial_also(self.worker, peer, target.endpoints.clone());
            }
            (Stage::LookingUp, Err(error)) if target.endpoints.is_empty() => {
                self.fail(Cause::Dead, format!("cannot be found: {error}; check the name"), engine);
            }
            (Stage::LookingUp, _) => self.call(engine, keys),
            _ => {}
        }
    }

    /// Does nothing until the name has an address.
    fn call(&mut self, engine: &mut Engine, keys: &KeyStore) {
        let endpoints = self.targets[self.at].endpoints.clone();
        if endpoints.is_empty() {
            return;
        }
        let key = keys.current().ok_or(Error::Stopped).and_then(|keys| keys.dialling_key());
        match key.and_then(|key| Ok((key, engine.admit_call(self.worker, &endpoints)?))) {
            Ok(((name, key), peer)) => {
                engine.cx.host.attempts.unheard.insert(peer, (self.dial, self.at));
                self.stage = Stage::Calling(peer);
                self.start_timer(engine.now());
                engine.dial(self.worker, peer, endpoints, (&name, key));
            }
            Err(error) => self.fail(Cause::Refused, format!("cannot be dialled: {error}"), engine),
        }
    }

    fn fail(&mut self, cause: Cause, text: String, engine: &mut Engine) {
        self.hang_up(engine);
        let outcome = Outcome::Failed(new_failure(cause, text));
        engine.cx.host.attempts.outcomes.push_back((self.dial, outcome));
    }

    /// Ends the attempt, unless the worker has its connection by now.
    fn hang_up(&mut self, engine: &mut Engine) {
        self.due = NEVER;
        if let Stage::Calling(peer) = std::mem::replace(&mut self.stage, Stage::Waiting)
            && engine.cx.host.attempts.unheard.remove(&peer).is_some()
        {
            engine.release(self.worker, peer, Cause::Aborted, 0);
        }
    }

    /// Says whether the dial goes on.
    fn on_outcome(&mut self, outcome: Outcome, engine: &mut Engine, keys: &KeyStore) -> bool {
        self.hang_up(engine);
        let now = engine.now();
        match outcome {
            Outcome::Connected => return true,
            Outcome::Lost => {
                self.timeout = self.first_timeout;
                self.deadline = now.saturating_add(engine.peer_timeout());
            }
            Outcome::Failed(failure) => {
                self.targets[self.at].trouble = Some((failure.cause(), without_handle(&failure)));
                if self.at + 1 < self.targets.len() {
                    self.attempt(self.at + 1, engine, keys);
                    return true;
                }
                let failure = self.failure();
                if failure.cause() == Cause::Refused || now >= self.deadline {
                    let (dial, is_final) = (self.dial, !self.redials);
                    engine
                        .cx
                        .host
                        .post(self.worker, Command::DialFailed { dial, failure, is_final });
                    if is_final {
                        return false;
                    }
                    self.deadline = now.saturating_add(engine.peer_timeout());
                }
                self.timeout = self.timeout.saturating_mul(2).min(LONG_ATTEMPT.max(self.timeout));
            }
        }
        (self.stage, self.due) = (Stage::Resting, self.next_pass.min(self.deadline));
        true
    }

    /// That of the last pass. It counts as a refusal only if every address has refused.
    fn failure(&self) -> Failure {
        let troubles =
            self.targets.iter().filter_map(|it| Some((&it.name.0, it.trouble.as_ref()?)));
        let cause = troubles.clone().map(|(_, it)| it.0).find(|&it| it != Cause::Refused);
        let texts = Vec::from_iter(troubles.map(|(name, it)| format!("{} {}", name.trim(), it.1)));
        new_failure(cause.unwrap_or(Cause::Refused), texts.join(". "))
    }
}

const NO_NAME_SERVER: &str = "was not looked up in time; check the name server";

/// The engine's texts start with a handle and its label, and the program has never seen that handle.
fn without_handle(failure: &Failure) -> String {
    let text = failure.to_string();
    let rest = text.strip_prefix("peer ").and_then(|it| it.split_once(") "));
    rest.map_or(&*text, |(_, rest)| rest).into()
}

#[derive(Default)]
pub struct Dials {
    all: BTreeMap<Dial, Dialler>,
    /// No timer is due before this.
    pub next_due: Nanos,
}

impl ControlThread {
    pub fn start_dial(&mut self, worker: WorkerId, dial: Dial, options: DialOptions) {
        let target =
            |name| Target { name, endpoints: Vec::new(), is_being_looked_up: false, trouble: None };
        let timeout = options.attempt_timeout.as_nanos().try_into().unwrap_or(NEVER);
        let dialler = Dialler {
            dial,
            worker,
            targets: options.addresses.into_iter().map(target).collect(),
            at: 0,
            redials: options.redials,
            stage: Stage::Resting,
            due: 0,
            first_timeout: timeout,
            timeout,
            next_pass: 0,
            deadline: self.engine.now().saturating_add(self.engine.peer_timeout()),
        };
        self.dials.all.insert(dial, dialler);
        self.dials.next_due = 0;
    }

    pub(super) fn stop_dial(&mut self, dial: Dial) {
        self.dials.all.remove(&dial).into_iter().for_each(|mut it| it.hang_up(&mut self.engine));
    }

    pub(super) fn stop_dials_of(&mut self, worker: WorkerId) {
        let own = self.dials.all.extract_if(.., |_, it| it.worker == worker);
        own.for_each(|(_, mut it)| it.hang_up(&mut self.engine));
    }

    fn on_looked_up(&mut self, dial: Dial, at: usize, found: std::io::Result<Vec<SocketAddr>>) {
        if let Some(dialler) = self.dials.all.get_mut(&dial) {
            dialler.on_looked_up(at, found, &mut self.engine, &self.keys);
            self.dials.next_due = self.dials.next_due.min(dialler.due);
        }
    }

    pub(super) fn advance_dials(&mut self) {
        // First, so that no timer ends an attempt that is already over.
        self.take_outcomes();
        let now = self.engine.now();
        if now >= self.dials.next_due {
            for dialler in self.dials.all.values_mut().filter(|it| it.due <= now) {
                dialler.on_timer(&mut self.engine, &self.keys);
            }
            self.dials.next_due = self.dials.all.values().map(|it| it.due).min().unwrap_or(NEVER);
            self.take_outcomes();
        }
    }

    fn take_outcomes(&mut self) {
        while let Some((dial, outcome)) = self.engine.cx.host.attempts.outcomes.pop_front() {
            let Some(dialler) = self.dials.all.get_mut(&dial) else { continue };
            if dialler.on_outcome(outcome, &mut self.engine, &self.keys) {
                self.dials.next_due = self.dials.next_due.min(dialler.due);
            } else {
                self.dials.all.remove(&dial);
            }
        }
    }
}
