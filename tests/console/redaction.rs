//! The pages of an operator who sees letters with redaction, and the audit log's filters.

use serde_json::json;
use testbed::{Message, ServerProcess, unique_name, wait_until};

use crate::console::{
    BINARY,
    browser::{Browser, DESKTOP_WIDTH, ENTER},
    get_shared_cluster,
    layout::LayoutChecker,
    wait_for_open_letters,
};

const SUPPORT_TOKEN: &str = "a-support-token-0123456789";

#[test]
#[ignore = "needs Java and Chromium"]
fn redacted_letter_has_no_controls_to_change_it_and_its_view_is_audited_once() {
    let (cluster, group, topic) = (get_shared_cluster(), unique_name("pay"), unique_name("orders"));
    cluster.create_topic(&topic);
    let bodies = [r#"{"name":"收货方","card":"4111 1111 1111 1111","amount":19.90}"#, "<name>收货方</name>"];
    cluster.send_bodies(&Message::dead_letter(&group).origin_topic(&topic).keys("ORDER-{n}"), &bodies);
    let config = format!(
        "{}tokens: {{support: {{role: operator, token: {SUPPORT_TOKEN}}}}}\n\
         groups: [{{match: {group}, redact: {{fields: [name], patterns: [card_number]}}}}, {{match: '*', ignore: true}}]",
        cluster.server_config()
    );
    let warden = ServerProcess::start(BINARY, &config);
    wait_for_open_letters(&warden, &group, 2);

    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    let check_page = |path: &str, name: &str, expected_text: &str| {
        browser.open_url(&warden.url(path));
        browser.wait_for_text(expected_text);
        // The language link in the header repeats the page's own URL.
        let controls =
            "main :is(a[href$='/edit'], a[href$='/record'], a[href*='transform_mode'], [name=transform_mode])";
        assert_eq!(
            browser.evaluate_script(&format!("document.querySelectorAll({}).length", json!(controls))),
            0,
            "{path}"
        );
        assert!(!browser.get_page_text().contains("收货方"), "{path}");
        checker.check_current_page(name);
    };
    browser.sign_in(&warden.url("/"), SUPPORT_TOKEN);
    check_page("/letters?field=card", "redacted-list", "****1111");
    check_page("/jobs/new?action=resend", "redacted-confirm", "A resend carries their real values");
    check_page("/jobs/new?transform_mode=field", "redacted-transform", "Redacted letters cannot be changed");
    check_page("/letters/2", "withheld-letter", "It is not valid JSON");
    check_page("/letters/1?view=hex", "redacted-hex", "Editing requires unredacted access");
    check_page("/letters/1", "redacted-letter", r#""card": "****1111""#);
    let has_refreshed = "performance.getEntriesByType('resource').some(entry => entry.name.endsWith('part=live'))";
    wait_until("a live refresh", || browser.evaluate_script(has_refreshed) == true);
    browser.open_url(&warden.url("/letters/1/edit"));
    browser.wait_for_text("an edit requires `unredacted: true`");
    let entries = warden.get("audit?action=read")["entries"].take();
    let details = Vec::from_iter(entries.as_array().unwrap().iter().map(|entry| &entry["detail"]));
    assert_eq!(details, ["letter 1, redacted", "letter 2, redacted", "field card of a list"]);

    check_page("/audit?action=view", "audit-filtered", "letter 2, redacted");
    browser.fill_field("actor", &format!("nobody{ENTER}"));
    browser.wait_for_text("No entry matches");
    browser.open_url(&warden.url("/language?to=zh"));
    check_page("/audit?actor=support&since=1h", "audit-filtered", "死信 2，已脱敏");
    check_page("/letters/2", "withheld-letter", "消息体不予显示");
}
