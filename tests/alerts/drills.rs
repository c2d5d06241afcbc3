//! Drills and their dry runs. The name server is unreachable, so none of this can depend on a cluster.

use std::thread;

use serde_json::{Value, json};
use testbed::{http_client, wait_until};

use crate::alerts::{
    Fixture,
    on_call::{ON_CALL_CONFIG, wait_for_recipients},
};

const DRILL_LABELS: [(&str, &str); 1] = [("alertname", "DLQWardenDrill")];

/// Returns the time, channel and recipients of each step of `plan`.
fn list_steps(plan: &Value) -> Vec<String> {
    let format_step =
        |step: &Value| format!("{} {} {}", step["at"], step["channel"], step["recipients"]).replace('"', "");
    plan["next_steps"].as_array().unwrap().iter().map(format_step).collect()
}

#[test]
fn dry_run_applies_the_rotation_overrides_and_silences_of_the_given_time() {
    let fixture = Fixture::start(ON_CALL_CONFIG);
    let preview = |at: &str| {
        let arguments = ["drill", "--group", "PAY_CARD", "--dry-run", "--at", at, "--json"];
        list_steps(&fixture.server.run_cli(&arguments).expect_json())
    };
    let (starts_at, ends_at) = ("2100-07-01 18:00", "2100-07-02 09:00");
    fixture.server.post(
        "overrides",
        json!({"schedule": "payments", "user": "tertiary", "starts_at": starts_at, "ends_at": ends_at}),
    );
    let expected = [
        "2100-07-01T21:00:00Z chat [tertiary]",
        "2100-07-01T21:00:00Z phone [tertiary]",
        "2100-07-01T21:00:01Z lead [tertiary]",
    ];
    assert_eq!(preview("2100-07-01 23:00"), expected);
    assert_eq!(preview("2120-01-01 23:00")[1], "2120-01-01T22:00:00Z phone [secondary]");

    let matchers = json!({"group": "PAY_*"});
    let silence =
        json!({"matchers": matchers, "starts_at": starts_at, "ends_at": "2100-07-02 10:00", "reason": "release"});
    fixture.server.post("silences", silence);
    assert_eq!(preview("2100-07-01 23:00")[1], "2100-07-02T08:00:00Z phone [primary]");
    let output = fixture.server.run_cli(&["drill", "-g", "PAY_CARD", "--dry-run", "--at", starts_at]).expect_success();
    assert!(output.contains("Silence 1 defers every step until 2100-07-02 10:00"), "{output}");

    assert_eq!(fixture.server.get("incidents?state=all")["incidents"], json!([]));
    assert!([&fixture.chat, &fixture.phone, &fixture.lead].iter().all(|it| it.received_requests().is_empty()));
}

#[test]
fn drill_escalates_until_acknowledged_and_leaves_real_incidents_and_metrics_alone() {
    let fixture = Fixture::start(ON_CALL_CONFIG);
    let server = &fixture.server;
    fixture.send_alert("firing", "Lag", "PAY_CARD", "warning");
    let real_path = format!("incidents/{}", fixture.wait_for_incident("PAY_CARD")["id"]);
    let get_sent_count =
        |channel| server.get_metric("rocketmq_dlq_notifications_total", &[("channel", channel), ("outcome", "sent")]);
    wait_until("the warning", || get_sent_count("chat") == Some(1.0));

    let output = thread::scope(|scope| {
        let command = scope.spawn(|| server.run_cli(&["drill", "--group", "PAY_CARD", "--timeout", "1h"]));
        let alert = fixture.lead.wait_for_alert("firing", &DRILL_LABELS);
        let annotations = &alert["annotations"];
        assert!(annotations["summary"].as_str().unwrap().starts_with("DRILL: RocketMQ"), "{alert}");
        assert!(annotations["description"].as_str().unwrap().contains("admin started this drill"), "{alert}");
        ["chat", "phone", "lead"].iter().for_each(|channel| fixture.wait_for_delivery("PAY_CARD", channel));
        assert!(server.run_cli(&["drill", "--group", "PAY_CARD"]).expect_failure().contains("is still running"));
        let ack_url = annotations["ack_url"].as_str().unwrap();
        http_client().post(ack_url).form(&[("name", "tertiary")]).send().unwrap().error_for_status().unwrap();
        command.join().unwrap().expect_success()
    });
    let has_row = |cells: [&str; 3]| output.lines().any(|line| cells.iter().all(|cell| line.contains(cell)));
    assert!(has_row(["phone", " primary ", "sent"]) && has_row(["lead", " tertiary ", "sent"]), "{output}");
    assert!(output.contains("Acknowledged by tertiary (link) after "), "{output}");
    fixture.chat.wait_for_alert("resolved", &DRILL_LABELS);
    assert_eq!(server.get(&real_path)["acknowledged"], Value::Null);
    assert_eq!(["chat", "phone", "lead"].map(get_sent_count), [1.0, 0.0, 0.0].map(Some));

    // Neither a second drill nor a real incident finds a cooldown.
    let second = server.post("drills", json!({"group": "PAY_CARD", "timeout": "1h"}));
    assert_eq!(wait_for_recipients(&fixture.phone, 2)[1][0]["name"], "primary");
    fixture.send_alert("firing", "Lag", "PAY_CARD", "critical");
    fixture.phone.wait_for_alert("firing", &[("alertname", "Lag")]);
    let report = server.delete(&format!("drills/{}", second["id"]));
    assert_eq!([&report["is_finished"], &report["has_reached_person"]], [true, false]);
    assert_eq!(server.build_request("DELETE", &real_path.replace("incidents", "drills")).send().unwrap().status(), 404);
}

#[test]
fn drill_that_reaches_nobody_fails_and_one_without_its_command_ends_by_itself() {
    let fixture = Fixture::start(ON_CALL_CONFIG);
    let run_drill =
        |arguments: &[&str]| fixture.server.run_cli(&[&["drill", "--group"], arguments].concat()).expect_failure();
    assert!(run_drill(&["PAY_CARD", "--timeout", "1s"]).contains("the drill reached nobody"));
    assert!(run_drill(&["PAY_CARD", "--timeout", "2d"]).contains("from 1s to 24h"));
    assert!(run_drill(&["PAY_CARD", "--cluster", "east"]).contains("not found"));
    assert!(run_drill(&["OTHER", "--severity", "warning"]).contains("has no step"));

    fixture.server.post("drills", json!({"group": "PAY_WALLET", "timeout": "1s"}));
    wait_until("the end of the drills", || fixture.server.get("incidents")["incidents"] == json!([]));
}
