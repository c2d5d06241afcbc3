//! What happens in each scenario. Each checks that its disturbance took effect, so that no cell passes vacuously.

use std::{thread::sleep, time::Duration};

use serde_json::json;
use testbed::{Behaviour, Consumer, Message, unique_name};

use crate::matrix::{
    audit::{BROKEN_KEY, HEALED_KEY, KEYS, Observation, is_copy},
    cell::{Cell, Client, Scenario},
    environment::Environment,
    run::CellRun,
};

const LONG_INVISIBLE_TIME: Duration = Duration::from_secs(45);

fn fail_broken_key() -> Behaviour {
    Behaviour::fail_keys(&[BROKEN_KEY])
}

impl<'a> CellRun<'a> {
    /// Lets both messages die through the cell's consumer, and does whatever must precede a drain.
    pub fn prepare(environment: &'a Environment, cell: Cell) -> Self {
        let (group, topic) = (cell.format_group_name(), unique_name("orders"));
        let mut run = Self { cell, environment, group, topic, deployments: Vec::new(), obstacle: None };
        run.create_letters();
        if cell.scenario == Scenario::DrainedAfterSend {
            run.hold_copies_in_listener();
        } else {
            run.get_consumer().set_behaviour(fail_broken_key());
        }
        run
    }

    /// Runs the scenario, lets automatic recovery take what came back, and stops the consumer.
    pub fn complete(mut self) -> Self {
        let mut _other_listener = None;
        match self.cell.scenario {
            Scenario::LongInvisibleTime => self.resend_with_long_invisible_time(),
            Scenario::RaisedLimit => self.resend_with_raised_limit(),
            Scenario::OffsetReset => self.resend_and_reset_offset(),
            Scenario::SqlFilter => self.resend_past_sql_filter(),
            Scenario::SharedGroupName => _other_listener = Some(self.resend_to_shared_group()),
            Scenario::ReplacedListener => _other_listener = self.resend_and_replace_listener(),
            Scenario::DrainedAfterSend => self.get_consumer().set_behaviour(fail_broken_key()),
            Scenario::DrainedBeforeSend | Scenario::Undisturbed | Scenario::Traced | Scenario::ToTopic => {
                self.resend_and_wait_for_failure();
            }
        }
        self.environment.server.post("recovery/resume", json!({"group": self.group}));
        if self.cell.scenario.is_undisturbed() {
            let expected = ["manual: exhausted", "recovered"];
            self.wait_until("both outcomes", |state| KEYS.map(|key| state.format_letter_state(key)) == expected);
        } else {
            self.observe_verification();
        }
        self.get_consumer().stop();
        self
    }

    /// The consumer's retry limit. A simple consumer's every retry costs its invisible time.
    fn get_max_retries(&self) -> u32 {
        u32::from(self.cell.client != Client::GrpcSimple)
    }

    fn create_letters(&mut self) {
        let Environment { cluster, server, .. } = self.environment;
        cluster.create_topic(&self.topic);
        let builder = self.build_consumer(&self.topic).max_retries(self.get_max_retries());
        let builder = match self.cell.scenario {
            Scenario::Traced => builder.trace(),
            Scenario::SqlFilter => builder.sql("region = 'east'"),
            _ => builder,
        };
        self.deploy_consumer(builder, Behaviour::Fail);
        // Automatic recovery takes only letters that die after it has seen the group.
        let labels = [("group", &*self.group)];
        self.wait_until("the group's series", |_| server.get_metric("rocketmq_dlq_recovery_paused", &labels).is_some());
        // Two listeners divide the brokers between them, so the wrong one gets a copy if each broker has one.
        let healed_broker = cluster.broker(usize::from(self.cell.scenario == Scenario::SharedGroupName));
        for (key, broker) in [(BROKEN_KEY, cluster.broker(0)), (HEALED_KEY, healed_broker)] {
            cluster.send(&Message::new(&self.topic).keys(key).property("region", "east").broker(broker));
        }
        self.wait_until("both letters", |state| KEYS.iter().all(|key| state.find_letter(key).is_some()));
    }

    fn resend_and_wait_for_failure(&mut self) {
        if self.resend_letters(json!({})).is_some() {
            self.wait_until("the consumer to fail a copy", |state| {
                Observation::from_deliveries(&state.deliveries, BROKEN_KEY).failed_copy_count > 0
            });
        }
    }

    fn resend_with_long_invisible_time(&mut self) {
        // With the stock back-off, a verifier that only waits out the back-off would pass.
        let builder = self.build_consumer(&self.topic).grpc_simple(LONG_INVISIBLE_TIME).short_backoff();
        self.deploy_consumer(builder.max_retries(0), fail_broken_key());
        self.resend_and_wait_for_failure();
        let dlq = format!("%DLQ%{}", self.group);
        self.wait_until("the copy's return", |_| self.environment.cluster.count_records(&dlq) > KEYS.len() as u64);
    }

    fn resend_with_raised_limit(&mut self) {
        if self.cell.client.is_grpc() {
            // The proxy adds one to the limit, so the maximum would overflow.
            self.deploy_consumer(self.build_consumer(&self.topic).max_retries(100_000), fail_broken_key());
            // The server learns the group's new limit at its next poll.
            self.environment.wait_for_control_outcome();
        } else {
            // An ordered consumer's default is unlimited.
            self.get_consumer().redeploy_with_max_retries((!self.cell.is_ordered).then_some(i32::MAX.unsigned_abs()));
        }
        self.resend_and_wait_for_failure();
        if !self.cell.is_ordered && !self.cell.client.is_grpc() {
            // The ninth retry is the first that waits for minutes.
            self.wait_until("a failure that waits at a long delay level", |state| {
                state.deliveries.iter().any(|delivery| delivery.keys == BROKEN_KEY && delivery.reconsume_times >= 8)
            });
            self.wait_for_offsets_at_end(&format!("%RETRY%{}", self.group));
        }
    }

    /// Stops the consumer, and leaves both copies unread. Returns the target topic, as [`Self::store_copies`] does.
    fn store_copies_for_stopped_consumer(&mut self) -> Option<String> {
        if !self.cell.is_ordered || self.cell.is_fifo() {
            self.stop_consumer();
            return self.store_copies(json!({}));
        }
        // An ordered consumer gets no copy while it is offline, so the brokers refuse its pulls until it has stopped.
        let cluster = &self.environment.cluster;
        cluster.create_group_with(&self.group, json!({"consumeEnable": false}));
        let target = self.store_copies(json!({}));
        self.stop_consumer();
        cluster.create_group(&self.group);
        // No evidence distinguishes a reset right after a shutdown from the consumer's last commit.
        self.environment.wait_for_control_outcome();
        target
    }

    fn resend_and_reset_offset(&mut self) {
        let Some(target) = self.store_copies_for_stopped_consumer() else { return };
        let cluster = &self.environment.cluster;
        cluster.wait_for_route(cluster.broker(0), &target);
        cluster.reset_offset_to_now(&self.group, &target);
        self.wait_for_offsets_at_end(&target);
        self.observe_verification();
        // A live consumer whose offset is past the copies must not count as having read them either.
        self.get_consumer().redeploy();
        self.observe_verification();
        assert!(!self.audit_state().deliveries.iter().any(is_copy), "the reset did not skip the copies");
    }

    fn resend_past_sql_filter(&mut self) {
        let Some(target) = self.store_copies(json!({"properties": {"region": "west"}})) else { return };
        self.wait_for_offsets_at_end(&target);
        let state = self.wait_until("the copy that the filter accepts", |state| {
            Observation::from_deliveries(&state.deliveries, HEALED_KEY).success_count > 0
        });
        let failed_copy_count = Observation::from_deliveries(&state.deliveries, BROKEN_KEY).failed_copy_count;
        assert_eq!(failed_copy_count, 0, "the filter did not drop the copy");
    }

    /// Starts a listener of another topic in the same group, which accepts whatever it is given.
    fn start_other_listener(&self) -> Consumer {
        let other_topic = unique_name("invoices");
        self.environment.cluster.create_topic(&other_topic);
        self.build_consumer(&other_topic).max_retries(self.get_max_retries()).start()
    }

    fn resend_to_shared_group(&mut self) -> Consumer {
        let other_listener = self.start_other_listener();
        // No request shows when both clients have rebalanced, which they do each second.
        sleep(Duration::from_secs(3));
        if let Some(target) = self.store_copies(json!({})) {
            self.wait_for_offsets_at_end(&target);
        }
        other_listener
    }

    fn resend_and_replace_listener(&mut self) -> Option<Consumer> {
        let target = self.store_copies_for_stopped_consumer()?;
        let other_listener = self.start_other_listener();
        // Go's orderly consumer neither commits nor sends back a message for which it has no listener.
        if !(self.cell.client == Client::Go && self.cell.is_ordered) {
            self.wait_for_offsets_at_end(&target);
        }
        Some(other_listener)
    }

    /// Resends both letters, and returns while the listener is blocked on a copy.
    fn hold_copies_in_listener(&mut self) {
        self.get_consumer().set_behaviour(Behaviour::Hang);
        self.store_copies(json!({}));
        let state = self.wait_until("a copy to reach the listener", |state| state.deliveries.iter().any(is_copy));
        // An ordered Java client's letter may have died on either broker, and gRPC does not name the broker.
        let record = state.deliveries.into_iter().find(is_copy).and_then(|delivery| delivery.record);
        if let Some(record) = record.filter(|_| !self.cell.is_ordered) {
            let address = self.environment.cluster.broker(0).address();
            assert!(record.contains(&address), "the copy at {record} is not on {address}, which is to be drained");
        }
    }
}
