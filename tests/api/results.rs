//! What the console's pages say of jobs, pauses, edits and waiting letters, and how its lists page and export.

use dlq_warden::{
    model::{Pause, PauseCause},
    recovery::pause_group,
    store::groups,
};
use jiff::Timestamp;
use regex::Regex;
use serde_json::json;
use testbed::{FakeCluster, ServerProcess, wait_until, wait_until_equal};

use crate::api::{
    assert_error_response, extract_letter_ids,
    fixture::{LetterFixture, StoreFixture, build_letter, build_letters, on_each_database, start_server},
};

fn get_page(warden: &ServerProcess, path: &str) -> String {
    String::from_utf8(warden.get_bytes(path)).unwrap()
}

fn find_captures(page: &str, pattern: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(page).map(|captures| captures[1].into()).collect()
}

fn list_row_ids(page: &str) -> Vec<i64> {
    find_captures(page, r#"name="ids" value="(\d+)""#).iter().map(|id| id.parse().unwrap()).collect()
}

/// Returns the query string of the page's link with `rel`.
fn find_page_link(page: &str, rel: &str) -> Option<String> {
    find_captures(page, &format!(r##"rel="{rel}" href="([^"#]*)"##)).pop().map(|href| href.replace("&amp;", "&"))
}

#[test]
fn lists_have_a_count_and_a_previous_page() {
    let warden = start_server(build_letters("PAY", 80));
    for filter in ["tag=paid", "contains=k"] {
        let mut pages = vec![get_page(&warden, &format!("/letters?{filter}"))];
        assert_eq!(find_page_link(&pages[0], "prev"), None);
        while let Some(query) = find_page_link(pages.last().unwrap(), "next") {
            pages.push(get_page(&warden, &format!("/letters{query}")));
        }
        assert_eq!(Vec::from_iter(pages.iter().flat_map(|page| list_row_ids(page))), Vec::from_iter((1..=80).rev()));
        let mut page = pages.pop().unwrap();
        while let Some(expected) = pages.pop() {
            page = get_page(&warden, &format!("/letters{}", find_page_link(&page, "prev").unwrap()));
            assert_eq!(list_row_ids(&page), list_row_ids(&expected), "{filter}");
        }
    }
    assert_eq!(list_row_ids(&get_page(&warden, "/letters?ids=26")), [26]);

    for id in 1..=26 {
        warden.post("jobs", json!({"action": "discard", "filter": {"ids": [id]}, "reason": "Test order"}));
    }
    for path in ["/jobs?", "/audit?action=discard"] {
        let (first_page, path) = (get_page(&warden, path), path.split('?').next().unwrap());
        let last_page = get_page(&warden, &format!("{path}{}", find_page_link(&first_page, "next").unwrap()));
        assert!(first_page.contains("26 in all") && last_page.contains("26 in all"), "{path}");
        assert!(find_page_link(&last_page, "prev").is_some() && find_page_link(&last_page, "next").is_none());
    }
}

#[test]
fn export_has_only_the_selected_rows_and_is_named_after_their_group() {
    let warden = start_server([build_letters("ns%PAY", 3), build_letters("SMS", 1)].concat());
    for (query, expected_group, expected_line_count) in [
        ("selected_only=true&back=letters&ids=1&ids=3", "ns-PAY-", 2),
        ("selected_only=true&back=letters", "", 0),
        ("group=SMS", "SMS-", 1),
        ("tag=paid", "", 4),
    ] {
        let response = warden.build_request("GET", &format!("/letters/export?format=jsonl&{query}")).send().unwrap();
        let disposition = response.headers()["content-disposition"].to_str().unwrap().to_owned();
        let groups = find_captures(&disposition, r#"filename="letters-(.*)\d{4}-\d\d-\d\d-\d{4}\.jsonl""#);
        assert_eq!(groups, [expected_group], "{disposition}");
        assert_eq!(response.text().unwrap().lines().count(), expected_line_count, "{query}");
    }
}

on_each_database!(job_held_by_a_pause_says_so_and_a_confirmation_warns_of_the_breaker);
fn job_held_by_a_pause_says_so_and_a_confirmation_warns_of_the_breaker(fixture: StoreFixture) {
    let fixture = fixture.with_letters([build_letters("PAY", 3), build_letters("SMS", 2)].concat());
    let open_breaker = |db: &dlq_warden::store::Db| {
        let pause = Pause { cause: PauseCause::Breaker, since: Timestamp::now(), detail: Default::default() };
        pause_group(db, groups::find_or_insert_group(db, "default", "SMS")?, pause)
    };
    let warden = fixture.write_store(open_breaker).start();
    wait_until("the warning", || get_page(&warden, "/jobs/new?group=SMS").contains("The circuit breaker is open"));
    assert!(get_page(&warden, "/letters/4").contains("The circuit breaker is open"));
    assert!(!get_page(&warden, "/jobs/new?group=PAY").contains("The circuit breaker is open"));

    // No broker is reachable, so the job keeps its letters. An open breaker does not hold it.
    warden.post("jobs", json!({"action": "resend", "filter": {}}));
    assert!(get_page(&warden, "/jobs/1").contains(">Running<"));
    warden.post("recovery/pause", json!({"group": "PAY"}));
    assert_eq!(warden.get("jobs/1")["paused_groups"], json!(["PAY"]));
    assert!(
        get_page(&warden, "/jobs/1").contains("This job is paused") && get_page(&warden, "/jobs").contains(">Paused<")
    );
    assert!(warden.run_cli(&["jobs"]).expect_success().contains("running (paused)"));
    warden.post("recovery/resume", json!({"group": "PAY"}));
    assert!(get_page(&warden, "/jobs/1").contains(">Running<"));
}

on_each_database!(edited_key_is_searchable_and_a_queued_edit_is_not_called_sent);
fn edited_key_is_searchable_and_a_queued_edit_is_not_called_sent(fixture: StoreFixture) {
    let letter = LetterFixture { body: br#"{"amount":199900}"#.into(), ..build_letter("PAY", "ORDER-1") };
    let warden = fixture.with_letters(vec![letter, build_letter("PAY", "ORDER-2")]).start();
    warden.post("letters/1/resend", json!({"keys": ["FIXED-1"], "body": r#"{"amount":1999}"#}));
    for key in ["FIXED-1", "ORDER-1"] {
        let list = warden.get(&format!("letters?key={key}"));
        assert_eq!((extract_letter_ids(&list), &list["edited"]), (vec![1], &json!([1])), "{key}");
    }
    for path in ["/letters/1", "/letters/1?part=live"] {
        let page = get_page(&warden, path);
        let expected = ["Edited body, not sent", "Original body", "1999<mark>00</mark>", "has not been sent yet"];
        assert!(expected.iter().all(|text| page.contains(text)) && !page.contains("as resent"), "{page}");
    }
    assert_error_response(warden.build_request("GET", "letters?outcome=lost"), 400, "`lost` is not an outcome");
}

#[test]
fn manual_handling_lists_the_letters_that_nothing_will_resend() {
    let brokers = FakeCluster::start(1);
    ["BY_HAND", "AUTOMATIC"].iter().for_each(|group| brokers.add_dead_letters(0, group, 0));
    let config = format!("{}groups: [{{match: AUTOMATIC, recovery: {{delays: [1h]}}}}]", brokers.server_config());
    let warden = ServerProcess::start(crate::BINARY, &config);
    let wait_for_unscheduled = |group: &str, expected| {
        wait_until_equal(group, expected, || {
            let list = warden.get(&format!("groups?group={group}"));
            let group = &list["groups"][0];
            json!([group["open"], group["unscheduled"], group["unscheduled_cause"]])
        });
    };
    wait_for_unscheduled("AUTOMATIC", json!([0, 0, null]));
    assert!(get_page(&warden, "/manual").contains("No letter needs manual handling"));

    brokers.add_dead_letters(0, "BY_HAND", 334);
    brokers.add_dead_letters(0, "AUTOMATIC", 5);
    wait_for_unscheduled("BY_HAND", json!([334, 334, "no_recovery"]));
    warden.post("recovery/pause", json!({"group": "AUTOMATIC"}));
    wait_for_unscheduled("AUTOMATIC", json!([5, 5, "paused"]));
    let page = get_page(&warden, "/manual");
    let expected =
        ["339 letters of these groups will not be resent automatically", "set recovery.delays", "Recovery is paused"];
    assert!(
        expected.iter().all(|text| page.contains(text)) && !page.contains("No letter needs manual handling"),
        "{page}"
    );
    assert!(get_page(&warden, "/").contains("0 manual, 339 with no resend due"));
}
