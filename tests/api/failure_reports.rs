//! Failure reports: who may post them, their limits, how they show on a letter, and their retention.

use std::{collections::HashMap, fs, time::Duration};

use dlq_warden::{
    config::Config,
    model::{Failure, GroupId},
    retention::ArchiveUsage,
    store::{
        Db, Store,
        failure_reports::{self, ReportKey},
        groups, rename,
    },
};
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use reqwest::header::{COOKIE, SET_COOKIE};
use serde_json::{Value, json};
use sha2::Sha256;
use testbed::{FakeCluster, ServerProcess, http_client, wait_until, wait_until_equal};

use crate::api::{
    assert_error_response,
    fixture::{
        REPORTER_TOKEN, StoreFixture, VIEWER_TOKEN, build_letter, build_letters, format_message_id, on_each_database,
        start_server,
    },
};

on_each_database!(letter_shows_its_groups_latest_report);
on_each_database!(purge_keeps_the_reports_of_letters);
on_each_database!(reports_count_towards_the_archive_size);
on_each_database!(renamed_cluster_keeps_its_reports);

fn build_report(group: &str, letter_id: u64, exception: &str) -> Value {
    json!({"group": group, "message_id": format_message_id(letter_id), "exception": exception})
}

fn append_config(store: StoreFixture, yaml: &str) -> StoreFixture {
    let path = store.builder.working_directory().join("dlq-warden.yml");
    fs::write(&path, fs::read_to_string(&path).unwrap() + yaml).unwrap();
    store
}

/// Stores a report that is `age` old for each of `message_ids`, with the cluster's name as its exception.
fn save_reports(db: &Db, group: GroupId, message_ids: impl IntoIterator<Item = String>, age: Duration) {
    let failure = Failure { exception: group.cluster.to_string(), message: None, host: None };
    let to_entry = |message_id| (ReportKey { group: group.clone(), message_id }, failure.clone());
    let reports = HashMap::from_iter(message_ids.into_iter().map(to_entry));
    failure_reports::save_reports(db, &reports, Timestamp::now() - age).unwrap();
}

#[test]
fn reporter_can_use_no_other_operation() {
    let warden = start_server(build_letters("G", 1));
    let build_request = |method: &str, path: &str| {
        http_client().request(method.parse().unwrap(), warden.url(path)).bearer_auth(REPORTER_TOKEN)
    };
    let document = warden.get("openapi.json");
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.len() > 20 && paths.contains_key("/failure-reports"));
    for path in paths.keys().map(|path| path[1..].replace("{id}", "1")).chain(["openapi.json".into()]) {
        for method in ["GET", "POST", "PUT", "DELETE"] {
            if (method, &*path) != ("POST", "failure-reports") {
                assert_error_response(build_request(method, &path), 403, "`app` has role reporter");
            }
        }
    }
    let response = build_request("POST", "failure-reports").json(&[build_report("G", 1, "KeyError")]).send().unwrap();
    assert_eq!(response.json::<Value>().unwrap(), json!({"accepted": 1, "ignored": 0}));
}

#[test]
fn reporter_gets_no_console_session() {
    let warden = start_server(build_letters("G", 1));
    let sign_in =
        |token: &str| http_client().post(warden.url("/sign-in")).body(format!("token={token}")).send().unwrap();
    let response = sign_in(REPORTER_TOKEN);
    assert_eq!((response.status().as_u16(), response.headers().get(SET_COOKIE)), (403, None));
    assert!(response.text().unwrap().contains("can only report failures"));

    // The same cookie and header, from a viewer's token, show that the requests are otherwise valid.
    let viewer_cookie = sign_in(VIEWER_TOKEN).headers()[SET_COOKIE].to_str().unwrap().to_owned();
    let (name_and_expiry, _) = viewer_cookie.split_once('.').unwrap();
    let claim = format!("session until {}", name_and_expiry.split_once('=').unwrap().1);
    for (token, expected_status) in [(VIEWER_TOKEN, 200), (REPORTER_TOKEN, 401)] {
        let signature = Hmac::<Sha256>::new_from_slice(token.as_bytes()).unwrap().chain_update(&claim).finalize();
        let cookie = format!("{name_and_expiry}.{}", hex::encode(signature.into_bytes()));
        for path in ["/letters/1", "/letters/1/body", "/letters/export"] {
            let build_request = || http_client().get(warden.url(path));
            for request in [build_request().bearer_auth(token), build_request().header(COOKIE, &cookie)] {
                assert_eq!(request.send().unwrap().status(), expected_status, "{path}");
            }
        }
    }
}

#[test]
fn invalid_report_names_its_cause_and_stores_nothing() {
    let warden = start_server(build_letters("G", 1));
    let valid_report = build_report("G", 1, "KeyError");
    let build_request = |body: Value| warden.build_request("POST", "failure-reports").json(&body);
    for (name, value, status, cause) in [
        ("group", json!(" "), 400, "index 1: `group` is blank"),
        ("group", json!("g".repeat(256)), 400, "`group` exceeds 255 bytes"),
        ("message_id", json!("A".repeat(256)), 400, "`message_id` exceeds 255 bytes"),
        ("message_id", json!("A\0B"), 400, "control character"),
        ("exception", json!(" "), 400, "`exception` is blank"),
        ("exception", json!(["KeyError"]), 400, "index 1: exception"),
        ("stack", json!("x"), 400, "unknown key `stack`"),
        ("cluster", json!("prod"), 404, "choose from default"),
    ] {
        let mut report = valid_report.clone();
        report[name] = value;
        assert_error_response(build_request(json!([valid_report, report])), status, cause);
    }
    assert_error_response(build_request(json!([{"group": "G", "exception": "E"}])), 400, "`message_id`");
    assert_error_response(build_request(valid_report.clone()), 400, "invalid JSON array");
    assert_error_response(build_request(json!(vec![&valid_report; 1001])), 400, "limit of 1000");
    assert_eq!(warden.get("letters/1")["failure"], Value::Null);
    assert_eq!(warden.post("failure-reports", json!(vec![&valid_report; 1000]))["accepted"], 1000);
}

fn letter_shows_its_groups_latest_report(store: StoreFixture) {
    let letters = vec![build_letter("G", "a&b=订"), build_letter("G", "k2"), build_letter("PRIVATE", "k3")];
    let policies = "groups: [{match: PRIVATE, archive: false}, {match: G, log_url: \
                    'https://logs.example.com/?q={{key}}&host={{host}}&from={{since}}&to={{until_ms}}'}]";
    let warden = append_config(store.with_letters(letters), policies).start();
    let first_reports = [
        build_report("G", 1, "FirstError"),
        build_report("OTHER", 2, "KeyError"),
        build_report("PRIVATE", 3, "KeyError"),
    ];
    assert_eq!(warden.post("failure-reports", json!(first_reports)), json!({"accepted": 2, "ignored": 1}));
    let message = format!("<b>\u{1b}[2J\0{}", "币".repeat(2000));
    let last_report = json!({
        "Cluster": "default", "group": "G", "messageId": format_message_id(1),
        "exception": "java.lang.IllegalArgumentException", "message": message, "host": "pay 7",
    });
    warden.post("failure-reports", json!([build_report("G", 1, "SecondError"), last_report]));

    let letter = warden.get("letters/1");
    let expected_message = format!("<b>\u{1b}[2J\u{fffd}{}…", "币".repeat(991));
    let expected_failure =
        json!({"exception": "java.lang.IllegalArgumentException", "message": expected_message, "host": "pay 7"});
    assert_eq!((&letter["failure"], &letter["born_host"]), (&expected_failure, &json!("127.0.0.1")));
    let expected_url =
        "https://logs.example.com/?q=a%26b%3D%E8%AE%A2&host=pay%207&from=2026-02-28T23%3A55%3A59Z&to=1772323560000";
    assert_eq!(letter["log_url"], expected_url);
    assert_eq!([&warden.get("letters/2")["failure"], &warden.get("letters/3")["failure"]], [&Value::Null; 2]);
    assert_eq!(warden.get("letters/3")["log_url"], Value::Null);

    let output = warden.run_cli(&["letters", "show", "1"]).expect_success();
    for text in ["java.lang.IllegalArgumentException", "<b>\\u{1b}[2J", "pay 7", "127.0.0.1", expected_url] {
        assert!(output.contains(text), "{text} is not in {output}");
    }
    let page = String::from_utf8(warden.get_bytes("/letters/1")).unwrap();
    assert!(page.contains("java.lang.IllegalArgumentException") && page.contains("&lt;b&gt;") && !page.contains("<b>"));
    let line = warden.get("letters/export?ids=1");
    assert_eq!((&line["failure"], &line["born_host"]), (&expected_failure, &json!("127.0.0.1")));
    let csv = String::from_utf8(warden.get_bytes("letters/export?ids=1&format=csv")).unwrap();
    assert!(csv.contains(",born_host\r\n") && csv.ends_with(",127.0.0.1\r\n"), "{csv}");
}

fn purge_keeps_the_reports_of_letters(store: StoreFixture) {
    const GROUP_CAP: usize = 100_000;
    let store = store.with_letters(build_letters("G", 2)).write_store(|db| {
        let [group, other_group] = ["G", "OTHER"].map(|name| GroupId::new("default", name));
        let hours = Duration::from_hours;
        save_reports(db, group.clone(), [format_message_id(1), "expired".into()], hours(73));
        save_reports(db, other_group.clone(), [format_message_id(2)], hours(73));
        save_reports(db, other_group, ["below the cap".into()], hours(71));
        save_reports(db, group.clone(), [format_message_id(2), "above the cap".into()], hours(2));
        save_reports(db, group, (0..GROUP_CAP).map(|number| number.to_string()), hours(1));
        Ok(())
    });
    let database_url = store.database_url.clone();
    let mut warden = append_config(store, "archive: {keep_closed: 1s}").start();
    let (runtime, data_dir) = (tokio::runtime::Runtime::new().unwrap(), warden.data_dir().to_owned());
    let count_unpinned = || {
        let read = async {
            let store = Store::open_read_only(&data_dir, database_url.as_deref()).await?.unwrap();
            store.read(failure_reports::count_unpinned).await
        };
        runtime.block_on(read).unwrap()
    };
    wait_until_equal("unpinned reports", GROUP_CAP + 1, count_unpinned);
    for letter_id in [1, 2] {
        assert_eq!(warden.get(&format!("letters/{letter_id}"))["failure"]["exception"], "default");
    }

    // Deleting a letter unpins its report. It is written again in case a purge has run since, and the restart runs one.
    warden.post("jobs", json!({"action": "discard", "filter": {"ids": [1]}}));
    wait_until("letter 1 to be purged", || warden.build_request("GET", "letters/1").send().unwrap().status() == 404);
    warden.stop();
    let rewrite_expired_report = async {
        let store = Store::open(&data_dir, database_url.as_deref()).await?;
        let write = |db: &Db| {
            save_reports(db, GroupId::new("default", "G"), [format_message_id(1)], Duration::from_hours(73));
            failure_reports::count_unpinned(db)
        };
        store.write(write).await
    };
    assert_eq!(runtime.block_on(rewrite_expired_report).unwrap(), GROUP_CAP + 2);
    warden.restart();
    wait_until_equal("unpinned reports", GROUP_CAP + 1, count_unpinned);
}

fn reports_count_towards_the_archive_size(store: StoreFixture) {
    const REPORT_BYTES: u64 = 189;
    let store = store.with_letters(build_letters("G", 1)).write_store(|db| {
        let group = GroupId::new("default", "G");
        save_reports(db, group.clone(), [format_message_id(1)], Duration::from_hours(2));
        save_reports(db, group, (1000..2000).map(|number| number.to_string()), Duration::from_hours(1));
        Ok(())
    });
    let database_url = store.database_url.clone();
    let warden = append_config(store, "archive: {max_size: 1MB}").start();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let store = runtime.block_on(Store::open_read_only(warden.data_dir(), database_url.as_deref())).unwrap().unwrap();
    let read_report_bytes = |db: &Db| {
        Ok(ArchiveUsage::load(db, &Config::default(), None)?.used_bytes - groups::get_total_archive_bytes(db)?)
    };
    // A tenth of the archive remains, and the report that has a letter.
    let unpinned_count = 100_000 / REPORT_BYTES;
    let expected_bytes = (unpinned_count + 1) * REPORT_BYTES + 2 * (format_message_id(1).len() as u64 - 4);
    wait_until_equal("the reports' size", expected_bytes, || runtime.block_on(store.read(read_report_bytes)).unwrap());
    assert_eq!(warden.get("letters/1")["failure"]["exception"], "default");
}

fn renamed_cluster_keeps_its_reports(store: StoreFixture) {
    let _ = store.with_letters(build_letters("G", 2)).write_store(|db| {
        save_reports(db, GroupId::new("default", "G"), [1, 2].map(format_message_id), Duration::ZERO);
        save_reports(db, GroupId::new("east", "G"), [format_message_id(2)], Duration::ZERO);
        rename::rename_cluster(db, "default", "east", Timestamp::now())?;
        let failures = failure_reports::find_failures(db, &[1, 2])?;
        assert_eq!([&failures[&1].exception, &failures[&2].exception], ["default", "east"]);
        Ok(())
    });
}

#[test]
fn deliveries_say_why_there_are_none() {
    let warden = start_server(build_letters("G", 1));
    assert_eq!(warden.get("letters/1/deliveries"), json!({"status": "unreadable", "deliveries": [], "errors": []}));
    assert_error_response(warden.build_request("GET", "letters/2/deliveries"), 404, "letter 2 not found");

    let cluster = FakeCluster::start(1);
    cluster.add_dead_letters(0, "G", 1);
    let warden = ServerProcess::start(crate::BINARY, &cluster.server_config());
    wait_until("the letter", || warden.get("letters")["letters"][0].is_object());
    wait_until_equal("the status", json!("no_trace_topic"), || warden.get("letters/1/deliveries")["status"].take());
    assert!(warden.run_cli(&["letters", "deliveries", "1"]).expect_success().contains("traceTopicEnable"));
}
