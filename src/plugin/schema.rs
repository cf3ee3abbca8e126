//! The schema of a provider, a resource or a data source. Descriptions are Markdown.

use std::collections::BTreeMap;

#[derive(Clone, Default, PartialEq)]
pub struct Block {
    pub description: String,
    pub attributes: BTreeMap<&'static str, Attribute>,
    pub blocks: BTreeMap<&'static str, NestedBlock>,
}

/// Every nested block is a list, as in the Go provider.
#[derive(Clone, PartialEq)]
pub struct NestedBlock {
    pub block: Block,
    pub at_most_one: bool,
}

#[derive(Clone, PartialEq)]
pub struct Attribute {
    pub kind: Type,
    pub description: String,
    pub mode: Mode,
    pub sensitive: bool,
}

/// Who sets an attribute.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Required,
    Optional,
    /// An optional argument that is null in every plan and state. Only a top-level attribute may be one.
    WriteOnly,
    /// An argument that is also declared as computed.
    OptionalComputed,
    Computed,
    /// An output that is also declared as optional. The resource must refuse a configuration that sets it.
    ComputedOptional,
}

impl Attribute {
    /// Whether only the provider sets this attribute.
    pub fn is_output(&self) -> bool {
        matches!(self.mode, Mode::Computed | Mode::ComputedOptional)
    }
}

#[derive(Clone, PartialEq)]
pub enum Type {
    String,
    Number,
    Bool,
    List(Box<Self>),
    Map(Box<Self>),
    Object(BTreeMap<&'static str, Self>),
}
