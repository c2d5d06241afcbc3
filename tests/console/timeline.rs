//! The page of one incident.

use serde_json::json;
use testbed::{ADMIN_TOKEN, MockWebhook, ServerProcess, allocate_port, wait_until_some};

use crate::console::{
    BINARY,
    browser::{Browser, DESKTOP_WIDTH},
    layout::LayoutChecker,
};

#[test]
#[ignore = "needs Chromium"]
fn acknowledgement_is_undone_and_a_note_is_added() {
    let webhook = MockWebhook::start();
    let (port, url) = (allocate_port(), webhook.url("/"));
    let config = format!(
        "clusters: [{{namesrv: '127.0.0.1:{port}'}}]
defaults: {{alerts: {{blind: off}}}}
channels: {{chat: {{type: webhook, url: '{url}'}}, lead: {{type: webhook, phone: true, url: '{url}'}}}}
escalations: {{default: {{critical: [{{to: [chat]}}, {{after: 1h, to: [lead]}}]}}}}"
    );
    let warden = ServerProcess::start(BINARY, &config);
    let labels = json!({"alertname": "Lag", "group": "ORDER_PAY", "severity": "critical"});
    warden.post("alertmanager", json!({"alerts": [{"status": "firing", "labels": labels}]}));
    wait_until_some("the incident", || warden.get("incidents")["incidents"][0]["id"].as_i64());

    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    browser.sign_in(&warden.url("/incidents"), ADMIN_TOKEN);
    browser.wait_for_text("Critical alert to lead");
    checker.check_current_page("incidents-next");
    browser.set_viewport_width(DESKTOP_WIDTH);
    browser.click_control("Lag");
    browser.wait_for_text("Who is notified next");
    browser.click_control("Acknowledge");
    browser.wait_for_text("The acknowledgement holds notifications until");
    checker.check_current_page("incident-acknowledged");
    browser.set_viewport_width(DESKTOP_WIDTH);
    browser.click_control("Undo acknowledgement");
    browser.wait_for_text("admin undid the acknowledgement");
    browser.fill_field("note", &format!("See https://example.com/{}", "a".repeat(80)));
    browser.click_control("Add the note");
    browser.wait_for_text("admin added a note");
    browser.click_control("中文");
    browser.wait_for_text("admin 添加了备注");
    checker.check_current_page("incident-undone");
}
