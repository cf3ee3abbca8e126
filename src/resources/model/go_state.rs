//! Cleans up arguments that are in the form of the Go provider's state.

use crate::plugin::schema::Block;
use crate::plugin::{Dynamic, Object, Typed};

/// The Go provider stores "", 0, false or an empty collection for an argument that was not set. This makes those null.
pub fn without_go_zero_values<M: Object>(model: M, schema: &Block) -> M {
    let mut value = model.into_dynamic();
    clear_zero_values(&mut value, schema);
    M::from_dynamic(value).expect("null fits every type")
}

fn clear_zero_values(object: &mut Dynamic, schema: &Block) {
    let Dynamic::Map(fields) = object else { return };
    for (name, field) in fields {
        let is_argument = schema.attributes.get(name.as_str()).is_some_and(|attribute| !attribute.is_output());
        if is_argument && is_zero_value(field) {
            *field = Dynamic::Null;
        } else if let (Some(nested), Dynamic::List(blocks)) = (schema.blocks.get(name.as_str()), field) {
            blocks.iter_mut().for_each(|block| clear_zero_values(block, &nested.block));
        }
    }
}

fn is_zero_value(value: &Dynamic) -> bool {
    match value {
        Dynamic::Null | Dynamic::Unknown => false,
        Dynamic::Bool(flag) => !flag,
        Dynamic::Integer(number) => *number == 0,
        Dynamic::String(text) => text.is_empty(),
        Dynamic::List(items) => items.is_empty(),
        Dynamic::Map(entries) => entries.is_empty(),
    }
}
