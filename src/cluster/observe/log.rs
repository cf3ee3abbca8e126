//! What a member's log says of its data.

/// In a fatal log line, these blame the data and not the settings.
const DAMAGE: [&str; 19] = [
    "freepages",
    "freelist",
    "page expected to be",
    "unexpected type/flags",
    "invalid page",
    "invalid meta pages",
    "already freed",
    "tocommit",
    "crc mismatch",
    "wal: ",
    "walpb",
    "snap: ",
    "snapshot",
    "bbolt",
    "database",
    "backend",
    "unexpected eof",
    "permanently removed",
    "already been bootstrapped",
];

/// Goes by the last run alone.
pub fn blames_data(log: &str) -> bool {
    let log = log.to_lowercase();
    let fatal = |line: &&str| {
        ["\"fatal\"", "\"panic\"", "panic: ", " c | ", "permanently removed"].iter().any(|mark| line.contains(mark))
    };
    log.lines().rfind(fatal).is_some_and(|line| {
        let line = line.split("\"stacktrace\"").next().unwrap_or(line);
        !["no space left", "permission denied", "read-only"].iter().any(|cause| line.contains(cause))
            && DAMAGE.iter().any(|sign| line.contains(sign))
    })
}

/// From the line that raft prints as it starts.
pub fn committed_at_start(line: &str) -> Option<u64> {
    line.split_once("newRaft ")?.1.split_once("commit: ")?.1.split(',').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commit_index_is_read_from_rafts_first_line() {
        let line = r#"{"msg":"newRaft 8e9e05c52164694d [peers: [], term: 2, commit: 41, applied: 0, lastindex: 42]"}"#;
        assert_eq!((committed_at_start(line), committed_at_start("commit: 3, ")), (Some(41), None));
    }

    #[test]
    fn only_a_death_by_data_counts_as_damage() {
        assert!(blames_data(r#"{"level":"panic","msg":"tocommit(9) is out of range [lastIndex(0)]"}"#));
        assert!(blames_data(r#"{"level":"fatal","msg":"failed to open database","error":"invalid database"}"#));
        assert!(blames_data("panic: freepages: failed to get all reachable pages\n\ngoroutine 9 [running]:"));
        assert!(!blames_data(
            r#"{"level":"fatal","msg":"discovery failed","error":"bind: address already in use","stacktrace":"backend"}"#
        ));
        assert!(!blames_data(r#"{"level":"fatal","msg":"failed to save snapshot","error":"no space left on device"}"#));
        assert!(!blames_data("flag provided but not defined: -snapshot"));
    }
}
