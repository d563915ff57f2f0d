//! Reading settings from a file and from the environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::path::Path;
use std::{env, fs};

use toml::{Spanned, Value};

use super::variables::{PREFIX, is_docker_link, near_miss, variable};
use super::{Origin, Settings, declaration, find, normalized};
use crate::Error;
use crate::key::GivenKeys;
use crate::text::list;

const LARGEST_FILE: u64 = 1 << 20;

impl Settings {
    /// Reads the file that `SPINWIRE_CONFIG` names, if any, and then the environment.
    pub fn load() -> Result<Self, Error> {
        match env::var_os(variable("config")).filter(|path| !path.is_empty()) {
            Some(path) => Self::load_from(path),
            None => Self::default().with_variables(env::vars_os()),
        }
    }

    /// Reads a settings file, and then the environment.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::default().with_file(path.as_ref())?.with_variables(env::vars_os())
    }

    fn with_file(mut self, path: &Path) -> Result<Self, Error> {
        let text = read(path).map_err(|error| Error::SettingsFile { path: path.into(), error })?;
        let origin = |offset: usize| {
            let breaks = text.bytes().take(offset).filter(|byte| *byte == b'\n');
            Origin::File(path.into(), breaks.count() + 1)
        };
        // The parser's own report quotes the line, which might hold a key.
        let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let problem = look_alike(&text, offset).unwrap_or_else(|| error.message().into());
            Error::SettingsSyntax { problem, origin: origin(offset) }
        })?;
        let mut lines = Vec::from_iter(table);
        lines.sort_by_key(|(name, _)| name.span().start);
        for (name, value) in lines {
            let origin = origin(name.span().start);
            let Some(text) = as_text(&value) else {
                let problem = format!("{:?} is a section, and the file has none", name.get_ref());
                return Err(Error::SettingsSyntax { problem, origin });
            };
            // TOML takes two spellings of one name for two names.
            let setting = find(name.get_ref(), &origin)?.name;
            if self.origins.contains_key(setting) {
                let problem = format!("{setting} is set twice");
                return Err(Error::SettingsSyntax { problem, origin });
            }
            self.assign(setting, &text, origin)?;
        }
        self.filed = Some(self.clone().into());
        Ok(self)
    }

    fn with_variables(
        mut self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self, Error> {
        for (full_name, text) in variables {
            let (full_name, text) = (full_name.to_string_lossy(), text.to_string_lossy());
            let Some(name) = full_name.strip_prefix(PREFIX) else { continue };
            let (plain, origin) = (normalized(name), Origin::Environment(full_name.to_string()));
            if text.is_empty() || name == "CONFIG" || is_docker_link(&plain, &text) {
                continue;
            }
            if name == "KEY" {
                self.key = Some(GivenKeys::new(&text, &full_name));
            } else if declaration(&plain).is_some() {
                self.assign(name, &text, origin)?;
            } else if let Some(nearest) = near_miss(&plain, &text).map(variable) {
                return Err(Error::UnknownSetting { name: name.into(), nearest, origin });
            }
        }
        Ok(self)
    }
}

fn read(path: &Path) -> io::Result<String> {
    let mut file = fs::File::open(path)?.take(LARGEST_FILE);
    let text = io::read_to_string(&mut file)?;
    if file.limit() == 0 { Err(io::Error::other("it is 1 MiB or more")) } else { Ok(text) }
}

/// Names a space or a quote from a word processor on the line of `offset`, which the eye would miss.
fn look_alike(text: &str, offset: usize) -> Option<String> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].split(['\n', '#']).next()?;
    let is_odd = |it: &char| !it.is_ascii() && it.is_whitespace() || "‘’“”„\u{200b}".contains(*it);
    let odd = u32::from(line.chars().find(is_odd)?);
    Some(format!("the line holds U+{odd:04X}, which is not a plain space or quote"))
}

/// A value as the environment would give it. `None` for a table.
fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Boolean(flag) => Some(flag.to_string()),
        Value::Datetime(time) => Some(time.to_string()),
        Value::Array(items) => items.iter().map(as_text).collect::<Option<Vec<_>>>().map(list),
        Value::Table(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;
    use std::time::Duration;

    use spinwire_dataplane::link::LinkKind;

    use super::*;

    fn load(file: &str, variables: &[(&str, &str)]) -> Result<Settings, String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("spinwire.toml");
        fs::write(&path, file).unwrap();
        let variables = variables.iter().map(|(name, text)| (name.into(), text.into()));
        let loaded =
            Settings::default().with_file(&path).and_then(|it| it.with_variables(variables));
        loaded.map_err(|error| {
            error.to_string().replace(&format!("{}/", folder.path().display()), "")
        })
    }

    #[test]
    fn the_program_beats_the_environment_which_beats_the_file() {
        let file = "link = 'udp'\nmtu = 1000\n\nring_size = '1MiB'\ndevice = ['a', 'b']";
        let variables =
            [("SPINWIRE_MTU", "2k"), ("SPINWIRE_LINK", "shm"), ("SPINWIRE_RING_SIZE", "")];
        let settings = load(file, &variables).unwrap().link(LinkKind::Verbs);
        let entry = |name| settings.entries().find(|entry| entry.name == name).unwrap();
        let shown = |name| format!("{} {}", entry(name).value, entry(name).origin);
        assert_eq!(shown("link"), "verbs set by the program");
        assert_eq!(shown("mtu"), "2KiB SPINWIRE_MTU");
        assert_eq!(shown("peer_timeout"), "10s default");
        assert!(shown("ring_size").starts_with("1MiB /") && shown("ring_size").ends_with("toml:4"));
        assert_eq!(settings.values.device, ["a", "b"]);
    }

    #[test]
    fn a_file_reads_the_same_as_editors_save_it_and_people_type_it() {
        let file =
            "\u{feff}# ours\r\n\r\n  Link=\" UDP \"  \r\npeer-timeout = '0.5 s'\r\npkey = '0X8001'";
        let expected =
            Settings::default().link(LinkKind::Udp).peer_timeout(Duration::from_millis(500));
        assert_eq!(load(file, &[]).unwrap().values, expected.pkey(0x8001).values);
    }

    #[test]
    fn mistakes_in_a_file_give_the_line_and_the_remedy() {
        for (line, words) in [
            ("peer_timout = '1s'", "the nearest is peer_timeout"),
            ("timeout = '1s'", "the nearest is peer_timeout"),
            ("devices = []", "the nearest is device"),
            ("peer_timeout = 500", "with its unit, from 10ms to 7days"),
            ("ring_size = '300k'", "from 128KiB to 16MiB that is a power of two"),
            ("send_buffers = -1", "from 1024 to"),
            ("port_range = '9-1'", "such as 7000-7099"),
            ("advertise = '0.0.0.0'", "a host's IP address"),
            ("link = 'tcp'", "auto, or one of shm, udp, verbs"),
            ("key_file = '~/key'", "written out, without ~"),
            ("stat_dir = '$XDG_RUNTIME_DIR'", "without ~ or a variable"),
            ("link = udp", "double quotes"),
            ("link\u{a0}= 'udp'", "U+00A0, which is not a plain space"),
            ("link = “udp”", "U+201C"),
            ("MTU = 500", "mtu is set twice"),
            ("[spinwire]\nlink = 'udp'", "is a section"),
            ("key = 'hunter2'", "key_file"),
            ("key = hunter2", "double quotes"),
        ] {
            let text = load(&format!("mtu = 1000\n{line}"), &[]).unwrap_err();
            assert!(text.starts_with("spinwire.toml:2: ") && text.contains(words), "{text}");
            assert!(!text.contains("hunter2"), "{text}");
        }
    }

    #[test]
    fn a_misspelt_variable_names_the_nearest() {
        for (wrong, text, right) in [
            ("LNIK", "hunter2", "LINK"),
            ("KYE", "/hunter2", "KEY"),
            ("CONFIG_FILE", "/etc/spinwire.toml", "CONFIG"),
            ("DEVICES", "eth0", "DEVICE"),
            ("PEERTIMOUT", "1s", "PEER_TIMEOUT"),
            ("TIMEOUT_PEER", "1s", "PEER_TIMEOUT"),
            ("KEYFILE", "/etc/key", "KEY_FILE"),
            ("BIN", "10.0.0.1", "BIND"),
            ("MAX_PORT", "2", "MAX_PORTS"),
        ] {
            let text = load("", &[(&variable(wrong), text)]).unwrap_err();
            assert!(text.ends_with(&variable(right)) && !text.contains("hunter2"), "{text}");
        }
        let settings = load("", &[("SPINWIRE_KEY", "hunter2")]).unwrap();
        assert!(settings.key.is_some() && !format!("{settings:?}").contains("hunter2"));
    }

    #[test]
    fn other_peoples_variables_change_nothing() {
        let installed = "ROOT HOME DIR BASE PREFIX PATH BIN BINDIR LIB LIBDIR INC INCLUDE MAN DOC \
                         LOG VERSION CFLAGS DATA_DIR STAGE_DIR CONFIG_DIR RUN_RANK TEST_DIR";
        let mut variables = Vec::new();
        for name in installed.split(' ') {
            variables.push((variable(name), "/opt/spinwire/1.0"));
        }
        for service in ["", "GATEWAY_", "MAX_", "KEY_", "LINK_", "PEER_", "STAT_", "SERVICE_"] {
            for (name, text) in [
                ("SERVICE_HOST", "192.0.2.10"),
                ("SERVICE_PORT", "7400"),
                ("SERVICE_PORT_DATA", "7400"),
                ("PORT", "udp://192.0.2.10:7400"),
                ("PORT_7400_UDP", "udp://192.0.2.10:7400"),
                ("PORT_7400_UDP_PROTO", "udp"),
                ("PORT_7400_UDP_PORT", "7400"),
                ("PORT_7400_UDP_ADDR", "192.0.2.10"),
                ("NAME", "/web/spinwire"),
                ("ENV_SPINWIRE_LINK", "udp"),
            ] {
                variables.push((variable(&format!("{service}{name}")), text));
            }
        }
        let bytes = |text: &[u8]| OsString::from_vec(text.into());
        let not_utf8 = [
            (bytes(b"SPINWIRE_ROOT"), bytes(b"/caf\xe9")),
            (bytes(b"SPINWIRE_\xff"), bytes(b"\xff")),
            (bytes(b"\xff"), bytes(b"1")),
        ];
        let all = variables.into_iter().map(|(name, text)| (name.into(), text.into()));
        let settings = Settings::default().with_variables(all.chain(not_utf8)).unwrap();
        assert_eq!(settings.values, Settings::default().values);
    }

    #[test]
    fn a_path_that_is_not_utf8_is_refused_rather_than_changed() {
        let variable = ("SPINWIRE_KEY_FILE".into(), OsString::from_vec(b"/caf\xe9/key".into()));
        let error = Settings::default().with_variables([variable]).unwrap_err().to_string();
        assert!(error.contains("SPINWIRE_KEY_FILE") && error.contains("UTF-8"), "{error}");
    }
}
