//! Integration tests of production features: secured clusters, failover, replicas, backups and the preflight check.

mod check;
mod deployment;
mod failover;
mod https;
mod outages;
mod postgres;
mod replicas;
mod secured;
mod soak;
mod store;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::{Consumer, ServerProcess};

use crate::BINARY;

/// Returns the group's archived letters, from the JSON Lines export.
fn export_letters(server: &ServerProcess, group: &str) -> Vec<Value> {
    let export = server.get_bytes(&format!("letters/export?format=jsonl&group={group}"));
    serde_json::Deserializer::from_slice(&export).into_iter().map(Result::unwrap).collect()
}

/// Waits until both the group's backlog and its number of archived letters equal `count`.
#[track_caller]
fn wait_until_archived(server: &ServerProcess, group: &str, count: u32) {
    server.wait_for_backlog(group, count);
    testbed::wait_until_equal("archived letters", count as usize, || export_letters(server, group).len());
}

/// Starts a job that resends the group's backlog.
fn start_resend_job(server: &ServerProcess, group: &str, rate: u32) {
    server.post("jobs", json!({"action": "resend", "filter": {"group": group}, "rate": rate}));
}

/// Returns the number of successful deliveries for each message key.
fn count_deliveries_by_key(consumer: &Consumer) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for delivery in consumer.successful_deliveries() {
        *counts.entry(delivery.keys).or_default() += 1;
    }
    counts
}

/// Returns the expected result of [`count_deliveries_by_key`] when each of `count` messages is consumed once.
fn expect_one_delivery_per_key(count: u32) -> BTreeMap<String, usize> {
    (0..count).map(|n| (format!("order-{n}"), 1)).collect()
}
