//! Authentication, authorization, and the rejection of invalid requests.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;
use testbed::{ServerProcess, http_client, wait_until_equal};

use crate::api::{
    assert_error_response,
    fixture::{OPERATOR_TOKEN, StoreFixture, VIEWER_TOKEN, build_config, build_letters, start_server},
};

#[test]
fn every_operation_requires_a_token_and_every_write_an_operator() {
    let warden = start_server(build_letters("G", 1));
    let document = warden.get("openapi.json");
    let paths = document["paths"].as_object().unwrap();
    assert!(["/groups", "/letters/{id}/body", "/jobs", "/audit"].iter().all(|path| paths.contains_key(*path)));
    for (path, operations) in paths {
        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let build_request =
                || http_client().request(method.parse().unwrap(), warden.url(&path[1..].replace("{id}", "1")));
            assert_error_response(build_request(), 401, "missing token");
            assert_error_response(build_request().bearer_auth("not-the-token-0123456789"), 401, "unknown token");
            if method == "GET"
                || ["/letters/search", "/letters/counts", "/letters/export", "/diagnosis"].contains(&&**path)
            {
                assert!(
                    ![401, 403].contains(&build_request().bearer_auth(VIEWER_TOKEN).send().unwrap().status().as_u16()),
                    "{path}"
                );
            } else {
                assert_error_response(build_request().bearer_auth(VIEWER_TOKEN), 403, "`reader` has role viewer");
            }
        }
    }
    assert_eq!([warden.get_status("openapi.json"), warden.get_status("no-such-call")], [Some(401); 2]);
    assert_eq!(warden.get("letters/1")["state"], "open");
}

#[test]
fn openapi_document_defines_every_referenced_schema() {
    let document = start_server(vec![]).get("openapi.json");
    let text = document.to_string();
    let referenced: Vec<_> =
        text.split("#/components/schemas/").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert!(referenced.contains(&"LetterSummary"));
    referenced.iter().for_each(|name| assert!(document["components"]["schemas"][name].is_object(), "{name}"));
}

#[test]
fn generated_token_is_private_persistent_and_found_by_the_cli() {
    let setup = StoreFixture::new(None).with_letters(build_letters("G", 1)).builder;
    let mut warden = setup.without_env("DLQ_WARDEN_TOKEN").without_env("DLQ_WARDEN_URL").start();
    let file = warden.data_dir().join("token");
    let token = fs::read_to_string(&file).unwrap();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    warden.restart();
    assert_eq!(fs::read_to_string(&file).unwrap(), token);
    assert!(!warden.read_log().contains(token.trim()));
    assert!(warden.run_cli(&["letters", "list"]).expect_success().contains("k1"));

    let other_server = start_server(vec![]);
    assert!(
        warden.run_cli(&["groups", "--url", other_server.address()]).expect_failure().contains("there is no token for")
    );
}

#[test]
fn reload_revokes_a_named_token() {
    let warden = start_server(vec![]);
    let status =
        || http_client().get(warden.url("groups")).bearer_auth(OPERATOR_TOKEN).send().unwrap().status().as_u16();
    assert_eq!(status(), 200);
    let file = fs::read_to_string(warden.working_directory().join("dlq-warden.yml")).unwrap();
    warden.write_config(&file.replace(OPERATOR_TOKEN, "its-successor-0123456789"));
    warden.reload();
    wait_until_equal("the old token's status", 401, status);
}

#[test]
fn weak_token_fails_startup() {
    let binary = crate::BINARY;
    let builder =
        ServerProcess::builder(binary, &build_config("tokens: {responder: {role: operator, token: hunter2}}"));
    for warden in
        [builder.spawn(), ServerProcess::builder(binary, &build_config("")).env("DLQ_WARDEN_TOKEN", "hunter2").spawn()]
    {
        assert!(!warden.wait_for_exit().success());
        assert!(
            warden.read_log().contains("at least 16") && !warden.read_log().contains("hunter2"),
            "{}",
            warden.read_log()
        );
    }
}

#[test]
fn invalid_requests_return_the_cause() {
    let warden = start_server(build_letters("ORDERS", 2));
    let invalid_paths = [
        ("letters?limit=1001", 400, "from 1 to 1000"),
        ("letters?limit=ten", 400, "limit"),
        ("letters?cursor=x", 400, "`cursor`"),
        ("letters?gruop=ORDERS", 400, "unknown field `gruop`"),
        ("letters?state=dead", 400, "`dead` is not a state"),
        ("letters?since=01/02/2027", 400, "year first"),
        ("letters?cluster=prod", 404, "choose from default"),
        ("letters/export?format=xlsx", 400, "format"),
        ("letters/one", 400, "must be an integer"),
        ("letters/99", 404, "letter 99 not found"),
        ("jobs/99", 404, "job 99 not found"),
        ("letter", 404, "openapi.json"),
    ];
    for (path, status, cause) in invalid_paths {
        assert_error_response(warden.build_request("GET", path), status, cause);
    }
    let jobs = [
        (json!({"action": "delete", "filter": {}}), 400, "action: unknown value `delete`"),
        (json!({"action": "discard"}), 400, "needs the key `filter`"),
        (json!({"action": "discard", "filter": {"grup": "ORDERS"}}), 400, "unknown key `grup`"),
        (json!({"action": "discard", "filter": {"group": ""}}), 400, "`group` is blank"),
        (json!({"action": "discard", "filter": {"group": "orders"}}), 404, "did you mean `ORDERS`?"),
        (json!({"action": "discard", "filter": {}, "rate": 5}), 400, "apply only to a resend"),
        (json!({"action": "reopen", "filter": {"state": "open"}}), 400, "only to letters that are discarded"),
        (json!({"action": "discard", "filter": {}, "reason": "x".repeat(1001)}), 400, "1000 characters"),
    ];
    for (body, status, cause) in jobs {
        assert_error_response(warden.build_request("POST", "jobs").json(&body), status, cause);
    }
    assert_error_response(warden.build_request("POST", "jobs").body("{\"action\": "), 400, "invalid JSON body");
    assert_error_response(warden.build_request("POST", "jobs").body(vec![b' '; (8 << 20) + 1]), 413, "8 MiB");
    assert_error_response(warden.build_request("PUT", "jobs"), 405, "method PUT is not allowed");
    assert_eq!(warden.get("jobs")["jobs"], json!([]));

    let body_with_bom_and_crlf = "\u{feff}{\"action\": \"discard\",\r\n\"filter\": {\"ids\": [1]}}\r\n";
    assert!(warden.build_request("POST", "jobs").body(body_with_bom_and_crlf).send().unwrap().status().is_success());
    assert_eq!(warden.get("letters/1")["state"], "discarded");
}
