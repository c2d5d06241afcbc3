//! Tests of the RocketMQ client against real servers.

use std::path::Path;

use dlq_warden::{
    config::Config,
    rocketmq::{Broker, Client, Queue, Record, Result, dlq_topic, is_system_group, is_system_topic, retry_topic},
};
use testbed::{
    Behaviour, Cluster, Compression, Message, Version, allocate_port, on_each_version, unique_name, wait_until,
};
use tokio::runtime::Runtime;

on_each_version!(reads_tables_offsets_and_records, detects_expired_records_and_deleted_topics);

/// A synchronous wrapper for a connection to the cluster's first broker.
struct BlockingClient {
    runtime: Runtime,
    broker: Broker,
}

impl BlockingClient {
    /// Lists an unreachable name server first, to exercise failover. `extra_yaml` is added to the cluster's entry.
    fn open(cluster: &Cluster, extra_yaml: &str) -> Self {
        let runtime = Runtime::new().unwrap();
        let yaml =
            format!("clusters: [{{namesrv: '127.0.0.1:{};{}', {extra_yaml}}}]", allocate_port(), cluster.namesrv());
        let client = Client::new(&Config::parse(&yaml, Path::new(""), &[]).unwrap().clusters[0]).unwrap();
        let sets = runtime.block_on(client.list_brokers()).unwrap();
        assert_eq!(sets[0].master, Some(cluster.broker(0).address()));
        Self { broker: client.get_broker(sets[0].master.as_ref().unwrap()), runtime }
    }

    #[track_caller]
    fn block_on<T>(&self, call: impl Future<Output = Result<T>>) -> T {
        self.runtime.block_on(call).unwrap()
    }

    fn read_all(&self, queue: &Queue, readable: bool, end: u64) -> Vec<Record> {
        let (mut next_offset, mut records) = (0, Vec::new());
        while next_offset < end {
            let batch = self.block_on(self.broker.read_batch(queue, readable, next_offset..end));
            records.extend(batch.records.into_iter().map(|raw_record| Record::parse(raw_record.bytes).unwrap()));
            next_offset = batch.next_offset;
        }
        records
    }
}

fn build_queue(topic: String) -> Queue {
    Queue { topic: topic.into(), id: 0 }
}

#[test]
#[ignore = "needs Java and Maven"]
fn version_of_a_consumer_is_not_taken_for_that_of_its_broker() {
    let (cluster, group, topic) = (Cluster::shared(Version::V4_9_7), unique_name("group"), unique_name("orders"));
    cluster.create_topic(&topic);
    let _consumer = cluster.consumer(&group, &topic).spring().ordered().start();
    let client = BlockingClient::open(cluster, "");
    let consumers = client.block_on(client.broker.fetch_consumers(&group)).unwrap();
    let listener = client.block_on(client.broker.fetch_listener_info(&group, &consumers.clients[0])).unwrap();
    assert!(listener.increments_on_send_back, "the client is older than 5.1.1");
    assert!(!client.broker.is_version_5());
}

fn reads_tables_offsets_and_records(version: Version) {
    // Enough for several pages of each table.
    let cluster = Cluster::builder(version).groups(2100).start();
    let client = BlockingClient::open(&cluster, "");
    let broker = &client.broker;

    let groups = client.block_on(broker.fetch_groups(None)).unwrap();
    assert_eq!(groups.groups.iter().filter(|group| !is_system_group(&group.name)).count(), 2100);
    assert!(client.block_on(broker.fetch_groups(Some(&groups.version))).is_none());
    let before = client.block_on(broker.fetch_topics(None)).unwrap();
    assert!(client.block_on(broker.fetch_topics(Some(&before.version))).is_none());
    cluster.create_topic("orders");
    let after = client.block_on(broker.fetch_topics(Some(&before.version))).unwrap();
    // A broker creates some system topics lazily, on a timer.
    let added_topics = after.topics.iter().map(|topic| &*topic.name).filter(|name| before.get(name).is_none());
    assert_eq!(added_topics.filter(|name| !is_system_topic(name)).collect::<Vec<_>>(), ["orders"]);
    assert!(before.topics.iter().all(|topic| after.get(&topic.name).is_some()));
    assert!(after.topics.is_sorted_by(|a, b| a.name < b.name), "a topic is listed twice");

    let consumer = cluster.consumer("g", "orders").max_retries(0).behaviour(Behaviour::Fail).start();
    let body = "订单".repeat(3000);
    let codecs = [Compression::Zlib, Compression::Lz4, Compression::Zstd];
    let ids = codecs.map(|codec| cluster.send(&Message::new("orders").keys("a b").body(&body).compressed(codec)));
    cluster.wait_for_dead_letters("g", 3);
    cluster.send_many(&Message::dead_letter("g").keys("k{n}"), 3..5000);
    cluster.wait_for_dead_letters("g", 5000);

    let dlq = build_queue(dlq_topic("g"));
    let mut queues: Vec<_> = (0..600).map(|n| build_queue(dlq_topic(&format!("group-{n}")))).collect();
    queues.extend([dlq.clone(), build_queue(dlq_topic("missing"))]);
    assert_eq!(client.block_on(broker.fetch_max_offsets(&queues))[599..], [Some(0), Some(5000), None]);
    assert_eq!(client.block_on(broker.fetch_live_range(&dlq)), Some(0..5000));
    assert_eq!(client.block_on(broker.fetch_live_range(&queues[0])), Some(0..0));

    for readable in [true, false] {
        let records = client.read_all(&dlq, readable, 5000);
        assert!(records.iter().map(|record| record.queue_offset).eq(0..5000));
        for record in &records[..3] {
            assert_eq!(record.decode_body().unwrap(), body);
            assert_eq!(record.origin_topic("g"), Some("orders"));
            assert!(record.is_compressed() && ids.iter().any(|id| Some(&**id) == record.message_id()));
        }
        assert_eq!(client.block_on(broker.fetch_commit_log_offset(&dlq, 9)), Some(records[9].commit_log_offset));
    }
    assert_eq!(client.block_on(broker.fetch_commit_log_offset(&dlq, 5000)), None);

    let orders = build_queue("orders".into());
    wait_until("the offset to be committed", || {
        client.block_on(broker.fetch_committed_offset("g", &orders)) == Some(3)
    });
    assert_eq!(client.block_on(broker.fetch_committed_offset("group-0", &orders)), None);
    let committed = client.block_on(broker.list_committed_offsets());
    assert!(committed.iter().any(|entry| (&*entry.group, &entry.queue, entry.offset) == ("g", &orders, 3)));
    drop(consumer);
}

fn detects_expired_records_and_deleted_topics(version: Version) {
    let cluster = Cluster::start(version);
    let client = BlockingClient::open(&cluster, "");
    let (broker, dlq) = (&client.broker, build_queue(dlq_topic("g")));

    cluster.send_many(&Message::dead_letter("g"), 0..7);
    cluster.wait_for_dead_letters("g", 7);
    cluster.expire_all_records();
    assert_eq!(client.block_on(broker.fetch_live_range(&dlq)), Some(7..7));
    cluster.send_many(&Message::dead_letter("g"), 7..10);
    cluster.wait_for_dead_letters("g", 10);
    assert_eq!(client.block_on(broker.fetch_live_range(&dlq)), Some(7..10));
    for readable in [true, false] {
        assert!(client.read_all(&dlq, readable, 10).iter().map(|record| record.queue_offset).eq(7..10));
    }

    cluster.delete_topic(&dlq.topic);
    assert_eq!(client.block_on(broker.fetch_max_offsets(std::slice::from_ref(&dlq))), [None]);
    assert_eq!(client.block_on(broker.fetch_live_range(&dlq)), None);
}

fn format_credentials(access_key: &str, secret: &str) -> String {
    format!("access_key: {access_key}, secret_key: {secret}")
}

#[test]
#[ignore = "needs Java and Maven"]
fn signs_requests_for_acl_1_and_reports_denied_operation() {
    let accounts = "- accessKey: watcher\n  secretKey: secret-1\n  defaultTopicPerm: SUB\n  defaultGroupPerm: SUB\n";
    let cluster = Cluster::builder(Version::V4_9_7).acl_1(accounts).start();
    cluster.send(&Message::dead_letter("g"));
    cluster.wait_for_dead_letters("g", 1);
    let client = BlockingClient::open(&cluster, &format_credentials("watcher", "secret-1"));
    assert_eq!(client.read_all(&build_queue(dlq_topic("g")), true, 1).len(), 1);

    let client = BlockingClient::open(&cluster, &format_credentials("watcher", "mistyped"));
    let error = client.runtime.block_on(client.broker.fetch_topics(None)).unwrap_err();
    assert!(error.is_access_denied() && error.to_string().contains("list topics"), "{error}");
}

#[test]
#[ignore = "needs Java and Maven"]
fn reads_retry_topics_under_acl_2_over_tls() {
    let cluster = Cluster::builder(Version::V5_5_1).acl_2().tls().start();
    let (group, other) = (unique_name("g"), unique_name("other"));
    let retry = retry_topic(&group);
    cluster.create_group(&group);
    cluster.create_topic(&retry);
    cluster.send(&Message::new(&retry));
    cluster.create_dlq(&other);
    let grants = [("Group:*", "Get,Sub"), ("Topic:%RETRY%*", "Get")];
    cluster.create_user("warden", "secret-2", &grants);

    let files = cluster.certificates();
    let tls = serde_json::json!({"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key});
    let client = BlockingClient::open(&cluster, &format!("{}, tls: {tls}", format_credentials("warden", "secret-2")));
    assert_eq!(client.read_all(&build_queue(retry), true, 1).len(), 1);
    let error =
        client.runtime.block_on(client.broker.fetch_max_offsets(&[build_queue(dlq_topic(&other))])).unwrap_err();
    assert!(error.to_string().contains(&format!("grant Get on Topic:%DLQ%{other}")), "{error}");
}
