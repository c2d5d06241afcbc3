//! End-to-end operator workflows in a browser, from a notification to a recovered letter.

use serde_json::json;
use testbed::{ADMIN_TOKEN, Behaviour, Consumer, Message, MockWebhook, unique_name, wait_until, wait_until_equal};

use crate::console::{
    VIEWER_TOKEN,
    browser::{Browser, DESKTOP_WIDTH, ENTER, PHONE_WIDTH},
    get_shared_cluster, start_server, wait_for_open_letters,
};

/// Starts a consumer without retries in a new group, and returns the group, the topic and the consumer.
fn start_consumer(behaviour: Behaviour) -> (String, String, Consumer) {
    let (group, topic) = (unique_name("pay"), unique_name("orders"));
    get_shared_cluster().create_topic(&topic);
    let consumer = get_shared_cluster().consumer(&group, &topic).max_retries(0).behaviour(behaviour).start();
    (group, topic, consumer)
}

#[test]
#[ignore = "needs Java and Chromium"]
fn notification_link_leads_to_recovery_on_a_phone_behind_a_path_prefix() {
    const ORDER: &str = r#"{"order":202701021504050000001,"amount":-1.10,"city":"杭州"}"#;
    const NOTE: &str = "\nfirst\r\nsecond\rthird\n";
    let ((group, topic, consumer), webhook) = (start_consumer(Behaviour::Fail), MockWebhook::start());
    let settings =
        format!("external_url: {{url}}/ops/dlq\nchannels: {{chat: {{type: webhook, url: '{}'}}}}", webhook.url("/"));
    let warden = start_server(&format!("{{match: {group}, critical: true}}"), &settings);
    get_shared_cluster().send(&Message::new(&topic).keys("order-1").property("tenant", "a").body(ORDER));
    let note_id = get_shared_cluster()
        .send(&Message::new(&topic).keys("order-2").tag("note").property("a", "1").property("b", "2").body(NOTE));
    let notification = webhook.wait_for_alert("firing", &[("group", &group)]);
    wait_until_equal("archived letters", json!(2), || warden.get("groups")["groups"][0]["manual"].clone());
    consumer.set_behaviour(Behaviour::Succeed);

    let browser = Browser::start(PHONE_WIDTH);
    browser.open_url(notification["generatorURL"].as_str().unwrap());
    browser.fill_field("token", &format!("not-the-token{ENTER}"));
    browser.wait_for_text("does not know that token");
    browser.fill_field("token", &format!("{ADMIN_TOKEN}{ENTER}"));
    browser.click_control("Acknowledge");
    browser.wait_for_text("Acknowledged by admin");
    assert_eq!(browser.evaluate_script("location.href"), notification["generatorURL"]);
    assert_eq!(warden.get("incidents")["incidents"][0]["acknowledged"]["by"], "admin");

    browser.type_keys(&format!("/order-1{ENTER}"));
    browser.wait_for_text(r#""order": 202701021504050000001,"#);
    browser.click_control("Edit and resend");
    browser.wait_for_text("Only the copy changes");
    let shown = browser.evaluate_script("document.querySelector('textarea').value");
    browser.fill_field("body", &shown.as_str().unwrap().replace("-1.10", "1.10"));
    browser.click_control("Review the changes");
    browser.wait_for_text("Reaches only this group");
    let changed =
        browser.evaluate_script("[...document.querySelectorAll('del, ins')].map(line => line.innerText.trim())");
    assert_eq!(changed, json!([r#""amount": -1.10,"#, r#""amount": 1.10,"#]));
    assert_eq!(consumer.successful_deliveries().len(), 0);
    browser.click_control("Resend this copy");
    browser.wait_for_text("The group consumed the edited copy");
    browser.wait_for_text("New body");

    browser.fill_field("q", &format!("{note_id}{ENTER}"));
    browser.wait_for_text("third");
    browser.click_control("Edit and resend");
    browser.fill_field("keys", "order-2 checked");
    browser.fill_field("value", "");
    browser.click_control("Review the changes");
    browser.click_control("Resend this copy");
    browser.wait_for_text("The group consumed the edited copy");

    let [order, note] = &consumer.successful_deliveries()[..] else { panic!("{:?}", consumer.successful_deliveries()) };
    assert_eq!((&order.body[..], &*order.properties["tenant"]), (ORDER.replace("-1.10", "1.10").as_bytes(), "a"));
    assert_eq!((&note.body[..], &*note.keys, note.tag.as_deref()), (NOTE.as_bytes(), "order-2 checked", Some("note")));
    assert_eq!((note.properties.get("a"), &*note.properties["b"]), (None, "2"));
    warden.wait_for_backlog(&group, 0);
    assert!(browser.evaluate_script("location.pathname").as_str().unwrap().starts_with("/ops/dlq/letters/"));
    assert_eq!(json!(browser.take_console_errors()), json!([]));
}

#[test]
#[ignore = "needs Java and Chromium"]
fn last_edit_is_kept_until_the_original_is_chosen_and_a_recovered_letter_is_reopened() {
    let (group, topic, consumer) = start_consumer(Behaviour::Fail);
    let warden = start_server(&format!("{{match: {group}}}"), "");
    get_shared_cluster().send(&Message::new(&topic).body("199900"));
    wait_for_open_letters(&warden, &group, 1);
    warden.post("letters/1/resend", json!({"body": "1999"}));
    wait_until_equal("the letter's state", json!("manual"), || warden.get("letters/1")["state"].take());
    consumer.set_behaviour(Behaviour::Succeed);

    let browser = Browser::start(DESKTOP_WIDTH);
    browser.sign_in(&warden.url("/letters/1"), ADMIN_TOKEN);
    browser.wait_for_text("a resend carries the last edit");
    browser.wait_for_text("The consumer sees reconsumeTimes 0, and gets at most 1 attempt.");
    browser.click_control("Edit and resend");
    browser.wait_for_text("The form starts from the last edit.");
    assert_eq!(browser.evaluate_script("document.querySelector('textarea').value"), "1999");

    browser.open_url(&warden.url("/jobs/new?action=resend&ids=1"));
    browser.wait_for_text("Edited letters: 1. They are sent with their last edit.");
    browser.click_control("Send the original instead");
    browser.wait_for_text("They are sent without their edit");
    browser.click_control("Resend 1 letter");
    wait_until_equal("the letter's state", json!("recovered"), || warden.get("letters/1")["state"].take());
    assert_eq!(consumer.successful_deliveries()[0].body, b"199900");

    browser.open_url(&warden.url("/letters/1"));
    browser.click_control("Reopen");
    wait_for_open_letters(&warden, &group, 1);
}

#[test]
#[ignore = "needs Java and Chromium"]
fn bulk_resend_is_cancelled_midway_and_selected_letters_are_discarded() {
    const LETTER_COUNT: u64 = 1000;
    let (group, topic, consumer) = start_consumer(Behaviour::Succeed);
    get_shared_cluster()
        .send_many(&Message::dead_letter(&group).origin_topic(&topic).keys("k{n}"), 0..LETTER_COUNT as usize);
    let warden = start_server(&format!("{{match: {group}}}"), "");
    wait_for_open_letters(&warden, &group, LETTER_COUNT);

    let browser = Browser::start(DESKTOP_WIDTH);
    browser.sign_in(&warden.url("/"), ADMIN_TOKEN);
    browser.click_control(&group);
    browser.click_control("Resend all…");
    browser.wait_for_text("Resend 1,000 letters?");
    browser.wait_for_text("Reaches only this group");
    browser.fill_field("rate", "5");
    browser.click_control("Resend 1,000 letters");
    browser.wait_for_text("Running");
    wait_until("the first outcomes", || {
        browser.evaluate_script("!!document.querySelector('.outcome-row .is-recovered')") == true
    });
    browser.click_control("Cancel the job");
    browser.wait_for_text("admin cancelled this job");
    wait_until_equal("letters in flight", json!([]), || warden.get("letters?state=resending")["letters"].take());
    let resent = warden.get("jobs/1")["resends"]["recovered"].as_u64().unwrap();
    assert!(resent < LETTER_COUNT && consumer.successful_deliveries().len() as u64 == resent, "{resent}");
    wait_for_open_letters(&warden, &group, LETTER_COUNT - resent);

    browser.click_control("Back to the group");
    browser.click_control("Letter 1000");
    browser.click_control("Letter 998");
    browser.click_control("Discard…");
    browser.wait_for_text("Discard 2 letters?");
    browser.fill_field("reason", &format!("测试订单{ENTER}"));
    browser.wait_for_text("Done");
    let discarded = warden.get("letters?state=discarded")["letters"].take();
    assert_eq!(
        json!([discarded[0]["id"], discarded[1]["id"], discarded[1]["reason"], discarded[2]]),
        json!([1000, 998, "测试订单", null])
    );

    browser.open_url(&warden.url("/letters/998"));
    browser.click_control("Reopen");
    browser.wait_for_text("Reopened");
    wait_for_open_letters(&warden, &group, LETTER_COUNT - resent - 1);
}

#[test]
#[ignore = "needs Java and Chromium"]
fn open_circuit_breaker_shows_its_cause_and_can_be_resumed() {
    let (group, topic, consumer) = start_consumer(Behaviour::Fail);
    let warden = start_server(&format!("{{match: {group}, recovery: {{delays: [0s, 0s, 0s, 0s, 0s]}}}}"), "");
    wait_until("the group", || warden.get("groups")["groups"][0].is_object());
    get_shared_cluster().send_many(&Message::new(&topic).keys("k{n}"), 0..20);
    let browser = Browser::start(DESKTOP_WIDTH);
    browser.sign_in(&warden.url(&format!("/groups/default/{group}")), ADMIN_TOKEN);
    browser.wait_for_text("The circuit breaker is open");
    wait_until_equal("letters in flight", json!([]), || warden.get("letters?state=resending")["letters"].take());
    consumer.set_behaviour(Behaviour::Succeed);
    browser.click_control("Resume recovery");
    warden.wait_for_backlog(&group, 0);
}

#[test]
#[ignore = "needs Java and Chromium"]
fn markup_is_escaped_and_a_viewer_is_read_only() {
    const MARKUP: &str =
        r#""'></textarea></title><script>window.ran=1</script><img/src=x/onerror=window.ran=1>{{7*7}}"#;
    let group = unique_name("pay");
    get_shared_cluster()
        .send(&Message::dead_letter(&group).keys(MARKUP).tag(MARKUP).property(MARKUP, MARKUP).body(MARKUP));
    let warden = start_server(&format!("{{match: {group}}}"), "");
    wait_for_open_letters(&warden, &group, 1);
    let browser = Browser::start(DESKTOP_WIDTH);
    let assert_no_injection = || {
        let injected_count = "window.ran || document.querySelectorAll('main script, main img').length";
        assert_eq!((browser.evaluate_script(injected_count), browser.take_console_errors()), (json!(0), vec![]));
    };

    browser.sign_in(&warden.url("/"), VIEWER_TOKEN);
    for page in [&format!("/groups/default/{group}"), "/letters", "/letters/1"] {
        browser.open_url(&warden.url(page));
        browser.wait_for_text(MARKUP);
        assert_no_injection();
        assert_eq!(
            browser.evaluate_script("document.querySelectorAll('main form[method=post], main [name=action]').length"),
            0
        );
    }
    assert_eq!(browser.evaluate_script("document.querySelector('pre').innerText"), MARKUP);
    // Submits the viewer's sign-out form, which has a valid form token, to a route that writes.
    browser
        .evaluate_script("Object.assign(document.querySelector('form[method=post]'), {action: '1/resend'}).submit()");
    browser.wait_for_text("`reader` has role viewer");
    assert_eq!(warden.get("audit?action=change")["entries"], json!([]));

    browser.click_control("Sign out");
    browser.fill_field("token", &format!("{ADMIN_TOKEN}{ENTER}"));
    browser.wait_for_text("Reachable brokers");
    browser.open_url(&warden.url("/letters/1/edit"));
    let fields = browser.evaluate_script(
        "['body', 'keys', 'tag', 'name', 'value'].map(name => document.querySelector(`main [name=${name}]`).value)",
    );
    assert_eq!(fields, json!(vec![MARKUP; 5]));
    browser.fill_field("body", "harmless");
    browser.click_control("Review the changes");
    browser.wait_for_text(MARKUP);
    assert_no_injection();
}
