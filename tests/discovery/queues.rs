//! Queues that the ACL denies, and queues in RocksDB or in tiered storage.

use std::ops::Range;

use serde_json::{Value, json};
use testbed::{AdminResponse, Cluster, Message, MockWebhook, ServerProcess, Version, wait_until};

use crate::discovery::{BINARY, CHECK_ARGUMENTS, assert_reported, wait_for_archived_keys};

const QUERY_CONSUME_QUEUE: i32 = 321;
const CREATE_ACL: i32 = 3006;

fn add_dead_letters(cluster: &Cluster, group: &str, numbers: Range<usize>) {
    cluster.send_many(&Message::dead_letter(group).keys("order-{n}"), numbers.clone());
    cluster.wait_for_dead_letters(group, numbers.end as u64);
}

fn get_group_metric(server: &ServerProcess, name: &str, group: &str) -> Option<f64> {
    server.get_metric(&format!("rocketmq_dlq_{name}"), &[("group", group)])
}

fn get_group(server: &ServerProcess, name: &str) -> Value {
    server.get("groups")["groups"].as_array().unwrap().iter().find(|group| group["group"] == name).unwrap().clone()
}

/// Sets the `decision`, `Allow` or `Deny`, for the user `warden` on the dead-letter queue of `group`.
fn set_queue_access(cluster: &Cluster, group: &str, decision: &str) {
    let entry = json!({"resource": format!("Topic:%DLQ%{group}"), "actions": ["Get", "Sub"], "decision": decision});
    let acl = json!({"subject": "User:warden", "policies": [{"entries": [entry]}]});
    let header = json!({"subject": "User:warden"});
    let response = cluster.send_request(&cluster.broker(0).address(), CREATE_ACL, header, acl.to_string());
    assert_eq!(response.code, 0, "{response:?}");
}

/// Requests the index entry at offset `offset` of the dead-letter queue of `group`.
fn query_index(cluster: &Cluster, group: &str, offset: u64) -> AdminResponse {
    let header = json!({"topic": format!("%DLQ%{group}"), "queueId": 0, "index": offset, "count": 1});
    cluster.query_json(&cluster.broker(0).address(), QUERY_CONSUME_QUEUE, header)
}

#[test]
#[ignore = "needs Java and Maven"]
fn denied_queue_fails_alone_and_keeps_its_last_backlog() {
    let (cluster, webhook) = (Cluster::builder(Version::V5_5_1).acl_2().start(), MockWebhook::start());
    let grants = [("Topic:*", "Get,List,Sub"), ("Group:*", "Get,List,Sub"), ("Cluster:DefaultCluster", "Get,List")];
    cluster.create_user("warden", "secret-1", &grants);
    for group in ["allowed", "denied_later", "never_read"] {
        add_dead_letters(&cluster, group, 0..3);
    }
    set_queue_access(&cluster, "never_read", "Deny");
    // Without archiving, the backlog of `denied_later` depends only on the broker's offsets.
    let config = format!(
        "{}    access_key: warden\n    secret_key: secret-1\n\
         defaults: {{resolve_after: 0s, alerts: {{blind: {{for: 10s}}}}}}\n\
         groups: [{{match: denied_later, archive: false}}, {{match: never_read, critical: true}}]\n\
         channels: {{hook: {{type: webhook, url: '{}'}}}}\n",
        cluster.server_config(),
        webhook.url("/")
    );
    let mut server = ServerProcess::start(BINARY, &config);
    let wait_for_alert = |status, group| {
        webhook.wait_for_alert(status, &[("alertname", "RocketMQDLQArchiveIncomplete"), ("group", group)])
    };
    wait_for_archived_keys(&server, "allowed", 3);
    server.wait_for_backlog("denied_later", 3);
    wait_for_alert("firing", "never_read");
    assert!(get_group_metric(&server, "backlog_messages", "never_read").is_some_and(f64::is_nan));
    webhook.wait_for_alert("firing", &[("group", "never_read"), ("severity", "critical")]);

    set_queue_access(&cluster, "denied_later", "Deny");
    wait_for_alert("firing", "denied_later");
    add_dead_letters(&cluster, "denied_later", 3..5);
    add_dead_letters(&cluster, "allowed", 3..5);
    server.restart();
    wait_for_archived_keys(&server, "allowed", 5);
    for group in ["denied_later", "never_read"] {
        server.wait_for_metric("rocketmq_dlq_archive_stopped", &[("group", group)], 1.0);
        let view = get_group(&server, group);
        assert!(view["blind"] == true && view["archive_gap"].as_str().unwrap().contains("access denied"), "{view}");
    }
    assert_eq!(get_group_metric(&server, "backlog_messages", "denied_later"), Some(3.0));
    assert_eq!(get_group(&server, "allowed")["blind"], false);
    assert_eq!(server.get_metric("rocketmq_dlq_broker_up", &[]), Some(1.0));
    assert_eq!(webhook.find_alerts("resolved", &[]), [] as [Value; 0]);
    assert_reported(&server.run_cli(CHECK_ARGUMENTS), &["FAIL", "grant Get on Topic:%DLQ%never_read"]);

    for (group, backlog) in [("denied_later", 5), ("never_read", 3)] {
        set_queue_access(&cluster, group, "Allow");
        server.wait_for_backlog(group, backlog);
        wait_for_alert("resolved", group);
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn expired_entries_of_a_rocksdb_queue_do_not_stall_it() {
    let cluster =
        Cluster::builder(Version::V5_5_1).server_release("5.3.3").setting("storeType", "defaultRocksDB").start();
    add_dead_letters(&cluster, "orders", 0..3);
    let mut server = ServerProcess::start(BINARY, &cluster.server_config());
    wait_for_archived_keys(&server, "orders", 3);
    server.stop();

    // Both the last archived record and the next one expire.
    add_dead_letters(&cluster, "orders", 3..5);
    cluster.expire_all_records();
    wait_until("the broker to throw for expired offsets", || {
        [2, 3].iter().all(|offset| query_index(&cluster, "orders", *offset).remark.contains("NullPointerException"))
    });
    add_dead_letters(&cluster, "orders", 5..7);
    server.restart();
    let keys = wait_for_archived_keys(&server, "orders", 5);
    assert!(["order-5", "order-6"].iter().all(|expected| keys.iter().any(|key| key == expected)), "{keys:?}");
    server.wait_for_metric("rocketmq_dlq_lost_messages_total", &[("group", "orders")], 2.0);
    server.wait_for_backlog("orders", 7);
    assert_eq!(get_group_metric(&server, "archive_stopped", "orders"), Some(0.0));
}

#[test]
#[ignore = "needs Java and Maven"]
fn records_that_are_only_in_tiered_storage_are_archived() {
    let cluster = Cluster::builder(Version::V5_5_1).tiered_storage().start();
    add_dead_letters(&cluster, "known", 0..3);
    let mut server = ServerProcess::start(BINARY, &cluster.server_config());
    wait_for_archived_keys(&server, "known", 3);
    server.stop();

    add_dead_letters(&cluster, "known", 3..80);
    add_dead_letters(&cluster, "new", 0..80);
    ["known", "new"].into_iter().for_each(|group| cluster.upload_to_tiered_storage(&format!("%DLQ%{group}")));
    cluster.expire_all_records();
    for group in ["known", "new"] {
        add_dead_letters(&cluster, group, 80..85);
        assert_eq!(cluster.fetch_offset_range(cluster.broker(0), &format!("%DLQ%{group}")), 0..85);
        assert!(query_index(&cluster, group, 3).remark.contains("is not exist"), "the record is still on local disk");
    }
    server.restart();
    let expected_keys: Vec<_> = (0..85).map(|number| format!("order-{number}")).collect();
    for group in ["known", "new"] {
        let mut keys = wait_for_archived_keys(&server, group, 85);
        keys.sort_by_key(|key| (key.len(), key.clone()));
        assert_eq!(keys, expected_keys);
        server.wait_for_backlog(group, 85);
        assert_eq!(get_group_metric(&server, "lost_messages_total", group), Some(0.0));
    }
}
