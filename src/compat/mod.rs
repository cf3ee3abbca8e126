//! The Go provider's shapes: its plain containers, and the YAML in which it stored them.

pub mod hosted_containers;
pub mod libflexkube;
