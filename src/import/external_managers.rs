//! Refuses to import a container that a kubelet or systemd manages, because each would undo the other's changes.

use crate::runtime::{HostFiles, InspectedContainer};
use anyhow::{Result, bail, ensure};

pub(super) const KUBEADM_MANIFEST: &str = "/etc/kubernetes/manifests/etcd.yaml";

pub(super) fn kubelet_refusal(subject: &str) -> String {
    format!(
        "a kubelet runs {subject} as a static pod, and would undo the provider's changes to it. Save a snapshot with etcdctl, \
create a cluster from it with a restore block, and give that cluster's endpoints to kubeadm as etcd.external"
    )
}

pub(super) async fn refuse_if_managed(files: &dyn HostFiles, found: &InspectedContainer) -> Result<()> {
    let name = &found.config.name;
    ensure!(!found.config.labels.keys().any(|label| label.starts_with("io.kubernetes.")), kubelet_refusal(name));
    if found.config.runtime.is_systemd() {
        return Ok(());
    }
    let mut units = files.read_directory("/usr/lib/systemd/system").await?;
    units.extend(files.read_directory("/etc/systemd/system").await?);
    let unit = units.iter().find(|(path, file)| runs(path, &file.text(), name)).map(|(path, _)| path);
    match unit.or(found.config.labels.get("PODMAN_SYSTEMD_UNIT")) {
        Some(unit) => bail!(
            "the systemd unit {unit} runs {name}, and would undo the provider's changes to it. Remove the unit, leave the container running, and import again"
        ),
        None => Ok(()),
    }
}

/// Whether the unit or drop-in at `path` starts, stops or removes the container.
fn runs(path: &str, text: &str, container: &str) -> bool {
    let Some((unit, "" | ".conf")) = path.split_once(".service").map(|(unit, rest)| (unit, suffix(rest))) else {
        return false;
    };
    let text = text.replace("\\\r\n", " ").replace("\\\n", " ");
    let text = text.replace("%n", &format!("{unit}.service")).replace("%N", unit).replace("%p", unit);
    text.lines().filter(|line| line.trim_start().starts_with("Exec")).any(|line| {
        let words: Vec<_> = line.split([' ', '\t', '=', '"', '\'']).filter(|word| !word.is_empty()).collect();
        let Some(engine) = words.iter().position(|word| word.ends_with("docker") || word.ends_with("podman")) else {
            return false;
        };
        let verbs = ["run", "create", "start", "restart", "stop", "kill", "rm", "exec", "cp", "logs"];
        match words[engine..].iter().find(|word| verbs.contains(word)) {
            Some(&("run" | "create")) => words.windows(2).any(|pair| pair == ["--name", container]),
            Some(&("exec" | "cp" | "logs")) | None => false,
            Some(_) => words[engine..].contains(&container),
        }
    })
}

fn suffix(path: &str) -> &str {
    path.rfind('.').map_or(path, |dot| &path[dot..])
}

#[cfg(test)]
mod tests {
    use super::runs;

    #[test]
    fn only_a_unit_that_controls_the_container_counts() {
        let unit = "[Service]\nExecStart=/usr/bin/docker run --rm \\\n  --name %n etcd\n";
        assert!(runs("etcd.service", unit, "etcd.service") && !runs("etcd.service", unit, "etcd"));
        assert!(runs("etcd.service.d/a.conf", "ExecStop=-/usr/bin/docker stop %p", "etcd"));
        assert!(!runs("etcd.service.bak", "ExecStop=-/usr/bin/docker stop etcd", "etcd"));
        assert!(!runs("backup.service", "ExecStart=/usr/bin/docker exec etcd etcdctl snapshot save /s", "etcd"));
    }
}
