//! Structs that stand for Terraform objects. A macro implements `Object` by way of each field's `Field`.

use super::dynamic::Dynamic;
use super::schema::Type;
use super::typed::{AnyValue, TypeError, Typed, expected};
use super::value::Value;
use std::collections::BTreeMap;

/// A struct that stands for a Terraform object or block. Its default has only null attributes.
pub trait Object: Clone + Default + PartialEq + Send + Sync + 'static {
    /// The object whose attributes are all unknown.
    fn unknown() -> Self;
    fn attribute_types() -> Vec<(&'static str, Type)>;
    fn attributes(&self) -> Vec<(&'static str, &dyn AnyValue)>;
    /// An attribute that `attributes` lacks is null. One that the struct lacks is left in `attributes`.
    fn take_attributes(attributes: &mut BTreeMap<String, Dynamic>) -> Result<Self, TypeError>;
    fn put_attributes(self, attributes: &mut BTreeMap<String, Dynamic>);
}

impl<O: Object> AnyValue for O {
    fn has_unknown(&self) -> bool {
        self.attributes().iter().any(|(_, value)| value.has_unknown())
    }
}

impl<O: Object> Typed for O {
    fn terraform_type() -> Type {
        Type::Object(O::attribute_types().into_iter().collect())
    }

    fn from_dynamic(value: Dynamic) -> Result<Self, TypeError> {
        match value {
            Dynamic::Map(mut attributes) => O::take_attributes(&mut attributes),
            Dynamic::Null => Ok(O::default()),
            Dynamic::Unknown => Ok(O::unknown()),
            _ => expected("an object"),
        }
    }

    fn into_dynamic(self) -> Dynamic {
        let mut attributes = BTreeMap::new();
        self.put_attributes(&mut attributes);
        Dynamic::Map(attributes)
    }
}

/// A field of an `Object`. A `Value` is one attribute, which has the field's name. Another `Object` is a group of
/// attributes, which Terraform sees as the outer object's own.
pub trait Field: Sized {
    type Content;

    fn content(&self) -> Value<&Self::Content>;
    /// The name of the attribute, or `None` for a group.
    fn attribute_name(field: &'static str) -> Option<&'static str>;
    fn unknown_field() -> Self;
    fn field_types(field: &'static str) -> Vec<(&'static str, Type)>;
    fn field_values(&self, field: &'static str) -> Vec<(&'static str, &dyn AnyValue)>;
    fn take_field(field: &'static str, attributes: &mut BTreeMap<String, Dynamic>) -> Result<Self, TypeError>;
    fn put_field(self, field: &'static str, attributes: &mut BTreeMap<String, Dynamic>);
}

impl<T: Typed> Field for Value<T> {
    type Content = T;

    fn content(&self) -> Value<&T> {
        self.as_ref()
    }

    fn attribute_name(field: &'static str) -> Option<&'static str> {
        Some(field)
    }

    fn unknown_field() -> Self {
        Self::Unknown
    }

    fn field_types(field: &'static str) -> Vec<(&'static str, Type)> {
        vec![(field, T::terraform_type())]
    }

    fn field_values(&self, field: &'static str) -> Vec<(&'static str, &dyn AnyValue)> {
        vec![(field, self)]
    }

    fn take_field(field: &'static str, attributes: &mut BTreeMap<String, Dynamic>) -> Result<Self, TypeError> {
        Self::from_dynamic(attributes.remove(field).unwrap_or_default()).map_err(|mut error| {
            error.attributes.push(field);
            error
        })
    }

    fn put_field(self, field: &'static str, attributes: &mut BTreeMap<String, Dynamic>) {
        attributes.insert(field.into(), self.into_dynamic());
    }
}

impl<O: Object> Field for O {
    type Content = O;

    fn content(&self) -> Value<&O> {
        Value::Known(self)
    }

    fn attribute_name(_: &'static str) -> Option<&'static str> {
        None
    }

    fn unknown_field() -> Self {
        O::unknown()
    }

    fn field_types(_: &'static str) -> Vec<(&'static str, Type)> {
        O::attribute_types()
    }

    fn field_values(&self, _: &'static str) -> Vec<(&'static str, &dyn AnyValue)> {
        self.attributes()
    }

    fn take_field(_: &'static str, attributes: &mut BTreeMap<String, Dynamic>) -> Result<Self, TypeError> {
        O::take_attributes(attributes)
    }

    fn put_field(self, _: &'static str, attributes: &mut BTreeMap<String, Dynamic>) {
        self.put_attributes(attributes);
    }
}
