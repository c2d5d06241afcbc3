//! No letter of a `critical` group waits unannounced.

use serde_json::{Value, json};
use testbed::{
    Behaviour, Cluster, FakeCluster, Message, MockWebhook, Postgres, ServerProcess, SmallDisk, Version, unique_name,
    wait_until, wait_until_equal,
};

use crate::alerts::{BINARY, Fixture};

const DEFAULTS: &str = "defaults: {resolve_after: 0s, alerts: {recovery_stalled: {for: 1s}}}\n";
const STALLED: &str = "RocketMQDLQRecoveryStalled";
const MANUAL_HANDLING: &str = "RocketMQDLQManualHandling";

/// Waits for a firing alert, and returns its title and details.
#[track_caller]
fn wait_for_text(webhook: &MockWebhook, alertname: &str, group: &str, severity: &str) -> String {
    let alert = webhook.wait_for_alert("firing", &[("alertname", alertname), ("group", group), ("severity", severity)]);
    alert["annotations"].to_string()
}

fn get_group(server: &ServerProcess, group: &str) -> Value {
    server.get(&format!("groups?group={group}"))["groups"][0].clone()
}

#[track_caller]
fn wait_for_overdue(server: &ServerProcess, group: &str, count: u32, cause: &str) {
    wait_until_equal("the overdue letters and their cause", json!([count, cause]), || {
        let group = get_group(server, group);
        json!([group["overdue"], group["overdue_cause"]])
    });
    server.wait_for_metric("rocketmq_dlq_overdue_messages", &[("group", group)], count.into());
    server.wait_for_metric("rocketmq_dlq_overdue_cause_info", &[("group", group), ("cause", cause)], 1.0);
}

fn format_database_config() -> String {
    format!("database: {}\n", Postgres::shared().create_database())
}

#[test]
fn due_letters_are_announced_with_their_cause_on_sqlite() {
    assert_due_letters_announced("");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn due_letters_are_announced_with_their_cause_on_postgres() {
    assert_due_letters_announced(&format_database_config());
}

fn assert_due_letters_announced(database: &str) {
    let (cluster, groups) = (FakeCluster::start(1), ["waiting", "ordinary", "payments"]);
    for group in groups {
        cluster.add_dead_letters(0, group, 2);
    }
    let policies = "groups:
  - {match: waiting, critical: true, recovery: {delays: [1h]}}
  - {match: ordinary, recovery: {delays: [0s]}}
  - {match: payments, critical: true, recovery: {delays: [1s, 1h]}}";
    let fixture = Fixture::start_with_clusters(&cluster.server_config(), &format!("{database}{DEFAULTS}{policies}"));
    let server = &fixture.server;
    // Recovery takes no letter that is older than its configuration.
    wait_for_text(&fixture.chat, MANUAL_HANDLING, "payments", "warning");
    for group in groups {
        server.wait_for_backlog(group, 2);
        cluster.add_dead_letters(0, group, 50);
    }

    let text = wait_for_text(&fixture.phone, STALLED, "payments", "critical");
    assert!(text.contains("letters overdue") && text.contains("order-"), "{text}");
    wait_for_text(&fixture.chat, STALLED, "ordinary", "warning");
    wait_for_overdue(server, "payments", 50, "no_consumer");
    server.wait_for_metric("rocketmq_dlq_unattended_messages", &[("group", "payments")], 2.0);
    server.run_cli(&["recovery", "pause", "--group", "payments"]).expect_success();
    wait_for_overdue(server, "payments", 50, "paused");
    let table = server.run_cli(&["groups", "payments"]).expect_success();
    assert!(table.contains("50 overdue: paused"), "{table}");
    let page = String::from_utf8(server.get_bytes("/groups/default/payments")).unwrap();
    assert!(page.contains("50 letters are overdue") && page.contains("has not resumed it"), "{page}");

    server.post("jobs", json!({"action": "discard", "filter": {"group": "payments"}, "reason": "a test"}));
    fixture.chat.wait_for_alert("resolved", &[("alertname", STALLED), ("group", "payments")]);
    for group in ["payments", "waiting"] {
        assert_eq!(server.get_metric("rocketmq_dlq_overdue_messages", &[("group", group)]), Some(0.0), "{group}");
    }
    assert_eq!(fixture.phone.find_alerts("firing", &[]).len(), 1);
    assert!(fixture.chat.find_alerts("firing", &[("alertname", STALLED), ("group", "waiting")]).is_empty());
}

#[test]
fn letters_that_predate_monitoring_raise_a_warning_and_ring_no_phone() {
    let cluster = FakeCluster::start(2);
    cluster.set_listed(1, false);
    for group in ["plain", "unarchived", "promoted"] {
        cluster.add_dead_letters(0, group, 50);
    }
    cluster.add_dead_letters(1, "discovered", 50);
    let settings = "defaults: {critical: true}
groups: [{match: unarchived, archive: false}, {match: promoted, critical: false}]";
    let fixture = Fixture::start_with_clusters(&cluster.server_config(), settings);
    let server = &fixture.server;
    let assert_warning = |group, count: u32| {
        let text = wait_for_text(&fixture.chat, MANUAL_HANDLING, group, "warning");
        assert!(text.contains(&format!("{count} dead letters need manual handling")), "{text}");
    };
    assert_warning("plain", 50);
    assert_warning("unarchived", 50);

    cluster.add_dead_letters(0, "promoted", 5);
    wait_until("the letters to be archived", || get_group(server, "promoted")["open"] == 55);
    let config = std::fs::read_to_string(server.working_directory().join("dlq-warden.yml")).unwrap();
    server.write_config(&config.replace("critical: false", "critical: true"));
    server.reload();
    assert_warning("promoted", 55);
    cluster.set_listed(1, true);
    assert_warning("discovered", 50);

    cluster.add_dead_letters(0, "unarchived", 1);
    wait_for_text(&fixture.phone, MANUAL_HANDLING, "unarchived", "critical");
    assert_eq!(fixture.phone.find_alerts("firing", &[]).len(), 1);
}

#[test]
#[ignore = "needs libfaketime, and user namespaces for a small disk"]
fn new_letter_rings_a_phone_when_the_disk_has_no_space_to_archive_it() {
    let (cluster, phone, disk) = (FakeCluster::start(1), MockWebhook::start(), SmallDisk::with_size_mib(96));
    let groups = ["unattended", "automatic"];
    for group in groups {
        cluster.add_dead_letters(0, group, 1);
    }
    let config = format!(
        "{}{DEFAULTS}channels: {{phone: {{type: webhook, phone: true, url: '{}', budget: [{{max: 1000, per: 1s}}]}}}}
groups: [{{match: unattended, critical: true}}, {{match: automatic, critical: true, recovery: {{delays: [0s]}}}}]",
        cluster.server_config(),
        phone.url("/")
    );
    // The offset puts the archived letters outside `manual_handling.window`.
    let server = ServerProcess::builder(BINARY, &config).on_disk(&disk).fake_time("+1h").start();
    wait_until("the letters to be archived", || groups.iter().all(|group| get_group(&server, group)["open"] == 1));

    disk.fill();
    for group in groups {
        cluster.add_dead_letters(0, group, 50);
    }
    wait_for_text(&phone, MANUAL_HANDLING, "unattended", "critical");
    wait_for_text(&phone, STALLED, "automatic", "critical");
    assert_eq!(groups.map(|group| get_group(&server, group)["open"].take()), [1, 1]);
}

#[test]
#[ignore = "needs libfaketime"]
fn new_letter_rings_a_phone_when_the_archive_has_long_been_full() {
    let (cluster, phone) = (FakeCluster::start(1), MockWebhook::start());
    cluster.add_dead_letters(0, "payments", 2500);
    let config = format!(
        "{}archive: {{max_size: 1MiB}}\ndefaults: {{critical: true}}\nchannels: {{phone: {{type: webhook, phone: true, url: '{}'}}}}",
        cluster.server_config(),
        phone.url("/")
    );
    let server = ServerProcess::builder(BINARY, &config).fake_time("+1h").start();
    server.wait_for_metric("rocketmq_dlq_archive_stopped", &[("group", "payments")], 1.0);
    cluster.add_dead_letters(0, "payments", 1);
    wait_for_text(&phone, MANUAL_HANDLING, "payments", "critical");
}

#[test]
fn full_archive_is_the_cause_when_recovery_cannot_see_the_letters() {
    let cluster = FakeCluster::start(1);
    cluster.add_dead_letters(0, "payments", 2500);
    let settings = format!(
        "{DEFAULTS}archive: {{max_size: 1MiB}}\ngroups: [{{match: payments, critical: true, recovery: {{delays: [0s]}}}}]"
    );
    let fixture = Fixture::start_with_clusters(&cluster.server_config(), &settings);
    fixture.server.wait_for_metric("rocketmq_dlq_archive_stopped", &[("group", "payments")], 1.0);
    cluster.add_dead_letters(0, "payments", 5);
    let text = wait_for_text(&fixture.phone, STALLED, "payments", "critical");
    assert!(text.contains("They are not archived"), "{text}");
    wait_for_overdue(&fixture.server, "payments", 5, "unarchived");
}

#[test]
#[ignore = "needs Java"]
fn missing_or_stopped_handler_is_announced_on_sqlite() {
    assert_handler_announced("", true);
}

#[test]
#[ignore = "needs Java and PostgreSQL"]
fn missing_or_stopped_handler_is_announced_on_postgres() {
    assert_handler_announced(&format_database_config(), true);
}

#[test]
#[ignore = "needs Java"]
fn missing_or_stopped_handler_is_announced_without_an_archive() {
    assert_handler_announced("", false);
}

/// Starts a server that ignores every group of `cluster` except the critical `group`, whose entry gets `policy`.
fn start_fixture(cluster: &Cluster, database: &str, group: &str, policy: &str) -> Fixture {
    let groups = format!("groups: [{{match: {group}, critical: true, {policy}}}, {{match: '*', ignore: true}}]");
    Fixture::start_with_clusters(&cluster.server_config(), &format!("{database}{DEFAULTS}{groups}"))
}

fn assert_handler_announced(database: &str, is_archived: bool) {
    let (cluster, group, handler) = (Cluster::shared(Version::V4_9_7), unique_name("group"), unique_name("handler"));
    cluster.create_group(&group);
    cluster.create_dlq(&group);
    let letter = Message::dead_letter(&group).keys("order-{n}");
    cluster.send_many(&letter, 0..3);
    let fixture = start_fixture(cluster, database, &group, &format!("handled_by: {handler}, archive: {is_archived}"));
    let text = wait_for_text(&fixture.chat, STALLED, &group, "warning");
    assert!(text.contains("a consumer group that does not exist"), "{text}");
    fixture.flush_channel(&fixture.phone);
    assert!(fixture.phone.find_alerts("firing", &[("group", &group)]).is_empty());

    cluster.send_many(&letter, 3..50);
    wait_for_text(&fixture.phone, STALLED, &group, "critical");
    wait_for_overdue(&fixture.server, &group, 50, "handler_missing");
    cluster.create_group(&handler);
    wait_for_overdue(&fixture.server, &group, 50, "handler_behind");

    let _consumer = cluster.consumer(&handler, &format!("%DLQ%{group}")).start();
    fixture.chat.wait_for_alert("resolved", &[("alertname", STALLED), ("group", &group)]);
    fixture.server.wait_for_backlog(&group, 0);
}

#[test]
#[ignore = "needs Java"]
fn offline_consumer_is_announced_on_sqlite() {
    assert_offline_consumer_announced("");
}

#[test]
#[ignore = "needs Java and PostgreSQL"]
fn offline_consumer_is_announced_on_postgres() {
    assert_offline_consumer_announced(&format_database_config());
}

fn assert_offline_consumer_announced(database: &str) {
    let (cluster, group, topic) = (Cluster::shared(Version::V4_9_7), unique_name("group"), unique_name("orders"));
    cluster.create_topic(&topic);
    let consumer = cluster.consumer(&group, &topic).start();
    consumer.stop();
    let fixture = start_fixture(cluster, database, &group, "recovery: {delays: [0s]}");
    let server = &fixture.server;
    server.wait_for_backlog(&group, 0);
    cluster.send_many(&Message::dead_letter(&group).origin_topic(&topic).keys("order-{n}"), 0..5);
    wait_for_text(&fixture.phone, STALLED, &group, "critical");
    wait_for_overdue(server, &group, 5, "no_consumer");

    server.post("jobs", json!({"action": "resend", "filter": {"group": group}}));
    wait_for_overdue(server, &group, 5, "unconsumed");
    assert_eq!(get_group(server, &group)["resending"], 5);

    consumer.redeploy();
    server.wait_for_backlog(&group, 0);
    server.wait_for_metric("rocketmq_dlq_overdue_messages", &[("group", &group)], 0.0);
    wait_until("the incident to resolve", || server.get(&format!("incidents?group={group}"))["incidents"] == json!([]));
}

#[test]
#[ignore = "needs Java"]
fn copy_that_waits_for_a_long_retry_delay_is_announced() {
    let (cluster, group, topic) = (Cluster::shared(Version::V4_9_7), unique_name("group"), unique_name("orders"));
    cluster.create_topic(&topic);
    let _consumer = cluster.consumer(&group, &topic).max_retries(i32::MAX as u32).behaviour(Behaviour::Fail).start();
    let fixture = start_fixture(cluster, "", &group, "recovery: {delays: [0s]}");
    fixture.server.wait_for_backlog(&group, 0);
    cluster.send(&Message::dead_letter(&group).origin_topic(&topic));
    wait_for_text(&fixture.phone, STALLED, &group, "critical");
    wait_for_overdue(&fixture.server, &group, 1, "retry_delay");
}
