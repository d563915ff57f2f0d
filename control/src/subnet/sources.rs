//! Where answers come from, and which source is asked what.

use std::cell::OnceCell;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use super::managed::Managed;
use super::question::{LocalPort, Question, Reply, Source};
use super::sys::rdma_cm::ConnectionManager;
use super::table::Table;
use super::{Error, Options};
use crate::settings::Values;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Table,
    Umad,
    RdmaCm,
}

impl Origin {
    /// Why its paths may not be those that the settings ask for.
    pub fn caveat(self, values: &Values) -> Option<&'static str> {
        self.caveat_under(Path::new("/run"), values)
    }

    /// librdmacm asks ibacm first if it finds one of these files, and tells it only the two GIDs.
    fn caveat_under(self, folder: &Path, values: &Values) -> Option<&'static str> {
        let is_particular = values.service_id.is_some() || values.pkey.is_some();
        let has_ibacm = || ["ibacm.sock", "ibacm.port"].iter().any(|it| folder.join(it).exists());
        (self == Self::RdmaCm && is_particular && has_ibacm()).then_some(
            "ibacm answers for rdma_cm on this host, and its paths heed neither service_id nor \
             pkey, so they may have another QoS level; stop ibacm, or set path_table",
        )
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Table => "the path table",
            Self::Umad => "libibumad",
            Self::RdmaCm => "rdma_cm",
        })
    }
}

/// Each is opened when it is first needed.
pub struct Sources {
    port: LocalPort,
    options: Options,
    /// By origin.
    opened: [Option<Result<Box<dyn Source>, Error>>; 3],
    for_groups: OnceCell<[Origin; 2]>,
    last_asked: Origin,
}

impl Sources {
    pub fn new(port: LocalPort, options: Options) -> Self {
        let (opened, for_groups) = Default::default();
        Self { port, options, opened, for_groups, last_asked: Origin::Umad }
    }

    fn open(&mut self, origin: Origin) -> Result<&mut Box<dyn Source>, Error> {
        fn boxed(source: impl Source + 'static) -> Box<dyn Source> {
            Box::new(source)
        }
        let Self { port, options, opened, .. } = self;
        let opened =
            opened[origin as usize].get_or_insert_with(|| match (origin, &options.table) {
                (Origin::Table, Some(file)) => {
                    Table::open(file, port.lid, port.path_bits).map(boxed)
                }
                (Origin::RdmaCm, _) => ConnectionManager::open(port, options.service_id)
                    .map(boxed)
                    .map_err(Error::Unavailable),
                _ => Managed::open(port, options).map(boxed).map_err(Error::Unavailable),
            });
        opened.as_mut().map_err(|error| error.clone())
    }

    /// The first that opens, or why none does.
    fn first(&mut self, choices: [Origin; 2]) -> Result<Origin, String> {
        let mut obstacles = Vec::new();
        for origin in choices {
            match self.open(origin) {
                Ok(_) => return Ok(origin),
                Err(error) => obstacles.push(format!("{origin}: {error}")),
            }
        }
        Err(format!(
            "the subnet administrator cannot be asked ({}); install librdmacm and load the \
             rdma_ucm module",
            obstacles.join("; ")
        ))
    }

    pub fn for_paths(&mut self) -> Result<Origin, Error> {
        if self.options.table.is_some() {
            return self.open(Origin::Table).map(|_| Origin::Table);
        }
        let choices = match &self.opened[Origin::Umad as usize] {
            Some(Ok(source)) if !source.can_send() => [Origin::RdmaCm, Origin::Umad],
            _ => [Origin::Umad, Origin::RdmaCm],
        };
        self.first(choices).map_err(|obstacle| {
            Error::Unavailable(format!(
                "{} has no source of paths, and a guessed service level can deadlock the network: \
                 {obstacle}, or set path_table, or set service_level if one level is safe for \
                 every destination",
                self.port
            ))
        })
    }

    /// The kernel counts a port's members and leaves for one that crashes, so it comes first where
    /// it is known to be able to join.
    fn for_groups(&mut self) -> Result<Origin, String> {
        let choices = self.for_groups.get_or_init(|| match ConnectionManager::ip_of(&self.port) {
            Some(_) => [Origin::RdmaCm, Origin::Umad],
            None => [Origin::Umad, Origin::RdmaCm],
        });
        self.first(*choices)
    }

    /// Whether a join that fails says more of this host than of the group. Linux joins nothing for
    /// a port without IPoIB.
    pub fn lacks_way_to_join(&mut self) -> bool {
        match self.for_groups() {
            Ok(Origin::RdmaCm) => ConnectionManager::ip_of(&self.port).is_none(),
            chosen => chosen.is_err(),
        }
    }

    pub fn ask(&mut self, id: u32, question: Question) -> Result<(), String> {
        self.last_asked = match question {
            Question::Path(_) => self.for_paths().map_err(|error| error.to_string())?,
            Question::Join(_) | Question::Leave(_) => self.for_groups()?,
        };
        self.open(self.last_asked).map_err(|error| error.to_string())?.ask(id, question);
        Ok(())
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Box<dyn Source>> {
        self.opened.iter_mut().flatten().flatten()
    }

    /// No two sources can be waited on together, so `wait` should be short.
    pub fn take_replies(&mut self, wait: Duration) -> Vec<(u32, Reply)> {
        let mut replies = Vec::new();
        match &mut self.opened[self.last_asked as usize] {
            Some(Ok(source)) => replies.extend(source.take_reply(wait)),
            _ => std::thread::sleep(wait),
        }
        for source in self.each() {
            replies.extend(std::iter::from_fn(|| source.take_reply(Duration::ZERO)));
        }
        replies
    }

    pub fn refresh(&mut self, port: LocalPort) {
        self.each().for_each(|source| source.refresh(&port));
        self.port = port;
    }

    pub fn has_manager_moved(&mut self) -> bool {
        self.each().any(|source| source.has_manager_moved())
    }

    pub fn rest(&mut self) {
        self.each().for_each(|source| source.rest());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn a_setting_that_ibacm_would_pass_over_is_warned_of() {
        let folder = tempfile::tempdir().unwrap();
        let warns = |origin: Origin, settings: &Settings| {
            origin.caveat_under(folder.path(), settings.values()).is_some()
        };
        let (plain, particular) = (Settings::default(), Settings::default().service_id(1));
        assert!(!warns(Origin::RdmaCm, &particular));
        std::fs::write(folder.path().join("ibacm.sock"), "").unwrap();
        assert!(warns(Origin::RdmaCm, &particular));
        assert!(!warns(Origin::RdmaCm, &plain) && !warns(Origin::Umad, &particular));
    }
}
