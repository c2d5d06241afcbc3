//! A store that release 0.3.0 wrote opens whole, and nothing in it is announced twice.
//!
//! `0.3.0/` holds the store, its configuration, and that release's own API responses and export. The store has a letter
//! in each state, an edit, jobs, a silence, a queued notification, and incidents in mid-cooldown, one acknowledged.

use std::{fs, io, path::Path};

use flate2::read::GzDecoder;
use serde_json::{Map, Value, json};
use testbed::{MockWebhook, Postgres, ServerProcess, allocate_port, wait_until};

use crate::BINARY;
/// Half an hour after the store was written: its cooldowns, acknowledgement and silence are all still running.
const START_TIME: &str = "@2027-01-07 23:05:00";

#[test]
#[ignore = "needs libfaketime"]
fn a_0_3_0_store_opens_on_sqlite() {
    assert_store_opens(None);
}

#[test]
#[ignore = "needs libfaketime and PostgreSQL"]
fn a_0_3_0_store_opens_after_a_copy_to_postgres() {
    assert_store_opens(Some(&Postgres::shared().create_database()));
}

fn assert_store_opens(database_url: Option<&str>) {
    let (chat, standby) = (MockWebhook::start(), MockWebhook::start());
    let mut config = include_str!("0.3.0/dlq-warden.yml")
        .replace("{namesrv}", &format!("127.0.0.1:{}", allocate_port()))
        .replace("{chat}", &chat.url("/"))
        .replace("{standby}", &standby.url("/"));
    // Its `resending` letter is overdue, which a slow run would announce for the first time.
    config += "defaults: {alerts: {recovery_stalled: off}}\n";
    config.extend(database_url.map(|url| format!("database: {url}\n")));
    let builder = ServerProcess::builder(BINARY, &config);
    extract_store(&builder.working_directory().join("dlq-warden-data"));
    if let Some(url) = database_url {
        builder.run_cli(&["store", "copy", "--to", url]).expect_success();
    }
    let server = builder.fake_time(START_TIME).start();

    standby.wait_for_alert("firing", &[("group", "PAY_QUEUED")]);
    wait_until("the delivery to be recorded", || server.get("incidents/4")["deliveries"][0]["state"] == "sent");
    let mut responses: Map<String, Value> = serde_json::from_str(include_str!("0.3.0/responses.json")).unwrap();
    // The queued notification is the only thing that may have changed.
    responses["incidents?state=all"]["incidents"][0]["deliveries"] = json!([{"channel": "standby", "state": "sent"}]);
    for (path, expected) in &responses {
        assert_contains(&server.get(path), expected, path);
    }
    let export = String::from_utf8(server.get_bytes("letters/export?format=jsonl")).unwrap();
    assert_contains(&parse_json_lines(&export), &parse_json_lines(include_str!("0.3.0/export.jsonl")), "export");
    assert_eq!(server.get_bytes("letters/1/resends/1799361324404/body"), br#"{"amount":1999}"#);
    server.wait_for_backlog("SHIPPING", 3);
    let expected =
        json!({"died": 10, "recovered": 1, "discarded": 1, "handled": 1, "time_to_acknowledge": {"count": 1}});
    assert_contains(&server.get("report")["totals"], &expected, "report");

    // Notifications leave in order, so any repeated announcement arrives before this new one.
    let labels = json!({"alertname": "Sentinel", "group": "SENTINEL", "severity": "critical"});
    let alert = json!({"status": "firing", "labels": labels, "startsAt": "2027-01-07T23:05:00Z"});
    server.post("alertmanager", json!({"version": "4", "alerts": [alert]}));
    chat.wait_for_alert("firing", &[("group", "SENTINEL")]);
    assert_eq!((chat.find_alerts("firing", &[]).len(), chat.find_alerts("resolved", &[]).len()), (1, 0));
    assert_eq!(standby.received_requests().len(), 1);

    let mut timeline = server.delete("incidents/1/ack")["timeline"].as_array().unwrap().clone();
    timeline.retain(|entry| entry["kind"].as_str().unwrap().starts_with("acknowledge"));
    let expected =
        json!([{"kind": "acknowledged", "at": "2027-01-07T22:35:27.966Z"}, {"kind": "acknowledgement_undone"}]);
    assert_contains(&timeline.into(), &expected, "timeline");
}

fn extract_store(data_directory: &Path) {
    fs::create_dir(data_directory).unwrap();
    let mut file = fs::File::create(data_directory.join("store.sqlite")).unwrap();
    io::copy(&mut GzDecoder::new(&include_bytes!("0.3.0/store.sqlite.gz")[..]), &mut file).unwrap();
}

fn parse_json_lines(text: &str) -> Value {
    text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

/// Asserts that `actual` equals `expected`, except that its objects may have fields that a later release added.
fn assert_contains(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            for (name, value) in expected {
                let field = actual.get(name).unwrap_or_else(|| panic!("{path} has no field `{name}`"));
                assert_contains(field, value, &format!("{path}.{name}"));
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                assert_contains(actual, expected, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}
