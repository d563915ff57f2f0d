//! `spinwire env`. That its variables select the provider is shown by tests/mpi/run.

mod support;

use std::path::PathBuf;

use support::command::{program, run, spinwire};

/// A prefix laid out as `make install` does it, with the folder of its provider.
fn installed(name: &str) -> (PathBuf, PathBuf) {
    let prefix = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&prefix);
    let (command, folder) = (prefix.join("bin/spinwire"), prefix.join("lib/libfabric"));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::create_dir(prefix.join("bin")).unwrap();
    std::fs::hard_link(env!("CARGO_BIN_EXE_spinwire"), &command).unwrap();
    std::fs::write(folder.join("libspinwire-fi.so"), "").unwrap();
    (command, folder.canonicalize().unwrap())
}

#[test]
fn a_shell_reads_back_the_installed_folder_whatever_its_name() {
    let (command, folder) = installed("it's a $(prefix) `here`");
    let script = r#"eval "$("$0" env openmpi)" && printenv FI_PROVIDER_PATH OMPI_MCA_mtl"#;
    let printed = run(program("sh").args(["-c", script]).arg(&command)).text();
    assert_eq!(printed, format!("{}\nofi\n", folder.display()));

    let variables = run(program(&command).args(["env", "mpich", "--json"])).json();
    assert_eq!(variables["FI_PROVIDER_PATH"], folder.to_str().unwrap());
    assert_eq!(variables["MPIR_CVAR_CH4_NETMOD"], "ofi");
}

#[test]
fn the_users_own_lists_of_forwarded_variables_are_extended_once() {
    let (command, _) = installed("lists");
    let lists = [
        ("OMPI_MCA_mca_base_env_list", "A=1;FI_PROVIDER", "A=1;FI_PROVIDER;FI_PROVIDER_PATH"),
        ("PMIX_MCA_pmdl_ompi_include_envars", "A*", "A*,FI_PROVIDER_PATH,FI_PROVIDER"),
    ];
    let given = lists.map(|(name, given, _)| (name, given));
    let variables = run(program(&command).args(["env", "openmpi", "--json"]).envs(given)).json();
    for (name, _, extended) in lists {
        assert_eq!(variables[name], extended);
    }
    assert!(variables.get("OMPI_MCA_mca_base_env_list_internal").is_none());
}

#[test]
fn a_folder_that_cannot_serve_is_refused_with_the_remedy() {
    let (_, folder) = installed("with:colon");
    for (folder, remedy) in [(folder.join(".."), "make install"), (folder, "move the provider")] {
        let ended = run(spinwire("env mpich --provider-dir").arg(folder));
        assert_eq!((ended.code, ended.output.len()), (Some(2), 0));
        assert!(ended.errors.contains(remedy), "{}", ended.errors);
    }
}

#[test]
fn a_component_that_open_mpi_does_not_load_is_passed_over_and_a_missing_one_is_refused() {
    let (command, folder) = installed("component");
    let select = || {
        run(program(&command).args(["env", "openmpi", "--json", "--component-dir"]).arg(&folder))
    };
    let ended = select();
    assert!(ended.code == Some(2) && ended.errors.contains("make install"), "{}", ended.errors);
    std::fs::write(folder.join("mca_pml_spinwire.so"), "").unwrap();
    let ended = select();
    assert!(ended.errors.contains("does not fit"), "{}", ended.errors);
    assert_eq!(ended.json()["OMPI_MCA_pml"], "cm");
}
