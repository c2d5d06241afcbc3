//! The audit log: its entries about reads, its filters, and its retention.

use dlq_warden::{
    model::{AuditCategory, AuditEntry, GroupId},
    store::{audit, rename},
};
use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{ServerProcess, http_client, wait_until_equal};

use crate::api::{
    assert_error_response,
    fixture::{StoreFixture, VIEWER_TOKEN, build_letters, on_each_database, start_server},
};

on_each_database!(each_read_has_one_entry);
on_each_database!(entries_are_filtered_and_outlast_reads);

/// Returns the actor, the action and the detail of each entry of `query`, oldest first.
fn list_entries(warden: &ServerProcess, query: &str) -> Vec<String> {
    let format_entry =
        |entry: &Value| ["actor", "action", "detail"].map(|name| entry[name].as_str().unwrap()).join(" ");
    warden.get(&format!("audit?{query}"))["entries"].as_array().unwrap().iter().rev().map(format_entry).collect()
}

fn each_read_has_one_entry(store: StoreFixture) {
    let warden = store.with_letters(build_letters("PAY", 3)).with_letters(build_letters("SHIP", 2)).start();
    let read_as_viewer = |path: &str| {
        let response = http_client().get(warden.url(path)).bearer_auth(VIEWER_TOKEN).send().unwrap();
        response.error_for_status().unwrap().bytes().unwrap()
    };
    for path in ["letters", "letters/1", "letters/counts", "letters?key=k1"] {
        read_as_viewer(path);
    }
    assert_eq!(list_entries(&warden, ""), [] as [&str; 0]);

    let paths = ["letters/1/body", "letters/4/record", "letters/export?format=csv", "letters/export?group=PAY&key=k2"];
    paths.into_iter().for_each(|path| drop(read_as_viewer(path)));
    for cursor in [6, 4, 2] {
        read_as_viewer(&format!("letters?field=amount&limit=2&cursor={cursor}"));
    }
    warden.post(
        "jobs",
        json!({"action": "resend", "filter": {"group": "SHIP"}, "transform": ".body.a = 1", "dry_run": true}),
    );
    ["letters?group=PAY&contains=k", "letters/counts?group=PAY&contains=k"]
        .into_iter()
        .for_each(|path| drop(read_as_viewer(path)));
    let expected = [
        "reader download body of letter 1",
        "reader download record of letter 4",
        "reader export 5 letters as csv",
        "reader export 1 letter as jsonl, key=k2",
        "reader view field amount of a list",
        "admin view dry run of transform `.body.a = 1`",
        "reader view search, contains=k",
    ];
    assert_eq!(list_entries(&warden, ""), expected);
    assert_eq!(list_entries(&warden, "group=PAY"), [0, 2, 3, 4, 6].map(|index| expected[index]));
    assert_eq!(list_entries(&warden, "group=SHIP"), [1, 2, 4, 5].map(|index| expected[index]));
}

#[test]
fn job_and_silence_are_listed_under_each_of_their_groups() {
    let warden =
        start_server([build_letters("PAY_A", 1), build_letters("PAY_B", 1), build_letters("SHIP", 1)].concat());
    wait_until_equal("groups", Some(3), || warden.get("groups")["groups"].as_array().map(Vec::len));
    // First, because a group without a backlog or a queue is no longer monitored.
    warden.post("silences", json!({"matchers": {"group": "PAY_*"}, "ends_at": "1h", "reason": "release"}));
    warden.post("jobs", json!({"action": "discard", "filter": {"group": "PAY_*"}}));
    for (group, expected_count) in [("PAY_A", 2), ("PAY_B", 2), ("PAY_*", 2), ("SHIP", 0)] {
        assert_eq!(list_entries(&warden, &format!("group={group}")).len(), expected_count, "{group}");
    }
}

#[test]
fn read_goes_on_without_its_entry_if_access_is_not_restricted() {
    let warden = start_server(build_letters("PAY", 1));
    warden.set_file_writes_failing(true);
    assert_eq!(warden.get_bytes("letters/1/body"), b"{}");
}

#[test]
fn read_is_refused_if_its_entry_cannot_be_written() {
    let mut warden = start_server(build_letters("PAY", 1));
    warden.write_config(&crate::api::fixture::build_config("defaults: {redact: {fields: [cardNo]}}"));
    warden.restart();
    warden.set_file_writes_failing(true);
    for path in ["letters/1/body", "letters/1/record", "letters/export", "letters?field=a"] {
        assert_error_response(warden.build_request("GET", path), 503, "its audit entry cannot be written");
    }
    warden.set_file_writes_failing(false);
    wait_until_equal("the list's status", 200, || {
        warden.build_request("GET", "letters?field=a").send().unwrap().status().as_u16()
    });
    assert_eq!(list_entries(&warden, ""), ["admin view field a of a list"]);
}

fn entries_are_filtered_and_outlast_reads(store: StoreFixture) {
    let store = store.write_store(|db| {
        let many_groups = Vec::from_iter((0..50).map(|index| GroupId::new("old", format!("G{index}"))));
        let entries = [
            ("responder", "discard"),
            ("reader", "view"),
            ("reader", "view"),
            ("reader", "export"),
            ("responder", "view"),
        ];
        for (day, (actor, action)) in (1..).zip(entries) {
            let entry = AuditEntry {
                at: format!("2026-03-0{day}T12:00:00+08:00").parse()?,
                actor: actor.into(),
                action: action.into(),
                detail: dlq_warden::model::Text::verbatim(format!("on day {day}")),
                groups: many_groups[..if day % 3 == 1 { 50 } else { 0 }].into(),
                ..AuditEntry::default()
            };
            audit::insert_entry(db, &entry)?;
        }
        rename::rename_cluster(db, "old", "default", Timestamp::now())?;
        let subjects = audit::MatchedSubjects::default().refresh(db, true, |cluster, _| cluster == "old")?;
        assert_eq!(audit::find_entries_about_others(db, &[1, 2], &subjects)?, [1].into());
        audit::truncate_entries(db, AuditCategory::Read, 3)
    });
    let warden = store.start();
    for (query, expected_days) in [
        ("", "1345"),
        ("actor=reader", "34"),
        ("action=Export,discard", "14"),
        ("action=read&actor=responder", "5"),
        ("action=change&group=", "1"),
        ("since=2026-03-03&until=2026-03-05", "34"),
        ("group=G7", "14"),
        ("group=G1*&actor=reader", "4"),
        ("group=G*&limit=1", "4"),
        ("group=G*&cursor=4", "1"),
    ] {
        let days = String::from_iter(list_entries(&warden, query).iter().filter_map(|entry| entry.chars().last()));
        assert_eq!(days, expected_days, "{query}");
    }
    let output =
        warden.run_cli(&["audit", "--actor", "reader", "--action", "export", "--since", "2026-03-02"]).expect_success();
    assert!(output.contains("on day 4") && !output.contains("on day 3"), "{output}");
    assert_error_response(warden.build_request("GET", "audit?action=exprot"), 400, "`exprot` is not an action");
    assert_error_response(warden.build_request("GET", "audit?since=1h&until=2h"), 400, "must be earlier");
}
