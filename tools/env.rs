//! `spinwire env`: the variables that make an MPI library use our libfabric provider.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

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
}

impl Mpi {
    fn variables(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Openmpi => {
                &[("OMPI_MCA_pml", "cm"), ("OMPI_MCA_mtl", "ofi"), ("OMPI_MCA_osc", "^ucx")]
            }
            Self::Mpich => &[
                ("MPIR_CVAR_CH4_NETMOD", "ofi"),
                ("MPIR_CVAR_CH4_OFI_ENABLE_RMA", "0"),
                ("MPIR_CVAR_CH4_OFI_ENABLE_ATOMICS", "0"),
            ],
        }
    }

    /// The variables that make its launcher pass `names` to other hosts. MPICH's passes them all.
    fn forwarding(self, names: &[&str]) -> Vec<(&'static str, String)> {
        const LIST: &str = "OMPI_MCA_mca_base_env_list";
        let Self::Openmpi = self else { return Vec::new() };
        // Open MPI 4 refuses its public list beside `-x`, and the list behind `--tune` beside the public one.
        let is_in_use = std::env::var_os(LIST).is_some_and(|list| !list.is_empty());
        let version_4 = if is_in_use { LIST } else { "OMPI_MCA_mca_base_env_list_internal" };
        let version_5 = "PMIX_MCA_pmdl_ompi_include_envars";
        vec![extended(version_4, "", ";", names), extended(version_5, "OMPI_*,OPAL_*", ",", names)]
    }
}

/// The list in `variable`, or else `default`, with `items` added.
fn extended(
    variable: &'static str,
    default: &str,
    separator: &str,
    items: &[&str],
) -> (&'static str, String) {
    let list = std::env::var(variable).ok().filter(|list| !list.is_empty());
    let listed = list.as_deref().unwrap_or(default).split(separator).filter(|it| !it.is_empty());
    (variable, listed.chain(items.iter().copied()).unique().join(separator))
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
