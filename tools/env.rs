//! `spinwire env`: the variables that make an MPI library use our Open MPI component or
//! our libfabric provider.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use itertools::Itertools;

use crate::exit::{bad_input, note, print};

/// The provider as `make install` names it, and as cargo does. libfabric loads either.
const PROVIDER_FILES: [&str; 2] = ["libspinwire-fi.so", "libspinwire_fi.so"];
const COMPONENT_FILE: &str = "mca_pml_spinwire.so";
/// Two names of one parameter, of which the first wins. Open MPI 5 gives the second to PMIx too, which
/// complains of our folder.
const COMPONENT_PATH: [&str; 2] =
    ["OMPI_MCA_opal_mca_base_component_path", "OMPI_MCA_mca_base_component_path"];

#[derive(Args)]
#[command(after_help = "To use them: eval \"$(spinwire env openmpi)\"")]
pub struct Env {
    /// The MPI library
    mpi: Mpi,
    /// The folder that holds the provider [default: where it was installed with this command]
    #[arg(long, value_name = "DIR")]
    provider_dir: Option<PathBuf>,
    /// The folder that holds the Open MPI component [default: where it was installed with this command]
    #[arg(long, value_name = "DIR")]
    component_dir: Option<PathBuf>,
    /// Have Open MPI use the provider, even where the component fits it
    #[arg(long, conflicts_with = "component_dir")]
    no_component: bool,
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
            Self::Openmpi => &[("OMPI_MCA_osc", "^ucx"), ("OMPI_MCA_osc_rdma_btls", "ofi")],
            Self::Mpich => &[("MPIR_CVAR_CH4_NETMOD", "ofi")],
            Self::Intelmpi => &[("I_MPI_OFI_PROVIDER", "spinwire")],
        }
    }
}

/// The parameters that the user or the site has set for the Open MPI on the `PATH`, by variable.
struct OpenMpi(HashMap<String, String>);

impl OpenMpi {
    fn ask() -> Self {
        let said =
            ompi_info(Command::new("ompi_info").args(["--internal", "--param", "mca", "base"]));
        let parameter = |line: &str| {
            let (name, value) = line.strip_prefix("mca:mca:base:param:")?.split_once(":value:")?;
            // It quotes a value that has a colon.
            let unquoted = value.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
            let value = unquoted.filter(|it| it.contains(':')).unwrap_or(value);
            let is_set = !value.is_empty() && !said.contains(&format!(":{name}:source:default"));
            is_set.then(|| (format!("OMPI_MCA_{name}"), value.into()))
        };
        Self(said.lines().filter_map(parameter).collect())
    }

    fn value(&self, variable: &str) -> Option<String> {
        let exported = std::env::var(variable).ok().filter(|value| !value.is_empty());
        exported.or_else(|| self.0.get(variable).cloned())
    }

    /// The variables that select the component in `folder` if it fits, and otherwise the provider.
    fn selection(&self, folder: Option<String>) -> Vec<(&'static str, String)> {
        if let Some(folder) = folder {
            // By these names, and not as folders, which another Open MPI would load from too.
            let others = COMPONENT_PATH.iter().find_map(|name| self.value(name));
            let others = others.unwrap_or("SYSTEM_DEFAULT:USER_DEFAULT".into());
            // Ours is first, as Open MPI stops at a folder that does not exist.
            let path = [folder.as_str()].into_iter().chain(others.split(':')).unique().join(":");
            let selection = vec![("OMPI_MCA_pml", "spinwire".into()), (COMPONENT_PATH[0], path)];
            // The component itself refuses any build but its own, and is then not listed.
            let mut command = Command::new("ompi_info");
            command.args(["--param", "pml", "spinwire"]).envs(selection.clone());
            if ompi_info(&mut command).contains("mca:pml:spinwire:") {
                return selection;
            }
            note(format_args!(
                "note: the component in {folder} does not fit the Open MPI on the PATH, so the \
                 slower provider is selected"
            ));
        }
        vec![("OMPI_MCA_pml", "cm".into()), ("OMPI_MCA_mtl", "ofi".into())]
    }

    /// The variables that make its launcher pass `names` to other hosts. Other launchers pass them all.
    fn forwarding(&self, names: &[&str]) -> [(&'static str, String); 2] {
        const PUBLIC: &str = "OMPI_MCA_mca_base_env_list";
        const BEHIND_TUNE: &str = "OMPI_MCA_mca_base_env_list_internal";
        const VERSION_5: &str = "PMIX_MCA_pmdl_ompi_include_envars";
        let extended = |variable, default: &str, separator: &str| {
            let list = self.value(variable).unwrap_or(default.into());
            let listed = list.split(separator).filter(|it| !it.is_empty());
            (variable, listed.chain(names.iter().copied()).unique().join(separator))
        };
        // Open MPI 4 refuses its public list beside `-x`, and the other list beside the public one.
        let version_4 = if self.value(PUBLIC).is_some() { PUBLIC } else { BEHIND_TUNE };
        let separator = self.value("OMPI_MCA_mca_base_env_list_delimiter").unwrap_or(";".into());
        [extended(version_4, "", &separator), extended(VERSION_5, "OMPI_*,OPAL_*", ",")]
    }
}

/// What it prints, which is nothing if there is no Open MPI.
fn ompi_info(command: &mut Command) -> String {
    let said = command.args(["--level", "9", "--parsable"]).output().map(|it| it.stdout);
    String::from_utf8_lossy(&said.unwrap_or_default()).into()
}

/// Open MPI's windows reach the provider through its `ofi` transport, which Debian leaves out. Version 4
/// is to leave it out: there it crashes in a compare-and-swap on the rank's own window.
fn transports() -> Option<(&'static str, String)> {
    let is_version_4 = ompi_info(Command::new("ompi_info").arg("-V")).contains("Open MPI v4.");
    let said = ompi_info(Command::new("ompi_info").args(["--param", "btl", "all"]));
    let before = said.lines().find_map(|it| it.strip_prefix("mca:btl:base:param:btl:value:"))?;
    let left_out = if before.is_empty() { before } else { before.strip_prefix('^')? };
    let others = left_out.split(',').filter(|name| !matches!(name.trim(), "" | "ofi"));
    let names = others.chain(is_version_4.then_some("ofi")).join(",");
    let list = if names.is_empty() { names } else { format!("^{names}") };
    (list != before).then_some(("OMPI_MCA_btl", list))
}

pub fn run(env: Env) -> Result<ExitCode> {
    let command = std::env::current_exe().context("cannot find this command's own file")?;
    let beside = command.parent().unwrap_or(Path::new("/"));
    let provider = match env.provider_dir {
        Some(folder) => find_provider(&[folder]).map_err(bad_input)?,
        None => find_provider(&[beside.join("../lib/libfabric"), beside.into()])?,
    };
    let selection = [("FI_PROVIDER_PATH", provider.as_str()), ("FI_PROVIDER", "spinwire")];
    let mut for_open_mpi = Vec::new();
    if let Mpi::Openmpi = env.mpi {
        let component = match env.component_dir {
            Some(folder) => Some(find_component(&folder).map_err(bad_input)?),
            None if env.no_component => None,
            // As `make install` leaves it, and as `make` does.
            None => ["../lib/spinwire", "openmpi"]
                .iter()
                .find_map(|it| find_component(&beside.join(it)).ok()),
        };
        let open_mpi = OpenMpi::ask();
        for_open_mpi.extend(open_mpi.selection(component));
        for_open_mpi.extend(open_mpi.forwarding(&selection.map(|(name, _)| name)));
        for_open_mpi.extend(transports());
    }
    let variables = selection
        .into_iter()
        .chain(env.mpi.variables().iter().copied())
        .chain(for_open_mpi.iter().map(|(name, value)| (*name, value.as_str())));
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
    name_in_list(folder, "provider")
}

fn find_component(folder: &Path) -> Result<String> {
    ensure!(
        folder.join(COMPONENT_FILE).is_file(),
        "{COMPONENT_FILE} is not in {}; `make install` builds it where Open MPI's headers are",
        folder.display()
    );
    name_in_list(folder, "component")
}

/// The folder's full name, for a list that has colons between its items.
fn name_in_list(folder: &Path, content: &str) -> Result<String> {
    let folder =
        folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?;
    let name = folder.to_str().filter(|name| !name.contains(':')).map(String::from);
    name.ok_or_else(|| {
        anyhow!("{} has a colon or is not UTF-8; move the {content} elsewhere", folder.display())
    })
}
