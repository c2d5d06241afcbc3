//! Cooldowns and escalations across restarts and replicas.

use std::{thread::sleep, time::Duration};

use testbed::{Postgres, ServerProcess, wait_until};

use crate::alerts::{BINARY, Fixture, build_escalation_config, count_firing_alerts};

#[test]
fn kill_during_cooldown_repeats_nothing_and_preserves_the_cooldown() {
    let mut fixture = Fixture::start("defaults: {resolve_after: 0s}");
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    fixture.wait_for_delivery("ORDER", "chat");
    let first = fixture.wait_for_incident("ORDER");
    fixture.server.restart();
    fixture.flush_channel(&fixture.chat);
    assert_eq!(count_firing_alerts(&fixture.chat, "ORDER"), 1);
    assert_eq!(fixture.wait_for_incident("ORDER"), first);

    fixture.send_alert("resolved", "Lag", "ORDER", "warning");
    fixture.chat.wait_for_alert("resolved", &[("group", "ORDER")]);
    fixture.server.restart();
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    assert_ne!(fixture.wait_for_incident("ORDER")["id"], first["id"]);
    fixture.flush_channel(&fixture.chat);
    assert_eq!(count_firing_alerts(&fixture.chat, "ORDER"), 1, "the recurrence waits for the cooldown to expire");
}

#[test]
fn step_that_became_due_during_downtime_is_sent_once() {
    let mut fixture = Fixture::start(&build_escalation_config("5s"));
    fixture.send_alert("firing", "Lag", "ORDER", "critical");
    fixture.wait_for_delivery("ORDER", "chat");
    fixture.wait_for_delivery("ORDER", "phone");
    fixture.server.kill();
    sleep(Duration::from_secs(5));
    fixture.server.restart();
    fixture.wait_for_delivery("ORDER", "lead");
    fixture.server.restart();
    fixture.flush_channel(&fixture.lead);
    assert_eq!(
        [&fixture.chat, &fixture.phone, &fixture.lead].map(|webhook| count_firing_alerts(webhook, "ORDER")),
        [1, 1, 1]
    );
}

#[test]
fn cooldown_that_expires_after_a_restart_triggers_a_repeat() {
    let mut fixture = Fixture::start("defaults: {cooldown: 3s}");
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    fixture.wait_for_delivery("ORDER", "chat");
    fixture.server.restart();
    wait_until("a repeat", || count_firing_alerts(&fixture.chat, "ORDER") >= 2);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn replicas_notify_once_and_share_links_acknowledgements_and_silences() {
    let database = Postgres::shared().create_database();
    let mut fixture = Fixture::start(&format!("database: '{database}'\ndefaults: {{resolve_after: 0s}}"));
    fixture.send_alert("firing", "Lag", "ORDER", "warning");
    fixture.wait_for_delivery("ORDER", "chat");

    // All further requests go to the replica that does not hold the cluster's lease.
    let config = std::fs::read_to_string(fixture.server.working_directory().join("dlq-warden.yml")).unwrap();
    let first = std::mem::replace(&mut fixture.server, ServerProcess::start(BINARY, &config));
    let link = fixture.chat.wait_for_alert("firing", &[])["annotations"]["ack_url"]
        .as_str()
        .unwrap()
        .replace(first.address(), fixture.server.address());
    assert!(testbed::http_client().post(link).send().unwrap().status().is_success());
    assert_eq!(fixture.wait_for_incident("ORDER")["acknowledged"]["by"], "link");
    fixture.server.run_cli(&["silences", "add", "group=QUIET", "--for", "1h", "--reason", "a test"]).expect_success();
    fixture.send_alert("firing", "Lag", "QUIET", "critical");
    fixture.flush_channel(&fixture.chat);

    first.stop();
    fixture.flush_channel(&fixture.chat);
    assert_eq!((count_firing_alerts(&fixture.chat, "ORDER"), count_firing_alerts(&fixture.chat, "QUIET")), (1, 0));
    fixture.server.run_cli(&["silences", "remove", "1"]).expect_success();
    fixture.send_alert("resolved", "Lag", "ORDER", "warning");
    fixture.chat.wait_for_alert("resolved", &[("group", "ORDER")]);
}

#[test]
fn webhook_receives_the_resolution_of_an_alert_that_a_reload_disables() {
    let fixture = Fixture::start("defaults: {alerts: {blind: {for: 0s}}}");
    let labels = [("alertname", "RocketMQDLQBlind")];
    fixture.chat.wait_for_alert("firing", &labels);
    let config = std::fs::read_to_string(fixture.server.working_directory().join("dlq-warden.yml")).unwrap();
    fixture.server.write_config(&config.replace("{for: 0s}", "off"));
    fixture.server.reload();
    fixture.chat.wait_for_alert("resolved", &labels);
}
