//! Reads a member's log: why it exited, how far it has stopped, and which lines to show a person.

use crate::support::join;

/// Enough for the stacks that Go prints after a crash, which come after the line that matters.
pub const LINES_TO_READ: usize = 5000;
const MOST_LINES_SHOWN: usize = 6;

/// These mark the line with which etcd, or the Go runtime under it, ends the process.
const FATAL: [&str; 6] =
    ["\"level\":\"fatal\"", "\"level\":\"panic\"", "panic: ", "fatal error: ", "[signal SIG", " C | "];
const NOTABLE: [&str; 5] = ["\"warn\"", "\"error\"", " E | ", "flag provided", "invalid value"];

/// What bbolt, the WAL and raft say of files that they have read and found wrong, in etcd 3.4 to 3.7.
const CORRUPTION: [&str; 28] = [
    "freepages: failed",
    "page expected to be",
    "unexpected type/flags",
    "invalid page",
    "invalid freelist page",
    "invalid meta pages",
    "already freed",
    "invalid database",
    "checksum error",
    "file size too small",
    "snapshot file doesn't exist",
    "does not match with snapshot",
    "of the backend is missing",
    "crc mismatch",
    "max entry size limit exceeded",
    "unexpected eof",
    "unexpected block type",
    "wal: file",
    "wal: snapshot",
    "wal: slice bounds",
    "wal: conflicting metadata",
    "failed to repair wal",
    "proto:",
    "unmarshal should never fail",
    "cannot use none as id",
    "tocommit(",
    "state.commit",
    "already been bootstrapped",
];

/// With one of these, the cause may lie in the host or the network, whatever else the line says.
const ENVIRONMENT: [&str; 9] = [
    "no space left",
    "permission denied",
    "read-only",
    "too many open files",
    "cannot allocate memory",
    "input/output error",
    "cannot fetch cluster info",
    "tls: ",
    "x509: ",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CauseOfDeath {
    CorruptData,
    /// The data is that of a member which etcd has removed.
    RemovedFromCluster,
    /// A later minor version of etcd has written the data.
    DataOfNewerVersion,
}

/// From the log of one run. None unless the log proves one of the causes.
pub fn cause_of_death(log: &str) -> Option<CauseOfDeath> {
    let names_corruption = |line: &str| {
        let message = message_of(line).to_lowercase();
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
        has(&CORRUPTION) && !has(&ENVIRONMENT)
    };
    if ["invalid downgrade", "cluster cannot be downgraded"].iter().any(|words| log.contains(words)) {
        Some(CauseOfDeath::DataOfNewerVersion)
    } else if log.lines().filter(|line| is_fatal(line)).any(names_corruption) || crashed_in_bbolt(log) {
        Some(CauseOfDeath::CorruptData)
    } else {
        log.contains("permanently removed").then_some(CauseOfDeath::RemovedFromCluster)
    }
}

/// bbolt maps its file into memory, so a file that is cut off or overwritten crashes it with no message of its own.
fn crashed_in_bbolt(log: &str) -> bool {
    let is_crash = |line: &&str| line.starts_with("fatal error: fault") || line.starts_with("panic: runtime error");
    let stack = log.lines().skip_while(|line| !is_crash(line)).skip_while(|line| !line.starts_with("goroutine "));
    let of_go_itself = |line: &&str| ["\t", "runtime.", "panic("].iter().any(|start| line.starts_with(start));
    stack.skip(1).find(|line| !of_go_itself(line)).is_some_and(|function| function.contains("bbolt"))
}

fn is_fatal(line: &str) -> bool {
    FATAL.iter().any(|mark| line.contains(mark))
}

/// A JSON line without its time, paths and stack.
fn message_of(line: &str) -> String {
    match serde_json::from_str::<serde_json::Value>(line) {
        Ok(entry) => join(["level", "msg", "error"].iter().filter_map(|field| entry[field].as_str()), ": "),
        Err(_) => line.trim().to_owned(),
    }
}

/// The last few distinct lines that are likely to say what is wrong. Fatal lines are picked first.
pub fn excerpt(log: &str) -> String {
    let is_notable = |line: &str| NOTABLE.iter().any(|mark| line.contains(mark)) || line.starts_with("Error");
    let mut lines: Vec<(usize, &str)> = log.lines().enumerate().collect();
    if lines.iter().any(|(_, line)| is_fatal(line) || is_notable(line)) {
        lines.retain(|(_, line)| is_fatal(line) || is_notable(line));
    }
    lines.sort_by_key(|(number, line)| std::cmp::Reverse((is_fatal(line), *number)));
    let mut picked: Vec<(usize, String)> = vec![];
    for (number, message) in lines.into_iter().map(|(number, line)| (number, message_of(line))) {
        // Addresses make each crash's line about its signal differ from the last.
        let message = message.split(" code=0x").next().unwrap_or_default().to_owned();
        if !message.is_empty() && picked.len() < MOST_LINES_SHOWN && picked.iter().all(|(_, other)| *other != message) {
            picked.push((number, message));
        }
    }
    picked.sort();
    join(picked.iter().map(|(_, message)| format!("  {}", message.chars().take(300).collect::<String>())), "\n")
}

/// The setting that helps, if the log shows that etcd could not listen.
pub fn advice(log: &str) -> Option<&'static str> {
    if log.contains("bind: cannot assign requested address") {
        Some("The host does not have that address itself, as behind a cloud's NAT. Set listen_address = \"0.0.0.0\".")
    } else if log.contains("bind: address already in use") {
        Some("Another program has that port. Stop it, or change client_port, peer_port or metrics_port.")
    } else {
        None
    }
}

/// From the line that raft prints as it starts.
pub fn committed_at_start(line: &str) -> Option<u64> {
    line.split_once("newRaft ")?.1.split_once("commit: ")?.1.split(',').next()?.parse().ok()
}

/// Whether a member that is stopping has closed its clients' connections, its WAL and its database. etcd 3.4 says so only
/// with `logger = "zap"`.
pub fn has_closed_its_data(line: &str) -> bool {
    serde_json::from_str::<serde_json::Value>(line).is_ok_and(|entry| entry["msg"] == "stopping serving peer traffic")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fatal(message: &str, error: &str) -> String {
        serde_json::json!({ "level": "fatal", "msg": message, "error": error, "stacktrace": "invalid page" })
            .to_string()
    }

    fn crash_in(function: &str) -> String {
        let other_goroutines = "goroutine 7 [select]:\ngo.etcd.io/bbolt.(*DB).Batch()\n\tdb.go:1\n\n".repeat(100);
        format!(
            "unexpected fault address 0x7f\nfatal error: fault\n[signal SIGBUS: bus error code=0x2 addr=0x7f]\n\n\
             goroutine 9 [running]:\nruntime.throw()\n\tpanic.go:1\n{function}()\n\tpage.go:1\n\n{other_goroutines}"
        )
    }

    #[test]
    fn the_commit_index_is_read_from_rafts_first_line() {
        let line = r#"{"msg":"newRaft 8e9e05c52164694d [peers: [], term: 2, commit: 41, applied: 0, lastindex: 42]"}"#;
        assert_eq!((committed_at_start(line), committed_at_start("commit: 3, ")), (Some(41), None));
    }

    #[test]
    fn a_users_key_cannot_say_that_the_data_is_closed() {
        let line = r#"{"level":"info","msg":"stopping serving peer traffic","address":"10.0.0.1:2380"}"#;
        assert!(has_closed_its_data(&format!("{line}\n")));
        let slow_request = serde_json::json!({ "msg": "apply request took too long", "request": line });
        assert!(!has_closed_its_data(&slow_request.to_string()));
        assert!(!has_closed_its_data(&format!("W | etcdserver: read-only range request {line} took too long")));
    }

    #[test]
    fn corrupt_files_are_recognised() {
        for log in [
            r#"{"level":"panic","msg":"tocommit(9) is out of range [lastIndex(0)]"}"#.to_owned(),
            fatal("failed to open database", "invalid database"),
            fatal("discovery failed", "proto: Record: illegal tag 0 (wire type 0)"),
            fatal("discovery failed", "proto:\u{a0}cannot parse invalid wire-format data"),
            "panic: freepages: failed to get all reachable pages\n\ngoroutine 9 [running]:".into(),
            "panic: cannot use none as id".into(),
            crash_in("go.etcd.io/bbolt/internal/common.(*Page).FastCheck"),
        ] {
            assert_eq!(cause_of_death(&log), Some(CauseOfDeath::CorruptData), "{log}");
        }
    }

    #[test]
    fn other_deaths_do_not_blame_the_data() {
        for log in [
            fatal("discovery failed", "bind: address already in use"),
            fatal("failed to save snapshot", "no space left on device"),
            fatal("failed to open database", "cannot allocate memory"),
            fatal("failed to open database", "timeout"),
            fatal("failed to repair WAL", "input/output error"),
            "flag provided but not defined: -snapshot".into(),
            crash_in("net/http.(*conn).serve"),
        ] {
            assert_eq!(cause_of_death(&log), None, "{log}");
        }
    }

    #[test]
    fn the_excerpt_has_the_fatal_line_whatever_follows_it() {
        let warnings: String =
            (0..9).map(|count| format!("{{\"level\":\"warn\",\"msg\":\"number {count}\"}}\n")).collect();
        let shown = excerpt(&(crash_in("main.main") + &warnings));
        assert!(shown.starts_with("  fatal error: fault\n") && shown.ends_with("warn: number 8"), "{shown}");
    }
}
