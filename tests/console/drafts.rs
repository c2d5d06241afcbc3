//! Input survives errors, a change of language and a new sign-in.

use serde_json::{Value, json};
use testbed::{ADMIN_TOKEN, FakeCluster, ServerProcess, wait_until_equal};

use crate::console::{
    BINARY,
    browser::{Browser, ENTER, PHONE_WIDTH},
    wait_for_open_letters,
};

/// Returns the values of the inputs that `selector` matches.
fn list_values(browser: &Browser, selector: &str) -> Value {
    browser.evaluate_script(&format!("[...document.querySelectorAll('main {selector}')].map(input => input.value)"))
}

/// Ends the browser's session on the server, as its expiry would, and leaves the page as it is.
fn end_session(browser: &Browser) {
    let script = "(form => fetch(form.action, {method: 'POST', body: new URLSearchParams(new FormData(form))}))\
        (document.querySelector('[action$=sign-out]')).then(response => response.ok)";
    assert_eq!(browser.evaluate_script(script), true);
}

#[test]
#[ignore = "needs Chromium"]
fn draft_survives_an_error_a_change_of_language_and_a_sign_in() {
    let brokers = FakeCluster::start(1);
    brokers.add_dead_letters(0, "PAY", 2);
    let warden = ServerProcess::start(BINARY, &brokers.server_config());
    wait_for_open_letters(&warden, "PAY", 2);
    let browser = Browser::start(PHONE_WIDTH);
    let save_screenshot = |name: &str| {
        if let Some(directory) = std::env::var_os("SCREENSHOTS") {
            browser.save_screenshot(&std::path::Path::new(&directory).join(format!("draft-{name}.png")));
        }
    };

    browser.sign_in(&warden.url("/letters/1/edit"), ADMIN_TOKEN);
    browser.fill_field("keys", "typed");
    for (name, value) in [("zone", "1"), ("zone", "2")] {
        browser.click_control("Add a property");
        browser.type_keys(&format!("{name}\u{e004}{value}"));
    }
    browser.click_control("Review the changes");
    browser.wait_for_text("`zone` is given twice");
    save_screenshot("property");
    let read_draft = || {
        let values = list_values(&browser, "[name=keys], main [name=name], main [name=value]");
        let typed_values = values.as_array().into_iter().flatten().filter_map(Value::as_str);
        typed_values.filter(|value| ["typed", "zone", "1", "2"].contains(value)).collect::<Vec<_>>().join(" ")
    };
    let wait_for_draft = || wait_until_equal("the draft", "typed zone 1 zone 2".to_owned(), read_draft);
    wait_for_draft();

    browser.click_control("中文");
    browser.wait_for_text("添加属性");
    wait_for_draft();
    end_session(&browser);
    browser.click_element("//button[@value='review']");
    browser.fill_field("token", &format!("{ADMIN_TOKEN}{ENTER}"));
    wait_for_draft();
    browser.click_element("//button[@value='review']");
    browser.wait_for_text("属性 `zone` 重复了");

    // An abandoned edit does not return.
    browser.click_control("取消");
    browser.click_control("编辑后重发");
    browser.wait_for_text("添加属性");
    assert!(!read_draft().contains("zone"));

    let confirmation_url = warden.url("/jobs/new?action=discard&ids=1");
    browser.open_url(&confirmation_url);
    browser.evaluate_script("document.querySelector('[name=reason]').removeAttribute('maxlength')");
    browser.evaluate_script("document.querySelector('[name=reason]').value = '长'.repeat(1001)");
    browser.click_element("//button[@class='danger']");
    let read_error =
        || browser.evaluate_script("document.querySelector('[name=reason][aria-invalid] + .field-error')?.innerText");
    wait_until_equal("the error", json!("`reason` 超过了 1000 个字符"), read_error);
    save_screenshot("reason");
    assert_eq!(browser.evaluate_script("location.href"), confirmation_url);
    assert_eq!(list_values(&browser, "[name=reason]"), json!(["长".repeat(1001)]));
    browser.fill_field("reason", &format!("测试订单{ENTER}"));
    wait_for_open_letters(&warden, "PAY", 1);

    browser.open_url(&warden.url("/audit?group=pa"));
    browser.evaluate_script(
        "Object.assign(document.querySelector('[data-time-picker]'), {value: '2027-01-02T04:35'})\
        .dispatchEvent(new Event('input', {bubbles: true}))",
    );
    assert_eq!(list_values(&browser, "[name=since]"), json!(["2027-01-02 04:35"]));
    save_screenshot("times");

    browser.open_url(&warden.url("/jobs/new?action=discard&ids=2"));
    warden.kill();
    browser.fill_field("reason", &format!("离线{ENTER}"));
    browser.wait_for_text("服务器没有响应。输入的内容已保留");
    assert_eq!(list_values(&browser, "[name=reason]"), json!(["离线"]));
    assert_eq!(json!(browser.take_console_errors()), json!([]));
}
