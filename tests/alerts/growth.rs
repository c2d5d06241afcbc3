//! A burst of dead letters is critical whatever is closed meanwhile, and whatever the wall clock does.

use std::fs;

use serde_json::json;
use testbed::{FakeCluster, MockWebhook, ServerProcess, create_temp_directory, wait_until};

use crate::alerts::{BINARY, Fixture};

const RECENT_ARRIVALS: &str = "rocketmq_dlq_recent_arrived_messages";
const GROWTH: &str = "rocketmq_dlq_growth_messages_per_second";

fn build_burst_labels(group: &str) -> [(&str, &str); 3] {
    [("alertname", "RocketMQDLQBacklog"), ("group", group), ("severity", "critical")]
}

#[test]
fn discarding_old_letters_hides_no_burst() {
    let cluster = FakeCluster::start(1);
    cluster.add_dead_letters(0, "orders", 4000);
    let fixture = Fixture::start_with_clusters(&cluster.server_config(), "");
    let (server, labels) = (&fixture.server, [("group", "orders")]);
    wait_until("the letters to be archived", || server.get("groups")["groups"][0]["open"] == 4000);
    server.post("jobs", json!({"action": "discard", "filter": {"group": "orders"}, "reason": "a test"}));
    server.wait_for_backlog("orders", 0);
    assert_eq!(server.get_metric(RECENT_ARRIVALS, &labels), Some(0.0));
    assert!(fixture.phone.received_requests().is_empty());

    cluster.add_dead_letters(0, "orders", 3000);
    let alert = fixture.phone.wait_for_alert("firing", &build_burst_labels("orders"));
    assert!(!alert.to_string().contains("falling"), "{alert}");
    server.wait_for_metric(RECENT_ARRIVALS, &labels, 3000.0);
    server.wait_for_metric(GROWTH, &labels, -1000.0 / 300.0);
}

#[test]
#[ignore = "needs libfaketime"]
fn clock_step_neither_invents_nor_hides_a_burst() {
    let (cluster, phone, directory) = (FakeCluster::start(1), MockWebhook::start(), create_temp_directory("clock"));
    let groups = ["old", "forward", "backward", "restarted"];
    for group in groups {
        cluster.add_dead_letters(0, group, 30);
    }
    // libfaketime reads the file on each call, so it is replaced atomically.
    let clock_file = directory.path().join("offset");
    let set_clock = |offset: &str| {
        fs::write(clock_file.with_extension("new"), offset).unwrap();
        fs::rename(clock_file.with_extension("new"), &clock_file).unwrap();
    };
    set_clock("+0");
    let build_config = |old_policy: &str| {
        format!(
            "{}channels: {{phone: {{type: webhook, phone: true, url: '{}', budget: [{{max: 1000, per: 1s}}]}}}}
defaults: {{alerts: {{backlog_critical: {{above: 20, growth_window: 1h}}}}}}
groups: [{{match: old, alerts: {{backlog_critical: {old_policy}}}}}]",
            cluster.server_config(),
            phone.url("/")
        )
    };
    let mut server = ServerProcess::builder(BINARY, &build_config("{above: 1000, growth_window: 1s}"))
        .fake_time("+0")
        .without_env("FAKETIME")
        .env("FAKETIME_TIMESTAMP_FILE", &clock_file)
        .env("FAKETIME_NO_CACHE", "1")
        .start();
    let step_clock = |server: &ServerProcess, offset: &str| {
        let get_poll_time = || server.get_metric("rocketmq_dlq_last_success_timestamp_seconds", &[]).unwrap();
        let previous_time = get_poll_time();
        set_clock(offset);
        wait_until("a poll after the step", || (get_poll_time() - previous_time).abs() > 3600.0);
    };
    let get_change = |server: &ServerProcess, group| {
        let scrape = server.scrape_metrics();
        [RECENT_ARRIVALS, GROWTH].map(|name| scrape.sum_metric(name, &[("group", group)]).unwrap())
    };
    for group in groups {
        server.wait_for_backlog(group, 30);
    }

    // This burst leaves its window before the alert applies to it.
    cluster.add_dead_letters(0, "old", 100);
    server.wait_for_metric("rocketmq_dlq_arrived_messages_total", &[("group", "old")], 130.0);
    wait_until("the burst to leave its window", || get_change(&server, "old") == [0.0; 2]);
    server.write_config(&build_config("{above: 20, growth_window: 1s}"));
    server.reload();

    // Neither half reaches `min_growth`.
    for (group, offset) in [("forward", "+3h"), ("backward", "-3h")] {
        cluster.add_dead_letters(0, group, 6);
        server.wait_for_metric(RECENT_ARRIVALS, &[("group", group)], 6.0);
        step_clock(&server, offset);
        assert_eq!([group, "old"].map(|group| get_change(&server, group)), [[6.0, 6.0 / 3600.0], [0.0; 2]]);
        cluster.add_dead_letters(0, group, 6);
        phone.wait_for_alert("firing", &build_burst_labels(group));
    }

    server.kill();
    cluster.add_dead_letters(0, "restarted", 12);
    server.restart();
    phone.wait_for_alert("firing", &build_burst_labels("restarted"));
    assert_eq!(get_change(&server, "old"), [0.0; 2]);
    assert!(phone.find_alerts("firing", &[("group", "old")]).is_empty());
}
