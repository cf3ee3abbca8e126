//! Schemas on the wire. Every block is a list block, as in the Go provider.

use super::proto;
use serde_json::json;
use tf_provider::schema::{AttributeConstraint, AttributeType, Block, NestedBlock};

pub fn nested(block: &NestedBlock) -> &Block {
    use NestedBlock::{Group, List, Map, Optional, Set, Single};
    let (Single(inner) | List(inner) | Set(inner) | Map(inner) | Group(inner) | Optional(inner)) = block;
    inner
}

/// The version stays 0, the Go provider's, so that a state can go back to it.
pub fn encode(block: &Block) -> proto::Schema {
    proto::Schema { version: 0, block: Some(encode_block(block)) }
}

fn encode_block(block: &Block) -> proto::Block {
    let markdown = proto::StringKind::Markdown.into();
    let attributes = block.attributes.iter().map(|(name, attribute)| proto::Attribute {
        name: name.clone(),
        r#type: constraint(&attribute.attr_type).to_string().into(),
        description: attribute.description.content.clone(),
        description_kind: markdown,
        required: attribute.constraint == AttributeConstraint::Required,
        optional: matches!(attribute.constraint, AttributeConstraint::Optional | AttributeConstraint::OptionalComputed),
        computed: matches!(attribute.constraint, AttributeConstraint::Computed | AttributeConstraint::OptionalComputed),
        sensitive: attribute.sensitive,
    });
    let blocks = block.blocks.iter().map(|(name, inner)| proto::NestedBlock {
        type_name: name.clone(),
        block: Some(encode_block(nested(inner))),
        nesting: proto::nested_block::Nesting::List.into(),
        max_items: matches!(inner, NestedBlock::Optional(_)).into(),
    });
    proto::Block {
        attributes: attributes.collect(),
        block_types: blocks.collect(),
        description: block.description.content.clone(),
        description_kind: markdown,
    }
}

fn constraint(kind: &AttributeType) -> serde_json::Value {
    match kind {
        AttributeType::String => json!("string"),
        AttributeType::Number => json!("number"),
        AttributeType::Bool => json!("bool"),
        AttributeType::List(item) => json!(["list", constraint(item)]),
        AttributeType::Map(item) => json!(["map", constraint(item)]),
        AttributeType::Object(fields) => {
            json!([
                "object",
                fields.iter().map(|(name, field)| (name.clone(), constraint(field))).collect::<serde_json::Map<_, _>>()
            ])
        }
        _ => json!("dynamic"),
    }
}
