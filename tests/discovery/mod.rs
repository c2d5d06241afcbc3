//! Integration tests that every broker and every dead-letter queue is watched, whatever the cluster's set-up.

mod name_servers;
mod queues;

use testbed::{CommandOutput, ServerProcess, wait_until_equal};

use crate::BINARY;
const CHECK_ARGUMENTS: &[&str] = &["check", "--connect", "--config", "dlq-warden.yml"];

/// Waits until the archive has exactly `count` letters of `group`, and returns their keys, oldest first.
#[track_caller]
fn wait_for_archived_keys(server: &ServerProcess, group: &str, count: usize) -> Vec<String> {
    let list_keys = || -> Vec<String> {
        let page = server.get(&format!("letters?limit=500&group={group}"));
        page["letters"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .map(|letter| letter["keys"][0].as_str().unwrap().into())
            .collect()
    };
    wait_until_equal(&format!("the archived letters of {group}"), count, || list_keys().len());
    list_keys()
}

#[track_caller]
fn assert_reported(output: &CommandOutput, fragments: &[&str]) {
    let has_all_fragments = |line: &str| fragments.iter().all(|fragment| line.contains(fragment));
    assert!(output.stdout.lines().any(has_all_fragments), "no line has {fragments:?} in:\n{}", output.stdout);
}
