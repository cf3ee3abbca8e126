//! Sizes as people write them.

use bytesize::ByteSize;

/// In bytes. `2G` is 2 GiB, as for Docker and systemd, and `2GB` is 2,000,000,000.
pub fn parse(text: &str) -> Result<i64, String> {
    let text = text.trim();
    let binary = if text.to_uppercase().ends_with(['K', 'M', 'G', 'T']) { "iB" } else { "" };
    let size = format!("{text}{binary}").parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    size.ok_or_else(|| format!("{text:?} is not a size. Write it as in 512MB, 8GiB, or a number of bytes."))
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_the_usual_spellings() {
        for (text, bytes) in [
            ("2GiB", 2 << 30),
            ("2G", 2 << 30),
            ("2g", 2 << 30),
            ("2Gi", 2 << 30),
            (" 512 MB ", 512_000_000),
            ("1.5 GiB", 3 << 29),
            ("4096", 4096),
        ] {
            assert_eq!(super::parse(text), Ok(bytes), "{text}");
        }
        for bad in ["", "G", "-1G", "2 apples", "1,5G", "99999999999999999999 TiB"] {
            assert!(super::parse(bad).is_err(), "{bad}");
        }
    }
}
