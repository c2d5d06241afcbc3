//! The period and the coverage of a silence, before and after it is added.

use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use serde_json::json;
use testbed::ServerProcess;

use crate::api::fixture::{build_letter, start_server};

fn start_server_with_groups() -> ServerProcess {
    let warden = start_server(["ORDER_PAY", "ORDER_SHIP", "ns%AUDIT"].map(|group| build_letter(group, "k")).into());
    warden.wait_for_backlog("ORDER_PAY", 1);
    warden
}

#[track_caller]
fn assert_preview(warden: &ServerProcess, query: &str, expected_status: u16, expected_texts: &[&str]) -> String {
    let response = warden.build_request("GET", &format!("/silences/new?reason=upgrade&{query}")).send().unwrap();
    assert_eq!(response.status(), expected_status, "{query}");
    let page = response.text().unwrap();
    expected_texts.iter().for_each(|text| assert!(page.contains(text), "no {text:?} in {page}"));
    page
}

#[test]
fn preview_shows_the_period_and_the_groups_and_a_planned_silence_is_marked() {
    let warden = start_server_with_groups();
    let query = "group=ORDER_*&starts_at=2099-01-09 01:00&ends_at=03:00";
    let period = ["2099-01-09 01:00 UTC+08:00", "2099-01-09 03:00 UTC+08:00", "2 hours", "Planned"];
    assert_preview(&warden, query, 200, &period);
    let page =
        assert_preview(&warden, query, 200, &["Covers 2 groups", "ORDER_SHIP", r#"value="2099-01-08T19:00:00Z""#]);
    assert!(!page.contains("matches nothing") && !page.contains("AUDIT"), "{page}");
    let error = [r#"data-parameter="ends_at""#, r#"value="2099-01-09 01:00-03:00""#, r#"value="upgrade""#];
    assert_preview(&warden, "group=ORDER_*&ends_at=2099-01-09 01:00-03:00", 400, &error);
    assert_eq!(warden.get("silences")["silences"], json!([]));

    for starts_at in ["2099-01-09 01:00", ""] {
        let fields = [("group", "ORDER_*"), ("starts_at", starts_at), ("ends_at", "2h"), ("reason", "upgrade")];
        assert_eq!(warden.build_request("POST", "/silences").form(&fields).send().unwrap().status(), 303);
    }
    let silences = warden.get("silences")["silences"].take();
    assert_eq!([&silences[0]["planned"], &silences[1]["planned"]], [true, false]);
    let page = String::from_utf8(warden.get_bytes("/silences")).unwrap();
    assert_eq!([">Planned<", ">Active<"].map(|badge| page.matches(badge).count()), [1, 1]);
    assert_eq!(warden.run_cli(&["silences"]).expect_success().matches("planned").count(), 1);
}

#[test]
fn silence_that_matches_nothing_gets_a_warning_and_a_suggestion() {
    let warden = start_server_with_groups();
    for (group, expected_suggestion) in [
        ("order_pay", json!("ORDER_PAY")),
        ("order_*", json!("ORDER_*")),
        ("ORDER_PAY, ORDER_SHIP", json!("{ORDER_PAY,ORDER_SHIP}")),
        ("Audit", json!("ns%AUDIT")),
        ("ORDER_PAY, NONE", json!(null)),
    ] {
        let page = assert_preview(&warden, &format!("group={group}&ends_at=2h"), 200, &["matches nothing"]);
        assert_eq!(page.contains(" instead</a>"), expected_suggestion.is_string(), "{group}");
        let added = warden.post("silences", json!({"matchers": {"group": group}, "ends_at": "2h", "reason": "x"}));
        assert_eq!(json!([added["matches_nothing"], added["suggested_group"]]), json!([true, expected_suggestion]));
    }
    assert_preview(&warden, "cluster=east&ends_at=2h", 200, &["matches nothing"]);
    for (matcher, expects_warning) in [("group=order_pay", true), ("group=ORDER_PAY", false)] {
        let output = warden.run_cli(&["silences", "add", matcher, "--for", "1h", "--reason", "x"]);
        assert_eq!(output.stderr.contains("Did you mean group='ORDER_PAY'?"), expects_warning, "{}", output.stderr);
    }
}

#[test]
fn time_of_day_starts_the_period_that_is_under_way_or_else_the_next() {
    let (warden, zone) = (start_server_with_groups(), TimeZone::get("Asia/Shanghai").unwrap());
    let format_time_of_day =
        |hours| zone.to_datetime(Timestamp::now() + SignedDuration::from_hours(hours)).strftime("%H:%M").to_string();
    for (start_hours, ends_at) in [(-1, &*format_time_of_day(1)), (-1, "2h"), (-3, "2h"), (1, "3d")] {
        let starts_at = format_time_of_day(start_hours);
        let request = json!({"matchers": {"group": "*"}, "starts_at": starts_at, "ends_at": ends_at, "reason": "x"});
        warden.post("silences", request);
    }
    let silences = warden.get("silences")["silences"].take();
    assert_eq!([0, 1, 2, 3].map(|index| &silences[index]["planned"]), [false, false, true, true]);
}
