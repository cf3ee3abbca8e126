//! Declares the schema of each field in `model!`. Descriptions are Markdown, and the reference docs are made from them.

use crate::plugin::schema::{Attribute, Block, Mode, NestedBlock};
use crate::plugin::{List, Object, Typed, Value};
use std::marker::PhantomData;

/// The schema of a field whose Rust type is `F`.
pub struct Declaration<F> {
    /// The attributes and blocks of a group. Any other field has one entry, under `UNNAMED`.
    block: Block,
    field_type: PhantomData<F>,
}

/// A declaration gets its name from its field, in `Declaration::with`.
const UNNAMED: &str = "";

pub fn required<T: Typed>(description: &str) -> Declaration<Value<T>> {
    attribute(Mode::Required, description)
}

pub fn optional<T: Typed>(description: &str) -> Declaration<Value<T>> {
    attribute(Mode::Optional, description)
}

pub fn write_only(description: &str) -> Declaration<Value<String>> {
    attribute(Mode::WriteOnly, description).sensitive()
}

pub fn optional_computed<T: Typed>(description: &str) -> Declaration<Value<T>> {
    attribute(Mode::OptionalComputed, description)
}

pub fn computed<T: Typed>(description: &str) -> Declaration<Value<T>> {
    attribute(Mode::Computed, description)
}

/// The Go provider declares its YAML outputs as optional, although it overwrites whatever is set. Validation must call
/// `ConfigReader::refuse_if_set` on them.
pub fn yaml_output(description: &str) -> Declaration<Value<String>> {
    attribute(Mode::ComputedOptional, description).sensitive()
}

fn attribute<T: Typed>(mode: Mode, description: &str) -> Declaration<Value<T>> {
    let attribute = Attribute { kind: T::terraform_type(), description: description.into(), mode, sensitive: false };
    Declaration::new(Block { attributes: [(UNNAMED, attribute)].into(), ..Block::default() })
}

impl<F> Declaration<F> {
    fn new(block: Block) -> Self {
        Self { block, field_type: PhantomData }
    }
}

impl<T> Declaration<Value<T>> {
    /// Terraform hides the value in plans.
    pub fn sensitive(mut self) -> Self {
        self.block.attributes.values_mut().for_each(|attribute| attribute.sensitive = true);
        self
    }
}

impl<M: Object> Declaration<M> {
    pub fn empty() -> Self {
        Self::new(Block::default())
    }

    pub fn with<F>(mut self, field: &'static str, declaration: Declaration<F>) -> Self {
        let named = |name| if name == UNNAMED { field } else { name };
        let Block { attributes, blocks, .. } = declaration.block;
        self.block.attributes.extend(attributes.into_iter().map(|(name, attribute)| (named(name), attribute)));
        self.block.blocks.extend(blocks.into_iter().map(|(name, block)| (named(name), block)));
        self
    }

    /// Makes the model the schema of a resource, a data source or the provider.
    pub fn top_level(self, description: &str) -> Block {
        Block { description: description.into(), ..self.block }
    }

    /// Makes the model a block that may be given once.
    pub fn at_most_one(self, description: &str) -> Declaration<List<M>> {
        Self::nested(NestedBlock { block: self.top_level(description), at_most_one: true })
    }

    /// Makes the model a block that may be repeated.
    pub fn any_number(self, description: &str) -> Declaration<List<M>> {
        Self::nested(NestedBlock { block: self.top_level(description), at_most_one: false })
    }

    fn nested(block: NestedBlock) -> Declaration<List<M>> {
        Declaration::new(Block { blocks: [(UNNAMED, block)].into(), ..Block::default() })
    }
}
