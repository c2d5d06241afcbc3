//! Finding letters by their contents.

use std::{fs, thread};

use dlq_warden::model::State;
use serde_json::{Value, json};
use testbed::{ServerProcess, wait_until};

use crate::api::{
    assert_error_response, extract_letter_ids,
    fixture::{
        LetterFixture, StoreFixture, build_letter, build_letters, format_message_id, on_each_database, start_server,
    },
    read_error_response,
};

fn build_order(group: &'static str, keys: &str, body: impl Into<Vec<u8>>) -> LetterFixture {
    LetterFixture { body: body.into(), ..build_letter(group, keys) }
}

/// Returns the ids on all pages of `filter`, and the sum of their error counts.
fn search_letters(warden: &ServerProcess, filter: &Value, limit: usize) -> (Vec<i64>, u64) {
    let (mut ids, mut error_count, mut cursor) = (Vec::new(), 0, String::new());
    loop {
        let page = warden.post(&format!("letters/search?limit={limit}&cursor={cursor}"), filter.clone());
        ids.extend(extract_letter_ids(&page));
        error_count += page["scan"]["error_count"].as_u64().unwrap_or(0);
        match page["next"].as_str() {
            Some(next) => cursor = next.into(),
            None => return (ids, error_count),
        }
    }
}

on_each_database!(contents_select_the_same_letters_in_every_call);
fn contents_select_the_same_letters_in_every_call(fixture: StoreFixture) {
    let warden = fixture
        .with_letters(vec![
            build_order("PAY_A", "ORDER-217", r#"{"currency": "RMB", "user": "U-77", "id": 9007199254740993}"#),
            build_order("PAY_B", "big order", r#"{"currency": "CNY", "price": 19.90, "id": 9007199254740992}"#),
            build_order("SHIP", "k3", &b"{\"currency\":\"RMB\",\"city\":\"\xc9\xcf\xba\xa3\"}"[..]),
            build_order("SHIP", "k4", r#"{"currency": "RMB", "us"#),
            build_order("SHIP", "k5", &b"\x00\xffU-77\x01"[..]),
            build_order("SHIP", "k6", "[".repeat(1000)),
            LetterFixture { tag: Some("Refund"), ..build_order("SHIP", "k7", r#"{"items": [1, 2], "user": "last"}"#) },
            LetterFixture { is_corrupt: true, topic: "parcels", ..build_letter("SHIP", "k8") },
        ])
        .start();
    let expectations: [(Value, &[i64], u64); 21] = [
        (json!({"contains": "r-217"}), &[1], 0),
        (json!({"contains": "u-77"}), &[5, 1], 0),
        (json!({"contains": "上海"}), &[3], 0),
        (json!({"contains": "refund"}), &[7], 0),
        (json!({"contains": "\"LAST\""}), &[7], 0),
        (json!({"contains": "parcel"}), &[8], 0),
        (json!({"contains": format_message_id(4).to_lowercase()}), &[4], 0),
        (json!({"contains": "RETRY_TOPIC"}), &[], 0),
        (json!({"contains": "%"}), &[], 0),
        (json!({"key": "big order"}), &[2], 0),
        (json!({"key": "big ORDER-217"}), &[], 0),
        (json!({"group": "PAY_*"}), &[2, 1], 0),
        (json!({"group": "{PAY_B,SHIP}", "contains": "currency"}), &[4, 3, 2], 0),
        (json!({"group": "pay_*"}), &[], 0),
        // The bodies of letters 4 and 6 are strings, which have no fields.
        (json!({"where": r#".body.currency == "RMB""#}), &[3, 1], 2),
        (json!({"where": ".body.id == 9007199254740993"}), &[1], 2),
        (json!({"where": ".body.price == 19.9", "contains": "19.90"}), &[2], 0),
        (json!({"where": ".body.items | length > 1"}), &[7], 2),
        (json!({"where": ".body == null"}), &[8, 5], 0),
        (json!({"where": r#".body.city? == "上海" and .topic == "orders" and .born_host == "127.0.0.1""#}), &[3], 0),
        (json!({"where": r#".keys == ["big", "order"] and .properties == {} and .failure == null"#}), &[2], 0),
    ];
    for (filter, expected_ids, error_count) in expectations {
        assert_eq!(search_letters(&warden, &filter, 1), (expected_ids.into(), error_count), "{filter}");
        let expected = json!([expected_ids.len(), error_count]);
        let counts = warden.post("letters/counts", filter.clone());
        assert_eq!(json!([counts["letter_count"], counts["error_count"]]), expected, "{filter}");
        let preview = warden.post("jobs", json!({"action": "discard", "filter": filter, "dry_run": true}));
        assert_eq!(json!([preview["total"], preview["error_count"]]), expected, "{filter}");
        let export = warden.build_request("POST", "letters/export?format=csv").json(&filter).send().unwrap();
        assert_eq!(export.headers()["dlq-warden-error-count"], error_count.to_string());
        assert_eq!(csv::Reader::from_reader(export).records().count(), expected_ids.len(), "{filter}");
    }

    let counts = warden.get("letters/counts?contains=user");
    assert_eq!(counts["tags"], json!([{"value": "Refund", "letters": 1}, {"value": "paid", "letters": 1}]));
    let list = warden.get("letters?group=PAY_*&field=price");
    assert_eq!(json!([list["letters"][0]["field"], list["letters"][1]["field"]]), json!(["19.90", null]));
}

on_each_database!(large_and_deeply_nested_bodies_are_searched);
fn large_and_deeply_nested_bodies_are_searched(fixture: StoreFixture) {
    let large_body = json!({"items": vec![json!({"note": "x".repeat(400)}); 10_200], "user": "last"}).to_string();
    assert!(large_body.len() > 4 << 20);
    let letters = [large_body, "[".repeat(100_000) + &"]".repeat(100_000), "{}".into()];
    let warden = fixture.with_letters(letters.map(|body| build_order("A", "k", body)).into()).start();
    assert_eq!(search_letters(&warden, &json!({"contains": "LAST"}), 10), (vec![1], 0));
    assert_eq!(search_letters(&warden, &json!({"where": ".body.items | length == 10200"}), 10), (vec![1], 1));
}

on_each_database!(job_takes_only_matches_and_no_unarchived_record_of_other_groups);
fn job_takes_only_matches_and_no_unarchived_record_of_other_groups(fixture: StoreFixture) {
    let build_letter = |number| build_order("PAY", "k", json!({"number": number}).to_string());
    let letters = (1..=5000).map(build_letter).chain(build_letters("SHIP", 1)).collect();
    let warden = fixture.with_letters(letters).with_unarchived("PAY", 7).with_unarchived("SHIP", 9).start();
    let filter = json!({"group": "PAY", "where": ".body.number % 3 == 0"});
    let expected_ids = Vec::from_iter((1..=5000).rev().filter(|number| number % 3 == 0));
    assert_eq!(search_letters(&warden, &filter, 700), (expected_ids.clone(), 0));

    let job = warden.post("jobs", json!({"action": "discard", "filter": filter}));
    assert_eq!((&job["done"], &job["filter"]["where"]), (&json!(1666), &filter["where"]));
    assert_eq!(search_letters(&warden, &json!({"state": "discarded"}), 1000).0, expected_ids);
    let preview = warden.post("jobs", json!({"action": "discard", "filter": {"group": "P*"}, "dry_run": true}));
    assert_eq!((&preview["total"], &preview["unarchived"]), (&json!(3334 + 7), &json!(7)));
}

#[test]
fn bad_filters_are_refused_with_their_cause() {
    let warden = start_server(build_letters("A", 1));
    for (filter, expected) in [
        (json!({"where": ".body.a == "}), "`where` has a syntax error at line 1, column 12"),
        (
            json!({"where": ".tag == \"a=b\" or (.body.a =-1)"}),
            "has an assignment at line 1, column 27; compare with `==`",
        ),
        (json!({"where": ".currency != \"CNY\""}), "a field of its body is `.body.currency`"),
        (json!({"where": "env.DLQ_WARDEN_TOKEN"}), "undefined filter `env` at line 1, column 1"),
        (json!({"where": "1+".repeat(20_000)}), "`where` exceeds 32 KiB"),
        (json!({"contains": "x".repeat(1001)}), "`contains` exceeds 1000"),
        (json!({"group": "A[*"}), "`group` is an invalid glob"),
        (json!({"reason": "tired"}), "choose from unattended, exhausted"),
        (json!({"ids": vec![1; 100_001]}), "`ids` exceeds 100000"),
    ] {
        assert_error_response(warden.build_request("POST", "letters/search").json(&filter), 400, expected);
    }
    for part in ["where", "contains", "reason"] {
        let request = json!({"action": "discard", "filter": {part: " "}});
        assert_error_response(warden.build_request("POST", "jobs").json(&request), 400, "is blank");
    }
    // The longest text, of the characters with the longest patterns.
    assert_eq!(search_letters(&warden, &json!({"contains": "ǅ😀".repeat(500)}), 1), (vec![], 0));
}

#[test]
fn unbounded_expression_is_refused_and_harms_nothing() {
    let warden = start_server(build_letters("A", 3));
    let nested = format!("{}1{}", "(".repeat(16_000), ")".repeat(16_000));
    for expression in ["repeat(true)", "def f: 1 + f; f", r#""x" * 100000000000"#, "[range(1e18)]", &nested] {
        let request = json!({"action": "discard", "filter": {"where": expression}});
        let (status, message) = read_error_response(warden.build_request("POST", "jobs").json(&request));
        assert!(status == 400 && (message.contains("within 4s") || message.contains("limit")), "{status} {message}");
    }
    assert_eq!(search_letters(&warden, &json!({"where": "true", "state": "open"}), 10).0, [3, 2, 1]);
    assert_eq!(warden.get("scans"), json!({"scans": []}));
    assert_eq!(warden.list_child_process_ids(), [0; 0]);
}

/// Takes about a millisecond for each letter in a debug build, and is true of the letter with the key `k1`.
const SLOW_CONDITION: &str = r#"([range(1000)] | length) > 0 and .keys == ["k1"]"#;

#[test]
fn long_scan_gives_a_cursor_shows_progress_and_can_be_cancelled() {
    let warden = start_server(build_letters("A", 30_000));
    let filter = json!({"where": SLOW_CONDITION});
    let page = warden.post("letters/search", filter.clone());
    assert_eq!((&page["letters"], &page["scan"]["stopped_early"]), (&json!([]), &json!(true)), "{page}");
    let next_id: u64 = page["next"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        (&page["scan"]["scanned_count"], &page["scan"]["total_count"]),
        (&json!(30_001 - next_id), &json!(30_000))
    );

    let build_request = || warden.build_request("POST", "jobs").json(&json!({"action": "discard", "filter": filter}));
    let wait_for_progress = || {
        wait_until("a scan with progress", || warden.get("scans")["scans"][0]["scanned_count"].as_u64() > Some(0));
        warden.get("scans")["scans"][0].take()
    };
    thread::scope(|scope| {
        scope.spawn(|| assert_error_response(build_request(), 409, "the scan was cancelled"));
        let scan = wait_for_progress();
        assert_eq!((&scan["filter"], &scan["total_count"]), (&filter, &json!(30_000)));
        warden.delete(&format!("scans/{}", scan["id"]));
    });

    let mut command =
        warden.build_command().args(["letters", "discard", "--yes", "--where", SLOW_CONDITION]).spawn().unwrap();
    wait_for_progress();
    command.kill().unwrap();
    command.wait().unwrap();
    wait_until("the closed request's process to end", || warden.list_child_process_ids().is_empty());
    assert_eq!((warden.get("scans")["scans"].take(), warden.get("jobs")["jobs"].take()), (json!([]), json!([])));
}

#[test]
fn command_line_follows_cursors_and_reads_ids_from_a_file() {
    let mut letters = build_letters("A", 2000);
    letters[1] = LetterFixture { state: State::Manual, ..build_order("A", "k2", r#"{"user": {"id": "U\u001b7"}}"#) };
    let warden = start_server(letters);
    let list = warden.run_cli(&["letters", "list", "--json", "--where", SLOW_CONDITION]).expect_json();
    assert_eq!((extract_letter_ids(&list), &list["scan"]["scanned_count"]), (vec![1], &json!(2000)));
    let table = warden.run_cli(&["letters", "list", "--contains", "USER", "--field", "user.id"]).expect_success();
    assert!(table.contains("user.id") && table.contains(r"U\u{1b}7"), "{table}");
    let counts = warden.run_cli(&["letters", "count", "--where", ".body.user.id + 1"]).expect_success();
    assert!(counts.contains("Matching letters: 1999") && counts.contains("raised an error for them: 1"), "{counts}");
    assert!(warden.run_cli(&["letters", "list", "--reason", "Too old"]).expect_success().contains("No letter"));

    // As a spreadsheet saves "Unicode text".
    let text = String::from_iter((1..=100_000).map(|number| format!("{}\r\n", 2 * number)));
    let file = warden.working_directory().join("ids.txt");
    fs::write(&file, Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    let run_with_ids = |arguments: &[&str]| {
        warden.run_cli(&[&["letters"], arguments, &["--json", "--ids-file", file.to_str().unwrap()]].concat())
    };
    assert_eq!(extract_letter_ids(&run_with_ids(&["list", "--limit", "2"]).expect_json()), [2000, 1998]);
    assert_eq!(run_with_ids(&["export"]).expect_success().lines().count(), 1000);
    let job = run_with_ids(&["discard", "--yes"]).expect_json();
    assert_eq!((&job["done"], job["filter"]["ids"].as_array().unwrap().len()), (&json!(1000), 1000));
    assert!(warden.get("audit?action=discard").to_string().len() < 1000, "the audit entry lists every id");
}
