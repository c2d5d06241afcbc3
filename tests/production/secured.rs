//! Tests of access control and TLS, with exactly the grants that docs/operations.md gives.

use serde_json::json;
use testbed::{
    Behaviour, Certificates, Cluster, CommandOutput, FaultProxy, Message, MockWebhook, ServerProcess, Version,
    wait_until_equal,
};

use crate::production::{
    BINARY, count_deliveries_by_key, expect_one_delivery_per_key, start_resend_job, wait_until_archived,
};

const OPERATIONS_DOC: &str = include_str!("../../docs/operations.md");
const SEND_REQUEST_CODE: i32 = 310;
const SECRET: &str = "change-this-secret";

/// Returns the YAML block under "ACL 1.0".
fn read_documented_account() -> &'static str {
    let (_, section) = OPERATIONS_DOC.split_once("### ACL 1.0").unwrap();
    section.split("```").nth(1).unwrap().split_once("accounts:\n").unwrap().1
}

/// Returns the rows of the table under "ACL 2.0" that are for `purpose`.
fn read_documented_grants(purpose: &str) -> Vec<(&'static str, &'static str)> {
    let (_, section) = OPERATIONS_DOC.split_once("### ACL 2.0").unwrap();
    let rows =
        section.lines().map(|line| line.split('|').map(|cell| cell.trim_matches([' ', '`'])).collect::<Vec<_>>());
    let grants: Vec<_> = rows.filter(|row| row.get(1) == Some(&purpose)).map(|row| (row[2], row[3])).collect();
    assert!(!grants.is_empty(), "no grants for {purpose} are documented");
    grants
}

fn build_config(cluster: &Cluster, account: &str, secret: &str, tls: bool) -> String {
    let mut config = format!("{}    access_key: {account}\n    secret_key: {secret}\n", cluster.server_config());
    if tls {
        let Certificates { ca, client_cert, client_key, .. } = cluster.certificates();
        config += &format!("    tls: {{ca_file: {ca:?}, cert_file: {client_cert:?}, key_file: {client_key:?}}}\n");
    }
    config
}

fn run_check(server: &ServerProcess) -> CommandOutput {
    server.run_cli(&["check", "--connect", "--config", "dlq-warden.yml"])
}

/// Exercises the retry alert, polling and archiving and, after `allow_recovery` has run, resending. With a `proxy`, two
/// send responses are dropped, so that the in-doubt scan runs too.
fn assert_full_workflow_succeeds(
    cluster: &Cluster,
    config: &str,
    proxy: Option<&FaultProxy>,
    allow_recovery: impl FnOnce(&ServerProcess),
) {
    let webhook = MockWebhook::start();
    let alert_config = format!(
        "defaults: {{alerts: {{retrying: {{attempts: 2, messages: 3}}}}}}\nchannels: {{hook: {{type: webhook, url: '{}'}}}}",
        webhook.url("/")
    );
    cluster.create_topic("orders");
    let consumer = cluster.consumer("payments", "orders").max_retries(3).behaviour(Behaviour::Fail).start();
    let config = proxy.map_or(config.into(), |proxy| config.replace(cluster.namesrv(), &proxy.namesrv()));
    let server = ServerProcess::start(BINARY, &format!("{config}{alert_config}"));
    server.wait_for_backlog("payments", 0);
    cluster.send_many(&Message::new("orders").keys("order-{n}"), 0..5);
    webhook.wait_for_alert("firing", &[("alertname", "RocketMQMessageRetrying"), ("group", "payments")]);
    wait_until_archived(&server, "payments", 5);
    assert!(!server.read_log().contains("denied"), "{}", server.read_log());

    allow_recovery(&server);
    let report = run_check(&server).expect_success();
    assert!(report.contains("concurrent: %RETRY%payments"), "{report}");
    assert_eq!(cluster.count_records("%RETRY%payments"), 5 * 3, "check wrote to the retry topic");
    consumer.set_behaviour(Behaviour::Succeed);
    proxy.inspect(|proxy| proxy.drop_responses(SEND_REQUEST_CODE, 2));
    start_resend_job(&server, "payments", 200);
    server.wait_for_backlog("payments", 0);
    assert!(proxy.is_none_or(|proxy| proxy.dropped_response_count() == 2));
    assert_eq!(count_deliveries_by_key(&consumer), expect_one_delivery_per_key(5));
    assert!(!server.read_log().contains(SECRET));
}

/// Asserts that `up` is 0, that no backlog is exported, and that both the log and `check` contain `expected_cause`.
fn assert_access_denied(config: &str, expected_cause: &str) {
    let server = ServerProcess::start(BINARY, config);
    server.wait_for_log(expected_cause);
    wait_until_equal("rocketmq_dlq_up", Some(0.0), || server.get_metric("rocketmq_dlq_up", &[]));
    assert_eq!(server.get_metric("rocketmq_dlq_backlog_messages", &[]), None);
    let output = run_check(&server);
    assert!(!output.status.success() && output.stdout.contains(expected_cause), "{output:#?}");
}

fn run_acl_1_scenario(tls: bool) {
    let builder = Cluster::builder(Version::V4_9_7).acl_1(read_documented_account());
    let cluster = if tls { builder.tls() } else { builder }.start();
    assert_full_workflow_succeeds(&cluster, &build_config(&cluster, "dlq-warden", SECRET, tls), None, |_| ());
    assert_access_denied(
        &build_config(&cluster, "dlq-warden", "mistyped-secret", tls),
        "check access_key and secret_key",
    );
    if tls {
        assert_access_denied(&build_config(&cluster, "dlq-warden", SECRET, false), "cannot list brokers");
    }
}

fn run_acl_2_scenario(tls: bool) {
    let builder = Cluster::builder(Version::V5_5_1).acl_2();
    let cluster = if tls { builder.tls() } else { builder }.start();
    cluster.create_user("dlq-warden", SECRET, &read_documented_grants("Monitoring"));
    let proxy = (!tls).then(|| FaultProxy::start(&cluster));
    assert_full_workflow_succeeds(
        &cluster,
        &build_config(&cluster, "dlq-warden", SECRET, tls),
        proxy.as_ref(),
        |server| {
            assert!(run_check(server).stdout.contains("grant Sub on Group:payments"), "{:#?}", run_check(server));
            cluster.add_grants("dlq-warden", &read_documented_grants("Recovering"));
        },
    );
    cluster.create_user("unprivileged", SECRET, &[("Topic:other", "Get")]);
    assert_access_denied(&build_config(&cluster, "unprivileged", SECRET, tls), "grant Get and List on Group:*");
}

#[test]
#[ignore = "needs Java and Maven"]
fn documented_acl_1_account_works() {
    run_acl_1_scenario(false);
}

#[test]
#[ignore = "needs Java and Maven"]
fn documented_acl_2_grants_work() {
    run_acl_2_scenario(false);
}

#[test]
#[ignore = "needs Java and Maven"]
fn failure_in_unreadable_delay_queue_is_not_recovered() {
    let cluster = Cluster::builder(Version::V5_5_1).acl_2().start();
    cluster.create_user("dlq-warden", SECRET, &read_documented_grants("Monitoring"));
    cluster.add_grants("dlq-warden", &read_documented_grants("Recovering"));
    cluster.create_topic("orders");
    let builder = cluster.consumer("payments", "orders").max_retries(i32::MAX.cast_unsigned());
    let _consumer = builder.behaviour(Behaviour::Fail).start();
    let mut server = ServerProcess::start(BINARY, &build_config(&cluster, "dlq-warden", SECRET, false));
    let resend_letter = |server: &ServerProcess, letter_count, expected_stage: &str| {
        cluster.send(&Message::dead_letter("payments").origin_topic("orders"));
        wait_until_equal("letters", Some(letter_count), || server.get("letters")["letters"].as_array().map(Vec::len));
        let job = server.post("jobs", json!({"action": "resend", "filter": {"group": "payments"}}));
        let get_stages = || server.get(&format!("jobs/{}", job["id"]))["resends"].clone();
        wait_until_equal("the job's resends", json!({expected_stage: 1}), get_stages);
    };
    resend_letter(&server, 1, "unconfirmed");
    server.wait_for_log("Get on Topic:SCHEDULE_TOPIC_XXXX");

    cluster.add_grants("dlq-warden", &read_documented_grants("Confirming"));
    server.restart();
    resend_letter(&server, 2, "retrying");
}

#[test]
#[ignore = "needs Java, Maven and openssl"]
fn documented_acl_1_account_works_over_tls() {
    run_acl_1_scenario(true);
}

#[test]
#[ignore = "needs Java, Maven and openssl"]
fn documented_acl_2_grants_work_over_tls() {
    run_acl_2_scenario(true);
}
