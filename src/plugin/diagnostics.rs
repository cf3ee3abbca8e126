//! Errors and warnings for the user, and the attributes that they point at.

use crate::support::UserError;
use crate::support::lock;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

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

/// Terraform shows only the first of the warnings that have one summary, whatever their details say. So each warning of a
/// provider process gets a summary of its own.
#[derive(Default)]
pub struct WarningSummaries(Mutex<BTreeMap<String, usize>>);

impl WarningSummaries {
    pub fn make_distinct(&self, diags: &mut Diagnostics) {
        let mut merged: Vec<Diagnostic> = vec![];
        for warning in diags.warnings.drain(..) {
            match merged.iter_mut().find(|other| other.summary == warning.summary && other.path.0 == warning.path.0) {
                Some(other) if other.detail.contains(&warning.detail) => {}
                Some(other) => other.detail += &format!("\n\n{}", warning.detail),
                None => merged.push(warning),
            }
        }
        for warning in &mut merged {
            let count = *lock(&self.0).entry(warning.summary.clone()).and_modify(|count| *count += 1).or_insert(1);
            warning.summary.extend((count > 1).then(|| format!(" ({count})")));
        }
        diags.warnings = merged;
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
