//! Durations as Go spells them, and in days.

use anyhow::Result;
use std::time::Duration;

const UNITS: [(&str, f64); 9] = [
    ("ns", 1e-9),
    ("us", 1e-6),
    ("µs", 1e-6),
    ("μs", 1e-6),
    ("ms", 1e-3),
    ("s", 1.0),
    ("m", 60.0),
    ("h", 3600.0),
    ("d", 86_400.0),
];
/// Go's own limit, about 292 years.
const LONGEST_SECONDS: f64 = 9.2e9;

pub fn parse(text: &str) -> Result<Duration, String> {
    let bad = || format!("{text:?} is not a duration. Write it as in 90s, 1h30m or 90d. The largest unit is d.");
    let mut rest = text.trim().trim_start_matches('+');
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut seconds = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c)).ok_or_else(bad)?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit).ok_or_else(bad)?;
        seconds += number.parse::<f64>().map_err(|_| bad())? * scale;
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if seconds > LONGEST_SECONDS {
        return Err(format!("{text:?} is too long. The limit is 290 years."));
    }
    Ok(Duration::from_secs_f64(seconds))
}

pub fn parse_positive(text: &str) -> Result<Duration, String> {
    Some(parse(text)?).filter(|span| !span.is_zero()).ok_or_else(|| format!("{text:?} must be longer than zero."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_go_durations() {
        for (text, millis) in
            [("90s", 90_000), ("1h30m", 5_400_000), ("1.5s", 1500), (" 250ms ", 250), ("0", 0), ("1d1s", 86_401_000)]
        {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for bad in ["", "5", "1y", "-1s", "h", "1..2s", "1h30", "99999999999h", "1 h"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
