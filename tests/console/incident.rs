//! An incident of orders that look alike, handled only by clicking, and judged by the Spring consumer's own log.

use serde_json::json;
use testbed::{
    ADMIN_TOKEN, MockWebhook,
    orders::{self, Cause, NEW_MERCHANT, Order},
    wait_until_equal,
};

use crate::console::{
    browser::{Browser, DESKTOP_WIDTH, ENTER},
    get_shared_cluster,
    layout::LayoutChecker,
    start_server, wait_for_open_letters,
};

const GROUP: &str = "ORDER_PAY";
const TOPIC: &str = "paid-orders";

/// Opens the letters of the finding that mentions `text`, and waits for their count.
fn open_finding(browser: &Browser, text: &str, expected_count: usize) {
    browser.click_element(&format!("//li[@class='finding'][.//code[contains(., '{text}')]]//a"));
    browser.wait_for_text(&format!("{expected_count} letters in this list"));
}

/// Returns the key and the body with which the consumer must process `order`, or `None` if it is to be discarded.
fn build_expected_delivery(order: Order) -> Option<(String, String)> {
    (order.cause != Some(Cause::MissingAddress)).then(|| (order.key, order.body.replace("RMB", "CNY")))
}

#[test]
#[ignore = "needs Java and Chromium"]
fn three_causes_lead_from_the_alert_to_zero_backlog() {
    let (cluster, webhook) = (get_shared_cluster(), MockWebhook::start());
    cluster.create_topic(TOPIC);
    let consumer = cluster.consumer(GROUP, TOPIC).spring().max_retries(0);
    let consumer = consumer.behaviour(orders::reject_new_merchant()).start();
    let settings = format!(
        "external_url: {{url}}\nchannels: {{chat: {{type: webhook, url: '{}'}}}}\n\
        defaults: {{resolve_after: 1s, alerts: {{backlog_warning: {{for: 1s}}}}}}",
        webhook.url("/")
    );
    let warden = start_server(&format!("{{match: {GROUP}}}"), &settings);
    warden.wait_for_backlog(GROUP, 0);
    let orders = orders::send_orders(cluster, TOPIC, 2000);
    wait_for_open_letters(&warden, GROUP, 1000);
    let notification = webhook.wait_for_alert("firing", &[("group", GROUP)]);

    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    browser.open_url(notification["generatorURL"].as_str().unwrap());
    browser.fill_field("token", &format!("{ADMIN_TOKEN}{ENTER}"));
    for (expected_finding, other_language) in
        [("in 40% of dead letters and none of the consumed ones", "中文"), ("占死信的 40%", "English")]
    {
        browser.wait_for_text(expected_finding);
        assert_eq!(browser.evaluate_script("document.querySelectorAll('.finding').length"), 3);
        checker.check_current_page("diagnosis");
        browser.set_viewport_width(DESKTOP_WIDTH);
        browser.click_control(other_language);
    }
    browser.click_control("Acknowledge");
    browser.wait_for_text("Acknowledged by admin");

    open_finding(browser, "RMB", 400);
    browser.click_control("Transform all…");
    browser.fill_field("set_field", "currency");
    browser.fill_field("set_value", "CNY");
    browser.click_control("Preview the changes");
    browser.wait_for_text(r#".body.currency: "CNY""#);
    assert_eq!(consumer.delivery_count(), orders.len(), "the preview sent a message");
    browser.click_control("Resend 400 letters");
    browser.wait_for_text("All recovered");

    consumer.set_behaviour(orders::accept_new_merchant());
    browser.click_control("Back to the group");
    open_finding(browser, NEW_MERCHANT, 360);
    browser.click_control("Resend all…");
    browser.click_control("Resend 360 letters");
    browser.wait_for_text("All recovered");

    browser.click_control("Back to the group");
    open_finding(browser, "address", 240);
    browser.click_control("Discard all…");
    browser.wait_for_text("Discard 240 letters?");
    browser.fill_field("reason", &format!("No address; refunded{ENTER}"));
    browser.click_control("Back to the group");
    wait_until_equal("the backlog on the page", json!("0"), || {
        browser.evaluate_script("document.querySelector('#state .stats b').innerText")
    });
    webhook.wait_for_alert("resolved", &[("group", GROUP)]);

    // Each order was processed once, with every byte as produced except its currency, and no copy failed.
    let deliveries = consumer.deliveries().into_iter();
    let (processed, failed): (Vec<_>, Vec<_>) = deliveries.partition(|delivery| delivery.succeeded);
    let mut actual = Vec::from_iter(processed.into_iter().map(|it| (it.keys, String::from_utf8(it.body).unwrap())));
    let mut expected = Vec::from_iter(orders.into_iter().filter_map(build_expected_delivery));
    actual.sort();
    expected.sort();
    assert_eq!((actual.len(), failed.len()), (1760, 1000));
    actual.iter().zip(&expected).for_each(|(actual, expected)| assert_eq!(actual, expected));
    assert_eq!(json!(browser.take_console_errors()), json!([]));
}
