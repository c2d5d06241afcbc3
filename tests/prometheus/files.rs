//! The generated rules file and the shipped Prometheus and Alertmanager configuration.

use std::{fs, process::Command};

use testbed::{ServerProcess, create_temp_directory, run_command};

use crate::prometheus::{BINARY, get_repository_path, read_repository_file};

const CONFIG: &str = "
database_file: /not/there
clusters: [{namesrv: 'mq:9876', access_key: warden, secret_key: '${NOT_SET}'}]
channels: {ops: {type: dingtalk, url: '${NOT_SET}'}}
escalations: {night: {critical: [{to: [ops]}]}}
groups:
  - {match: ORDER_*, critical: true, escalation: night, alerts: {backlog_warning: {above: 7, for: 1h30m}}}
";

#[test]
fn shipped_rules_match_the_default_configuration() {
    let printed = run_command(Command::new(BINARY).arg("rules").env_remove("DLQ_WARDEN_CONFIG"));
    assert!(
        printed == read_repository_file("rules/dlq-warden.rules.yml"),
        "run: cargo run -- rules > rules/dlq-warden.rules.yml"
    );
}

#[test]
fn rules_are_printed_without_secrets_and_each_has_a_runbook_section() {
    let rules =
        ServerProcess::builder(BINARY, CONFIG).run_cli(&["rules", "--config", "dlq-warden.yml"]).expect_success();
    assert!(rules.contains(r#"rocketmq_dlq_backlog_messages{group=~"ORDER_.*"}[5m])) > 7"#), "{rules}");
    let sections: Vec<_> = rules.lines().filter_map(|line| line.split_once("docs/runbook.md#")).collect();
    assert_eq!(sections.len(), rules.matches("- alert:").count());
    let runbook = read_repository_file("docs/runbook.md").to_lowercase();
    for (_, section) in sections {
        assert!(runbook.contains(&format!("\n## {section}\n")), "{section}");
    }
}

#[test]
fn misspelled_key_fails_instead_of_printing_the_default_rules() {
    let error_output = ServerProcess::builder(BINARY, "default: {critical: true}")
        .run_cli(&["rules", "-c", "dlq-warden.yml"])
        .expect_failure();
    assert!(error_output.contains("did you mean `defaults`?"), "{error_output}");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_files_and_each_alert_fires_on_time_with_its_annotations() {
    let directory = create_temp_directory("rules");
    let rules = ServerProcess::builder(BINARY, CONFIG)
        .run_cli(&["rules", "-c", "dlq-warden.yml", "--job", "dlq"])
        .expect_success();
    fs::write(directory.path().join("rules.yml"), rules).unwrap();
    run_command(Command::new("promtool").args(["check", "rules"]).arg(directory.path().join("rules.yml")));
    run_command(
        Command::new("promtool").args(["check", "config", "--lint-fatal"]).arg(get_repository_path("rules/scrape.yml")),
    );
    run_command(
        Command::new("promtool").args(["test", "rules"]).arg(get_repository_path("tests/prometheus/rules.test.yml")),
    );
}

#[test]
#[ignore = "needs amtool"]
fn only_self_monitoring_alerts_are_routed_to_the_independent_receiver() {
    let file = get_repository_path("rules/alertmanager.yml");
    run_command(Command::new("amtool").arg("check-config").arg(&file));
    let rules: serde_json::Value = yaml_serde::from_str(&read_repository_file("rules/dlq-warden.rules.yml")).unwrap();
    for (group, receiver) in [(0, "dlq-warden"), (2, "independent")] {
        for rule in rules["groups"][group]["rules"].as_array().unwrap() {
            let labels = [format!("alertname={}", rule["alert"]), format!("severity={}", rule["labels"]["severity"])];
            let routed = run_command(
                Command::new("amtool").args(["config", "routes", "test", "--config.file"]).arg(&file).args(labels),
            );
            assert_eq!(routed.trim(), receiver, "{rule}");
        }
    }
}
