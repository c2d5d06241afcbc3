//! Automatic recovery: which groups receive copies, how often, and which letters are not resent.

use serde_json::json;
use testbed::{Behaviour, Compression, Message, Postgres, Version, on_each_version, unique_name, wait_until};

use super::*;

on_each_version!(fixed_consumer_receives_each_copy_once_and_other_groups_none, poison_message_is_resent_three_times);

fn fixed_consumer_receives_each_copy_once_and_other_groups_none(version: Version) {
    let policy = "recovery: {delays: [0s]}, alerts: {backlog_warning: {above: 20, for: 0s}}";
    let fixture = Fixture::start(version, policy);
    let failing_consumer = fixture.start_failing_consumer();
    let healthy_consumer = fixture.cluster.consumer(&unique_name("healthy"), &fixture.topic).start();
    fixture.server.run_cli(&["recovery", "pause", "--all"]).expect_success();

    let order = fixture.build_order().tag("paid").property("customer", "买家").body("订单".repeat(3000));
    fixture.cluster.send_many(&order, 0..22);
    fixture.cluster.send_many(&order.clone().compressed(Compression::Zlib), 22..23);
    fixture.cluster.send_many(&order.clone().delay_level(1), 23..24);
    fixture.cluster.send_many(&order.clone().transactional(), 24..25);
    fixture.wait_for_open_letters(25);
    fixture.wait_for_alert("firing", "Backlog");
    assert_eq!(failing_consumer.delivery_count(), 25);

    failing_consumer.set_behaviour(Behaviour::Succeed);
    fixture.run_recovery_command("resume");
    fixture.wait_for_letters(&["recovered"; 25]);
    fixture.server.wait_for_backlog(&fixture.group, 0);
    fixture.wait_for_alert("resolved", "Backlog");
    assert_eq!(
        (fixture.get_metric("recovery_success_ratio"), fixture.get_metric("recovery_window_attempts")),
        (1.0, 25.0)
    );

    let (copies, originals) = (failing_consumer.successful_deliveries(), healthy_consumer.wait_for_deliveries(25));
    assert_each_delivered_once(&copies, 25);
    assert_each_delivered_once(&originals, 25);
    for copy in &copies {
        let original = originals.iter().find(|original| original.keys == copy.keys).unwrap();
        let get_fields = |delivery: &Delivery| {
            (
                delivery.topic.clone(),
                delivery.tag.clone(),
                delivery.message_id.clone(),
                delivery.properties["customer"].clone(),
                delivery.body.clone(),
            )
        };
        assert!(get_fields(copy) == get_fields(original), "{} differs", copy.keys);
        assert_eq!(copy.properties["resendTimes"], "1");
        assert!(!["DELAY", "TRAN_MSG", "REAL_TOPIC"].iter().any(|name| copy.properties.contains_key(*name)));
    }
}

fn poison_message_is_resent_three_times(version: Version) {
    assert_poison_message_is_exhausted(&Fixture::start(version, "recovery: {delays: [0s, 200ms, 1s]}"));
}

fn assert_poison_message_is_exhausted(fixture: &Fixture) {
    let consumer = fixture.build_consumer().behaviour(Behaviour::fail_keys(&["order-0"])).start();
    fixture.cluster.send_many(&fixture.build_order(), 0..1);
    let letters = fixture.wait_for_letters(&["manual: exhausted"]);
    fixture.wait_for_alert("firing", "ManualHandling");

    let counts = consumer.deliveries().into_iter().map(|mut delivery| delivery.properties.remove("resendTimes"));
    assert_eq!(counts.map(Option::unwrap_or_default).collect::<Vec<_>>(), ["", "1", "2", "3"]);
    assert_eq!(letters[0]["resends"], 3);
    let rounds = ["resent", "returned"].repeat(3);
    assert_eq!(fixture.list_history_events(&letters[0]), [&["died"], &rounds[..], &["manual"]].concat());
    fixture.wait_for_outcomes("returned", 3.0);
    // The returned copy counts in the backlog until its record is archived, which can follow the outcome.
    wait_until_equal("the gauges", [1.0; 3], || {
        ["arrived_messages_total", "backlog_messages", "recovery_window_attempts"].map(|name| fixture.get_metric(name))
    });

    consumer.set_behaviour(Behaviour::Succeed);
    fixture.create_resend_job(json!({}));
    fixture.wait_for_letters(&["recovered"]);
    fixture.wait_for_metric("recovery_success_ratio", 1.0);
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn recovery_works_on_postgres() {
    let cluster = Cluster::shared(Version::V4_9_7);
    let base_config = format!("{}database: {}\n", cluster.server_config(), Postgres::shared().create_database());
    let fixture = Fixture::with_base_config(cluster, &base_config, "recovery: {delays: [0s, 0s, 0s]}");
    assert_poison_message_is_exhausted(&fixture);
    fixture.run_recovery_command("pause");
    fixture.send_dead_letters(1..2);
    let letters = fixture.wait_for_letters(&["recovered", "open"]);
    fixture.resend_letter(&letters[1], json!({"body": "edited"}));
    wait_until("the resend", || fixture.list_history_events(&letters[1])[..2] == ["died", "resent"]);
    fixture.server.run_cli(&["recovery", "resume", "--all"]).expect_success();
    fixture.wait_for_metric("recovery_paused", 0.0);
}

#[test]
#[ignore = "needs Java and Maven"]
fn preexisting_letters_are_not_resent_and_external_resend_count_is_used() {
    let mut fixture = Fixture::start(Version::V4_9_7, "");
    let consumer = fixture.build_consumer().start();
    fixture.send_dead_letters(0..1);
    fixture.wait_for_open_letters(1);

    fixture.restart_with_policy("recovery: {delays: [0s, 0s]}");
    let build_letter_with_count = |count| {
        Message::dead_letter(&fixture.group)
            .origin_topic(&fixture.topic)
            .keys("order-{n}")
            .property("resendTimes", count)
    };
    fixture.cluster.send_many(&build_letter_with_count("2"), 1..2);
    fixture.cluster.send_many(&build_letter_with_count("1"), 2..3);
    fixture.wait_for_letters(&["open", "manual: exhausted", "recovered"]);
    assert_eq!(consumer.deliveries()[0].properties["resendTimes"], "2");

    // A message that is dead-lettered while the server is down is still resent.
    fixture.server.kill();
    fixture.send_dead_letters(3..4);
    fixture.server.restart();
    fixture.wait_for_letters(&["open", "manual: exhausted", "recovered", "recovered"]);

    fixture.restart_with_policy("recovery: {delays: [1h], max_age: 1s}");
    fixture.send_dead_letters(4..5);
    fixture.wait_for_letters(&["open", "manual: exhausted", "recovered", "recovered", "manual: too_old"]);
    assert_each_delivered_once(&consumer.deliveries(), 2);
}

#[test]
#[ignore = "needs Java and Maven"]
fn offline_group_gets_no_automatic_resend_and_no_outcome() {
    let fixture = Fixture::start(Version::V5_5_1, "recovery: {delays: [0s]}");
    fixture.build_consumer().start().stop();
    testbed::wait_until("the consumer to be gone", || !fixture.cluster.is_online(&fixture.group));
    fixture.send_dead_letters(0..2);
    let letters = fixture.wait_for_letters(&["open", "open"]);

    // A manual resend is sent. By then, automatic recovery has already evaluated both letters.
    let resent = fixture.resend_letter(&letters[1], json!({}));
    assert_eq!((&resent["route"]["route"], &resent["route"]["online"]), (&json!("retry"), &json!(false)));
    wait_until_equal("the copy", 1, || fixture.cluster.count_records(&format!("%RETRY%{}", fixture.group)));
    fixture.wait_for_letters(&["open", "resending"]);

    let consumer = fixture.build_consumer().start();
    fixture.wait_for_letters(&["recovered", "recovered"]);
    assert_each_delivered_once(&consumer.deliveries(), 2);
}

#[test]
#[ignore = "needs Java and Maven"]
fn critical_group_alerts_on_one_letter_and_on_failing_reports() {
    let fixture = Fixture::start(Version::V4_9_7, "critical: true");
    fixture.cluster.create_group(&fixture.group);
    fixture.server.wait_for_backlog(&fixture.group, 0);
    fixture.send_dead_letters(0..1);
    fixture.wait_for_letters(&["manual: unattended"]);
    assert_eq!(fixture.wait_for_alert("firing", "ManualHandling")["labels"]["severity"], "critical");

    let post_report = |total, success| {
        fixture.try_post("recovery-reports", json!({"group": fixture.group, "total": total, "success": success}))
    };
    assert_eq!([post_report(3, 4).0, post_report(10, 1).0, post_report(10, 4).0], [400, 200, 200]);
    fixture.wait_for_metric("recovery_success_ratio", 0.25);
    assert_eq!(fixture.wait_for_alert("firing", "RecoveryFailing")["labels"]["severity"], "critical");
    assert_eq!(fixture.get_metric("recovery_paused"), 0.0);
}

#[test]
#[ignore = "needs Java and Maven"]
fn failures_of_an_operators_resends_raise_only_a_warning() {
    let fixture = Fixture::start(Version::V4_9_7, "critical: true");
    let _consumer = fixture.start_failing_consumer();
    fixture.send_dead_letters(0..20);
    wait_until_equal("archived letters", 20, || fixture.list_letters().len());
    fixture.create_resend_job(json!({"canary": false}));
    fixture.wait_for_metric("recovery_window_operator_failures", 20.0);
    fixture.wait_for_alert("firing", "RecoveryFailing");
    let critical_labels = [("alertname", "RocketMQDLQRecoveryFailing"), ("severity", "critical")];
    assert_eq!(fixture.webhook.find_alerts("firing", &critical_labels), [] as [Value; 0]);

    // They do not hide the failures of others.
    fixture.server.post("recovery-reports", json!({"group": fixture.group, "total": 11, "success": 5}));
    fixture.webhook.wait_for_alert("firing", &critical_labels);
}
