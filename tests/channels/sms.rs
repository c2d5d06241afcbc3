//! SMS through each provider's mock. `providers` covers their signatures and their errors for a wrong credential.

use serde_json::json;
use testbed::MockWebhook;

use crate::channels::{
    mock_providers::{MockProvider, ProviderKind, SECRET, parse_form, parse_query},
    *,
};

const KINDS: [ProviderKind; 3] = [ProviderKind::AlibabaSms, ProviderKind::TencentSms, ProviderKind::TwilioSms];
const CHANNEL_NAMES: [&str; 3] = ["alibaba", "tencent", "twilio"];

/// Returns a channel for each of `providers`, under the names `CHANNEL_NAMES`.
fn format_channels(providers: &[MockProvider; 3], extra_keys: &str) -> String {
    providers.iter().zip(CHANNEL_NAMES).map(|(mock, name)| mock.format_channel(name, SECRET, extra_keys)).collect()
}

#[test]
fn one_sms_names_the_most_urgent_incident_and_counts_the_others_in_both_languages() {
    for (language, label, text) in [
        (
            "en",
            "Backlog of dead letters",
            "RocketMQ CRITICAL: 12,345 dead letters in ORDERS-0007. There are 19 more incidents. Please acknowledge incident 7.",
        ),
        (
            "zh",
            "死信积压",
            "【严重】RocketMQ 消费组 ORDERS-0007 积压 12,345 条死信。另有 19 个事件。请尽快确认事件 7。",
        ),
    ] {
        let providers = KINDS.map(MockProvider::start);
        let build = |id| build_backlog_notification(id, if id == 7 { Severity::Critical } else { Severity::Warning });
        let queue = CHANNEL_NAMES.into_iter().flat_map(|name| (1..=20).map(move |id| (name, build(id))));
        let server = start_server(&format_channels(&providers, &format!("language: {language}")), queue);
        CHANNEL_NAMES.iter().for_each(|name| wait_for_outcome(&server, name, "sent", 20));

        let [alibaba, tencent, twilio] = providers.map(|provider| provider.accepted_requests());
        assert_eq!([alibaba.len(), tencent.len(), twilio.len()], [1; 3]);
        let expected = json!({"alert": label, "count": "20", "group": "ORDERS 0007"});
        assert_eq!(parse_query(&alibaba[0])["TemplateParam"], expected.to_string());
        assert_eq!(tencent[0].json()["TemplateParamSet"], json!([label, "ORDERS 0007", "20"]));
        assert_eq!(parse_form(&twilio[0].body)["Body"], format!("{text}\nhttps://dlq.example.com/ack/7"));
        let states = Vec::from_iter(stop_and_list_deliveries(&server, 1).iter().map(|delivery| delivery.state));
        assert_eq!(states, [DeliveryState::Counted; 3]);
    }
}

#[test]
fn spent_budget_outlives_a_restart_and_diverts_to_the_fallback() {
    let (providers, webhook) = (KINDS.map(MockProvider::start), MockWebhook::start());
    let channels = format_channels(&providers, "fallback: hook, budget: [{max: 1, per: 1h}]")
        + &format!("  hook: {{type: webhook, url: '{}'}}\n", webhook.url("/"));
    let mut server = start_server(&channels, CHANNEL_NAMES.map(|name| (name, build_critical(1))));
    CHANNEL_NAMES.iter().for_each(|name| wait_for_outcome(&server, name, "sent", 1));

    assert!(server.stop().success());
    let queue = CHANNEL_NAMES
        .into_iter()
        .zip(2..)
        .flat_map(|(name, id)| [(name, build_critical(id)), (name, build_resolved(1))]);
    enqueue_notifications(server.working_directory(), queue);
    server.restart();
    for name in CHANNEL_NAMES {
        wait_for_outcome(&server, name, "diverted", 1);
        wait_for_outcome(&server, name, "withdrawn", 1);
    }
    wait_for_outcome(&server, "hook", "sent", 3);
    assert_eq!(providers.map(|provider| provider.accepted_requests().len()), [1; 3]);
}

#[test]
fn limit_of_the_number_diverts_to_the_fallback_without_logging_the_number() {
    let [tencent, hook] = [(); 2].map(|()| MockWebhook::start());
    let status = json!({"PhoneNumber": "+8613800000000", "Code": "LimitExceeded.PhoneNumberDailyLimit"});
    tencent.set_response(200, &json!({"Response": {"SendStatusSet": [status]}}).to_string());
    let channels = format!(
        "  sms: {{type: tencent_sms, url: '{}', access_key: a, secret_key: b, app_id: 1, sign_name: s, template_id: 1, \
         to: 13800000000, fallback: hook}}\n  hook: {{type: webhook, url: '{}'}}\n",
        tencent.url("/"),
        hook.url("/")
    );
    let server = start_server(&channels, [("sms", build_critical(1))]);
    wait_for_outcome(&server, "hook", "sent", 1);
    let log = server.read_log();
    assert!(log.contains("PhoneNumberDailyLimit") && !log.contains("13800000000"), "{log}");
    assert_eq!(tencent.received_requests().len(), 1);
}

#[test]
fn variable_that_is_refused_as_too_long_is_sent_shorter() {
    let alibaba_keys = "alibaba_sms, variables: {title: '{{ title }}', key: '{{ keys | join }}'}";
    let tencent_keys = "tencent_sms, app_id: 1, variables: ['{{ title }}', '{{ keys | join }}']";
    let tencent_response = |code: &str| json!({"Response": {"SendStatusSet": [{"Code": code}]}});
    for (keys, refusal, success) in [
        (alibaba_keys, json!({"Code": "isv.PARAM_LENGTH_LIMIT"}), json!({"Code": "OK"})),
        (tencent_keys, tencent_response("InvalidParameterValue.TemplateParameterLengthLimit"), tencent_response("Ok")),
    ] {
        let provider = MockWebhook::start();
        provider.set_response(200, &success.to_string());
        provider.enqueue_response(200, &refusal.to_string());
        let channel = format!(
            "  sms: {{type: {keys}, url: '{}', access_key: a, secret_key: b, sign_name: s, template_id: 1, \
             to: 13800000000, language: zh}}\n",
            provider.url("/")
        );
        let server = start_server(&channel, [("sms", build_critical(1))]);
        wait_for_outcome(&server, "sms", "sent", 1);

        let list_variables = |request: &testbed::ReceivedRequest| {
            parse_query(request)
                .remove("TemplateParam")
                .unwrap_or_else(|| request.json()["TemplateParamSet"].to_string())
        };
        let [refused, accepted] = &Vec::from_iter(provider.received_requests().iter().map(list_variables))[..] else {
            panic!("expected two requests")
        };
        assert!(accepted.len() < refused.len(), "{accepted} {refused}");
        assert!(accepted.contains(r#""严重 RocketMQ 消费组"#) && accepted.contains(r#""-""#), "{accepted}");
    }
}
