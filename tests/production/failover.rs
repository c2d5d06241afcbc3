//! Tests of failover from a master to its slave, and of isolation between clusters.

use std::collections::BTreeSet;

use testbed::{Cluster, Message, ServerProcess, Version, allocate_port, unique_name, wait_until_equal};

use crate::production::{
    BINARY, count_deliveries_by_key, expect_one_delivery_per_key, export_letters, start_resend_job, wait_until_archived,
};

#[test]
#[ignore = "needs Java and Maven"]
fn counts_stay_exact_when_a_4_9_7_master_fails() {
    assert_counts_survive_master_failure(Version::V4_9_7);
}

#[test]
#[ignore = "needs Java and Maven"]
fn counts_stay_exact_when_a_5_5_1_master_fails() {
    assert_counts_survive_master_failure(Version::V5_5_1);
}

fn assert_counts_survive_master_failure(version: Version) {
    let cluster = Cluster::builder(version).brokers(2).slave().start();
    let (master, other_broker) = (cluster.broker(0), cluster.broker(1));
    cluster.create_topic("orders");
    let send_dead_letters = |broker, key_range| {
        cluster.send_many(
            &Message::dead_letter("payments").origin_topic("orders").keys("order-{n}").broker(broker),
            key_range,
        );
    };
    let server = ServerProcess::start(BINARY, &cluster.server_config());
    send_dead_letters(master, 0..20);
    send_dead_letters(other_broker, 20..30);
    wait_until_archived(&server, "payments", 30);

    // These are replicated while the server is suspended, so it can read them only from the slave.
    server.suspend();
    send_dead_letters(master, 30..60);
    wait_until_equal("the slave's end offset", 50, || cluster.fetch_offset_range(cluster.slave(), "%DLQ%payments").end);
    master.kill();
    server.resume();
    send_dead_letters(other_broker, 60..70);
    wait_until_archived(&server, "payments", 70);
    server.wait_for_metric("rocketmq_dlq_broker_up", &[("broker", master.name())], 1.0);

    master.restart_on_new_port();
    send_dead_letters(master, 70..80);
    wait_until_archived(&server, "payments", 80);
    let keys: BTreeSet<_> =
        export_letters(&server, "payments").iter().map(|letter| letter["keys"].to_string()).collect();
    assert_eq!(keys.len(), 80);
    server.wait_for_metric("rocketmq_dlq_arrived_messages_total", &[("group", "payments")], 80.0);
    assert_eq!(server.get_metric("rocketmq_dlq_lost_messages_total", &[("group", "payments")]).unwrap_or(0.0), 0.0);

    // Letters from the failed master are resent through the remaining broker.
    let consumer = cluster.consumer("payments", "orders").start();
    master.kill();
    start_resend_job(&server, "payments", 200);
    wait_until_equal("one delivery of each letter", expect_one_delivery_per_key(80), || {
        count_deliveries_by_key(&consumer)
    });
}

#[test]
#[ignore = "needs Java and Maven"]
fn unreachable_cluster_does_not_affect_another() {
    let (cluster, group) = (Cluster::shared(Version::V4_9_7), unique_name("payments"));
    let config = format!("{}  - {{name: down, namesrv: '127.0.0.1:{}'}}\n", cluster.server_config(), allocate_port());
    let server = ServerProcess::start(BINARY, &config);
    cluster.send_many(&Message::dead_letter(&group), 0..3);
    wait_until_archived(&server, &group, 3);
    server.wait_for_metric("rocketmq_dlq_up", &[("cluster", "default")], 1.0);
    server.wait_for_metric("rocketmq_dlq_up", &[("cluster", "down")], 0.0);
}
