//! Reads YAML with limits on its size and depth, and writes it as the Go provider does.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const LARGEST: usize = 16 << 20;

/// Errors give the line and column, but never quote the text, because it holds private keys.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    if text.len() > LARGEST {
        return Err("it is larger than the limit of 16 MiB".into());
    }
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { max_aliases: 1000, max_total_scalar_bytes: 2 * LARGEST, max_depth: 32 },
        with_snippet: false,
        strict_booleans: true,
    };
    serde_saphyr::from_str_with_options(text.trim_start_matches('\u{feff}'), options).map_err(|error| {
        let message = error.to_string();
        let cause = message.split(['"', '`', '\n']).next().unwrap_or_default().trim_end_matches([' ', ':']);
        match error.location() {
            Some(at) if !cause.contains("line ") => format!("{cause} at line {}, column {}", at.line(), at.column()),
            _ => cause.to_owned(),
        }
    })
}

/// Keys come sorted and empty values are left out, as in the Go provider's output.
pub fn print(value: &impl Serialize) -> String {
    let mut tree = serde_json::to_value(value).expect("the provider's types serialise to JSON");
    drop_nulls(&mut tree);
    serde_saphyr::to_string(&tree).expect("JSON values serialise to YAML")
}

fn drop_nulls(value: &mut serde_json::Value) {
    match value {
        serde_json::Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null() && field.as_array().is_none_or(|items| !items.is_empty()));
            fields.values_mut().for_each(drop_nulls);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    #[test]
    fn text_stays_text() {
        let texts =
            ["no", "on", "1e3", "0x10", "007", "~", "null", "a: b", "#x", " a", "a\n b\n", "a\r\n", "\u{7}", "1:30"];
        let long = "word  ".repeat(60);
        for text in texts.into_iter().chain([long.as_str()]) {
            let value = json!({ text: text });
            assert_eq!(parse::<Value>(&print(&value)), Ok(value));
        }
    }

    #[test]
    fn refuses_what_is_huge_or_built_to_expand() {
        assert!(parse::<Value>(&"#".repeat(LARGEST + 1)).unwrap_err().contains("16 MiB"));
        let mut bomb = String::from("a0: &a0 [x, x, x, x, x, x, x, x, x]\n");
        for level in 1..12 {
            bomb += &format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 9].join(", "));
        }
        assert!(parse::<Value>(&bomb).is_err());
        assert!(parse::<Value>(&"[".repeat(100_000)).is_err());
    }

    #[test]
    fn errors_do_not_quote_the_text() {
        let error = parse::<std::collections::BTreeMap<String, u32>>("key: hunter2\n").unwrap_err();
        assert!(!error.contains("hunter2") && error.contains("line 1"), "{error}");
    }
}
