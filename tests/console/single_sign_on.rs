//! Single sign-on in the browser, through a real provider, with the console under a path prefix.

use serde_json::{Value, json};
use testbed::{Message, MockWebhook, OidcProvider, ServerProcess, unique_name, wait_until, wait_until_equal};

use crate::console::{
    VIEWER_TOKEN,
    browser::{Browser, DESKTOP_WIDTH},
    get_shared_cluster,
    layout::LayoutChecker,
    start_server, wait_for_open_letters,
};

fn list_users() -> Value {
    json!({
        "responder": {"preferred_username": "responder", "groups": ["staff", "payments"]},
        "shipper": {"preferred_username": "shipper", "groups": "shipping"},
        "helpdesk": {"preferred_username": "helpdesk", "groups": ["support"]},
        "contractor": {"preferred_username": "contractor.long.name@subsidiary.example.com", "groups": ["staff"]},
    })
}

/// Returns a server for `policies` whose `auth` has `auth_keys`, its provider, and the console's root URL.
fn start_installation(policies: &str, auth_keys: &str, extra_yaml: &str) -> (ServerProcess, OidcProvider, String) {
    let provider = OidcProvider::start(None);
    let auth = format!("auth: {{oidc: {{{}}}, {auth_keys}}}", provider.client_config());
    let warden = start_server(policies, &format!("external_url: '{{url}}/ops/dlq/'\n{auth}\n{extra_yaml}"));
    let root = warden.url("/ops/dlq/");
    provider.configure(&root, &list_users(), false);
    (warden, provider, root)
}

fn wait_until_loaded(browser: &Browser, selector: &str) {
    let script = format!("document.readyState == 'complete' && !!document.querySelector('{selector}')");
    wait_until(selector, || browser.evaluate_script(&script) == true);
}

/// Goes from the sign-in page through the provider as `user`.
fn sign_in_as(browser: &Browser, user: &str) {
    wait_until_loaded(browser, "#sign-in");
    browser.click_element("//a[contains(@href, 'oidc-sign-in')]");
    browser.fill_field("user", user);
    browser.click_control("Continue");
    wait_until_loaded(browser, ".site-header");
}

fn sign_out(browser: &Browser) {
    browser.click_control("Sign out");
    wait_until_loaded(browser, "#sign-in");
}

#[test]
#[ignore = "needs Java, Node.js and Chromium"]
fn two_teams_and_support_get_their_own_access_from_a_notification_link() {
    let (payments, shipping, webhook) = (unique_name("sso-pay"), unique_name("sso-ship"), MockWebhook::start());
    let bindings = format!(
        "bindings: [{{team: payments, role: operator, groups: [{payments}]}}, \
         {{team: shipping, role: operator, groups: [{shipping}]}}, {{team: support, role: viewer}}]"
    );
    for group in [&payments, &shipping] {
        get_shared_cluster().send_many(&Message::dead_letter(group).keys("order-{n}"), 0..3);
    }
    let settings = format!(
        "channels: {{ops: {{type: webhook, url: '{}'}}}}\ndefaults: {{alerts: {{backlog_warning: {{above: 1, for: 3s}}}}}}",
        webhook.url("/")
    );
    let policies = format!("{{match: {payments}}}, {{match: {shipping}}}");
    let (warden, _provider, root) = start_installation(&policies, &bindings, &settings);
    wait_for_open_letters(&warden, &shipping, 3);
    let alert = webhook.wait_for_alert("firing", &[("group", &payments)]);
    let link = alert["annotations"]["diagnosis_url"].as_str().unwrap();
    assert_eq!(link, format!("{root}groups/default/{payments}#diagnosis"));

    let browser = Browser::start(DESKTOP_WIDTH);
    browser.open_url(link);
    sign_in_as(&browser, "responder");
    assert_eq!(
        browser.evaluate_script("[location.href, document.querySelector(':target').id]"),
        json!([link, "diagnosis"])
    );
    browser.open_url(&format!("{root}incidents"));
    browser.click_control("Acknowledge");
    let incident_path = format!("incidents/{}", alert["annotations"]["incident"].as_str().unwrap());
    wait_until_equal("the acknowledgement", json!("oidc:responder"), || {
        warden.get(&incident_path)["acknowledged"]["by"].take()
    });
    assert_eq!(warden.get("audit?action=acknowledge")["entries"][0]["actor"], "oidc:responder");

    let query_link = format!("{root}letters?state=open&contains=order%2D1#main");
    for (user, expected) in
        [("responder", [true, false, false]), ("shipper", [false, true, false]), ("helpdesk", [true; 3])]
    {
        browser.open_url(&root);
        sign_out(&browser);
        browser.open_url(&query_link);
        sign_in_as(&browser, user);
        assert_eq!(browser.evaluate_script("location.href"), query_link);
        browser.open_url(&root);
        let text = browser.get_page_text();
        let is_read_only = browser.evaluate_script("!!document.querySelector('.current-user .badge')") == true;
        assert!(text.contains(&format!("oidc:{user}")), "{text}");
        assert_eq!([text.contains(&payments), text.contains(&shipping), is_read_only], expected, "{user}");
    }
}

#[test]
#[ignore = "needs Java, Node.js and Chromium"]
fn sign_in_survives_key_rotation_and_expiry_and_explains_each_failure() {
    let auth_keys = "session_ttl: 1h, bindings: [{team: payments, role: operator}]";
    let (warden, provider, root) = start_installation(&format!("{{match: {}}}", unique_name("sso")), auth_keys, "");
    let checker = LayoutChecker(Browser::start(DESKTOP_WIDTH));
    let browser = &checker.0;
    let jobs_url = format!("{root}jobs");
    browser.open_url(&jobs_url);
    sign_in_as(browser, "responder");
    browser.wait_for_text("oidc:responder");

    // The provider withdraws its only key.
    provider.configure(&root, &list_users(), true);
    browser.open_url(&jobs_url);
    sign_out(browser);
    sign_in_as(browser, "responder");
    browser.wait_for_text("oidc:responder");

    // An open overview notices that its session was ended elsewhere.
    let form = "new FormData(document.querySelector('.account form'))";
    browser.evaluate_script(&format!("void fetch('sign-out', {{method: 'POST', body: new URLSearchParams({form})}})"));
    wait_until_loaded(browser, "#sign-in");

    let config = std::fs::read_to_string(warden.working_directory().join("dlq-warden.yml")).unwrap();
    warden.write_config(&config.replace("session_ttl: 1h", "session_ttl: 1s"));
    warden.reload();
    warden.wait_for_log("configuration reloaded");
    sign_in_as(browser, "responder");
    for (language, [ended_text, binding_text, provider_text]) in [
        ("zh", ["会话已结束", "你所在的团队均无访问权限", "无法连接身份认证服务"]),
        ("en", ["Your session has ended", "none of your teams has access", "The identity provider cannot be reached"]),
    ] {
        provider.set_listening(true);
        wait_until("the session to expire", || {
            browser.open_url(&format!("{root}language?to={language}&back=jobs"));
            browser.get_page_text().contains(ended_text)
        });
        checker.check_current_page("session-ended");
        sign_in_as(browser, "contractor");
        browser.wait_for_text(binding_text);
        checker.check_current_page("no-binding");
        provider.set_listening(false);
        browser.click_element("//a[contains(@href, 'oidc-sign-in')]");
        browser.wait_for_text(provider_text);
        checker.check_current_page("provider-down");
    }
    browser.fill_field("token", VIEWER_TOKEN);
    browser.click_control("Sign in with a token");
    wait_until_equal("the page", json!(jobs_url), || browser.evaluate_script("location.href"));
    browser.wait_for_text("reader");
}
