//! Alerts that arrive through `POST alertmanager`.

use serde_json::json;
use testbed::{http_client, wait_until_equal};

use crate::alerts::{Fixture, count_firing_alerts};

#[test]
fn each_alert_has_its_own_status_and_repeats_are_not_forwarded() {
    let fixture = Fixture::start("defaults: {resolve_after: 0s}");
    let build_alert = |status, instance| {
        json!({
            "status": status, "labels": {"alertname": "DiskFull", "instance": instance, "group": "DB"},
            "annotations": {"summary": "The disk is full."}, "startsAt": "2027-01-01T08:00:00.123456789+08:00",
            "endsAt": "0001-01-01T00:00:00Z", "generatorURL": "", "fingerprint": "0123456789abcdef",
        })
    };
    let send_alerts =
        |alerts| fixture.server.post("alertmanager", json!({"status": "firing", "routeLabels": {}, "alerts": alerts}));
    send_alerts([build_alert("firing", "db1"), build_alert("firing", "db2")]);
    let forwarded = fixture.chat.wait_for_alert("firing", &[("instance", "db1"), ("severity", "warning")]);
    assert_eq!(forwarded["annotations"]["summary"].as_str().map(|text| text.contains("The disk is full.")), Some(true));
    assert_eq!(
        fixture.chat.received_requests()[0].alerts().len(),
        2,
        "incidents that are due together share one message"
    );

    send_alerts([build_alert("resolved", "db1"), build_alert("firing", "db2")]);
    fixture.chat.wait_for_alert("resolved", &[("instance", "db1")]);
    assert_eq!(count_firing_alerts(&fixture.chat, "DB"), 2);
    assert_eq!(fixture.wait_for_incident("DB")["labels"], json!({"instance": "db2"}));
}

#[test]
fn late_resolution_of_an_earlier_firing_is_ignored() {
    let fixture = Fixture::start("defaults: {resolve_after: 0s}");
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    let earlier = json!({"status": "resolved", "labels": {"alertname": "Lag", "group": "ORDER"}, "startsAt": "2026-01-01T00:00:00Z"});
    fixture.server.post("alertmanager", json!({"alerts": [earlier]}));
    fixture.flush_channel(&fixture.chat);
    assert_eq!(fixture.server.get("incidents?group=ORDER")["incidents"][0]["alertname"], "Lag");
}

#[test]
fn webhook_requires_a_token_and_keeps_valid_alerts_beside_an_invalid_one() {
    let fixture = Fixture::start("");
    let alerts =
        json!({"alerts": [{"status": "firing", "labels": {}}, {"status": "firing", "labels": {"alertname": "Lag"}}]});
    assert_eq!(http_client().post(fixture.server.url("alertmanager")).json(&alerts).send().unwrap().status(), 401);
    let response = fixture.server.build_request("POST", "alertmanager").json(&alerts).send().unwrap();
    assert_eq!(response.status(), 400);
    assert!(response.text().unwrap().contains("needs the label `alertname`"));
    wait_until_equal("the valid alert", 1, || fixture.chat.find_alerts("firing", &[("alertname", "Lag")]).len());
}

#[test]
fn usual_spellings_of_severity_and_text_are_understood() {
    let fixture = Fixture::start("");
    let cases = [
        ("severity", "emergency", "message", "critical"),
        ("severity", "SEV-1", "Description", "critical"),
        ("Severity", "紧急", "msg", "critical"),
        ("priority", "P0", "title", "critical"),
        ("severity", "info", "details", "warning"),
    ];
    let alerts = cases.map(|(label, value, annotation, _)| {
        let labels = json!({"alertname": "Lag", "group": value, label: value});
        json!({"status": "firing", "labels": labels, "annotations": {"description": "", annotation: "The disk is full."}})
    });
    fixture.server.post("alertmanager", json!({"alerts": alerts}));
    for (_, group, annotation, severity) in cases {
        let alert = fixture.chat.wait_for_alert("firing", &[("group", group), ("severity", severity)]);
        let rendered = &alert["annotations"][if annotation == "title" { "summary" } else { "description" }];
        assert!(rendered.as_str().unwrap().contains("The disk is full."), "{alert}");
    }
    fixture.phone.wait_for_alert("firing", &[("alertname", "Lag")]);
}

#[test]
fn resolution_does_not_hide_a_firing_alert_with_another_spelling_of_its_severity() {
    let fixture = Fixture::start("");
    let alerts = [("firing", "critical"), ("resolved", "emergency")]
        .map(|(status, severity)| json!({"status": status, "labels": {"alertname": "Lag", "severity": severity}}));
    fixture.server.post("alertmanager", json!({"alerts": alerts}));
    fixture.phone.wait_for_alert("firing", &[("alertname", "Lag")]);
}
