//! Makes the reference docs from the schemas and `examples/`, and fails when they are stale. `UPDATE_EXPECT=1` rewrites them.

use super::Flexkube;
use crate::plugin::{Provider, nested};
use std::collections::BTreeMap;
use std::path::Path;
use tf_provider::schema::{AttributeConstraint, AttributeType, Block, NestedBlock};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_reference_is_current() {
    let provider = Flexkube::default();
    let check =
        |path: String, page: String| expect_test::expect_file![format!("{PROJECT}/docs/{path}.md")].assert_eq(&page);
    let mut links = String::new();
    let resources = provider.resources().into_iter().map(|(name, served)| ("resource", name, served.block()));
    for (kind, name, block) in
        resources.chain(provider.data_sources().into_iter().map(|(name, served)| ("data-source", name, served.block())))
    {
        let path = format!("{kind}s/{}", name.trim_start_matches("flexkube_"));
        links += &format!("- [`{name}`]({path}.md){}\n", if kind == "resource" { "" } else { " (data source)" });
        check(path, page(name, &block, &format!("{kind}s/{name}/{kind}.tf")));
    }
    check(
        "index".into(),
        page("The flexkube provider", &provider.schema(), "provider/provider.tf") + "\n## Resources\n\n" + &links,
    );
}

fn page(title: &str, block: &Block, example: &str) -> String {
    let example = Path::new(PROJECT).join("examples").join(example);
    let code = std::fs::read_to_string(&example).unwrap();
    let mut page = format!(
        "---\npage_title: \"{title}\"\n---\n\n<!-- Made from the schema and examples/ by `UPDATE_EXPECT=1 cargo test`. -->\n\n"
    );
    page += &format!("# {title}\n\n{}\n\n```terraform\n{code}```\n\n## Arguments\n\n", block.description.content);
    let mut queue = std::collections::VecDeque::from([(String::new(), block)]);
    // Blocks of one shape, such as a certificate's, are described once.
    let mut described: Vec<(String, &Block)> = vec![];
    while let Some((path, block)) = queue.pop_front() {
        if !path.is_empty() {
            page += &format!("\n### `{path}`\n\n");
        }
        page += &attributes(block, false);
        for (name, inner) in block.blocks.iter().collect::<BTreeMap<_, _>>() {
            let (own, content) = (format!("{path}.{name}").trim_start_matches('.').to_owned(), nested(inner));
            let twin = described
                .iter()
                .find(|(_, other)| (&other.attributes, &other.blocks) == (&content.attributes, &content.blocks));
            let empty = content.attributes.is_empty() && content.blocks.is_empty();
            let count = if matches!(inner, NestedBlock::List(_)) { "blocks" } else { "block" };
            let link = if empty {
                count.into()
            } else {
                format!("[{count}](#{})", twin.map_or(&own, |(path, _)| path).replace('.', ""))
            };
            page += &format!("- `{name}` ({link}) {}\n", content.description.content);
            if twin.is_none() && !empty {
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
    let mut listed: Vec<_> = block
        .attributes
        .iter()
        .filter(|(name, attribute)| super::schema::is_output(name, attribute) == outputs)
        .collect();
    listed.sort_by_key(|(name, attribute)| (attribute.constraint != AttributeConstraint::Required, *name));
    let mut lines = String::new();
    for (name, attribute) in listed {
        let required = if attribute.constraint == AttributeConstraint::Required { ", required" } else { "" };
        let sensitive = if attribute.sensitive { ", sensitive" } else { "" };
        lines += &format!(
            "- `{name}` ({}{required}{sensitive}) {}\n",
            kind(&attribute.attr_type),
            attribute.description.content
        );
    }
    lines
}

fn kind(attribute: &AttributeType) -> String {
    match attribute {
        AttributeType::String => "string".into(),
        AttributeType::Number => "number".into(),
        AttributeType::Bool => "bool".into(),
        AttributeType::List(item) => format!("list of {}", kind(item)),
        AttributeType::Map(item) => format!("map of {}", kind(item)),
        _ => "object".into(),
    }
}
