//! Schedules and overrides, through the API and the command line.

use serde_json::{Value, json};
use testbed::{MockWebhook, http_client, wait_until_some};

use crate::alerts::Fixture;

const PAYMENTS_TOKEN: &str = "the-payments-token-0123456789";

/// The first shifts last for a century, so no rotation hands over during a test.
pub const ON_CALL_CONFIG: &str = "
timezone: Europe/Berlin
users:
  primary: {phone: 13800000000}
  secondary: {phone: 13800000001}
  tertiary: {phone: 13800000002}
  mail_only: {email: someone@example.com}
schedules:
  payments: {users: [primary, secondary], shift: 36500d, start: 2020-01-06 10:00}
  platform: {users: [tertiary], shift: 1w, start: 2020-01-06 10:00}
escalations:
  default:
    critical: [{to: [phone], schedule: platform}]
  payments:
    warning: [{to: [chat]}]
    critical: [{to: [chat, phone], schedule: payments}, {after: 1s, to: [lead], users: [tertiary]}]
groups: [{match: PAY_*, escalation: payments}]
";

/// Waits until `webhook` has received `count` requests, and returns the recipients of each.
pub fn wait_for_recipients(webhook: &MockWebhook, count: usize) -> Vec<Value> {
    webhook.wait_for_requests(count).iter().map(|request| request.json()["recipients"].take()).collect()
}

fn build_recipients(name: &str, phone: &str) -> Value {
    json!([{"name": name, "phone": phone, "email": null}])
}

#[test]
fn override_hands_a_firing_incident_over_and_survives_a_restart() {
    let mut fixture = Fixture::start(ON_CALL_CONFIG);
    let find_row = |output: String| output.lines().find(|line| line.starts_with("payments")).unwrap().to_owned();
    let row = find_row(fixture.server.run_cli(&["on-call"]).expect_success());
    assert_eq!(
        Vec::from_iter(row.split_whitespace())[..5],
        ["payments", "primary", "2119-12-13", "10:00:00+01:00", "secondary"]
    );
    fixture.send_alert("firing", "Lag", "PAY_CARD", "critical");
    fixture.wait_for_delivery("PAY_CARD", "phone");

    let arguments =
        ["on-call", "override", "--schedule", "payments", "--user", "secondary", "--for", "12h", "--reason", "换班"];
    let output = fixture.server.run_cli(&arguments).expect_success();
    assert!(output.starts_with("Override 1: secondary is on call for payments from"), "{output}");
    let [primary, secondary] =
        [build_recipients("primary", "13800000000"), build_recipients("secondary", "13800000001")];
    assert_eq!(wait_for_recipients(&fixture.phone, 2), [primary.clone(), secondary.clone()]);
    wait_until_some("the record of the second call", || {
        let deliveries = fixture.wait_for_incident("PAY_CARD")["deliveries"].take();
        let is_call =
            |it: &&Value| it["channel"] == "phone" && it["recipients"] == json!(["secondary"]) && it["state"] == "sent";
        deliveries.as_array()?.iter().find(is_call).map(drop)
    });

    assert!(fixture.server.stop().success());
    fixture.server.restart();
    let get_user = |query: &str| fixture.server.get(query)["schedules"][0]["shifts"][0]["user"].clone();
    assert_eq!([get_user("on-call"), get_user("on-call?at=13h")], ["secondary", "primary"]);
    fixture.server.run_cli(&["on-call", "remove-override", "1"]).expect_success();
    assert_eq!(wait_for_recipients(&fixture.phone, 3), [primary.clone(), secondary, primary]);

    let audit = fixture.server.get("audit?action=override,remove_override")["entries"].take();
    assert_eq!([&audit[0]["action"], &audit[1]["reason"]], ["remove_override", "换班"]);
    let visible_texts =
        [fixture.server.get("on-call"), fixture.server.get("incidents"), audit].map(|it| it.to_string());
    assert!(!(visible_texts.concat() + &fixture.server.read_log()).contains("1380000000"));
}

#[test]
fn override_needs_a_reachable_user_a_valid_period_and_every_group_of_the_schedule() {
    let tokens = format!(
        "tokens:\n  secondary: {{role: operator, token: {PAYMENTS_TOKEN}, groups: [PAY_*]}}\n  \
         cards: {{role: operator, token: {PAYMENTS_TOKEN}-cards, groups: [PAY_CARD]}}"
    );
    let server = &Fixture::start(&format!("{ON_CALL_CONFIG}{tokens}")).server;
    for (arguments, expected) in [
        ("--for 1h --user secondary", "give `schedule`: one of payments, platform"),
        ("--for 1h --user secondary --schedule paymnets", "schedule `paymnets` not found"),
        ("--for 1h --user mail_only --schedule payments", "choose one of primary, secondary, tertiary"),
        ("--for 1h --schedule payments", "`admin` is not a user"),
        ("--until 2020-01-01 --user secondary --schedule payments", "must be in the future"),
    ] {
        let arguments = Vec::from_iter(["on-call", "override"].into_iter().chain(arguments.split(' ')));
        let error = server.run_cli(&arguments).expect_failure();
        assert!(error.contains(expected), "{error}");
    }

    let send_request = |token: &str, method: &str, path: &str, body: Value| {
        let request = http_client().request(method.parse().unwrap(), server.url(path)).bearer_auth(token);
        let response = request.json(&body).send().unwrap();
        (response.status().as_u16(), response.json::<Value>().unwrap())
    };
    let platform = server.post("overrides", json!({"schedule": "platform", "user": "primary", "ends_at": "1h"}));
    let (_, list) = send_request(PAYMENTS_TOKEN, "GET", "on-call", json!({}));
    assert_eq!(Vec::from_iter(list["schedules"].as_array().unwrap().iter().map(|it| &it["name"])), ["payments"]);
    assert_eq!(send_request(PAYMENTS_TOKEN, "DELETE", &format!("overrides/{}", platform["id"]), json!({})).0, 404);
    assert_eq!(
        send_request(PAYMENTS_TOKEN, "POST", "overrides", json!({"schedule": "platform", "ends_at": "1h"})).0,
        404
    );
    // The schedule is the caller's only one, and the user is the caller.
    let (status, own) = send_request(PAYMENTS_TOKEN, "POST", "overrides", json!({"ends_at": "1h"}));
    assert_eq!((status, &own["schedule"], &own["user"]), (200, &json!("payments"), &json!("secondary")));
    let body = json!({"schedule": "payments", "user": "tertiary", "ends_at": "1h"});
    assert_ne!(send_request(&format!("{PAYMENTS_TOKEN}-cards"), "POST", "overrides", body).0, 200);
    assert_eq!(server.get("on-call")["schedules"][0]["shifts"][0]["user"], "secondary");
}
