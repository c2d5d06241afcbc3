//! The request of each provider is accepted by its mock, and the provider's errors are shown to the user.

use serde_json::json;
use strum::VariantArray;
use testbed::MockWebhook;

use crate::channels::{
    mock_providers::{MockProvider, ProviderKind, SECRET, parse_form, parse_query},
    *,
};

#[test]
fn every_provider_accepts_the_test_message_in_both_languages() {
    for kind in ProviderKind::VARIANTS {
        for language in ["en", "zh"] {
            let provider = MockProvider::start(*kind);
            let builder = configure_server(&provider.format_channel("it", SECRET, &format!("language: {language}")));
            assert_eq!(builder.run_cli(&["notify-test", "it"]).expect_success(), "it accepted the sample\n");
            assert_eq!(provider.accepted_requests().len(), 1);
        }
    }
}

#[test]
fn wrong_credential_shows_the_providers_error() {
    for kind in ProviderKind::VARIANTS {
        let provider = MockProvider::start(*kind);
        let error = configure_server(&provider.format_channel("it", "wrong-credential", ""))
            .run_cli(&["notify-test", "it"])
            .expect_failure();
        assert!(
            error.contains(kind.authentication_error()) && !error.contains("wrong-credential"),
            "{kind:?}: {error}"
        );
    }
}

#[test]
fn chats_mention_users_only_while_an_incident_is_firing() {
    for (kind, user_ids, mention) in [
        (
            ProviderKind::DingTalk,
            "13800000000, u7",
            r#"@13800000000 @u7"},"at":{"atMobiles":["13800000000"],"atUserIds":["u7"],"isAtAll":false"#,
        ),
        (ProviderKind::DingTalk, "all", r#""isAtAll":true"#),
        (ProviderKind::Feishu, "ou_1, all", "<at id=ou_1></at> <at id=all></at>"),
        (ProviderKind::WeCom, "oncall", "<@oncall>"),
        (ProviderKind::Slack, "U1, S2, all", "<@U1> <!subteam^S2> <!channel>"),
        (ProviderKind::Telegram, "42, '@duty'", r#"tg://user?id=42\">@42</a> @duty"#),
    ] {
        let (firing, resolved) = (MockProvider::start(kind), MockProvider::start(kind));
        let extra_keys = format!("mention: [{user_ids}]");
        let channels =
            firing.format_channel("a", SECRET, &extra_keys) + &resolved.format_channel("b", SECRET, &extra_keys);
        let _server = start_server(&channels, [("a", build_critical(1)), ("b", build_resolved(1))]);
        let body = &firing.wait_for_accepted(1)[0].body;
        assert!(body.contains(mention), "{body}");
        assert!(!resolved.wait_for_accepted(1)[0].body.contains(mention));
    }
}

#[test]
fn pagerduty_trigger_and_resolve_events_share_a_dedup_key() {
    let pagerduty = MockProvider::start(ProviderKind::PagerDuty);
    let _server = start_server(
        &pagerduty.format_channel("pd", SECRET, ""),
        [build_critical(1), build_resolved(1), build_critical(2)].map(|notification| ("pd", notification)),
    );
    let events: Vec<_> = pagerduty.wait_for_accepted(3).iter().map(|request| request.json()).collect();
    assert_eq!(
        events.iter().map(|event| &event["event_action"]).collect::<Vec<_>>(),
        ["trigger", "trigger", "resolve"]
    );
    assert_eq!(events[0]["dedup_key"], events[2]["dedup_key"]);
    assert_ne!(events[0]["dedup_key"], events[1]["dedup_key"]);
    assert_eq!(events[0]["links"][0]["href"], "https://dlq.example.com/ack/1");
}

#[test]
fn one_call_covers_many_incidents_and_contains_no_message_key() {
    let [alibaba, tencent, twilio] =
        [ProviderKind::Alibaba, ProviderKind::Tencent, ProviderKind::Twilio].map(MockProvider::start);
    let channels = [
        alibaba.format_channel(
            "ali",
            SECRET,
            "variables: {g: '{{ group }}', n: '{{ count }}', k: '{{ keys | join }}'}",
        ),
        tencent.format_channel("tc", SECRET, "language: zh, variables: ['{{ title }}', '{{ count }}']"),
        twilio.format_channel("tw", SECRET, ""),
    ];
    let select_severity = |id| if id == 7 { Severity::Critical } else { Severity::Warning };
    let queue = ["ali", "tc", "tw"]
        .into_iter()
        .flat_map(|name| (1..=300).map(move |id| (name, build_backlog_notification(id, select_severity(id)))));
    let server = start_server(&channels.concat(), queue);
    ["ali", "tc", "tw"].iter().for_each(|name| wait_for_outcome(&server, name, "sent", 300));

    let [alibaba, tencent, twilio] = [alibaba, tencent, twilio].map(|provider| provider.accepted_requests());
    assert_eq!([alibaba.len(), tencent.len(), twilio.len()], [1; 3]);
    assert_eq!(parse_query(&alibaba[0])["TtsParam"], r#"{"g":"ORDERS 0007","k":"","n":"300"}"#);
    assert_eq!(
        tencent[0].json()["TemplateParamSet"],
        json!(["【严重】RocketMQ 消费组 ORDERS 0007 积压 12,345 条死信", "300"])
    );
    assert_eq!(
        parse_form(&twilio[0].body)["Twiml"],
        "<Response><Say loop=\"2\" language=\"en-US\">RocketMQ CRITICAL: 12,345 dead letters in ORDERS 0007. \
         There are 299 more incidents. Please acknowledge incident 7.</Say></Response>"
    );
}

#[test]
fn webhook_receives_alertmanagers_format() {
    let webhook = MockWebhook::start();
    let channel = format!("  hook: {{type: webhook, url: '{}', headers: {{X-Token: abc}}}}", webhook.url("/in"));
    let _server = start_server(&channel, [("hook", build_resolved(2)), ("hook", build_critical(1))]);
    let request = &webhook.wait_for_requests(1)[0];
    assert_eq!((&*request.headers["x-token"], &*request.headers["content-type"]), ("abc", "application/json"));
    insta::assert_snapshot!(format!("{:#}", request.json()));
}

#[test]
fn body_template_escapes_values_for_its_content_type() {
    const KEY: &str = r#"a"b\&c=<d>"#;
    let (json_webhook, form_webhook) = (MockWebhook::start(), MockWebhook::start());
    let channels = format!(
        r#"
  json:
    type: webhook
    url: {}
    body: '{{"quoted": "{{{{ text }}}}", "filtered": {{{{ text | tojson }}}}, "n": {{{{ alerts | length }}}}}}'
  form:
    type: webhook
    url: {}
    headers: {{Content-Type: application/x-www-form-urlencoded}}
    body: 'to=1&text={{{{ text }}}}'"#,
        json_webhook.url("/"),
        form_webhook.url("/")
    );
    let mut notification = build_critical(1);
    notification.details.keys = vec![KEY.into()];
    let _server = start_server(&channels, [("json", notification.clone()), ("form", notification)]);
    let (json, form) =
        (json_webhook.wait_for_requests(1)[0].json(), parse_form(&form_webhook.wait_for_requests(1)[0].body));
    assert!(form.len() == 2 && form["text"].contains(KEY), "{form:?}");
    assert_eq!(json, json!({"quoted": form["text"], "filtered": form["text"], "n": 1}));
}
