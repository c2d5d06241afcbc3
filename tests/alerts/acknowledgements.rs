//! Acknowledging incidents through the API, the command line and the signed link.

use serde_json::{Value, json};
use testbed::{http_client, wait_until};

use crate::alerts::{Fixture, build_escalation_config, count_firing_alerts};

fn wait_for_ack_url(fixture: &Fixture, group: &str) -> String {
    fixture.chat.wait_for_alert("firing", &[("group", group)])["annotations"]["ack_url"].as_str().unwrap().into()
}

fn fetch_page(link: &str) -> (u16, String) {
    let page = http_client().get(link).send().unwrap();
    (page.status().as_u16(), page.text().unwrap())
}

#[test]
fn acknowledgement_stops_escalation_and_is_audited() {
    let fixture = Fixture::start(&build_escalation_config("10s"));
    fixture.send_alert("firing", "Lag", "ORDER", "critical");
    let id = fixture.wait_for_incident("ORDER")["id"].to_string();
    let output = fixture.server.run_cli(&["incidents", "ack", &id, "--reason", "on it"]).expect_success();
    assert!(output.starts_with(&format!("Incident {id} is acknowledged by admin until")), "{output}");
    fixture.flush_channel(&fixture.lead);
    assert_eq!(count_firing_alerts(&fixture.lead, "ORDER"), 0);

    assert!(
        fixture.server.run_cli(&["incidents", "--group", "ORDER"]).expect_success().contains("acknowledged by admin")
    );
    assert!(fixture.server.run_cli(&["incidents", "show", &id]).expect_success().contains("chat"));
    assert_eq!(
        fixture.server.run_cli(&["incidents", "list", "--json"]).expect_json()["incidents"][1]["group"],
        "ORDER"
    );
    let audit = fixture.server.get("audit").to_string();
    assert!(audit.contains("acknowledge") && audit.contains("on it"), "{audit}");
    assert!(fixture.server.run_cli(&["incidents", "ack", "999"]).expect_failure().contains("incident 999 not found"));
}

#[test]
fn severity_increase_overrides_acknowledgement_and_resolved_incident_rejects_one() {
    let fixture = Fixture::start("defaults: {resolve_after: 0s}");
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    let ack_path = format!("incidents/{}/ack", fixture.wait_for_incident("ORDER")["id"]);
    fixture.server.post(&ack_path, json!({}));
    fixture.send_alert("firing", "Lag", "ORDER", "critical");
    fixture.phone.wait_for_alert("firing", &[("group", "ORDER"), ("severity", "critical")]);
    assert_eq!(fixture.wait_for_incident("ORDER")["acknowledged"], Value::Null);

    fixture.send_alert("resolved", "Lag", "ORDER", "critical");
    fixture.send_alert("resolved", "Lag", "ORDER", "warning");
    fixture.chat.wait_for_alert("resolved", &[("group", "ORDER"), ("severity", "critical")]);
    assert_eq!(fixture.server.build_request("POST", &ack_path).send().unwrap().status(), 409);
    assert_eq!(fixture.server.get("incidents?state=resolved")["incidents"][0]["group"], "ORDER");
    fixture.flush_channel(&fixture.phone);
    assert_eq!(fixture.phone.find_alerts("resolved", &[]), [] as [Value; 0]);
}

#[test]
fn acknowledgement_withdraws_queued_calls() {
    let fixture = Fixture::start("");
    fixture.phone.set_response(503, "busy");
    fixture.send_alert("firing", "Lag", "ORDER", "critical");
    fixture.phone.wait_for_requests(1);
    fixture.server.post(&format!("incidents/{}/ack", fixture.wait_for_incident("ORDER")["id"]), json!({}));
    wait_until("the call to be withdrawn", || {
        fixture.wait_for_incident("ORDER")["deliveries"].to_string().contains("withdrawn")
    });
}

#[test]
fn ack_link_acknowledges_the_groups_incidents_only_on_post() {
    let mut fixture = Fixture::start("");
    for (alertname, group) in [("Lag", "ORDER"), ("<b>Slow</b>", "ORDER"), ("Lag", "OTHER")] {
        fixture.send_alert("firing", alertname, group, "critical");
    }
    let (link, _) = (wait_for_ack_url(&fixture, "ORDER"), wait_for_ack_url(&fixture, "OTHER"));
    fixture.server.restart();
    let (status, page) = fetch_page(&link);
    assert_eq!(status, 200);
    assert!(page.contains("<button") && page.contains("&lt;b&gt;Slow") && !page.contains("OTHER"), "{page}");
    assert_eq!(fixture.wait_for_incident("ORDER")["acknowledged"], Value::Null);

    let newest_seen = fixture.wait_for_incident("ORDER")["id"].to_string();
    assert!(page.contains(&format!(r#"name="newest_seen" value="{newest_seen}""#)), "{page}");
    fixture.send_alert("firing", "Unseen", "ORDER", "critical");
    fixture.chat.wait_for_alert("firing", &[("alertname", "Unseen")]);
    let response = http_client().post(&link).form(&[("newest_seen", &*newest_seen), ("name", "值班")]).send().unwrap();
    assert!(response.text().unwrap().contains("值班 (link)"));

    let incidents = fixture.server.get("incidents")["incidents"].as_array().unwrap().clone();
    let unacknowledged = incidents
        .iter()
        .filter(|incident| incident["acknowledged"].is_null())
        .map(|incident| (&incident["alertname"], &incident["group"]));
    assert_eq!(json!(unacknowledged.collect::<Vec<_>>()), json!([["Unseen", "ORDER"], ["Lag", "OTHER"]]));
}

#[test]
fn invalid_ack_link_shows_a_localized_error_and_changes_nothing() {
    let fixture = Fixture::start("language: zh");
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    let link = wait_for_ack_url(&fixture, "ORDER");
    assert!(fetch_page(&link).1.contains("确认"));
    let truncated_link = &link[..link.len() - 1];
    let (status, page) = fetch_page(truncated_link);
    assert!(status == 404 && page.contains("链接无效") && !page.contains("ORDER"), "{page}");
    assert_eq!(http_client().post(truncated_link).send().unwrap().status(), 404);
    assert_eq!(fixture.wait_for_incident("ORDER")["acknowledged"], Value::Null);
}
