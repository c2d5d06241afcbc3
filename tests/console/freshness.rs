//! Open pages stay up to date or say that they are not, and a refresh never substitutes one action for another.

use serde_json::{Value, json};
use testbed::{ADMIN_TOKEN, FakeCluster, ServerProcess, wait_until, wait_until_equal};

use crate::console::{
    BINARY,
    browser::{Browser, DESKTOP_WIDTH, ENTER, PHONE_WIDTH},
    layout::LayoutChecker,
    wait_for_open_letters,
};

const HELD_NOTICE: &str = "This page has changed.";
const STALE_NOTICE: &str = "This page is out of date";

fn start_server_with_letters(letter_count: usize) -> (FakeCluster, ServerProcess) {
    let brokers = FakeCluster::start(1);
    brokers.add_dead_letters(0, "PAY", letter_count);
    let warden = ServerProcess::start(BINARY, &brokers.server_config());
    wait_for_open_letters(&warden, "PAY", letter_count as u64);
    (brokers, warden)
}

/// Waits until the texts of the elements of `selector` are `expected`, and ends each wait for a refresh early.
fn wait_for_texts(browser: &Browser, selector: &str, expected: Value) {
    wait_until_equal(selector, expected, || {
        browser.evaluate_script(&format!(
            "(document.dispatchEvent(new Event('visibilitychange')), \
             [...document.querySelectorAll(`{selector}`)].map(element => element.innerText.trim()))"
        ))
    });
}

fn wait_for_held_notice(browser: &Browser) {
    wait_for_texts(browser, "#held-update:not([hidden]) button", json!(["Show the changes"]));
}

#[test]
#[ignore = "needs Chromium"]
fn lists_follow_their_letters_and_a_page_without_updates_says_so() {
    let (brokers, mut warden) = start_server_with_letters(3);
    let browser = &Browser::start(DESKTOP_WIDTH);
    let run_job = |action, ids: Value| warden.post("jobs", json!({"action": action, "filter": {"ids": ids}}));

    browser.sign_in(&warden.url("/groups/default/PAY"), ADMIN_TOKEN);
    brokers.add_dead_letters(0, "PAY", 2);
    let counts = "#state .stats > :first-child b, #matching-count";
    wait_for_texts(browser, counts, json!(["5", "5 letters in this list"]));

    // While a row is selected, the rows keep their positions, and only their states change.
    browser.click_control("Letter 4");
    run_job("discard", json!([5]));
    wait_for_texts(browser, "#letter-rows td .badge", json!(["Discarded", "Open", "Open", "Open", "Open"]));
    wait_for_held_notice(browser);
    browser.click_control("Show the changes");
    wait_for_texts(browser, ".row-title", json!(["order-3", "order-2", "order-1", "order-0"]));
    wait_for_texts(browser, "tr:has(td :checked) .row-title", json!(["order-3"]));

    browser.open_url(&warden.url("/letters?contains=order-0"));
    browser.wait_for_text("These are the matches at");
    run_job("discard", json!([1]));
    wait_for_texts(browser, "#letter-rows td .badge", json!(["Discarded"]));

    warden.write_config(&format!("{}groups: [{{match: LEDGER, critical: true}}]\n", brokers.server_config()));
    warden.restart();
    browser.open_url(&warden.url("/manual"));
    brokers.add_dead_letters(0, "LEDGER", 1);
    wait_for_texts(browser, "#letter-rows td .badge", json!(["Manual"]));

    // A server that hangs refuses no connection.
    browser.open_url(&warden.url("/"));
    warden.suspend();
    browser.wait_for_text(STALE_NOTICE);
    warden.resume();
    wait_until("the end of the notice", || !browser.get_page_text().contains(STALE_NOTICE));

    // Signs out as another tab would.
    browser.evaluate_script(
        "fetch('sign-out', {method: 'POST', body: new URLSearchParams(new FormData(document.querySelector('.account form')))})",
    );
    wait_for_texts(browser, "#sign-in h1", json!(["Sign in"]));
    assert_eq!(json!(browser.take_console_errors()), json!([]));
}

#[test]
#[ignore = "needs Chromium"]
fn new_incident_does_not_take_the_position_of_an_acknowledge_button() {
    let (_brokers, warden) = start_server_with_letters(1);
    let fire_alert = |name: &str| {
        let alert = json!({"status": "firing", "labels": {"alertname": name}, "startsAt": "2026-01-01T00:00:00Z"});
        warden.post("alertmanager", json!({"alerts": [alert]}));
        wait_until_equal("the newest incident", json!(name), || {
            warden.get("incidents")["incidents"][0]["alertname"].clone()
        });
    };
    fire_alert("First");
    let checker = LayoutChecker(Browser::start(PHONE_WIDTH));
    let browser = &checker.0;
    browser.sign_in(&warden.url("/"), ADMIN_TOKEN);
    let describe_top_button = || {
        browser.evaluate_script(
            "(button => [button.form.getAttribute('action'), button.getBoundingClientRect().top])\
             (document.querySelector('.incident button'))",
        )
    };
    let aimed_button = describe_top_button();
    assert_eq!(aimed_button[0], "./incidents/1/ack");

    // Without input for a minute the update would be applied, however slow this test is.
    browser.evaluate_script("setInterval(() => dispatchEvent(new Event('pointermove')), 500)");
    fire_alert("Second");
    wait_for_held_notice(browser);
    assert_eq!(describe_top_button(), aimed_button);
    checker.check_current_page("held-update");
    browser.click_control("Show the changes");
    wait_for_texts(browser, ".incident strong", json!(["Second", "First"]));
    assert!(!browser.get_page_text().contains(HELD_NOTICE));

    browser.click_control("Silence");
    browser.fill_field("starts_at", "2099-01-09 01:00");
    checker.check_current_page("silence-form");
    browser.fill_field("reason", &format!("upgrade{ENTER}"));
    browser.wait_for_text("Add this silence?");
    checker.check_current_page("silence-preview");
    browser.click_element("//main//form[@method='post']//button");
    browser.wait_for_text("Cancel it");
    checker.check_current_page("silence-planned");
}
