//! Tests notification delivery by the built binary, to local mocks that check each provider's signature and limits.
//! No broker is needed: the outbox is filled before the server starts.

mod bursts;
mod calls;
mod config;
mod email;
mod failures;
mod mock_providers;
mod providers;
mod recipients;
mod sms;
mod templates;

use std::path::Path;

use anyhow::Result;
use dlq_warden::{
    model::{Delivery, DeliveryState, Notification, NotificationDetails, Severity},
    store::{Db, Store, outbox},
};
use jiff::Timestamp;
use testbed::{ServerProcess, ServerProcessBuilder, allocate_port};

use crate::BINARY;

/// Configures a server with the YAML lines `channels` and an unreachable cluster.
fn configure_server(channels: &str) -> ServerProcessBuilder {
    let base_config = format!("clusters: [{{namesrv: '127.0.0.1:{}'}}]\ntimezone: UTC", allocate_port());
    ServerProcess::builder(BINARY, &format!("{base_config}\nchannels:\n{channels}"))
}

/// Starts a server with `queue`, pairs of a channel name and a notification, already in its outbox.
fn start_server(channels: &str, queue: impl IntoIterator<Item = (&'static str, Notification)>) -> ServerProcess {
    let builder = configure_server(channels);
    enqueue_notifications(builder.working_directory(), queue);
    builder.start()
}

/// Runs `operation` in a write transaction. The server whose working directory is `directory` must not be running.
fn write_to_store<T: Send + 'static>(directory: &Path, operation: impl FnOnce(&Db) -> Result<T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime
        .block_on(async { Store::open(&directory.join("dlq-warden-data"), None).await?.write(operation).await })
        .unwrap()
}

fn enqueue_notifications(directory: &Path, queue: impl IntoIterator<Item = (&'static str, Notification)>) {
    let queue: Vec<_> = queue.into_iter().collect();
    write_to_store(directory, move |db| {
        queue.iter().try_for_each(|(channel, notification)| {
            outbox::enqueue_notification(db, channel, notification, Timestamp::now())
        })
    });
}

/// Stops `server` and returns the delivery history of `incident`.
fn stop_and_list_deliveries(server: &ServerProcess, incident: i64) -> Vec<Delivery> {
    assert!(server.stop().success());
    write_to_store(server.working_directory(), move |db| outbox::list_deliveries(db, incident))
}

fn list_channel_states(deliveries: &[Delivery]) -> Vec<(&str, DeliveryState)> {
    deliveries.iter().map(|delivery| (delivery.channel.as_str(), delivery.state)).collect()
}

/// Waits until the `outcome` counter of `channel` equals `count`.
fn wait_for_outcome(server: &ServerProcess, channel: &str, outcome: &str, count: u32) {
    server.wait_for_metric(
        "rocketmq_dlq_notifications_total",
        &[("channel", channel), ("outcome", outcome)],
        count.into(),
    );
}

/// Returns a firing notification for the group `ORDERS-{incident}`.
fn build_backlog_notification(incident: i64, severity: Severity) -> Notification {
    Notification {
        incident_id: incident,
        alertname: "RocketMQDLQBacklog".into(),
        severity,
        cluster: Some("default".into()),
        group: Some(format!("ORDERS-{incident:04}")),
        started_at: "2026-03-01T02:30:00Z".parse().unwrap(),
        resolved_at: None,
        console_url: Some("https://dlq.example.com/groups?name=a&tab=b".into()),
        ack_url: Some(format!("https://dlq.example.com/ack/{incident}")),
        details: NotificationDetails {
            backlog: Some(12_345),
            growth_per_second: Some(2.0),
            oldest_age_seconds: Some(5400),
            topics: vec![("PAID".into(), 12_000), ("REFUNDED".into(), 345)],
            keys: vec!["KEY-1".into(), "KEY-2".into()],
            ..NotificationDetails::default()
        },
        labels: Default::default(),
        annotations: Default::default(),
        recipients: Vec::new(),
    }
}

fn build_critical(incident: i64) -> Notification {
    build_backlog_notification(incident, Severity::Critical)
}

fn build_resolved(incident: i64) -> Notification {
    Notification { resolved_at: "2026-03-01T03:00:00Z".parse().ok(), ..build_critical(incident) }
}
