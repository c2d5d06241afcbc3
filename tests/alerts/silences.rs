//! Creating, matching, expiring and removing silences.

use serde_json::json;

use crate::alerts::{Fixture, count_firing_alerts};

#[test]
fn silence_suppresses_matching_incidents_across_a_restart_until_removed() {
    let mut fixture = Fixture::start("");
    let add_arguments = ["silences", "add", "Group=ORDER_*", "severity=Warning", "--for", "2h", "--reason", "发版"];
    let id = fixture.server.run_cli(&[&add_arguments[..], &["--json"]].concat()).expect_json()["id"].clone();
    fixture.server.restart();
    fixture.send_alert("firing", "Lag", "ORDER_A", "warning");
    fixture.send_alert("firing", "Lag", "ORDER_B", "critical");
    fixture.send_alert("firing", "Lag", "PAY", "warning");
    fixture.chat.wait_for_alert("firing", &[("group", "PAY")]);
    assert_eq!((count_firing_alerts(&fixture.chat, "ORDER_A"), count_firing_alerts(&fixture.chat, "ORDER_B")), (0, 1));
    assert_eq!(fixture.wait_for_incident("ORDER_A")["silence"], id);
    let list_output = fixture.server.run_cli(&["silences", "list"]).expect_success();
    assert!(
        ["group=ORDER_* severity=warning", "admin", "发版"].iter().all(|part| list_output.contains(part)),
        "{list_output}"
    );

    fixture.server.run_cli(&["silences", "remove", &id.to_string()]).expect_success();
    fixture.chat.wait_for_alert("firing", &[("group", "ORDER_A")]);
    assert!(fixture.server.get("audit").to_string().contains("unsilence"));
}

#[test]
fn silence_expires() {
    let fixture = Fixture::start("");
    fixture.server.post("silences", json!({"matchers": {"alertname": "Lag"}, "ends_at": "3s", "reason": "a deploy"}));
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    fixture.chat.wait_for_alert("firing", &[("group", "ORDER")]);
    assert_eq!(fixture.server.get("silences"), json!({"silences": []}));
}

#[test]
fn invalid_silence_is_rejected() {
    let fixture = Fixture::start("");
    let add_invalid_silence = |matcher, until| {
        fixture.server.run_cli(&["silences", "add", matcher, "--until", until, "--reason", "x"]).expect_failure()
    };
    assert!(add_invalid_silence("group=~ORDER.*", "1h").contains("a label and a glob"));
    assert!(add_invalid_silence("group=[", "1h").contains("glob"));
    assert!(add_invalid_silence("group=A", "2020-01-01").contains("must be in the future"));
    let matches_everything = json!({"matchers": {}, "ends_at": "1h", "reason": "x"});
    assert_eq!(
        fixture.server.build_request("POST", "silences").json(&matches_everything).send().unwrap().status(),
        400
    );
    assert_eq!(fixture.server.get("silences"), json!({"silences": []}));
}
