//! Integration tests of the collector, the archiver, the metrics and the server process, through the built program.

mod archive;
mod faults;
mod heartbeat;
mod metrics;
mod process;
mod retention;
mod retries;

use serde_json::{Value, json};
use testbed::{Cluster, MockWebhook, ServerProcess, wait_until_equal};

use crate::BINARY;

/// Returns a configuration that ignores all groups of `cluster` except `group`, whose entry gets the keys in `policy`.
fn config_watching_only(cluster: &Cluster, group: &str, policy: &str) -> String {
    format!(
        "{}groups:\n  - {{match: '{group}', {policy}}}\n  - {{match: '*', ignore: true}}\n",
        cluster.server_config()
    )
}

fn webhook_channel_config(webhook: &MockWebhook) -> String {
    format!("channels:\n  hook: {{type: webhook, url: '{}'}}\n", webhook.url("/"))
}

fn get_group_metric(server: &ServerProcess, name: &str, group: &str) -> Option<f64> {
    server.get_metric(&format!("rocketmq_dlq_{name}"), &[("group", group)])
}

fn wait_for_group_metric(server: &ServerProcess, name: &str, group: &str, expected: u32) {
    server.wait_for_metric(&format!("rocketmq_dlq_{name}"), &[("group", group)], expected.into());
}

/// Waits until every broker has completed two more polls, of which the second has started after this call.
fn wait_for_two_polls(server: &ServerProcess) {
    for _ in 0..2 {
        let get_last_success = || server.get_metric("rocketmq_dlq_last_success_timestamp_seconds", &[]);
        let previous = get_last_success();
        testbed::wait_until("another poll", || get_last_success() > previous);
    }
}

fn list_letters(server: &ServerProcess, query: &str) -> Vec<Value> {
    server.get(&format!("letters?limit=500&{query}"))["letters"].as_array().unwrap().clone()
}

fn wait_for_letters(server: &ServerProcess, query: &str, expected_count: usize) -> Vec<Value> {
    wait_until_equal(&format!("letters with {query}"), expected_count, || list_letters(server, query).len());
    list_letters(server, query)
}

fn discard_letters(server: &ServerProcess, filter: Value) {
    let job = server.post("jobs", json!({"action": "discard", "filter": filter, "reason": "a test"}));
    wait_until_equal("the job's state", json!("done"), || server.get(&format!("jobs/{}", job["id"]))["state"].clone());
}
