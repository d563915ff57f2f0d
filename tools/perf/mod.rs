//! `spinwire perf`: benchmarks between two processes.

mod results;
mod workloads;

use std::net::Ipv4Addr;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Subcommand;
use rustix::rand::{GetRandomFlags, getrandom};
use spinwire_control::settings::Values;
use spinwire_perf::{BadPlan, Named, Partner, Plan};

use crate::exit::{bad_input, note, print};
use crate::key::NewKey;
use crate::link_options::{blame, listening_address};
use workloads::{Benchmark, Options};

#[derive(Subcommand)]
pub enum Perf {
    #[command(flatten)]
    Benchmark(Box<Benchmark>),
    /// Print saved results again, or draw them together
    Show(results::Show),
    /// Say whether two saved results differ by more than their noise; exit 1 if B is worse
    Diff(results::Diff),
}

pub fn run(perf: Perf) -> Result<ExitCode> {
    let (mut plan, options) = match perf {
        Perf::Benchmark(benchmark) => benchmark.plan(),
        Perf::Show(show) => return results::show(show),
        Perf::Diff(diff) => return results::diff(diff),
    };
    if plan.cores.is_none() && options.listen.is_none() && options.connect.is_none() {
        plan.cores = Values::of(&options.link.settings()?).cores.first_chunk().copied();
    }
    let outcome = play(&plan, &options);
    outcome.map_err(|error| if error.is::<BadPlan>() { bad_input(error) } else { blame(error) })?;
    Ok(ExitCode::SUCCESS)
}

fn play(plan: &Plan, options: &Options) -> Result<()> {
    if let Some(address) = &options.listen {
        let (settings, address) = (options.link.settings()?, listening_address(address)?);
        let core = plan.cores.map(|[_, ours]| ours);
        let new_key = NewKey::if_missing(&settings)?;
        return spinwire_perf::follow(settings, address, core, |at| {
            note(format_args!("listening on {at}"));
            new_key.announce();
        });
    }
    let (settings, partner) = if let Some(address) = &options.connect {
        let settings = options.link.settings_towards(&options.link.find(address)?)?;
        NewKey::if_missing(&settings)?.announce();
        (settings, Partner::Listener(spinwire::HostPort(address.clone())))
    } else {
        let settings = options.link.settings_towards(&[(Ipv4Addr::LOCALHOST, 0).into()])?;
        if options.child {
            return spinwire_perf::follow_parent(settings, plan.cores)
                .context("the second process");
        }
        let mut child = Command::new(std::env::current_exe()?);
        child.args(std::env::args_os().skip(1)).arg("--child");
        // A group needs a key, and the user need have none.
        let mut key = [0; 16];
        getrandom(&mut key, GetRandomFlags::empty()).context("cannot draw a key")?;
        let key = format!("{:032x}", u128::from_le_bytes(key));
        child.env("SPINWIRE_KEY", &key);
        (settings.key(&key), Partner::Child(child.into()))
    };
    let report =
        spinwire_perf::lead(plan, settings, partner, |text| note(format_args!("warning: {text}")))?;
    if options.json { print(serde_json::to_string(&report)?) } else { print(&report) }?;
    options.pictures.write(&[Named { name: "Spinwire".into(), report }])
}
