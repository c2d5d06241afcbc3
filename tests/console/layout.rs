//! Checks every page in both languages and at both widths. `SCREENSHOTS=DIRECTORY` also saves a screenshot of each.

use std::{env, path::Path, time::Duration};

use dlq_warden::store::{
    Db, Store, groups,
    samples::{self, Sample},
};
use jiff::Timestamp;
use serde_json::json;
use testbed::{
    ADMIN_TOKEN, Behaviour, Message, MockWebhook, ServerProcess, allocate_port, wait_until, wait_until_equal,
};

use crate::console::{
    BINARY,
    browser::{Browser, DESKTOP_WIDTH, PHONE_WIDTH},
    get_shared_cluster, start_server, wait_for_open_letters,
};

const PAYMENTS: &str = "shop-payments";
const ORDER: &str = r#"{"orderId":202701021504050000417,"amount":129.90,"currency":"CNY","buyer":{"id":88231,"city":"杭州"},"items":[{"sku":"TEA-0412","name":"龙井茶 250g","count":2}]}"#;

/// Starts a server with backlogs, incidents and backlog history in several groups.
fn start_populated_server(webhook: &MockWebhook) -> ServerProcess {
    let cluster = get_shared_cluster();
    cluster.create_topic("orders");
    ["shop-search", "shop-shipping"].iter().for_each(|group| cluster.create_group(group));
    let dead = |group, keys| {
        Message::dead_letter(group).origin_topic("orders").keys(keys).property("tenant", "east").body(ORDER)
    };
    cluster.send_many(&dead(PAYMENTS, "ORDER-7{n}").tag("paid"), 1000..2180);
    cluster.send_many(&dead(PAYMENTS, "REFUND-{n}").tag("refunded"), 3000..3106);
    cluster.send_many(&dead("shop-sms", "SMS-{n}").origin_topic("notifications"), 100..142);
    cluster.create_dlq("shop-ledger");
    let policies = "{match: shop-ledger, critical: true}, {match: shop-payments, recovery: {delays: [5m, 30m, 2h]}}, {match: 'shop-*'}";
    let settings = format!(
        "external_url: {{url}}\nchannels: {{on-call: {{type: webhook, url: '{}'}}}}\ndefaults: {{alerts: {{backlog_warning: {{for: 1s}}}}}}",
        webhook.url("/")
    );
    let mut warden = start_server(policies, &settings);
    wait_for_open_letters(&warden, PAYMENTS, 1286);
    wait_for_open_letters(&warden, "shop-sms", 42);
    cluster.send_many(&dead("shop-ledger", "ENTRY-{n}").tag("settled"), 501..504);
    webhook.wait_for_alert("firing", &[("group", "shop-ledger")]);
    webhook.wait_for_alert("firing", &[("group", PAYMENTS)]);

    warden.stop();
    let write = async { Store::open(warden.data_dir(), None).await?.write(add_backlog_history).await };
    tokio::runtime::Runtime::new().unwrap().block_on(write).unwrap();
    warden.restart();
    wait_for_open_letters(&warden, PAYMENTS, 1286);
    warden
}

fn add_backlog_history(db: &Db) -> anyhow::Result<()> {
    for (group, final_backlog, minutes) in [(PAYMENTS, 1286, 45), ("shop-sms", 42, 120)] {
        let key = groups::find_or_insert_group(db, "default", group)?;
        let sample = |ago: u64| {
            let backlog = final_backlog * (minutes - ago).pow(2) / minutes.pow(2);
            (
                key,
                Sample {
                    taken_at: Timestamp::now() - Duration::from_mins(ago),
                    backlog,
                    preexisting_count: final_backlog,
                    arrived_count: backlog,
                },
            )
        };
        samples::save_samples(db, &(2..=minutes).map(sample).collect::<Vec<_>>())?;
    }
    Ok(())
}

pub struct LayoutChecker(pub Browser);

impl LayoutChecker {
    /// Asserts that the current page fits the viewport, logs no errors, and shows no untranslated key.
    pub fn check_current_page(&self, name: &str) {
        let browser = &self.0;
        wait_until("the page", || browser.evaluate_script("document.readyState") == "complete");
        let language = browser.evaluate_script("document.documentElement.lang");
        for width in [DESKTOP_WIDTH, PHONE_WIDTH] {
            browser.set_viewport_width(width);
            if let Some(output_directory) = env::var_os("SCREENSHOTS") {
                browser.save_screenshot(
                    &Path::new(&output_directory).join(format!("{}-{width}-{name}.png", language.as_str().unwrap())),
                );
            }
            assert_eq!(browser.evaluate_script("document.documentElement.scrollWidth"), width, "{name}");
        }
        let keys = browser.evaluate_script(r"document.body.innerText.match(/^[a-z_]+\.\w+$|\{[a-z]+\}/gm)");
        assert_eq!((keys, browser.take_console_errors()), (json!(null), vec![]), "{name}");
    }

    fn check_url(&self, name: &str, url: &str) {
        self.0.open_url(url);
        let status = self.0.evaluate_script("performance.getEntriesByType('navigation')[0].responseStatus");
        let expected_status = match name {
            "error" => 404,
            "filter-error" => 400,
            _ => 200,
        };
        assert_eq!(status, expected_status, "{name}");
        self.check_current_page(name);
    }
}

#[test]
#[ignore = "needs Java and Chromium"]
fn every_page_fits_the_viewport_and_is_translated() {
    let webhook = MockWebhook::start();
    let warden = start_populated_server(&webhook);
    let _consumer = get_shared_cluster().consumer(PAYMENTS, "orders").behaviour(Behaviour::Succeed).start();
    warden.post("silences", json!({"matchers": {"group": "shop-sms"}, "ends_at": "4h", "reason": "Gateway upgrade"}));
    warden.post("jobs", json!({"action": "discard", "filter": {"key": "SMS-141"}, "reason": "Sent by hand"}));
    warden.post("recovery/pause", json!({"group": "shop-sms", "reason": "Gateway upgrade"}));
    let id_of = |key: &str| warden.get(&format!("letters?key={key}"))["letters"][0]["id"].take();
    warden.post(&format!("letters/{}/resend", id_of("REFUND-3000")), json!({"body": "{}", "tag": "checked"}));
    let ids = [id_of("ORDER-71000"), id_of("ORDER-71001")];
    warden.post("jobs", json!({"action": "resend", "filter": {"ids": ids}}));
    wait_until_equal("recovered letters", Some(3), || {
        warden.get("letters?state=recovered")["letters"].as_array().map(Vec::len)
    });
    let server_without_brokers =
        ServerProcess::start(BINARY, &format!("clusters: [{{name: east, namesrv: '127.0.0.1:{}'}}]", allocate_port()));

    let letter = format!("/letters/{}", id_of("REFUND-3105"));
    let pages = [
        ("overview", "/".into()),
        ("group", format!("/groups/default/{PAYMENTS}")),
        ("group-paused", "/groups/default/shop-sms?key=SMS-100&span=24h".into()),
        ("group-quiet", "/groups/default/shop-search".into()),
        ("manual", "/manual".into()),
        ("letters", "/letters?tag=settled".into()),
        ("letters-search", "/letters?contains=refund-31&field=buyer.city&from=search".into()),
        ("letters-counts", "/letters?where=.body.amount.cents&part=counts".into()),
        ("filter-error", format!("/groups/default/{PAYMENTS}?tag=paid&where=.body.currency+%3D%3D+'RMB'")),
        ("letter", letter.clone()),
        ("letter-recovered", format!("/letters/{}?view=hex", id_of("REFUND-3000"))),
        ("confirm", format!("/jobs/new?action=resend&group={PAYMENTS}&tag=paid&to=topic")),
        ("job", "/jobs/2".into()),
        ("jobs", "/jobs".into()),
        ("incidents", "/incidents".into()),
        ("incident", "/incidents/1".into()),
        ("silences", "/silences".into()),
        ("audit", "/audit".into()),
        ("report", "/report".into()),
        ("error", "/letters/99999".into()),
        ("edit", format!("{letter}/edit")),
    ];
    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    for (language, review, send) in [("en", "Review the changes", "Resend this copy"), ("zh", "核对修改", "确认重发")]
    {
        checker.check_url("sign-in", &warden.url(&format!("/language?to={language}")));
        checker.check_url(
            "ack",
            webhook.wait_for_alert("firing", &[("group", PAYMENTS)])["annotations"]["ack_url"].as_str().unwrap(),
        );
        browser.sign_in(&server_without_brokers.url("/"), ADMIN_TOKEN);
        checker.check_current_page("unreachable");
        browser.sign_in(&warden.url("/"), ADMIN_TOKEN);
        pages.iter().for_each(|(name, page)| checker.check_url(name, &warden.url(page)));
        browser.evaluate_script(
            "(field => field.value = field.value.replace('129.90', '12.99'))(document.querySelector('textarea'))",
        );
        browser.click_control(review);
        browser.wait_for_text(send);
        checker.check_current_page("review");
        browser.set_color_scheme("dark");
        checker.check_url("dark", &warden.url(&pages[1].1));
        browser.set_color_scheme("light");
        browser.evaluate_script("document.querySelector('.account form').submit()");
        wait_until("the sign-in page", || browser.evaluate_script("!!document.querySelector('#sign-in')") == true);
    }
}

#[test]
#[ignore = "needs Java and Chromium"]
fn letter_page_shows_the_failure_and_loads_the_deliveries() {
    let (cluster, group, topic) = (get_shared_cluster(), "traced-payments", "traced-orders");
    cluster.create_topic(topic);
    let _consumer = cluster.consumer(group, topic).max_retries(2).trace().behaviour(Behaviour::Fail).start();
    let log_url = "https://logs.example.com/?q={{key}}";
    let warden = start_server(&format!("{{match: {group}, log_url: '{log_url}'}}"), "");
    let report = json!({
        "group": group, "message_id": cluster.send(&Message::new(topic).keys("ORDER-217").body(ORDER)), "host": "pay-7",
        "exception": "org.springframework.dao.DataIntegrityViolationException", "message": "unknown currency <RMB>",
    });
    warden.post("failure-reports", json!([report]));
    wait_for_open_letters(&warden, group, 1);
    wait_until("the traces", || warden.get("letters/1/deliveries")["deliveries"][2]["result"] == "failed");
    cluster.send(&Message::dead_letter(group));
    wait_for_open_letters(&warden, group, 2);

    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    browser.sign_in(&warden.url("/"), ADMIN_TOKEN);
    for (language, duration, no_trace) in
        [("en", "Duration", "No trace of this"), ("zh", "耗时", "未找到这条消息的轨迹")]
    {
        browser.open_url(&warden.url(&format!("/language?to={language}&back=letters/1")));
        browser.wait_for_text(duration);
        browser.wait_for_text("unknown currency <RMB>");
        assert_eq!(browser.evaluate_script("document.querySelectorAll('#trace tbody tr').length"), 3);
        let href = browser.evaluate_script("document.querySelector('a[target=_blank]').href");
        assert_eq!(href, log_url.replace("{{key}}", "ORDER-217"));
        checker.check_current_page("letter-traced");
        checker.check_url("deliveries", &warden.url("/letters/1/deliveries"));
        browser.open_url(&warden.url("/letters/2"));
        browser.wait_for_text(no_trace);
        checker.check_current_page("letter-untraced");
    }
}
