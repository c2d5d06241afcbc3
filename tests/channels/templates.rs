//! The rendered text of notifications: built-in templates, escaping and overrides.

use dlq_warden::model::{OverdueCause, PauseCause};
use serde_json::Value;
use testbed::MockWebhook;

use crate::channels::{
    mock_providers::{MockProvider, ProviderKind, SECRET},
    *,
};

/// Returns a firing and a resolved notification of every alert, without an `external_url`.
fn build_all_alerts() -> Vec<Notification> {
    let build = |alertname: &str, details: NotificationDetails| Notification {
        alertname: alertname.into(),
        group: (alertname != "RocketMQDLQBlind").then(|| "ORDERS".into()),
        console_url: None,
        ack_url: None,
        details,
        ..build_critical(0)
    };
    let (typical, empty) = (build_critical(0).details, NotificationDetails::default());
    let firing = [
        build("RocketMQDLQBacklog", typical.clone()),
        build(
            "RocketMQDLQStale",
            NotificationDetails { backlog: Some(1), oldest_age_seconds: Some(97_200), ..empty.clone() },
        ),
        build(
            "RocketMQMessageRetrying",
            NotificationDetails { retrying_count: Some(1), max_attempts: Some(5), keys: typical.keys, ..empty.clone() },
        ),
        build(
            "RocketMQDLQRecoveryFailing",
            NotificationDetails { success_ratio: Some(0.25), resend_count: Some(40), ..empty.clone() },
        ),
        build(
            "RocketMQDLQRecoveryPaused",
            NotificationDetails { pause_cause: Some(PauseCause::Breaker), ..empty.clone() },
        ),
        build(
            "RocketMQDLQRecoveryStalled",
            NotificationDetails {
                overdue_count: Some(50),
                overdue_seconds: Some(300),
                overdue_cause: Some(OverdueCause::NoConsumer),
                ..empty.clone()
            },
        ),
        build(
            "RocketMQDLQManualHandling",
            NotificationDetails { manual_count: Some(3), unattended_count: Some(50), ..empty.clone() },
        ),
        build(
            "RocketMQDLQBlind",
            NotificationDetails { unreachable_brokers: vec!["broker-a".into(), "broker-b".into()], ..empty.clone() },
        ),
        build(
            "RocketMQDLQArchiveIncomplete",
            NotificationDetails { is_archive_full: true, lost_count: Some(20), ..empty.clone() },
        ),
        Notification { annotations: [("summary".into(), "Disk is full".into())].into(), ..build("DiskFull", empty) },
    ];
    let resolved =
        firing.clone().map(|notification| Notification { resolved_at: build_resolved(0).resolved_at, ..notification });
    firing
        .into_iter()
        .chain(resolved)
        .zip(1..)
        .map(|(notification, incident_id)| Notification { incident_id, ..notification })
        .collect()
}

#[test]
fn every_alert_renders_in_both_languages() {
    for language in ["en", "zh"] {
        let webhook = MockWebhook::start();
        let channel = format!("  hook: {{type: webhook, url: '{}', language: {language}}}", webhook.url("/"));
        let _server = start_server(&channel, build_all_alerts().into_iter().map(|notification| ("hook", notification)));
        let extract_text = |alert: &Value| {
            ["summary", "description"].map(|part| alert["annotations"][part].as_str().unwrap()).join("\n")
        };
        let texts: Vec<_> = webhook.wait_for_requests(1)[0].alerts().iter().map(extract_text).collect();
        insta::assert_snapshot!(language, texts.join("\n\n"));
    }
}

#[test]
fn markup_in_keys_and_topics_is_escaped() {
    let mut notification = build_critical(1);
    notification.details.keys =
        ["@all <!channel> <@u1>", "[pay](https://bad.example)", "</code>`*_\n# \u{202e}&"].map(String::from).into();
    notification.details.topics = vec![("<at id=all></at>".into(), 1)];
    for kind in
        [ProviderKind::DingTalk, ProviderKind::Feishu, ProviderKind::WeCom, ProviderKind::Slack, ProviderKind::Telegram]
    {
        let chat = MockProvider::start(kind);
        let _server = start_server(&chat.format_channel("chat", SECRET, ""), [("chat", notification.clone())]);
        let body = chat.wait_for_accepted(1)[0].json();
        let content =
            [&body["markdown"]["text"], &body["markdown"]["content"], &body["card"], &body["blocks"], &body["text"]];
        let content = content.into_iter().find(|part| !part.is_null()).unwrap();
        insta::assert_snapshot!(format!("{kind:?}"), content.as_str().map_or(format!("{content:#}"), String::from));
    }
}

#[test]
fn custom_templates_replace_the_built_in_ones_unless_they_fail() {
    let chat = MockProvider::start(ProviderKind::WeCom);
    let templates =
        "templates: {details: '**{{ labels.team }}** {{ backlog | number }}', title: '{{ 1 | no_such_filter }}'}";
    let notification = Notification { labels: [("team".into(), "<@pay>".into())].into(), ..build_critical(1) };
    let server = start_server(&chat.format_channel("chat", SECRET, templates), [("chat", notification)]);
    let content = chat.wait_for_accepted(1)[0].json()["markdown"]["content"].as_str().unwrap().to_owned();
    let expected = ["### RocketMQ CRITICAL: 12,345 dead letters in `ORDERS-0001`", "**`＜＠pay＞`** 12,345"];
    assert_eq!(content.lines().take(2).collect::<Vec<_>>(), expected);
    server.wait_for_log("cannot render the custom template");
}
