//! Asking the administrator directly, in management datagrams.

use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use super::host_file::HostFile;
use super::mad::{self, Request, Response};
use super::question::{Group, LocalPort, Question, Record, Reply, SILENCE, Source};
use super::sys::umad::{self, Agent, Manager};
use super::{Options, queries};

pub struct Managed {
    agent: Agent,
    manager: Manager,
    port: LocalPort,
    service_id: Option<u64>,
    shared_folder: Option<PathBuf>,
    /// To the administrator a port is a member or not, so only its last process may leave.
    members: HashMap<Ipv6Addr, HostFile>,
    /// The last request about each group that is unanswered.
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
            members: HashMap::new(),
            about_groups: HashMap::new(),
            replies: VecDeque::new(),
        })
    }

    fn send(&mut self, id: u32, request: Request) {
        if let Request::Join(group) | Request::Create(group) | Request::Leave(group) = request {
            self.about_groups.insert(group.gid, (id, request));
        }
        // The kernel drops a reply that comes after this, and ours are late at worst.
        let timeout = 8 * Duration::from_nanos(queries::LONGEST_WAIT);
        if let Err(error) = self.agent.send(self.manager, &request.encode(id, &self.port), timeout)
        {
            let trouble = format!("libibumad cannot send: {error}; check the port with `ibstat`");
            self.replies.push_back((id, Reply::Failed(trouble)));
        }
    }

    fn join(&mut self, id: u32, group: Group) {
        // A leave that went unanswered still has the file to itself.
        if let Some((_, Request::Leave(_))) = self.about_groups.remove(&group.gid) {
            self.members.remove(&group.gid);
        }
        if let Some(folder) = self.shared_folder.as_ref().filter(|_| !self.is_member(group)) {
            let name = format!("group-{:x}-{:x}", self.port.gid.to_bits(), group.gid.to_bits());
            match HostFile::hold(folder, &name) {
                Ok(file) => drop(self.members.insert(group.gid, file)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let trouble = "another process on this host is leaving it; try again".into();
                    return self.replies.push_back((id, Reply::Failed(trouble)));
                }
                // Unable to count the members, we never leave.
                Err(_) => {}
            }
        }
        self.send(id, Request::Join(group));
    }

    fn is_member(&self, group: Group) -> bool {
        self.members.contains_key(&group.gid)
    }

    fn leave(&mut self, id: u32, group: Group) {
        if self.members.get(&group.gid).is_some_and(HostFile::is_last) {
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
        let request = self.about_groups.extract_if(|_, (asked, _)| *asked == id).next();
        match (request.map(|(_, (_, request))| request), response) {
            (Some(Request::Join(group)), Response::NoSuchGroup) => {
                self.send(id, Request::Create(group));
            }
            (request, Response::Reply(reply)) => {
                if let Some(Request::Leave(group)) = request {
                    self.members.remove(&group.gid);
                }
                self.replies.push_back((id, reply));
            }
            (_, Response::NoSuchGroup) => {
                let trouble = "the group cannot be made; see the subnet manager's log".into();
                self.replies.push_back((id, Reply::Failed(trouble)));
            }
        }
        Some(())
    }
}

impl Source for Managed {
    fn ask(&mut self, id: u32, question: Question) {
        match question {
            Question::Path(to) => self.send(id, Request::Path { to, service_id: self.service_id }),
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
        self.port = port.clone();
        self.has_manager_moved();
    }

    fn has_manager_moved(&mut self) -> bool {
        umad::facts(Some(&self.port.device), self.port.number)
            .is_ok_and(|now| std::mem::replace(&mut self.manager, now.manager) != now.manager)
    }

    fn rest(&mut self) {
        for (gid, _) in self.about_groups.extract_if(|_, it| matches!(it.1, Request::Leave(_))) {
            self.members.remove(&gid);
        }
    }
}
