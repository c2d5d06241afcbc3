//! Signing out, and sessions across replicas, store outages and purges.

use crate::BINARY;
use dlq_warden::{
    model::Person,
    store::{
        Store,
        sessions::{self, SessionRow},
    },
};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use testbed::{
    ADMIN_TOKEN, CookieClient, OidcProvider, Postgres, ServerProcess, http_client, wait_until_equal, wait_until_some,
};

use crate::api::{
    fixture::{StoreFixture, build_config, on_each_database},
    single_sign_on::{BINDINGS, build_oidc_config, list_users},
};

on_each_database!(sign_out_ends_only_that_token_session);
on_each_database!(expired_sessions_are_purged);

fn sign_in_with_token(warden: &ServerProcess) -> CookieClient {
    let mut client = CookieClient::default();
    let response = client.send_request(http_client().post(warden.url("/sign-in")).form(&[("token", ADMIN_TOKEN)]));
    assert_eq!(response.status(), 303);
    client
}

/// Signs out a copy of `client`, so that `client` keeps the cookie.
fn sign_out(warden: &ServerProcess, client: &CookieClient) {
    assert_eq!(client.clone().submit_form(&warden.url("/incidents"), &warden.url("/sign-out"), &[]), 303);
}

fn get_status(warden: &ServerProcess, client: &CookieClient) -> u16 {
    client.clone().get_page(&warden.url("/incidents")).0
}

fn wait_for_store_up(warden: &ServerProcess, is_up: bool) {
    warden.wait_for_metric("rocketmq_dlq_store_up", &[], is_up.into());
}

/// Opens an incident, acknowledges it in the console as `client`, and returns who is recorded.
fn acknowledge_new_incident(warden: &ServerProcess, client: &CookieClient, name: &str) -> String {
    let alert = json!({"alerts": [{"status": "firing", "labels": {"alertname": name, "group": name}}]});
    wait_until_some("the alert to be accepted", || {
        warden.build_request("POST", "alertmanager").json(&alert).send().unwrap().error_for_status().ok()
    });
    let id = wait_until_some("the incident", || {
        let incidents = warden.get("incidents")["incidents"].take();
        incidents.as_array()?.iter().find(|incident| incident["alertname"] == name)?["id"].as_i64()
    });
    let url = warden.url(&format!("/incidents/{id}/ack"));
    assert_eq!(client.clone().submit_form(&warden.url("/incidents"), &url, &[]), 303);
    warden.get(&format!("incidents/{id}"))["acknowledged"]["by"].as_str().unwrap().into()
}

fn sign_out_ends_only_that_token_session(fixture: StoreFixture) {
    let mut warden = fixture.start();
    let [ended, other] = [(); 2].map(|()| sign_in_with_token(&warden));
    sign_out(&warden, &ended);
    assert_eq!([get_status(&warden, &ended), get_status(&warden, &other)], [401, 200]);
    warden.restart();
    assert_eq!([get_status(&warden, &ended), get_status(&warden, &other)], [401, 200]);
}

fn expired_sessions_are_purged(fixture: StoreFixture) {
    let database_url = fixture.database_url.clone();
    let fixture = fixture.write_store(|db| {
        for (key, hours) in [("expired", -2), ("current", 2)] {
            let expires_at = Timestamp::now() + SignedDuration::from_hours(hours);
            let person = Some(Person { name: "oidc:responder".into(), teams: vec!["支付".into()] });
            sessions::save_session(db, &SessionRow { key: key.into(), expires_at, person })?;
        }
        Ok(())
    });
    let warden = fixture.start();
    let list_rows = async || {
        let store = Store::open_read_only(warden.data_dir(), database_url.as_deref()).await?;
        store.unwrap().read(|db| sessions::list_sessions_after(db, 0)).await
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    wait_until_equal("stored sessions", vec!["current".to_owned()], || {
        runtime.block_on(list_rows()).unwrap().into_iter().map(|row| row.key).collect()
    });
}

/// Returns two replicas, and their provider, which redirects to the first.
fn start_replicas(database_url: &str) -> (ServerProcess, ServerProcess, OidcProvider) {
    let provider = OidcProvider::start(None);
    let config = format!("{}database: '{database_url}'", build_oidc_config(&provider.client_config(), BINDINGS));
    let first = ServerProcess::start(BINARY, &config);
    let second = ServerProcess::start(BINARY, &config.replace("{url}", &first.url("/")));
    provider.configure(&first.url("/"), &list_users(), false);
    (first, second, provider)
}

fn sign_in_with_provider(warden: &ServerProcess) -> CookieClient {
    let mut client = CookieClient::default();
    assert_eq!(client.sign_in(&warden.url("/"), "u1").0, 303);
    client
}

#[test]
#[ignore = "needs Node.js and PostgreSQL"]
fn replicas_share_a_session_and_its_sign_out() {
    let (first, second, _provider) = start_replicas(&Postgres::shared().create_database());
    // The person's sign-in starts at the second replica, and ends at the first.
    for client in [sign_in_with_provider(&second), sign_in_with_token(&first)] {
        assert_eq!([get_status(&first, &client), get_status(&second, &client)], [200, 200]);
        sign_out(&second, &client);
        assert_eq!([get_status(&first, &client), get_status(&second, &client)], [401, 401]);
    }
}

#[test]
#[ignore = "needs Node.js and PostgreSQL"]
fn sessions_work_during_a_store_outage_and_ended_ones_stay_ended() {
    let postgres = Postgres::start();
    let (first, second, _provider) = start_replicas(&postgres.create_database());
    let [person, ended_person] = [(); 2].map(|()| sign_in_with_provider(&first));
    let [token, ended_token] = [(); 2].map(|()| sign_in_with_token(&first));
    sign_out(&second, &ended_person);
    sign_out(&second, &ended_token);
    assert_eq!(get_status(&first, &person), 200);

    postgres.stop();
    wait_for_store_up(&first, false);
    assert_eq!(acknowledge_new_incident(&first, &person, "First"), "oidc:responder");
    assert_eq!(acknowledge_new_incident(&first, &sign_in_with_token(&first), "Second"), "admin");
    let new_person = sign_in_with_provider(&first);
    sign_out(&first, &person);
    let clients = [&person, &ended_person, &ended_token, &token, &new_person];
    assert_eq!(clients.map(|client| get_status(&first, client)), [401, 401, 401, 200, 200]);
    assert_eq!(http_client().get(first.url("groups")).bearer_auth("wrong").send().unwrap().status(), 401);

    postgres.restart();
    wait_until_equal("the other replica", [401, 401, 401, 200, 200], || {
        clients.map(|client| get_status(&second, client))
    });
    wait_for_store_up(&first, true);
    wait_until_equal("failures from the outage", json!("api from 127.0.0.1: unknown token; attempts: 1"), || {
        first.get("audit?action=sign_in_failed")["entries"][0]["detail"].clone()
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn token_signs_in_when_the_store_is_down_from_the_start() {
    let postgres = Postgres::start();
    let database_url = postgres.create_database();
    postgres.stop();
    let warden = ServerProcess::start(BINARY, &build_config(&format!("database: '{database_url}'")));
    assert_eq!(acknowledge_new_incident(&warden, &sign_in_with_token(&warden), "First"), "admin");
}
