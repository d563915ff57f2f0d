//! Reads libfabric's types from its headers. Nothing is linked: the provider lives in whichever
//! libfabric loads it.

use std::error::Error;
use std::path::Path;

use bindgen::callbacks::{IntKind, ParseCallbacks};

const HEADERS: [&str; 8] = [
    "fi_atomic.h",
    "fi_cm.h",
    "fi_collective.h",
    "fi_errno.h",
    "fi_rma.h",
    "fi_tagged.h",
    "providers/fi_prov.h",
    "providers/fi_log.h",
];

/// Gives each constant the type that it is used at, rather than the smallest that fits.
#[derive(Debug)]
struct ConstantTypes;

impl ParseCallbacks for ConstantTypes {
    fn int_macro(&self, name: &str, value: i64) -> Option<IntKind> {
        let is_errno = name.starts_with("FI_E") && value < 1 << 16;
        Some(if is_errno { IntKind::U32 } else { IntKind::U64 })
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let library = pkg_config::Config::new().cargo_metadata(false).probe("libfabric");
    let library = library.map_err(|error| {
        eprintln!("{error}");
        "the provider needs libfabric's headers; install libfabric-dev or its like"
    })?;
    println!("cargo::rustc-check-cfg=cfg(libfabric_1)");
    if library.version.starts_with("1.") {
        println!("cargo::rustc-cfg=libfabric_1");
    }
    let includes: String = HEADERS.map(|header| format!("#include <rdma/{header}>\n")).concat();
    bindgen::builder()
        .header_contents("provider.h", &includes)
        .clang_args(library.include_paths.iter().map(|path| format!("-I{}", path.display())))
        .allowlist_type("fid?_.*")
        .allowlist_var("FI_.*")
        .ignore_functions()
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .parse_callbacks(Box::new(ConstantTypes))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(Path::new(&std::env::var("OUT_DIR")?).join("libfabric.rs"))?;
    // libfabric unloads providers at exit, when the control thread of an open domain still runs.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    Ok(())
}
