//! Paths on a host or in a container. They are Unix paths whatever system the provider runs on, so `std::path` does
//! not fit them.

use typed_path::Utf8UnixPath;

/// If `path` is `directory` or lies below it, the rest of `path`: empty, or starting with a slash.
pub fn within<'a>(path: &'a str, directory: &str) -> Option<&'a str> {
    let directory = if directory.is_empty() { "/" } else { directory };
    let relative = Utf8UnixPath::new(path).strip_prefix(directory).ok()?.as_str().trim_end_matches('/');
    if relative.is_empty() {
        return Some("");
    }
    let start = path.rfind(relative)?;
    path.get(start.checked_sub(1)?..start + relative.len())
}

/// The directory that holds `path`, and the last part of `path`. Gives `("/", "")` if there is no such directory.
pub fn parent_and_name(path: &str) -> (&str, &str) {
    let path = Utf8UnixPath::new(path);
    match (path.parent().map(Utf8UnixPath::as_str), path.file_name()) {
        (Some(parent), Some(name)) if !parent.is_empty() => (parent, name),
        _ => ("/", ""),
    }
}

/// The last part of a path, which may be relative.
pub fn file_name(path: &str) -> Option<&str> {
    Utf8UnixPath::new(path).file_name()
}

/// `path` itself, then each directory above it up to the root.
pub(super) fn ancestors(path: &str) -> Vec<&str> {
    Utf8UnixPath::new(path).ancestors().map(Utf8UnixPath::as_str).collect()
}

/// One slash at the start and none at the end. The result goes into stored hashes, so unlike
/// `Utf8UnixPath::normalize` this must leave `//`, `.` and `..` inside the path alone.
pub(super) fn trim_slashes(path: &str) -> String {
    format!("/{}", path.trim_matches('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn within_compares_whole_names() {
        for (path, directory, rest) in [
            ("/a/b/c", "/a", Some("/b/c")),
            ("/a/a/", "/a/", Some("/a")),
            ("/a", "/a/", Some("")),
            ("/a", "/", Some("/a")),
            ("/", "/", Some("")),
            ("/a//b/c", "/a/./b", Some("/c")),
            ("/ab", "/a", None),
            ("/a", "/a/b", None),
            ("a", "/", None),
        ] {
            assert_eq!(within(path, directory), rest, "{path} in {directory}");
        }
    }

    #[test]
    fn the_root_is_its_own_parent() {
        assert_eq!(parent_and_name("/a/b/"), ("/a", "b"));
        assert_eq!(parent_and_name("/a"), ("/", "a"));
        assert_eq!(parent_and_name("/"), ("/", ""));
        assert_eq!(parent_and_name("a"), ("/", ""));
        assert_eq!(ancestors("/a/b"), ["/a/b", "/a", "/"]);
    }

    #[test]
    fn hashed_paths_keep_their_inner_spelling() {
        assert_eq!(trim_slashes("//a//./b/"), "/a//./b");
    }
}
