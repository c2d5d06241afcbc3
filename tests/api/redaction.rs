//! What a caller without `unredacted: true` sees of letters, can find, and can change.

use std::{collections::BTreeMap, fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use dlq_warden::{
    model::{Edit, ResendId},
    store::edits,
};
use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use testbed::{ServerProcess, http_client, wait_until_equal, wait_until_some};

use crate::api::{
    assert_error_response, extract_letter_ids,
    fixture::{
        LetterFixture, OPERATOR_TOKEN, REPORTER_TOKEN, StoreFixture, VIEWER_TOKEN, build_config, build_letter,
        format_message_id, on_each_database,
    },
};

const CARD: &str = "4111111111111111";
const NAME: &str = "收货方";
const EDITED_NAME: &str = "Gift Payee";
/// The first entry omits `redact`, which must not turn it off.
const POLICY: &str = "groups: [{match: PAY_CARD, log_url: 'https://logs.invalid/?q={{key}}'}, \
    {match: 'PAY_*', redact: {fields: [name], patterns: [card_number]}}]\n";

on_each_database!(contents_are_redacted_in_every_response);
on_each_database!(filters_cannot_confirm_a_hidden_value);

fn build_order(name: &str) -> String {
    format!(r#"{{"buyer": {{"Name":"{name}"}}, "card":{CARD}, "price":19.90}}"#)
}

/// Letter 1 has the name and the card number in each part. Letter 2 is binary, 3 truncated, 4 corrupt, and 5 has an edit.
/// Letter 6 equals 1, in a group without `redact`.
fn start_server(store: StoreFixture) -> ServerProcess {
    let path = store.builder.working_directory().join("dlq-warden.yml");
    fs::write(&path, fs::read_to_string(&path).unwrap() + POLICY).unwrap();
    let order = LetterFixture {
        body: build_order(NAME).into(),
        tag: Some(NAME),
        ..build_letter("PAY_CARD", format!("{CARD} ORDER-1 {NAME}"))
    };
    let build_variant =
        |keys: &str, body: String| LetterFixture { body: body.into(), ..build_letter("PAY_CARD", keys) };
    let letters = vec![
        order.clone(),
        build_variant("ORDER-2", format!("\0{CARD}")),
        build_variant(&format!("ORDER-3 {NAME}"), build_order(NAME).replace("19.90}", "")),
        LetterFixture { is_corrupt: true, tag: None, ..order.clone() },
        build_variant("ORDER-5", build_order(NAME)),
        LetterFixture { group: "SHIP", ..order },
    ];
    let edit = Edit {
        body: Some(build_order(EDITED_NAME).into()),
        properties: BTreeMap::from([("previous".into(), NAME.to_owned().into())]),
        ..Edit::default()
    };
    let store = store.with_letters(letters);
    let warden =
        store.write_store(move |db| edits::save_edit(db, ResendId { letter_id: 5, attempt: 1 }, &edit)).start();
    let build_report = |id, name: &str| {
        let message = format!("{name} cannot pay with {CARD}");
        json!({"group": "PAY_CARD", "message_id": format_message_id(id), "exception": "BadCard", "message": message})
    };
    warden.post("failure-reports", json!([build_report(1, NAME), build_report(5, EDITED_NAME)]));
    warden
}

fn build_request(warden: &ServerProcess, token: &str, method: &str, path: &str) -> RequestBuilder {
    http_client().request(method.parse().unwrap(), warden.url(path)).bearer_auth(token)
}

#[track_caller]
fn read_text(request: RequestBuilder) -> String {
    request.send().unwrap().error_for_status().unwrap().text().unwrap()
}

#[track_caller]
fn get_as_viewer(warden: &ServerProcess, path: &str) -> Value {
    serde_json::from_str(&read_text(build_request(warden, VIEWER_TOKEN, "GET", path))).unwrap()
}

#[track_caller]
fn assert_no_planted_value(text: &str) {
    assert!([&CARD[..12], NAME, EDITED_NAME].iter().all(|value| !text.contains(value)), "{text}");
}

fn contents_are_redacted_in_every_response(store: StoreFixture) {
    let warden = start_server(store);
    let get = |path: &str| build_request(&warden, VIEWER_TOKEN, "GET", path);
    let redacted_order = r#"{"buyer": {"Name":"****"}, "card":"****1111", "price":19.90}"#;
    assert_eq!(read_text(get("letters/1/body")), redacted_order);
    let letter = get_as_viewer(&warden, "letters/1");
    let parts = json!([letter["redacted"], letter["keys"], letter["tag"], letter["failure"]["message"]]);
    assert_eq!(parts, json!([true, ["****1111", "ORDER-1", "****"], "****", "**** cannot pay with ****1111"]));
    assert!(letter["log_url"].as_str().unwrap().ends_with("1111"));
    assert_eq!(get_as_viewer(&warden, "letters?ids=1&field=card")["letters"][0]["field"], "****1111");

    for (id, reason, message) in [(2, "binary", "it is binary"), (3, "unparsable", "it is not valid JSON")] {
        assert_eq!(get_as_viewer(&warden, &format!("letters/{id}"))["body_withheld"], reason);
        assert_error_response(get(&format!("letters/{id}/body")), 403, message);
    }
    assert_error_response(get("letters/4/body"), 409, "the body is corrupt");
    assert_error_response(get("letters/1/record"), 403, "a raw record is withheld");

    let lists = ["letters", "letters/counts", "groups/counts", "letters/export", "diagnosis"];
    let list_paths = lists.map(|path| format!("{path}?group=PAY_CARD"));
    let other_paths = ["letters?group=PAY_*&field=buyer", "letters/export?group=PAY_*&format=csv"].map(String::from);
    for path in (1..=5).map(|id| format!("letters/{id}")).chain(list_paths).chain(other_paths) {
        assert_no_planted_value(&read_text(get(&path)));
    }
    let export = read_text(get("letters/export"));
    let decode_body = |line: &str| {
        let letter: Value = serde_json::from_str(line).unwrap();
        assert_eq!(letter.get("record_base64"), None);
        letter["body_base64"].as_str().map(|body| String::from_utf8(BASE64_STANDARD.decode(body).unwrap()).unwrap())
    };
    let expected = json!([build_order(NAME), redacted_order, null, null, null, redacted_order]);
    assert_eq!(json!(Vec::from_iter(export.lines().map(decode_body))), expected);

    // The admin token is exempt, and so is everyone in a group without `redact`.
    assert_eq!(warden.get_bytes("letters/1/body"), build_order(NAME).as_bytes());
    assert_eq!(warden.get("letters/1")["tag"], NAME);
    assert!(String::from_utf8_lossy(&warden.get_bytes("letters/1/record")).contains(NAME));
    assert_eq!(get_as_viewer(&warden, "letters/6"), warden.get("letters/6"));
}

fn filters_cannot_confirm_a_hidden_value(store: StoreFixture) {
    let warden = start_server(store);
    let post = |path: &str, filter: &Value| -> Value {
        serde_json::from_str(&read_text(build_request(&warden, VIEWER_TOKEN, "POST", path).json(filter))).unwrap()
    };
    for (filter, admin_ids, viewer_ids) in [
        (json!({"key": CARD}), vec![6, 4, 1], vec![6]),
        (json!({"key": NAME}), vec![6, 4, 3, 1], vec![6]),
        (json!({"key": "ORDER-1", "group": "PAY_CARD"}), vec![4, 1], vec![1]),
        (json!({"key": "ORDER-3"}), vec![3], vec![3]),
        (json!({"tag": NAME}), vec![6, 1], vec![6]),
        (json!({"tag": "paid"}), vec![5, 3, 2], vec![5, 3, 2]),
        (json!({"contains": &CARD[..8]}), vec![6, 5, 4, 3, 2, 1], vec![6]),
        (json!({"contains": "gift"}), vec![5], vec![]),
        (json!({"contains": "19.90"}), vec![6, 5, 1], vec![6, 5, 1]),
        (json!({"where": format!(".body.card? == {CARD}")}), vec![6, 5, 1], vec![6]),
        (json!({"where": r#".body.card? == "****1111""#}), vec![], vec![5, 1]),
        (json!({"where": r#"tojson | test("货|Gift")"#, "ids": [1, 3, 5]}), vec![5, 3, 1], vec![]),
    ] {
        assert_eq!(extract_letter_ids(&warden.post("letters/search", filter.clone())), admin_ids, "{filter}");
        assert_eq!(extract_letter_ids(&post("letters/search", &filter)), viewer_ids, "{filter}");
        assert_eq!(post("letters/counts", &filter)["letter_count"], viewer_ids.len(), "{filter}");
    }
    // A right guess and a wrong one get the same responses, with the numbers of a scan.
    for path in ["letters/search", "letters/counts", "diagnosis"] {
        let guess = |key: &str| post(path, &json!({"group": "PAY_*", "key": key, "where": "true"}));
        assert_eq!(guess(CARD), guess("4111111111111129"), "{path}");
    }
}

#[test]
fn redacted_letter_cannot_be_edited_or_transformed() {
    let warden = start_server(StoreFixture::new(None));
    let post = |path: &str, body: Value| build_request(&warden, OPERATOR_TOKEN, "POST", path).json(&body);
    for edit in [json!({"body": "{}"}), json!({"tag": "", "dry_run": true}), json!({"properties": {"a": null}})] {
        assert_error_response(post("letters/1/resend", edit), 403, "an edit requires `unredacted: true`");
    }
    let build_job = |filter: Value, dry_run: bool| {
        post("jobs", json!({"action": "resend", "filter": filter, "transform": "error(.body)", "dry_run": dry_run}))
    };
    for dry_run in [true, false] {
        assert_error_response(build_job(json!({}), dry_run), 403, "`transform` requires `unredacted: true`");
    }
    assert!(read_text(build_job(json!({"group": "SHIP"}), true)).contains(CARD));
    assert_eq!(warden.get("jobs")["jobs"], json!([]));
}

#[test]
fn text_of_a_redacted_operator_cannot_confirm_a_guess() {
    let warden = start_server(StoreFixture::new(None));
    let post = |path: &str, body: Value| build_request(&warden, OPERATOR_TOKEN, "POST", path).json(&body);
    let guesses = format!("访客; {NAME}");
    let report = json!([{"group": "PAY_CARD", "message_id": format_message_id(1), "exception": guesses}]);
    assert_error_response(post("failure-reports", report.clone()), 403, "a role other than reporter");
    read_text(build_request(&warden, REPORTER_TOKEN, "POST", "failure-reports").json(&report));
    read_text(post("jobs", json!({"action": "discard", "filter": {"ids": [1]}, "reason": guesses})));
    let letter = get_as_viewer(&warden, "letters/1");
    assert_eq!([&letter["reason"], &letter["history"][1]["detail"]], ["****"; 2]);
}

#[test]
fn filters_of_other_callers_are_hidden_in_jobs_and_the_audit_log() {
    let warden = start_server(StoreFixture::new(None));
    let condition = format!(r#".body.buyer.Name == "{NAME}""#);
    warden.get_bytes(&format!("letters/export?key={CARD}9"));
    let transform = format!(".body.card = {CARD}");
    warden.post("jobs", json!({"action": "resend", "filter": {"ids": [1]}, "transform": transform, "dry_run": true}));
    let filter = json!({"group": "PAY_*", "where": condition, "key": CARD, "tag": NAME, "contains": NAME});
    warden.post("jobs", json!({"action": "discard", "filter": filter, "reason": format!("{NAME} lost {CARD}")}));
    warden.post("jobs", json!({"action": "discard", "filter": {"group": "SHIP", "key": "ORDER-1"}}));

    assert_eq!(get_as_viewer(&warden, "audit")["entries"][0], warden.get("audit")["entries"][0]);
    warden.post("silences", json!({"matchers": {"group": "PAY_CARD"}, "ends_at": "1h", "reason": CARD}));

    for path in ["silences", "jobs", "jobs/1", "audit", "letters/1", "letters?group=PAY_CARD"] {
        assert!(warden.get(path).to_string().contains(CARD), "{path}");
        assert_no_planted_value(&get_as_viewer(&warden, path).to_string());
    }
    assert_eq!(get_as_viewer(&warden, "jobs/1")["reason"], "****");
    assert_eq!(get_as_viewer(&warden, "jobs/2"), warden.get("jobs/2"));
}

#[test]
fn filter_of_another_callers_scan_is_hidden() {
    let warden = start_server(StoreFixture::new(None));
    let condition = format!("last(repeat(1)) == {CARD}");
    thread::scope(|scope| {
        scope.spawn(|| warden.build_request("POST", "letters/counts").json(&json!({"where": condition})).send());
        let scan = wait_until_some("the scan", || get_as_viewer(&warden, "scans")["scans"].get(0).cloned());
        assert_eq!(scan["filter"], json!({"where": "****"}));
    });
}

#[test]
fn reload_applies_redact_of_defaults_and_an_exemption() {
    let warden = start_server(StoreFixture::new(None));
    let config = fs::read_to_string(warden.working_directory().join("dlq-warden.yml")).unwrap();
    let base_config = config.split("tokens:").next().unwrap();
    let reload = |is_exempt: bool| {
        let tokens = format!("tokens: {{reader: {{role: viewer, token: {VIEWER_TOKEN}, unredacted: {is_exempt}}}}}");
        let policies = "defaults: {redact: {patterns: [card_number]}}\ngroups: [{match: PAY_CARD, redact: off}]";
        warden.write_config(&format!("{base_config}{tokens}\n{policies}"));
        warden.reload();
    };
    let get_first_keys = || json!([1, 6].map(|id| get_as_viewer(&warden, &format!("letters/{id}"))["keys"][0].clone()));
    reload(false);
    wait_until_equal("the keys", json!([CARD, "****1111"]), get_first_keys);
    reload(true);
    wait_until_equal("the keys", json!([CARD, CARD]), get_first_keys);
}

#[test]
fn check_names_what_is_wrong_in_redact() {
    for (block, expected_message) in [
        ("{patterns: [email, card_numbr]}", "card_numbr"),
        ("{fields: ['cardNo, phone']}", "must be the name of one field"),
        ("{fields: [cardNo cvv]}", "must be the name of one field"),
        ("{fields: [cardNo、cvv]}", "must be the name of one field"),
        ("on", "needs `fields` or `patterns`"),
    ] {
        let config = build_config(&format!("defaults: {{redact: {block}}}"));
        let builder = ServerProcess::builder(crate::BINARY, &config);
        let output = builder.run_cli(&["check", "--config", "dlq-warden.yml"]).expect_failure();
        assert!(output.contains("defaults.redact") && output.contains(expected_message), "{output}");
    }
}
