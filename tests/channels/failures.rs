//! Delivery to providers that fail, hang, throttle or reject messages.

use std::time::Duration;

use DeliveryState::{Diverted, Failed, Queued, Sent, Withdrawn};
use testbed::MockWebhook;

use crate::channels::{
    mock_providers::{MockProvider, ProviderKind, SECRET},
    *,
};

/// Returns a line of `channels` for a channel that posts to `endpoint`.
fn format_channel(name: &str, type_name: &str, endpoint: &MockWebhook, extra_keys: &str) -> String {
    format!("  {name}: {{type: {type_name}, url: '{}', {extra_keys}}}\n", endpoint.url(&format!("/{name}")))
}

#[test]
fn error_in_an_http_200_is_retried_with_the_same_idempotency_key() {
    let robot = MockWebhook::start();
    robot.enqueue_response(200, r#"{"errcode":-1}"#);
    robot.enqueue_response(200, "<html>Please sign in to this network</html>");
    robot.set_response(200, r#"{"errcode":0}"#);
    let server = start_server(&format_channel("ops", "dingtalk", &robot, "secret: abc"), [("ops", build_critical(1))]);
    wait_for_outcome(&server, "ops", "sent", 1);
    wait_for_outcome(&server, "ops", "failed", 2);
    let requests = robot.received_requests();
    assert_eq!(requests[0].json()["msgUuid"], requests[2].json()["msgUuid"]);
    assert_ne!(requests[0].path, requests[2].path, "each attempt must have a new signature");
    assert!(requests[2].received_at - requests[1].received_at >= Duration::from_secs(2), "the retry delay must double");
}

#[test]
fn rejected_content_is_retried_once_in_the_plain_format() {
    let robot = MockWebhook::start();
    robot.set_response(200, r#"{"errcode":430101,"errmsg":"unsafe link"}"#);
    let server =
        start_server(&format_channel("ops", "dingtalk", &robot, "mention: [u7]"), [("ops", build_critical(1))]);
    wait_for_outcome(&server, "ops", "dropped", 1);
    let [full, plain] = &robot.received_requests()[..] else { panic!("{:?}", robot.received_requests()) };
    assert!(["https://", "@u7", "KEY-1"].iter().all(|part| full.body.contains(part) && !plain.body.contains(part)));
    assert!(plain.body.contains("12,345 dead letters in ORDERS-0001"));
    assert_eq!(list_channel_states(&stop_and_list_deliveries(&server, 1)), [("ops", Failed)]);
}

#[test]
fn failing_rejecting_or_throttled_channel_diverts_to_its_fallback() {
    for (status, response_body, attempt_count) in
        [(502, "", 3), (200, r#"{"errcode":310000}"#, 1), (200, r#"{"errcode":410100}"#, 1)]
    {
        let (robot, backup) = (MockWebhook::start(), MockWebhook::start());
        robot.set_response(status, response_body);
        let channels = format_channel("ops", "dingtalk", &robot, "fallback: backup")
            + &format_channel("backup", "webhook", &backup, "");
        let server = start_server(&channels, [("ops", build_critical(1)), ("ops", build_resolved(1))]);
        wait_for_outcome(&server, "backup", "sent", 2);
        wait_for_outcome(&server, "ops", "diverted", 2);
        assert_eq!(robot.received_requests().len(), attempt_count);
        assert!(backup.received_requests()[0].body.contains("channel ops could not deliver it"));
        assert_eq!(
            list_channel_states(&stop_and_list_deliveries(&server, 1)),
            [("ops", Diverted), ("ops", Diverted), ("backup", Sent), ("backup", Sent)]
        );
        assert_eq!(
            write_to_store(server.working_directory(), |db| outbox::list_notified_targets(db, &[1]))[&1],
            [dlq_warden::model::Target::from_channel("backup")]
        );
    }
}

#[test]
fn unresponsive_channel_does_not_delay_another() {
    let (unresponsive, healthy) = (MockWebhook::start(), MockWebhook::start());
    unresponsive.stop_responding();
    healthy.enqueue_response(500, "");
    let channels = format_channel("a", "webhook", &unresponsive, "") + &format_channel("b", "webhook", &healthy, "");
    let server = start_server(&channels, [("a", build_critical(1)), ("b", build_critical(1))]);
    wait_for_outcome(&server, "b", "sent", 1);
    let request_timeout = Duration::from_secs(10);
    assert!(
        healthy.received_requests()[0].received_at < unresponsive.wait_for_requests(1)[0].received_at + request_timeout
    );
    server.wait_for_metric("rocketmq_dlq_outbox_notifications", &[], 1.0);
    server.kill();
    assert_eq!(
        list_channel_states(&write_to_store(server.working_directory(), |db| outbox::list_deliveries(db, 1))),
        [("a", Queued), ("b", Sent)]
    );
}

#[test]
fn acknowledged_incident_causes_no_call_even_through_a_fallback() {
    let (chat, phone) = (MockWebhook::start(), MockWebhook::start());
    chat.set_response(404, "");
    let builder = configure_server(
        &(format_channel("chat", "webhook", &chat, "fallback: phone")
            + &format_channel("phone", "webhook", &phone, "phone: true")),
    );
    enqueue_notifications(
        builder.working_directory(),
        [("phone", build_critical(1)), ("chat", build_critical(1)), ("phone", build_critical(2))],
    );
    write_to_store(builder.working_directory(), |db| outbox::withdraw_calls(db, 1));
    let server = builder.start();
    wait_for_outcome(&server, "chat", "diverted", 1);
    wait_for_outcome(&server, "phone", "sent", 1);
    wait_for_outcome(&server, "phone", "withdrawn", 2);
    assert_eq!(
        list_channel_states(&stop_and_list_deliveries(&server, 1)),
        [("phone", Withdrawn), ("chat", Diverted), ("phone", Withdrawn)]
    );
    assert_eq!(phone.find_alerts("firing", &[]).len(), 1);
    assert_eq!(phone.find_alerts("firing", &[("group", "ORDERS-0002")]).len(), 1);
}

#[test]
fn rate_limited_callee_diverts_to_its_fallback() {
    let (tencent, fallback) = (MockProvider::start(ProviderKind::Tencent), MockWebhook::start());
    let channel = tencent.format_channel("duty", SECRET, "fallback: lead, budget: [{max: 1, per: 1h}]");
    let mut server = start_server(
        &(channel + &format_channel("lead", "webhook", &fallback, "phone: true")),
        [("duty", build_critical(1))],
    );
    wait_for_outcome(&server, "duty", "sent", 1);
    server.kill();
    enqueue_notifications(server.working_directory(), [("duty", build_critical(2))]);
    server.restart();
    fallback.wait_for_alert("firing", &[("group", "ORDERS-0002")]);
    assert_eq!(tencent.accepted_requests().len(), 1);
}

#[test]
fn call_that_was_not_placed_does_not_count_against_the_rate_limit() {
    let phone = MockWebhook::start();
    phone.enqueue_response(503, "");
    let channel = format_channel("duty", "webhook", &phone, "phone: true, budget: [{max: 1, per: 24h}]");
    wait_for_outcome(&start_server(&channel, [("duty", build_critical(1))]), "duty", "sent", 1);
}

#[test]
fn telegram_retry_after_and_chat_migration_are_applied() {
    let telegram = MockWebhook::start();
    telegram.enqueue_response(429, r#"{"ok":false,"parameters":{"retry_after":3}}"#);
    telegram.enqueue_response(400, r#"{"ok":false,"parameters":{"migrate_to_chat_id":-1009}}"#);
    telegram.set_response(200, r#"{"ok":true}"#);
    let _server = start_server(
        &format_channel("tg", "telegram", &telegram, "token: t, chat_id: -9"),
        [("tg", build_critical(1))],
    );
    let requests = telegram.wait_for_requests(3);
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_secs(3));
    assert_eq!(requests[2].json()["chat_id"], "-1009");
}

#[test]
fn secrets_and_urls_are_absent_from_logs_errors_metrics_and_the_store() {
    let (echo, closed_port) = (MockWebhook::start(), allocate_port());
    echo.set_response(
        403,
        "denied: /hook/s3cr3t-in-path?token=s3cr3t-in-query with s3cr3t-in-header, s3cr3t-in-the-body",
    );
    let path = "/hook/s3cr3t-in-path?token=s3cr3t-in-query";
    let builder = configure_server(&format!(
        "  echo: {{type: webhook, url: '{}', body: 's3cr3t-in-the-body', headers: {{Authorization: Bearer s3cr3t-in-header}}}}
  down: {{type: dingtalk, url: 'http://127.0.0.1:{closed_port}{path}', secret: s3cr3t-secret}}
heartbeat_url: http://127.0.0.1:{closed_port}{path}",
        echo.url(path)
    ));
    let errors = ["echo", "down"].map(|name| builder.run_cli(&["notify-test", name]).expect_failure());
    assert!(errors[0].contains("HTTP 403: denied") && errors[1].contains("Connection refused"), "{errors:?}");
    enqueue_notifications(builder.working_directory(), [("echo", build_critical(1)), ("down", build_critical(1))]);
    let server = builder.start();
    server.wait_for_log("denied");
    testbed::wait_until("both failures in the log", || server.read_log().matches("was not delivered").count() == 2);
    let metrics = String::from_utf8(server.get_bytes("/metrics")).unwrap();
    let records = format!("{:?}", stop_and_list_deliveries(&server, 1));
    let store = String::from_utf8_lossy_owned(std::fs::read(server.data_dir().join("store.sqlite")).unwrap());
    assert!(records.contains("denied"));
    for text in [errors.concat(), server.read_log(), metrics, records, store] {
        assert!(!text.contains("s3cr3t") && !text.contains(&format!(":{closed_port}")), "{text}");
    }
}

#[test]
fn throttled_notification_is_delivered_and_each_new_cause_is_logged_once() {
    let robot = MockWebhook::start();
    robot.enqueue_response(200, r#"{"code":11233,"msg":"limited, request 17"}"#);
    robot.enqueue_response(200, r#"{"code":11233,"msg":"limited, request 18"}"#);
    robot.enqueue_response(200, r#"{"code":11247,"msg":"limited, request 19"}"#);
    robot.set_response(200, r#"{"code":0}"#);
    let server = start_server(&format_channel("ops", "feishu", &robot, ""), [("ops", build_critical(1))]);
    server.wait_for_log("message sent");
    assert_eq!(["11233", "11247"].map(|code| server.read_log().matches(&format!(":{code},")).count()), [1, 1]);
}

#[test]
fn unknown_code_is_retried_and_the_fifth_attempt_is_plain() {
    let robot = MockWebhook::start();
    (0..4).for_each(|_| robot.enqueue_response(200, r#"{"errcode":123456}"#));
    robot.set_response(200, r#"{"errcode":0}"#);
    let server = start_server(&format_channel("ops", "dingtalk", &robot, ""), [("ops", build_critical(1))]);
    wait_for_outcome(&server, "ops", "sent", 1);
    let has_details: Vec<_> = robot.received_requests().iter().map(|request| request.body.contains("KEY-1")).collect();
    assert_eq!(has_details, [true, true, true, true, false]);
}

#[test]
fn slack_workflow_receives_the_whole_text_once() {
    let workflow = MockWebhook::start();
    workflow.set_response(200, r#"{"ok":true}"#);
    let channel = format!("  ops: {{type: slack, url: '{}'}}", workflow.url("/triggers/T1/2/token"));
    wait_for_outcome(&start_server(&channel, [("ops", build_critical(1))]), "ops", "sent", 1);
    let [request] = &workflow.received_requests()[..] else { panic!("{:?}", workflow.received_requests()) };
    let text = request.json()["text"].to_string();
    assert!(["ORDERS-0001", "KEY-1", "https://dlq.example.com/ack/1"].iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn signature_in_a_pasted_url_is_replaced() {
    let robot = MockProvider::start(ProviderKind::DingTalk);
    let channel = robot.format_channel("ops", SECRET, "").replace("T0KEN", "T0KEN&timestamp=1&sign=old%3D");
    configure_server(&channel).run_cli(&["notify-test", "ops"]).expect_success();
    let path = &robot.accepted_requests()[0].path;
    assert_eq!(["access_token=T0KEN&", "timestamp=", "sign="].map(|part| path.matches(part).count()), [1, 1, 1]);

    let without_secret = channel.replace(&format!("secret: {SECRET},"), "");
    let error = configure_server(&without_secret).run_cli(&["notify-test", "ops"]).expect_failure();
    assert!(error.contains("set the robot's `secret`") && !error.contains("T0KEN"), "{error}");
}
