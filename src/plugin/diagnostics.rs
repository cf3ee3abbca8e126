//! Errors and warnings for the user, and the attributes that they point at.

use crate::support::UserError;
use std::fmt;

#[derive(Default)]
pub struct Diagnostics {
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

pub struct Diagnostic {
    pub summary: String,
    pub detail: String,
    /// An empty path points at the whole resource.
    pub path: AttributePath,
}

impl Diagnostics {
    pub fn error(&mut self, summary: impl Into<String>, detail: impl ToString) {
        self.errors.push(AttributePath::default().diagnostic(summary.into(), detail.to_string()));
    }

    pub fn warn(&mut self, summary: impl Into<String>, detail: impl ToString) {
        self.warnings.push(AttributePath::default().diagnostic(summary.into(), detail.to_string()));
    }

    /// Reports the error in `result`, if there is one. A `UserError` has its own summary, and others get `summary`.
    pub fn check<T>(&mut self, summary: &'static str, result: anyhow::Result<T>) -> Option<T> {
        let report = |error: anyhow::Error| {
            let summary = error.downcast_ref::<UserError>().map_or(summary, |error| error.summary);
            self.error(summary, format!("{error:#}"));
        };
        result.map_err(report).ok()
    }
}

/// Where a value lies in a resource. It prints as in `member[0].extra_args["name"]`.
#[derive(Clone, Default)]
pub struct AttributePath(pub(super) Vec<Step>);

#[derive(Clone, PartialEq)]
pub(super) enum Step {
    Attribute(&'static str),
    Key(String),
    Index(usize),
}

impl AttributePath {
    pub fn attribute(&self, name: &'static str) -> Self {
        self.with(Step::Attribute(name))
    }

    pub fn key(&self, key: &str) -> Self {
        self.with(Step::Key(key.into()))
    }

    pub fn index(&self, index: usize) -> Self {
        self.with(Step::Index(index))
    }

    fn with(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn starts_with(&self, prefix: &Self) -> bool {
        self.0.starts_with(&prefix.0)
    }

    pub fn diagnostic(&self, summary: String, detail: String) -> Diagnostic {
        Diagnostic { summary, detail, path: self.clone() }
    }
}

impl fmt::Display for AttributePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, step)| match step {
            Step::Attribute(name) if position == 0 => f.write_str(name),
            Step::Attribute(name) => write!(f, ".{name}"),
            Step::Key(key) => write!(f, "[{key:?}]"),
            Step::Index(index) => write!(f, "[{index}]"),
        })
    }
}
