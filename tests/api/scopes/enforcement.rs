//! What a scoped caller sees, and can change.

use std::thread;

use testbed::{wait_until, wait_until_some};

use super::*;
use crate::api::{
    assert_error_response, extract_letter_ids,
    fixture::{build_config, build_letters, on_each_database},
    read_error_response,
};

fn list_backlogs(warden: &ServerProcess) -> Value {
    let groups = warden.get("groups")["groups"].take();
    let to_entry = |it: &Value| (format!("{}/{}", it["cluster"], it["group"]).replace('"', ""), it["backlog"].clone());
    Value::Object(groups.as_array().unwrap().iter().map(to_entry).filter(|(_, backlog)| *backlog != 0).collect())
}

on_each_database!(lists_and_counts_have_exactly_the_callers_groups);

fn lists_and_counts_have_exactly_the_callers_groups(store: StoreFixture) {
    let warden = &start_shared_server(store);
    let [payments, overseas] = [PAYMENTS_TOKEN, OVERSEAS_TOKEN].map(|token| Caller { warden, token });
    for (query, expected_ids, expected_overseas_ids) in [
        ("", vec![5, 4, 3, 2], vec![1]),
        ("group=*", vec![5, 4, 3, 2], vec![1]),
        ("group=PAY_CARD", vec![4, 3, 2], vec![1]),
        ("group=SHIP_PARCEL", vec![], vec![]),
        ("group=*_{WALLET,PARCEL}", vec![5], vec![]),
        ("state=manual", vec![5], vec![]),
        ("key=order-1", vec![5, 4, 3, 2], vec![1]),
        ("ids=1&ids=2&ids=6", vec![2], vec![1]),
        ("contains=parcel", vec![], vec![1]),
    ] {
        for (caller, expected) in [(payments, expected_ids), (overseas, expected_overseas_ids)] {
            assert_eq!(extract_letter_ids(&caller.get(&format!("letters?{query}"))), expected, "{query}");
            assert_eq!(caller.get(&format!("letters/counts?{query}"))["letter_count"], expected.len(), "{query}");
        }
    }
    assert_eq!(extract_field(&payments.get("groups")["groups"], "group"), json!(["PAY_WALLET", "PAY_CARD"]));
    assert_eq!(extract_field(&payments.get("clusters")["clusters"], "cluster"), json!(["default"]));
    // The group is in two clusters, of which each caller knows one.
    assert_eq!(overseas.get("recovery?group=PAY_CARD")["groups"][0]["cluster"], "overseas");
    assert_error_response(payments.build_request("GET", "recovery?group=PAY_CARX"), 404, "did you mean `PAY_CARD`?");

    let read_error = |id: &str| read_error_response(payments.build_request("GET", &format!("letters/{id}")));
    assert_eq!(read_error("6"), (404, read_error("99").1.replace("99", "6")));
    let overview = payments.build_request("GET", "/").send().unwrap().text().unwrap();
    let backlog = overview.split_once("<b>").unwrap().1.split_once("</b>").unwrap().0;
    assert_eq!(backlog.replace(|c: char| !c.is_ascii_digit(), ""), "7", "{backlog}");
}

on_each_database!(job_over_everything_covers_only_the_callers_groups);

fn job_over_everything_covers_only_the_callers_groups(store: StoreFixture) {
    let warden = &start_shared_server(store);
    let payments = Caller { warden, token: PAYMENTS_TOKEN };
    let empty_job = payments.post("jobs", json!({"action": "discard", "filter": {"ids": [1, 6]}}));
    assert_eq!(payments.get(&format!("jobs/{}", empty_job["id"]))["total"], 0);

    let preview = payments.post("jobs", json!({"action": "discard", "filter": {}, "dry_run": true}));
    assert_eq!(json!([preview["total"], preview["unarchived"]]), json!([7, 3]));
    let job = payments.post("jobs", json!({"action": "discard", "filter": {}, "reason": "duplicates"}));
    assert_eq!(json!([job["total"], job["state"]]), json!([7, "done"]));
    wait_until_equal("the backlogs", json!({"default/SHIP_PARCEL": 8, "overseas/PAY_CARD": 1}), || {
        list_backlogs(warden)
    });
    assert_eq!(payments.get("jobs")["jobs"][0], job);
    assert_eq!(payments.get("audit?action=discard")["entries"][0]["reason"], "duplicates");
    assert_eq!(Caller { warden, token: OVERSEAS_TOKEN }.get("jobs")["jobs"], json!([]));
}

on_each_database!(job_that_spans_teams_is_partial_and_cannot_be_cancelled);

fn job_that_spans_teams_is_partial_and_cannot_be_cancelled(store: StoreFixture) {
    let warden = &start_shared_server(store);
    let payments = Caller { warden, token: UNREDACTED_TOKEN };
    // Without a broker, these keep running.
    for group in ["{PAY_WALLET,SHIP_NONE}", "*_{CARD,PARCEL}", "SHIP_PARCEL", "SHIP_PARCEL", "SHIP_PARCEL"] {
        warden
            .post("jobs", json!({"action": "resend", "filter": {"cluster": "default", "group": group}, "reason": "x"}));
    }
    let first_page = payments.get("jobs?limit=1");
    let job = &first_page["jobs"][0];
    assert_eq!(json!([job["id"], job["partial"], job["total"], job["reason"]]), json!([2, true, 3, null]));
    assert_eq!(job["filter"], json!({"cluster": "default", "group": "PAY_CARD"}));
    let second_page = payments.get(&format!("jobs?limit=1&cursor={}", first_page["next"].as_str().unwrap()));
    assert_eq!(json!([second_page["jobs"][0]["reason"], second_page["next"]]), json!(["x", null]));
    let entries = payments.get("audit?action=resend")["entries"].take();
    assert_eq!(
        json!([extract_field(&entries, "partial"), extract_field(&entries, "reason")]),
        json!([[true, true], [null, null]])
    );

    assert_error_response(payments.build_request("DELETE", "jobs/2"), 403, "all the groups of job 2");
    assert_error_response(payments.build_request("DELETE", "jobs/3"), 404, "job 3 not found");
    read_success(payments.build_request("DELETE", "jobs/1"));
    for path in ["jobs", "audit"] {
        assert!(!payments.get(path).to_string().contains("SHIP_"), "{path}");
    }
    let states = json!(["running", "running", "running", "running", "cancelled"]);
    assert_eq!(extract_field(&warden.get("jobs")["jobs"], "state"), states);

    warden.post("jobs", json!({"action": "discard", "filter": {"ids": [2, 6]}, "reason": "parcel"}));
    warden.post("jobs", json!({"action": "discard", "filter": {"ids": [3, 5]}, "reason": "payments only"}));
    let reasons = extract_field(&payments.get("letters?state=discarded")["letters"], "reason");
    assert_eq!(reasons, json!(["payments only", "payments only", null]));
    for path in ["letters/2", "/letters/2", "letters/export", "letters/export?format=csv"] {
        let shows_reason = |request: RequestBuilder| request.send().unwrap().text().unwrap().contains("parcel");
        assert!(
            !shows_reason(payments.build_request("GET", path)) && shows_reason(warden.build_request("GET", path)),
            "{path}"
        );
    }
}

on_each_database!(silences_and_acknowledgements_stay_within_the_scope);

fn silences_and_acknowledgements_stay_within_the_scope(store: StoreFixture) {
    let warden = &start_shared_server(store);
    let payments = Caller { warden, token: PAYMENTS_TOKEN };
    let [own_id, other_ids @ ..] = fire_alerts(warden);
    let incidents = payments.get("incidents")["incidents"].take();
    let external_incidents = incidents.as_array().unwrap().iter().filter(|incident| incident["alertname"] == "Slow");
    assert_eq!(Vec::from_iter(external_incidents.map(|incident| &incident["id"])), [&json!(own_id)]);
    for id in other_ids {
        assert_error_response(payments.build_post(&format!("incidents/{id}/ack"), json!({})), 404, "not found");
    }
    payments.post(&format!("incidents/{own_id}/ack"), json!({}));

    for matchers in [
        json!({"group": "*"}),
        json!({"group": "PAY*"}),
        json!({"group": "*_CARD"}),
        json!({"Group": "{PAY_CARD,SHIP_PARCEL}"}),
        json!({"group": "PAY_CARD", "cluster": "*"}),
        json!({"cluster": "overseas"}),
    ] {
        assert_error_response(payments.build_post("silences", build_silence(matchers, "x")), 403, "outside your scope");
    }
    let mut request = build_silence(json!({"alertname": "Slow"}), "deploying");
    request["author"] = "admin".into();
    let own = payments.post("silences", request);
    assert_eq!(own["author"], "admin (by payments)");
    assert_eq!(own["matchers"], json!({"alertname": "Slow", "cluster": "default", "group": "PAY_*"}));
    assert_eq!(own["incidents"], json!([own_id]));

    warden.post("silences", build_silence(json!({"group": "*_{CARD,PARCEL}"}), "parcel"));
    warden.post("silences", build_silence(json!({"group": "SHIP_*"}), "parcel"));
    let silences = payments.get("silences")["silences"].take();
    assert_eq!(extract_field(&silences, "reason"), json!(["deploying", ""]));
    assert_eq!(json!([silences[1]["partial"], silences[1]["matchers"]]), json!([true, {"group": "PAY_CARD"}]));
    assert_error_response(payments.build_request("DELETE", "silences/2"), 403, "silence 2");
    assert_error_response(payments.build_request("DELETE", "silences/3"), 404, "silence 3 not found");
    read_success(payments.build_request("DELETE", "silences/1"));
    assert_eq!(extract_field(&warden.get("silences")["silences"], "id"), json!([2, 3]));
}

on_each_database!(action_on_a_whole_cluster_needs_all_its_groups);

fn action_on_a_whole_cluster_needs_all_its_groups(store: StoreFixture) {
    let warden = &start_shared_server(store);
    let [payments, overseas, reporter] =
        [PAYMENTS_TOKEN, OVERSEAS_TOKEN, REPORTER_TOKEN].map(|token| Caller { warden, token });
    wait_until("the stored broker", || warden.get("brokers")["brokers"][0].is_object());
    for (path, body) in [
        ("recovery/pause", json!({})),
        ("recovery/resume", json!({"cluster": "default"})),
        ("brokers/retire", json!({"broker": "broker-a"})),
        ("clusters/confirm", json!({"cluster": "default"})),
        ("clusters/rename", json!({"old": "former", "new": "default"})),
    ] {
        assert_error_response(payments.build_post(path, body), 403, "whole cluster");
    }
    assert_eq!(overseas.post("recovery/pause", json!({}))["clusters"], json!(["overseas"]));
    payments.post("recovery/pause", json!({"group": "PAY_CARD"}));
    assert_eq!(extract_field(&warden.get("recovery")["paused_clusters"], "cluster"), json!(["overseas"]));
    assert_eq!(payments.get("recovery")["paused_clusters"], json!([]));
    assert_eq!(extract_field(&overseas.get("audit")["entries"], "actor"), json!(["abroad"]));
    assert_eq!(extract_field(&payments.get("audit")["entries"], "actor"), json!(["payments"]));

    let webhook = build_webhook(&[
        json!({"alertname": "Slow", "cluster": "default", "group": "PAY_CARD"}),
        json!({"alertname": "Slow", "cluster": "default", "group": "SHIP_PARCEL"}),
        json!({"alertname": "Slow", "cluster": "default"}),
    ]);
    assert_error_response(payments.build_post("alertmanager", webhook), 403, "of 2 alerts are outside the scope");
    let build_reports = |group: &str| json!([{"group": group, "message_id": "id", "exception": "Timeout"}]);
    assert_error_response(
        reporter.build_post("failure-reports", build_reports("SHIP_PARCEL")),
        403,
        "outside the scope",
    );
    assert_eq!(reporter.post("failure-reports", build_reports("PAY_CARD"))["accepted"], 1);
}

#[test]
fn resend_to_the_topic_is_refused_while_its_readers_are_unknown() {
    let warden = &start_shared_server(StoreFixture::new(None));
    let payments = Caller { warden, token: PAYMENTS_TOKEN };
    let job = json!({"action": "resend", "filter": {}, "to": "topic"});
    for request in
        [payments.build_post("letters/2/resend", json!({"to": "topic"})), payments.build_post("jobs", job.clone())]
    {
        assert_error_response(request, 503, "cannot check that a resend with `to: topic` stays within your scope");
    }
    assert_eq!(json!([warden.get("letters/2")["state"], warden.get("jobs")["jobs"]]), json!(["open", []]));
    Caller { warden, token: OVERSEAS_TOKEN }.post("jobs", job);
}

#[test]
fn running_scan_is_hidden_from_other_teams() {
    let mut store = StoreFixture::new(None);
    let tokens = format!("tokens: {{payments: {{role: operator, token: {PAYMENTS_TOKEN}, groups: [PAY_*]}}}}");
    store.builder = ServerProcess::builder(crate::BINARY, &build_config(&tokens));
    let warden = &store.with_letters(build_letters("SHIP_PARCEL", 5000)).start();
    let payments = Caller { warden, token: PAYMENTS_TOKEN };
    let slow_count =
        warden.build_request("POST", "letters/counts").json(&json!({"where": "[range(2000)] | length < 0"}));
    let scan_thread = thread::spawn(|| read_error_response(slow_count));
    let path = format!("scans/{}", wait_until_some("the scan", || warden.get("scans")["scans"][0]["id"].as_i64()));
    assert_eq!(payments.get("scans")["scans"], json!([]));
    assert_error_response(payments.build_request("DELETE", &path), 404, "not found");
    warden.delete(&path);
    assert_eq!(scan_thread.join().unwrap(), (409, "the scan was cancelled".into()));
}

#[test]
fn metrics_are_unscoped_and_need_their_own_token() {
    let warden = &start_shared_server(StoreFixture::new(None));
    assert_eq!([warden.get_status("/metrics"), warden.get_status("/-/healthy")], [Some(401), Some(200)]);
    assert_error_response(
        Caller { warden, token: PAYMENTS_TOKEN }.build_request("GET", "/metrics"),
        401,
        "metrics_token",
    );
    let prometheus = Caller { warden, token: METRICS_TOKEN };
    let scrape = prometheus.build_request("GET", "/metrics").send().unwrap().text().unwrap();
    assert!(scrape.contains("SHIP_PARCEL") && scrape.contains("PAY_CARD"), "{scrape}");
    assert_error_response(prometheus.build_request("GET", "groups"), 401, "unknown token");
}

#[test]
fn check_names_a_token_whose_scope_can_match_nothing() {
    for (scope, expected) in [
        ("groups: []", "tokens.payments.groups: is empty"),
        ("groups: ", "tokens.payments.groups: is empty"),
        ("groups: ['PAY_.*']", "tokens.payments.groups.0: is a glob, not a regular expression"),
        ("groups: ['%DLQ%PAY']", "tokens.payments.groups.0: names a topic"),
        ("clusters: [prod]", "tokens.payments.clusters.0: "),
        ("group: [PAY_*]", "unknown key `group`"),
    ] {
        let config =
            build_config(&format!("tokens:\n  payments:\n    role: viewer\n    token: {PAYMENTS_TOKEN}\n    {scope}"));
        let builder = ServerProcess::builder(crate::BINARY, &config);
        let error = builder.run_cli(&["check", "--config", "dlq-warden.yml"]).expect_failure();
        assert!(error.contains(expected), "{scope}: {error}");
    }
}
