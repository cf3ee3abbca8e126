//! `install`: puts this program where Terraform and OpenTofu look for local providers.

use anyhow::{Context, Result};
use std::env::consts::{ARCH, OS};
use std::os::unix::fs::PermissionsExt;

const SOURCE: &str = "terraform.local/flexkube/flexkube";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run() -> Result<()> {
    let os = if OS == "macos" { "darwin" } else { OS };
    let arch = [("x86_64", "amd64"), ("aarch64", "arm64")]
        .into_iter()
        .find(|(rust, _)| *rust == ARCH)
        .map_or(ARCH, |(_, go)| go);
    let home = std::env::home_dir().context("HOME is not set")?;
    let directory = home.join(format!(".terraform.d/plugins/{SOURCE}/{VERSION}/{os}_{arch}"));
    let path = directory.join(format!("terraform-provider-flexkube_v{VERSION}"));
    // Copy and then rename, because an earlier copy may be running and cannot be overwritten.
    let copy = || {
        std::fs::create_dir_all(&directory)?;
        let mut partial = tempfile::NamedTempFile::new_in(&directory)?;
        std::io::copy(&mut std::fs::File::open(std::env::current_exe()?)?, &mut partial)?;
        partial.as_file().set_permissions(std::fs::Permissions::from_mode(0o755))?;
        anyhow::Ok(partial.persist(&path).map(drop)?)
    };
    copy().with_context(|| format!("cannot write {}", path.display()))?;
    let usage = format!("terraform {{\n  required_providers {{\n    flexkube = {{ source = \"{SOURCE}\" }}\n  }}\n}}");
    Ok(super::print(&format!(
        "Installed {}\n\nAdd this to your configuration, then run `terraform init`:\n\n{usage}",
        path.display()
    ))?)
}
