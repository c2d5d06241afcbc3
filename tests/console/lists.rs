//! The letter lists in a browser: filters, the search box, the field column, counts, and long scans.

use serde_json::{Value, json};
use testbed::{
    ADMIN_TOKEN, Behaviour, Message, ServerProcess,
    orders::{Cause, Order},
    unique_name, wait_until, wait_until_equal,
};

use crate::console::{
    browser::{Browser, DESKTOP_WIDTH, ENTER},
    get_shared_cluster,
    layout::LayoutChecker,
    start_server, wait_for_open_letters,
};

const WRONG_CURRENCY: &str = r#".body.currency == "RMB""#;

/// Sends the orders `0..order_count` to the dead-letter queue of `group`, valid ones too.
fn send_dead_orders(group: &str, tag: &str, order_count: usize) -> Vec<Order> {
    let orders: Vec<_> = (0..order_count).map(Order::new).collect();
    let message = Message::dead_letter(group).origin_topic("orders").keys("ORDER-{n}").tag(tag);
    get_shared_cluster().send_bodies(&message, &Vec::from_iter(orders.iter().map(|order| &order.body)));
    orders
}

fn open_page(warden: &ServerProcess, path: &str) -> Browser {
    let browser = Browser::start(DESKTOP_WIDTH);
    browser.sign_in(&warden.url(path), ADMIN_TOKEN);
    browser
}

fn list_texts(browser: &Browser, selector: &str) -> Vec<String> {
    let script = format!("[...document.querySelectorAll('{selector}')].map(element => element.innerText.trim())");
    serde_json::from_value(browser.evaluate_script(&script)).unwrap_or_default()
}

fn apply_filter(browser: &Browser, fields: &[(&str, &str)]) {
    browser.click_element("//details[@class='filters']/summary/span[1]");
    fields.iter().for_each(|(name, text)| browser.fill_field(name, text));
    browser.click_control("Apply");
}

fn list_ids(warden: &ServerProcess, query: &str) -> Vec<i64> {
    let letters = warden.get(&format!("letters?limit=1000&{query}"))["letters"].take();
    letters.as_array().unwrap().iter().map(|letter| letter["id"].as_i64().unwrap()).collect()
}

#[test]
#[ignore = "needs Java and Chromium"]
fn paging_export_and_bulk_actions_carry_the_whole_filter() {
    let prefix = unique_name("shop");
    let groups = ["pay-east", "pay-west", "sms"].map(|name| format!("{prefix}-{name}"));
    let orders = groups.each_ref().map(|group| send_dead_orders(group, "paid", 250));
    let warden = start_server(&format!("{{match: '{prefix}-*'}}"), "");
    groups.iter().for_each(|group| wait_for_open_letters(&warden, group, 250));

    // Each of the four parts excludes letters that the other three match.
    let is_match = |order: &Order| order.cause == Some(Cause::WrongCurrency) && order.body.contains("杭州");
    let list_matching_ids = |group: &String| {
        let ids = list_ids(&warden, &format!("group={group}")).into_iter().rev();
        Vec::from_iter(ids.zip(&orders[0]).filter(|(_, order)| is_match(order)).map(|(id, _)| id))
    };
    let mut expected_ids = Vec::from_iter(groups[..2].iter().flat_map(list_matching_ids));
    expected_ids.sort_unstable_by_key(|id| -id);
    let excluded_id = expected_ids.pop().unwrap();
    let ids = Vec::from_iter((1..=750).filter(|id| *id != excluded_id).map(|id| id.to_string())).join(", ");
    let letter_count = expected_ids.len();
    assert!((26..=50).contains(&letter_count), "{letter_count} letters do not make two pages");

    let browser = open_page(&warden, "/letters");
    // Typing 749 ids takes the driver too long.
    browser.evaluate_script(&format!("document.querySelector('.filters [name=ids]').value = '{ids}'"));
    apply_filter(&browser, &[("group", &format!("{prefix}-pay-*")), ("contains", "杭州"), ("where", WRONG_CURRENCY)]);
    let list_row_ids =
        || browser.evaluate_script("[...document.querySelectorAll('td [name=ids]')].map(box => Number(box.value))");
    wait_until_equal("the first page", json!(expected_ids[..25]), list_row_ids);
    browser.wait_for_text(&format!("{letter_count} letters in this list"));
    browser.click_control("Older");
    wait_until_equal("the second page", json!(expected_ids[25..]), list_row_ids);

    let export_url = browser.evaluate_script("document.querySelector('[href*=\"format=jsonl\"]').getAttribute('href')");
    let export = String::from_utf8(warden.get_bytes(&export_url.as_str().unwrap()[1..])).unwrap();
    let parse_id = |line| serde_json::from_str::<Value>(line).unwrap()["id"].as_i64().unwrap();
    let mut exported_ids = Vec::from_iter(export.lines().map(parse_id));
    exported_ids.sort_unstable_by_key(|id| -id);
    assert_eq!(exported_ids, expected_ids);

    let list_url = browser.evaluate_script("location.href");
    for (action, title) in [("Resend all…", "Resend"), ("Transform all…", "Change and resend")] {
        browser.click_control(action);
        browser.wait_for_text(&format!("{title} {letter_count} letters"));
        browser.open_url(list_url.as_str().unwrap());
    }
    browser.click_control(&format!("Letter {}", expected_ids[25]));
    browser.click_control("Transform…");
    browser.wait_for_text("Change and resend 1 letter");
    browser.open_url(list_url.as_str().unwrap());
    browser.click_control("Deselect all");
    browser.click_control("Discard all…");
    browser.wait_for_text(&format!("Discard {letter_count} letters?"));
    browser.fill_field("reason", &format!("Test orders{ENTER}"));
    browser.wait_for_text("Done");
    assert_eq!(list_ids(&warden, "state=discarded"), expected_ids);
    assert_eq!(json!(browser.take_console_errors()), json!([]));
}

#[test]
#[ignore = "needs Java and Chromium"]
fn reason_and_job_narrow_a_discard() {
    let (cluster, group, topic) = (get_shared_cluster(), unique_name("pay"), unique_name("orders"));
    cluster.create_topic(&topic);
    let _consumer = cluster.consumer(&group, &topic).max_retries(0).behaviour(Behaviour::Fail).start();
    let warden = start_server(&format!("{{match: {group}, critical: true}}"), "");
    // Only letters that die after the first poll become `manual`.
    warden.wait_for_backlog(&group, 0);
    cluster.send_many(&Message::new(&topic), 0..3);
    wait_until_equal("unattended letters", vec![3, 2, 1], || list_ids(&warden, "reason=unattended"));
    for id in [1, 2] {
        warden.post("jobs", json!({"action": "resend", "filter": {"ids": [id]}}));
    }
    wait_until_equal("returned letters", vec![2, 1], || list_ids(&warden, "reason=returned"));

    let browser = open_page(&warden, "/");
    for (part, expected_ids) in [(("reason", "unattended"), vec![3]), (("job", "2"), vec![3, 2])] {
        browser.open_url(&warden.url(&format!("/groups/default/{group}")));
        apply_filter(&browser, &[part]);
        browser.wait_for_text("1 letter in this list");
        browser.click_control("Discard all…");
        browser.wait_for_text("Discard 1 letter?");
        browser.fill_field("reason", &format!("Refunded{ENTER}"));
        browser.wait_for_text("Done");
        assert_eq!(list_ids(&warden, "state=discarded"), expected_ids);
    }
}

#[test]
#[ignore = "needs Java and Chromium"]
fn search_falls_back_to_contents_and_the_list_follows_its_filter() {
    let group = unique_name("pay");
    let orders = send_dead_orders(&group, "paid", 250);
    send_dead_orders(&group, "refunded", 50);
    let warden = start_server(&format!("{{match: {group}}}"), "");
    wait_for_open_letters(&warden, &group, 300);
    let browser = open_page(&warden, "/");
    let search = |text: &str, expected_note: &str| {
        browser.fill_field("q", &format!("{text}{ENTER}"));
        browser.wait_for_text(expected_note);
    };

    for text in ["order-217", &orders[217].user_id] {
        search(text, &format!("No key or message id is exactly “{text}”"));
        assert_eq!(list_texts(&browser, ".row-title"), ["ORDER-217"]);
    }
    // The producer's message ids may all contain these digits.
    search("217", "“217”");
    while !list_texts(&browser, ".row-title").contains(&"ORDER-217".into()) {
        browser.click_control("Older");
    }
    search("ORDER-7", "These letters have the key “ORDER-7”.");
    assert_eq!(list_texts(&browser, ".row-title"), ["ORDER-7"; 2]);
    search("no such text", "No letter matches");
    search("PAY", "Groups with “PAY” in their name.");

    browser.click_control(&group);
    wait_until_equal("counts", ["300", "250", "50"].map(String::from).into(), || {
        list_texts(&browser, "#value-counts .numeric")
    });
    apply_filter(&browser, &[("where", WRONG_CURRENCY), ("field", "orderId")]);
    wait_until_equal("counts", ["60", "50", "10"].map(String::from).into(), || {
        list_texts(&browser, "#value-counts .numeric")
    });
    browser.click_element("//*[@id='value-counts']//a[@title='refunded']");
    browser.wait_for_text("10 letters in this list");
    assert_eq!(list_texts(&browser, "#value-counts .numeric"), ["10", "10"]);
    assert_eq!(list_texts(&browser, ".row-title").last().unwrap(), "ORDER-0");
    assert_eq!(list_texts(&browser, ".field-cell").last().unwrap(), "9007199254740993");

    // `null` has no `ascii_upcase`, so this raises an error on the orders without an address.
    apply_filter(&browser, &[("tag", ""), ("where", ".body.address.city | ascii_upcase != \"\"")]);
    browser.wait_for_text("The condition raised an error on 36 letters");
    browser.wait_for_text("264 letters in this list");

    const DRAFT: &str = ".body.city == '<b>杭州</b>'";
    apply_filter(&browser, &[("contains", "M-1042"), ("where", DRAFT)]);
    for (expected_position, other_language) in
        [("syntax error at line 1, column 15:", "中文"), ("第 1 行第 15 列有语法错误", "English")]
    {
        browser.wait_for_text(expected_position);
        let form = browser.evaluate_script(
            "[document.querySelector('[name=contains]').value, document.querySelector('[aria-invalid]').value, \
            document.querySelector('[aria-invalid] ~ .field-error mark').innerText, \
            document.querySelectorAll('#letters [href*=jobs], #letters table, #letters b').length]",
        );
        assert_eq!(form, json!(["M-1042", DRAFT, "'", 0]));
        browser.click_control(other_language);
    }
    browser.fill_field("where", &format!(".body.amount > 0{ENTER}"));
    browser.wait_for_text("54 letters in this list");
    assert_eq!(json!(browser.take_console_errors()), json!([]));
}

#[test]
#[ignore = "needs Java and Chromium"]
fn long_scan_shows_progress_continues_and_can_be_cancelled() {
    const LETTER_COUNT: usize = 2500;
    let group = unique_name("pay");
    send_dead_orders(&group, "paid", LETTER_COUNT);
    let warden = start_server(&format!("{{match: {group}}}"), "");
    wait_for_open_letters(&warden, &group, LETTER_COUNT as u64);
    let checker = LayoutChecker(open_page(&warden, &format!("/groups/default/{group}")));
    let browser = &checker.0;
    let list_scans = || warden.get("scans")["scans"].take();
    let wait_for_scans_to_end = || wait_until_equal("running scans", json!([]), list_scans);

    // Every tenth letter takes 30 ms by the clock, and only the two oldest match. A delay for each letter would be
    // shorter than the scheduler's latency on a loaded machine, which would then decide the scan's duration.
    let condition = concat!(
        r#".keys[0] | (now + if endswith("0") then 0.03 else -1 end) as $deadline | until(now > $deadline; .) | "#,
        r#"IN("ORDER-0", "ORDER-1")"#
    );
    apply_filter(browser, &[("where", condition)]);
    browser.click_element("//*[@id='list-scan']//button");
    browser.wait_for_text("Continue the search");
    wait_for_scans_to_end();
    let text = browser.get_page_text();
    assert!(text.contains("The search is not finished. 0 found so far") && text.contains("of 2,500 letters searched"));
    assert!(!text.contains("No letter"), "{text}");
    checker.check_current_page("scan");
    browser.set_viewport_width(DESKTOP_WIDTH);

    let refresh_count =
        "performance.getEntriesByType('resource').filter(entry => entry.name.includes('part=live')).length";
    let previous_refresh_count = browser.evaluate_script(refresh_count);
    wait_until("a live refresh", || {
        assert_eq!(list_scans(), json!([]), "the refresh started a scan");
        browser.evaluate_script(refresh_count) != previous_refresh_count
    });

    browser.click_control("Continue the search");
    wait_until_equal("rows", ["ORDER-1", "ORDER-0"].map(String::from).into(), || list_texts(browser, ".row-title"));
    browser.wait_for_text("2 letters in this list");
    assert!(!browser.get_page_text().contains("not finished"));

    // Every letter matches, so the list is there while the counts still scan.
    apply_filter(browser, &[("where", &condition.replace("IN(\"ORDER-0\", \"ORDER-1\")", "true"))]);
    wait_until("the progress of the counts", || list_texts(browser, "#value-counts").concat().contains("of 2,500"));
    assert_eq!(list_texts(browser, ".row-title").len(), 25);
    browser.click_element("//*[@id='value-counts']//button");
    browser.wait_for_text("Not counted yet.");
    wait_for_scans_to_end();

    // The driver blocks while a navigation is pending, so the page itself clicks Cancel once it shows progress.
    browser.evaluate_script(
        "setInterval(() => { const panel = document.querySelector('#pending-job:not([hidden])'); \
        if (panel?.innerText.includes('of 2,500')) { window.isCancelled = true; panel.querySelector('button').click() } }, 50)",
    );
    browser.click_control("Discard all…");
    wait_until("the cancellation", || browser.evaluate_script("window.isCancelled") == true);
    wait_for_scans_to_end();
    browser.click_control("Count");
    browser.wait_for_text("2,500 letters in this list");
    assert_eq!((warden.get("jobs")["jobs"].take(), json!(browser.take_console_errors())), (json!([]), json!([])));
}
