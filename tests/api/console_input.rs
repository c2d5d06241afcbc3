//! What the console makes of typed input, and that its Chinese pages have no English sentence.

use dlq_warden::{
    model::{AuditEntry, Text},
    store::audit,
};
use regex::Regex;
use reqwest::blocking::RequestBuilder;
use serde_json::json;
use testbed::{ServerProcess, wait_until};

use crate::api::fixture::{LetterFixture, StoreFixture, build_config, build_letter, start_server};

const CHINESE_BROWSER: (&str, &str) = ("Accept-Language", "fr, en;q=0.5, zh-CN;q=0.9");

fn build_fixtures() -> Vec<LetterFixture> {
    let with_body = |group, key, body: &[u8]| LetterFixture { body: body.into(), ..build_letter(group, key) };
    vec![
        with_body("ORDER_PAY", "k1", r#"{"city":"杭州","amount":100}"#.as_bytes()),
        with_body("MQ_1%Order_Ship", "k2", b"\xB6\xA9\xB5\xA5"),
        with_body("REFUND", "k3", br#"{"kind":"order"}"#),
        LetterFixture { is_corrupt: true, ..build_letter("REFUND", "k4") },
    ]
}

fn read_page(request: RequestBuilder) -> (u16, String) {
    let response = request.send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

fn get_page(warden: &ServerProcess, path: &str) -> String {
    read_page(warden.build_request("GET", path)).1
}

fn list_captures(pattern: &str, page: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(page).map(|captures| captures[1].into()).collect()
}

/// Returns the names of the inputs that are marked as invalid.
fn list_invalid_inputs(page: &str) -> Vec<String> {
    list_captures(r#"name="(\w+)"[^>]* aria-invalid"#, page)
}

#[test]
fn group_names_match_in_part_in_search_fields_and_exactly_in_jobs() {
    let warden = start_server(build_fixtures());
    let list_letter_ids = |path: &str| list_captures(r#"<tr data-key="(\d+)""#, &get_page(&warden, path)).join(",");
    for (group, expected_ids) in [
        ("order", "2,1"),
        ("order_ship", "2"),
        ("other%25order_ship", "2"),
        ("order_*", "1"),
        ("REFUND", "4,3"),
        ("nothing", ""),
    ] {
        assert_eq!(list_letter_ids(&format!("/letters?group={group}")), expected_ids, "{group}");
    }
    assert!(get_page(&warden, "/letters?group=order_ship").contains("NAMESPACE%GROUP"));
    // A bulk action names the groups that the list showed, and never matches in part itself.
    let page = get_page(&warden, "/letters?group=pay");
    assert!(page.contains("group=ORDER_PAY") && !page.contains("NAMESPACE%GROUP"), "{page}");
    assert_eq!(warden.get("letters?group=order")["letters"], json!([]));
    crate::api::assert_error_response(
        warden.build_request("GET", "recovery?group=order_ship"),
        404,
        "`MQ_1%Order_Ship`",
    );

    assert!(get_page(&warden, "/letters/2").contains("订单"));
    assert!(get_page(&warden, "/audit?group=ship").contains("letter 2"));

    let labels = json!({"alertname": "Slow", "cluster": "default", "group": "ext%Payments"});
    warden.post("alertmanager", json!({"alerts": [{"status": "firing", "labels": labels}]}));
    wait_until("the incident", || get_page(&warden, "/incidents?group=PAYM").contains("ext%Payments"));
    assert!(!get_page(&warden, "/incidents?group=SHIP").contains("ext%Payments"));

    let get_search_target = |text: &str| {
        let response = warden.build_request("GET", &format!("/search?q={text}")).send().unwrap();
        response.headers()["location"].to_str().unwrap().trim_start_matches('.').to_owned()
    };
    assert_eq!(get_search_target("order_ship"), "/?search=order_ship#groups");
    let page = get_page(&warden, &get_search_target("order"));
    assert!(page.contains("Groups with “order” in their name.") && page.contains(">ORDER_PAY</a>"), "{page}");
}

#[test]
fn errors_are_shown_beside_their_input_with_the_draft() {
    let warden = start_server(build_fixtures());
    for (path, expected_input, draft) in [
        ("/letters?tag=paid&since=soon", "since", "paid"),
        ("/letters?tag=paid&job=x", "job", "paid"),
        ("/letters?tag=paid&cluster=west", "cluster", "paid"),
        ("/letters?tag=paid&group=%5B", "group", "paid"),
        ("/audit?actor=responder&until=soon", "until", "responder"),
        (
            "/jobs/new?ids=1&transform_mode=field&transform_preview=true&set_field=a&set_type=json&set_value=%7B",
            "set_value",
            "a",
        ),
    ] {
        let (status, page) = read_page(warden.build_request("GET", path));
        assert_eq!((status, list_invalid_inputs(&page)), (400, vec![expected_input.into()]), "{path}");
        assert!(page.contains(&format!(r#"value="{draft}""#)), "{path}");
    }
    for time in ["04:35", "yesterday", "昨天", "2小时"] {
        assert_eq!(read_page(warden.build_request("GET", &format!("/letters?since={time}"))).0, 200, "{time}");
    }

    let review_edit = |body: &str, second_name: &str| {
        let rows = [("name", "tenant"), ("value", "a"), ("name", second_name), ("value", "typed")];
        let fields = [&[("body", body), ("keys", "k1"), ("tag", "paid"), ("step", "review")][..], &rows].concat();
        read_page(warden.build_request("POST", "/letters/1/edit").form(&fields))
    };
    for (name, expected) in
        [("", "has no name"), ("tenant", "is given twice"), ("zone ", "has a space"), ("TAGS", "not a user")]
    {
        let (status, page) = review_edit("{}", name);
        assert_eq!(
            (status, list_captures(r#"name="name" value="([^"]*)"[^>]* aria-invalid"#, &page)),
            (400, vec![name.into()])
        );
        assert!(page.contains(expected) && page.contains(r#"value="typed""#), "{page}");
    }
    let (status, page) = review_edit("", "zone");
    assert_eq!((status, list_invalid_inputs(&page)), (400, vec!["body".into()]));
    let (_, page) = review_edit("{\r\n  \"city\": \"杭州\"，\r\n  \"amount\": 180\r\n}", "zone");
    assert!(page.contains("not valid JSON at line 2, column 15") && page.contains("1<mark>8</mark>0</ins>"), "{page}");

    // Without the script, the error page offers the form again.
    let fields = [("action", "resend"), ("filter", r#"{"ids":[1]}"#), ("rate", "0"), ("reason", "typed")];
    let (status, page) = read_page(warden.build_request("POST", "/jobs").form(&fields));
    assert_eq!((status, list_invalid_inputs(&page)), (400, vec!["rate".into()]));
    assert!(page.contains("typed</textarea>"), "{page}");
}

#[test]
fn chinese_pages_have_no_english_sentence() {
    let store = StoreFixture::new(None).with_letters(build_fixtures()).write_store(|db| {
        // As 0.3.0 stored it.
        let detail = Text::verbatim("job 9, 3 in all");
        audit::insert_entry(
            db,
            &AuditEntry { actor: "former".into(), action: "discard".into(), detail, ..Default::default() },
        )
    });
    let warden = store.start();
    let silence = json!({"matchers": {"group": "ORDER_PAY"}, "ends_at": "2099-01-01T00:00:00Z", "reason": "发布"});
    warden.post("silences", silence);
    warden.post("recovery/pause", json!({"group": "ORDER_PAY", "reason": "发布"}));
    warden.post(
        "jobs",
        json!({"action": "discard", "filter": {"ids": [3], "since": "2026-01-01T00:00:00Z"}, "reason": "测试"}),
    );
    warden.get_bytes("/letters/export?format=csv");
    wait_until("the pause", || get_page(&warden, "/groups/default/ORDER_PAY").contains("paused by admin"));

    let transform = "/jobs/new?ids=1&ids=2&transform_mode=jq&transform_preview=true&transform=";
    #[rustfmt::skip]
    let paths = [
        "/", "/groups/default/ORDER_PAY", "/groups/default/ORDER_PAX", "/letters/1", "/letters/4", "/letters/4/body",
        "/letters/99", "/letters/x", "/letters/1/edit", "/letters/1/deliveries", "/manual", "/jobs", "/jobs/1", "/jobs/9",
        "/incidents?state=all", "/incidents/999", "/silences", "/silences/new?group=a&ends_at=01:00-03:00&reason=a",
        "/on-call", "/report", "/report?since=soon", "/audit?actor=admin", "/audit?action=x", "/nowhere", "/letters?state=x",
        "/letters?reason=x", "/letters?ids=x", "/letters?cursor=x", "/letters?since=1h&until=2h", "/letters?field=..",
        "/letters?where=.a+%3D%3D+'x'", "/letters?where=nope", "/letters?where=.amount", "/letters?where=.body.a%3D1",
        "/letters?where=(", "/jobs/new?action=resend&ids=1", "/jobs/new?action=reopen&state=open", "/jobs/new?action=x",
        &format!("{transform}.topic%3D1"), &format!("{transform}empty"), &format!("{transform}%5B"),
    ];
    let markup = Regex::new(r"(?s)<pre.*?</pre>|<code.*?</code>|<[^>]*>|`[^`<]*`").unwrap();
    let get_chinese_page =
        |path: &str| read_page(warden.build_request("GET", path).header(CHINESE_BROWSER.0, CHINESE_BROWSER.1)).1;
    let mut sentences = Vec::new();
    for path in paths {
        let page = get_chinese_page(path);
        assert!(page.contains(r#"<html lang="zh-CN">"#), "{path}: {page}");
        let found = list_captures(r"([A-Za-z]+,? [a-z]+,? [a-z]+[ -~]*)", &markup.replace_all(&page, "·"));
        sentences.extend(found.into_iter().map(|sentence| format!("{path}: {sentence}")));
    }
    assert_eq!(sentences, [""; 0]);

    let page = get_chinese_page("/audit");
    assert!(
        ["至 2099-01-01 08:00:00", "起始时间=2026-01-01 08:00:00", "job 9, 3 in all"]
            .iter()
            .all(|it| page.contains(it)),
        "{page}"
    );
    let entries = warden.get("audit?action=silence");
    assert_eq!(entries["entries"][0]["detail"], "silence 1, group=ORDER_PAY, until 2099-01-01T00:00:00Z");
    let api_request = warden.build_request("GET", "jobs/9").header(CHINESE_BROWSER.0, CHINESE_BROWSER.1);
    crate::api::assert_error_response(api_request, 404, "job 9 not found");
}

#[test]
fn language_follows_the_browser_until_one_is_set_or_chosen() {
    let mut warden = start_server(Vec::new());
    let get_language = |accepted: &str, cookie: &str| {
        let request = warden.build_request("GET", "/").header("Accept-Language", accepted).header("Cookie", cookie);
        list_captures(r#"<html lang="([^"]*)""#, &read_page(request).1).concat()
    };
    for (accepted, expected) in
        [("zh-CN,zh;q=0.9,en;q=0.8", "zh-CN"), ("en-US,zh", "en"), ("fr,zh;q=0", "en"), (";;", "en")]
    {
        assert_eq!(get_language(accepted, ""), expected, "{accepted}");
    }
    assert_eq!(get_language("zh-CN", "dlq_warden_language=en"), "en");
    warden.write_config(&build_config("language: en"));
    warden.restart();
    let request = warden.build_request("GET", "/").header(CHINESE_BROWSER.0, CHINESE_BROWSER.1);
    assert!(read_page(request).1.contains(r#"<html lang="en">"#));
}
