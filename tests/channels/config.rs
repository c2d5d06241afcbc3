//! Channel configuration: validation errors with their line numbers, lenient spelling, and reloading.

use dlq_warden::{config::Config, notify::PROVIDER_TYPES};
use testbed::MockWebhook;

use crate::channels::*;

/// Parses a configuration with one channel, `a`, whose `keys` start on line 3.
fn parse_channel(keys: &str) -> Result<Config> {
    Config::parse(&format!("channels:\n  a:\n    {keys}"), Path::new("."), PROVIDER_TYPES)
}

#[test]
fn channel_keys_and_values_are_parsed_leniently() {
    let config =
        parse_channel("Type: Telegram\n    Token: s3cr3t\n    chat-id: 1\n    threadId: '2'\n    Mention: [7]");
    let config = config.unwrap();
    assert_eq!(config.channels["a"].mention, ["7"]);
    assert!(!format!("{config:?}").contains("s3cr3t"));
    let config = parse_channel("type: webhook\n    url: https://example.com\n    phone: 'yes'\n    body:").unwrap();
    assert!(config.channels["a"].is_phone());
}

#[test]
fn unquoted_phone_number_keeps_its_plus() {
    let config = parse_channel("{type: dingtalk, url: 'https://example.com', mention: [+8613800000000]}").unwrap();
    assert_eq!(config.channels["a"].mention, ["+8613800000000"]);
}

#[test]
fn invalid_channel_is_rejected_with_its_line() {
    let webhook = "type: webhook\n    url: https://example.com/s3cr3t";
    let voice = "access_key: a\n    secret_key: s3cr3t\n    template_id: 1";
    for (keys, expected) in [
        (
            format!("{webhook}\n    fallbak: b"),
            "line 5: channels.a.fallbak: unknown key `fallbak`; did you mean `fallback`?",
        ),
        (format!("{webhook}\n    chat_id: 1"), "line 5: channels.a.chat_id: does not apply"),
        (format!("{webhook}\n    fallback: b"), "line 5: channels.a.fallback: there is no channel `b`"),
        (format!("{webhook}\n    fallback: a"), "line 5: channels.a.fallback: leads back to `a`"),
        (format!("{webhook}\n    body: '{{{{ x'"), "line 5: channels.a.body: syntax error"),
        (format!("{webhook}\n    templates:\n      titel: x"), "did you mean `title`?"),
        (format!("{webhook}\n    budget: [{{max: 0, per: 1m}}]"), "line 5: channels.a.budget: `max` must be"),
        (format!("{webhook}\n    headers: {{'a b': s3cr3t}}"), "is not a valid HTTP header"),
        (format!("{webhook}\n    headers: 'Authorization: s3cr3t'"), "line 5: channels.a.headers:"),
        ("type: dingtak".into(), "line 3: channels.a.type: unknown value `dingtak`; did you mean `dingtalk`?"),
        (format!("{webhook}\n    mention: [u7]"), "line 5: channels.a.mention: does not apply"),
        (format!("{webhook}\n    phone: maybe"), "line 5: channels.a.phone: expected true or false"),
        (
            format!("{webhook}\n    heders: {{a: b}}"),
            "line 5: channels.a.heders: unknown key `heders`; did you mean `headers`?",
        ),
        ("type: wecom\n    url: https://example.com\n    mention: [all]".into(), "line 5: channels.a.mention: WeCom"),
        ("{type: slack, url:https://example.com/s3cr3t}".into(), "line 3: channels.a.url: is read as a key without"),
        (
            format!("{webhook}\n    headers: {{Authorization:Bearer s3cr3t}}"),
            "line 5: channels.a.headers.Authorization: is read",
        ),
        (format!("{webhook}\n    headers: {{X-Key: a, x-key: s3cr3t}}"), "is set twice"),
        (format!("{webhook} phone:true"), "line 4: channels.a.url: the key `phone` is read as part of this value"),
        (format!("{webhook}\n    fallbak:"), "line 5: channels.a.fallbak: unknown key"),
        ("tyep: slack".into(), "line 3: channels.a.tyep: unknown key `tyep`; did you mean `type`?"),
        ("url: https://example.com/s3cr3t".into(), "line 2: channels.a: needs the key `type`"),
        ("s3cr3t".into(), "line 2: channels.a: expected a block of keys and values"),
        ("type: slack".into(), "line 2: channels.a: needs the key `url`"),
        ("type: slack\n    url: example.com/s3cr3t".into(), "line 4: channels.a.url: must be a URL"),
        (format!("type: alibaba_voice\n    {voice}\n    to: '+14155550100'"), "one mobile number in mainland China"),
        ("type: twilio\n    account_sid: a\n    token: s3cr3t\n    to: 8613800000000".into(), "with its country code"),
    ] {
        let error = parse_channel(&keys).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("s3cr3t"), "{error}");
    }
}

#[test]
fn notify_test_suggests_a_similar_channel_name() {
    let error = configure_server("  duty: {type: slack, url: 'http://127.0.0.1:1'}")
        .run_cli(&["notify-test", "dutty"])
        .expect_failure();
    assert!(error.contains("there is no channel `dutty`; did you mean `duty`?"), "{error}");
}

#[test]
fn starting_without_a_channel_logs_a_warning() {
    configure_server("").start().wait_for_log("no notification will be sent");
}

#[test]
fn queued_notifications_are_delivered_after_a_reload_fixes_the_channel() {
    let (failing, healthy) = (MockWebhook::start(), MockWebhook::start());
    failing.set_response(500, "");
    let server =
        start_server(&format!("  ops: {{type: webhook, url: '{}'}}", failing.url("/")), [("ops", build_critical(1))]);
    failing.wait_for_requests(1);
    let config = std::fs::read_to_string(server.working_directory().join("dlq-warden.yml")).unwrap();
    server.write_config(&config.replace(&failing.url("/"), &healthy.url("/")));
    server.reload();
    healthy.wait_for_alert("firing", &[("group", "ORDERS-0001")]);
}
