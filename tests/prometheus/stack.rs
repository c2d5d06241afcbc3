//! Runs Prometheus and Alertmanager on the shipped configuration, with test addresses and shorter intervals.

use std::{fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;
use testbed::{ADMIN_TOKEN, MockWebhook, Process, ServerProcess, allocate_port, create_temp_directory, http_client};

use crate::prometheus::read_repository_file;

/// A running Prometheus and Alertmanager. Both stop when it is dropped.
pub struct MonitoringStack {
    prometheus_address: String,
    processes: [Process; 2],
    _directory: TempDir,
}

impl MonitoringStack {
    /// Scrapes `server` and routes alerts to it, except the self-monitoring ones, which go to `independent_receiver`.
    pub fn start(server: &ServerProcess, independent_receiver: &MockWebhook) -> Self {
        let directory = create_temp_directory("prometheus");
        let [prometheus, alertmanager] = [(); 2].map(|()| format!("127.0.0.1:{}", allocate_port()));
        let write_file = |name: &str, text: &str| fs::write(directory.path().join(name), text).unwrap();
        let read_and_replace = |file: &str, replacements: &[(&str, &str)]| {
            replacements.iter().fold(read_repository_file(file), |text, (from, to)| {
                assert!(text.contains(from), "{file} lacks {from}");
                text.replace(from, to)
            })
        };
        write_file("token", ADMIN_TOKEN);
        write_file("dlq-warden.rules.yml", &server.run_cli(&["rules", "--config", "dlq-warden.yml"]).expect_success());
        let scrape = [("127.0.0.1:5558", server.address()), ("127.0.0.1:9093", &alertmanager), ("15s", "1s")];
        write_file(
            "prometheus.yml",
            &format!("global: {{evaluation_interval: 1s}}\n{}", read_and_replace("rules/scrape.yml", &scrape)),
        );
        let routes = [
            ("127.0.0.1:5558", server.address()),
            ("http://127.0.0.1:8060/dingtalk/ops/send", &independent_receiver.url("/")),
            ("/etc/alertmanager/dlq-warden-token", "token"),
            ("10s", "0s"),
            ("30s", "1s"),
        ];
        write_file("alertmanager.yml", &read_and_replace("rules/alertmanager.yml", &routes));

        let start_process = |program: &str, address: &str, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.current_dir(&directory).arg(format!("--web.listen-address={address}")).args(arguments);
            Process::spawn(&mut command, &directory.path().join(format!("{program}.log")))
        };
        let alertmanager_arguments =
            ["--config.file=alertmanager.yml", "--storage.path=notified", "--cluster.listen-address="];
        // The short resend delay covers an alert that fires before Alertmanager is listening.
        let prometheus_arguments =
            ["--config.file=prometheus.yml", "--storage.tsdb.path=series", "--rules.alert.resend-delay=10s"];
        let processes = [
            start_process("prometheus-alertmanager", &alertmanager, &alertmanager_arguments),
            start_process("prometheus", &prometheus, &prometheus_arguments),
        ];
        Self { prometheus_address: prometheus, processes, _directory: directory }
    }

    /// Runs `expression` as an instant query and returns its series.
    pub fn query(&self, expression: &str) -> Vec<Value> {
        self.processes.iter().for_each(Process::assert_running);
        let request = http_client()
            .post(format!("http://{}/api/v1/query", self.prometheus_address))
            .form(&[("query", expression)]);
        let response: Value = request.send().unwrap().json().unwrap();
        response["data"]["result"].as_array().unwrap_or_else(|| panic!("{expression}: {response}")).clone()
    }
}
