//! `credentials`: writes the files with which etcdctl and other clients log in as root.

use super::state::Source;
use crate::cluster::observer::authority_with_keys;
use crate::pki::Lifetime;
use crate::runtime::quote;
use crate::support::{join, now};
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// For a cluster whose keys are on its hosts.
const SHORT_VALIDITY: i64 = 24 * 3600;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// The directory for ca.crt, client.crt and client.key. It is made if it is missing
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
}

pub async fn run(options: Options) -> Result<()> {
    let cluster = options.source.one().await?;
    let (spec, directory) = (&cluster.spec, std::path::absolute(&options.to)?);
    let of_resources = cluster.members.iter().filter_map(|(_, private_state)| private_state.member.as_ref());
    let endpoints: BTreeSet<_> = spec.members.values().chain(of_resources).map(|member| member.server.url()).collect();
    let mut variables = vec![("ETCDCTL_ENDPOINTS", join(endpoints, ","))];
    if !spec.defaults.pinned.plain_clients {
        let missing = "the state has no client certificate for this cluster. Give it ca_certificate and ca_private_key, and apply";
        let authority = authority_with_keys(options.source.env()?, spec).await?;
        let validity = if spec.has_keys_on_hosts() { SHORT_VALIDITY } else { Lifetime::YEAR };
        let (cas, root) = spec.cas_for_clients().zip(authority.root_now(now(), validity)).context(missing)?;
        let files = [
            ("ETCDCTL_CACERT", "ca.crt", cas.pem()),
            ("ETCDCTL_CERT", "client.crt", root.chain.pem()),
            ("ETCDCTL_KEY", "client.key", root.key.pem()),
        ];
        for (variable, name, text) in files {
            let path = directory.join(name);
            write_private(&directory, &path, &text).with_context(|| format!("cannot write {}", path.display()))?;
            variables.push((variable, path.display().to_string()));
        }
    }
    Ok(super::print(&join(variables.iter().map(|(name, value)| format!("export {name}={}", quote(value))), "\n"))?)
}

/// The file is made anew, so that it does not keep the permissions of an earlier one.
fn write_private(directory: &Path, path: &Path, text: &str) -> std::io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
