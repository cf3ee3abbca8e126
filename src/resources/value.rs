//! Builds and edits Terraform values.

use super::schema::is_output;
use std::collections::BTreeMap;
use tf_provider::schema::Block;
use tf_provider::value::ValueAny;

pub trait IntoValue {
    fn into_value(self) -> ValueAny;
}

macro_rules! into_value {
    ($($kind:ty => $make:expr),* $(,)?) => {
        $(impl IntoValue for $kind {
            fn into_value(self) -> ValueAny {
                $make(self)
            }
        })*
    };
}

into_value! {
    ValueAny => std::convert::identity,
    &ValueAny => ValueAny::clone,
    String => ValueAny::String,
    &String => |text: &String| ValueAny::String(text.clone()),
    &str => |text: &str| ValueAny::String(text.into()),
    bool => ValueAny::Bool,
    i64 => ValueAny::Number,
    u16 => |number: u16| ValueAny::Number(number.into()),
}

impl<T: IntoValue> IntoValue for Option<T> {
    fn into_value(self) -> ValueAny {
        self.map_or(ValueAny::Null, T::into_value)
    }
}

pub fn list(items: impl IntoIterator<Item = impl IntoValue>) -> ValueAny {
    ValueAny::List(items.into_iter().map(IntoValue::into_value).collect())
}

pub fn map(entries: impl IntoIterator<Item = (impl ToString, impl IntoValue)>) -> ValueAny {
    ValueAny::Map(entries.into_iter().map(|(key, value)| (key.to_string(), value.into_value())).collect())
}

macro_rules! object {
    ($($name:ident: $value:expr),* $(,)?) => {
        tf_provider::value::ValueAny::Map([$((stringify!($name).to_owned(), $crate::resources::value::IntoValue::into_value($value))),*].into())
    };
}
pub(super) use object;

pub const UNKNOWN: ValueAny = ValueAny::Unknown;
static NULL: ValueAny = ValueAny::Null;

pub trait Edit {
    /// Null where there is no such field.
    fn field(&self, name: &str) -> &ValueAny;
    fn elements(&self) -> &[ValueAny];
    /// A block's only element, or null.
    fn only(&self) -> &ValueAny;
    fn as_text(&self) -> Option<&str>;
    fn set(&mut self, name: &str, value: impl IntoValue);
    /// Follows fields, and the first element of each list on the way.
    fn at_mut(&mut self, path: &[&str]) -> Option<&mut ValueAny>;
    /// Takes over the fields of another object.
    fn with(self, fields: ValueAny) -> ValueAny;
    fn has_unknown(&self) -> bool;
}

impl Edit for ValueAny {
    fn field(&self, name: &str) -> &ValueAny {
        if let Self::Map(fields) = self { fields.get(name).unwrap_or(&NULL) } else { &NULL }
    }

    fn elements(&self) -> &[ValueAny] {
        if let Self::List(items) = self { items } else { &[] }
    }

    fn only(&self) -> &ValueAny {
        self.elements().first().unwrap_or(&NULL)
    }

    fn as_text(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    fn set(&mut self, name: &str, value: impl IntoValue) {
        if let Self::Map(fields) = self {
            fields.insert(name.into(), value.into_value());
        }
    }

    fn at_mut(&mut self, path: &[&str]) -> Option<&mut ValueAny> {
        let Some((name, rest)) = path.split_first() else { return Some(self) };
        match self {
            Self::List(items) => items.first_mut()?.at_mut(path),
            Self::Map(fields) => fields.get_mut(*name)?.at_mut(rest),
            _ => None,
        }
    }

    fn with(mut self, more: ValueAny) -> ValueAny {
        if let (Self::Map(fields), Self::Map(more)) = (&mut self, more) {
            fields.extend(more);
        }
        self
    }

    fn has_unknown(&self) -> bool {
        match self {
            Self::List(items) => items.iter().any(Self::has_unknown),
            Self::Map(fields) => fields.values().any(Self::has_unknown),
            other => *other == Self::Unknown,
        }
    }
}

/// The attributes that only the provider sets, each as `value` gives it.
pub fn outputs(block: &Block, value: impl Fn(&str) -> ValueAny) -> ValueAny {
    let computed = block.attributes.iter().filter(|(name, attribute)| is_output(name, attribute));
    map(computed.map(|(name, _)| (name, value(name))))
}

/// The plan for a resource that keeps its outputs. It equals `prior` if the configuration is unchanged.
pub fn carried_over(config: &ValueAny, prior: &ValueAny, block: &Block) -> ValueAny {
    config.clone().with(outputs(block, |name| prior.field(name).clone()))
}

/// The Go provider's state holds "", 0, false and empty collections where nothing was set.
pub fn without_go_blanks(value: ValueAny, block: &Block) -> ValueAny {
    let ValueAny::Map(fields) = value else { return value };
    let clean = |(name, field): (String, ValueAny)| {
        let argument = block.attributes.get(&name).is_some_and(|attribute| !is_output(&name, attribute));
        let blanks = [
            ValueAny::String(String::new()),
            ValueAny::Number(0),
            ValueAny::Bool(false),
            ValueAny::List(vec![]),
            ValueAny::Map(BTreeMap::new()),
        ];
        let field = match (block.blocks.get(&name), field) {
            (Some(inner), ValueAny::List(items)) => {
                list(items.into_iter().map(|item| without_go_blanks(item, crate::plugin::nested(inner))))
            }
            (_, field) if argument && blanks.contains(&field) => ValueAny::Null,
            (_, field) => field,
        };
        (name, field)
    };
    ValueAny::Map(fields.into_iter().map(clean).collect())
}

/// Terraform compares lists by position, so elements stay where they were in `prior`, and new ones go last.
pub fn in_prior_order(mut items: Vec<ValueAny>, prior: &ValueAny, key: &str) -> ValueAny {
    let places: BTreeMap<_, _> =
        prior.elements().iter().enumerate().map(|(place, item)| (item.field(key).as_text(), place)).collect();
    items.sort_by_cached_key(|item| places.get(&item.field(key).as_text()).copied().unwrap_or(usize::MAX));
    ValueAny::List(items)
}
