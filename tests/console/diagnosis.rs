//! The diagnosis on a group's page.

use serde_json::json;
use testbed::{
    ADMIN_TOKEN, Behaviour, Message,
    orders::{Order, reject_new_merchant, send_orders},
    unique_name, wait_until_equal,
};

use crate::console::{
    browser::{Browser, DESKTOP_WIDTH},
    get_shared_cluster,
    layout::LayoutChecker,
    start_server, wait_for_open_letters,
};

#[test]
#[ignore = "needs Java and Chromium"]
fn group_page_leads_with_findings_that_link_to_their_letters() {
    let (cluster, group, topic) = (get_shared_cluster(), unique_name("pay"), unique_name("orders"));
    cluster.create_topic(&topic);
    let consumer = cluster.consumer(&group, &topic).max_retries(0).behaviour(Behaviour::Fail).start();
    let warden = start_server(&format!("{{match: {group}}}"), "");
    let valid_orders = (1000..1160).map(Order::new).filter(|order| order.cause.is_none());
    let valid_bodies = Vec::from_iter(valid_orders.map(|order| order.body).take(70));
    cluster.send_bodies(&Message::new(&topic).tag("paid"), &valid_bodies);
    wait_for_open_letters(&warden, &group, 70);
    consumer.set_behaviour(reject_new_merchant());
    send_orders(cluster, &topic, 200);
    let markup_orders =
        valid_bodies[..30].iter().map(|body| body.replace("CNY", "<b>[value]").replace("USD", "<b>[value]"));
    let bodies =
        markup_orders.zip(&valid_bodies).flat_map(|(faulty, valid)| [faulty.replace("M-10", "X-10"), valid.clone()]);
    cluster.send_bodies(&Message::new(&topic).tag("paid"), &Vec::from_iter(bodies));
    wait_for_open_letters(&warden, &group, 200);
    wait_until_equal("the baseline", json!(130), || warden.get("diagnosis")["baseline_count"].take());

    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    browser.sign_in(&warden.url("/"), ADMIN_TOKEN);
    for (language, expected_texts) in [
        (
            "zh",
            [
                "currency 为 \"RMB\"：占死信的 20%，在消费成功的消息中没有出现。",
                "address 缺失或为 null",
                "请在消费者恢复正常后重发",
            ],
        ),
        (
            "en",
            [
                "currency is \"RMB\" in 20% of dead letters and none of the consumed ones.",
                "currency is \"<b>[value]\" in 15%",
                "That is 35% of dead letters. Resend them once the consumer is healthy.",
            ],
        ),
    ] {
        browser.open_url(&warden.url(&format!("/language?to={language}")));
        browser.open_url(&warden.url(&format!("/groups/default/{group}")));
        expected_texts.iter().for_each(|text| browser.wait_for_text(text));
        checker.check_current_page("diagnosis");
    }
    assert_eq!(browser.evaluate_script("document.querySelector('main > .card').id"), "diagnosis");
    browser.set_viewport_width(DESKTOP_WIDTH);
    browser.click_control("Show letters");
    let read_condition = || browser.evaluate_script("document.querySelector('textarea[name=where]').value");
    wait_until_equal("the list's `where`", json!(r#".body.currency == "RMB""#), read_condition);
    browser.wait_for_text("40 letters");
}
