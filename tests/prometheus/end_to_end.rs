//! The whole path from a real broker through Prometheus and Alertmanager to the channels.

use serde_json::json;
use testbed::{Behaviour, Cluster, Message, MockWebhook, ServerProcess, Version, wait_until};

use crate::prometheus::{BINARY, dashboards, stack::MonitoringStack};

#[test]
#[ignore = "needs Java, Prometheus and Alertmanager"]
fn dead_letter_reaches_chat_phone_and_dashboards_and_server_crash_is_alerted() {
    let (cluster, group) = (Cluster::start(Version::V4_9_7), "ORDER_CONSUMER_GROUP");
    cluster.create_topic("ORDERS");
    let _consumer = cluster.consumer(group, "ORDERS").max_retries(1).behaviour(Behaviour::Fail).start();
    let [chat, phone, independent_receiver] = [(); 3].map(|()| MockWebhook::start());
    let settings = format!(
        "{}builtin_alerts: off
defaults: {{alerts: {{blind: {{for: 10s}}}}}}
groups: [{{match: ORDER_*, alerts: {{backlog_warning: {{above: 2, for: 1s}}, backlog_critical: {{above: 20}}}}}}]
channels:
  chat: {{type: webhook, url: '{}'}}
  phone: {{type: webhook, phone: true, url: '{}'}}
",
        cluster.server_config(),
        chat.url("/"),
        phone.url("/")
    );
    let server = ServerProcess::start(BINARY, &settings);
    server.wait_for_backlog(group, 0);
    let stack = MonitoringStack::start(&server, &independent_receiver);

    let orders = Message::new("ORDERS").keys("order-{n}");
    let build_backlog_labels =
        |severity| [("alertname", "RocketMQDLQBacklog"), ("group", group), ("severity", severity)];
    cluster.send_many(&orders, 0..3);
    assert!(chat.wait_for_alert("firing", &build_backlog_labels("warning")).to_string().contains("order-"));
    assert!(phone.received_requests().is_empty());
    cluster.send_many(&orders, 3..110);
    phone.wait_for_alert("firing", &build_backlog_labels("critical"));
    chat.wait_for_alert("firing", &build_backlog_labels("critical"));

    let existing_alert = format!(r#"rocketmq_message_accumulation{{queue="%DLQ%{group}"}} > 100"#);
    wait_until(&existing_alert, || stack.query(&existing_alert).len() == 1);
    server.post("recovery-reports", json!({"cluster": "default", "group": group, "total": 10, "success": 9}));
    for query in dashboards::list_all_queries(group) {
        wait_until(&query, || !stack.query(&query).is_empty());
    }
    assert_eq!(
        chat.find_alerts("firing", &[("alertname", "RocketMQDLQBacklog")]).len(),
        2,
        "each severity is notified once"
    );

    assert!(independent_receiver.received_requests().is_empty());
    server.kill();
    independent_receiver.wait_for_alert("firing", &[("alertname", "DLQWardenDown"), ("severity", "critical")]);
    for query in dashboards::list_instant_stat_queries(group) {
        assert_eq!(
            stack.query(&query),
            [] as [serde_json::Value; 0],
            "{query} returns a value while the server is down"
        );
    }
}
