//! Terraform values with Rust types, from which the models of resources are built.

use std::collections::BTreeMap;

/// The value of an attribute or a block, or an element of a collection.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Value<T> {
    #[default]
    Null,
    /// The value will be known at the time of the apply.
    Unknown,
    Known(T),
}

/// A list attribute, or the blocks of one type.
pub type List<T> = Value<Vec<Value<T>>>;
pub type Map<T> = Value<BTreeMap<String, Value<T>>>;

#[derive(Clone, PartialEq)]
pub enum Number {
    Integer(i64),
    /// A fraction or a very large number. It is kept as text so that validation can refuse it on its attribute.
    Other(String),
}

impl<T> Value<T> {
    pub fn known(&self) -> Option<&T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }

    pub fn known_mut(&mut self) -> Option<&mut T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// This is false for a known collection with unknown elements. See also `AnyValue::has_unknown`.
    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown)
    }

    pub fn as_ref(&self) -> Value<&T> {
        match self {
            Self::Null => Value::Null,
            Self::Unknown => Value::Unknown,
            Self::Known(value) => Value::Known(value),
        }
    }

    pub fn and_then<U>(self, next: impl FnOnce(T) -> Value<U>) -> Value<U> {
        match self {
            Self::Null => Value::Null,
            Self::Unknown => Value::Unknown,
            Self::Known(value) => next(value),
        }
    }

    /// Returns this value if it is known, and otherwise `fallback`.
    pub fn known_or(&self, fallback: Self) -> Self
    where
        T: Clone,
    {
        self.known().cloned().map_or(fallback, Self::Known)
    }
}

impl Value<String> {
    pub fn as_str(&self) -> Option<&str> {
        self.known().map(String::as_str)
    }
}

impl Value<bool> {
    pub fn is_true(&self) -> bool {
        *self == Self::Known(true)
    }
}

impl<T> List<T> {
    pub fn empty() -> Self {
        Self::Known(vec![])
    }

    pub fn single(item: T) -> Self {
        Self::Known(vec![Value::Known(item)])
    }

    /// The elements that are known. A null or unknown list has none.
    pub fn items(&self) -> impl Iterator<Item = &T> {
        self.known().into_iter().flatten().filter_map(Value::known)
    }

    pub fn items_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.known_mut().into_iter().flatten().filter_map(Value::known_mut)
    }

    pub fn first(&self) -> Option<&T> {
        self.known()?.first()?.known()
    }
}

impl<T> Map<T> {
    /// The entries that are known. A null or unknown map has none.
    pub fn entries(&self) -> impl Iterator<Item = (&String, &T)> {
        self.known().into_iter().flatten().filter_map(|(key, entry)| Some((key, entry.known()?)))
    }

    pub fn get(&self, key: &str) -> Option<&T> {
        self.known()?.get(key)?.known()
    }
}

impl<T> From<T> for Value<T> {
    fn from(value: T) -> Self {
        Self::Known(value)
    }
}

impl<T> From<Option<T>> for Value<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Self::Known)
    }
}

impl From<&str> for Value<String> {
    fn from(text: &str) -> Self {
        Self::Known(text.into())
    }
}

impl From<&String> for Value<String> {
    fn from(text: &String) -> Self {
        Self::Known(text.clone())
    }
}

impl From<i64> for Value<Number> {
    fn from(number: i64) -> Self {
        Self::Known(Number::Integer(number))
    }
}

impl From<Option<u16>> for Value<Number> {
    fn from(port: Option<u16>) -> Self {
        port.map_or(Self::Null, |port| i64::from(port).into())
    }
}

impl<T, Item: Into<Value<T>>> FromIterator<Item> for List<T> {
    fn from_iter<I: IntoIterator<Item = Item>>(items: I) -> Self {
        Self::Known(items.into_iter().map(Into::into).collect())
    }
}

impl<T, Key: ToString, Entry: Into<Value<T>>> FromIterator<(Key, Entry)> for Map<T> {
    fn from_iter<I: IntoIterator<Item = (Key, Entry)>>(entries: I) -> Self {
        Self::Known(entries.into_iter().map(|(key, entry)| (key.to_string(), entry.into())).collect())
    }
}
