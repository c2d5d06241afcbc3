//! Sign-in through a real OpenID Connect provider, over plain HTTP, and what `check` says about it.

use reqwest::Url;
use serde_json::{Value, json};
use testbed::{Certificates, CookieClient, OidcProvider, ServerProcess, http_client, wait_until_equal};

use crate::api::fixture::{VIEWER_TOKEN, build_config};

use crate::BINARY;
pub const BINDINGS: &str = "bindings: [{team: payments, role: operator}, {team: 4711, role: viewer}]";

/// Returns a configuration whose `auth.oidc` has `oidc_keys`, and whose `auth` also has `auth_keys`.
pub fn build_oidc_config(oidc_keys: &str, auth_keys: &str) -> String {
    build_config(&format!(
        "external_url: '{{url}}'\ntokens: {{reader: {{role: viewer, token: {VIEWER_TOKEN}}}}}\n\
         auth: {{oidc: {{{oidc_keys}}}, {auth_keys}}}"
    ))
}

pub fn list_users() -> Value {
    json!({
        "u1": {"preferred_username": "responder", "email": "responder@example.com", "groups": ["staff", "payments"]},
        "u2": {"email": "oncall@example.com", "groups": "payments"},
        "u3": {"groups": [4711], "realm_access": {"roles": ["payments"]}},
        "u4": {"preferred_username": "admin", "groups": ["Payments", "payments-2", "<b>"]},
        "u5": {"preferred_username": "contractor"},
        "u6": {"preferred_username": "auditor", "groups": {"payments": true}},
    })
}

/// Returns a provider, a server that uses it, and the server's configuration.
fn start_installation() -> (OidcProvider, ServerProcess, String) {
    let provider = OidcProvider::start(None);
    let config = build_oidc_config(&provider.client_config(), BINDINGS);
    let warden = ServerProcess::start(BINARY, &config);
    provider.configure(&warden.url("/"), &list_users(), false);
    (provider, warden, config)
}

/// Reloads `config`, and waits until it applies.
pub fn reload_config(warden: &ServerProcess, config: &str) {
    let count_reloads = || warden.read_log().matches("configuration reloaded").count();
    let expected_count = count_reloads() + 1;
    warden.write_config(config);
    warden.reload();
    wait_until_equal("reloads", expected_count, count_reloads);
}

#[track_caller]
pub fn assert_page((status, page): (u16, String), expected_status: u16, expected_text: &str) {
    assert!(status == expected_status && page.contains(expected_text), "expected {expected_text:?} in {status} {page}");
}

#[test]
#[ignore = "needs Node.js"]
fn name_and_teams_come_from_the_id_token_or_from_userinfo() {
    let (provider, warden, config) = start_installation();
    let root = warden.url("/");
    let sign_in = |user| {
        let mut client = CookieClient::default();
        assert_page(client.sign_in(&root, user), 303, "");
        client.get_page(&root)
    };
    for has_claims_in_id_token in [false, true] {
        provider.configure(&root, &list_users(), has_claims_in_id_token);
        assert_page(sign_in("u1"), 200, ">oidc:responder</span>");
        assert_page(sign_in("u2"), 200, ">oidc:oncall@example.com</span>");
        assert_page(sign_in("u3"), 200, ">oidc:u3 <span class=\"badge\">");
        for (user, expected_text) in [
            ("u4", "You are oidc:admin, and none of your teams has access"),
            ("u5", "claim `groups` is in neither"),
            ("u6", "claim `groups` is neither a string nor a list"),
        ] {
            let mut client = CookieClient::default();
            let response = client.sign_in(&root, user);
            assert!(!response.1.contains("<b>"));
            assert_page(response, 403, expected_text);
            assert_eq!(client.get_page(&warden.url("/jobs")).0, 401);
        }
    }
    let entry = warden.get("audit?action=sign_in&actor=oidc:responder")["entries"][0].take();
    assert_eq!(entry["detail"], "subject \"u1\"");
    wait_until_equal("the failure", json!("sign_in_failed"), || {
        warden.get("audit?actor=oidc:admin")["entries"][0]["action"].clone()
    });

    reload_config(&warden, &config.replace("client_id", "teams_claim: realm_access.roles, name_claim: sub, client_id"));
    assert_page(sign_in("u3"), 200, ">oidc:u3</span>");
}

#[test]
#[ignore = "needs Node.js"]
fn callback_that_fails_a_check_starts_no_session() {
    let (provider, warden, config) = start_installation();
    let mut client = CookieClient::default();
    let start_flow = |client: &mut CookieClient| client.follow_redirect(http_client().get(warden.url("/oidc-sign-in")));
    let replace_parameter = |url: &Url, name: &str, value: &str| {
        let mut changed_url = url.clone();
        let other_pairs = url.query_pairs().filter(|(key, _)| key != name);
        changed_url.query_pairs_mut().clear().extend_pairs(other_pairs).append_pair(name, value);
        changed_url
    };
    let finish_flow = |client: &mut CookieClient, url: Url, fields: &[(&str, &str)]| {
        let callback_url = client.submit_login(url, fields);
        client.get_page(callback_url.as_str())
    };
    let login_fields = &[("user", "u1")][..];

    let url = replace_parameter(&start_flow(&mut client), "nonce", "another");
    assert_page(finish_flow(&mut client, url, login_fields), 401, "Invalid nonce");
    let url = replace_parameter(&start_flow(&mut client), "state", "another");
    assert_page(finish_flow(&mut client, url, login_fields), 401, "not started in this browser");
    let url = replace_parameter(&start_flow(&mut client), "code_challenge", &"A".repeat(43));
    assert_page(finish_flow(&mut client, url, login_fields), 401, "invalid_grant");
    let url = start_flow(&mut client);
    assert_page(finish_flow(&mut client, url, &[("deny", "1")]), 401, "access_denied");
    provider.set_fault(Some("foreign_key"));
    assert_page(client.sign_in(&warden.url("/"), "u1"), 401, "Signature verification failed");
    provider.set_fault(None);

    // A callback works once, and only in the browser that started it, whatever other tabs have started since.
    let url = start_flow(&mut client);
    start_flow(&mut client);
    let callback_url = client.submit_login(url, login_fields);
    assert_page(CookieClient::default().get_page(callback_url.as_str()), 401, "not started in this browser");
    assert_page(client.clone().get_page(callback_url.as_str()), 303, "");
    assert_page(client.get_page(callback_url.as_str()), 401, "invalid_grant");

    reload_config(&warden, &config.replace(OidcProvider::CLIENT_SECRET, "a-wrong-secret-0123456789"));
    assert_page(client.sign_in(&warden.url("/"), "u1"), 401, "invalid_client");
    assert_eq!(client.get_page(&warden.url("/jobs")).0, 401);
    assert!(!warden.read_log().contains("0123456789"));
}

#[test]
#[ignore = "needs Node.js"]
fn session_follows_the_bindings_and_survives_a_restart_without_the_provider() {
    let (provider, mut warden, config) = start_installation();
    let (mut client, jobs_url) = (CookieClient::default(), warden.url("/jobs"));
    client.sign_in(&warden.url("/"), "u1");
    provider.set_listening(false);
    warden.restart();
    assert_page(CookieClient::default().get_page(&warden.url("/oidc-sign-in")), 503, "cannot be reached");
    let silence = [("group", "G"), ("ends_at", "2h"), ("reason", "planned work")];
    assert_eq!(client.submit_form(&jobs_url, &warden.url("/silences"), &silence), 303);
    assert_eq!(warden.get("audit?action=silence")["entries"][0]["actor"], "oidc:responder");
    assert_eq!(client.send_request(http_client().post(warden.url("/silences")).form(&silence)).status(), 403);
    assert_eq!(client.get_page(&warden.url("groups")).0, 401);

    reload_config(&warden, &config.replace("role: operator", "role: viewer"));
    assert_eq!(client.submit_form(&jobs_url, &warden.url("/silences"), &silence), 403);
    reload_config(&warden, &config.replace(BINDINGS, "bindings: []"));
    assert_page(client.get_page(&jobs_url), 403, "none of your teams has access");
    reload_config(&warden, &config.replace("client_id: dlq-warden", "client_id: another"));
    assert_page(client.get_page(&jobs_url), 401, "Your session has ended");
    reload_config(&warden, &config);
    assert_eq!(client.get_page(&jobs_url).0, 200);
}

#[test]
#[ignore = "needs Node.js"]
fn provider_that_does_not_respond_times_out() {
    let (provider, warden, _) = start_installation();
    provider.set_fault(Some("no_response"));
    assert_page(CookieClient::default().get_page(&warden.url("/oidc-sign-in")), 503, "timed out");
}

#[test]
#[ignore = "needs Node.js"]
fn check_names_an_untrusted_mismatched_or_unreachable_issuer() {
    let certificates = Certificates::generate();
    let provider = OidcProvider::start(Some(&certificates));
    provider.configure("https://dlq.invalid", &list_users(), false);
    let trusting_keys = format!("{}, tls: {{ca_file: '{}'}}", provider.client_config(), certificates.ca.display());
    let assert_check = |oidc_keys: &str, flags: &[&str], expected_level: &str, expected_text: &str| {
        let builder = ServerProcess::builder(BINARY, &build_oidc_config(oidc_keys, BINDINGS));
        let output = builder.run_cli(&[&["check", "--config", "dlq-warden.yml"], flags].concat());
        let line = output.stdout.lines().find(|line| line.contains(provider.issuer())).unwrap_or_default();
        assert!(line.starts_with(expected_level) && line.contains(expected_text), "{output:?}");
        assert_eq!(output.status.success(), expected_level != "FAIL");
    };
    assert_check(&trusting_keys, &[], "ok", "/oidc-callback");
    assert_check(&provider.client_config(), &[], "warn", "cert");
    let issuer_with_slash = format!("{}/", provider.issuer());
    assert_check(&trusting_keys.replace(provider.issuer(), &issuer_with_slash), &[], "FAIL", "unexpected issuer");
    provider.set_listening(false);
    assert_check(&trusting_keys, &[], "warn", "the provider is unavailable");
    assert_check(&trusting_keys, &["--connect"], "FAIL", "the provider is unavailable");
}

#[test]
fn check_names_invalid_auth_settings() {
    let proxy = "proxy: {user_header: X-User, teams_header: X-Teams, trusted_addresses: [127.0.0.1]}";
    let with_binding = |keys: &str| format!("auth: {{{proxy}, bindings: [{{{keys}}}]}}");
    let with_proxy = |from, to| format!("auth: {{{}}}", proxy.replace(from, to));
    let with_issuer = |issuer: &str| format!("auth: {{oidc: {{issuer: '{issuer}', client_id: a}}}}");
    for (yaml, expected_text) in [
        (with_binding("team: a, role: admin"), "auth.bindings.0.role: unknown value `admin`"),
        (with_binding("team: a, role: reporter"), "role: reporter is for tokens"),
        (with_binding("team: ' ', role: viewer"), "team: must not be empty"),
        (with_binding("role: viewer"), "needs the key `team`"),
        (with_binding("team: '*', role: viewer"), "team: is not a glob"),
        (with_binding("team: 'a,b', role: viewer"), "team: can match nobody"),
        (with_binding("team: a, role: viewer, groups: [PAY_.*]"), "groups.0: is a glob, not a regular expression"),
        (with_binding("team: a, role: viewer, groups: []"), "groups: is empty"),
        (with_binding("team: a, role: viewer, group: [A]"), "unknown key `group`"),
        (with_binding("team: a, role: viewer, clusters: [production-shanghai]"), "no cluster `production-shanghai`"),
        ("auth: {bindings: [{team: a, role: viewer}]}".into(), "auth.bindings.0: can match nobody"),
        (with_proxy("127.0.0.1", "192.168.100.300/24"), "`192.168.100.300/24` is not an IP address"),
        (with_proxy("127.0.0.1", "0.0.0.0/0"), "includes every address"),
        (with_proxy("127.0.0.1", ""), "must list the gateway's addresses"),
        (with_proxy("X-User", "'X User'"), "user_header: must be a header's name"),
        (with_issuer("sso.invalid"), "issuer: must be a URL"),
        (with_issuer("https://sso.invalid"), "needs `external_url`"),
        (
            format!("auth: {{{proxy}}}\ntokens: {{'proxy:responder': {{role: viewer, token: {VIEWER_TOKEN}}}}}"),
            "starts like the name of a person",
        ),
    ] {
        let output = ServerProcess::builder(BINARY, &build_config(&yaml)).run_cli(&["check", "-c", "dlq-warden.yml"]);
        let error = output.expect_failure();
        assert!(error.contains(expected_text), "{yaml}: {error}");
    }
}
