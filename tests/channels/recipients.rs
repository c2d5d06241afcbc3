//! Providers call and mention the users of a step.

use serde_json::json;
use testbed::{MockWebhook, wait_until_some};

use crate::channels::{mock_providers::parse_query, *};

const USERS: &str = "
users:
  primary: {phone: 138 0000 0000, mention: {ops: '@primary.id'}}
  secondary: {phone: '+8613900000001', mention: {ops: 13900000001}}
  abroad: {phone: '+14155550100'}
";

/// Configures a DingTalk robot `ops`, and an Alibaba channel `voice` that has no `to`.
fn configure_on_call(robot: &MockWebhook, voice: &MockWebhook, step: &str) -> ServerProcessBuilder {
    robot.set_response(200, r#"{"errcode":0}"#);
    voice.set_response(200, r#"{"Code":"OK"}"#);
    configure_server(&format!(
        "  ops: {{type: dingtalk, url: '{}', mention: [manager]}}
  voice: {{type: alibaba_voice, url: '{}', access_key: a, secret_key: b, template_id: 1, fallback: ops,
           variables: {{name: '{{{{ group }}}}'}}}}{USERS}
escalations: {{default: {{critical: [{step}]}}}}",
        robot.url("/"),
        voice.url("/")
    ))
}

fn fire_alert(server: &ServerProcess) {
    let labels = json!({"alertname": "Lag", "group": "ORDER", "severity": "critical"});
    server.post("alertmanager", json!({"alerts": [{"status": "firing", "labels": labels}]}));
}

#[test]
fn each_callee_has_a_separate_rate_limit_and_a_chat_mentions_them_together() {
    let [robot, voice] = [(); 2].map(|()| MockWebhook::start());
    let server = configure_on_call(&robot, &voice, "{to: [ops, voice], users: [secondary, primary]}").start();
    fire_alert(&server);
    let body = robot.wait_for_requests(1)[0].json();
    assert_eq!(
        body["at"],
        json!({"atMobiles": ["13900000001"], "atUserIds": ["manager", "primary.id"], "isAtAll": false})
    );
    assert!(body["markdown"]["text"].as_str().unwrap().contains("For: primary, secondary"), "{body}");
    // One callee's second call would wait for 65 s.
    let calls = Vec::from_iter(voice.wait_for_requests(2).iter().take(2).map(parse_query));
    assert_eq!([&calls[0]["CalledNumber"], &calls[1]["CalledNumber"]], ["13800000000", "13900000001"]);
    assert!(calls[1]["TtsParam"].contains("ORDER") && !calls[1]["TtsParam"].contains("DRILL"));
}

#[test]
fn fallback_mentions_only_the_user_whose_call_failed_and_no_number_is_logged() {
    let [robot, voice] = [(); 2].map(|()| MockWebhook::start());
    let server = configure_on_call(&robot, &voice, "{to: [voice], users: [primary, secondary]}").start();
    voice.enqueue_response(200, r#"{"Code":"isv.MOBILE_NUMBER_ILLEGAL","Message":"+86 13800000000 is invalid"}"#);
    fire_alert(&server);
    assert_eq!(robot.wait_for_requests(1)[0].json()["at"]["atUserIds"], json!(["manager", "primary.id"]));
    let deliveries = wait_until_some("the deliveries", || {
        let deliveries: Vec<Delivery> = serde_json::from_value(server.get("incidents/1")["deliveries"].take()).unwrap();
        deliveries.iter().all(|delivery| delivery.state != DeliveryState::Queued).then_some(deliveries)
    });
    let rows = deliveries.iter().take(3).map(|it| format!("{} {:?} {:?}", it.channel, it.recipients, it.state));
    assert_eq!(
        Vec::from_iter(rows),
        [r#"voice ["primary"] Diverted"#, r#"voice ["secondary"] Sent"#, r#"ops ["primary"] Sent"#]
    );
    assert!(!format!("{deliveries:?}{}", server.read_log()).contains("13800000000"));
}

#[test]
fn drill_is_marked_in_a_voice_template_and_a_test_message_takes_a_user() {
    let [robot, voice] = [(); 2].map(|()| MockWebhook::start());
    let builder = configure_on_call(&robot, &voice, "{to: [voice], users: [primary]}");
    assert!(builder.run_cli(&["notify-test", "voice"]).expect_failure().contains("give --user"));
    assert!(builder.run_cli(&["notify-test", "voice", "--user", "abroad"]).expect_failure().contains("cannot reach"));
    builder.run_cli(&["notify-test", "voice", "--user", "secondary"]).expect_success();
    let server = builder.start();
    server.post("drills", json!({"group": "ORDER"}));
    let calls = Vec::from_iter(voice.wait_for_requests(2).iter().map(parse_query));
    assert_eq!([&calls[0]["CalledNumber"], &calls[1]["CalledNumber"]], ["13900000001", "13800000000"]);
    assert!(calls[1]["TtsParam"].contains("DRILL"), "{:?}", calls[1]);
}

#[test]
fn check_fails_for_a_step_that_cannot_reach_its_users() {
    let [robot, voice] = [(); 2].map(|()| MockWebhook::start());
    for (step, expected) in [
        ("{to: [voice]}", "channel `voice` has no `to`, so this step needs `schedule` or `users`"),
        ("{to: [voice], users: [primary, abroad]}", "channel `voice` rejects the address of user `abroad`"),
        ("{to: [ops], users: [abroad]}", "no channel of this step can reach user `abroad`"),
    ] {
        let error =
            configure_on_call(&robot, &voice, step).run_cli(&["check", "--config", "dlq-warden.yml"]).expect_failure();
        assert!(error.contains(expected), "{error}");
    }
    let output = configure_on_call(&robot, &voice, "{to: [ops]}")
        .run_cli(&["check", "--config", "dlq-warden.yml"])
        .expect_success();
    assert!(output.contains("channel voice has no `to` and no step names it"), "{output}");
}
