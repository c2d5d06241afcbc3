//! The built-in conditions, evaluated on snapshots of real or unreachable brokers.

use serde_json::json;
use testbed::{Cluster, FaultProxy, Message, Version, unique_name};

use crate::alerts::{Fixture, count_firing_alerts};

#[test]
fn unreachable_cluster_is_critical_and_stays_firing_across_a_restart() {
    let mut fixture = Fixture::start("defaults: {resolve_after: 0s, alerts: {blind: {for: 1s}}}");
    let labels = [("alertname", "RocketMQDLQBlind"), ("cluster", "default"), ("severity", "critical")];
    fixture.phone.wait_for_alert("firing", &labels);
    let id = fixture.server.get("incidents")["incidents"][0]["id"].clone();
    fixture.server.restart();
    fixture.server.wait_for_metric("rocketmq_dlq_up", &[], 0.0);
    fixture.flush_channel(&fixture.chat);
    assert_eq!(fixture.server.get(&format!("incidents/{id}"))["resolved_at"], json!(null));
}

#[test]
#[ignore = "needs Java"]
fn backlog_is_notified_with_details_stays_firing_while_unreachable_and_resolves_when_discarded() {
    let (cluster, group) = (Cluster::shared(Version::V4_9_7), unique_name("ORDER"));
    let proxy = FaultProxy::start(cluster);
    cluster.create_group(&group);
    cluster.create_dlq(&group);
    let thresholds = "{backlog_warning: {above: 2, for: 0s}, backlog_critical: {above: 20}, blind: {for: 1s}}";
    let fixture = Fixture::start_with_clusters(
        &proxy.server_config(),
        &format!("defaults: {{resolve_after: 0s, alerts: {thresholds}}}"),
    );
    fixture.server.wait_for_backlog(&group, 0);

    let letter = Message::dead_letter(&group).origin_topic("ORDER_TOPIC").keys("order-{n}").body("card number");
    cluster.send_many(&letter, 0..3);
    let warning = fixture.chat.wait_for_alert("firing", &[("group", &group), ("severity", "warning")]);
    assert_eq!(warning["generatorURL"], fixture.server.url(&format!("/groups/default/{group}")));
    let payload = warning.to_string();
    assert!(
        payload.contains("ORDER_TOPIC") && payload.contains("order-") && !payload.contains("card number"),
        "{payload}"
    );
    cluster.send_many(&letter, 3..30);
    fixture
        .phone
        .wait_for_alert("firing", &[("group", &group), ("alertname", "RocketMQDLQBacklog"), ("severity", "critical")]);
    fixture.server.wait_for_backlog(&group, 30);

    proxy.set_refuse_connections(true);
    fixture.chat.wait_for_alert("firing", &[("alertname", "RocketMQDLQBlind")]);
    fixture.server.run_cli(&["letters", "discard", "--group", &group, "--reason", "a test", "--yes"]).expect_success();
    fixture.server.wait_for_backlog(&group, 0);
    fixture.flush_channel(&fixture.chat);
    assert!(fixture.chat.find_alerts("resolved", &[]).is_empty());

    proxy.set_refuse_connections(false);
    fixture.chat.wait_for_alert("resolved", &[("alertname", "RocketMQDLQBlind")]);
    fixture.chat.wait_for_alert("resolved", &[("group", &group), ("alertname", "RocketMQDLQBacklog")]);
    assert_eq!(count_firing_alerts(&fixture.phone, &group), 1);
}
