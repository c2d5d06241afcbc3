//! Discard and reopen jobs, retiring a broker, and their audit log entries.

use dlq_warden::model::State;
use serde_json::{Value, json};
use testbed::{FakeCluster, ServerProcess, http_client, wait_until, wait_until_equal};

use crate::api::{
    assert_error_response, extract_letter_ids,
    fixture::{
        BROKER_NAME, LetterFixture, OPERATOR_TOKEN, StoreFixture, build_letter, build_letters, on_each_database,
        start_server,
    },
};

fn wait_for_job_done(warden: &ServerProcess, job: &Value) -> Value {
    let path = format!("jobs/{}", job["id"]);
    wait_until_equal("the job's state", json!("done"), || warden.get(&path)["state"].take());
    warden.get(&path)
}

fn count_job_letters(warden: &ServerProcess, action: &str) -> u64 {
    warden.post("jobs", json!({"action": action, "filter": {}, "dry_run": true}))["total"].as_u64().unwrap()
}

on_each_database!(a_discard_lowers_the_backlog_and_a_reopen_restores_it);
fn a_discard_lowers_the_backlog_and_a_reopen_restores_it(fixture: StoreFixture) {
    let recovered = LetterFixture { state: State::Recovered, ..build_letter("G", "k") };
    let mut warden = fixture.with_letters(build_letters("G", 10)).with_letters(vec![recovered]).start();
    let discard = json!({"action": "discard", "filter": {"ids": [1, 2, 3, 4, 11]}, "reason": "测试订单"});
    let job: Value = http_client()
        .post(warden.url("jobs"))
        .bearer_auth(OPERATOR_TOKEN)
        .json(&discard)
        .send()
        .unwrap()
        .json()
        .unwrap();
    assert_eq!((&job["state"], &job["total"], &job["done"]), (&json!("done"), &json!(4), &json!(4)));
    warden.wait_for_backlog("G", 6);
    warden.restart();
    warden.wait_for_backlog("G", 6);
    assert_eq!(extract_letter_ids(&warden.get("letters?state=discarded")), [4, 3, 2, 1]);

    let entry = warden.get("audit?group=G")["entries"][0].take();
    assert_eq!([&entry["actor"], &entry["action"], &entry["reason"]], ["responder", "discard", "测试订单"]);

    warden.post("jobs", json!({"action": "discard", "filter": {"group": "G"}}));
    wait_until_equal("the backlog", 0, || warden.get("groups")["groups"][0]["backlog"].as_u64().unwrap_or(0));
    warden.post("jobs", json!({"action": "reopen", "filter": {"group": "G"}}));
    warden.wait_for_backlog("G", 10);
    let history = warden.get("letters/1")["history"].take();
    let events: Vec<_> =
        history.as_array().unwrap().iter().map(|event| json!([event["event"], event["actor"]])).collect();
    assert_eq!(events, [json!(["died", null]), json!(["discarded", "responder"]), json!(["reopened", "admin"])]);
    assert_eq!(warden.get("letters/11")["state"], "recovered");
}

on_each_database!(discarding_a_whole_group_covers_what_is_not_archived);
fn discarding_a_whole_group_covers_what_is_not_archived(fixture: StoreFixture) {
    let warden =
        fixture.with_letters(build_letters("G", 3)).with_unarchived("G", 50).with_unarchived("OTHER", 7).start();
    warden.wait_for_backlog("G", 53);
    warden.post("jobs", json!({"action": "discard", "filter": {"group": "G", "key": "k1"}}));
    warden.wait_for_backlog("G", 52);

    let preview = warden.post("jobs", json!({"action": "discard", "filter": {"group": "G"}, "dry_run": true}));
    assert_eq!([&preview["total"], &preview["unarchived"]], [52, 50]);
    assert_eq!(warden.post("jobs", json!({"action": "discard", "filter": preview["filter"]}))["done"], 52);
    assert_eq!(count_job_letters(&warden, "discard"), 7);
    assert_eq!(warden.get("report")["totals"]["discarded"], 53);
}

#[test]
fn job_excludes_letters_archived_after_its_dry_run() {
    let before = start_server(build_letters("G", 3))
        .post("jobs", json!({"action": "discard", "filter": {"group": "G"}, "dry_run": true}));
    let later = StoreFixture::new(None).with_letters(build_letters("G", 5)).with_unarchived("G", 10).start();
    later.post("jobs", json!({"action": "discard", "filter": before["filter"]}));
    assert_eq!(extract_letter_ids(&later.get("letters?state=open")), [5, 4]);
    assert_eq!(count_job_letters(&later, "discard"), 12);
}

#[test]
fn long_job_survives_a_kill_and_can_be_cancelled() {
    const LETTER_COUNT: u64 = 20_000;
    let mut warden = start_server(build_letters("G", LETTER_COUNT as usize));
    let job = warden.post("jobs", json!({"action": "discard", "filter": {}}));
    assert_eq!(job["state"], "running");
    warden.restart();
    let job = wait_for_job_done(&warden, &job);
    assert_eq!([&job["total"], &job["done"], &job["skipped"]], [LETTER_COUNT, LETTER_COUNT, 0]);

    let job = warden.post("jobs", json!({"action": "reopen", "filter": {}}));
    let cancelled = warden.delete(&format!("jobs/{}", job["id"]));
    assert_eq!(cancelled["state"], "cancelled");
    let reopened = cancelled["done"].as_u64().unwrap();
    warden.restart();
    assert_eq!(
        (count_job_letters(&warden, "discard"), count_job_letters(&warden, "reopen")),
        (reopened, LETTER_COUNT - reopened)
    );
    assert_eq!(warden.get("audit")["entries"][0]["action"], "cancel");
}

#[test]
fn retiring_an_unreachable_broker_keeps_its_backlog() {
    let warden = StoreFixture::new(None).with_letters(build_letters("G", 2)).with_unarchived("G", 5).start();
    wait_until("an unreachable broker", || warden.get("brokers")["brokers"][0]["blind"].is_object());
    assert_error_response(
        warden.build_request("POST", "brokers/retire").json(&json!({"broker": "b"})),
        404,
        "broker `b` not found",
    );
    assert!(warden.run_cli(&["brokers", "retire", BROKER_NAME]).expect_failure().contains("--yes"));
    warden.run_cli(&["brokers", "retire", BROKER_NAME, "--yes", "--reason", "scrapped"]).expect_success();
    wait_until_equal("the brokers", json!([]), || warden.get("brokers")["brokers"].take());
    wait_until_equal("lost records", json!(5), || warden.get("groups")["groups"][0]["lost"].clone());
    warden.wait_for_backlog("G", 7);
    assert_eq!(warden.get("report")["totals"]["died"], 5, "lost records count, unlike the old letters");
    assert!(warden.run_cli(&["audit"]).expect_success().contains("scrapped"));
}

#[test]
fn missing_group_of_an_unreadable_cluster_is_not_reported_as_certain() {
    let cluster = FakeCluster::start(1);
    cluster.add_dead_letters(0, "orders", 1);
    let warden = ServerProcess::start(crate::BINARY, &cluster.server_config());
    warden.wait_for_backlog("orders", 1);
    let request = json!({"action": "resend", "filter": {"group": "payments"}, "dry_run": true});
    let has_hint = || {
        let response = warden.build_request("POST", "jobs").json(&request).send().unwrap();
        assert_eq!(response.status(), 404);
        response.text().unwrap().contains("cluster `default` cannot be fully read")
    };
    assert!(!has_hint());
    cluster.set_listed(0, false);
    wait_until("the hint", has_hint);
}

#[test]
fn reachable_broker_cannot_be_retired() {
    let cluster = FakeCluster::start(1);
    let warden = ServerProcess::start(crate::BINARY, &cluster.server_config());
    wait_until("a reachable broker", || warden.run_cli(&["brokers"]).expect_success().ends_with(" up\n"));
    let broker = warden.get("brokers")["brokers"][0]["broker"].take();
    assert_error_response(
        warden.build_request("POST", "brokers/retire").json(&json!({"broker": broker})),
        409,
        "is reachable",
    );
}

#[test]
fn request_parsing_tolerates_case_quoting_and_whitespace() {
    let warden = start_server(build_letters("G", 5));
    let post = |body: &str| warden.build_request("POST", "jobs").body(body.to_owned());
    let expected =
        warden.post("jobs", json!({"action": "discard", "filter": {"group": "G", "max_id": 3}, "dry_run": true}));
    assert_eq!(expected["total"], 3);
    for variant in [
        "\u{feff}{\r\n\t\"action\": \"discard\", \"filter\": {\"group\": \" G \", \"max_id\": 3}, \"dry_run\": true}\r\n",
        r#"{"Action": "DISCARD", "filter": {"Group": "G", "maxId": 3}, "dryRun": "true"}"#,
        r#"{"action": "discard", "filter": {"group": "G", "max_id": "3"}, "dry-run": true, "reason": null}"#,
    ] {
        assert_eq!(post(variant).send().unwrap().json::<Value>().unwrap(), expected, "{variant}");
    }
    assert_error_response(post(r#"{"action": "discard", "filter": {"key": 1042}}"#), 400, "put it in quotes");
    assert_error_response(
        post(r#"{"action": "discard", "filter": {}, "dry_rum": true}"#),
        400,
        "did you mean `dry_run`?",
    );
    assert_error_response(
        post(r#"{"action": "discard", "filter": {}, "dry_run": true, "dryRun": false}"#),
        400,
        "dryRun",
    );
    assert_eq!(warden.get("jobs")["jobs"], json!([]));
}

#[test]
fn null_filter_fields_are_rejected() {
    let warden = start_server(build_letters("G", 5));
    let post = |path, body: Value| warden.build_request("POST", path).json(&body);
    for filter in [json!(null), json!({"ids": null}), json!({"group": "G", "key": null})] {
        assert_error_response(post("jobs", json!({"action": "discard", "filter": filter})), 400, "filter: ");
    }
    assert_error_response(post("recovery/resume", json!({"group": null})), 400, "blank");
    assert_error_response(post("recovery/resume", json!(null)), 400, "must be an object");
    assert_eq!(warden.get("audit")["entries"], json!([]));
}
