//! Scopes, on an installation that a payments team shares with a shipping team.

mod enforcement;
mod large_scopes;
mod route_walk;

use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};
use testbed::{ServerProcess, allocate_port, http_client, wait_until_equal};

use crate::api::fixture::{LetterFixture, StoreFixture, build_letter};
use dlq_warden::{model::State, store::rename::rename_cluster};

/// An operator of `PAY_*` in the cluster `default`, who sees letters with redaction.
const PAYMENTS_TOKEN: &str = "the-payments-token-0123456789";
/// The same without redaction, which would mask the comments of other operators.
const UNREDACTED_TOKEN: &str = "an-unredacted-token-0123456789";
/// An operator of every group in the cluster `overseas`.
const OVERSEAS_TOKEN: &str = "a-whole-clusters-token-0123456789";
const REPORTER_TOKEN: &str = "a-scoped-reporters-token-0123456789";
const METRICS_TOKEN: &str = "the-metrics-token-0123456789";

/// Each location has its own number, so that a test can tell which one it has found.
const CARDS: [(&str, &str); 7] = [
    ("body", "4111111111111111"),
    ("key", "4012888888881881"),
    ("property", "5555555555554444"),
    ("tag", "5105105105105100"),
    ("binary body", "4242424242424242"),
    ("edit", "4000056655665556"),
    ("failure report", "6200000000000005"),
];

fn get_card(location: &str) -> &'static str {
    CARDS.iter().find(|(name, _)| *name == location).unwrap().1
}

/// The letters, by id. Every text of the shipping team contains `parcel`.
///
/// | Id | Cluster | Group |
/// |---|---|---|
/// | 1 | overseas | `PAY_CARD` |
/// | 2, 3, 4 | default | `PAY_CARD` |
/// | 5 | default | `PAY_WALLET`, in state `manual` |
/// | 6, 7, 8 | default | `SHIP_PARCEL`, the last in state `manual` |
///
/// `PAY_CARD` also has 3 unarchived records, and `SHIP_PARCEL` has 5.
fn start_shared_server(mut store: StoreFixture) -> ServerProcess {
    let database = store.database_url.as_ref().map(|url| format!("database: '{url}'")).unwrap_or_default();
    let [default_port, overseas_port] = [allocate_port(), allocate_port()];
    let config = format!(
        "poll_interval: 200ms\n{database}\nmetrics_token: {METRICS_TOKEN}\n\
         clusters: [{{name: default, namesrv: '127.0.0.1:{default_port}'}}, \
                    {{name: overseas, namesrv: '127.0.0.1:{overseas_port}'}}]\n\
         defaults: {{redact: {{fields: [cardNo], patterns: [card_number]}}}}\n\
         groups: [{{match: PAY_WALLET, handled_by: SHIP_PARCEL_READER}}]\n\
         tokens: {{payments: {{role: operator, token: {PAYMENTS_TOKEN}, groups: [PAY_*], clusters: [default]}}, \
                   lead: {{role: operator, token: {UNREDACTED_TOKEN}, groups: [PAY_*], clusters: [default], \
                           unredacted: true}}, \
                   abroad: {{role: operator, token: {OVERSEAS_TOKEN}, clusters: [overseas]}}, \
                   app: {{role: reporter, token: {REPORTER_TOKEN}, groups: [PAY_*], clusters: [default]}}}}\n"
    );
    store.builder = ServerProcess::builder(crate::BINARY, &config);
    let build_payment = |group| LetterFixture {
        body: json!({"cardNo": get_card("body"), "amount": 5}).to_string().into(),
        tag: Some(get_card("tag")),
        // In the record, the separators end the keys and add a property.
        ..build_letter(group, format!("order-1 {}\x02account\x01{}", get_card("key"), get_card("property")))
    };
    let build_parcel = |group| LetterFixture {
        topic: "parcel-topic",
        tag: Some("parcel-tag"),
        body: br#"{"item":"parcel"}"#.into(),
        ..build_letter(group, "order-1 parcel-key")
    };
    let binary_body = [&[0, 0xFF][..], get_card("binary body").as_bytes()].concat();
    let warden = store
        .with_letters(vec![build_parcel("PAY_CARD")])
        .write_store(|db| rename_cluster(db, "default", "overseas", jiff::Timestamp::now()))
        .with_letters(vec![
            build_payment("PAY_CARD"),
            build_payment("PAY_CARD"),
            LetterFixture { body: binary_body, ..build_payment("PAY_CARD") },
            LetterFixture { state: State::Manual, ..build_payment("PAY_WALLET") },
            build_parcel("SHIP_PARCEL"),
            build_parcel("SHIP_PARCEL"),
            LetterFixture { state: State::Manual, ..build_parcel("SHIP_PARCEL") },
        ])
        .with_unarchived("PAY_CARD", 3)
        .with_unarchived("SHIP_PARCEL", 5)
        .start();
    wait_until_equal("the groups of both clusters", 4, || warden.get("groups")["groups"].as_array().unwrap().len());
    warden
}

/// Sends requests with one token.
#[derive(Clone, Copy)]
struct Caller<'a> {
    warden: &'a ServerProcess,
    token: &'a str,
}

impl Caller<'_> {
    fn build_request(self, method: &str, path: &str) -> RequestBuilder {
        http_client().request(method.parse().unwrap(), self.warden.url(path)).bearer_auth(self.token)
    }

    fn build_post(self, path: &str, body: Value) -> RequestBuilder {
        self.build_request("POST", path).json(&body)
    }

    #[track_caller]
    fn get(self, path: &str) -> Value {
        read_success(self.build_request("GET", path))
    }

    #[track_caller]
    fn post(self, path: &str, body: Value) -> Value {
        read_success(self.build_post(path, body))
    }
}

#[track_caller]
fn read_success(request: RequestBuilder) -> Value {
    let response = request.send().unwrap();
    let (status, body) = (response.status(), response.text().unwrap());
    assert!(status.is_success(), "{status}: {body}");
    serde_json::from_str(&body).unwrap()
}

/// Returns `field` of each item of `list`.
fn extract_field(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

fn build_webhook(label_sets: &[Value]) -> Value {
    json!({"alerts": Vec::from_iter(label_sets.iter().map(|labels| json!({"status": "firing", "labels": labels})))})
}

/// Fires the alert `Slow` for both teams, and one without a group. Returns the incidents' ids, in that order.
fn fire_alerts(warden: &ServerProcess) -> [i64; 4] {
    let label_sets = [
        json!({"alertname": "Slow", "cluster": "default", "group": "PAY_CARD"}),
        json!({"alertname": "Slow", "cluster": "default", "group": "SHIP_PARCEL"}),
        json!({"alertname": "Slow", "cluster": "overseas", "group": "PAY_CARD"}),
        json!({"alertname": "Slow", "cluster": "default", "service": "parcel-service"}),
    ];
    warden.post("alertmanager", build_webhook(&label_sets));
    label_sets.map(|labels| {
        testbed::wait_until_some("the incident", || {
            let has_labels =
                |it: &&Value| ["alertname", "cluster", "group"].iter().all(|name| it[name] == labels[name]);
            warden.get("incidents")["incidents"].as_array().unwrap().iter().find(has_labels)?["id"].as_i64()
        })
    })
}

fn build_silence(matchers: Value, reason: &str) -> Value {
    json!({"matchers": matchers, "ends_at": "1h", "reason": reason})
}
