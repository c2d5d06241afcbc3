//! People whom a trusted gateway names in headers.

use crate::BINARY;
use reqwest::blocking::RequestBuilder;
use serde_json::json;
use testbed::{Postgres, ServerProcess, http_client, wait_until};

use crate::api::{
    assert_error_response,
    fixture::{VIEWER_TOKEN, build_config},
    single_sign_on::{assert_page, reload_config},
};

fn build_gateway_config() -> String {
    build_config(&format!(
        "tokens: {{reader: {{role: viewer, token: {VIEWER_TOKEN}}}}}
auth:
  proxy: {{user_header: X-Forwarded-User, teams_header: X-Forwarded-Groups, trusted_addresses: [127.0.0.0/30]}}
  bindings: [{{team: 支付, role: operator}}, {{team: support, role: viewer}}]"
    ))
}

fn add_person(request: RequestBuilder, name: &str, teams: &str) -> RequestBuilder {
    request.header("x-forwarded-user", name.as_bytes()).header("x-forwarded-groups", teams.as_bytes())
}

fn fetch_page(request: RequestBuilder) -> (u16, String) {
    let response = request.send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

fn read_form_token(warden: &ServerProcess, name: &str) -> String {
    let preview_url = warden.url("/silences/new?group=G&ends_at=2h&reason=work");
    let (_, page) = fetch_page(add_person(http_client().get(preview_url), name, "支付"));
    page.split(r#"name="form_token" value=""#).nth(1).unwrap().split('"').next().unwrap().into()
}

fn build_silence_form(warden: &ServerProcess, form_token: &str) -> RequestBuilder {
    let fields = [("form_token", form_token), ("group", "G"), ("ends_at", "2h"), ("reason", "planned work")];
    add_person(http_client().post(warden.url("/silences")).form(&fields), "主值班", "staff, 支付")
}

#[test]
fn headers_are_believed_only_from_a_trusted_address() {
    let config = build_gateway_config();
    let warden = ServerProcess::start(BINARY, &config);
    let build_request = |path, teams| add_person(http_client().get(warden.url(path)), "admin", teams);
    let page = fetch_page(build_request("/", "support"));
    assert!(!page.1.contains("sign-out"));
    assert_page(page, 200, "proxy:admin");
    assert_page(fetch_page(build_request("groups", "staff,support")), 200, "groups");
    assert_page(fetch_page(build_request("/", "staff")), 403, "none of your teams has access");
    assert_error_response(build_request("groups", ""), 403, "no entry of `auth.bindings` matches");
    assert_error_response(add_person(build_request("groups", "支付"), "b", "support"), 401, "is repeated");
    assert_error_response(build_request("groups", "支付").bearer_auth("wrong"), 401, "unknown token");
    assert_page(fetch_page(build_request("/", "支付").bearer_auth("wrong")), 401, "does not know that token");
    assert_page(fetch_page(build_request("/", "支付").bearer_auth(VIEWER_TOKEN)), 200, ">reader ");

    reload_config(&warden, &config.replace("127.0.0.0/30", "127.0.0.2"));
    let request = build_request("groups", "支付").header("x-forwarded-for", "127.0.0.2");
    assert_error_response(request, 401, "not in `auth.proxy.trusted_addresses`");
    assert_page(fetch_page(build_request("/", "支付")), 401, "did not come through a trusted gateway");
    wait_until("the audit entry", || {
        warden.get("audit?action=sign_in_failed").to_string().contains("trusted_addresses")
    });

    reload_config(&warden, config.split("auth:").next().unwrap());
    assert_error_response(build_request("groups", "支付"), 401, "missing token");
}

#[test]
fn forms_and_the_api_are_protected_from_csrf() {
    let warden = ServerProcess::start(BINARY, &build_gateway_config());
    let form_token = read_form_token(&warden, "主值班");
    let build_api_request = |teams| {
        let silence = json!({"matchers": {"group": "G"}, "ends_at": "2h", "reason": "planned work"});
        add_person(http_client().post(warden.url("silences")).json(&silence), "主值班", teams)
    };
    let build_read_request = |path| add_person(http_client().get(warden.url(path)), "主值班", "支付");
    for request in [
        build_silence_form(&warden, ""),
        build_silence_form(&warden, &read_form_token(&warden, "secondary")),
        build_silence_form(&warden, &form_token).header("sec-fetch-site", "same-site"),
        build_api_request("支付"),
        build_api_request("支付").header("x-requested-with", "a").header("sec-fetch-site", "cross-site"),
        build_read_request("letters").header("sec-fetch-site", "cross-site").header("sec-fetch-dest", "script"),
        build_read_request("/letters").header("sec-fetch-site", "cross-site").header("sec-fetch-dest", "image"),
    ] {
        assert_page(fetch_page(request), 403, "CSRF");
    }
    assert_error_response(build_api_request("support").header("x-requested-with", "a"), 403, "has role viewer");
    assert_eq!(warden.get("silences")["silences"], json!([]));

    let link =
        build_read_request("/letters").header("sec-fetch-site", "cross-site").header("sec-fetch-dest", "document");
    assert_eq!(fetch_page(link).0, 200);
    assert_eq!(fetch_page(build_silence_form(&warden, &form_token)).0, 303);
    build_api_request("支付").header("x-requested-with", "a").send().unwrap().error_for_status().unwrap();
    let entries = warden.get("audit?action=silence")["entries"].take();
    assert_eq!([&entries[0]["actor"], &entries[1]["actor"]], ["proxy:主值班"; 2]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn form_of_one_replica_is_accepted_by_another() {
    let config = format!("{}database: '{}'", build_gateway_config(), Postgres::shared().create_database());
    let [first, second] = [(); 2].map(|()| ServerProcess::start(BINARY, &config));
    assert_eq!(fetch_page(build_silence_form(&second, &read_form_token(&first, "主值班"))).0, 303);
}
