//! An incident's next steps, timeline, acknowledgements and export.

use std::time::Duration;

use dlq_warden::{
    model::{AlertKey, IncidentEvent, Severity},
    store::{Db, Store, incident_events, incidents, purge},
};
use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{ADMIN_TOKEN, MockWebhook, ServerProcess, http_client, wait_until, wait_until_some};

use crate::api::{
    assert_error_response,
    fixture::{OPERATOR_TOKEN, StoreFixture, VIEWER_TOKEN, build_config, build_letters, on_each_database},
};

const PAYMENTS_TOKEN: &str = "the-payments-token-0123456789";

/// Starts a server with three letters of `ORDER`. A critical incident calls `phone` at once, and `lead` after an hour.
fn start_server(mut store: StoreFixture, chat: &MockWebhook, phone: &MockWebhook) -> ServerProcess {
    let database = store.database_url.as_ref().map(|url| format!("database: '{url}'")).unwrap_or_default();
    let (chat_url, phone_url) = (chat.url("/"), phone.url("/"));
    let config = format!(
        "{database}
tokens:
  responder: {{role: operator, token: {OPERATOR_TOKEN}}}
  reader: {{role: viewer, token: {VIEWER_TOKEN}}}
  payments: {{role: operator, token: {PAYMENTS_TOKEN}, groups: [PAY_*]}}
defaults: {{resolve_after: 0s, alerts: {{stale: off, blind: off}}}}
channels:
  chat: {{type: webhook, url: '{chat_url}'}}
  phone: {{type: webhook, phone: true, url: '{phone_url}', budget: [{{max: 1000, per: 1s}}]}}
  lead: {{type: webhook, phone: true, url: '{phone_url}'}}
escalations: {{default: {{critical: [{{to: [chat, phone]}}, {{after: 1h, to: [lead]}}]}}}}"
    );
    store.builder = ServerProcess::builder(crate::BINARY, &build_config(&config));
    store.with_letters(build_letters("ORDER", 3)).start()
}

fn send_alert(warden: &ServerProcess, status: &str) {
    let labels = json!({"alertname": "Lag", "cluster": "default", "group": "ORDER", "severity": "critical"});
    warden.post(
        "alertmanager",
        json!({"alerts": [{"status": status, "labels": labels, "startsAt": "2027-01-01T00:00:00Z"}]}),
    );
}

/// Fires the alert `Lag`, and returns the id of its incident.
fn open_incident(warden: &ServerProcess) -> i64 {
    send_alert(warden, "firing");
    wait_until_some("the incident", || warden.get("incidents?group=ORDER")["incidents"][0]["id"].as_i64())
}

fn resolve_incident(warden: &ServerProcess, id: i64) {
    send_alert(warden, "resolved");
    wait_until("the resolution", || warden.get(&format!("incidents/{id}"))["resolved_at"].is_string());
}

fn wait_for_delivery_state(warden: &ServerProcess, id: i64, channel: &str, state: &str) {
    wait_until(&format!("a delivery to {channel} that is {state}"), || {
        let incident = warden.get(&format!("incidents/{id}"));
        incident["deliveries"].as_array().unwrap().iter().any(|it| it["channel"] == channel && it["state"] == state)
    });
}

fn list_values<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap()).collect()
}

fn fetch_text(warden: &ServerProcess, path: &str, language: &str) -> String {
    let request = http_client().get(warden.url(path)).bearer_auth(ADMIN_TOKEN);
    let response = request.header("cookie", format!("dlq_warden_language={language}")).send().unwrap();
    response.error_for_status().unwrap().text().unwrap()
}

#[track_caller]
fn assert_contains_all(text: &str, expected_parts: &[&str]) {
    for expected in expected_parts {
        assert!(text.contains(expected), "expected {expected:?} in {text}");
    }
}

on_each_database!(timeline_follows_an_incident_from_its_alert_to_its_export);

fn timeline_follows_an_incident_from_its_alert_to_its_export(store: StoreFixture) {
    let (chat, phone) = (MockWebhook::start(), MockWebhook::start());
    phone.set_response(503, "busy");
    let warden = &start_server(store, &chat, &phone);
    let id = open_incident(warden);
    let (path, id_text) = (format!("incidents/{id}"), id.to_string());
    let ack_path = format!("{path}/ack");
    wait_for_delivery_state(warden, id, "chat", "sent");
    let incident = warden.get(&path);
    assert_eq!(list_values(&incident["next_steps"], "channel"), ["lead", "chat", "phone"]);
    let parse_time = |value: &Value| value.as_str().unwrap().parse::<Timestamp>().unwrap().as_second();
    assert_eq!(parse_time(&incident["next_steps"][0]["at"]) - parse_time(&incident["started_at"]), 3600);
    assert_error_response(warden.build_request("DELETE", &ack_path), 409, "is not acknowledged");

    let first = warden.post(&ack_path, json!({"reason": "wrong incident"}));
    assert_eq!(first["suppressions"][0]["until"], first["acknowledged"]["until"]);
    let second =
        http_client().post(warden.url(&format!("/api/v1/{ack_path}"))).bearer_auth(OPERATOR_TOKEN).send().unwrap();
    assert_eq!(second.json::<Value>().unwrap()["acknowledged"], first["acknowledged"]);
    wait_for_delivery_state(warden, id, "phone", "withdrawn");
    for (token, expected_status) in [(VIEWER_TOKEN, 403), (PAYMENTS_TOKEN, 404)] {
        let request = http_client().delete(warden.url(&format!("/api/v1/{ack_path}"))).bearer_auth(token);
        assert_eq!(request.send().unwrap().status(), expected_status);
    }

    phone.set_response(200, "");
    let output = warden.run_cli(&["incidents", "unack", &id_text, "--reason", "my mistake"]).expect_success();
    assert_contains_all(&output, &["is critical and no longer acknowledged", "Critical alert to lead"]);
    assert_eq!(warden.get(&path)["next_steps"], incident["next_steps"]);
    wait_for_delivery_state(warden, id, "phone", "sent");
    assert_eq!(warden.get("audit?action=unacknowledge")["entries"][0]["reason"], "my mistake");

    assert_error_response(
        warden.build_request("POST", &format!("{path}/notes")).json(&json!({"note": " "})),
        400,
        "note",
    );
    warden.run_cli(&["incidents", "note", &id_text, "a | <b>bad</b>\n# release"]).expect_success();
    let job = warden.post("jobs", json!({"action": "discard", "filter": {"ids": [1, 2]}, "reason": "test orders"}));
    wait_until("the job", || warden.get(&format!("jobs/{}", job["id"]))["state"] == "done");
    let job = warden.post("jobs", json!({"action": "resend", "filter": {"cluster": "default", "ids": [3]}}));
    warden.delete(&format!("jobs/{}", job["id"]));
    resolve_incident(warden, id);
    assert_error_response(warden.build_request("DELETE", &ack_path), 409, "has resolved");

    let incident = warden.get(&path);
    let mut kinds = list_values(&incident["timeline"], "kind");
    assert_eq!(kinds.extract_if(.., |kind| *kind == "notification").count(), 3);
    assert_eq!(
        kinds.join(" "),
        "opened peak_backlog acknowledged acknowledgement_repeated acknowledgement_undone note \
         job_started job_ended job_started job_ended resolved"
    );
    assert_eq!((&incident["next_steps"], &incident["history_complete"]), (&json!([]), &json!(true)));
    let expected = [
        "The backlog peaked at 3",
        "responder also acknowledged",
        "to discard 2 letters",
        "test orders",
        "was cancelled: 0 of 1 recovered, 0 failed again",
    ];
    assert_contains_all(&warden.run_cli(&["incidents", "show", &id_text]).expect_success(), &expected);
    let page = fetch_text(warden, &format!("/{path}"), "en");
    assert_contains_all(&page, &expected);
    assert!(page.contains("&lt;b&gt;bad") && !page.contains("<b>bad"), "{page}");

    let markdown = warden.run_cli(&["incidents", "export", &id_text]).expect_success();
    assert_contains_all(&markdown, &expected);
    assert_contains_all(&markdown, &["- Peak backlog: 3\n", r"| a \| \<b\>bad\</b\> \# release |", "## Root cause"]);
    assert!(!markdown.contains("Time to acknowledge"), "an undone acknowledgement counts: {markdown}");
    let chinese = ["积压达到峰值 3 条", "严重告警发往 phone：已发送", "admin 撤销了确认"];
    assert_contains_all(&fetch_text(warden, &format!("/{path}"), "zh"), &chinese);
    assert_contains_all(&fetch_text(warden, &format!("/{path}/export?language=zh"), "en"), &chinese);
    let export = warden.run_cli(&["incidents", "export", &id_text, "--json", "--language", "zh"]).expect_json();
    assert_eq!((&export["peak_backlog"], &export["timeline"][1]["description"]), (&json!(3), &json!(chinese[0])));
    assert_error_response(warden.build_request("GET", &format!("{path}/export?format=pdf")), 400, "markdown");
}

on_each_database!(history_stays_true_after_silences_and_purges);

fn history_stays_true_after_silences_and_purges(store: StoreFixture) {
    let (database_url, webhook) = (store.database_url.clone(), MockWebhook::start());
    let mut warden = start_server(store, &webhook, &webhook);
    let notified_id = open_incident(&warden);
    wait_for_delivery_state(&warden, notified_id, "chat", "sent");
    wait_for_delivery_state(&warden, notified_id, "phone", "sent");
    resolve_incident(&warden, notified_id);
    let silence =
        warden.post("silences", json!({"matchers": {"group": "ORDER"}, "ends_at": "1h", "reason": "upgrade"}));
    let incident = warden.get(&format!("incidents/{notified_id}"));
    assert!(incident["silence"].is_null() && !list_values(&incident["timeline"], "kind").contains(&"suppressed"));

    let silenced_id = open_incident(&warden);
    let incident = warden.get(&format!("incidents/{silenced_id}"));
    assert_eq!((&incident["silence"], &incident["suppressions"][0]["reason"]), (&silence["id"], &json!("silence")));
    assert_eq!(incident["next_steps"][0]["at"], warden.get("silences")["silences"][0]["ends_at"]);
    let explanation = format!("Silence {} holds notifications until", silence["id"]);
    assert_contains_all(&fetch_text(&warden, "/incidents", "en"), &["Nobody has been notified", &explanation]);
    resolve_incident(&warden, silenced_id);
    warden.delete(&format!("silences/{}", silence["id"]));
    assert_contains_all(
        &fetch_text(&warden, &format!("/incidents/{silenced_id}"), "en"),
        &["Nobody was notified", &explanation],
    );

    wait_until("the resolution's delivery", || {
        warden.get(&format!("incidents/{notified_id}"))["deliveries"][2]["state"] == "sent"
    });
    warden.stop();
    let purge_deliveries = |db: &Db| purge::delete_deliveries(db, Timestamp::now() + Duration::from_hours(1));
    let write = async { Store::open(warden.data_dir(), database_url.as_deref()).await?.write(purge_deliveries).await };
    tokio::runtime::Runtime::new().unwrap().block_on(write).unwrap();
    warden.restart();
    let incidents = warden.get("incidents?state=resolved&group=ORDER")["incidents"].take();
    assert_eq!(json!([incidents[0]["history_complete"], incidents[1]["history_complete"]]), json!([true, false]));
    let list = fetch_text(&warden, "/incidents?state=resolved&group=ORDER", "en");
    assert_eq!(["Nobody", "No record of its notifications"].map(|text| list.matches(text).count()), [1, 1]);
    let page = fetch_text(&warden, &format!("/incidents/{notified_id}"), "en");
    assert!(page.contains("history is not kept") && !page.contains("Nobody"), "{page}");
}

#[test]
fn note_on_a_cluster_incident_is_withheld_from_a_scoped_caller() {
    let webhook = MockWebhook::start();
    let mut warden = start_server(StoreFixture::new(None), &webhook, &webhook);
    let insert_incident = |db: &Db| {
        let (key, now) = (AlertKey::new("RocketMQDLQBlind", &"default".into(), None), Timestamp::now());
        let mut incident = incidents::insert_incident(db, &key, Severity::Warning, now)?;
        incident.resolved_at = Some(now);
        incidents::update_incident(db, &incident)?;
        let note = IncidentEvent::Note { by: "responder".into(), note: Some("SHIP_PARCEL is down too".into()) };
        incident_events::record_event(db, incident.id, now, note).map(|()| incident.id)
    };
    warden.stop();
    let write = async { Store::open(warden.data_dir(), None).await?.write(insert_incident).await };
    let id = tokio::runtime::Runtime::new().unwrap().block_on(write).unwrap();
    warden.restart();
    for (token, is_shown) in [(VIEWER_TOKEN, true), (PAYMENTS_TOKEN, false)] {
        let response =
            http_client().get(warden.url(&format!("/api/v1/incidents/{id}/export"))).bearer_auth(token).send();
        let markdown = response.unwrap().text().unwrap();
        assert!(
            markdown.contains("responder added a note") && markdown.contains("SHIP_PARCEL") == is_shown,
            "{markdown}"
        );
    }
}
