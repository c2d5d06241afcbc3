//! The form that gives a resend its transform.

use testbed::{ADMIN_TOKEN, Message, unique_name};

use crate::console::{
    browser::{Browser, DESKTOP_WIDTH, ENTER},
    get_shared_cluster,
    layout::LayoutChecker,
    start_server, wait_for_open_letters,
};

const ORDER: &str = r#"{"id":9007199254740993, "price":19.90, "currency":"RMB"}"#;

#[test]
#[ignore = "needs Java and Chromium"]
fn field_is_set_after_a_preview_and_a_draft_survives_errors() {
    let (cluster, group, topic) = (get_shared_cluster(), unique_name("pay"), unique_name("orders"));
    cluster.create_topic(&topic);
    let consumer = cluster.consumer(&group, &topic).start();
    let dead_letter = Message::dead_letter(&group).origin_topic(&topic);
    cluster.send_bodies(&dead_letter, &[ORDER, ORDER, "<b>not JSON</b>", ORDER]);
    let warden = start_server(&format!("{{match: {group}}}"), "");
    wait_for_open_letters(&warden, &group, 4);

    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    let get_value = |name: &str| browser.evaluate_script(&format!("document.querySelector('[name={name}]').value"));
    browser.sign_in(&warden.url("/jobs/new?action=resend&ids=1&ids=2&ids=3"), ADMIN_TOKEN);
    browser.click_control("Change them first…");
    browser.fill_field("set_field", "address..zip");
    browser.fill_field("set_value", &format!("310000{ENTER}"));
    browser.wait_for_text("The field is not a path");
    assert_eq!([get_value("set_field"), get_value("set_value")], ["address..zip", "310000"]);
    checker.check_current_page("transform-field");
    browser.fill_field("set_field", "address.邮编");
    browser.click_control("Preview the changes");
    browser.wait_for_text(r#".body.address: {"邮编":"310000"}"#);

    browser.click_control("Edit the change");
    browser.click_control("jq");
    browser.wait_for_text("jq expression");
    assert_eq!(get_value("transform"), r#".body.address //= {} | .body.address."邮编" = "310000""#);
    browser.fill_field("transform", ".body.currency = 'CNY'");
    browser.click_control("Preview the changes");
    browser.wait_for_text("syntax error at line 1, column 18");
    assert_eq!(get_value("transform"), ".body.currency = 'CNY'");
    checker.check_current_page("transform-jq");

    browser.fill_field("transform", ".body.currency =\n\"CNY\"");
    browser.click_control("Preview the changes");
    browser.wait_for_text("The change fails on 1 letter");
    browser.wait_for_text("<b>not JSON</b>");
    checker.check_current_page("transform-preview");
    let preview_url = browser.evaluate_script("location.href");
    browser.open_url(&warden.url("/language?to=zh"));
    browser.open_url(preview_url.as_str().unwrap());
    checker.check_current_page("transform-preview");
    assert_eq!(consumer.delivery_count(), 0);

    browser.click_control("重发 2 条死信");
    browser.wait_for_text("1 条死信修改失败，未重发");
    checker.check_current_page("transform-job");
    let bodies: Vec<_> = consumer.wait_for_deliveries(2).into_iter().map(|delivery| delivery.body).collect();
    assert_eq!(bodies, [ORDER.replace("RMB", "CNY").as_bytes(); 2]);
    assert_eq!(warden.get("jobs/1")["transform"], ".body.currency =\n\"CNY\"");
}
