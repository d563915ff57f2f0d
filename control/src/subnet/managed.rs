//! Asking the administrator directly, in management datagrams.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use super::group_lock::GroupLock;
use super::mad::{self, GroupLimits, Request, Response};
use super::question::{Group, LocalPort, Port, Question, Record, Reply, SILENCE, Source};
use super::sys::umad::{self, Agent, Manager};
use super::{Options, queries};

pub struct Managed {
    agent: Agent,
    manager: Manager,
    port: LocalPort,
    service_id: Option<u64>,
    shared_folder: Option<PathBuf>,
    group_limits: GroupLimits,
    /// Whether requests carry a global route header, without which an SR-IOV guest cannot send.
    is_global: bool,
    can_send: bool,
    members: HashMap<Ipv6Addr, GroupLock>,
    /// The tries that ask for a port's first LID, so as to ask for a pair of LIDs next.
    first_steps: HashMap<u32, Port>,
    /// The last request about each group.
    about_groups: HashMap<Ipv6Addr, (u32, Request)>,
    replies: VecDeque<(u32, Reply)>,
}

impl Managed {
    pub fn open(port: &LocalPort, options: &Options) -> Result<Self, String> {
        Ok(Self {
            manager: umad::facts(Some(&port.device), port.number)?.manager,
            agent: Agent::open(port, mad::CLASS, mad::CLASS_VERSION)?,
            port: port.clone(),
            service_id: options.service_id,
            shared_folder: options.shared_folder.clone(),
            group_limits: options.group_limits,
            is_global: false,
            can_send: true,
            members: HashMap::new(),
            first_steps: HashMap::new(),
            about_groups: HashMap::new(),
            replies: VecDeque::new(),
        })
    }

    fn send(&mut self, id: u32, request: Request) {
        if let Request::Join(group) | Request::Create(group, _) | Request::Leave(group) = request {
            self.about_groups.insert(group.gid, (id, request));
        }
        // The kernel drops a reply that comes after this, and ours are late at worst.
        let timeout = 8 * Duration::from_nanos(queries::LONGEST_WAIT);
        let bytes = request.encode(id, &self.port);
        let send = |is_global: bool| {
            let subnet = is_global.then_some(self.port.gid);
            self.agent.send(self.manager, subnet, &bytes, timeout).map(|()| is_global)
        };
        // libibumad does not tell which kind of port this is, but the kernel refuses the wrong way.
        let sent = send(self.is_global).or_else(|_| send(!self.is_global));
        (self.can_send, self.is_global) = (sent.is_ok(), *sent.as_ref().unwrap_or(&self.is_global));
        if let Err(error) = sent {
            let trouble = format!("libibumad cannot send: {error}; check the port with `ibstat`");
            self.replies.push_back((id, Reply::Failed(trouble)));
        }
    }

    fn lock(&mut self, group: Group) -> io::Result<&GroupLock> {
        let folder = self.shared_folder.as_ref().ok_or(ErrorKind::NotFound)?;
        Ok(match self.members.entry(group.gid) {
            Entry::Occupied(held) => held.into_mut(),
            Entry::Vacant(free) => free.insert(GroupLock::hold(folder, self.port.gid, group.gid)?),
        })
    }

    fn join(&mut self, id: u32, group: Group) {
        // A leave that went unanswered no longer counts as a member.
        if let Some((_, Request::Leave(_))) = self.about_groups.remove(&group.gid) {
            self.members.remove(&group.gid);
        }
        // Unable to count the members, we join and never leave.
        let is_busy = |error: io::Error| error.kind() == ErrorKind::WouldBlock;
        if self.lock(group).map_or_else(is_busy, GroupLock::must_wait) {
            let trouble = "another process on this host is leaving it; try again".into();
            return self.replies.push_back((id, Reply::Failed(trouble)));
        }
        self.send(id, Request::Join(group));
    }

    fn leave(&mut self, id: u32, group: Group) {
        if self.lock(group).is_ok_and(GroupLock::start_leaving) {
            return self.send(id, Request::Leave(group));
        }
        self.members.remove(&group.gid);
        self.about_groups.remove(&group.gid);
        self.replies.push_back((id, Reply::Granted(Record::default())));
    }

    fn receive(&mut self, wait: Duration) -> Option<()> {
        let arrival = self.agent.receive(wait)?;
        let id = mad::id(&arrival.bytes)?;
        let response = match arrival.has_timed_out {
            true => Response::Reply(Reply::Failed(SILENCE.into())),
            false => mad::decode(&arrival.bytes, &self.port)?,
        };
        if let (Some(to), Response::Reply(Reply::Granted(record))) =
            (self.first_steps.remove(&id), &response)
        {
            let to = Port { lid: Some(record.lid), ..to };
            self.send(id, Request::Path { to, by_lids: true, service_id: self.service_id });
            return Some(());
        }
        let request = self.about_groups.values().find(|(asked, _)| *asked == id);
        let reply = match (request.map(|(_, request)| *request), response) {
            (Some(Request::Join(group)), Response::NoSuchGroup) => {
                self.send(id, Request::Create(group, self.group_limits));
                return Some(());
            }
            (_, Response::NoSuchGroup) => {
                Reply::Failed("the group cannot be made; see the subnet manager's log".into())
            }
            // Another host may just have made it on other terms, which a plain join accepts.
            (Some(Request::Create(..)), Response::Reply(Reply::Refused(reason))) => {
                Reply::Doubtful(reason)
            }
            (Some(Request::Leave(group)), Response::Reply(reply)) => {
                if !matches!(reply, Reply::Failed(_)) {
                    self.members.remove(&group.gid);
                    self.about_groups.remove(&group.gid);
                }
                reply
            }
            (_, Response::Reply(reply)) => reply,
        };
        self.replies.push_back((id, reply));
        Some(())
    }
}

impl Source for Managed {
    fn ask(&mut self, id: u32, question: Question) {
        match question {
            Question::Path(to) => {
                if to.gid.is_some() && to.path_bits | self.port.path_bits != 0 {
                    self.first_steps.insert(id, to);
                }
                let by_lids = to.gid.is_none();
                self.send(id, Request::Path { to, by_lids, service_id: self.service_id });
            }
            Question::Join(group) => self.join(id, group),
            Question::Leave(group) => self.leave(id, group),
        }
    }

    fn take_reply(&mut self, wait: Duration) -> Option<(u32, Reply)> {
        if self.replies.is_empty() {
            self.receive(wait);
        }
        self.replies.pop_front()
    }

    fn refresh(&mut self, port: &LocalPort) {
        (self.port, self.can_send) = (port.clone(), true);
        self.has_manager_moved();
    }

    fn can_send(&self) -> bool {
        self.can_send
    }

    fn has_manager_moved(&mut self) -> bool {
        umad::facts(Some(&self.port.device), self.port.number)
            .is_ok_and(|now| std::mem::replace(&mut self.manager, now.manager) != now.manager)
    }

    /// A leave that went unanswered is left to the next node.
    fn rest(&mut self) {
        self.first_steps.clear();
        for (gid, _) in self.about_groups.extract_if(|_, it| matches!(it.1, Request::Leave(_))) {
            self.members.remove(&gid).iter_mut().for_each(|lock| lock.marker.abandon());
        }
    }
}
