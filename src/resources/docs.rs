//! Makes the reference docs from the schemas and `examples/`, and fails if the committed ones differ.
//! `UPDATE_EXPECT=1` rewrites them.

use super::provider::Flexkube;
use crate::plugin::Provider;
use crate::plugin::schema::{Block, Mode, Type};
use std::path::Path;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_reference_is_current() {
    let provider = Flexkube::default();
    let check =
        |path: String, page: String| expect_test::expect_file![format!("{PROJECT}/docs/{path}.md")].assert_eq(&page);
    let resources = provider.resources().into_iter().map(|(name, served)| ("resource", name, served.schema()));
    let others = [("data-source", provider.data_sources()), ("ephemeral-resource", provider.ephemeral_resources())];
    let others =
        others.iter().flat_map(|(kind, types)| types.iter().map(|(name, served)| (*kind, *name, served.schema())));
    for (kind, name, block) in resources.chain(others) {
        let path = format!("{kind}s/{}", name.trim_start_matches("flexkube_"));
        check(path, page(name, &block, &format!("{kind}s/{name}/{kind}.tf")));
    }
    check("index".into(), page("The flexkube provider", &provider.schema(), "provider/provider.tf"));
}

fn page(title: &str, block: &Block, example: &str) -> String {
    let example = Path::new(PROJECT).join("examples").join(example);
    let code = std::fs::read_to_string(&example).unwrap();
    let mut page = format!(
        "---\npage_title: \"{title}\"\n---\n\n<!-- Made from the schema and examples/ by `UPDATE_EXPECT=1 cargo test`. -->\n\n"
    );
    page += &format!("# {title}\n\n{}\n\n```terraform\n{code}```\n\n## Arguments\n\n", block.description);
    let mut queue = std::collections::VecDeque::from([(String::new(), block)]);
    // Blocks of one shape, such as a certificate's, are described once.
    let mut described: Vec<(String, &Block)> = vec![];
    while let Some((path, block)) = queue.pop_front() {
        if !path.is_empty() {
            page += &format!("\n### `{path}`\n\n");
        }
        page += &attributes(block, false);
        for (name, inner) in &block.blocks {
            let (own, content) = (format!("{path}.{name}").trim_start_matches('.').to_owned(), &inner.block);
            let same_shape = described
                .iter()
                .find(|(_, other)| (&other.attributes, &other.blocks) == (&content.attributes, &content.blocks));
            let empty = content.attributes.is_empty() && content.blocks.is_empty();
            let count = if inner.at_most_one { "block" } else { "blocks" };
            let link = if empty {
                count.into()
            } else {
                format!("[{count}](#{})", same_shape.map_or(&own, |(path, _)| path).replace('.', ""))
            };
            page += &format!("- `{name}` ({link}) {}\n", content.description);
            if same_shape.is_none() && !empty {
                described.push((own.clone(), content));
                queue.push_back((own, content));
            }
        }
    }
    let outputs = attributes(block, true);
    if !outputs.is_empty() {
        page += &format!("\n## Outputs\n\n{outputs}");
    }
    if let Ok(import) = std::fs::read_to_string(example.with_file_name("import.txt")) {
        page += &format!("\n## Import\n\n```shell\n{import}```\n");
    }
    page
}

fn attributes(block: &Block, outputs: bool) -> String {
    let mut listed: Vec<_> =
        block.attributes.iter().filter(|(_, attribute)| attribute.is_output() == outputs).collect();
    listed.sort_by_key(|(name, attribute)| (attribute.mode != Mode::Required, *name));
    let mut lines = String::new();
    for (name, attribute) in listed {
        let mode = match attribute.mode {
            Mode::Required => ", required",
            Mode::WriteOnly => ", write-only",
            _ => "",
        };
        let sensitive = if attribute.sensitive { ", sensitive" } else { "" };
        lines += &format!("- `{name}` ({}{mode}{sensitive}) {}\n", kind(&attribute.kind), attribute.description);
    }
    lines
}

fn kind(attribute: &Type) -> String {
    match attribute {
        Type::String => "string".into(),
        Type::Number => "number".into(),
        Type::Bool => "bool".into(),
        Type::List(item) => format!("list of {}", kind(item)),
        Type::Map(item) => format!("map of {}", kind(item)),
        Type::Object(_) => "object".into(),
    }
}
