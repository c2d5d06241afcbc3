//! One cell's group, consumers and letters, and the steps that scenarios are made of.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use testbed::{Behaviour, Consumer, ConsumerBuilder, DEFAULT_TIMEOUT, Delivery};

use crate::matrix::{
    audit::{KEYS, Observation},
    cell::{Cell, Client},
    environment::Environment,
};

const AUDIT_INTERVAL: Duration = Duration::from_millis(500);
/// How long a letter without an outcome is watched after the last delivery. It exceeds every short delay level, with
/// the time that a scheduler may add to it.
const QUIET_TIMEOUT: Duration = Duration::from_secs(12);
/// Long enough for an acknowledgement on a loaded machine.
const SIMPLE_INVISIBLE_TIME: Duration = Duration::from_secs(8);

/// A cell in progress.
pub struct CellRun<'a> {
    pub cell: Cell,
    pub environment: &'a Environment,
    pub group: String,
    pub topic: String,
    /// Every deployment of the listener that the letters are for. Only the last can be running.
    pub deployments: Vec<Consumer>,
    /// Why dlq-warden refused to resend.
    pub obstacle: Option<String>,
}

/// The letters and the consumer's log at one time.
pub struct CellState {
    pub letters: Vec<Value>,
    pub deliveries: Vec<Delivery>,
}

impl CellState {
    /// Returns the first letter with `key`.
    pub fn find_letter(&self, key: &str) -> Option<&Value> {
        self.letters.iter().find(|letter| letter["keys"][0] == key)
    }

    /// Returns `state` or `state: reason` of the letter with `key`.
    pub fn format_letter_state(&self, key: &str) -> String {
        let Some(letter) = self.find_letter(key) else { return "no letter".into() };
        let parts = ["state", "reason"].into_iter().filter_map(|name| letter[name].as_str());
        parts.collect::<Vec<_>>().join(": ")
    }

    /// Returns whether dlq-warden has nothing left to send or verify.
    pub fn is_settled(&self) -> bool {
        self.letters.iter().all(|letter| letter["state"] != "open" && letter["state"] != "resending")
    }
}

impl<'a> CellRun<'a> {
    /// Returns a builder for this cell's kind of consumer on `topic`, without a retry limit.
    pub fn build_consumer(&self, topic: &str) -> ConsumerBuilder<'a> {
        let builder = self.environment.cluster.consumer(&self.group, topic);
        let builder = match self.cell.client {
            Client::Java => builder,
            Client::Spring => builder.spring(),
            Client::Go => builder.go(),
            Client::GrpcPush => builder.grpc(),
            Client::GrpcSimple => builder.grpc_simple(SIMPLE_INVISIBLE_TIME),
        };
        if self.cell.is_ordered { builder.ordered() } else { builder }
    }

    /// Stops the running deployment, and starts one from `builder`.
    pub fn deploy_consumer(&mut self, builder: ConsumerBuilder, behaviour: Behaviour) {
        if !self.deployments.is_empty() {
            self.stop_consumer();
        }
        self.deployments.push(builder.behaviour(behaviour).start());
    }

    pub fn get_consumer(&self) -> &Consumer {
        self.deployments.last().expect("no consumer was deployed")
    }

    /// Stops the running deployment, and waits until nothing reads for the group.
    pub fn stop_consumer(&self) {
        self.get_consumer().stop();
        if self.cell.client.is_grpc() {
            // The proxy's last long poll, of up to three seconds, would still take a message.
            sleep(Duration::from_secs(5));
        } else {
            self.wait_until("the group to be offline", |_| !self.environment.cluster.is_online(&self.group));
        }
    }

    /// Reads the letters and the consumer's log. Panics if they violate an invariant.
    pub fn audit_state(&self) -> CellState {
        // In this order, so that the log includes every delivery that an outcome can rest on.
        let letters = self.environment.list_letters(&self.group);
        let state = CellState { letters, deliveries: self.deployments.iter().flat_map(Consumer::deliveries).collect() };
        for letter in &state.letters {
            self.assert_invariants(&state, letter, letter["state"] == "recovered", letter["reason"] == "undecided");
        }
        state
    }

    /// Audits the letters' whole histories, and returns the cell's row of the report.
    pub fn audit_history(&self) -> String {
        let state = self.audit_state();
        for letter in &state.letters {
            let history = self.fetch_history(letter);
            let find_event = |name: &str| history.iter().find(|event| event["event"] == name);
            let unknown = find_event("unknown");
            self.assert_invariants(&state, letter, find_event("recovered").is_some(), unknown.is_some());
            assert!(unknown.is_none_or(|event| event["cause"].is_string()), "no cause in {unknown:?}");
        }
        let refusal = self.obstacle.as_ref().map(|obstacle| format!(" refused: {obstacle};")).unwrap_or_default();
        format!("{:<52}{refusal} {}", self.cell, self.describe_state(&state))
    }

    fn assert_invariants(&self, state: &CellState, letter: &Value, was_recovered: bool, was_undecided: bool) {
        let key = letter["keys"][0].as_str().unwrap();
        let counts = Observation::from_deliveries(&state.deliveries, key);
        if let Some(violation) = (Observation { was_recovered, was_undecided, ..counts }).find_violation(self.cell) {
            panic!("{violation} of {key}; {}", self.describe_state(state));
        }
    }

    fn fetch_history(&self, letter: &Value) -> Vec<Value> {
        let mut details = self.environment.server.get(&format!("letters/{}", letter["id"]));
        serde_json::from_value(details["history"].take()).unwrap()
    }

    /// Formats each letter's state, history and deliveries.
    fn describe_state(&self, state: &CellState) -> String {
        let format_event = |event: &Value| {
            let parts = ["event", "evidence", "cause"].into_iter().filter_map(|name| event[name].as_str());
            parts.collect::<Vec<_>>().join("/")
        };
        let describe_letter = |key| {
            let history = state.find_letter(key).map(|letter| self.fetch_history(letter)).unwrap_or_default();
            let events: Vec<_> = history.iter().skip(1).map(format_event).collect();
            let counts = Observation::from_deliveries(&state.deliveries, key);
            format!(
                "{key} is {} [{}] (successes={} consumed_copies={} failures={})",
                state.format_letter_state(key),
                events.join(" "),
                counts.success_count,
                counts.consumed_copy_count,
                counts.failed_copy_count,
            )
        };
        KEYS.map(describe_letter).join("; ")
    }

    /// Waits until `condition` holds, and audits the cell meanwhile.
    pub fn wait_until(&self, description: &str, mut condition: impl FnMut(&CellState) -> bool) -> CellState {
        let deadline = Instant::now() + DEFAULT_TIMEOUT;
        loop {
            let state = self.audit_state();
            if condition(&state) {
                return state;
            }
            assert!(Instant::now() < deadline, "timed out waiting for {description}; {}", self.describe_state(&state));
            sleep(AUDIT_INTERVAL);
        }
    }

    /// Gives verification its chance to go wrong: waits until every letter has a final outcome, or else until the
    /// consumer has been idle for a while and the server has verified another resend since.
    pub fn observe_verification(&self) {
        let (mut delivery_count, mut quiet_since) = (0, Instant::now());
        let state = self.wait_until("outcomes, or an idle consumer", |state| {
            if state.deliveries.len() > delivery_count {
                (delivery_count, quiet_since) = (state.deliveries.len(), Instant::now());
            }
            state.is_settled() || quiet_since.elapsed() > QUIET_TIMEOUT
        });
        if !state.is_settled() {
            self.environment.wait_for_control_outcome();
            self.audit_state();
        }
    }

    /// Resends both letters by hand, the broken one first and with `broken_edit`. Returns the target topic, or `None`
    /// if the dry run names an obstacle that the cell allows.
    pub fn resend_letters(&mut self, broken_edit: Value) -> Option<String> {
        let (server, state) = (&self.environment.server, self.audit_state());
        let paths = KEYS.map(|key| format!("letters/{}/resend", state.find_letter(key).unwrap()["id"]));
        let mut route = Value::Null;
        self.wait_until("a route or an obstacle", |_| {
            route = server.post(&paths[0], json!({"dry_run": true}))["route"].take();
            route["target"].is_string() || route["obstacle"].is_string()
        });
        if let Some(obstacle) = route["obstacle"].as_str() {
            assert_eq!(Some(obstacle), self.cell.get_allowed_obstacle(), "the dry run says {}", route["explanation"]);
            let response = server.build_request("POST", &paths[0]).json(&json!({})).send().unwrap();
            // While a client does not answer, a resend is queued, and is blocked once it does.
            if response.status() != 409 {
                self.wait_until("the resend to be blocked", |state| {
                    let history = self.fetch_history(state.find_letter(KEYS[0]).unwrap());
                    assert!(history.iter().all(|event| event["event"] != "resent"), "it was sent despite {obstacle}");
                    history.iter().any(|event| event["event"] == "blocked")
                });
            }
            self.obstacle = Some(obstacle.into());
            return None;
        }
        server.post(&paths[0], broken_edit);
        server.post(&paths[1], json!({}));
        route["target"].as_str().map(String::from)
    }

    /// Resends both letters, and waits until the brokers have stored the copies. Returns the target topic, as
    /// [`Self::resend_letters`] does.
    pub fn store_copies(&mut self, broken_edit: Value) -> Option<String> {
        let cluster = &self.environment.cluster;
        let candidates =
            [self.topic.clone(), format!("%RETRY%{}", self.group), format!("%RETRY%{}_{}", self.group, self.topic)];
        let count_records = || candidates.iter().map(|topic| cluster.count_records(topic)).sum::<u64>();
        let expected_count = count_records() + KEYS.len() as u64;
        let target = self.resend_letters(broken_edit)?;
        self.wait_until("the copies to be stored", |_| count_records() >= expected_count);
        Some(target)
    }

    /// Waits until the group's committed offsets have passed every record of `topic`. That alone must recover nothing.
    pub fn wait_for_offsets_at_end(&self, topic: &str) {
        let cluster = &self.environment.cluster;
        self.wait_until(&format!("the offsets to reach the end of {topic}"), |_| {
            [cluster.broker(0), cluster.broker(1)].into_iter().all(|broker| {
                let committed_offset = cluster.fetch_committed_offset(broker, &self.group, topic).unwrap_or(0);
                committed_offset >= cluster.fetch_offset_range(broker, topic).end
            })
        });
    }
}
