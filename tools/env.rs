//! `spinwire env`: the variables that make an MPI library use our libfabric provider.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow};
use clap::{Args, ValueEnum};
use itertools::Itertools;

use crate::exit::{bad_input, print};

/// The provider as `make install` names it, and as cargo does. libfabric loads either.
const PROVIDER_FILES: [&str; 2] = ["libspinwire-fi.so", "libspinwire_fi.so"];

#[derive(Args)]
#[command(after_help = "To use them: eval \"$(spinwire env openmpi)\"")]
pub struct Env {
    /// The MPI library
    mpi: Mpi,
    /// The folder that holds the provider [default: where it was installed with this command]
    #[arg(long, value_name = "DIR")]
    provider_dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mpi {
    /// Open MPI 4.1 or 5
    Openmpi,
    /// MPICH, built with ch4:ofi
    Mpich,
    /// Intel MPI 2021
    Intelmpi,
}

impl Mpi {
    fn variables(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Openmpi => &[
                ("OMPI_MCA_pml", "cm"),
                ("OMPI_MCA_mtl", "ofi"),
                ("OMPI_MCA_osc", "^ucx"),
                ("OMPI_MCA_osc_rdma_btls", "ofi"),
            ],
            Self::Mpich => &[("MPIR_CVAR_CH4_NETMOD", "ofi")],
            Self::Intelmpi => &[("I_MPI_OFI_PROVIDER", "spinwire")],
        }
    }

    /// The variables that make its launcher pass `names` to other hosts. The others' pass them all.
    fn forwarding(self, names: &[&str]) -> Vec<(&'static str, String)> {
        const PUBLIC: &str = "OMPI_MCA_mca_base_env_list";
        const BEHIND_TUNE: &str = "OMPI_MCA_mca_base_env_list_internal";
        const VERSION_5: &str = "PMIX_MCA_pmdl_ompi_include_envars";
        let Self::Openmpi = self else { return Vec::new() };
        let filed = open_mpi_parameters();
        let value = |variable: &str| {
            let exported = std::env::var(variable).ok().filter(|value| !value.is_empty());
            exported.or_else(|| filed.get(variable).cloned())
        };
        let extended = |variable, default: &str, separator: &str| {
            let list = value(variable).unwrap_or(default.into());
            let listed = list.split(separator).filter(|it| !it.is_empty());
            (variable, listed.chain(names.iter().copied()).unique().join(separator))
        };
        // Open MPI 4 refuses its public list beside `-x`, and the other list beside the public one.
        let version_4 = if value(PUBLIC).is_some() { PUBLIC } else { BEHIND_TUNE };
        let separator = value("OMPI_MCA_mca_base_env_list_delimiter").unwrap_or(";".into());
        let lists =
            [extended(version_4, "", &separator), extended(VERSION_5, "OMPI_*,OPAL_*", ",")];
        lists.into_iter().chain(transports_with_ofi()).collect()
    }
}

/// Those that the Open MPI on the `PATH` has, as from the site's and the user's files, by variable.
fn open_mpi_parameters() -> HashMap<String, String> {
    let words = ["--param", "mca", "base", "--level", "9", "--internal", "--parsable"];
    let said = Command::new("ompi_info").args(words).output().map(|it| it.stdout);
    let parameter = |line: &str| {
        let (name, value) = line.strip_prefix("mca:mca:base:param:")?.split_once(":value:")?;
        // It quotes a value that has a colon.
        let unquoted = value.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
        let value = unquoted.filter(|it| it.contains(':')).unwrap_or(value);
        (!value.is_empty()).then(|| (format!("OMPI_MCA_{name}"), value.into()))
    };
    String::from_utf8_lossy(&said.unwrap_or_default()).lines().filter_map(parameter).collect()
}

/// Open MPI's windows reach the provider through its `ofi` transport, which Debian leaves out.
fn transports_with_ofi() -> Option<(&'static str, String)> {
    let words = ["--param", "btl", "all", "--level", "9", "--parsable"];
    let said =
        String::from_utf8(Command::new("ompi_info").args(words).output().ok()?.stdout).ok()?;
    let left_out = said.lines().find_map(|it| it.strip_prefix("mca:btl:base:param:btl:value:^"))?;
    let others = left_out.split(',').filter(|name| name.trim() != "ofi").join(",");
    let list = if others.is_empty() { String::new() } else { format!("^{others}") };
    (others != left_out).then_some(("OMPI_MCA_btl", list))
}

pub fn run(env: Env) -> Result<ExitCode> {
    let folder = match env.provider_dir {
        Some(folder) => find_provider(&[folder]).map_err(bad_input)?,
        None => {
            let command = std::env::current_exe().context("cannot find this command's own file")?;
            let beside = command.parent().unwrap_or(Path::new("/"));
            find_provider(&[beside.join("../lib/libfabric"), beside.into()])?
        }
    };
    let selection = [("FI_PROVIDER_PATH", folder.as_str()), ("FI_PROVIDER", "spinwire")];
    let forwarding = env.mpi.forwarding(&selection.map(|(name, _)| name));
    let variables = selection
        .into_iter()
        .chain(env.mpi.variables().iter().copied())
        .chain(forwarding.iter().map(|(name, list)| (*name, list.as_str())));
    if env.json {
        print(variables.collect::<serde_json::Value>())?;
    } else {
        for (name, value) in variables {
            print(format_args!("export {name}={}", shlex::try_quote(value)?))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The full name of the first of `folders` that holds the provider.
fn find_provider(folders: &[PathBuf]) -> Result<String> {
    let holds_it =
        |folder: &&PathBuf| PROVIDER_FILES.iter().any(|file| folder.join(file).is_file());
    let folder = folders.iter().find(holds_it).ok_or_else(|| {
        anyhow!(
            "{} is not in {}; install it with `make install`, or name its folder with --provider-dir",
            PROVIDER_FILES[0],
            folders[0].display()
        )
    })?;
    let folder =
        folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
    // FI_PROVIDER_PATH is a list with colons between its items.
    let name = folder.to_str().filter(|name| !name.contains(':')).map(String::from);
    name.ok_or_else(|| {
        anyhow!("{} has a colon or is not UTF-8; move the provider elsewhere", folder.display())
    })
}
