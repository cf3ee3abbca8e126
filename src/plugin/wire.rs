//! Converts values, schemas and diagnostics to and from the protocol's messages.

use super::diagnostics::{AttributePath, Diagnostic, Diagnostics, Step};
use super::dynamic::Dynamic;
use super::proto;
use super::proto::attribute_path::step::Selector;
use super::proto::diagnostic::Severity;
use super::schema::{Block, Mode, Type};
use super::write_only;
use rmpv::Value as Packed;
use serde_json::json;

pub fn decode(value: Option<proto::DynamicValue>) -> Result<Dynamic, String> {
    match value.unwrap_or_default() {
        value if !value.msgpack.is_empty() => {
            rmpv::decode::read_value(&mut &value.msgpack[..]).map(unpack).map_err(|error| error.to_string())
        }
        value if !value.json.is_empty() => decode_json(&value.json),
        _ => Ok(Dynamic::Null),
    }
}

pub fn decode_json(json: &[u8]) -> Result<Dynamic, String> {
    fn convert(value: serde_json::Value) -> Dynamic {
        use serde_json::Value as Json;
        match value {
            Json::Null => Dynamic::Null,
            Json::Bool(flag) => Dynamic::Bool(flag),
            Json::Number(number) => {
                number.as_i64().map_or_else(|| Dynamic::String(number.to_string()), Dynamic::Integer)
            }
            Json::String(text) => Dynamic::String(text),
            Json::Array(items) => Dynamic::List(items.into_iter().map(convert).collect()),
            Json::Object(fields) => {
                Dynamic::Map(fields.into_iter().map(|(name, field)| (name, convert(field))).collect())
            }
        }
    }
    serde_json::from_slice(json).map(convert).map_err(|error| error.to_string())
}

/// Terraform encodes an unknown value as a msgpack extension.
fn unpack(value: Packed) -> Dynamic {
    match value {
        Packed::Nil => Dynamic::Null,
        Packed::Ext(..) => Dynamic::Unknown,
        Packed::Boolean(flag) => Dynamic::Bool(flag),
        Packed::String(text) => Dynamic::String(String::from_utf8_lossy(text.as_bytes()).into_owned()),
        Packed::Binary(bytes) => Dynamic::String(String::from_utf8_lossy(&bytes).into_owned()),
        Packed::Array(items) => Dynamic::List(items.into_iter().map(unpack).collect()),
        Packed::Map(fields) => Dynamic::Map(
            fields.into_iter().map(|(name, field)| (name.as_str().unwrap_or_default().into(), unpack(field))).collect(),
        ),
        number => number.as_i64().map_or_else(|| Dynamic::String(number.to_string()), Dynamic::Integer),
    }
}

pub fn encode(value: Dynamic, block: &Block) -> Option<proto::DynamicValue> {
    fn pack(value: Dynamic) -> Packed {
        match value {
            Dynamic::Null => Packed::Nil,
            Dynamic::Unknown => Packed::Ext(0, vec![0]),
            Dynamic::Bool(flag) => flag.into(),
            Dynamic::Integer(number) => number.into(),
            Dynamic::String(text) => text.into(),
            Dynamic::List(items) => Packed::Array(items.into_iter().map(pack).collect()),
            Dynamic::Map(fields) => {
                Packed::Map(fields.into_iter().map(|(name, field)| (name.into(), pack(field))).collect())
            }
        }
    }
    let mut msgpack = vec![];
    rmpv::encode::write_value(&mut msgpack, &pack(with_empty_blocks(write_only::removed(value, block), block))).ok()?;
    Some(proto::DynamicValue { msgpack, json: vec![] })
}

/// Terraform requires an empty list, and not null, where there are no blocks of a type.
fn with_empty_blocks(value: Dynamic, block: &Block) -> Dynamic {
    let Dynamic::Map(mut fields) = value else { return value };
    for (name, nested) in &block.blocks {
        let blocks = match fields.remove(*name) {
            Some(Dynamic::Unknown) => Dynamic::Unknown,
            Some(Dynamic::List(items)) => {
                Dynamic::List(items.into_iter().map(|item| with_empty_blocks(item, &nested.block)).collect())
            }
            _ => Dynamic::List(vec![]),
        };
        fields.insert(name.to_string(), blocks);
    }
    Dynamic::Map(fields)
}

pub fn path(path: AttributePath) -> proto::AttributePath {
    let selector = |step| match step {
        Step::Attribute(name) => Selector::AttributeName(name.into()),
        Step::Key(key) => Selector::ElementKeyString(key),
        Step::Index(index) => Selector::ElementKeyInt(index as i64),
    };
    let steps = path.0.into_iter().map(|step| proto::attribute_path::Step { selector: Some(selector(step)) });
    proto::AttributePath { steps: steps.collect() }
}

pub fn diagnostics(diags: Diagnostics) -> Vec<proto::Diagnostic> {
    let convert = |severity: Severity, diagnostic: Diagnostic| proto::Diagnostic {
        severity: severity.into(),
        summary: diagnostic.summary,
        detail: diagnostic.detail,
        attribute: (!diagnostic.path.is_empty()).then(|| path(diagnostic.path)),
    };
    let errors = diags.errors.into_iter().map(|error| convert(Severity::Error, error));
    let warnings = diags.warnings.into_iter().map(|warning| convert(Severity::Warning, warning));
    errors.chain(warnings).collect()
}

/// The version stays 0, as in the Go provider, so that a user can go back to that provider with the same state.
pub fn schema(block: &Block) -> proto::Schema {
    proto::Schema { version: 0, block: Some(schema_block(block)) }
}

fn schema_block(block: &Block) -> proto::Block {
    let markdown = proto::StringKind::Markdown.into();
    let attributes = block.attributes.iter().map(|(name, attribute)| proto::Attribute {
        name: name.to_string(),
        r#type: type_constraint(&attribute.kind).to_string().into(),
        description: attribute.description.clone(),
        description_kind: markdown,
        required: attribute.mode == Mode::Required,
        optional: !matches!(attribute.mode, Mode::Required | Mode::Computed),
        computed: !matches!(attribute.mode, Mode::Required | Mode::Optional | Mode::WriteOnly),
        write_only: attribute.mode == Mode::WriteOnly,
        sensitive: attribute.sensitive,
    });
    let blocks = block.blocks.iter().map(|(name, nested)| proto::NestedBlock {
        type_name: name.to_string(),
        block: Some(schema_block(&nested.block)),
        nesting: proto::nested_block::Nesting::List.into(),
        max_items: nested.at_most_one.into(),
    });
    proto::Block {
        attributes: attributes.collect(),
        block_types: blocks.collect(),
        description: block.description.clone(),
        description_kind: markdown,
    }
}

fn type_constraint(kind: &Type) -> serde_json::Value {
    match kind {
        Type::String => json!("string"),
        Type::Number => json!("number"),
        Type::Bool => json!("bool"),
        Type::List(item) => json!(["list", type_constraint(item)]),
        Type::Map(item) => json!(["map", type_constraint(item)]),
        Type::Object(attributes) => {
            let attributes = attributes.iter().map(|(name, kind)| (name.to_string(), type_constraint(kind)));
            json!(["object", attributes.collect::<serde_json::Map<_, _>>()])
        }
    }
}
