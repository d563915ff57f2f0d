//! `spinwire xdp-helper`: it has the privileges that the xdp link takes, so that programs need none.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use spinwire_control::settings::Values;

use crate::exit::{bad_input, note};
use crate::link_options::load_settings;

#[derive(Args)]
pub struct XdpHelper {
    /// An interface to serve. Repeat it for more [default: the device setting]
    #[arg(long, value_name = "NAME")]
    device: Vec<String>,
    /// Where to listen. The members of this process's group may connect [default: the xdp_helper setting]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// A settings file, in place of SPINWIRE_CONFIG
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl XdpHelper {
    pub fn run(self) -> Result<ExitCode> {
        let devices = (!self.device.is_empty()).then(|| self.device.join(","));
        let settings = load_settings(self.config.as_deref(), &[("device", &devices)])?;
        let values = Values::of(&settings);
        if values.device.is_empty() {
            return Err(bad_input(anyhow!(
                "there is no interface to serve; give --device, or set device"
            )));
        }
        let path = self
            .socket
            .or(values.xdp_helper.clone())
            .unwrap_or(spinwire_control::XDP_HELPER.into());
        if UnixStream::connect(&path).is_ok() {
            bail!(
                "another helper listens at {}; stop it, or give another --socket",
                path.display()
            );
        }
        let listen = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            if fs::symlink_metadata(&path).is_ok_and(|it| it.file_type().is_socket()) {
                fs::remove_file(&path)?;
            }
            // Nobody else may connect before it has its mode.
            rustix::process::umask(rustix::fs::Mode::RWXO);
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o660)).map(|()| listener)
        };
        let listener = listen().with_context(|| format!("cannot listen at {}", path.display()))?;
        note(format_args!("listening on {}", path.display()));
        Err(spinwire_control::serve_xdp(&listener, values.device.clone(), values.xdp_mode).into())
    }
}
