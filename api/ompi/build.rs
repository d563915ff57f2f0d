//! Builds against the internal headers of the Open MPI whose `mpicc` is on the `PATH`, or is named by
//! `MPICC`. Where there are none the library is left empty, so that the workspace still builds.

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

struct OpenMpi {
    version: String,
    includes: Vec<PathBuf>,
    library: PathBuf,
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-check-cfg=cfg(open_mpi)");
    println!("cargo::rerun-if-env-changed=MPICC");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let compiled = find().and_then(|found| match compile(&found.includes, &out) {
        Ok(()) => Ok(found),
        Err(error) => {
            Err(format!("the headers of Open MPI {} do not compile: {error}", found.version))
        }
    });
    let OpenMpi { version, library, .. } = match compiled {
        Ok(found) => found,
        Err(why) => {
            println!("cargo::warning=the Open MPI component is not built, as {why}");
            // A file that does not exist has the next build look again.
            println!("cargo::rerun-if-changed={}", out.join("absent").display());
            return Ok(());
        }
    };
    let mut digest = DefaultHasher::new();
    digest.write(&std::fs::read(&library)?);
    println!("cargo::rustc-cfg=open_mpi");
    println!("cargo::rustc-env=OPEN_MPI_DIGEST={:x}", digest.finish());
    println!("cargo::rustc-env=OPEN_MPI_NAME={version} of {}", library.canonicalize()?.display());
    println!("cargo::rerun-if-changed={}", library.display());
    // By its soname this is whichever libmpi has loaded us, and the rest of Open MPI comes with it.
    println!("cargo::rustc-cdylib-link-arg={}", library.display());
    // Open MPI unloads its components, but the handler that ends workers at exit stays registered.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    Ok(())
}

fn compile(includes: &[PathBuf], out: &Path) -> Result<(), Box<dyn Error>> {
    for file in ["macros.c", "macros.h", "pthreads.h"] {
        println!("cargo::rerun-if-changed=src/ffi/{file}");
    }
    let stand_ins = out.join("opal/mca/threads/pthreads");
    std::fs::create_dir_all(&stand_ins)?;
    for part in ["threads", "mutex", "tsd"] {
        let header = stand_ins.join(format!("threads_pthreads_{part}.h"));
        std::fs::copy("src/ffi/pthreads.h", header)?;
    }
    let folders = || includes.iter().map(PathBuf::as_path).chain([out]);
    let flags = || folders().map(|folder| format!("-isystem{}", folder.display()));
    bindgen::builder()
        .header("src/ffi/macros.h")
        .clang_args(flags())
        .allowlist_item("spinwire_.*|mca_pml_base_(component|module)_t|mca_base_component_var_register")
        .allowlist_function("mca_pml_base_(bsend_request_(alloc_buf|free)|pml_check_selected)")
        .allowlist_function("opal_progress|ompi_mpi_abort")
        .allowlist_var("opal_uses_threads|ompi_(request_(empty|null)|message_null|mpi_comm_world|proc_local_proc)")
        .allowlist_var("MPI_(ANY_.*|ERR_.*|UNDEFINED)|OPAL_DATATYPE_FLAG_.*|OMPI_.*_VERSION|MCA_BASE_VERSION_.*")
        .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
        .prepend_enum_name(false)
        .derive_debug(false)
        .generate_comments(false)
        .generate()?
        .write_to_file(out.join("open_mpi.rs"))?;
    cc::Build::new()
        .file("src/ffi/macros.c")
        .flags(flags())
        // As Open MPI itself is built on x86-64, for the 16-byte swaps of its free lists.
        .flag_if_supported("-mcx16")
        .warnings_into_errors(true)
        .try_compile("macros")?;
    Ok(())
}

fn find() -> Result<OpenMpi, String> {
    if env::var("HOST") != env::var("TARGET") {
        return Err("this build is for another machine".into());
    }
    let mpicc = env::var("MPICC").unwrap_or("mpicc".into());
    let ask = |what: &str| {
        let said = Command::new(&mpicc).arg(format!("--showme:{what}")).output().ok();
        let said =
            said.filter(|it| it.status.success()).and_then(|it| String::from_utf8(it.stdout).ok());
        said.ok_or_else(|| {
            format!("{mpicc} is missing or is not Open MPI's; install libopenmpi-dev or its like, or set MPICC")
        })
    };
    let said = ask("version")?;
    let version = said.split("Open MPI ").nth(1).and_then(|it| it.split(' ').next()).unwrap_or("");
    if !(version.starts_with("4.1.") || version.starts_with("5.0.")) {
        return Err(format!("it is for Open MPI 4.1 and 5.0, and {mpicc} is of {version}"));
    }
    let mut includes: Vec<_> = ask("incdirs")?.split_whitespace().map(PathBuf::from).collect();
    let mut candidates = includes.iter().map(|folder| folder.join("openmpi"));
    let internal =
        candidates.find(|it| it.join("ompi/mca/pml/pml.h").is_file()).ok_or_else(|| {
            format!("the Open MPI of {mpicc} was installed without --with-devel-headers")
        })?;
    includes.push(internal);
    // Version 5 includes PMIx's headers, which are among its own unless it uses the system's.
    includes.extend(pkg_config::get_variable("pmix", "includedir").map(PathBuf::from));
    let folders = ask("libdirs")?;
    let mut libraries =
        folders.split_whitespace().map(|folder| Path::new(folder).join("libmpi.so"));
    let library =
        libraries.find(|it| it.is_file()).ok_or_else(|| format!("{mpicc} has no libmpi.so"))?;
    Ok(OpenMpi { version: version.into(), includes, library })
}
