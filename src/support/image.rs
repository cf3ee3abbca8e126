//! Container image references: `[registry/]repository[:tag][@digest]`.
//!
//! Nothing here validates or normalises a reference. Docker validates it, and its exact text is part of a member's
//! hash. The parser in the `oci-spec` crate does both, and cannot tell `etcd` from `etcd:latest`.

const DOCKER_HUB: &str = "docker.io";

/// The parts of a reference that the provider uses, as they were written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageReference<'a> {
    /// The repository, with its registry if one is named.
    name: &'a str,
    pub tag: Option<&'a str>,
    digest: Option<&'a str>,
}

impl<'a> ImageReference<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (name_and_tag, digest) = match text.split_once('@') {
            Some((name_and_tag, digest)) => (name_and_tag, Some(digest)),
            None => (text, None),
        };
        // A colon before the last slash belongs to the registry's port.
        match name_and_tag.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
            Some((name, tag)) => Self { name, tag: Some(tag), digest },
            None => Self { name: name_and_tag, tag: None, digest },
        }
    }

    pub fn has_tag_or_digest(&self) -> bool {
        self.tag.is_some() || self.digest.is_some()
    }

    /// Whether the image comes from the registry at `address`, which is a host or a URL as `docker login` takes it.
    pub fn is_from_registry(&self, address: &str) -> bool {
        self.registry() == registry_host(address)
    }

    /// As in Docker, the first part of a name is a registry only if it has a dot or a port, or is `localhost`.
    fn registry(&self) -> &str {
        match self.name.split_once('/') {
            Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => registry_host(first),
            _ => DOCKER_HUB,
        }
    }
}

/// Drops the scheme and the path, and gives Docker Hub's several hosts one name.
fn registry_host(address: &str) -> &str {
    let without_scheme = address.trim().rsplit("://").next().unwrap_or_default();
    let host = without_scheme.split('/').next().unwrap_or_default();
    if host.ends_with(".docker.io") { DOCKER_HUB } else { host }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_or_a_digest_is_not_a_tag() {
        for (text, tag, has_tag_or_digest) in [
            ("etcd", None, false),
            ("etcd:v3.5.1", Some("v3.5.1"), true),
            ("images.example:5000/etcd", None, false),
            ("[fd00::1]:5000/team/etcd:v3", Some("v3"), true),
            ("etcd@sha256:1f", None, true),
            ("images.example:5000/etcd:v3@sha256:1f", Some("v3"), true),
        ] {
            let image = ImageReference::parse(text);
            assert_eq!((image.tag, image.has_tag_or_digest()), (tag, has_tag_or_digest), "{text}");
        }
    }

    #[test]
    fn a_login_goes_to_its_own_registry_only() {
        assert!(ImageReference::parse("team/etcd:v3").is_from_registry("https://index.docker.io/v1/"));
        assert!(ImageReference::parse("images.example:5000/etcd").is_from_registry("https://images.example:5000"));
        assert!(!ImageReference::parse("images.example.org/etcd").is_from_registry("images.example"));
    }
}
