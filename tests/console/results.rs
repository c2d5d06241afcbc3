//! The results of jobs and edits with a real consumer, and lists on a phone while letters arrive and a broker is down.

use std::{
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use testbed::{
    ADMIN_TOKEN, Behaviour, FakeCluster, Fault, Message, ServerProcess, unique_name, wait_until, wait_until_equal,
};

use crate::console::{
    BINARY,
    browser::{Browser, DESKTOP_WIDTH, ENTER, PHONE_WIDTH},
    get_shared_cluster,
    layout::LayoutChecker,
    start_server, wait_for_open_letters,
};

const ARRIVAL_INTERVAL: Duration = Duration::from_millis(500);

fn list_texts(browser: &Browser, selector: &str) -> Value {
    browser.evaluate_script(&format!("[...document.querySelectorAll('{selector}')].map(it => it.innerText.trim())"))
}

fn wait_for_texts(browser: &Browser, selector: &str, expected: &[&str]) {
    wait_until_equal(selector, json!(expected), || list_texts(browser, selector));
}

#[test]
#[ignore = "needs Java and Chromium"]
fn failed_job_and_edits_read_as_what_they_are() {
    let (cluster, group, topic) = (get_shared_cluster(), unique_name("pay"), unique_name("orders"));
    cluster.create_topic(&topic);
    let consumer = cluster.consumer(&group, &topic).tags("paid").max_retries(0).behaviour(Behaviour::Fail).start();
    let warden = start_server(&format!("{{match: {group}}}"), "");
    let message = Message::dead_letter(&group).origin_topic(&topic).tag("paid").keys("ORDER-{n}");
    cluster.send_many(&message.body(r#"{"amount":199900,"currency":"CNY"}"#), 1..5);
    wait_for_open_letters(&warden, &group, 4);
    warden.post("jobs", json!({"action": "resend", "filter": {"ids": [1, 2, 3]}}));

    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    browser.sign_in(&warden.url("/jobs/1"), ADMIN_TOKEN);
    wait_for_texts(browser, "h1 .badge, .outcome-row strong", &["None recovered", "3 failed again"]);
    let bar = "[...document.querySelectorAll('.outcome-bar rect')].map(it => it.getAttribute('class'))";
    assert_eq!(browser.evaluate_script(bar), json!(["is-returned"]));
    checker.check_current_page("job-failed");
    browser.click_control("Show them");
    browser.wait_for_text("3 letters in this list");
    assert_eq!(warden.get("letters?job=1&outcome=recovered")["letters"], json!([]));

    // The group does not subscribe to the new tag, and no broker accepts properties of more than 32 KiB.
    let response =
        warden.build_request("POST", "letters/2/resend").json(&json!({"tag": "typo", "to": "topic"})).send().unwrap();
    assert!(response.text().unwrap().contains("the edit sets a tag to which the group does not subscribe"));
    warden.post("letters/2/resend", json!({"properties": {"note": "x".repeat(33_000)}}));
    browser.open_url(&warden.url("/letters/2"));
    for text in ["The broker refused the edited copy", "Correct the edit, or resend the original."] {
        browser.wait_for_text(text);
    }
    browser.open_url(&warden.url("/manual"));
    for text in [
        "3 letters of these groups will not be resent automatically",
        "The broker did not accept the edited copy",
        "Next step:",
    ] {
        browser.wait_for_text(text);
    }
    checker.check_current_page("manual-steps");

    // The open page learns of the edit by its refresh.
    consumer.set_behaviour(Behaviour::Succeed);
    browser.open_url(&warden.url("/letters/1"));
    warden.post("letters/1/resend", json!({"body": r#"{"amount":1999,"currency":"CNY"}"#, "keys": ["FIXED-1"]}));
    for text in ["The group consumed the edited copy", "Body as resent", "Original body", "Keys, as resent"] {
        browser.wait_for_text(text);
    }
    wait_for_texts(browser, "#history del, #history ins", &[r#""amount": 199900,"#, r#""amount": 1999,"#]);
    assert!(list_texts(browser, "#edited-body pre")[0].as_str().unwrap().contains("1999,"));
    checker.check_current_page("letter-edited");
    browser.open_url(&warden.url("/search?q=FIXED-1"));
    wait_for_texts(browser, "h1 > span", &["FIXED-1", "Recovered"]);

    warden.post("jobs", json!({"action": "resend", "filter": {"ids": [4]}}));
    browser.open_url(&warden.url("/language?to=zh&back=jobs"));
    wait_for_texts(browser, ".job-list .badge", &["全部恢复", "全部未恢复"]);
    browser.wait_for_text("3 条再次失败");
    checker.check_current_page("jobs-outcomes");
}

/// Returns whether the top of the first element of `selector` is in the viewport.
fn is_in_view(browser: &Browser, selector: &str) -> bool {
    let top = format!("document.querySelector('{selector}').getBoundingClientRect().top");
    browser.evaluate_script(&format!("{top} >= 0 && {top} < innerHeight - 20")) == true
}

/// Selects a letter on each of two pages of `group`, then exports, discards and reopens them.
fn check_selection_across_pages(checker: &LayoutChecker, warden: &ServerProcess, group: &str) {
    let browser = &checker.0;
    let list_ids = |state: &str| {
        let letters = warden.get(&format!("letters?group={group}&state={state}"))["letters"].take();
        Vec::from_iter(letters.as_array().unwrap().iter().map(|letter| letter["id"].as_i64().unwrap()))
    };
    let open_ids = list_ids("open");
    let selected_ids = [open_ids[0], open_ids[25]];
    let wait_for_selection = |expected: &[&str]| wait_for_texts(browser, ".for-selected output", expected);
    let select_letter = |id: i64| {
        wait_until("the script", || browser.evaluate_script("document.querySelector('output').value != ''") == true);
        browser.click_control(&format!("Letter {id}"));
    };
    select_letter(selected_ids[0]);
    browser.click_control("Older");
    wait_for_selection(&["1", "1"]);
    select_letter(selected_ids[1]);
    browser.click_control("Newer");
    wait_until_equal("the selected row", json!([selected_ids[0].to_string()]), || {
        browser.evaluate_script("[...document.querySelectorAll('td :checked')].map(it => it.value)")
    });
    wait_for_selection(&["2", "1"]);
    checker.check_current_page("selection");

    let export_query = browser.evaluate_script(
        "(button => new URLSearchParams(new FormData(button.form, button)).toString())\
         (document.querySelector('[formaction$=\"letters/export\"][value=jsonl]'))",
    );
    let export = warden.get_bytes(&format!("/letters/export?{}", export_query.as_str().unwrap()));
    let parse_id = |line| serde_json::from_str::<Value>(line).unwrap()["id"].as_i64().unwrap();
    assert_eq!(Vec::from_iter(str::from_utf8(&export).unwrap().lines().map(parse_id)), selected_ids);

    browser.click_control("Discard…");
    browser.wait_for_text("Discard 2 letters?");
    browser.fill_field("reason", &format!("Test orders{ENTER}"));
    browser.wait_for_text("2 discarded");
    assert_eq!(list_ids("discarded"), selected_ids);

    browser.open_url(&warden.url(&format!("/letters?group={group}")));
    select_letter(selected_ids[0]);
    browser.click_control("Reopen");
    browser.click_control("Reopen 1 letter");
    browser.wait_for_text("1 reopened");
    assert_eq!(list_ids("discarded"), selected_ids[1..]);
}

#[test]
#[ignore = "needs Java and Chromium"]
fn lists_work_on_a_phone_with_arrivals_two_clusters_an_unreadable_broker_and_no_consumer() {
    let (cluster, group, topic) = (get_shared_cluster(), unique_name("pay"), unique_name("orders"));
    cluster.create_topic(&topic);
    cluster.create_group(&group);
    let message = Message::dead_letter(&group).origin_topic(&topic).keys("ORDER-{n}");
    let tags = ["paid", "refunded", "shipped", "created", "cancelled", "closed", "expired", "disputed"];
    for (index, tag) in tags.into_iter().enumerate() {
        cluster.send_many(&message.clone().tag(tag), 10 * index..9 * index + 8);
    }
    let east = FakeCluster::start(2);
    east.add_dead_letters(1, "east-sms", 7);
    let config = format!(
        "{}  - {{name: east, namesrv: '{}'}}\ntimezone: Asia/Shanghai\n\
         groups: [{{match: {group}, recovery: {{delays: [1h]}}}}, {{match: 'east-*'}}, {{match: '*', ignore: true}}]",
        cluster.server_config(),
        east.namesrv()
    );
    let warden = ServerProcess::start(BINARY, &config);
    wait_for_open_letters(&warden, &group, 36);
    wait_for_open_letters(&warden, "east-sms", 7);
    east.set_fault(1, Some(Fault::Disconnect));

    thread::scope(|scope| {
        // Dropping the sender stops the arrivals, also after a panic.
        let (_stop_sender, stop_receiver) = channel::<()>();
        let east = &east;
        scope.spawn(move || {
            while stop_receiver.recv_timeout(ARRIVAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                east.add_dead_letters(0, "east-orders", 1);
            }
        });
        let checker = LayoutChecker(Browser::start(PHONE_WIDTH));
        let browser = &checker.0;
        browser.sign_in(&warden.url("/"), ADMIN_TOKEN);
        browser.wait_for_text("Some dead letters cannot be read");
        browser.fill_field("search", &format!("{group}{ENTER}"));
        browser.wait_for_text("Groups with");
        wait_until("the matching group in view", || is_in_view(browser, "#rows .row-title"));

        browser.open_url(&warden.url(&format!("/groups/default/{group}#letters")));
        browser.click_control("More tags");
        browser.click_element("//*[@id='value-counts']//a[@title='disputed']");
        browser.wait_for_text("1 letter in this list");
        wait_for_texts(browser, "td .mobile-only .chip", &["disputed"]);
        wait_until("the breakdowns and the row in view", || {
            is_in_view(browser, "#value-counts") && is_in_view(browser, "#letter-rows .row-title")
        });
        browser.open_url(&warden.url(&format!("/groups/default/{group}")));
        check_selection_across_pages(&checker, &warden, &group);

        // With no consumer, the copies are sent and stay unconsumed.
        let job = warden.post("jobs", json!({"action": "resend", "filter": {"group": group, "tag": "paid"}}));
        browser.open_url(&warden.url(&format!("/jobs/{}", job["id"])));
        browser.wait_for_text("Sent, not confirmed");
        browser.wait_for_text("The consumer is offline or stuck.");
        checker.check_current_page("disturbed-job");
        for (name, path, expected_text) in [
            ("overview", "/", "with no resend due"),
            ("manual", "/manual", "Some brokers cannot be read"),
            ("letters", "/letters", "east-orders"),
            ("group", "/groups/east/east-sms", "may be too low"),
            ("confirm", &format!("/jobs/new?group={group}"), "No consumer is online"),
        ] {
            browser.open_url(&warden.url(path));
            browser.wait_for_text(expected_text);
            checker.check_current_page(&format!("disturbed-{name}"));
        }

        // On a phone, this button is below the whole list.
        browser.open_url(&warden.url(&format!("/groups/default/{group}")));
        browser.click_control("Pause recovery");
        wait_for_texts(browser, "#recovery .badge", &["Paused"]);
        wait_until("the result in view", || is_in_view(browser, "#recovery .badge"));
    });
}
