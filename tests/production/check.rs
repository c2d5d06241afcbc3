//! Tests of `dlq-warden check` and `dlq-warden schema`.

use testbed::{Cluster, CommandOutput, Message, ServerProcess, Version, allocate_port};

use crate::production::BINARY;

fn run_check(config: &str, flags: &[&str]) -> CommandOutput {
    let builder = ServerProcess::builder(BINARY, config);
    let output = builder.run_cli(&[&["check", "--config", "dlq-warden.yml"], flags].concat());
    assert!(!builder.working_directory().join("dlq-warden-data").exists(), "check created a data directory");
    output
}

#[track_caller]
fn assert_line_contains(report: &str, fragments: &[&str]) {
    assert!(
        report.lines().any(|line| fragments.iter().all(|fragment| line.contains(fragment))),
        "no {fragments:?} in:\n{report}"
    );
}

#[test]
fn check_without_connect_validates_only_the_file() {
    let config = format!("clusters: [{{namesrv: '127.0.0.1:{}'}}]\n", allocate_port());
    assert_line_contains(&run_check(&config, &[]).expect_success(), &["warn", "no notification is sent"]);
    assert_line_contains(
        &run_check(&format!("{config}pol_interval: 5s"), &[]).expect_failure(),
        &["line 2", "poll_interval"],
    );
    let missing_ca_output = run_check("clusters: [{namesrv: 'localhost:1', tls: {ca_file: absent.pem}}]", &[]);
    assert_line_contains(&missing_ca_output.stdout, &["FAIL", "absent.pem"]);
    missing_ca_output.expect_failure();
}

#[test]
fn unreachable_servers_fail_with_a_hint_and_without_secrets() {
    let (namesrv, database_port) = (format!("127.0.0.1:{}", allocate_port()), allocate_port());
    let config =
        format!("clusters: [{{namesrv: '{namesrv}'}}]\ndatabase: postgres://me:hunter2@127.0.0.1:{database_port}/x");
    let output = run_check(&config, &["--connect"]);
    assert_line_contains(&output.stdout, &["FAIL", &namesrv, "check the address"]);
    assert_line_contains(&output.stdout, &["FAIL", "PostgreSQL"]);
    assert!(!output.stdout.contains("hunter2"));
    assert_line_contains(&output.expect_failure(), &["2 of the checks failed"]);
}

#[test]
#[ignore = "needs Java and Maven"]
fn check_with_connect_shows_policies_and_routes_and_changes_nothing() {
    let cluster = Cluster::start(Version::V5_5_1);
    cluster.create_topic("orders");
    let _consumers = [
        cluster.consumer("payments", "orders").start(),
        cluster.consumer("ledger", "orders").ordered().start(),
        cluster.consumer("caches", "orders").broadcast().start(),
    ];
    cluster.create_group("test_1");
    cluster.send(&Message::dead_letter("payments").origin_topic("orders"));
    let groups = "groups:
  - {match: payments, critical: true, recovery: {delays: [5m, 2h]}}
  - {match: test_*, ignore: true}
  - {match: paymnets}
";
    let before = cluster.dump_metadata();
    let report = run_check(&format!("{}{groups}", cluster.server_config()), &["--connect"]).expect_success();
    assert_line_contains(&report, &["ok", "broker-a", "dead-letter queues can be read (1)"]);
    assert_line_contains(&report, &["payments", "critical", "5m, 2h", "%RETRY%payments"]);
    assert_line_contains(&report, &["ledger", "ordered"]);
    assert_line_contains(&report, &["caches", "broadcast"]);
    assert_line_contains(&report, &["test_1", "ignored"]);
    assert_line_contains(&report, &["warn", "paymnets", "no group"]);
    let after = cluster.dump_metadata();
    assert_eq!((before.topics, before.groups), (after.topics, after.groups));
    assert!(after.offsets.keys().all(|key| !key.contains("%DLQ%")), "{:?}", after.offsets);
}

#[test]
fn the_committed_schema_is_current() {
    let printed = ServerProcess::builder(BINARY, "").run_cli(&["schema"]).expect_success();
    assert!(printed.contains("secret_key_file"));
    let committed = include_str!("../../deploy/dlq-warden.schema.json");
    assert!(printed == committed, "run `cargo run -- schema > deploy/dlq-warden.schema.json`");
}
