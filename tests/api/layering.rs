//! Checks that the web layer reaches the store and the groups only through `service`, which is always given the caller.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

/// Returns the Rust files at or below `path`.
pub fn list_rust_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| list_rust_files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// The module and the field `store`, and the ways to groups and clusters that apply no scope.
const FORBIDDEN_IDENTIFIERS: [&str; 7] =
    ["store", "alert_store", "snapshot", "snapshots", "find_cluster", "resolve_policy", "defaults"];
const FORBIDDEN_FIELDS: [&str; 5] =
    ["app.clusters", "config.clusters", "config().clusters", "config.groups", "config().groups"];

/// The use cases that take no caller: they show no group, or a signed link or a provider's credential authorizes them.
const USE_CASES_WITHOUT_CALLER: [&str; 6] = [
    "check_readiness",
    "get_installation_id",
    "wait_for_fresh_snapshots",
    "list_incidents_for_link",
    "acknowledge_by_link",
    "receive_call_callback",
];

fn bypasses_service(line: &str) -> bool {
    // Splitting at quotes puts the code at the even indexes, and string literals at the odd ones.
    let code = Vec::from_iter(line.split('"').step_by(2)).join(" ");
    let mut identifiers = code.split(|c: char| !c.is_alphanumeric() && c != '_');
    !line.trim_start().starts_with("//")
        && (identifiers.any(|identifier| FORBIDDEN_IDENTIFIERS.contains(&identifier))
            || FORBIDDEN_FIELDS.iter().any(|field| code.contains(field)))
}

#[test]
fn web_layer_accesses_neither_the_store_nor_the_groups() {
    for line in
        ["app.store.read(load)", "use crate::api::{model, store};", "app.snapshots()", "page.app.clusters.len()"]
    {
        assert!(bypasses_service(line), "{line}");
    }
    let files = list_rust_files(Path::new("src/web"));
    assert!(!files.is_empty());
    for file in files {
        for line in fs::read_to_string(&file).unwrap().lines() {
            assert!(!bypasses_service(line), "{} must call `service` instead: {line}", file.display());
        }
    }
}

/// Each function that returns a letter's contents as they are stored, with the files of `service` that may call it.
const CONTENT_READERS: [(&str, &[&str]); 13] = [
    ("load_records", &["contents.rs"]),
    ("load_records_by_id", &[]),
    ("find_failures", &["contents.rs"]),
    // `destination.rs` uses only the topics, and returns none.
    ("list_letter_counts", &["contents.rs", "destination.rs"]),
    ("edits::load_edit", &["contents.rs"]),
    ("load_last_edits", &[]),
    ("visit_edits", &[]),
    // These return nothing of the record but its route and its traces.
    ("get_record", &["letters.rs"]),
    ("load_record", &["letters.rs", "routes.rs", "deliveries.rs"]),
    ("load_last_edit", &["resend.rs", "routes.rs"]),
    // A transform is refused on redacted letters, and its failures are hidden.
    ("load_edited_records", &["transform.rs"]),
    ("list_failures", &["jobs.rs"]),
    ("Redaction::disabled", &["redaction.rs"]),
];

#[test]
fn use_cases_read_contents_only_through_the_redactor() {
    for (function, allowed_files) in CONTENT_READERS {
        let calls_function = |file: &PathBuf| fs::read_to_string(file).unwrap().contains(&format!("{function}("));
        let callers = list_rust_files(Path::new("src/service")).into_iter().filter(calls_function);
        let mut names = Vec::from_iter(callers.map(|file| file.file_name().unwrap().to_str().unwrap().to_owned()));
        names.sort_by_key(|name| allowed_files.iter().position(|allowed| allowed == name));
        assert_eq!(names, allowed_files, "call `service::contents` in place of `{function}`");
    }
}

#[test]
fn every_use_case_takes_the_caller() {
    let signature = Regex::new(r"(?m)^pub (?:async )?fn (\w+)(?:<[^>]*>)?\(([^{]*AppState[^{]*)\{").unwrap();
    // With a leading underscore, the parameter could be unused.
    let caller = Regex::new(r"\b[a-z]\w*: &(Actor|Operator|Reporter)\b").unwrap();
    let mut use_case_count = 0;
    for file in list_rust_files(Path::new("src/service")) {
        for (_, [name, parameters]) in
            signature.captures_iter(&fs::read_to_string(&file).unwrap()).map(|it| it.extract())
        {
            let has_caller = caller.is_match(parameters) || USE_CASES_WITHOUT_CALLER.contains(&name);
            assert!(has_caller, "`{name}` in {} must take and use an Actor, Operator or Reporter", file.display());
            use_case_count += 1;
        }
    }
    assert!(use_case_count > 40, "only {use_case_count} use cases were found");
}
