//! Delivery of many notifications at once: digests, rate limits, ordering and expiry.

use std::{collections::BTreeSet, time::Duration};

use testbed::{MockWebhook, Postgres, ReceivedRequest, wait_until_equal};

use crate::channels::{
    mock_providers::{MockProvider, ProviderKind, SECRET},
    *,
};

/// Returns one notification for each of `group_count` groups, for the channel `chat`. Every tenth is critical.
fn generate_burst(group_count: i64) -> impl Iterator<Item = (&'static str, Notification)> {
    (1..=group_count).map(|id| {
        let mut notification =
            build_backlog_notification(id, if id % 10 == 0 { Severity::Critical } else { Severity::Warning });
        notification.group = Some(format!("{}ORDERS-{id:04}", "PAYMENT_".repeat(10)));
        notification.details.keys = vec!["华东区双十一预售订单尾款支付回调".repeat(20); 5];
        ("chat", notification)
    })
}

/// Returns the ids of the incidents that `requests` list, in order of first appearance.
fn list_incident_ids(requests: &[ReceivedRequest]) -> Vec<i64> {
    let mut seen = BTreeSet::new();
    let suffixes = requests.iter().flat_map(|request| request.body.split("ORDERS-").skip(1));
    suffixes.map(|suffix| suffix[..4].parse().unwrap()).filter(|id| seen.insert(*id)).collect()
}

#[test]
fn five_hundred_notifications_reach_one_dingtalk_robot_critical_first() {
    let robot = MockProvider::start(ProviderKind::DingTalk);
    let server = start_server(&robot.format_channel("chat", SECRET, "language: zh"), generate_burst(500));
    wait_for_outcome(&server, "chat", "sent", 500);
    let (critical, warnings): (Vec<_>, Vec<_>) = (1..=500).partition(|id| id % 10 == 0);
    assert_eq!(list_incident_ids(&robot.accepted_requests()), [critical, warnings].concat());
    server.wait_for_metric("rocketmq_dlq_outbox_notifications", &[], 0.0);
}

#[test]
fn notifications_beyond_the_rate_limit_are_only_counted() {
    let chats = [
        ProviderKind::DingTalk,
        ProviderKind::Feishu,
        ProviderKind::WeCom,
        ProviderKind::Slack,
        ProviderKind::Telegram,
    ]
    .map(MockProvider::start);
    let servers = chats.each_ref().map(|chat| {
        start_server(&chat.format_channel("chat", SECRET, "budget: [{max: 2, per: 1h}]"), generate_burst(500))
    });
    for (chat, server) in chats.iter().zip(&servers) {
        wait_for_outcome(server, "chat", "sent", 500);
        let requests = chat.accepted_requests();
        assert_eq!(requests.len(), 2);
        assert!(
            requests[0].body.contains(&format!("{} more will follow", 500 - list_incident_ids(&requests[..1]).len()))
        );
        assert!(requests[1].body.contains(&format!("{} more left out", 500 - list_incident_ids(&requests).len())));
        assert_eq!(list_channel_states(&stop_and_list_deliveries(server, 499)), [("chat", DeliveryState::Counted)]);
    }
}

#[test]
fn rate_limit_is_shared_by_channels_of_one_robot_and_persists_across_a_restart() {
    let (robot, observer) = (MockProvider::start(ProviderKind::DingTalk), MockWebhook::start());
    let channels = [
        robot.format_channel("chat", SECRET, ""),
        robot.format_channel("same_robot", SECRET, ""),
        format!("  observer: {{type: webhook, url: '{}'}}", observer.url("/")),
    ];
    let generate_critical_burst =
        || generate_burst(2000).map(|(_, notification)| Notification { severity: Severity::Critical, ..notification });
    let mut server =
        start_server(&channels.concat(), generate_critical_burst().map(|notification| ("chat", notification)));
    wait_for_outcome(&server, "chat", "sent", 2000);
    assert!(robot.accepted_requests().len() >= 15, "the rate limit must be exhausted");

    server.kill();
    enqueue_notifications(
        server.working_directory(),
        [("same_robot", build_critical(1)), ("observer", build_critical(1))],
    );
    server.restart();
    observer.wait_for_requests(1);
    assert!(server.stop().success());
    // Under 60 s, because requests arrive later than the rate limiter counts them, especially on a busy machine.
    assert!(
        robot
            .accepted_requests()
            .windows(16)
            .all(|requests| requests[15].received_at - requests[0].received_at > Duration::from_secs(45))
    );
}

#[test]
fn notifications_of_one_group_stay_in_order_and_critical_supersedes_a_queued_warning() {
    let webhook = MockWebhook::start();
    let build_recurrence =
        |severity| ("hook", Notification { incident_id: 2, ..build_backlog_notification(1, severity) });
    let queue =
        [("hook", build_resolved(1)), build_recurrence(Severity::Warning), build_recurrence(Severity::Critical)];
    let _server = start_server(&format!("  hook: {{type: webhook, url: '{}'}}", webhook.url("/")), queue);
    let alerts = webhook.wait_for_requests(1)[0].alerts();
    assert_eq!(alerts.iter().map(|alert| &alert["status"]).collect::<Vec<_>>(), ["resolved", "firing"]);
    assert_eq!(alerts[1]["labels"]["severity"], "critical");
}

#[test]
fn kill_loses_no_queued_notification_and_repeats_only_the_one_in_flight() {
    let pagerduty = MockWebhook::start();
    let success = r#"{"status":"success"}"#;
    (0..5).for_each(|_| pagerduty.enqueue_response(202, success));
    pagerduty.stop_responding();
    let channel = format!("  pd: {{type: pagerduty, url: '{}', routing_key: abcdefgh}}", pagerduty.url("/"));
    let mut server = start_server(&channel, (1..=20).map(|id| ("pd", build_critical(id))));
    pagerduty.wait_for_requests(6);
    server.kill();
    let in_flight_count = pagerduty.received_requests().len() - 5;
    pagerduty.set_response(202, success);
    server.restart();
    wait_for_outcome(&server, "pd", "sent", 15);
    let incident_ids: Vec<_> = pagerduty.received_requests().chunks(1).flat_map(list_incident_ids).collect();
    assert_eq!(incident_ids, [Vec::from_iter(1..=5), vec![6; in_flight_count], Vec::from_iter(6..=20)].concat());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn replicas_on_postgres_divert_and_deliver_each_notification_once() {
    let (database, robot, backup) = (Postgres::shared().create_database(), MockWebhook::start(), MockWebhook::start());
    robot.set_response(200, r#"{"errcode":410100}"#);
    let config = format!(
        "  chat: {{type: dingtalk, url: '{}', fallback: backup}}\n  backup: {{type: webhook, url: '{}'}}\ndatabase: {database}",
        robot.url("/"),
        backup.url("/")
    );
    let (runtime, directory) = (tokio::runtime::Runtime::new().unwrap(), testbed::create_temp_directory("store"));
    let store = runtime.block_on(Store::open(directory.path(), Some(&database))).unwrap();
    let fill_outbox = |db: &Db| {
        generate_burst(250).try_for_each(|(chat, notification)| {
            outbox::enqueue_notification(db, chat, &notification, Timestamp::now())
        })
    };
    runtime.block_on(store.write(fill_outbox)).unwrap();

    let replicas = [configure_server(&config).start(), configure_server(&config).start()];
    wait_until_equal("the outbox to empty", 0, || runtime.block_on(store.read(outbox::count_queued)).unwrap());
    assert_eq!(backup.find_alerts("firing", &[]).len(), 250);
    assert_eq!((list_incident_ids(&backup.received_requests()).len(), robot.received_requests().len()), (250, 1));
    assert!(!runtime.block_on(store.read(|db| outbox::has_failing_deliveries(db, 3, Timestamp::UNIX_EPOCH))).unwrap());
    assert!(replicas.iter().all(|replica| !replica.read_log().contains("outbox maintenance")));
}

#[test]
fn outbox_drops_failing_rows_after_a_day_and_purges_finished_rows_after_a_month() {
    let webhook = MockWebhook::start();
    webhook.set_response(500, "");
    let builder = configure_server(&format!("  hook: {{type: webhook, url: '{}'}}", webhook.url("/")));
    write_to_store(builder.working_directory(), |db| {
        let days_ago = |days: u64| Timestamp::now() - Duration::from_hours(24 * days);
        for (incident, channel, age_days) in [(1, "hook", 31), (2, "hook", 2), (3, "removed", 2), (4, "hook", 0)] {
            outbox::enqueue_notification(db, channel, &build_critical(incident), days_ago(age_days))?;
        }
        let queued = outbox::list_queued(db, "hook")?;
        outbox::finish_deliveries(db, &[queued[0].id], DeliveryState::Sent, days_ago(31))?;
        outbox::record_failure(db, &[queued[1].id, queued[2].id], "down")
    });
    let server = builder.start();
    ["hook", "removed"].iter().for_each(|channel| wait_for_outcome(&server, channel, "dropped", 1));
    // The retention task purges independently of the dispatchers, so the counters above do not imply that it has run.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let store = runtime.block_on(Store::open_read_only(server.data_dir(), None)).unwrap().unwrap();
    wait_until_equal("the finished row to be purged", 0, || {
        runtime.block_on(store.read(|db| outbox::list_deliveries(db, 1))).unwrap().len()
    });
    drop(store);
    assert_eq!(stop_and_list_deliveries(&server, 1), []);
    assert_eq!(write_to_store(server.working_directory(), outbox::count_queued), 1);
}
