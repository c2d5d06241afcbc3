//! Tests of the console: in headless Chromium against a real broker and consumers, and over plain HTTP.

mod browser;
mod browser_limit;
mod diagnosis;
mod drafts;
mod error_states;
mod freshness;
mod incident;
mod layout;
mod lists;
mod on_call;
mod redaction;
mod results;
mod security;
mod single_sign_on;
mod timeline;
mod transforms;
mod workflows;

use testbed::{Cluster, ServerProcess, Version};

use crate::BINARY;
const VIEWER_TOKEN: &str = "a-viewers-token-0123456789";

fn get_shared_cluster() -> &'static Cluster {
    Cluster::shared(Version::V4_9_7)
}

/// Starts a server that ignores every group that `policies` do not match.
fn start_server(policies: &str, extra_yaml: &str) -> ServerProcess {
    let groups = format!("groups: [{policies}, {{match: '*', ignore: true}}]");
    let tokens = format!("tokens: {{reader: {{role: viewer, token: {VIEWER_TOKEN}}}}}");
    ServerProcess::start(
        BINARY,
        &format!("{}timezone: Asia/Shanghai\n{groups}\n{tokens}\n{extra_yaml}\n", get_shared_cluster().server_config()),
    )
}

/// Waits until `group` has `expected_count` open letters.
fn wait_for_open_letters(warden: &ServerProcess, group: &str, expected_count: u64) {
    testbed::wait_until_equal("open letters", Some(expected_count), || {
        warden.get(&format!("groups?group={group}"))["groups"][0]["open"].as_u64()
    });
}
