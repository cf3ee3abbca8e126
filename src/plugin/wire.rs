//! Values and diagnostics on the wire.

use super::proto;
use super::proto::attribute_path::step::Selector;
use super::proto::diagnostic::Severity;
use super::schema::nested;
use anyhow::Result;
use rmpv::Value as Packed;
use tf_provider::schema::{AttributeType, Block};
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, AttributePathStep, Diagnostic, Diagnostics};

pub fn decode(value: Option<proto::DynamicValue>) -> Result<ValueAny, String> {
    match value.unwrap_or_default() {
        value if !value.msgpack.is_empty() => {
            rmpv::decode::read_value(&mut &value.msgpack[..]).map(unpack).map_err(|error| error.to_string())
        }
        value if !value.json.is_empty() => decode_json(&value.json),
        _ => Ok(ValueAny::Null),
    }
}

pub fn decode_json(json: &[u8]) -> Result<ValueAny, String> {
    fn convert(value: serde_json::Value) -> ValueAny {
        use serde_json::Value as Json;
        match value {
            Json::Null => ValueAny::Null,
            Json::Bool(flag) => ValueAny::Bool(flag),
            Json::Number(number) => {
                number.as_i64().map_or_else(|| ValueAny::String(number.to_string()), ValueAny::Number)
            }
            Json::String(text) => ValueAny::String(text),
            Json::Array(items) => ValueAny::List(items.into_iter().map(convert).collect()),
            Json::Object(fields) => {
                ValueAny::Map(fields.into_iter().map(|(name, field)| (name, convert(field))).collect())
            }
        }
    }
    serde_json::from_slice(json).map(convert).map_err(|error| error.to_string())
}

/// A number that is no 64-bit integer stays text, which Terraform reads back, and which its attribute can refuse.
fn unpack(value: Packed) -> ValueAny {
    match value {
        Packed::Nil => ValueAny::Null,
        Packed::Ext(..) => ValueAny::Unknown,
        Packed::Boolean(flag) => ValueAny::Bool(flag),
        Packed::String(text) => ValueAny::String(String::from_utf8_lossy(text.as_bytes()).into_owned()),
        Packed::Binary(bytes) => ValueAny::String(String::from_utf8_lossy(&bytes).into_owned()),
        Packed::Array(items) => ValueAny::List(items.into_iter().map(unpack).collect()),
        Packed::Map(fields) => ValueAny::Map(
            fields.into_iter().map(|(name, field)| (name.as_str().unwrap_or_default().into(), unpack(field))).collect(),
        ),
        number => number.as_i64().map_or_else(|| ValueAny::String(number.to_string()), ValueAny::Number),
    }
}

pub fn encode(value: ValueAny, block: &Block) -> Option<proto::DynamicValue> {
    fn pack(value: ValueAny) -> Packed {
        match value {
            ValueAny::Null => Packed::Nil,
            ValueAny::Unknown => Packed::Ext(0, vec![0]),
            ValueAny::Bool(flag) => flag.into(),
            ValueAny::Number(number) => number.into(),
            ValueAny::String(text) => text.into(),
            ValueAny::List(items) => Packed::Array(items.into_iter().map(pack).collect()),
            ValueAny::Map(fields) => {
                Packed::Map(fields.into_iter().map(|(name, field)| (name.into(), pack(field))).collect())
            }
        }
    }
    let mut msgpack = vec![];
    rmpv::encode::write_value(&mut msgpack, &pack(conform(value, block))).ok()?;
    Some(proto::DynamicValue { msgpack, json: vec![] })
}

/// Gives an object exactly its schema's keys: a missing attribute is null, and a missing block an empty list.
pub fn conform(value: ValueAny, block: &Block) -> ValueAny {
    let ValueAny::Map(mut given) = value else { return value };
    let mut fields = std::collections::BTreeMap::new();
    for (name, attribute) in &block.attributes {
        fields.insert(name.clone(), conform_to_type(given.remove(name).unwrap_or_default(), &attribute.attr_type));
    }
    for (name, inner) in &block.blocks {
        let items = match given.remove(name) {
            Some(ValueAny::Unknown) => ValueAny::Unknown,
            Some(ValueAny::List(items)) => {
                ValueAny::List(items.into_iter().map(|item| conform(item, nested(inner))).collect())
            }
            _ => ValueAny::List(vec![]),
        };
        fields.insert(name.clone(), items);
    }
    ValueAny::Map(fields)
}

fn conform_to_type(value: ValueAny, kind: &AttributeType) -> ValueAny {
    match (value, kind) {
        (ValueAny::List(items), AttributeType::List(kind)) => {
            ValueAny::List(items.into_iter().map(|item| conform_to_type(item, kind)).collect())
        }
        (ValueAny::Map(entries), AttributeType::Map(kind)) => {
            ValueAny::Map(entries.into_iter().map(|(key, entry)| (key, conform_to_type(entry, kind))).collect())
        }
        (ValueAny::Map(mut given), AttributeType::Object(kinds)) => ValueAny::Map(
            kinds
                .iter()
                .map(|(name, kind)| (name.clone(), conform_to_type(given.remove(name).unwrap_or_default(), kind)))
                .collect(),
        ),
        (value, _) => value,
    }
}

/// An apply must return every known planned value as it was planned. The next refresh corrects what has moved on.
pub fn fill_unknowns(planned: ValueAny, applied: ValueAny) -> ValueAny {
    match (planned, applied) {
        (ValueAny::Unknown, ValueAny::Unknown) => ValueAny::Null,
        (ValueAny::Unknown, applied) => applied,
        (ValueAny::List(planned), applied) => {
            let mut applied = if let ValueAny::List(items) = applied { items } else { vec![] }.into_iter();
            ValueAny::List(
                planned.into_iter().map(|item| fill_unknowns(item, applied.next().unwrap_or_default())).collect(),
            )
        }
        (ValueAny::Map(planned), applied) => {
            let mut applied = if let ValueAny::Map(fields) = applied { fields } else { Default::default() };
            let fill = |(name, field): (String, _)| {
                let field = fill_unknowns(field, applied.remove(&name).unwrap_or_default());
                (name, field)
            };
            ValueAny::Map(planned.into_iter().map(fill).collect())
        }
        (known, _) => known,
    }
}

pub fn path(path: AttributePath) -> proto::AttributePath {
    let selector = |step| match step {
        AttributePathStep::Attribute(name) => Selector::AttributeName(String::from(name)),
        AttributePathStep::Key(key) => Selector::ElementKeyString(String::from(key)),
        AttributePathStep::Index(index) => Selector::ElementKeyInt(index),
    };
    proto::AttributePath {
        steps: path
            .steps
            .into_iter()
            .map(|step| proto::attribute_path::Step { selector: Some(selector(step)) })
            .collect(),
    }
}

pub fn diagnostics(diags: Diagnostics) -> Vec<proto::Diagnostic> {
    let convert = |severity: Severity| {
        move |found: Diagnostic| proto::Diagnostic {
            severity: severity.into(),
            summary: found.summary.into(),
            detail: found.detail.into(),
            attribute: Some(path(found.attribute)).filter(|path| !path.steps.is_empty()),
        }
    };
    diags
        .errors
        .into_iter()
        .map(convert(Severity::Error))
        .chain(diags.warnings.into_iter().map(convert(Severity::Warning)))
        .collect()
}
