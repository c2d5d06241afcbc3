//! The built program tracks calls across a crash and a takeover, and serves the providers' callbacks.

use jiff::SignedDuration;
use serde_json::{Value, json};
use testbed::{
    Postgres, http_client,
    voice::{
        CALLBACK_SECRET, CalleeBehaviour, MockCall, MockCallback, MockVoiceProvider,
        VoiceProviderKind::{self, Alibaba, Tencent, Twilio},
    },
    wait_until_equal, wait_until_some,
};

use crate::channels::*;

/// Starts a mock on which the first user does not answer, and returns it with a configuration whose second step is a
/// day away. The mock reports no outcome before [`release_outcomes`].
fn start_provider(kind: VoiceProviderKind, channel_keys: &str) -> (MockVoiceProvider, String) {
    let provider = MockVoiceProvider::start(kind);
    provider.configure(|settings| {
        settings.behaviours.insert("100", CalleeBehaviour::DoesNotAnswer);
        settings.report_delay = Some(SignedDuration::from_hours(1));
    });
    let number_prefix = if kind == Twilio { "+14155550" } else { "13800000" };
    let config = format!(
        "clusters: [{{namesrv: '127.0.0.1:{}'}}]
external_url: '{{url}}/dlq'
builtin_alerts: off
users: {{primary: {{phone: '{number_prefix}100'}}, secondary: {{phone: '{number_prefix}101'}}}}
channels: {{值班: {{{}, {channel_keys}}}}}
escalations:
  default: {{critical: [{{to: [值班], users: [primary]}}, {{after: 24h, to: [值班], users: [secondary]}}]}}
",
        allocate_port(),
        provider.format_channel_keys(),
    );
    (provider, config)
}

fn release_outcomes(provider: &MockVoiceProvider) {
    provider.configure(|settings| settings.report_delay = Some(SignedDuration::ZERO));
}

/// Opens incident 1, and waits until its call is stored.
fn open_incident(server: &ServerProcess) {
    let labels = json!({"alertname": "Lag", "group": "ORDER", "severity": "critical"});
    server.post("alertmanager", json!({"alerts": [{"status": "firing", "labels": labels}]}));
    wait_until_equal("the outcome of the first call", json!("pending"), || {
        get_first_delivery(server)["call_outcome"].take()
    });
}

fn get_first_delivery(server: &ServerProcess) -> Value {
    server.get("incidents?group=ORDER")["incidents"][0]["deliveries"][0].clone()
}

fn wait_for_second_user(provider: &MockVoiceProvider) -> MockCall {
    wait_until_some("a call to the second user", || {
        provider.list_calls().into_iter().find(|call| call.callee.ends_with("101"))
    })
}

/// Returns the status and the body of the response.
fn send_callback(server: &ServerProcess, MockCallback { secret, signature, body }: MockCallback) -> (u16, String) {
    let secret_segment = secret.map(|secret| format!("/{secret}")).unwrap_or_default();
    let mut request = http_client().post(format!("http://{}/dlq/callbacks/值班{secret_segment}", server.address()));
    if let Some(signature) = signature {
        request = request.header("X-Twilio-Signature", signature);
    }
    let response = request.body(body).send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

#[test]
fn tencent_callback_after_a_crash_calls_the_next_user_and_needs_the_secret() {
    let (provider, config) = start_provider(Tencent, &format!("callback_secret: {CALLBACK_SECRET}"));
    let mut server = ServerProcess::start(BINARY, &config);
    open_incident(&server);
    server.kill();
    server.restart();

    release_outcomes(&provider);
    let callback = provider.take_outcome_callbacks().remove(0);
    for secret in [None, Some("another-secret-of-the-same-kind".into())] {
        assert_eq!(send_callback(&server, MockCallback { secret, ..callback.clone() }).0, 401);
    }
    assert_eq!(send_callback(&server, MockCallback { body: "{".into(), ..callback.clone() }).0, 200);
    assert_eq!(get_first_delivery(&server)["call_outcome"], "pending");
    assert_eq!(send_callback(&server, callback), (200, r#"{"result":0,"errmsg":"OK"}"#.into()));
    wait_for_second_user(&provider);
    let delivery = get_first_delivery(&server);
    assert_eq!((&delivery["state"], &delivery["call_id"]), (&json!("unanswered"), &json!(provider.list_calls()[0].id)));
    wait_for_outcome(&server, "值班", "unanswered", 1);
    let log = server.read_log();
    assert!(!log.contains(CALLBACK_SECRET) && !log.contains("13800000100"), "{log}");
}

#[test]
fn twilio_key_press_acknowledges_and_needs_the_signature() {
    let (provider, config) = start_provider(Twilio, "language: zh");
    let server = ServerProcess::start(BINARY, &config);
    open_incident(&server);
    let callback = provider.build_key_press(&provider.list_calls()[0], "1");
    assert_eq!(send_callback(&server, MockCallback { signature: None, ..callback.clone() }).0, 401);
    assert_eq!(server.get("incidents/1")["acknowledged"], Value::Null);
    let (status, twiml) = send_callback(&server, callback);
    assert!(status == 200 && twiml.contains("已确认"), "{status} {twiml}");
    assert_eq!(server.get("incidents/1")["acknowledged"]["by"], "primary (phone)");
    wait_for_outcome(&server, "值班", "answered", 1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn replica_that_takes_over_polls_the_call_and_calls_the_next_user() {
    let (provider, config) = start_provider(Alibaba, "");
    let config = format!("{config}database: '{}'\n", Postgres::shared().create_database());
    let leader = ServerProcess::start(BINARY, &config);
    open_incident(&leader);
    let standby = ServerProcess::start(BINARY, &config);
    leader.kill();
    release_outcomes(&provider);
    wait_for_second_user(&provider);
    assert_eq!(get_first_delivery(&standby)["state"], "unanswered");
}

#[test]
fn tencent_call_without_a_callback_is_only_sent() {
    let (provider, _) = start_provider(Tencent, "");
    let channel = format!("  duty: {{{}, to: 13800000100}}", provider.format_channel_keys());
    let server = start_server(&channel, [("duty", build_critical(1)), ("duty", build_critical(2))]);
    wait_for_outcome(&server, "duty", "sent", 2);
    assert!(server.stop().success());
    for (incident_id, expected) in [(1, DeliveryState::Sent), (2, DeliveryState::Counted)] {
        let deliveries = write_to_store(server.working_directory(), move |db| outbox::list_deliveries(db, incident_id));
        assert_eq!((deliveries[0].state, deliveries[0].call_outcome), (expected, None));
    }
}

#[test]
fn check_rejects_a_mainland_number_for_twilio_and_an_unusable_callback() {
    let (_provider, config) = start_provider(Twilio, "");
    let with_own_number = start_provider(Twilio, "to: '+86 138 0000 0000'").1;
    for (config, expected) in [
        (config.replace("+14155550101", "+8613800000101"), "user `secondary`: Twilio does not call mainland China"),
        (with_own_number, "Twilio does not call mainland China"),
        (start_provider(Tencent, "callback_secret: short").1, "callback_secret: must be at least 16"),
        (start_provider(Alibaba, "ack_template_id: TTS_2").1, "ack_template_id: needs `from`"),
    ] {
        let error =
            ServerProcess::builder(BINARY, &config).run_cli(&["check", "--config", "dlq-warden.yml"]).expect_failure();
        assert!(error.contains(expected), "{error}");
    }
}
