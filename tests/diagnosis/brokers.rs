//! The diagnosis of letters that real consumers failed.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{
    ADMIN_TOKEN, Behaviour, Cluster, FaultProxy, Message, ServerProcess, Version, http_client,
    orders::{Order, reject_new_merchant, send_orders},
    unique_name, wait_until, wait_until_equal, wait_until_some,
};

use crate::BINARY;
const PULL_REQUEST_CODE: i32 = 11;
const OFFSET_AT_TIME_REQUEST_CODE: i32 = 29;
const WRONG_CURRENCY: &str = r#".body.currency == "RMB""#;
const NEW_MERCHANT: &str = r#".body.merchant == "M-1042""#;
const MISSING_ADDRESS: &str = ".body.address == null";

/// Starts a server for the groups whose names start with `prefix`.
fn start_server(base_config: &str, prefix: &str) -> ServerProcess {
    ServerProcess::start(
        BINARY,
        &format!("{base_config}groups: [{{match: '{prefix}*'}}, {{match: '*', ignore: true}}]"),
    )
}

fn create_topic(cluster: &Cluster) -> String {
    let topic = unique_name("orders");
    cluster.create_topic_on(cluster.broker(0), &topic, 4, 6);
    topic
}

fn list_bodies(numbers: impl Iterator<Item = usize>, is_valid: bool) -> Vec<String> {
    numbers.map(Order::new).filter(|order| order.cause.is_none() == is_valid).map(|order| order.body).collect()
}

/// Returns the diagnosis of `filter` once it has these counts. The group commits its offsets every five seconds.
#[track_caller]
fn wait_for_diagnosis(server: &ServerProcess, filter: &Value, letter_count: usize, baseline_count: usize) -> Value {
    wait_until_equal("letters", json!(letter_count), || count_letters(server, filter));
    let mut diagnosis = Value::Null;
    wait_until_equal("the baseline", (json!(baseline_count), Value::Null), || {
        diagnosis = server.post("diagnosis", filter.clone());
        let is_complete = diagnosis["baseline_count"] == baseline_count;
        std::thread::sleep(Duration::from_millis(if is_complete { 0 } else { 1000 }));
        (diagnosis["baseline_count"].clone(), if is_complete { Value::Null } else { diagnosis["baselines"].clone() })
    });
    diagnosis
}

fn count_letters(server: &ServerProcess, filter: &Value) -> Value {
    server.post("letters/counts", filter.clone())["letter_count"].take()
}

/// Returns the `where`, `letter_ratio` and `baseline_ratio` of each finding.
fn summarize_findings(diagnosis: &Value) -> Value {
    let findings = diagnosis["findings"].as_array().unwrap().iter();
    findings.map(|finding| json!([finding["where"], finding["letter_ratio"], finding["baseline_ratio"]])).collect()
}

fn build_order_findings() -> Value {
    json!([[WRONG_CURRENCY, 0.4, 0.0], [NEW_MERCHANT, 0.36, 0.0], [MISSING_ADDRESS, 0.24, 0.0]])
}

#[track_caller]
fn wait_for_problem(server: &ServerProcess, filter: &Value, expected_problem: &str) -> Value {
    let mut diagnosis = Value::Null;
    wait_until_equal("the baseline's problem", json!(expected_problem), || {
        diagnosis = server.post("diagnosis", filter.clone());
        diagnosis["baselines"][0]["problem"].clone()
    });
    let blame = ["findings", "baseline_count", "unexplained_ratio"].map(|name| diagnosis[name].clone());
    assert_eq!(blame, [json!([]), json!(0), json!(1.0)]);
    diagnosis
}

fn check_order_incident(version: Version) {
    let cluster = Cluster::shared(version);
    let (group, topic) = (unique_name("pay"), create_topic(cluster));
    let consumer =
        cluster.consumer(&group, &topic).tags("paid").max_retries(0).behaviour(reject_new_merchant()).start();
    let server = start_server(&cluster.server_config(), &group);
    // The group skips these, so they must not count as consumed.
    cluster.send_bodies(&Message::new(&topic).tag("created"), &list_bodies(0..200, false));
    send_orders(cluster, &topic, 600);
    let filter = json!({"group": group});
    let diagnosis = wait_for_diagnosis(&server, &filter, 300, 300);
    assert_eq!(summarize_findings(&diagnosis), build_order_findings());
    let totals =
        ["letter_count", "sample_count", "unexplained_ratio", "outages", "exceptions"].map(|name| &diagnosis[name]);
    assert_eq!(json!(totals), json!([300, 300, 0.0, [], []]));
    assert_eq!(server.get(&format!("diagnosis?group={group}")), diagnosis);
    for (condition, expected_count) in [(WRONG_CURRENCY, 120), (NEW_MERCHANT, 108), (MISSING_ADDRESS, 72)] {
        assert_eq!(count_letters(&server, &json!({"group": group, "where": condition})), expected_count);
    }
    let output = server.run_cli(&["diagnose", "--group", &group]).expect_success();
    let columns = Vec::from_iter(output.lines().nth(3).unwrap().split("  ").map(str::trim).filter(|it| !it.is_empty()));
    assert_eq!(columns, ["40%", "0%", &group, WRONG_CURRENCY], "{output}");

    // What the filter itself selects is no finding.
    for (name, value) in [("contains", "m-1013"), ("where", r#".body.merchant == "M-1013""#)] {
        let diagnosis = server.post("diagnosis", json!({"group": group, name: value}));
        let findings = diagnosis["findings"].as_array().unwrap().iter();
        let expressions = BTreeSet::from_iter(findings.map(|finding| finding["where"].as_str().unwrap()));
        assert_eq!(expressions, [WRONG_CURRENCY, MISSING_ADDRESS].into(), "{name}");
    }
    wait_for_problem(&server, &json!({"group": group, "where": WRONG_CURRENCY}), "no_match");

    let letters = server.get(&format!("letters?group={group}&limit=30"))["letters"].take();
    let build_report = |letter: &Value| json!({"cluster": "default", "group": group, "message_id": letter["message_id"], "exception": "a.B"});
    server.post("failure-reports", letters.as_array().unwrap().iter().map(build_report).collect());
    let condition = r#".failure.exception == "a.B""#;
    let expected_exceptions = json!([{"exception": "a.B", "letter_ratio": 0.1, "where": condition}]);
    assert_eq!(server.post("diagnosis", filter.clone())["exceptions"], expected_exceptions);
    assert_eq!(server.post("diagnosis", json!({"group": group, "where": condition}))["baseline_count"], 300);

    // These orders fail too, but wait for their next retry.
    consumer.redeploy_with_max_retries(None);
    send_orders(cluster, &topic, 100);
    assert_eq!(summarize_findings(&wait_for_diagnosis(&server, &filter, 300, 350)), build_order_findings());

    // The group has not read these.
    consumer.stop();
    wait_until("the group to be offline", || !cluster.is_online(&group));
    send_orders(cluster, &topic, 100);
    let diagnosis = wait_for_diagnosis(&server, &filter, 300, 350);
    assert_eq!(summarize_findings(&diagnosis), build_order_findings());
    assert!(version != Version::V4_9_7 || diagnosis["baselines"][0]["is_subscription_inferred"] == true);

    cluster.delete_topic(&topic);
    assert_eq!(wait_for_problem(&server, &filter, "no_topic")["exceptions"], expected_exceptions);
    let output = server.run_cli(&["diagnose", "--group", &group]).expect_success();
    assert!(output.contains("because no broker has the topic"), "{output}");
    assert!(!server.read_log().contains("RMB"));
}

#[test]
#[ignore = "needs Java and Maven"]
fn order_incident_is_diagnosed_on_4_9_7() {
    check_order_incident(Version::V4_9_7);
}

#[test]
#[ignore = "needs Java and Maven"]
fn order_incident_is_diagnosed_on_5_5_1() {
    check_order_incident(Version::V5_5_1);
}

fn check_several_sources(version: Version) {
    let cluster = Cluster::shared(version);
    let (prefix, orders, refunds) = (unique_name("shop"), create_topic(cluster), create_topic(cluster));
    let [pay, ship] = ["pay", "ship"].map(|name| format!("{prefix}-{name}"));
    let _pay =
        cluster.consumer(&pay, &orders).sql("region = 'east'").max_retries(0).behaviour(reject_new_merchant()).start();
    // It fails every fourth message, whatever its contents, and its client sends each back itself.
    let failing_keys = Behaviour::FailKeys((0..240).step_by(4).map(|number| format!("REFUND-{number}")).collect());
    let _ship = cluster.consumer(&ship, &refunds).ordered().max_retries(0).behaviour(failing_keys).start();
    let server = start_server(&cluster.server_config(), &prefix);
    let bodies = Vec::from_iter((0..300).map(|number| Order::new(number).body));
    for region in ["west", "east"] {
        cluster.send_bodies(&Message::new(&orders).property("region", region), &bodies);
    }
    // These reach the topic a second after they are sent.
    for (tag, numbers) in [("full", 0..40), ("partial", 40..240)] {
        let message = Message::new(&refunds).keys("REFUND-{n}").tag(tag).body(r#"{"currency":"RMB"}"#).delay_level(1);
        cluster.send_many(&message, numbers);
    }
    cluster.send_many(&Message::dead_letter(&pay), 0..40);

    let diagnosis = wait_for_diagnosis(&server, &json!({"group": format!("{prefix}-*")}), 250, 330);
    let in_orders = |condition: &str| format!(r#".topic == "{orders}" and {condition}"#);
    let expected_findings = json!([
        [in_orders(WRONG_CURRENCY), 0.24, 0.0],
        [in_orders(NEW_MERCHANT), 0.216, 0.0],
        [in_orders(MISSING_ADDRESS), 0.144, 0.0]
    ]);
    assert_eq!(summarize_findings(&diagnosis), expected_findings);
    assert_eq!((&diagnosis["findings"][0]["group"], &diagnosis["outages"]), (&json!(pay), &json!([])));
    let baselines = diagnosis["baselines"].as_array().unwrap().iter();
    let baselines: Value =
        baselines.map(|it| json!([it["group"], it["topic"], it["baseline_count"], it["problem"]])).collect();
    assert_eq!(baselines, json!([[pay, orders, 150, null], [ship, refunds, 180, null], [pay, null, 0, "no_origin"]]));
    assert_eq!(wait_for_diagnosis(&server, &json!({"group": ship, "tag": "full"}), 10, 30)["findings"], json!([]));
}

#[test]
#[ignore = "needs Java and Maven"]
fn each_group_and_topic_has_its_own_baseline_on_4_9_7() {
    check_several_sources(Version::V4_9_7);
}

#[test]
#[ignore = "needs Java and Maven"]
fn each_group_and_topic_has_its_own_baseline_on_5_5_1() {
    check_several_sources(Version::V5_5_1);
}

fn sign_in(server: &ServerProcess) -> String {
    let response = http_client().post(server.url("/sign-in")).form(&[("token", ADMIN_TOKEN)]).send().unwrap();
    response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned()
}

#[test]
#[ignore = "needs Java and Maven"]
fn outage_has_its_period_and_the_page_does_not_wait_for_brokers() {
    let cluster = Cluster::shared(Version::V4_9_7);
    let (group, topic, proxy) = (unique_name("pay"), create_topic(cluster), FaultProxy::start(cluster));
    let consumer = cluster.consumer(&group, &topic).max_retries(0).start();
    let server = start_server(&proxy.server_config(), &group);
    let mut end_times = Vec::new();
    for (index, behaviour) in [Behaviour::Succeed, Behaviour::Fail, Behaviour::Succeed].into_iter().enumerate() {
        consumer.set_behaviour(behaviour);
        // Each batch goes to one queue, so the other queues have no message of its period.
        cluster.send_bodies(&Message::new(&topic), &list_bodies(index * 200..(index + 1) * 200, true));
        consumer.wait_for_deliveries((index + 1) * 100);
        end_times.push(Timestamp::now());
    }
    let diagnosis = wait_for_diagnosis(&server, &json!({"group": group}), 100, 200);
    let [outage] = &diagnosis["outages"].as_array().unwrap()[..] else { panic!("{diagnosis}") };
    assert_eq!((&diagnosis["findings"], &outage["letter_ratio"]), (&json!([]), &json!(1.0)));
    for name in ["since", "until"] {
        assert!((end_times[0]..end_times[1]).contains(&outage[name].as_str().unwrap().parse().unwrap()), "{outage}");
    }
    let outage_filter = json!({"group": group, "since": outage["died_since"], "until": outage["died_until"]});
    assert_eq!(count_letters(&server, &outage_filter), 100);

    let (cookie, url) = (sign_in(&server), server.url(&format!("/groups/default/{group}")));
    let fetch_page = || http_client().get(&url).header("cookie", &cookie).send().unwrap().text().unwrap();
    // The diagnosis makes over five requests in sequence before its first pull.
    proxy.set_latency(Duration::from_millis(700));
    let page = fetch_page();
    assert!(page.contains("Comparing the letters") && page.contains("Thresholds"), "{page}");
    proxy.set_latency(Duration::ZERO);
    let page =
        wait_until_some("the outage", || Some(fetch_page()).filter(|page| page.contains("Outage: nearly every")));
    assert!(page.contains("Resend them once the consumer is healthy."));
    let count_requests = || [PULL_REQUEST_CODE, OFFSET_AT_TIME_REQUEST_CODE].map(|code| proxy.request_counts()[&code]);
    let request_counts = count_requests();
    assert!((0..3).all(|_| fetch_page().contains("Outage: nearly every")));
    assert_eq!(count_requests(), request_counts);

    proxy.set_refuse_connections(true);
    proxy.close_connections();
    wait_for_problem(&server, &json!({"group": group}), "unavailable");
}

/// Returns the rows for `purpose` of the table of ACL 2.0 grants.
fn read_documented_grants(purpose: &str) -> Vec<(&'static str, &'static str)> {
    let rows = include_str!("../../docs/operations.md").lines();
    let rows = rows.map(|line| Vec::from_iter(line.split('|').map(|cell| cell.trim_matches([' ', '`']))));
    rows.filter(|row| row.get(1) == Some(&purpose)).map(|row| (row[2], row[3])).collect()
}

#[test]
#[ignore = "needs Java and Maven"]
fn baseline_needs_the_documented_grant_and_unexpired_messages() {
    let cluster = Cluster::builder(Version::V5_5_1).acl_2().start();
    cluster.create_user("dlq-warden", "change-this-secret", &read_documented_grants("Monitoring"));
    cluster.add_grants("dlq-warden", &read_documented_grants("Confirming"));
    cluster.create_topic("orders");
    let _consumer = cluster.consumer("pay", "orders").max_retries(1).behaviour(reject_new_merchant()).start();
    let account = "    access_key: dlq-warden\n    secret_key: change-this-secret\n";
    let server = start_server(&format!("{}{account}", cluster.server_config()), "pay");
    send_orders(&cluster, "orders", 200);
    let filter = json!({"group": "pay"});
    let diagnosis = wait_for_problem(&server, &filter, "access_denied");
    assert!(diagnosis["baselines"][0]["error"].as_str().unwrap().contains("on Topic:orders"), "{diagnosis}");

    cluster.add_grants("dlq-warden", &read_documented_grants("Diagnosing"));
    assert_eq!(summarize_findings(&wait_for_diagnosis(&server, &filter, 100, 100)), build_order_findings());

    // Messages of a later period are no baseline.
    cluster.expire_all_records();
    wait_for_problem(&server, &filter, "expired");
    let expired_at = Timestamp::now();
    wait_until("a later period", || Timestamp::now() > expired_at + Duration::from_secs(2));
    cluster.send_bodies(&Message::new("orders").tag("paid").broker(cluster.broker(0)), &list_bodies(0..100, true));
    wait_until("the group to commit", || {
        cluster.fetch_committed_offset(cluster.broker(0), "pay", "orders")
            == Some(cluster.fetch_offset_range(cluster.broker(0), "orders").end)
    });
    wait_for_problem(&server, &filter, "expired");
}
