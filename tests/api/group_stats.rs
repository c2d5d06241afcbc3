//! A group's backlog history and letter counts, in the API and on the group's page.

use std::time::Duration;

use dlq_warden::model::State;
use serde_json::{Value, json};

use crate::api::{
    assert_error_response,
    fixture::{LetterFixture, StoreFixture, build_letter, build_letters, on_each_database, start_server},
};

on_each_database!(history_starts_with_the_last_sample_before_since);
fn history_starts_with_the_last_sample_before_since(fixture: StoreFixture) {
    let samples = [(2880, 10), (180, 20), (120, 30), (30, 40)];
    let samples = samples.map(|(age_minutes, backlog)| (Duration::from_mins(age_minutes), backlog));
    let warden = fixture.with_letters(build_letters("G", 3)).with_samples("G", samples.into()).start();
    warden.wait_for_backlog("G", 3);
    let get_backlogs = |query: &str| -> Vec<u64> {
        let history = warden.get(&format!("groups/history?{query}"));
        let backlogs = history["samples"].as_array().unwrap().iter().map(|sample| sample["backlog"].as_u64().unwrap());
        // The server may already have sampled the current backlog.
        backlogs.filter(|backlog| *backlog != 3).collect()
    };
    assert_eq!(get_backlogs("group=G"), [30, 40]);
    assert_eq!(get_backlogs("group=G&since=150m"), [20, 30, 40]);
    assert_eq!(get_backlogs("group=%25DLQ%25G&cluster=default&since=7d"), [10, 20, 30, 40]);

    let history = warden.get("groups/history?group=G");
    assert_eq!(json!([history["cluster"], history["group"], history["backlog"]]), json!(["default", "G", 3]));
    assert_eq!([&history["samples"][0]["arrived"], &history["samples"][0]["preexisting"]], [60, 1]);
}

on_each_database!(letters_are_counted_by_state_topic_and_tag);
fn letters_are_counted_by_state_topic_and_tag(fixture: StoreFixture) {
    let warden = fixture
        .with_letters(build_letters("G", 3))
        .with_letters(vec![LetterFixture { tag: None, state: State::Manual, ..build_letter("G", "k") }; 2])
        .with_letters(vec![LetterFixture { topic: "refunds", state: State::Discarded, ..build_letter("G", "k") }; 6])
        .with_letters(build_letters("OTHER", 1))
        .start();
    let count = |value: Value, letters: u64| json!({"value": value, "letters": letters});

    let all = warden.get("groups/counts?group=G");
    let states = json!({"open": 3, "resending": 0, "manual": 2, "recovered": 0, "discarded": 6, "handled": 0});
    assert_eq!(all["states"], states);
    assert_eq!(all["topics"], json!([count(json!("refunds"), 6), count(json!("orders"), 5)]));
    assert_eq!(all["tags"], json!([count(json!("paid"), 9), count(Value::Null, 2)]));

    let backlog = warden.get("groups/counts?group=G&state=backlog");
    assert_eq!(backlog["states"], states);
    assert_eq!(backlog["topics"], json!([count(json!("orders"), 5)]));
    assert_eq!(backlog["tags"], json!([count(json!("paid"), 3), count(Value::Null, 2)]));

    let page = String::from_utf8(warden.get_bytes("/groups/default/G")).unwrap();
    for expected in [
        r#"All <span class="muted">11<"#,
        r#">orders</span> <b class="numeric">5<"#,
        r#">paid</span> <b class="numeric">3<"#,
    ] {
        assert!(page.contains(expected), "{expected} is not in {page}");
    }
}

#[test]
fn invalid_queries_return_the_cause() {
    let warden = start_server(build_letters("ORDERS", 1));
    for (path, status, expected_message) in [
        ("groups/history", 400, "missing field `group`"),
        ("groups/history?group=ORDER", 404, "did you mean `ORDERS`?"),
        ("groups/history?group=ORDERS&since=01/02/2027", 400, "year first"),
        ("groups/counts?group=ORDERS&cluster=prod", 404, "choose from default"),
        ("groups/counts?group=ORDERS&state=dead", 400, "`dead` is not a state"),
        ("groups/counts?group=ORDERS&tag=paid", 400, "unknown field `tag`"),
    ] {
        assert_error_response(warden.build_request("GET", path), status, expected_message);
    }
}
