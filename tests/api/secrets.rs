//! No error repeats a secret, wherever it was typed.

use std::fs;

use crate::BINARY;
use testbed::{Certificates, ServerProcess, allocate_port};

use crate::api::fixture::build_config;

const SECRET: &str = "Zq7xK9mPw2LvN4cRt8Yb";
/// Too short and plain to be recognized by its form.
const PASSWORD: &str = "hunter2";
const NUMBER: &str = "8675309123";

#[test]
fn check_never_repeats_a_secret() {
    let robot = "channels:\n  ops:\n    type: dingtalk\n    url: https://robot.invalid/";
    let oidc = "external_url: https://dlq.invalid\nauth:\n  oidc:\n    client_id: a";
    let cluster = "clusters:\n  - namesrv: mq.invalid:9876";
    let cases = [
        (format!("{robot}\n    secret_file: {PASSWORD}"), "line 5: channels.ops.secret_file: cannot read <hidden>"),
        (format!("{robot}\n    secret_file: {NUMBER}"), "secret_file"),
        (format!("{robot}\n    secret_file: /{SECRET}/{PASSWORD}"), "cannot read /<hidden>"),
        (format!("{robot}\n    secret_file: ${{THE_SECRET}}"), "`secret` the value itself"),
        (format!("database_file: postgres://u:{PASSWORD}@db.invalid/a"), "database_file"),
        (format!("tokens: {{a: {{role: viewer, token_file: {SECRET}}}}}"), "token_file"),
        (format!("{oidc}\n    issuer: https://sso.invalid\n    client_secret_file: {PASSWORD}"), "client_secret_file"),
        (format!("tls: {{cert_file: cert.pem, key_file: {SECRET}}}"), "cannot read a PEM private key"),
        (format!("tls: {{cert_file: {SECRET}, key_file: a}}"), "cannot read certificates"),
        ("tls: {cert_file: cert.pem, key_file: one-line.pem}".into(), "invalid PEM"),
        (format!("{cluster}\n    tls: {{ca_file: {SECRET}}}"), "cannot read certificates"),
        (format!("clusters: [{{namesrv: 'a:1;http://u:{PASSWORD}@mq.invalid:9876'}}]"), "not a name server's address"),
        (format!("clusters: [{{namesrv: ['u:{PASSWORD}@mq.invalid:9876']}}]"), "not a name server's address"),
        (format!("external_url: 'https://u:{PASSWORD}@dlq.invalid:port/'"), "external_url"),
        (format!("{oidc}\n    issuer: https://u:{PASSWORD}@sso.invalid"), "without credentials"),
        (format!("heartbeat_url: ftp://u:{PASSWORD}@a.invalid/"), "heartbeat_url"),
        (format!("defaults: {{log_url: 'ftp://u:{PASSWORD}@logs.invalid/'}}"), "log_url"),
        (format!("tokens: {{a: {{role: {SECRET}, token: viewer}}}}"), "tokens.a.role: unknown value <hidden>"),
        ("tokens: {a: {role: '${THE_SECRET}', token: viewer}}".into(), "unknown value <hidden>"),
        ("tokens: {a: {role_file: secret.txt, token: viewer}}".into(), "unknown value <hidden>"),
        (format!("channels: {{a: {{type: 'https://robot.invalid/?token={PASSWORD}'}}}}"), "channels.a.type"),
        (format!("tokens: {{a: {NUMBER}}}"), "tokens.a: invalid type: integer <hidden>"),
        (format!("tokens: {{a: {NUMBER}.5}}"), "tokens.a"),
        (format!("tokens: {{{SECRET}: viewer}}"), "line 1: tokens.<hidden>"),
        (format!("tokens: {{{SECRET}: a, {SECRET}: b}}"), "duplicate key"),
        (format!("tokens: {{a: {{role: viewer, {SECRET}}}}}"), "unknown key <hidden>"),
        (format!("tokens: {{a: {{role: viewer, token: abc,{PASSWORD}}}}}"), "put that value in quotes"),
        (format!("tokens: {{a: {{role: viewer, token: abc,{PASSWORD}=}}}}"), "quote the previous value"),
        (format!("tokens: {{a: {{role: viewer, token={PASSWORD}}}}}"), "write `token: …`"),
        (format!("{robot}\n    secret: ${{{SECRET}}}"), "is not set"),
        (format!("{robot}\n    secret: a${{{PASSWORD}}}"), "for a literal"),
        (format!("{robot}\n    secret: {NUMBER}{NUMBER}{NUMBER}"), "line 5: a value is a very long number"),
        (format!("{robot}\n    secret: !!int {PASSWORD}"), "line 5"),
        (format!("{robot}\n    secret: !{PASSWORD}"), "line 5"),
        (format!("{robot}\n    secret: *{PASSWORD}"), "line 5"),
        (format!("{robot}\n    secret: \"{PASSWORD}\\q\""), "line 5"),
        (format!("{robot}\n    secret: {PASSWORD}: a"), "line 5"),
        (format!("{robot}\n    secret: [{PASSWORD}]"), "line 5"),
        (format!("{robot}\n    secret: {{{PASSWORD}}}"), "line 5"),
        (format!("{robot}\n    secret:{PASSWORD}\n    language: zh"), "no space after `secret:`"),
    ];
    let certificates = Certificates::generate();
    let mut mismatches = Vec::new();
    for (yaml, expected_text) in cases {
        let builder = ServerProcess::builder(BINARY, &yaml).env("THE_SECRET", SECRET);
        let directory = builder.working_directory();
        fs::copy(&certificates.server_cert, directory.join("cert.pem")).unwrap();
        fs::write(directory.join("one-line.pem"), format!("-----BEGIN PRIVATE KEY----- {SECRET} -----END")).unwrap();
        fs::write(directory.join("secret.txt"), SECRET).unwrap();
        let output = builder.run_cli(&["check", "--config", "dlq-warden.yml"]);
        let text = output.stdout + &output.stderr;
        let has_secret = [SECRET, PASSWORD, NUMBER].iter().any(|secret| text.contains(secret));
        if output.status.success() || has_secret || !text.contains(expected_text) {
            mismatches.push(format!("{yaml} => {text}"));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn reload_and_the_command_line_never_repeat_a_secret() {
    let warden = ServerProcess::start(BINARY, &build_config(""));
    warden.write_config(&build_config(&format!("tokens: {{a: {{role: viewer, token_file: {SECRET}}}}}")));
    warden.reload();
    warden.wait_for_log("tokens.a.token_file: cannot read");
    let mut text = warden.read_log();
    text += &warden.run_cli(&["groups", "--token-file", SECRET]).expect_failure();
    text += &warden.run_cli(&["groups", "--url", &format!("ftp://u:{SECRET}@dlq.invalid")]).expect_failure();
    let url = format!("http://u:{SECRET}@127.0.0.1:{}", allocate_port());
    text += &warden.run_cli(&["groups", "--url", &url]).expect_failure();
    text += &warden.run_cli(&["check", "--namesrv", &url]).expect_failure();
    assert!(!text.contains(SECRET), "{text}");
}
