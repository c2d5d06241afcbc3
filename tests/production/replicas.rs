//! Tests of takeover between two replicas on PostgreSQL, during a resend and an escalation.

use testbed::{
    Cluster, Message, MockWebhook, Postgres, ServerProcess, Version, unique_name, wait_until, wait_until_equal,
};

use crate::production::{BINARY, count_deliveries_by_key, expect_one_delivery_per_key, start_resend_job};

const LETTER_COUNT: u32 = 10_000;
/// Slow enough that the job is still running after a takeover.
const RESEND_RATE: u32 = 1000;

/// The number of sends that a suspended replica may already have started.
const MAX_SENDS_IN_FLIGHT: usize = 64;

/// Waits until a sent notification is recorded in the store. A crash before that would repeat it, by design.
fn wait_for_drained_outbox(server: &ServerProcess) {
    wait_until("a sent notification", || {
        server.get_metric("rocketmq_dlq_notifications_total", &[("outcome", "sent")]) > Some(0.0)
    });
    server.wait_for_metric("rocketmq_dlq_outbox_notifications", &[], 0.0);
}

struct ReplicaPair {
    active: ServerProcess,
    standby: ServerProcess,
    group: String,
    webhook: MockWebhook,
    consumer: testbed::Consumer,
}

impl ReplicaPair {
    /// Returns once the first escalation step is notified and the resend job is running.
    fn start_with_running_resend(postgres: &Postgres) -> Self {
        let (cluster, group, topic) =
            (Cluster::shared(Version::V4_9_7), unique_name("payments"), unique_name("orders"));
        let critical_group = unique_name("critical");
        cluster.create_topic(&topic);
        let consumer = cluster.consumer(&group, &topic).without_bodies().start();
        let (webhook, database) = (MockWebhook::start(), postgres.create_database());
        let config = format!(
            "{}database: {database}
defaults: {{ignore: true}}
groups:
  - {{match: {group}, ignore: false, alerts: {{backlog_critical: off}}}}
  - {{match: {critical_group}, ignore: false, critical: true}}
channels:
  first: {{type: webhook, url: '{}'}}
  second: {{type: webhook, url: '{}'}}
escalations:
  default:
    warning: [{{to: [first]}}]
    critical: [{{to: [first]}}, {{after: 20s, to: [second]}}]
",
            cluster.server_config(),
            webhook.url("/first"),
            webhook.url("/second"),
        );
        let active = ServerProcess::start(BINARY, &config);
        wait_until_equal("the lease", "1".into(), || postgres.execute_sql(&database, "SELECT COUNT(*) FROM leases"));
        let standby = ServerProcess::start(BINARY, &config);
        cluster
            .send_many(&Message::dead_letter(&group).origin_topic(&topic).keys("order-{n}"), 0..LETTER_COUNT as usize);
        wait_until_equal("the archive", LETTER_COUNT.to_string(), || {
            postgres.execute_sql(&database, "SELECT COUNT(*) FROM letters")
        });
        standby.wait_for_backlog(&group, LETTER_COUNT);
        // The escalation begins only now, so that the standby sends its second step.
        cluster.send(&Message::dead_letter(&critical_group));
        webhook.wait_for_requests(1);
        wait_for_drained_outbox(&active);
        start_resend_job(&standby, &group, RESEND_RATE);
        consumer.wait_for_deliveries(1000);
        Self { active, standby, group, webhook, consumer }
    }

    /// Waits until the backlog is zero, and returns the number of duplicate deliveries.
    fn wait_for_recovery(&self) -> usize {
        self.standby.wait_for_backlog(&self.group, 0);
        let delivery_counts = count_deliveries_by_key(&self.consumer);
        assert!(
            delivery_counts.keys().eq(expect_one_delivery_per_key(LETTER_COUNT).keys()),
            "only {} letters were consumed",
            delivery_counts.len()
        );
        delivery_counts.values().sum::<usize>() - LETTER_COUNT as usize
    }

    fn wait_for_second_step(&self) {
        wait_until("the second step", || {
            self.webhook.received_requests().iter().any(|request| request.path == "/second")
        });
        self.standby.wait_for_metric("rocketmq_dlq_outbox_notifications", &[], 0.0);
    }

    fn assert_each_step_notified_once(&self) {
        let count_notifications = |path: &str| {
            let requests = self.webhook.received_requests().into_iter().filter(|request| request.path == path);
            let alerts = requests.flat_map(|request| request.alerts());
            alerts.filter(|alert| alert["status"] == "firing" && alert["labels"]["severity"] == "critical").count()
        };
        assert_eq!((count_notifications("/first"), count_notifications("/second")), (1, 1));
    }
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn the_standby_finishes_after_a_kill_and_a_database_restart() {
    let postgres = Postgres::start();
    let replicas = ReplicaPair::start_with_running_resend(&postgres);
    replicas.active.kill();
    replicas.consumer.wait_for_deliveries(replicas.consumer.delivery_count() + 2000);

    postgres.stop();
    wait_until_equal("readiness", Some(503), || replicas.standby.get_status("/-/ready"));
    assert_eq!(replicas.standby.get_status("/-/healthy"), Some(200));
    let backlog = replicas.standby.get_metric("rocketmq_dlq_backlog_messages", &[("group", &replicas.group)]);
    assert!(backlog > Some(0.0), "the backlog reads {backlog:?} while the database is down");
    postgres.restart();
    wait_until_equal("readiness", Some(200), || replicas.standby.get_status("/-/ready"));

    assert_eq!(replicas.wait_for_recovery(), 0);
    replicas.wait_for_second_step();
    replicas.assert_each_step_notified_once();
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn replica_resumed_after_lease_expiry_starts_no_send() {
    let replicas = ReplicaPair::start_with_running_resend(Postgres::shared());
    replicas.active.suspend();
    replicas.consumer.wait_for_deliveries(replicas.consumer.delivery_count() + 2000);
    replicas.active.resume();
    let duplicate_count = replicas.wait_for_recovery();
    assert!(duplicate_count <= MAX_SENDS_IN_FLIGHT, "{duplicate_count} letters were delivered twice");
    replicas.active.wait_for_backlog(&replicas.group, 0);
    replicas.wait_for_second_step();
    replicas.assert_each_step_notified_once();
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn notification_is_not_repeated_while_its_outcome_cannot_be_stored() {
    let (cluster, postgres) = (Cluster::shared(Version::V4_9_7), Postgres::shared());
    for (status, outcome) in [(200, "sent"), (401, "dropped")] {
        let (webhook, database, critical_group) =
            (MockWebhook::start(), postgres.create_database(), unique_name("critical"));
        webhook.set_response(status, "{}");
        let config = format!(
            "{}database: {database}
defaults: {{ignore: true}}
groups: [{{match: {critical_group}, ignore: false, critical: true}}]
channels: {{hook: {{type: webhook, url: '{}'}}}}
",
            cluster.server_config(),
            webhook.url("/"),
        );
        let server = ServerProcess::start(BINARY, &config);
        postgres.execute_sql(
            &database,
            "ALTER TABLE outbox ADD CONSTRAINT reject_updates CHECK (state = 'queued' AND failures = 0)",
        );
        cluster.send(&Message::dead_letter(&critical_group));
        server.wait_for_log("reject_updates");
        postgres.execute_sql(&database, "ALTER TABLE outbox DROP CONSTRAINT reject_updates");
        server.wait_for_metric("rocketmq_dlq_notifications_total", &[("outcome", outcome)], 1.0);
        assert_eq!(webhook.received_requests().len(), 1, "{outcome}");
    }
}
