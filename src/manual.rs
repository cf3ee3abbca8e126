//! Holds the written docs to the code and to each other. The acceptance tests run their examples.

use std::path::{Path, PathBuf};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
/// The directories below `docs/` that the registries publish, besides `index.md`.
const PUBLISHED: [&str; 4] = ["guides", "resources", "data-sources", "ephemeral-resources"];

fn files_below(directory: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap()
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    let anchor_of = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    read(page).lines().filter(|line| line.starts_with('#')).any(|heading| anchor_of(heading) == anchor)
}

/// A registry has no other files than the published pages, and serves `index.md` one level higher than the repository does.
#[test]
fn every_link_works_in_the_repository_and_in_a_registry() {
    let project = Path::new(PROJECT).canonicalize().unwrap();
    let docs = project.join("docs");
    let is_published = |path: &Path| path.is_file() && PUBLISHED.iter().any(|name| path.starts_with(docs.join(name)));
    for page in files_below(&docs).into_iter().chain(["README.md", "CONTRIBUTING.md"].map(|name| project.join(name))) {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { Ok(page.clone()) } else { page.with_file_name(path).canonicalize() };
            let works = target.is_ok_and(|target| {
                let works_in_registry =
                    target == page || page != docs.join("index.md") && (!is_published(&page) || is_published(&target));
                works_in_registry && (anchor.is_empty() || has_anchor(&target, anchor))
            });
            assert!(works, "{}: {link}", page.display());
        }
    }
}

#[test]
fn the_troubleshooting_guide_has_the_errors_of_the_code() {
    let guide = read(&Path::new(PROJECT).join("docs/guides/troubleshooting.md"));
    let sources = files_below(&Path::new(PROJECT).join("src"));
    let is_shipped = |path: &&PathBuf| !path.ends_with("manual.rs") && !path.iter().any(|part| part == "simulation");
    let code: String = sources.iter().filter(is_shipped).map(|path| read(path)).collect();
    let rows = guide.lines().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let listed: Vec<_> = rows.filter(|errors| *errors != "Error").flat_map(|errors| errors.split("; ")).collect();
    for error in &listed {
        assert!(code.contains(&format!("\"{error}")), "the code has no error {error:?}");
    }
    let arguments = code.split("UserError::new(").skip(1);
    for summary in arguments.filter_map(|rest| rest.trim_start().strip_prefix('"')?.split('"').next()) {
        assert!(listed.contains(&summary), "the guide lacks {summary:?}");
    }
}
