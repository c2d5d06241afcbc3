//! The audit and the rate limit of failed sign-ins.

use std::{net::Ipv4Addr, thread};

use crate::BINARY;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::json;
use testbed::{ADMIN_TOKEN, ServerProcess, http_client, wait_until_equal};

use crate::api::fixture::{REPORTER_TOKEN, StoreFixture, build_config, on_each_database};

const WRONG_TOKEN: &str = "a-wrong-token-0123456789";
const METRICS_TOKEN: &str = "a-metrics-token-0123456789";

on_each_database!(failures_from_many_addresses_share_an_entry);

fn get_status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

/// Returns the sorted actor and detail of each failure in the audit log.
fn list_failures(warden: &ServerProcess) -> Vec<String> {
    let entries = warden.get("audit?action=sign_in_failed")["entries"].take();
    let format_entry =
        |entry: &serde_json::Value| ["actor", "detail"].map(|key| entry[key].as_str().unwrap()).join(" ");
    let mut failures: Vec<_> = entries.as_array().unwrap().iter().map(format_entry).collect();
    failures.sort();
    failures
}

#[test]
fn wrong_tokens_are_counted_and_limited_while_right_ones_work() {
    let warden = ServerProcess::start(BINARY, &build_config(&format!("metrics_token: {METRICS_TOKEN}")));
    let build_requests = |token: &str, metrics_token: &str| {
        [
            http_client().get(warden.url("groups")).bearer_auth(token),
            http_client().post(warden.url("/sign-in")).form(&[("token", token)]),
            http_client().get(warden.url("/metrics")).bearer_auth(metrics_token),
        ]
    };
    let send_wrong_tokens = || build_requests(WRONG_TOKEN, WRONG_TOKEN).map(get_status);
    assert_eq!(send_wrong_tokens(), [401; 3]);
    // 180 failures exceed the limit even if they span two windows.
    let statuses =
        thread::scope(|scope| [(); 60].map(|()| scope.spawn(send_wrong_tokens)).map(|task| task.join().unwrap()));
    assert!(statuses.as_flattened().iter().all(|status| [401, 429].contains(status)));
    assert!(statuses.as_flattened().contains(&429));
    assert_eq!(build_requests(ADMIN_TOKEN, METRICS_TOKEN).map(get_status), [200, 303, 200]);
    assert_eq!([warden.get_status("groups"), warden.get_status("/metrics")], [Some(401); 2]);

    wait_until_equal("attempts", vec![true; 3], || {
        list_failures(&warden).iter().map(|failure| failure.ends_with("; attempts: 61")).collect()
    });
    for (failure, entry_point) in list_failures(&warden).iter().zip(["api", "console", "metrics"]) {
        assert!(failure.starts_with(&format!("(anonymous) {entry_point} from 127.0.0.1: unknown token")), "{failure}");
    }
    let log = warden.read_log();
    assert_eq!((log.matches("a sign-in failed").count(), log.contains(WRONG_TOKEN)), (3, false));
}

fn failures_from_many_addresses_share_an_entry(fixture: StoreFixture) {
    let warden = fixture.start();
    warden.post("silences", json!({"matchers": {"group": "G"}, "ends_at": "2h", "reason": "planned work"}));
    for host in 1..=70 {
        let builder = Client::builder().no_proxy().tls_certs_only([]);
        let client = builder.local_address(Some(Ipv4Addr::new(127, 0, 1, host).into())).build().unwrap();
        assert_eq!(get_status(client.get(warden.url("groups")).bearer_auth(WRONG_TOKEN)), 401);
    }
    assert_eq!(get_status(http_client().post(warden.url("/sign-in")).form(&[("token", REPORTER_TOKEN)])), 403);
    let expected_last = [
        "(anonymous) further failures, above the limit of 20 entries an hour; attempts: 50",
        "app console from 127.0.0.1: the token can only report failures; attempts: 1",
    ];
    wait_until_equal("entries after the first 20", expected_last.map(String::from).to_vec(), || {
        list_failures(&warden).into_iter().skip(20).collect()
    });
    assert_eq!(warden.get("audit?action=silence")["entries"][0]["actor"], "admin");
}
