//! Finding, reading and exporting letters.

use base64::{Engine, prelude::BASE64_STANDARD};
use dlq_warden::model::State;
use serde_json::{Value, json};

use crate::api::{
    assert_error_response, extract_letter_ids,
    fixture::{
        LetterFixture, StoreFixture, build_letter, build_letters, format_message_id, format_original_offset_id,
        on_each_database, start_server,
    },
};

on_each_database!(each_part_of_a_filter_narrows_the_list);
fn each_part_of_a_filter_narrows_the_list(fixture: StoreFixture) {
    let warden = fixture
        .with_letters(vec![
            build_letter("A", "订单-1 shared"),
            LetterFixture { tag: Some("refund"), state: State::Manual, ..build_letter("A", "k2") },
            LetterFixture { topic: "payments", state: State::Discarded, ..build_letter("A", "k3") },
            build_letter("B", "shared"),
            LetterFixture { state: State::Manual, ..build_letter("B", "it's 100%") },
        ])
        .start();
    let record_id = warden.get("letters/4")["offset_id"].as_str().unwrap().to_owned();
    let expectations: [(String, &[i64]); 22] = [
        ("".into(), &[5, 4, 3, 2, 1]),
        ("cluster=&group=&state=".into(), &[5, 4, 3, 2, 1]),
        ("cluster=default&group=A".into(), &[3, 2, 1]),
        ("group=%25DLQ%25B".into(), &[5, 4]),
        ("group=nobody".into(), &[]),
        ("state=MANUAL".into(), &[5, 2]),
        ("state=backlog&group=A".into(), &[2, 1]),
        ("state=open,discarded".into(), &[4, 3, 1]),
        ("topic=payments".into(), &[3]),
        ("tag=refund&group=A".into(), &[2]),
        ("key=shared".into(), &[4, 1]),
        ("key=shared&group=B".into(), &[4]),
        ("key=+订单-1+".into(), &[1]),
        ("key=it's".into(), &[5]),
        ("key=k".into(), &[]),
        ("ids=2&ids=4&key=shared".into(), &[4]),
        (format!("message_id={}", format_message_id(2).to_lowercase()), &[2]),
        (format!("message_id={}", format_original_offset_id(3)), &[3]),
        (format!("message_id={record_id}&key=shared"), &[4]),
        ("since=2026-03-01 08:02&until=2026/3/1 8:04".into(), &[3, 2]),
        ("since=2026-03-01T00:05:00Z".into(), &[5]),
        ("since=2h".into(), &[]),
    ];
    for (query, expected) in expectations {
        assert_eq!(extract_letter_ids(&warden.get(&format!("letters?{query}"))), expected, "{query}");
    }
    let groups = warden.get("groups?search=a")["groups"].take();
    assert_eq!((&groups[0]["backlog"], &groups[0]["manual"], &groups[1]), (&json!(2), &json!(1), &Value::Null));
}

on_each_database!(pages_give_each_letter_once);
fn pages_give_each_letter_once(fixture: StoreFixture) {
    // With this many groups and states, the queries below use both of the store's pagination strategies.
    let groups: Vec<&'static str> = (0..20).map(|n| &*format!("G{n}").leak()).collect();
    let states = [State::Open, State::Manual, State::Recovered];
    let warden = fixture
        .with_letters(
            (0..240).map(|n| LetterFixture { state: states[n % 3], ..build_letter(groups[n % 20], "k") }).collect(),
        )
        .start();
    for (query, step) in [("", 1), ("cluster=default", 1), ("key=k", 1), ("group=G19", 20), ("state=recovered", 3)] {
        let (mut found, mut cursor) = (Vec::new(), Some(String::new()));
        while let Some(next) = cursor {
            let page = warden.get(&format!("letters?{query}&limit=4&cursor={next}"));
            assert_eq!(extract_letter_ids(&page).len(), 4);
            found.extend(extract_letter_ids(&page));
            cursor = page["next"].as_str().map(Into::into);
        }
        assert_eq!(found, (1..=240).rev().step_by(step).collect::<Vec<_>>(), "{query}");
    }
}

#[test]
fn bodies_are_returned_byte_for_byte() {
    let bodies = [vec![], (0..=255).collect(), b"\xB6\xA9\xB5\xA5".into(), vec![7; 4 << 20]];
    let mut letters: Vec<_> =
        bodies.iter().map(|body| LetterFixture { body: body.clone(), ..build_letter("G", "k") }).collect();
    letters.push(LetterFixture { is_corrupt: true, ..build_letter("G", "k") });
    let warden = start_server(letters);
    let export = String::from_utf8(warden.get_bytes("letters/export?format=jsonl")).unwrap();
    let lines: Vec<Value> = export.lines().rev().map(|line| serde_json::from_str(line).unwrap()).collect();
    let decoded = |text: &Value| BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap();
    for ((body, line), id) in bodies.iter().zip(&lines).zip(1..) {
        assert!(
            warden.get_bytes(&format!("letters/{id}/body")) == *body && decoded(&line["body_base64"]) == *body,
            "{id}"
        );
        assert_eq!(warden.get(&format!("letters/{id}"))["body_size"], body.len());
    }
    assert_eq!(lines[0]["properties"]["RETRY_TOPIC"], "orders");
    assert_error_response(warden.build_request("GET", "letters/5/body"), 409, "checksum");
    assert_eq!(decoded(&lines[4]["record_base64"]), warden.get_bytes("letters/5/record"));
}

#[test]
fn csv_export_escapes_formulas_and_preserves_chinese() {
    let warden = start_server(vec![
        LetterFixture { body: "订单,\"甲\"\r\n乙".into(), ..build_letter("G", "=HYPERLINK(\"x\")") },
        LetterFixture { body: b"\xB6\xA9".into(), ..build_letter("G", "202603010000000001") },
    ]);
    let bytes = warden.get_bytes("letters/export?format=csv&group=G");
    assert!(bytes.starts_with(b"\xEF\xBB\xBF"));
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(&bytes[..]).deserialize().map(Result::unwrap).collect();
    assert_eq!([&rows[1]["keys"], &rows[1]["body"]], ["'=HYPERLINK(\"x\")", "订单,\"甲\"\r\n乙"]);
    assert_eq!(rows[1]["stored_at"], "2026-03-01T08:01:00.000+08:00");
    assert_eq!(rows[0]["keys"], "202603010000000001\t");
    assert!(rows[0]["body_note"].starts_with("not UTF-8"));
}

#[test]
fn large_export_is_streamed_in_bounded_memory() {
    let large = || vec![LetterFixture { body: vec![b'x'; 4 << 20], ..build_letter("G", "large") }; 10];
    let warden = (0..4)
        .fold(StoreFixture::new(None), |fixture, _| fixture.with_letters(large()))
        .with_letters(build_letters("G", 1200))
        .start();
    let export = std::io::BufReader::new(warden.build_request("GET", "letters/export").send().unwrap());
    assert_eq!(std::io::BufRead::lines(export).map(Result::unwrap).count(), 1240);
    assert!(warden.peak_resident_bytes() < 128 << 20, "{} MiB", warden.peak_resident_bytes() >> 20);
}
