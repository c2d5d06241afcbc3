//! Integration tests of resending, with the built binary, real brokers and real Java consumers.

mod canary;
mod circuit_breaker;
mod clocks;
mod copies;
mod crashes;
mod deliveries;
mod duplicates;
mod edits;
mod evidence;
mod failure_reports;
mod grpc;
mod identity;
mod manual;
mod ordered;
mod policy;
mod redaction;
mod reopen;
mod routes;
mod scopes;
mod transforms;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::{
    Behaviour, Cluster, Consumer, ConsumerBuilder, Delivery, Message, MockWebhook, ServerProcess, Version, unique_name,
    wait_until_equal,
};

use crate::BINARY;

/// One group on one topic, and a server that ignores every other group.
struct Fixture<'a> {
    cluster: &'a Cluster,
    group: String,
    topic: String,
    server: ServerProcess,
    webhook: MockWebhook,
}

impl Fixture<'static> {
    fn start(version: Version, policy: &str) -> Self {
        Self::with_cluster(Cluster::shared(version), policy)
    }
}

impl<'a> Fixture<'a> {
    fn with_cluster(cluster: &'a Cluster, policy: &str) -> Self {
        Self::with_base_config(cluster, &cluster.server_config(), policy)
    }

    /// `policy` is the YAML inside the group's entry, in which `{topic}` is replaced by its topic.
    fn with_base_config(cluster: &'a Cluster, base_config: &str, policy: &str) -> Self {
        let (group, topic, webhook) = (unique_name("group"), unique_name("orders"), MockWebhook::start());
        cluster.create_topic(&topic);
        let config = build_config(base_config, &group, &webhook, &policy.replace("{topic}", &topic));
        Self { server: ServerProcess::start(BINARY, &config), cluster, group, topic, webhook }
    }

    fn restart_with_policy(&mut self, policy: &str) {
        self.server.write_config(&build_config(&self.cluster.server_config(), &self.group, &self.webhook, policy));
        self.server.restart();
    }

    /// Builds a consumer whose messages are dead-lettered at their first failure.
    fn build_consumer(&self) -> ConsumerBuilder<'a> {
        self.cluster.consumer(&self.group, &self.topic).max_retries(0)
    }

    fn start_failing_consumer(&self) -> Consumer {
        self.build_consumer().behaviour(Behaviour::Fail).start()
    }

    fn build_order(&self) -> Message {
        Message::new(&self.topic).keys("order-{n}")
    }

    /// Sends one message for each of `numbers` directly to the dead-letter queue.
    fn send_dead_letters(&self, numbers: std::ops::Range<usize>) {
        self.cluster.send_many(&Message::dead_letter(&self.group).origin_topic(&self.topic).keys("order-{n}"), numbers);
    }

    fn get_metric(&self, name: &str) -> f64 {
        self.server.get_metric(&format!("rocketmq_dlq_{name}"), &[("group", &self.group)]).unwrap_or(0.0)
    }

    #[track_caller]
    fn wait_for_metric(&self, name: &str, expected: f64) {
        self.server.wait_for_metric(&format!("rocketmq_dlq_{name}"), &[("group", &self.group)], expected);
    }

    #[track_caller]
    fn wait_for_outcomes(&self, outcome: &str, expected: f64) {
        let labels = [("group", &*self.group), ("outcome", outcome)];
        self.server.wait_for_metric("rocketmq_dlq_recovery_attempts_total", &labels, expected);
    }

    fn get_group_summary(&self) -> Value {
        self.server.get(&format!("groups?group={}", self.group))["groups"][0].clone()
    }

    /// Waits until `count` letters are archived and open.
    #[track_caller]
    fn wait_for_open_letters(&self, count: u64) {
        wait_until_equal("open letters", Some(count), || self.get_group_summary()["open"].as_u64());
    }

    /// Returns the group's letters, oldest first.
    fn list_letters(&self) -> Vec<Value> {
        let page = self.server.get(&format!("letters?group={}&limit=1000", self.group));
        page["letters"].as_array().unwrap().iter().rev().cloned().collect()
    }

    /// Waits until the letters match `expected`, each written as `state` or `state: reason`.
    #[track_caller]
    fn wait_for_letters(&self, expected: &[&str]) -> Vec<Value> {
        let format_state = |letter: &Value| match (letter["state"].as_str().unwrap(), letter["reason"].as_str()) {
            (state, Some(reason)) => format!("{state}: {reason}"),
            (state, None) => state.into(),
        };
        wait_until_equal("the letters' states", expected.join(", "), || {
            self.list_letters().iter().map(format_state).collect::<Vec<_>>().join(", ")
        });
        self.list_letters()
    }

    fn list_history_events(&self, letter: &Value) -> Vec<String> {
        let history = self.server.get(&format!("letters/{}", letter["id"]))["history"].clone();
        history.as_array().unwrap().iter().map(|event| event["event"].as_str().unwrap().into()).collect()
    }

    fn resend_letter(&self, letter: &Value, request: Value) -> Value {
        self.server.post(&format!("letters/{}/resend", letter["id"]), request)
    }

    /// Returns the status code and the body of the response.
    fn try_post(&self, path: &str, request: Value) -> (u16, Value) {
        let response = self.server.build_request("POST", path).json(&request).send().unwrap();
        (response.status().as_u16(), response.json().unwrap())
    }

    fn create_resend_job(&self, mut request: Value) -> Value {
        (request["action"], request["filter"]) = (json!("resend"), json!({"group": self.group}));
        self.server.post("jobs", request)
    }

    fn run_recovery_command(&self, subcommand: &str) {
        self.server.run_cli(&["recovery", subcommand, "--group", &self.group]).expect_success();
    }

    #[track_caller]
    fn wait_for_alert(&self, status: &str, name: &str) -> Value {
        self.webhook.wait_for_alert(status, &[("alertname", &format!("RocketMQDLQ{name}")), ("group", &self.group)])
    }
}

fn build_config(base_config: &str, group: &str, webhook: &MockWebhook, policy: &str) -> String {
    format!(
        "{base_config}channels: {{chat: {{type: webhook, url: '{}', budget: [{{max: 1000, per: 1s}}]}}}}\n\
         defaults: {{ignore: true, resolve_after: 1s}}\n\
         groups: [{{match: '{group}', ignore: false, {policy}}}]\n",
        webhook.url("/")
    )
}

/// Returns the number of deliveries of each key.
fn count_by_key(deliveries: &[Delivery]) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    deliveries.iter().for_each(|delivery| *counts.entry(&*delivery.keys).or_default() += 1);
    counts
}

#[track_caller]
fn assert_each_delivered_once(deliveries: &[Delivery], count: usize) {
    let counts = count_by_key(deliveries);
    let duplicates: Vec<_> = counts.iter().filter(|(_, count)| **count > 1).take(5).collect();
    assert_eq!((counts.len(), duplicates), (count, vec![]));
}
