//! A key file as Kubernetes mounts a Secret, and replaces it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use crate::support::PATIENCE;
use crate::support::command::{listen, program, run, spinwire, start};

const POD: u32 = 54_321;

/// As the kubelet does it: a new folder, and then one link is swapped.
fn project(volume: &Path, version: &str, key: &str) {
    let file = volume.join(version).join("key");
    fs::create_dir_all(volume.join(version)).unwrap();
    fs::write(&file, key).unwrap();
    chown(&file, Some(0), Some(POD)).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o440)).unwrap();
    symlink(version, volume.join("..data_tmp")).unwrap();
    fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_read_only_secret_of_the_pods_group_is_used_and_its_replacement_is_taken_up() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    let volume = folder.path().join("secret");
    let [old, new] = [(); 2].map(|()| run(&mut spinwire("key new")).text());
    project(&volume, "..1", &old);
    symlink("..data/key", volume.join("key")).unwrap();

    // The pod's user may have no way to the build folder.
    let script = format!(
        r#"mount --bind -o ro secret secret; touch spinwire; mount --bind "$0" spinwire
           exec setpriv --reuid {POD} --regid {POD} --clear-groups ./spinwire pipe "$@""#
    );
    let mut pod = program("unshare");
    pod.args(["--mount", "sh", "-ec", &script, env!("CARGO_BIN_EXE_spinwire")]);
    pod.current_dir(&folder).env_remove("SPINWIRE_KEY").env("SPINWIRE_STAT", "false");
    let (listener, address) = listen(pod.env("SPINWIRE_KEY_FILE", volume.join("key")));
    let dial = || {
        let mut command = spinwire(&format!("pipe --connect {address} --peer-timeout 2s"));
        let mut dialler = start(command.env("SPINWIRE_KEY", &new));
        dialler.feed(b"hello".into());
        dialler.end()
    };
    dial().assert_fails(1, "key");

    project(&volume, "..2", &new);
    fs::remove_dir_all(volume.join("..1")).unwrap();
    let replaced = std::time::Instant::now();
    while dial().code != Some(0) {
        assert!(replaced.elapsed() < PATIENCE, "the new key is not taken up");
    }
    assert_eq!(listener.end().text(), "hello");
}
