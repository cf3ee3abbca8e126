//! Terraform values without a Rust type, as they travel over the protocol.

use std::collections::BTreeMap;

#[derive(Clone, Default, PartialEq)]
pub enum Dynamic {
    #[default]
    Null,
    Unknown,
    Bool(bool),
    /// Any other number is a `String`, which Terraform accepts for a number.
    Integer(i64),
    String(String),
    List(Vec<Self>),
    /// A map or an object.
    Map(BTreeMap<String, Self>),
}
