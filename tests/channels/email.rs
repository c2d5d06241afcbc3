//! Email through a real SMTP server.

use testbed::{Certificates, MockWebhook, SmtpEncryption, SmtpServer};

use crate::channels::*;

/// Returns a line of `channels` for a channel that submits to `server`.
fn format_channel(name: &str, server: &SmtpServer, extra_keys: &str) -> String {
    format!("  {name}: {{type: email, url: '{}', from: '死信告警 <dlq@example.com>', {extra_keys}}}\n", server.url())
}

fn format_credentials(password: &str) -> String {
    format!("to: ops@example.com, username: warden, password: {password}")
}

#[test]
#[ignore = "needs Python and OpenSSL"]
fn both_kinds_of_tls_verify_the_server_before_authenticating() {
    let (certificates, other_certificates) = (Certificates::generate(), Certificates::generate());
    for (encryption, language, expected_subject) in [
        (
            SmtpEncryption::StartTls(&certificates),
            "en",
            "RocketMQ warning: this is a test from dlq-warden, and nothing is wrong",
        ),
        (SmtpEncryption::ImplicitTls(&certificates), "zh", "【警告】RocketMQ 这是 dlq-warden 的测试通知，无需处理"),
    ] {
        let server = SmtpServer::start(encryption);
        let send_test = |password: &str, trusted: &Certificates| {
            let tls = format!("tls: {{ca_file: '{}'}}", trusted.ca.display());
            let keys = format!("{}, {tls}, language: {language}", format_credentials(password));
            configure_server(&format_channel("mail", &server, &keys)).run_cli(&["notify-test", "mail"])
        };

        let error = send_test(SmtpServer::PASSWORD, &other_certificates).expect_failure();
        assert!(error.contains("certificate") && server.count_logins() == 0, "{error}");
        let error = send_test("wrong-credential", &certificates).expect_failure();
        assert!(error.contains("535") && !error.contains("wrong-credential"), "{error}");

        send_test(SmtpServer::PASSWORD, &certificates).expect_success();
        let [email] = &server.list_emails()[..] else { panic!("expected one email") };
        assert!(email.is_encrypted && email.is_authenticated, "{email:?}");
        assert_eq!(email.headers["subject"], expected_subject);
        assert_eq!(email.headers["from"], "死信告警 <dlq@example.com>");
        assert!(email.text.contains("SAMPLE-1") && email.html.contains("SAMPLE-1"), "{email:?}");
    }
}

#[test]
#[ignore = "needs Python"]
fn server_without_starttls_gets_a_password_only_if_the_channel_allows_it() {
    let server = SmtpServer::start(SmtpEncryption::None);
    let send_test = |extra_keys: &str| {
        let keys = format!("{}, {extra_keys}", format_credentials(SmtpServer::PASSWORD));
        configure_server(&format_channel("mail", &server, &keys)).run_cli(&["notify-test", "mail"])
    };
    for (extra_keys, expected) in
        [("", "STARTTLS"), ("allow_plaintext_password: true", "STARTTLS"), ("tls: off", "plain text")]
    {
        let error = send_test(extra_keys).expect_failure();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!((server.count_logins(), server.list_emails().len()), (0, 0));

    send_test("tls: off, allow_plaintext_password: true").expect_success();
    assert!(server.list_emails()[0].is_authenticated);
}

#[test]
#[ignore = "needs Python"]
fn values_stay_text_in_headers_and_html() {
    let server = SmtpServer::start(SmtpEncryption::None);
    let mut notification = build_critical(1);
    notification.details.keys = vec!["a\r\nBcc: x@y".into(), "=?utf-8?b?5q275L+h?=".into(), "<b>\"1\" & 2</b>".into()];
    let keys = "tls: off, to: ops@example.com, templates: {title: '{{ keys | join(\" \") }}'}";
    let _server = start_server(&format_channel("mail", &server, keys), [("mail", notification)]);

    let email = &server.wait_for_emails(1)[0];
    assert_eq!(email.recipients, ["ops@example.com"]);
    assert_eq!(email.headers["subject"], "a Bcc: x@y =？utf-8?b?5q275L+h?= <b>\"1\" & 2</b>");
    assert_eq!((email.headers.get("bcc"), &*email.headers["importance"]), (None, "high"));
    assert!(
        email.text.contains("<b>\"1\" & 2</b>\n") && email.text.contains("Acknowledge: https://dlq.example.com/ack/1")
    );
    assert!(
        email.html.contains("&lt;b&gt;&quot;1&quot; &amp; 2&lt;/b&gt;") && !email.html.contains("<b>"),
        "{email:?}"
    );
    assert!(email.html.contains(r#"<a href="https://dlq.example.com/groups?name=a&amp;tab=b">Open console</a>"#));
}

#[test]
#[ignore = "needs Python"]
fn burst_is_one_digest_that_counts_the_rest_when_it_exhausts_the_budget() {
    let server = SmtpServer::start(SmtpEncryption::None);
    let channel = format_channel("mail", &server, "tls: off, to: ops@example.com, budget: [{max: 1, per: 1h}]");
    let warden = start_server(&channel, (1..=300).map(|id| ("mail", build_critical(id))));
    wait_for_outcome(&warden, "mail", "sent", 300);

    let [email] = &server.list_emails()[..] else { panic!("expected one email") };
    assert_eq!(email.headers["subject"], "RocketMQ: 300 incidents (300 CRITICAL)");
    assert!(email.text.contains("ORDERS-0200") && email.text.contains("100 more left out"), "{}", email.text);
}

#[test]
#[ignore = "needs Python"]
fn rejections_are_retried_skipped_or_diverted_and_no_address_is_logged() {
    let [busy_server, server] = [(); 2].map(|()| SmtpServer::start(SmtpEncryption::None));
    busy_server.enqueue_data_reply("451 4.7.1 try again later");
    let webhook = MockWebhook::start();
    let channels = [
        format_channel("busy", &busy_server, "tls: off, to: ops@example.com"),
        format_channel("team", &server, "tls: off, to: [unknown1@example.com, ops@example.com]"),
        format_channel("gone", &server, "tls: off, to: unknown2@example.com, fallback: hook"),
        format!("  hook: {{type: webhook, url: '{}'}}\n", webhook.url("/")),
    ];
    let queue = [("busy", build_critical(1)), ("team", build_critical(2)), ("gone", build_critical(3))];
    let warden = start_server(&channels.concat(), queue);
    ["busy", "team", "hook"].iter().for_each(|channel| wait_for_outcome(&warden, channel, "sent", 1));

    assert_eq!(busy_server.list_emails().len(), 1);
    assert_eq!(Vec::from_iter(server.list_emails().into_iter().map(|email| email.recipients)), [["ops@example.com"]]);
    let log = warden.read_log();
    assert!(log.contains("rejected some of the addresses") && !log.contains("@example.com"), "{log}");
    assert!(warden.run_cli(&["notify-test", "team"]).expect_failure().contains("no such user"));
    let deliveries = stop_and_list_deliveries(&warden, 3);
    assert_eq!(list_channel_states(&deliveries), [("gone", DeliveryState::Diverted), ("hook", DeliveryState::Sent)]);
}

#[test]
#[ignore = "needs Python"]
fn each_user_gets_an_email_at_their_own_address() {
    let server = SmtpServer::start(SmtpEncryption::None);
    let users = "users: {primary: {email: primary@example.com}, secondary: {email: secondary@example.com}}\n\
                 escalations: {default: {critical: [{to: [mail], users: [primary, secondary]}]}}\n";
    let queue = [(1, "primary"), (2, "secondary")]
        .map(|(id, user)| ("mail", Notification { recipients: vec![user.into()], ..build_critical(id) }));
    let _server = start_server(&(format_channel("mail", &server, "tls: off") + users), queue);
    let emails = server.wait_for_emails(2);
    let mut recipients = Vec::from_iter(emails.iter().map(|email| email.recipients.join(" ")));
    recipients.sort();
    assert_eq!(recipients, ["primary@example.com", "secondary@example.com"]);
}

#[test]
fn invalid_settings_name_their_cause() {
    for (keys, expected) in [
        ("url: 'http://127.0.0.1:1'", "smtps://HOST"),
        ("url: 'smtp://127.0.0.1:465'", "needs smtps:// for port 465"),
        ("url: 'smtps://me:hunter2@127.0.0.1:1'", "takes only a host and a port"),
        ("url: 'smtps://127.0.0.1:1', tls: off", "cannot be off"),
        ("url: 'smtps://127.0.0.1:1', tls: {ca_file: absent.pem}", "cannot read certificates"),
        ("url: 'smtps://127.0.0.1:1', username: me", "both `username` and `password`"),
    ] {
        let channel = format!("  mail: {{type: email, from: dlq@example.com, to: ops@example.com, {keys}}}\n");
        let error = configure_server(&channel).run_cli(&["notify-test", "mail"]).expect_failure();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{keys}: {error}");
    }
    for to in ["ops", "[]", "\"ops@example.com\\nBcc: x@example.com\""] {
        let channel = format!("  mail: {{type: email, url: 'smtps://127.0.0.1:1', from: dlq@example.com, to: {to}}}\n");
        let error = configure_server(&channel).run_cli(&["notify-test", "mail"]).expect_failure();
        assert!(error.contains("`to` must be 1 to 100 email addresses"), "{to}: {error}");
    }
}
