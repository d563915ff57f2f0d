//! The manual's page on settings.

use super::table::{DECLARATIONS, Values};

const INTRODUCTION: &str = r#"# Settings

Each setting has one name: a builder method of `Settings`, a key in a settings file, and
`SPINWIRE_<NAME>` in the environment. The program or a flag beats the environment, which beats the
file. `spinwire info --settings` shows each value, where it came from and what it means.

The file is the one that `--config` or `SPINWIRE_CONFIG` names. It is TOML, without sections:

```toml
link = "udp"
device = ["eth0", "eth1"]
peer_timeout = "500ms"
port_range = "7000-7099"
```

- Sizes read as `8`, `4k` or `1MiB`, and every prefix is a power of 1024. Durations read as `500ms` or `2s`.
- In the environment a list has commas between its items, and an empty variable counts as unset.
- An unknown key in the file is an error that names the nearest setting.
- An unknown `SPINWIRE_` variable is an error only if it is a near miss of a setting, such as
  `SPINWIRE_LNIK`: one typing error away, or two in a name of ten characters or more. Others are
  ignored, such as `SPINWIRE_ROOT` from a module file, or what Kubernetes sets for a Service.

## The key

Both ends of a `host:port` connection, and all members of a group, prove one shared key of 32
characters or more. It comes from `Settings::key`, else `SPINWIRE_KEY`, else the file that `key_file`
names. A missing file is made with a random key: copy it to the other host. Workers that are given each
other's addresses need no key. [Security](security.md) covers key files, rotation and credentials.

## All settings

| Setting | Default | Values | Meaning |
|---|---|---|---|
"#;

const FOOTER: &str = "
This page is generated from `control/src/settings/`. To renew it, run
`SPINWIRE_TEST_BLESS=1 cargo test -p spinwire-control --test settings`.
";

/// The text of `docs/settings.md`.
pub fn reference() -> String {
    let defaults = Values::default();
    let rows = DECLARATIONS.iter().map(|setting| {
        let default = (setting.show)(&defaults);
        let default = if default.is_empty() { "empty".into() } else { format!("`{default}`") };
        let (name, values, meaning) = (setting.name, (setting.expected)(), setting.meaning);
        format!("| `{name}` | {default} | {values} | {meaning} |\n")
    });
    [INTRODUCTION, &rows.collect::<String>(), FOOTER].concat()
}
