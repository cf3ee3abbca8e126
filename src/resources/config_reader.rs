//! Reads a configuration, and reports every fault on the attribute that has it.

use super::value::Edit;
use crate::pki::pem::{self, PemError};
use crate::pki::{Chain, PrivateKey};
use crate::support::{Secret, UserError, duration};
use anyhow::Result;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostic, Diagnostics};

pub struct Reader(RefCell<Diagnostics>);

impl Reader {
    /// None if `read` found a fault.
    pub fn run<T>(diags: &mut Diagnostics, value: &ValueAny, read: impl FnOnce(ConfigReader) -> T) -> Option<T> {
        let reader = Self(RefCell::default());
        let outcome = read(ConfigReader { value, path: AttributePath::default(), reader: &reader });
        let found = reader.0.into_inner();
        let sound = found.errors.is_empty();
        diags.errors.extend(found.errors);
        diags.warnings.extend(found.warnings);
        sound.then_some(outcome)
    }

    /// For what validation has already passed and warned about: only errors are reported.
    pub fn quietly<T>(diags: &mut Diagnostics, value: &ValueAny, read: impl FnOnce(ConfigReader) -> T) -> Option<T> {
        let warnings = diags.warnings.len();
        let outcome = Self::run(diags, value, read);
        diags.warnings.truncate(warnings);
        outcome
    }
}

/// A value and its place. What is unknown, null or faulty reads as None.
#[derive(Clone)]
pub struct ConfigReader<'a> {
    pub value: &'a ValueAny,
    path: AttributePath,
    reader: &'a Reader,
}

impl<'a> ConfigReader<'a> {
    pub fn get(&self, name: &'static str) -> Self {
        let value = if *self.value == ValueAny::Unknown { self.value } else { self.value.field(name) };
        Self { value, path: self.path.clone().attribute(name), reader: self.reader }
    }

    pub fn items(&self) -> Vec<Self> {
        let item = |(index, value)| Self { value, path: self.path.clone().index(index as i64), reader: self.reader };
        self.value.elements().iter().enumerate().map(item).collect()
    }

    pub fn first(&self) -> Option<Self> {
        self.items().into_iter().next()
    }

    pub fn entries(&self) -> Vec<(&'a String, Self)> {
        let ValueAny::Map(entries) = self.value else { return vec![] };
        entries
            .iter()
            .map(|(key, value)| (key, Self { value, path: self.path.clone().key(key.clone()), reader: self.reader }))
            .collect()
    }

    /// True for an unknown too. An empty string or list is as good as nothing, as in the Go provider.
    pub fn is_set(&self) -> bool {
        match self.value {
            ValueAny::Null => false,
            ValueAny::String(text) => !text.trim().is_empty(),
            ValueAny::List(items) => !items.is_empty(),
            ValueAny::Map(entries) => !entries.is_empty(),
            _ => true,
        }
    }

    pub fn is_absent(&self) -> bool {
        !self.is_set()
    }

    /// Exactly as written.
    pub fn text(&self) -> Option<String> {
        self.value.as_text().filter(|text| !text.is_empty()).map(String::from)
    }

    pub fn secret(&self) -> Option<Secret> {
        self.text().map(Secret)
    }

    /// Without the space and the line end that `file()` or a paste leaves around it.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self
            .value
            .as_text()
            .map(|text| text.trim_start_matches('\u{feff}').trim())
            .filter(|text| !text.is_empty())?;
        parse(text).map_err(|cause| self.fault(cause)).ok()
    }

    pub fn required<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        if self.is_absent() {
            self.fault("This must not be empty.");
        }
        self.parse(parse)
    }

    pub fn word(&self) -> Option<String> {
        self.parse(word)
    }

    pub fn words(&self) -> Vec<String> {
        self.items().iter().filter_map(|item| item.required(word)).collect()
    }

    /// Empty strings included.
    pub fn texts(&self) -> Vec<String> {
        self.value.elements().iter().filter_map(|item| item.as_text().map(String::from)).collect()
    }

    pub fn text_map(&self) -> BTreeMap<String, String> {
        self.entries()
            .into_iter()
            .filter_map(|(key, entry)| Some((key.clone(), entry.value.as_text()?.into())))
            .collect()
    }

    /// Like `parse`, for a certificate or a public key. Plans show those, so no private key may come along.
    pub fn public<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.parse(|text| match pem::holds_private_key(text) {
            true => Err(format!("This value {}", PemError::ExposedKey)),
            false => parse(text),
        })
    }

    pub fn pem<T: FromPem>(&self, parse: impl FnOnce(&str) -> Result<T, PemError>) -> Option<T> {
        let parse = |text: &str| match parse(text) {
            Err(swapped @ PemError::KeyForCertificate) => Err(swapped),
            _ if !T::SENSITIVE && pem::holds_private_key(text) => Err(PemError::ExposedKey),
            parsed => parsed,
        };
        self.parse(|text| parse(text).map_err(|error| format!("This value {error}")))
    }

    pub fn one_of(&self, choices: &[&'static str]) -> Option<&'static str> {
        self.parse(|text| {
            let chosen = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
            chosen.copied().ok_or_else(|| format!("{text:?} is not one of: {}.", choices.join(", ")))
        })
    }

    pub fn flag(&self) -> Option<bool> {
        if let ValueAny::Bool(flag) = self.value { Some(*flag) } else { None }
    }

    pub fn number<T: TryFrom<i64>>(&self, range: RangeInclusive<i64>) -> Option<T> {
        let number = match self.value {
            ValueAny::Number(number) => Some(*number),
            ValueAny::String(text) => text.parse().ok(),
            _ => return None,
        };
        let fitting = number.filter(|number| range.contains(number)).and_then(|number| number.try_into().ok());
        if fitting.is_none() {
            self.fault(format!("This must be a whole number from {} to {}.", range.start(), range.end()));
        }
        fitting
    }

    pub fn port(&self) -> Option<u16> {
        self.number(1..=65535)
    }

    pub fn duration(&self) -> Option<Duration> {
        self.parse(duration::parse_positive)
    }

    pub fn fault(&self, detail: impl Into<String>) {
        self.reader.0.borrow_mut().errors.push(self.diagnostic(format!("Invalid {}", self.label()), detail.into()));
    }

    pub fn error_count(&self) -> usize {
        self.reader.0.borrow().errors.len()
    }

    /// Whether any fault after the first `count` lies in one of these top attributes.
    pub fn errors_since(&self, count: usize, names: &[&'static str]) -> bool {
        let within = |found: &Diagnostic| {
            names.iter().any(|name| found.attribute.steps.starts_with(&AttributePath::new(*name).steps))
        };
        self.reader.0.borrow().errors[count..].iter().any(within)
    }

    pub fn warn(&self, summary: impl Into<String>, detail: impl Into<String>) {
        self.reader.0.borrow_mut().warnings.push(self.diagnostic(summary.into(), detail.into()));
    }

    /// Terraform cannot point into a dynamic block, so the summary spells the path out.
    pub fn label(&self) -> String {
        use tf_provider::AttributePathStep::{Attribute, Index, Key};
        let step = |step: &_| match step {
            Attribute(name) => format!(".{name}"),
            Key(key) => format!("[{key:?}]"),
            Index(index) => format!("[{index}]"),
        };
        Some(self.path.steps.iter().map(step).collect::<String>().trim_start_matches('.').to_owned())
            .filter(|label| !label.is_empty())
            .unwrap_or("configuration".into())
    }

    fn diagnostic(&self, summary: String, detail: String) -> Diagnostic {
        Diagnostic { summary: summary.into(), detail: detail.into(), attribute: self.path.clone() }
    }
}

/// What an attribute in PEM holds.
pub trait FromPem {
    /// Whether Terraform hides such attributes in plans.
    const SENSITIVE: bool;
}

impl FromPem for Chain {
    const SENSITIVE: bool = false;
}

impl FromPem for PrivateKey {
    const SENSITIVE: bool = true;
}

pub fn word(text: &str) -> Result<String, String> {
    match text.contains(char::is_control) {
        true => Err("This must be one line, with no control characters.".into()),
        false => Ok(text.into()),
    }
}

/// An IP address in its usual spelling, or a DNS name.
pub fn address(text: &str) -> Result<String, String> {
    if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse::<std::net::IpAddr>() {
        return Ok(ip.to_string());
    }
    let label = |label: &str| {
        (1..=63).contains(&label.len()) && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let name = text.trim_end_matches('.');
    match name.len() <= 253 && name.split('.').all(label) && !name.chars().all(|c| c.is_ascii_digit() || c == '.') {
        true => Ok(name.into()),
        false => {
            Err(format!("{text:?} is neither an IP address nor a DNS name. Give it with no scheme, user or port."))
        }
    }
}

/// Keeps a final slash, which says that a directory is meant.
pub fn absolute_path(text: &str) -> Result<String, String> {
    let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if !text.starts_with('/') || parts.contains(&"..") || text.contains(char::is_control) || text.len() > 2048 {
        return Err(format!("{text:?} must be an absolute path of at most 2048 bytes, without \"..\"."));
    }
    Ok(format!("/{}{}", parts.join("/"), if text.ends_with('/') && !parts.is_empty() { "/" } else { "" }))
}

/// `tf-provider`'s own constructors add a backtrace, which is no use to a user.
pub trait Tell {
    fn error_out(&mut self, summary: impl Into<String>, detail: impl ToString);
    fn warn(&mut self, summary: impl Into<String>, detail: impl ToString);
    /// Reports an error under its own summary, or else under `summary`.
    fn check<T>(&mut self, summary: &'static str, outcome: anyhow::Result<T>) -> Option<T> {
        let report = |error: anyhow::Error| {
            self.error_out(
                error.downcast_ref::<UserError>().map_or(summary, |problem| problem.summary),
                format!("{error:#}"),
            )
        };
        outcome.map_err(report).ok()
    }
}

impl Tell for Diagnostics {
    fn error_out(&mut self, summary: impl Into<String>, detail: impl ToString) {
        self.errors.push(Diagnostic {
            summary: summary.into().into(),
            detail: detail.to_string().into(),
            attribute: AttributePath::default(),
        });
    }

    fn warn(&mut self, summary: impl Into<String>, detail: impl ToString) {
        self.warnings.push(Diagnostic {
            summary: summary.into().into(),
            detail: detail.to_string().into(),
            attribute: AttributePath::default(),
        });
    }
}
