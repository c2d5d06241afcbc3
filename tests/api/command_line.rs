//! The command line, against a running server.

use std::fs;

use testbed::ServerProcess;

use crate::api::{
    extract_letter_ids,
    fixture::{LetterFixture, build_config, build_letter, build_letters, start_server},
};

#[test]
fn control_characters_in_messages_are_escaped() {
    let key = "\x1b]0;title\x07\u{9b}2J\u{202e}订单";
    let warden = start_server(vec![LetterFixture { tag: Some("a\r\nb"), ..build_letter("G", key) }]);
    for arguments in [&["letters", "list"][..], &["letters", "show", "1"], &["letters", "list", "--json"]] {
        let stdout = warden.run_cli(arguments).expect_success();
        assert!(stdout.contains("订单") && !stdout.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}', '\r']), "{stdout}");
    }
    assert_eq!(warden.run_cli(&["letters", "list"]).expect_success().lines().count(), 2);
    assert_eq!(warden.run_cli(&["letters", "show", "1", "--json"]).expect_json()["keys"][0], key);
}

#[test]
fn groups_and_incidents_warn_of_an_unreachable_cluster() {
    let warden = start_server(Vec::new());
    testbed::wait_until("the warning", || warden.run_cli(&["groups"]).stderr.contains("groups may be missing"));
    assert!(warden.run_cli(&["incidents"]).stderr.contains("incidents may be missing"));
}

#[test]
fn lists_are_filtered_paginated_and_in_the_server_timezone() {
    let warden = start_server(build_letters("G", 5));
    let table =
        warden.run_cli(&["letters", "list", "-g", "G", "--since", "2026-03-01 08:02", "--limit", "3"]).expect_success();
    assert!(table.contains("2026-03-01 08:05:00+08:00") && table.contains("--cursor 3"), "{table}");
    assert_eq!(
        extract_letter_ids(
            &warden
                .run_cli(&["letters", "--json", "list", "--since", "2026-03-01 08:02", "--cursor", "3"])
                .expect_json()
        ),
        [2]
    );
    assert_eq!(
        extract_letter_ids(&warden.run_cli(&["letters", "list", "1,2", "4", "--json"]).expect_json()),
        [4, 2, 1]
    );
    assert_eq!(warden.run_cli(&["groups", "--json"]).expect_json()["groups"][0]["backlog"], 5);
}

#[test]
fn bulk_change_is_counted_and_requires_confirmation() {
    let warden = start_server(build_letters("G", 4500));
    assert!(warden.run_cli(&["letters", "discard", "--yes"]).expect_failure().contains("no letters selected"));
    assert!(warden.run_cli(&["letters", "discard", "-g", "", "--yes"]).expect_failure().contains("`group` is blank"));
    assert!(
        warden
            .run_cli(&["letters", "discard", "-g", "G", "--dry-run", "--yes"])
            .expect_success()
            .contains("4500 letters")
    );
    let unconfirmed = warden.run_cli(&["letters", "discard", "-g", "G"]).expect_failure();
    assert!(unconfirmed.contains("discard 4500 letters") && unconfirmed.contains("--yes"), "{unconfirmed}");
    assert!(warden.run_cli(&["letters", "reopen", "7", "--yes"]).expect_failure().contains("nothing to reopen"));
    assert!(warden.run_cli(&["jobs"]).expect_success().contains("no job yet"));

    assert_eq!(warden.run_cli(&["letters", "discard", "-g", "G", "--yes", "--json"]).expect_json()["done"], 4500);
    warden.run_cli(&["letters", "reopen", "7", "8", "--yes"]).expect_success();
    warden.wait_for_backlog("G", 2);
    assert!(warden.run_cli(&["jobs", "wait", "1"]).expect_success().contains("4500/4500"));
}

#[test]
fn bodies_and_exports_are_written_unchanged() {
    let body: Vec<u8> = (0..=255).collect();
    let warden = start_server(vec![LetterFixture { body: body.clone(), ..build_letter("G", "k") }]);
    assert_eq!(warden.build_command().args(["letters", "body", "1"]).output().unwrap().stdout, body);
    for (file, format) in [("out.CSV", "csv"), ("out.jsonl", "jsonl")] {
        warden.run_cli(&["letters", "export", "--key", "k", "-o", file]).expect_success();
        assert_eq!(
            fs::read(warden.working_directory().join(file)).unwrap(),
            warden.get_bytes(&format!("letters/export?format={format}"))
        );
    }
    assert!(
        warden
            .run_cli(&["letters", "export", "--state", "dead", "-o", "out.jsonl"])
            .expect_failure()
            .contains("not a state")
    );
    assert!(!fs::read(warden.working_directory().join("out.jsonl")).unwrap().is_empty());
}

#[test]
fn missing_server_error_includes_a_hint() {
    let builder = ServerProcess::builder(crate::BINARY, &build_config(""));
    assert!(builder.run_cli(&["groups"]).expect_failure().contains("start `dlq-warden serve`"));
    for shell in ["bash", "zsh", "fish"] {
        assert!(builder.run_cli(&["completions", shell]).expect_success().contains("message-id"));
    }
}
