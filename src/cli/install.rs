//! `install`: puts this program where Terraform and OpenTofu look for local providers.

use anyhow::{Context, Result};
use std::env::consts::{ARCH, OS};
use std::path::Path;
use zip::write::SimpleFileOptions;

const SOURCE: &str = "terraform.local/flexkube/flexkube";
const NAME: &str = env!("CARGO_PKG_NAME");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// `terraform init` copies a zip's content into the working directory. To an unpacked provider it would only link, and
/// other users, such as the supervisor's, cannot follow a link into a home directory.
pub fn run() -> Result<()> {
    let os = if OS == "macos" { "darwin" } else { OS };
    let arch = [("x86_64", "amd64"), ("aarch64", "arm64")]
        .into_iter()
        .find(|(rust, _)| *rust == ARCH)
        .map_or(ARCH, |(_, go)| go);
    let home = std::env::home_dir().context("HOME is not set")?;
    let mirror = home.join(format!(".terraform.d/plugins/{SOURCE}"));
    let path = mirror.join(format!("{NAME}_{VERSION}_{os}_{arch}.zip"));
    write_zip(&mirror, &path).with_context(|| format!("cannot write {}", path.display()))?;
    // Terraform would prefer the unpacked copy that `install` of an earlier build has made.
    let unpacked = mirror.join(format!("{VERSION}/{os}_{arch}"));
    if unpacked.exists() {
        std::fs::remove_dir_all(&unpacked).with_context(|| format!("cannot remove {}", unpacked.display()))?;
    }
    let usage = format!("terraform {{\n  required_providers {{\n    flexkube = {{ source = \"{SOURCE}\" }}\n  }}\n}}");
    Ok(super::print(&format!(
        "Installed {}\n\nAdd this to your configuration, then run `terraform init`:\n\n{usage}",
        path.display()
    ))?)
}

fn write_zip(directory: &Path, path: &Path) -> Result<()> {
    std::fs::create_dir_all(directory)?;
    let mut archive = zip::ZipWriter::new(tempfile::NamedTempFile::new_in(directory)?);
    archive.start_file(format!("{NAME}_v{VERSION}"), SimpleFileOptions::default().unix_permissions(0o755))?;
    std::io::copy(&mut std::fs::File::open(std::env::current_exe()?)?, &mut archive)?;
    archive.finish()?.persist(path)?;
    Ok(())
}
