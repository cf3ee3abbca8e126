//! Parsers for strings that several resources have. An error is a sentence for the user.

use crate::cluster::config::is_name;

pub fn single_line(text: &str) -> Result<String, String> {
    match text.contains(char::is_control) {
        true => Err("This must be one line, with no control characters.".into()),
        false => Ok(text.into()),
    }
}

/// Accepts a DNS name, or an IP address, which it returns in canonical form.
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

/// Normalises the path, but keeps a final slash, which marks a directory.
pub fn absolute_path(text: &str) -> Result<String, String> {
    let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if !text.starts_with('/') || parts.contains(&"..") || text.contains(char::is_control) || text.len() > 2048 {
        return Err(format!("{text:?} must be an absolute path of at most 2048 bytes, without \"..\"."));
    }
    Ok(format!("/{}{}", parts.join("/"), if text.ends_with('/') && !parts.is_empty() { "/" } else { "" }))
}

/// Accepts an address, or a DNS name with a wildcard.
pub fn subject_alt_name(text: &str) -> Result<String, String> {
    text.strip_prefix("*.").map_or_else(|| address(text), |domain| Ok(format!("*.{}", address(domain)?)))
}

pub fn image(text: &str) -> Result<String, String> {
    match text.len() <= 512
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c))
        && !text.contains("..")
        && !text.contains("//")
    {
        true => Ok(text.into()),
        false => Err(format!("{text:?} is not the name of an image. Write it as in registry.example/etcd:v3.5.33.")),
    }
}

/// Accepts the name of a cluster or a member, which becomes part of the names of containers.
pub fn cluster_or_member_name(text: &str) -> Result<String, String> {
    match is_name(text) && text.len() <= 100 {
        true => Ok(text.into()),
        false => Err(format!(
            "{text:?} cannot name a container. Use up to 100 letters, digits, '_', '.' and '-', starting with a letter or digit."
        )),
    }
}
