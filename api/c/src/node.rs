//! Settings and nodes.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use spinwire::{Node, Settings};

use crate::foreign::{required, text, write_text};
use crate::group::host_port;
use crate::status::{Refusal, guarded, spinwire_status};

/// A set of settings, as docs/settings.md lists them.
pub struct spinwire_settings(Settings);

/// One process's presence: a control thread, and any number of workers. Any thread may use it.
pub struct spinwire_node(pub Node);

pub fn settings_or_loaded(settings: Option<&spinwire_settings>) -> Result<Settings, Refusal> {
    Ok(settings.map_or_else(Settings::load, |settings| Ok(settings.0.clone()))?)
}

/// Reads the file at `path`, or if that is null the one that SPINWIRE_CONFIG names if any, and then
/// the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_settings_load(
    path: *const c_char,
    settings: Option<&mut MaybeUninit<Box<spinwire_settings>>>,
) -> spinwire_status {
    guarded(|| {
        let out = required(settings, "settings")?;
        let loaded = if path.is_null() {
            Settings::load()
        } else {
            // SAFETY: passed on from the caller.
            Settings::load_from(unsafe { text(path, "path") }?)
        };
        out.write(Box::new(spinwire_settings(loaded?)));
        Ok(())
    })
}

/// Changes one setting, whose value is written as in the environment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_settings_set(
    settings: Option<&mut spinwire_settings>,
    name: *const c_char,
    value: *const c_char,
) -> spinwire_status {
    guarded(|| {
        // SAFETY: passed on from the caller.
        let (name, value) = unsafe { (text(name, "name")?, text(value, "value")?) };
        Ok(required(settings, "settings")?.0.set(name, value)?)
    })
}

/// Gives the key for listening and dialling, in place of SPINWIRE_KEY or the key file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_settings_set_key(
    settings: Option<&mut spinwire_settings>,
    key: *const c_char,
) -> spinwire_status {
    guarded(|| {
        let settings = required(settings, "settings")?;
        // SAFETY: passed on from the caller.
        settings.0 = settings.0.clone().key(unsafe { text(key, "key") }?);
        Ok(())
    })
}

/// Null is allowed, here and in every other call that frees.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_settings_free(settings: Option<Box<spinwire_settings>>) {
    drop(settings);
}

/// Starts a node. Null `settings` are those that spinwire_settings_load(NULL) gives. With `listen`,
/// a "host:port", the node's first worker also accepts whoever dials it and proves the key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_node_start(
    settings: Option<&spinwire_settings>,
    listen: *const c_char,
    node: Option<&mut MaybeUninit<Box<spinwire_node>>>,
) -> spinwire_status {
    guarded(|| {
        let out = required(node, "node")?;
        let settings = settings_or_loaded(settings)?;
        let started = if listen.is_null() {
            Node::start(settings)
        } else {
            // SAFETY: passed on from the caller.
            Node::listen(settings, unsafe { host_port(listen, "listen") }?)
        };
        out.write(Box::new(spinwire_node(started?)));
        Ok(())
    })
}

/// Writes the "host:port" of the node's control socket. Like every text, it is cut to fit `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_node_local_address(
    node: Option<&spinwire_node>,
    text: *mut c_char,
    size: usize,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    guarded(|| unsafe {
        write_text(&required(node, "node")?.0.local_addr().to_string(), text, size)
    })
}

/// Writes the notice at `index`, counted from 0: something that the operator should know though
/// nothing failed. SPINWIRE_NONE past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_node_notice(
    node: Option<&spinwire_node>,
    index: usize,
    text: *mut c_char,
    size: usize,
) -> spinwire_status {
    guarded(|| {
        let notices = required(node, "node")?.0.notices();
        // SAFETY: passed on from the caller.
        unsafe { write_text(notices.get(index).ok_or(Refusal::NONE)?, text, size) }
    })
}

/// The node runs on until its last worker is freed as well.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_node_free(node: Option<Box<spinwire_node>>) {
    guarded(|| {
        drop(node);
        Ok(())
    });
}
