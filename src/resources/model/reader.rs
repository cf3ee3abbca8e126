//! Reads a configuration, and reports each error on the attribute that has it.

use super::parse;
use crate::pki::pem::{self, PemError};
use crate::pki::{Chain, PrivateKey};
use crate::plugin::{AnyValue, AttributePath, Diagnostics, Field, Number, Object, Value};
use crate::support::{Secret, duration};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

/// Runs `read` on a model, and adds what it reports to `diags`. Returns `None` if it reported an error.
pub fn read_config<M, T>(diags: &mut Diagnostics, model: &M, read: impl FnOnce(&ConfigReader<M>) -> T) -> Option<T> {
    let reported = RefCell::default();
    let result = read(&ConfigReader::root(model, &reported));
    let Diagnostics { errors, warnings } = reported.into_inner();
    let is_valid = errors.is_empty();
    diags.errors.extend(errors);
    diags.warnings.extend(warnings);
    is_valid.then_some(result)
}

/// Like `read_config`, but drops the warnings, which validation has already shown.
pub fn reread_config<M, T>(diags: &mut Diagnostics, model: &M, read: impl FnOnce(&ConfigReader<M>) -> T) -> Option<T> {
    let warning_count = diags.warnings.len();
    let result = read_config(diags, model, read);
    diags.warnings.truncate(warning_count);
    result
}

/// The path of the attribute that `select` picks.
pub fn path_of<M: Object, T>(
    select: impl for<'a> FnOnce(&ConfigReader<'a, M>) -> ConfigReader<'a, T>,
) -> AttributePath {
    select(&ConfigReader::root(&M::default(), &RefCell::default())).path
}

/// A value in a configuration, with its path. The methods that convert the value return `None` if it is null or
/// unknown. They also return `None`, and report an error on the path, if it is invalid.
pub struct ConfigReader<'a, T: ?Sized> {
    pub value: Value<&'a T>,
    path: AttributePath,
    diags: &'a RefCell<Diagnostics>,
}

impl<'a, T: ?Sized> ConfigReader<'a, T> {
    fn root(model: &'a T, diags: &'a RefCell<Diagnostics>) -> Self {
        Self { value: Value::Known(model), path: AttributePath::default(), diags }
    }

    fn child<U: ?Sized>(&self, value: Value<&'a U>, path: AttributePath) -> ConfigReader<'a, U> {
        ConfigReader { value, path, diags: self.diags }
    }

    pub fn is_unknown(&self) -> bool {
        self.value.is_unknown()
    }

    pub fn error(&self, detail: impl Into<String>) {
        let error = self.path.diagnostic(format!("Invalid {}", self.label()), detail.into());
        self.diags.borrow_mut().errors.push(error);
    }

    pub fn warn(&self, summary: impl Into<String>, detail: impl Into<String>) {
        self.diags.borrow_mut().warnings.push(self.path.diagnostic(summary.into(), detail.into()));
    }

    /// The number of errors so far, in the whole configuration.
    pub fn error_count(&self) -> usize {
        self.diags.borrow().errors.len()
    }

    /// Whether an error was reported on this value or on a part of it.
    pub fn has_errors(&self) -> bool {
        self.diags.borrow().errors.iter().any(|error| error.path.starts_with(&self.path))
    }

    /// The path as text. Terraform cannot point into a `dynamic` block, so messages spell the path out.
    pub fn label(&self) -> String {
        if self.path.is_empty() { "configuration".into() } else { self.path.to_string() }
    }
}

impl<T: AnyValue + ?Sized> ConfigReader<'_, T> {
    /// An unknown value counts as set. A blank string or an empty collection does not, as in the Go provider.
    pub fn is_set(&self) -> bool {
        self.is_unknown() || self.value.known().is_some_and(|value| value.is_set())
    }

    pub fn is_absent(&self) -> bool {
        !self.is_set()
    }

    pub fn has_unknown(&self) -> bool {
        self.is_unknown() || self.value.known().is_some_and(|value| value.has_unknown())
    }
}

impl<'a, M: Object> ConfigReader<'a, M> {
    /// `model!` calls this, from a method that is named after the field.
    pub fn field<F: Field + 'a>(&self, name: &'static str, select: fn(&M) -> &F) -> ConfigReader<'a, F::Content> {
        let path = F::attribute_name(name).map_or_else(|| self.path.clone(), |name| self.path.attribute(name));
        self.child(self.value.and_then(|model| select(model).content()), path)
    }

    /// Finds the attribute that an error from outside this module names, if the configuration sets it.
    pub fn attribute_if_set(&self, name: &str) -> Option<ConfigReader<'a, dyn AnyValue + 'a>> {
        let model: &'a M = self.value.known()?;
        let (name, value) = model.attributes().into_iter().find(|(own, value)| *own == name && value.is_set())?;
        Some(self.child(Value::Known(value), self.path.attribute(name)))
    }

    /// The same reader without its type, so that it can stand beside those from `attribute_if_set`.
    pub fn untyped(&self) -> ConfigReader<'a, dyn AnyValue + 'a> {
        self.child(self.value.and_then(|model| Value::Known(model as &dyn AnyValue)), self.path.clone())
    }
}

impl<'a, T> ConfigReader<'a, Vec<Value<T>>> {
    pub fn items(&self) -> Vec<ConfigReader<'a, T>> {
        let items = self.value.known().copied().into_iter().flatten().enumerate();
        items.map(|(index, item)| self.child(item.as_ref(), self.path.index(index))).collect()
    }

    pub fn first(&self) -> Option<ConfigReader<'a, T>> {
        self.items().into_iter().next()
    }
}

impl<'a, T> ConfigReader<'a, BTreeMap<String, Value<T>>> {
    pub fn entries(&self) -> Vec<(&'a String, ConfigReader<'a, T>)> {
        let entries = self.value.known().copied().into_iter().flatten();
        entries.map(|(key, entry)| (key, self.child(entry.as_ref(), self.path.key(key)))).collect()
    }
}

impl ConfigReader<'_, Vec<Value<String>>> {
    /// Parses each element, and reports those that are empty.
    pub fn parse_each<T, C: FromIterator<T>>(&self, parse: impl Fn(&str) -> Result<T, String>) -> C {
        self.items().iter().filter_map(|item| item.required(&parse)).collect()
    }

    /// The elements exactly as written, empty ones included.
    pub fn strings(&self) -> Vec<String> {
        self.items().iter().filter_map(|item| item.as_str().map(String::from)).collect()
    }
}

impl ConfigReader<'_, BTreeMap<String, Value<String>>> {
    /// The entries exactly as written, empty ones included.
    pub fn string_map(&self) -> BTreeMap<String, String> {
        self.entries().into_iter().filter_map(|(key, entry)| Some((key.clone(), entry.as_str()?.into()))).collect()
    }
}

impl<'a> ConfigReader<'a, String> {
    /// The string exactly as written.
    pub fn as_str(&self) -> Option<&'a str> {
        self.value.known().copied().map(String::as_str)
    }

    /// The string exactly as written, unless it is empty.
    pub fn non_empty(&self) -> Option<String> {
        self.as_str().filter(|text| !text.is_empty()).map(String::from)
    }

    pub fn secret(&self) -> Option<Secret> {
        self.non_empty().map(Secret)
    }

    /// Parses the string without the whitespace and the byte order mark that `file()` or a paste leaves around it.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.as_str()?.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return None;
        }
        parse(text).map_err(|cause| self.error(cause)).ok()
    }

    /// Like `parse`, but a null or blank string is an error.
    pub fn required<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        if self.is_absent() {
            self.error("This must not be empty.");
        }
        self.parse(parse)
    }

    pub fn single_line(&self) -> Option<String> {
        self.parse(parse::single_line)
    }

    /// Like `parse`, for a certificate or a public key. Plans show those, so the string must not hold a private key.
    pub fn parse_public<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.parse(|text| match pem::holds_private_key(text) {
            true => Err(format!("This value {}", PemError::ExposedKey)),
            false => parse(text),
        })
    }

    /// Parses certificates in PEM. Plans show those, so the string must not hold a private key.
    pub fn certificate_chain(&self) -> Option<Chain> {
        let parse = |text: &str| match Chain::parse(text) {
            Err(swapped @ PemError::KeyForCertificate) => Err(swapped),
            _ if pem::holds_private_key(text) => Err(PemError::ExposedKey),
            parsed => parsed,
        };
        self.parse(|text| parse(text).map_err(|error| format!("This value {error}")))
    }

    pub fn private_key(&self) -> Option<PrivateKey> {
        self.parse(|text| PrivateKey::parse(text).map_err(|error| format!("This value {error}")))
    }

    /// Ignores case, and returns the choice as `choices` spells it.
    pub fn one_of(&self, choices: &[&'static str]) -> Option<&'static str> {
        self.parse(|text| {
            let chosen = choices.iter().find(|choice| choice.eq_ignore_ascii_case(text));
            chosen.copied().ok_or_else(|| format!("{text:?} is not one of: {}.", choices.join(", ")))
        })
    }

    pub fn duration(&self) -> Option<Duration> {
        self.parse(duration::parse_positive)
    }

    /// Validates an attribute that was declared with `yaml_output`.
    pub fn refuse_if_set(&self) {
        if self.as_str().is_some() {
            self.error("This is an output, and cannot be set. To take over what it describes, use terraform import.");
        }
    }
}

impl ConfigReader<'_, bool> {
    pub fn get(&self) -> Option<bool> {
        self.value.known().map(|flag| **flag)
    }
}

impl ConfigReader<'_, Number> {
    pub fn integer<T: TryFrom<i64>>(&self, range: RangeInclusive<i64>) -> Option<T> {
        let integer = match self.value.known()? {
            Number::Integer(integer) if range.contains(integer) => T::try_from(*integer).ok(),
            _ => None,
        };
        if integer.is_none() {
            self.error(format!("This must be a whole number from {} to {}.", range.start(), range.end()));
        }
        integer
    }

    pub fn decimal(&self, range: RangeInclusive<f64>) -> Option<f64> {
        let number = match self.value.known()? {
            Number::Integer(integer) => Some(*integer as f64),
            Number::Other(text) => text.parse().ok(),
        };
        let number = number.filter(|number| range.contains(number));
        if number.is_none() {
            self.error(format!("This must be a number from {} to {}.", range.start(), range.end()));
        }
        number
    }

    pub fn port_number(&self) -> Option<u16> {
        self.integer(1..=65535)
    }
}
