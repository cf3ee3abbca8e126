//! The configurations in the guides to backups and disasters, so that the tests prove those guides.

use crate::lab::{PROJECT, read};

/// The HCL under one of the runbook's headings.
pub fn runbook(heading: &str) -> String {
    let guide = ["backups", "disasters"].map(|name| read(format!("{PROJECT}/docs/guides/{name}.md"))).concat();
    guide
        .split(&format!("## {heading}\n"))
        .nth(1)
        .and_then(|section| section.split("```").nth(1))
        .expect(heading)
        .trim_start_matches("hcl")
        .into()
}

/// The same, for the lab's hosts.
pub fn in_lab(config: &str) -> String {
    let access = format!("\"main\" {{\nimage = {:?}\n{}", crate::lab::image(2), crate::lab::terraform::SSH);
    config
        .replace("10.0.0.", "10.77.0.1")
        .replace("cluster\" \"main\" {", &format!("cluster\" {access}"))
        .replace("/var/backups/etcd", "backups")
}

/// The cluster that the runbook starts from, for the lab's hosts.
pub fn first_cluster() -> String {
    in_lab(runbook("Take snapshots").split("resource \"flexkube_etcd_snapshot\"").next().unwrap())
}
