//! Short ways to write a schema. Descriptions are Markdown, and the reference docs are made from them.

use super::value::Edit;
use tf_provider::schema::{Attribute, AttributeConstraint, AttributeType, Block, Description, NestedBlock, Schema};

pub const TEXT: AttributeType = AttributeType::String;
pub const NUMBER: AttributeType = AttributeType::Number;
pub const FLAG: AttributeType = AttributeType::Bool;

pub type Attributes = Vec<(&'static str, Attribute)>;

pub fn list_of(item: AttributeType) -> AttributeType {
    AttributeType::List(item.into())
}

pub fn map_of(item: AttributeType) -> AttributeType {
    AttributeType::Map(item.into())
}

pub fn object_of(fields: impl IntoIterator<Item = (&'static str, AttributeType)>) -> AttributeType {
    AttributeType::Object(fields.into_iter().map(|(name, kind)| (name.into(), kind)).collect())
}

/// The type of a value that is shaped like a block.
pub fn shape_of(block: &Block) -> AttributeType {
    let attributes = block.attributes.iter().map(|(name, attribute)| (name.clone(), attribute.attr_type.clone()));
    let blocks =
        block.blocks.iter().map(|(name, inner)| (name.clone(), list_of(shape_of(crate::plugin::nested(inner)))));
    AttributeType::Object(attributes.chain(blocks).collect())
}

fn attribute(constraint: AttributeConstraint, attr_type: AttributeType, description: &str) -> Attribute {
    Attribute {
        attr_type,
        description: Description::markdown(description),
        constraint,
        sensitive: false,
        deprecated: false,
    }
}

pub fn required(kind: AttributeType, description: &str) -> Attribute {
    attribute(AttributeConstraint::Required, kind, description)
}

pub fn optional(kind: AttributeType, description: &str) -> Attribute {
    attribute(AttributeConstraint::Optional, kind, description)
}

pub fn computed(kind: AttributeType, description: &str) -> Attribute {
    attribute(AttributeConstraint::Computed, kind, description)
}

/// The Go provider declares these outputs as optional, though it overwrites whatever is set.
pub const YAML_OUTPUTS: [&str; 2] = ["config_yaml", "state_yaml"];

pub fn yaml_output(description: &str) -> Attribute {
    secret(attribute(AttributeConstraint::OptionalComputed, TEXT, description))
}

pub fn is_output(name: &str, attribute: &Attribute) -> bool {
    attribute.constraint == AttributeConstraint::Computed || YAML_OUTPUTS.contains(&name)
}

pub fn refuse_outputs(config: &super::config_reader::ConfigReader) {
    for output in YAML_OUTPUTS.map(|name| config.get(name)).iter().filter(|output| output.value.as_text().is_some()) {
        output.fault("This is an output, and cannot be set. To take over what it describes, use terraform import.");
    }
}

pub fn secret(attribute: Attribute) -> Attribute {
    Attribute { sensitive: true, ..attribute }
}

pub fn block(
    description: &str,
    attributes: impl IntoIterator<Item = (&'static str, Attribute)>,
    blocks: impl IntoIterator<Item = (&'static str, NestedBlock)>,
) -> Block {
    Block {
        version: 0,
        attributes: attributes.into_iter().map(|(name, attribute)| (name.into(), attribute)).collect(),
        blocks: blocks.into_iter().map(|(name, inner)| (name.into(), inner)).collect(),
        description: Description::markdown(description),
        deprecated: false,
    }
}

pub fn at_most_one(block: Block) -> NestedBlock {
    NestedBlock::Optional(block)
}

pub fn any_number(block: Block) -> NestedBlock {
    NestedBlock::List(block)
}

pub fn of(block: &Block) -> Option<Schema> {
    Some(Schema { version: 0, block: block.clone() })
}
