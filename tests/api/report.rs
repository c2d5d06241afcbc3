//! The report: its figures in the API, its Markdown, its page, and the weekly post.

use std::{sync::Arc, time::Duration};

use dlq_warden::{
    model::{
        AlertKey, DRILL_ALERTNAME, DeliveryState, IncidentEvent, LetterStatus, Notification, Severity, State,
        find_bucket_start,
    },
    store::{
        Db, incident_events, incidents, letters, outbox,
        reports::{self, WeeklyReportState},
    },
};
use jiff::{Timestamp, tz::TimeZone};
use serde_json::{Value, json};
use testbed::{ADMIN_TOKEN, MockWebhook, Postgres, ServerProcess, http_client, wait_until, wait_until_equal};

use crate::api::{
    assert_error_response,
    fixture::{StoreFixture, build_config, build_letters, on_each_database},
};

on_each_database!(figures_cover_the_period_outlast_purged_letters_and_leave_out_drills);

/// The fixture's letter `n` died `n` minutes after 2026-03-01 08:00 in Shanghai. The server's clock starts a week later.
const FAKE_TIME: &str = "@2026-03-08 00:00:00";

/// Returns `time` on `day` of March 2026, in Shanghai.
fn parse_time(day: u8, time: &str) -> Timestamp {
    format!("2026-03-{day:02}T{time}+08:00").parse().unwrap()
}

fn set_state(db: &Db, ids: &[i64], state: State, now: Timestamp) -> anyhow::Result<()> {
    letters::update_statuses(db, ids, now, |letter| Some(LetterStatus { state, ..letter.status.clone() })).map(drop)
}

/// Stores a resolved incident of `group`, and returns a notification of it.
fn store_incident(
    db: &Db,
    (alertname, group): (&str, &str),
    started_at: Timestamp,
    (minutes_to_acknowledge, minutes_to_resolve): (Option<u64>, u64),
) -> anyhow::Result<Notification> {
    let key = AlertKey::new(alertname, &Arc::from("default"), Some(&Arc::from(group)));
    let mut incident = incidents::insert_incident(db, &key, Severity::Critical, started_at)?;
    incident.resolved_at = Some(started_at + Duration::from_mins(minutes_to_resolve));
    incidents::update_incident(db, &incident)?;
    if let Some(minutes) = minutes_to_acknowledge {
        let event = IncidentEvent::Acknowledged {
            by: "responder".into(),
            until: started_at + Duration::from_hours(4),
            note: None,
        };
        incident_events::record_event(db, incident.id, started_at + Duration::from_mins(minutes), event)?;
    }
    Ok(serde_json::from_value(json!({
        "incident": incident.id, "alertname": alertname, "severity": "critical", "cluster": "default", "group": group,
        "started_at": started_at, "facts": {}, "labels": {}, "annotations": {},
    }))?)
}

/// Stores one request to `channel` that covered `notifications`.
fn store_request(
    db: &Db,
    channel: &str,
    notifications: &[&Notification],
    state: DeliveryState,
    sent_at: Timestamp,
) -> anyhow::Result<()> {
    for notification in notifications {
        outbox::enqueue_notification(db, channel, notification, sent_at)?;
    }
    let ids = Vec::from_iter(outbox::list_queued(db, channel)?.iter().map(|row| row.id));
    outbox::finish_deliveries(db, &ids, state, sent_at)
}

fn store_week(db: &Db) -> anyhow::Result<()> {
    // PAY has the letters 1 to 10. Letter 4 returns after it was recovered, and letter 6 is reopened.
    set_state(db, &[1, 2, 3, 4], State::Recovered, parse_time(2, "10:00"))?;
    set_state(db, &[5, 6], State::Discarded, parse_time(5, "10:00"))?;
    set_state(db, &[4, 6], State::Open, parse_time(6, "10:00"))?;
    letters::delete_letters(db, &letters::get_letters(db, &[1, 2, 5])?)?;

    let [pay, ship] = ["PAY", "SHIP|1"].map(|group| ("RocketMQDLQBacklog", group));
    let at_night = store_incident(db, pay, parse_time(2, "23:00"), (Some(4), 30))?;
    let at_noon = store_incident(db, pay, parse_time(5, "12:00"), (Some(10), 120))?;
    store_incident(db, pay, parse_time(6, "12:00"), (None, 20))?;
    let shipping = store_incident(db, ship, parse_time(2, "23:00"), (None, 15))?;
    let drill = store_incident(db, (DRILL_ALERTNAME, "PAY"), parse_time(3, "03:00"), (Some(1), 2))?;
    for (channel, notifications, state, sent_at) in [
        ("phone", &[&at_night, &shipping][..], DeliveryState::Sent, parse_time(2, "23:00")),
        ("removed", &[&at_night], DeliveryState::Unanswered, parse_time(2, "23:02")),
        ("phone", &[&at_night], DeliveryState::Failed, parse_time(2, "23:03")),
        ("chat", &[&at_night], DeliveryState::Sent, parse_time(2, "23:00")),
        ("phone", &[&drill], DeliveryState::Answered, parse_time(3, "03:00")),
        ("phone", &[&at_noon], DeliveryState::Answered, parse_time(5, "12:00")),
    ] {
        store_request(db, channel, notifications, state, sent_at)?;
    }
    Ok(())
}

/// Returns a store with one week of letters and incidents, whose server has the lines `extra_yaml`.
fn populate_store(mut store: StoreFixture, extra_yaml: &str) -> StoreFixture {
    let database = store.database_url.as_ref().map(|url| format!("database: '{url}'")).unwrap_or_default();
    let config = build_config(&format!("builtin_alerts: off\n{database}\n{extra_yaml}"));
    store.builder = ServerProcess::builder(crate::BINARY, &config);
    store.with_letters(build_letters("PAY", 10)).with_letters(build_letters("SHIP|1", 2)).write_store(store_week)
}

fn select_fields(figures: &Value, names: &str) -> Value {
    names.split(' ').map(|name| figures[name].clone()).collect()
}

fn figures_cover_the_period_outlast_purged_letters_and_leave_out_drills(store: StoreFixture) {
    let channels = "channels: {phone: {type: webhook, phone: true, url: 'http://127.0.0.1:1/'}, \
                    chat: {type: webhook, url: 'http://127.0.0.1:1/'}}";
    let mut store = populate_store(store, channels);
    store.builder = store.builder.fake_time(FAKE_TIME);
    let warden = store.start();
    wait_until_equal("the backlog", json!(8), || warden.get("report")["totals"]["left"].clone());

    const COUNTS: &str = "died recovered discarded left incidents calls night_calls";
    let report = warden.get("report?since=2026-03-01");
    let [pay, ship] = &report["groups"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(select_fields(pay, COUNTS), json!([10, 3, 1, 6, 3, 3, 2]));
    assert_eq!(select_fields(ship, COUNTS), json!([2, 0, 0, 2, 1, 1, 1]));
    assert_eq!(select_fields(&report["totals"], COUNTS), json!([12, 3, 1, 8, 4, 3, 2]));
    assert_eq!(pay["time_to_acknowledge"], json!({"count": 2, "median_seconds": 420, "max_seconds": 600}));
    assert_eq!(pay["time_to_resolve"], json!({"count": 3, "median_seconds": 1800, "max_seconds": 7200}));
    assert_eq!(report["totals"]["incomplete"], true, "the cluster is unreachable");

    let part = warden.get("report?since=2026-03-05+10:07&until=2026-03-05+12:01&group=pa");
    assert_eq!(select_fields(&part, "since until"), json!([parse_time(5, "10:00"), parse_time(5, "12:15")]));
    assert_eq!(select_fields(&part["totals"], COUNTS), json!([0, 0, 1, 6, 1, 1, 0]));
    warden.get("report?since=90d");
    assert_error_response(warden.build_request("GET", "report?since=91d"), 400, "within the last 90d");
    assert_error_response(warden.build_request("GET", "report?cluster=east"), 400, "cluster `east` not found");

    let arguments = ["report", "--since", "2026-03-01", "--until", "2026-03-08"];
    let markdown = warden.run_cli(&arguments).expect_success();
    for expected in [
        "# Dead letters from 2026-03-01 00:00+08:00 to 2026-03-08 00:00+08:00\n",
        "| **All** | 12+ | 3 | 1 | 0 | 8+ |\n",
        "| PAY | 3 | 2 | 7m / 10m | 3 | 30m / 2h | 3 | 2 |\n| SHIP\\|1 | 1 | 0 | – | 1 | 15m / 15m | 1 | 1 |\n",
    ] {
        assert!(markdown.contains(expected), "{expected} in {markdown}");
    }
    assert_eq!(warden.run_cli(&[&arguments[..], &["--json"]].concat()).expect_json()["totals"], report["totals"]);

    let fetch_page = |path: &str| {
        let request = http_client().get(warden.url(path)).bearer_auth(ADMIN_TOKEN);
        let response = request.header("cookie", "dlq_warden_language=zh").send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    };
    let (status, page) = fetch_page("/report?since=2026-03-01");
    assert!(status == 200 && page.contains("已恢复 3 条，已丢弃 1 条") && page.contains(">7 分钟<"), "{page}");
    let (status, page) = fetch_page("/report?since=91d&group=draft");
    assert!(status == 400 && page.contains("最近 90 天之内") && page.contains(r#"value="draft""#), "{page}");
    let (_, file) = fetch_page("/report/markdown?since=2026-03-01&until=2026-03-08");
    assert_eq!(file, warden.run_cli(&[&arguments[..], &["--language", "zh"]].concat()).expect_success());
}

/// Configures a report to the webhook `ops`, whose last week ended on the returned time. The report before it was posted.
fn configure_weekly_report(
    store: StoreFixture,
    webhook: &MockWebhook,
    language: &str,
) -> (StoreFixture, String, Timestamp) {
    let week_end = find_bucket_start(Timestamp::now() - Duration::from_hours(1));
    let at = week_end.to_zoned_datetime(TimeZone::get("Asia/Shanghai").unwrap()).strftime("%a %H:%M").to_string();
    let yaml = format!(
        "language: {language}\nexternal_url: 'https://dlq.example.com/'\nweekly_report: {{to: [ops, new], at: '{at}'}}\n\
         channels: {{ops: {{type: webhook, url: '{}'}}, new: {{type: webhook, url: '{}'}}}}",
        webhook.url("/ops"),
        webhook.url("/new")
    );
    let previous =
        WeeklyReportState { period_end: week_end - Duration::from_hours(7 * 24), retry_at: None, attempt_count: 1 };
    let store = populate_store(store, &yaml).write_store(move |db| {
        set_state(db, &[7], State::Recovered, week_end - Duration::from_hours(1))?;
        set_state(db, &[8], State::Recovered, week_end)?;
        reports::save_weekly_state(db, "ops", previous)
    });
    (store, yaml, week_end)
}

/// Waits until `warden` has polled several more times, in which a report that is due would have been claimed.
fn wait_for_polls(warden: &ServerProcess) {
    let started_at = std::time::Instant::now();
    wait_until("five poll intervals", || {
        warden.get("report").is_object() && started_at.elapsed() > Duration::from_secs(1)
    });
}

#[test]
fn weekly_report_is_retried_and_not_repeated_after_a_restart() {
    let webhook = MockWebhook::start();
    webhook.enqueue_response(500, "");
    let (store, _, week_end) = configure_weekly_report(StoreFixture::new(None), &webhook, "en");
    let mut warden = store.start();
    warden.wait_for_log("weekly report posted");
    assert!(warden.stop().success());
    warden.restart();
    wait_for_polls(&warden);

    let requests = webhook.received_requests();
    assert_eq!(Vec::from_iter(requests.iter().map(|request| &*request.path)), ["/ops", "/ops"]);
    let alert = &requests[1].alerts()[0];
    assert_eq!(select_fields(alert, "status endsAt"), json!(["resolved", week_end]));
    let text = alert["annotations"]["description"].as_str().unwrap();
    assert!(text.contains("PAY: 0 dead-lettered, 1 recovered, 0 discarded, 4 left"), "{text}");
    assert!(text.contains("may be too low"), "{text}");
    assert!(alert["generatorURL"].as_str().unwrap().starts_with("https://dlq.example.com/report?since="), "{alert}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn two_replicas_post_the_weekly_report_once() {
    let (webhook, database_url) = (MockWebhook::start(), Postgres::shared().create_database());
    let (store, yaml, _) = configure_weekly_report(StoreFixture::new(Some(database_url.clone())), &webhook, "zh");
    let config = build_config(&format!("builtin_alerts: off\ndatabase: '{database_url}'\n{yaml}"));
    let replicas = [store.builder, ServerProcess::builder(crate::BINARY, &config)].map(|it| it.spawn());
    replicas.iter().for_each(ServerProcess::wait_until_healthy);
    webhook.wait_for_requests(1);
    replicas.iter().for_each(wait_for_polls);
    let [request] = &webhook.received_requests()[..] else { panic!("expected one request") };
    assert!(
        request.body.contains("PAY：新增 0 条，已恢复 1 条，已丢弃 0 条，积压 4 条；事件 0 个"),
        "{}",
        request.body
    );
}

#[test]
fn weekly_report_needs_a_channel_that_can_show_it() {
    let channels = "channels: {phone: {type: webhook, phone: true, url: 'http://127.0.0.1:1/'}}";
    for (settings, expected) in [
        ("to: [phone]", "would call, page or text someone"),
        ("to: [ops]", "ops"),
        ("to: [phone], at: weekly", "such as Mon 09:00"),
    ] {
        let config = build_config(&format!("{channels}\nweekly_report: {{{settings}}}"));
        let error =
            ServerProcess::builder(crate::BINARY, &config).run_cli(&["check", "-c", "dlq-warden.yml"]).expect_failure();
        assert!(error.contains(expected), "{error}");
    }
}
