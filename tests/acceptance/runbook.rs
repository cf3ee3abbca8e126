//! The examples in the guides, so that the tests prove those guides.

use crate::lab::{PROJECT, read};

/// The first code block in that language under a heading of any guide.
pub fn example(heading: &str, language: &str) -> String {
    let guides = std::fs::read_dir(format!("{PROJECT}/docs/guides")).unwrap().map(|file| read(file.unwrap().path()));
    let section = guides.filter_map(|guide| Some(guide.split_once(&format!("# {heading}\n"))?.1.to_owned())).next();
    let (_, block) = section.as_deref().and_then(|text| text.split_once(&format!("```{language}\n"))).expect(heading);
    block.split("```").next().unwrap().into()
}

pub fn runbook(heading: &str) -> String {
    example(heading, "hcl")
}

/// Adapts a configuration to the lab's hosts.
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
