//! Tests of the API and the command line, on the built binary and a prepopulated store. They need no broker.

mod access;
mod audit;
mod bounds;
mod command_line;
mod confirmation;
mod connections;
mod console_input;
mod failure_reports;
mod fixture;
mod gateway;
mod group_stats;
mod idempotency;
mod incidents;
mod jobs;
mod layering;
mod queries;
mod reading;
mod redaction;
mod report;
mod results;
mod scopes;
mod secrets;
mod sessions;
mod sign_in_failures;
mod silences;
mod single_sign_on;
mod transforms;

use reqwest::blocking::RequestBuilder;
use serde_json::Value;

/// Sends `request`, which must fail, and returns the status and the error message.
#[track_caller]
fn read_error_response(request: RequestBuilder) -> (u16, String) {
    let response = request.send().unwrap();
    let status = response.status().as_u16();
    let body: Value = response.json().expect("a JSON error response");
    (status, body["error"].as_str().unwrap_or_else(|| panic!("not an error response: {body}")).into())
}

#[track_caller]
fn assert_error_response(request: RequestBuilder, status: u16, expected_message: &str) {
    let actual = read_error_response(request);
    assert!(
        actual.0 == status && actual.1.contains(expected_message),
        "expected {status} with {expected_message:?}, got {actual:?}"
    );
}

fn extract_letter_ids(list: &Value) -> Vec<i64> {
    list["letters"].as_array().unwrap().iter().map(|letter| letter["id"].as_i64().unwrap()).collect()
}
