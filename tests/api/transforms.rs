//! The dry run of a job's `transform`, and the transforms that are refused.

use std::{thread, time::Duration};

use serde_json::{Value, json};
use testbed::{wait_until, wait_until_some};

use crate::api::{
    assert_error_response,
    fixture::{LetterFixture, StoreFixture, build_letter, build_letters, on_each_database, start_server},
};

fn build_dry_run(transform: &str) -> Value {
    json!({"action": "resend", "filter": {}, "transform": transform, "dry_run": true})
}

on_each_database!(dry_run_counts_every_letter_and_shows_a_few);

fn dry_run_counts_every_letter_and_shows_a_few(store: StoreFixture) {
    let build_order = |index: usize| {
        let body = match index % 5 {
            0 => vec![0, 1],
            1 => br#"{"currency":"CNY"}"#.into(),
            _ => br#"{"currency":"RMB","price":19.90}"#.into(),
        };
        LetterFixture { body, is_corrupt: index == 1, ..build_letter("pay", format!("k{index}")) }
    };
    let warden = store.with_letters((1..=2500).map(build_order).collect()).start();

    let transform = warden.post("jobs", build_dry_run(r#".body.currency = "CNY""#))["transform"].take();
    assert_eq!(json!([transform["changed"], transform["unchanged"], transform["failed"]]), json!([1500, 499, 501]));
    let differences = json!([{"path": ".body.currency", "before": "\"RMB\"", "after": "\"CNY\""}]);
    let examples =
        [2499, 2498, 2497].map(|id| json!({"letter": id, "differences": differences, "difference_count": 1}));
    assert_eq!(transform["examples"], json!(examples));
    let [binary, corrupt] = &transform["failures"].as_array().unwrap()[..] else { panic!("{transform}") };
    assert_eq!(json!([binary["letter"], binary["letters"], corrupt["letter"]]), json!([2500, 500, 1]));
    assert!(corrupt["message"].as_str().unwrap().starts_with("the body is unreadable"));

    let transform = warden.post("jobs", build_dry_run("error(.keys[0])"))["transform"].take();
    assert_eq!((&transform["failed"], transform["failures"].as_array().unwrap().len()), (&json!(2500), 10));

    let mut request = build_dry_run(".body.price += 1");
    request["filter"] = json!({"where": r#".body.currency == "RMB""#});
    assert_eq!(warden.post("jobs", request)["transform"]["changed"], 1500);
    assert_eq!(warden.get("jobs")["jobs"], json!([]));
}

#[test]
fn invalid_transform_is_refused_at_creation() {
    let warden = start_server(build_letters("pay", 2));
    for (action, transform, expected) in [
        ("resend", json!(".body.a = 'x'"), "`transform` has a syntax error at line 1, column 11"),
        ("resend", json!("until(false; .)"), "`transform` "),
        ("resend", json!(".body = [range(1e10)]"), "`transform` "),
        ("resend", json!(" "), "must not be null or blank"),
        ("resend", json!(null), "must not be null or blank"),
        ("discard", json!("."), "`transform` applies only to a resend"),
    ] {
        let request = json!({"action": action, "filter": {}, "transform": transform});
        assert_error_response(warden.build_request("POST", "jobs").json(&request), 400, expected);
    }
    assert_eq!(warden.get("jobs")["jobs"], json!([]));
}

#[test]
fn dry_run_is_a_scan_that_ends_when_it_is_cancelled_or_its_request_is_dropped() {
    let warden = start_server(build_letters("pay", 20_000));
    // Each letter takes long enough for the test to interrupt the dry run.
    let build_request = || warden.build_request("POST", "jobs").json(&build_dry_run(".body.a = ([range(300)] | add)"));
    thread::scope(|scope| {
        let request = build_request();
        scope.spawn(|| assert_error_response(request, 409, "cancelled"));
        let scan = wait_until_some("the scan", || warden.get("scans")["scans"].get(0).cloned());
        assert_eq!(scan["total_count"], 20_000);
        warden.delete(&format!("scans/{}", scan["id"]));
    });

    assert!(build_request().timeout(Duration::from_secs(1)).send().unwrap_err().is_timeout());
    wait_until("the end of the scan", || {
        let scanned_count = warden.get("scans")["scans"][0]["scanned_count"].as_u64();
        assert!(scanned_count < Some(15_000), "the dry run went on without its request");
        scanned_count.is_none()
    });
}
