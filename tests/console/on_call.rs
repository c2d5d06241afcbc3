//! The on-call page.

use testbed::{ADMIN_TOKEN, ServerProcess, allocate_port, wait_until_equal};

use crate::console::{
    BINARY, VIEWER_TOKEN,
    browser::{Browser, DESKTOP_WIDTH},
    layout::LayoutChecker,
};

const USERS: &str = "
timezone: Asia/Shanghai
users: {主值班: {phone: 13800000000}, '<b>secondary</b>': {phone: 13800000001}, tertiary: {phone: 13800000002}}
schedules:
  payments: {users: [主值班, '<b>secondary</b>'], shift: 36500d, start: 2020-01-06 10:00}
";

#[test]
#[ignore = "needs Chromium"]
fn operator_takes_a_shift_and_gives_it_back() {
    let cluster = format!("clusters: [{{namesrv: '127.0.0.1:{}'}}]", allocate_port());
    let warden = ServerProcess::start(
        BINARY,
        &format!("{cluster}{USERS}tokens: {{reader: {{role: viewer, token: {VIEWER_TOKEN}}}}}"),
    );
    let get_current_user = || warden.get("on-call")["schedules"][0]["shifts"][0]["user"].clone();
    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    browser.sign_in(&warden.url("/on-call"), ADMIN_TOKEN);
    browser.wait_for_text("<b>secondary</b>");
    browser.evaluate_script("document.querySelector('[name=user]').value = 'tertiary'");
    browser.fill_field("ends_at", "12h");
    browser.click_control("Add the override");
    browser.wait_for_text("Added by admin");
    assert_eq!(get_current_user(), "tertiary");
    checker.check_current_page("on-call");

    browser.open_url(&warden.url("/language?to=zh&back=on-call"));
    browser.wait_for_text("当前值班");
    checker.check_current_page("on-call");
    browser.click_control("撤销替班");
    wait_until_equal("the user on call", "主值班".into(), get_current_user);
}
