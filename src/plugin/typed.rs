//! Converts typed values to and from the untyped ones of the protocol.

use super::dynamic::Dynamic;
use super::schema::Type;
use super::value::{Number, Value};
use std::collections::BTreeMap;

/// What can be asked of a value without knowing its type.
pub trait AnyValue {
    /// Whether the value or any part of it is unknown.
    fn has_unknown(&self) -> bool {
        false
    }

    /// An unknown value counts as set. A blank string or an empty collection does not, as in the Go provider.
    fn is_set(&self) -> bool {
        true
    }
}

/// A Rust type that stands for a Terraform type.
pub trait Typed: AnyValue + Sized {
    fn terraform_type() -> Type;
    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError>;
    fn into_dynamic(self) -> Dynamic;
}

/// A value does not have the type that the schema gives it. The message leaves the value out, as it may be a secret.
#[derive(Debug, thiserror::Error)]
#[error("{}The value is not {expected}.", attributes.iter().rev().map(|name| format!("{name}: ")).collect::<String>())]
pub struct TypeError {
    expected: &'static str,
    /// The attributes that contain the value, innermost first.
    pub(super) attributes: Vec<&'static str>,
}

pub(super) fn expected<T>(expected: &'static str) -> Result<T, TypeError> {
    Err(TypeError { expected, attributes: vec![] })
}

impl<T: AnyValue> AnyValue for Value<T> {
    fn has_unknown(&self) -> bool {
        self.is_unknown() || self.known().is_some_and(T::has_unknown)
    }

    fn is_set(&self) -> bool {
        self.is_unknown() || self.known().is_some_and(T::is_set)
    }
}

impl<T: Typed> Typed for Value<T> {
    fn terraform_type() -> Type {
        T::terraform_type()
    }

    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError> {
        match value {
            Dynamic::Null => Ok(Self::Null),
            Dynamic::Unknown => Ok(Self::Unknown),
            known => T::from_dynamic(known).map(Self::Known),
        }
    }

    fn into_dynamic(self) -> Dynamic {
        match self {
            Self::Null => Dynamic::Null,
            Self::Unknown => Dynamic::Unknown,
            Self::Known(value) => value.into_dynamic(),
        }
    }
}

impl AnyValue for String {
    fn is_set(&self) -> bool {
        !self.trim().is_empty()
    }
}

impl Typed for String {
    fn terraform_type() -> Type {
        Type::String
    }

    /// Terraform converts numbers and bools in a stored state to strings, so this does too.
    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError> {
        match value {
            Dynamic::String(text) => Ok(text),
            Dynamic::Integer(number) => Ok(number.to_string()),
            Dynamic::Bool(flag) => Ok(flag.to_string()),
            _ => expected("a string"),
        }
    }

    fn into_dynamic(self) -> Dynamic {
        Dynamic::String(self)
    }
}

impl AnyValue for bool {}

impl Typed for bool {
    fn terraform_type() -> Type {
        Type::Bool
    }

    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError> {
        if let Dynamic::Bool(flag) = value { Ok(flag) } else { expected("a bool") }
    }

    fn into_dynamic(self) -> Dynamic {
        Dynamic::Bool(self)
    }
}

impl AnyValue for Number {}

impl Typed for Number {
    fn terraform_type() -> Type {
        Type::Number
    }

    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError> {
        match value {
            Dynamic::Integer(number) => Ok(Self::Integer(number)),
            Dynamic::String(text) => Ok(text.parse().map_or(Self::Other(text), Self::Integer)),
            _ => expected("a number"),
        }
    }

    fn into_dynamic(self) -> Dynamic {
        match self {
            Self::Integer(number) => Dynamic::Integer(number),
            Self::Other(text) => Dynamic::String(text),
        }
    }
}

impl<T: AnyValue> AnyValue for Vec<T> {
    fn has_unknown(&self) -> bool {
        self.iter().any(T::has_unknown)
    }

    fn is_set(&self) -> bool {
        !self.is_empty()
    }
}

impl<T: Typed> Typed for Vec<T> {
    fn terraform_type() -> Type {
        Type::List(T::terraform_type().into())
    }

    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError> {
        let Dynamic::List(items) = value else { return expected("a list") };
        items.into_iter().map(T::from_dynamic).collect()
    }

    fn into_dynamic(self) -> Dynamic {
        Dynamic::List(self.into_iter().map(T::into_dynamic).collect())
    }
}

impl<T: AnyValue> AnyValue for BTreeMap<String, T> {
    fn has_unknown(&self) -> bool {
        self.values().any(T::has_unknown)
    }

    fn is_set(&self) -> bool {
        !self.is_empty()
    }
}

impl<T: Typed> Typed for BTreeMap<String, T> {
    fn terraform_type() -> Type {
        Type::Map(T::terraform_type().into())
    }

    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError> {
        let Dynamic::Map(entries) = value else { return expected("a map") };
        entries.into_iter().map(|(key, entry)| Ok((key, T::from_dynamic(entry)?))).collect()
    }

    fn into_dynamic(self) -> Dynamic {
        Dynamic::Map(self.into_iter().map(|(key, entry)| (key, entry.into_dynamic())).collect())
    }
}
