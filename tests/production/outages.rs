//! Tests that dead letters are counted and alerted on while the store is unavailable, and that its return repeats nothing.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use testbed::{
    Cluster, FakeCluster, Message, MockWebhook, Postgres, ServerProcess, SmallDisk, Version, http_client, unique_name,
    wait_until, wait_until_equal,
};

use crate::production::{BINARY, export_letters, wait_until_archived};

const STORE_ALERT: (&str, &str) = ("alertname", "DLQWardenStoreUnavailable");
const CRITICAL: (&str, &str) = ("severity", "critical");
/// More than `backlog_critical.above`.
const STORM_SIZE: u32 = 2000;

enum Brokers {
    Fake(FakeCluster),
    Real(&'static Cluster),
}

/// The brokers, groups and receivers of one installation.
struct Fixture {
    brokers: Brokers,
    /// Has archived letters before the outage.
    known_group: String,
    /// Gets its dead-letter queue during the outage.
    new_group: String,
    critical_group: String,
    chat: MockWebhook,
    /// The second step of the critical escalation.
    phone: MockWebhook,
    heartbeat_monitor: MockWebhook,
}

impl Fixture {
    fn new(brokers: Brokers) -> Self {
        let [known_group, new_group, critical_group] = ["known", "new", "critical"].map(unique_name);
        let [chat, phone, heartbeat_monitor] = [(); 3].map(|()| MockWebhook::start());
        Self { brokers, known_group, new_group, critical_group, chat, phone, heartbeat_monitor }
    }

    fn with_fake_brokers() -> Self {
        Self::new(Brokers::Fake(FakeCluster::start(1)))
    }

    fn build_config(&self, database_url: Option<&str>) -> String {
        let Self { known_group, new_group, critical_group, .. } = self;
        let clusters = match &self.brokers {
            Brokers::Fake(cluster) => cluster.server_config(),
            Brokers::Real(cluster) => cluster.server_config(),
        };
        let database = database_url.map(|url| format!("database: {url}\n")).unwrap_or_default();
        let [chat, phone, monitor] = [&self.chat, &self.phone, &self.heartbeat_monitor].map(|webhook| webhook.url("/"));
        format!(
            "{clusters}{database}external_url: '{{url}}'
heartbeat_url: {monitor}
heartbeat_interval: 1s
defaults: {{ignore: true, resolve_after: 0s, alerts: {{store_unavailable: {{for: 1s, critical_for: 4s}}}}}}
groups:
  - {{match: {known_group}, ignore: false}}
  - {{match: {new_group}, ignore: false}}
  - {{match: {critical_group}, ignore: false, critical: true}}
channels:
  chat: {{type: webhook, url: '{chat}', budget: [{{max: 1000, per: 1s}}]}}
  phone: {{type: webhook, phone: true, url: '{phone}', budget: [{{max: 1000, per: 1s}}]}}
escalations:
  default:
    warning: [{{to: [chat]}}]
    critical: [{{to: [chat]}}, {{after: 2s, to: [phone]}}]
"
        )
    }

    fn add_dead_letters(&self, group: &str, count: u32) {
        match &self.brokers {
            Brokers::Fake(cluster) => cluster.add_dead_letters(0, group, count as usize),
            Brokers::Real(cluster) => _ = cluster.send_many(&Message::dead_letter(group), 0..count as usize),
        }
    }

    /// Returns the first critical alert of `group` that reaches the phone.
    fn wait_for_call(&self, group: &str) -> Value {
        self.phone.wait_for_alert("firing", &[("group", group), CRITICAL])
    }

    /// Asserts that no channel has received one alert at one severity more than `max_count` times.
    #[track_caller]
    fn assert_alerts_sent_at_most(&self, max_count: usize) {
        for webhook in [&self.chat, &self.phone] {
            let mut counts = BTreeMap::<_, usize>::new();
            for alert in webhook.find_alerts("firing", &[]) {
                *counts.entry(alert["labels"].to_string()).or_default() += 1;
            }
            assert!(counts.values().all(|count| *count <= max_count), "{counts:#?}");
        }
    }

    /// Runs an outage that `break_store` starts, and that the function which it returns ends.
    fn assert_alerts_survive_outage<F: FnOnce()>(&self, server: &ServerProcess, break_store: impl FnOnce() -> F) {
        let Self { known_group, new_group, critical_group, chat, phone, heartbeat_monitor, .. } = self;
        self.add_dead_letters(known_group, 5);
        wait_until_archived(server, known_group, 5);
        let earlier_alert = json!({"status": "firing", "labels": {"alertname": "Earlier", "group": "other"}});
        server.post("alertmanager", json!({"alerts": [earlier_alert]}));
        chat.wait_for_alert("firing", &[("alertname", "Earlier")]);
        heartbeat_monitor.wait_for_requests(1);

        let repair_store = break_store();
        wait_for_store_up(server, false);
        assert_eq!((server.get_status("/-/ready"), server.get_status("/-/healthy")), (Some(503), Some(200)));
        let store_alert = chat.wait_for_alert("firing", &[STORE_ALERT]);
        assert_eq!(store_alert["labels"]["cluster"], Value::Null);
        let heartbeat_count = heartbeat_monitor.received_requests().len();
        for (group, count) in [(known_group, STORM_SIZE), (new_group, STORM_SIZE), (critical_group, 1)] {
            self.add_dead_letters(group, count);
        }
        server.wait_for_backlog(known_group, STORM_SIZE + 5);
        server.wait_for_backlog(new_group, STORM_SIZE);
        let [known_call, new_call, _] = [known_group, new_group, critical_group].map(|group| self.wait_for_call(group));
        phone.wait_for_alert("firing", &[STORE_ALERT, CRITICAL]);
        acknowledge_by_link(&known_call);
        assert!(String::from_utf8(server.get_bytes("/")).unwrap().contains(new_group));
        assert_eq!(heartbeat_monitor.received_requests().len(), heartbeat_count);

        repair_store();
        wait_until("the new group's letters to be archived", || {
            assert_eq!(
                server.get_metric("rocketmq_dlq_backlog_messages", &[("group", new_group)]),
                Some(STORM_SIZE.into())
            );
            server.get_metric("rocketmq_dlq_store_up", &[]) == Some(1.0)
                && export_letters(server, new_group).len() == STORM_SIZE as usize
        });
        server.wait_for_backlog(known_group, STORM_SIZE + 5);
        heartbeat_monitor.wait_for_requests(heartbeat_count + 1);
        let get_incident =
            |call: &Value| server.get(&format!("incidents/{}", call["annotations"]["incident"].as_str().unwrap()));
        assert_eq!(get_incident(&known_call)["acknowledged"]["by"], "link");
        assert_eq!(get_incident(&new_call)["acknowledged"], Value::Null);
        acknowledge_by_link(&new_call);
        let incident = get_incident(&new_call);
        assert_eq!(incident["acknowledged"]["by"], "link");
        let deliveries = incident["deliveries"].as_array().unwrap().iter();
        let deliveries = Vec::from_iter(deliveries.map(|delivery| [&delivery["channel"], &delivery["state"]]));
        assert_eq!(json!(deliveries), json!([["chat", "sent"], ["phone", "sent"]]));
        assert!(server.get(&format!("audit?group={known_group}")).to_string().contains("acknowledge"));

        chat.wait_for_alert("resolved", &[STORE_ALERT]);
        assert_eq!(server.get_status("/-/ready"), Some(200));
        self.assert_alerts_sent_at_most(1);
    }
}

#[track_caller]
fn wait_for_store_up(server: &ServerProcess, is_up: bool) {
    server.wait_for_metric("rocketmq_dlq_store_up", &[], is_up.into());
}

#[track_caller]
fn acknowledge_by_link(alert: &Value) {
    let response = http_client().post(alert["annotations"]["ack_url"].as_str().unwrap()).send().unwrap();
    assert_eq!(response.status(), 200);
}

/// Returns the line of `check --connect` that is about the store or its directory.
fn check_store(server: &ServerProcess) -> String {
    let data_dir = server.data_dir().to_str().unwrap();
    let output = server.run_cli(&["check", "--config", "dlq-warden.yml", "--data-dir", data_dir, "--connect"]);
    let line = output.stdout.lines().find(|line| line.contains("the store") || line.contains(data_dir));
    line.unwrap_or_else(|| panic!("{output:?}")).into()
}

/// Starts a replica that holds the lease, and then one that connects with `standby_url`.
fn start_replicas(fixture: &Fixture, database_url: &str, standby_url: &str) -> [ServerProcess; 2] {
    fixture.add_dead_letters(&fixture.known_group, 5);
    [database_url, standby_url].map(|url| {
        let server = ServerProcess::start(BINARY, &fixture.build_config(Some(url)));
        wait_until_archived(&server, &fixture.known_group, 5);
        server
    })
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn alerts_survive_read_only_postgres_on_real_brokers() {
    let (fixture, postgres) = (Fixture::new(Brokers::Real(Cluster::shared(Version::V4_9_7))), Postgres::shared());
    let database_url = &postgres.create_database();
    let server = ServerProcess::start(BINARY, &fixture.build_config(Some(database_url)));
    assert!(check_store(&server).starts_with("ok"));
    fixture.assert_alerts_survive_outage(&server, || {
        postgres.set_read_only(database_url, true);
        let line = check_store(&server);
        assert!(line.starts_with("FAIL") && line.contains("read-only"), "{line}");
        || postgres.set_read_only(database_url, false)
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn alerts_survive_stopped_postgres() {
    let (fixture, postgres) = (Fixture::with_fake_brokers(), Postgres::start());
    let server = ServerProcess::start(BINARY, &fixture.build_config(Some(&postgres.create_database())));
    fixture.assert_alerts_survive_outage(&server, || {
        postgres.stop();
        || postgres.restart()
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn alerts_survive_unresponsive_postgres() {
    let (fixture, postgres) = (Fixture::with_fake_brokers(), Postgres::start());
    let server = ServerProcess::start(BINARY, &fixture.build_config(Some(&postgres.create_database())));
    fixture.assert_alerts_survive_outage(&server, || {
        let suspension = postgres.suspend();
        move || drop(suspension)
    });
}

#[test]
fn alerts_survive_sqlite_write_errors() {
    let fixture = Fixture::with_fake_brokers();
    let server = ServerProcess::start(BINARY, &fixture.build_config(None));
    assert!(check_store(&server).starts_with("ok"));
    fixture.assert_alerts_survive_outage(&server, || {
        server.set_file_writes_failing(true);
        || server.set_file_writes_failing(false)
    });
}

#[test]
fn rate_limit_and_pagerduty_key_continue_across_an_outage() {
    let (cluster, chat, pager) = (FakeCluster::start(1), MockWebhook::start(), MockWebhook::start());
    pager.set_response(202, r#"{"status": "success"}"#);
    let config = format!(
        "{}defaults: {{resolve_after: 0s, alerts: {{store_unavailable: off}}}}
channels:
  chat: {{type: webhook, url: '{}', budget: [{{max: 2, per: 1h}}]}}
  pager: {{type: pagerduty, url: '{}', routing_key: 0123456789abcdef0123456789abcdef}}
escalations:
  default: {{warning: [{{to: [chat, pager]}}], critical: [{{to: [chat, pager]}}]}}
",
        cluster.server_config(),
        chat.url("/"),
        pager.url("/"),
    );
    let server = ServerProcess::start(BINARY, &config);
    // Returns the event that PagerDuty receives for the alert.
    let send_alert = |status: &str, alertname: &str| {
        let request_count = pager.received_requests().len();
        let alert = json!({"status": status, "labels": {"alertname": alertname}, "startsAt": "2027-01-01T00:00:00Z"});
        wait_until("the alert to be accepted", || {
            let request = server.build_request("POST", "alertmanager").json(&json!({"alerts": [alert]}));
            request.send().unwrap().status().is_success()
        });
        pager.wait_for_requests(request_count + 1)[request_count].json()
    };
    send_alert("firing", "Before");
    chat.wait_for_requests(1);
    server.set_file_writes_failing(true);
    wait_for_store_up(&server, false);
    let trigger = send_alert("firing", "During");
    chat.wait_for_requests(2);
    send_alert("firing", "OverTheLimit");

    server.set_file_writes_failing(false);
    wait_for_store_up(&server, true);
    let resolution = send_alert("resolved", "During");
    assert_eq!((&resolution["event_action"], &resolution["dedup_key"]), (&json!("resolve"), &trigger["dedup_key"]));
    assert_eq!(chat.received_requests().len(), 2);
}

#[test]
#[ignore = "needs user namespaces, for a small disk"]
fn alerts_survive_a_disk_that_stays_full() {
    let (fixture, disk) = (Fixture::with_fake_brokers(), &SmallDisk::with_size_mib(96));
    let server = ServerProcess::builder(BINARY, &fixture.build_config(None)).on_disk(disk).start();
    fixture.assert_alerts_survive_outage(&server, || {
        let filler = disk.keep_full();
        wait_for_store_up(&server, false);
        wait_until("check to fail", || check_store(&server).starts_with("FAIL"));
        move || {
            drop(filler);
            disk.free_space();
        }
    });
}

#[test]
#[ignore = "needs user namespaces, for a small disk"]
fn server_restarts_on_a_full_disk_and_alerts() {
    let (fixture, disk) = (Fixture::with_fake_brokers(), SmallDisk::with_size_mib(96));
    let mut server = ServerProcess::builder(BINARY, &fixture.build_config(None)).on_disk(&disk).start();
    fixture.add_dead_letters(&fixture.known_group, 5);
    wait_until_archived(&server, &fixture.known_group, 5);
    server.stop();
    let filler = disk.keep_full();
    server.restart();
    fixture.chat.wait_for_alert("firing", &[STORE_ALERT]);
    server.wait_for_backlog(&fixture.known_group, 5);

    drop(filler);
    disk.free_space();
    wait_for_store_up(&server, true);
    wait_until_archived(&server, &fixture.known_group, 5);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn server_starts_without_postgres_but_not_with_wrong_credentials() {
    let (fixture, postgres) = (Fixture::with_fake_brokers(), Postgres::start());
    let (database_url, group) = (postgres.create_database(), &fixture.critical_group);
    let wrong_url = database_url.replace("warden@", "unknown@");
    let rejected = ServerProcess::builder(BINARY, &fixture.build_config(Some(&wrong_url))).spawn();
    assert!(!rejected.wait_for_exit().success());

    let mut server = ServerProcess::start(BINARY, &fixture.build_config(Some(&database_url)));
    fixture.add_dead_letters(&fixture.known_group, 5);
    wait_until_archived(&server, &fixture.known_group, 5);
    server.stop();
    postgres.stop();
    fixture.add_dead_letters(&fixture.new_group, STORM_SIZE);
    server.restart();
    server.wait_for_backlog(&fixture.new_group, STORM_SIZE);
    fixture.add_dead_letters(group, 1);
    let call = fixture.wait_for_call(group);
    fixture.phone.wait_for_alert("firing", &[STORE_ALERT]);
    // Without cursors, the records of the first poll may all be closed letters.
    assert_eq!(fixture.chat.find_alerts("firing", &[("group", &fixture.new_group), CRITICAL]), [] as [Value; 0]);

    postgres.restart();
    wait_for_store_up(&server, true);
    wait_until_archived(&server, group, 1);
    acknowledge_by_link(&call);
    fixture.chat.wait_for_alert("resolved", &[STORE_ALERT]);
    fixture.assert_alerts_sent_at_most(1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn each_replica_alerts_and_their_incidents_are_merged() {
    let (fixture, postgres) = (Fixture::with_fake_brokers(), Postgres::shared());
    let (database_url, group) = (postgres.create_database(), &fixture.critical_group);
    let replicas = start_replicas(&fixture, &database_url, &database_url);
    postgres.set_read_only(&database_url, true);
    replicas.iter().for_each(|replica| wait_for_store_up(replica, false));
    fixture.add_dead_letters(group, 1);
    for labels in [[("group", &**group), CRITICAL], [STORE_ALERT, CRITICAL]] {
        wait_until_equal("a call from each replica", 2, || fixture.phone.find_alerts("firing", &labels).len());
    }

    postgres.set_read_only(&database_url, false);
    replicas.iter().for_each(|replica| wait_for_store_up(replica, true));
    fixture.chat.wait_for_alert("resolved", &[STORE_ALERT]);
    let sql = "SELECT alertname FROM incidents WHERE severity = 'critical' ORDER BY alertname";
    assert_eq!(postgres.execute_sql(&database_url, sql), "DLQWardenStoreUnavailable\nRocketMQDLQManualHandling");
    fixture.assert_alerts_sent_at_most(2);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn standby_that_alone_loses_the_database_alerts_and_the_leader_resolves_it() {
    let (fixture, postgres) = (Fixture::with_fake_brokers(), Postgres::shared());
    let (database_url, role) = (postgres.create_database(), unique_name("standby").replace('-', "_"));
    let execute = |sql: &str| postgres.execute_sql(&database_url, &sql.replace("{role}", &role));
    execute("CREATE ROLE {role} SUPERUSER LOGIN");
    let [leader, standby] =
        start_replicas(&fixture, &database_url, &database_url.replace("warden@", &format!("{role}@")));
    execute("ALTER ROLE {role} NOLOGIN");
    execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'");
    fixture.phone.wait_for_alert("firing", &[STORE_ALERT]);
    wait_for_store_up(&standby, false);
    assert_eq!(leader.get_status("/-/ready"), Some(200));

    execute("ALTER ROLE {role} LOGIN");
    fixture.chat.wait_for_alert("resolved", &[STORE_ALERT]);
    assert_eq!(leader.get("incidents?state=resolved")["incidents"][0]["alertname"], STORE_ALERT.1);
    fixture.assert_alerts_sent_at_most(1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn failure_to_archive_counts_as_an_outage_although_the_probe_succeeds() {
    let (fixture, postgres) = (Fixture::with_fake_brokers(), Postgres::shared());
    let database_url = postgres.create_database();
    let server = ServerProcess::start(BINARY, &fixture.build_config(Some(&database_url)));
    postgres.execute_sql(&database_url, "ALTER TABLE letters ADD CONSTRAINT reject_letters CHECK (id < 0)");
    fixture.add_dead_letters(&fixture.new_group, 3);
    let alert = fixture.chat.wait_for_alert("firing", &[STORE_ALERT]).to_string();
    assert!(alert.contains("reject") && !alert.contains("Failing row"), "{alert}");
    server.wait_for_backlog(&fixture.new_group, 3);

    postgres.execute_sql(&database_url, "ALTER TABLE letters DROP CONSTRAINT reject_letters");
    wait_for_store_up(&server, true);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn long_write_and_slow_reads_are_awaited_and_are_no_outage() {
    let (fixture, postgres) = (Fixture::with_fake_brokers(), Postgres::shared());
    let (database_url, group) = (postgres.create_database(), &fixture.known_group);
    let server = ServerProcess::start(BINARY, &fixture.build_config(Some(&database_url)));
    fixture.add_dead_letters(group, 5);
    wait_until_archived(&server, group, 5);
    // Longer than two timeouts of the probe.
    postgres.execute_sql(&database_url, "SELECT pg_advisory_xact_lock(hashtext('dlq-warden public')), pg_sleep(21)");

    // Each read of the totals now takes longer than the publisher waits, and only such a read shows a discard.
    postgres.execute_sql(
        &database_url,
        "ALTER TABLE brokers RENAME TO stored_brokers;
         CREATE VIEW brokers AS SELECT * FROM stored_brokers WHERE (SELECT pg_sleep(2.5)) IS NOT NULL",
    );
    server.post("jobs", json!({"action": "discard", "filter": {"group": group}, "reason": "refunded"}));
    server.wait_for_backlog(group, 0);
    assert!(!server.read_log().contains("the store fails"), "{}", server.read_log());
}
