//! Redaction on real brokers: resends carry the original, and notifications and diagnoses do not.

use reqwest::blocking::RequestBuilder;
use testbed::{
    ADMIN_TOKEN, http_client,
    orders::{reject_new_merchant, send_orders},
    wait_until_some,
};

use super::*;

const SUPPORT_TOKEN: &str = "a-support-token-0123456789";
const CARD: &str = "4111111111111111";
const NAME: &str = "收货方";

fn start_fixture(policy: &str) -> Fixture<'static> {
    let cluster = Cluster::shared(Version::V4_9_7);
    let tokens = format!("tokens: {{support: {{role: operator, token: {SUPPORT_TOKEN}}}}}\n");
    Fixture::with_base_config(cluster, &(cluster.server_config() + &tokens), policy)
}

#[track_caller]
fn send_as_support(request: RequestBuilder) -> String {
    request.bearer_auth(SUPPORT_TOKEN).send().unwrap().error_for_status().unwrap().text().unwrap()
}

#[test]
#[ignore = "needs Java and Maven"]
fn resend_of_a_redacted_letter_carries_the_original_bytes() {
    let fixture = start_fixture(
        "critical: true, alerts: {retrying: {attempts: 1}}, redact: {fields: [name], patterns: [card_number]}",
    );
    let get = |path: &str| send_as_support(http_client().get(fixture.server.url(path)));
    let post = |path: &str, body: Value| send_as_support(http_client().post(fixture.server.url(path)).json(&body));
    let consumer = fixture.build_consumer().max_retries(1).behaviour(Behaviour::Fail).start();
    let (body, keys) = (format!(r#"{{"name":"{NAME}", "card":{CARD}}}"#), format!("{NAME}/{CARD}/1"));
    let order = Message::new(&fixture.topic).keys(&keys).property("NAME", "Account Holder").body(&body);
    fixture.cluster.send_many(&order, 0..2);
    let letters = fixture.wait_for_letters(&["manual: unattended", "manual: unattended"]);
    let letter_path = format!("letters/{}", letters[0]["id"]);

    for alertname in ["RocketMQMessageRetrying", "RocketMQDLQManualHandling"] {
        let alert = fixture.webhook.wait_for_alert("firing", &[("alertname", alertname)]).to_string();
        assert!(alert.contains("****/****1111/1") && !alert.contains(NAME) && !alert.contains(CARD), "{alert}");
    }
    assert_eq!(get(&format!("{letter_path}/body")), r#"{"name":"****", "card":"****1111"}"#);
    assert!(get(&letter_path).contains(r#""NAME":"****""#));

    // An edit by someone who is exempt stays hidden, also in the history.
    let edited_path = format!("letters/{}", letters[1]["id"]);
    let edit = json!({"body": r#"{"name":"访客"}"#, "keys": ["访客"], "properties": {"was": NAME}});
    let attempt = fixture.resend_letter(&letters[1], edit)["attempt"].take();
    fixture.wait_for_outcomes("returned", 1.0);
    assert_eq!(get(&format!("{edited_path}/resends/{attempt}/body")), r#"{"name":"****"}"#);
    let detail = get(&edited_path);
    assert!(detail.contains(r#""was":"****""#) && !detail.contains("访客") && !detail.contains(NAME), "{detail}");

    consumer.set_behaviour(Behaviour::Succeed);
    post(&format!("{letter_path}/resend"), json!({}));
    post("jobs", json!({"action": "resend", "filter": {"ids": [letters[1]["id"]]}, "original": true}));
    fixture.wait_for_letters(&["recovered", "recovered"]);
    let deliveries = consumer.successful_deliveries();
    let contents = deliveries.iter().map(|it| (&it.body[..], &*it.keys, &*it.properties["NAME"]));
    assert_eq!(Vec::from_iter(contents), [(body.as_bytes(), &*keys, "Account Holder"); 2]);
}

#[test]
#[ignore = "needs Java and Maven"]
fn diagnosis_redacts_its_letters_its_baseline_and_its_cache() {
    let fixture = start_fixture("redact: {fields: [merchant]}");
    let _consumer = fixture.build_consumer().behaviour(reject_new_merchant()).start();
    send_orders(fixture.cluster, &fixture.topic, 400);
    fixture.wait_for_open_letters(200);
    let path = format!("diagnosis?group={}", fixture.group);
    wait_until_equal("the baseline", json!(200), || fixture.server.get(&path)["baseline_count"].take());
    assert!(fixture.server.get(&path).to_string().contains("M-1042"));

    // If the baseline kept its merchants, the mask would set every letter apart.
    let diagnosis: Value =
        serde_json::from_str(&send_as_support(http_client().get(fixture.server.url(&path)))).unwrap();
    let conditions = Vec::from_iter(diagnosis["findings"].as_array().unwrap().iter().map(|finding| &finding["where"]));
    assert_eq!(conditions, [r#".body.currency == "RMB""#, ".body.address == null"]);

    for (token, shows_merchant) in [(ADMIN_TOKEN, true), (SUPPORT_TOKEN, false)] {
        let response = http_client().post(fixture.server.url("/sign-in")).form(&[("token", token)]).send().unwrap();
        let cookie = response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap();
        let url = fixture.server.url(&format!("/groups/default/{}", fixture.group));
        let page = wait_until_some("the findings", || {
            let page = http_client().get(&url).header("cookie", cookie).send().unwrap().text().unwrap();
            page.contains(r#"class="finding""#).then_some(page)
        });
        assert_eq!(page.contains("M-1042"), shows_merchant);
    }
}
