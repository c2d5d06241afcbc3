//! Tests of the shipped systemd unit, Kubernetes manifests and dashboard links.

use serde_json::Value;
use testbed::{FakeCluster, ServerProcess};

use crate::production::BINARY;

#[test]
fn reload_command_of_the_systemd_unit_fails_when_the_reload_fails() {
    let cluster = FakeCluster::start(1);
    let server = ServerProcess::start(BINARY, &cluster.server_config());
    let mut unit_lines = include_str!("../../deploy/dlq-warden.service").lines();
    let command = unit_lines.rfind(|line| line.starts_with("ExecReload=")).unwrap();
    let command = command.replace("$MAINPID", &server.process_id().to_string());
    let reload = |extra_config: &str| {
        server.write_config(&format!("{}{extra_config}", cluster.server_config()));
        server.run_cli(&Vec::from_iter(command.split(' ').skip(1)))
    };
    let get_reload_metric = || server.get_metric("rocketmq_dlq_config_last_reload_successful", &[]);

    assert!(reload("defaults: {ignor: true}").expect_failure().contains("did you mean `ignore`?"));
    // `check` accepts this file.
    let error_output = reload("  - {name: second, namesrv: '127.0.0.1:1'}").expect_failure();
    assert!(error_output.contains("a change to `clusters` needs a restart"), "{error_output}");
    assert_eq!(get_reload_metric(), Some(0.0));
    reload("defaults: {ignore: true}").expect_success();
    assert_eq!(get_reload_metric(), Some(1.0));
    server.stop();
    assert!(reload("").expect_failure().contains("no dlq-warden server has the process id"));
}

#[test]
fn statefulset_reads_a_corrected_configuration_without_a_new_pod() {
    let parse_yaml = |text| yaml_serde::from_str::<Value>(text).unwrap();
    let kustomization = parse_yaml(include_str!("../../deploy/kubernetes/kustomization.yaml"));
    let statefulset = parse_yaml(include_str!("../../deploy/kubernetes/statefulset.yaml"));
    let find_by_name = |list: &Value, name: &Value| {
        list.as_array().unwrap().iter().find(|item| item["name"] == *name).expect("no item has that name").clone()
    };
    let has_fixed_name = |volume_name: &str| {
        let volume = find_by_name(&statefulset["spec"]["template"]["spec"]["volumes"], &volume_name.into());
        let generator = find_by_name(&kustomization["configMapGenerator"], &volume["configMap"]["name"]);
        generator["options"]["disableNameSuffixHash"] == true
    };
    assert!(has_fixed_name("config") && !has_fixed_name("config-revision"));
    assert_eq!(statefulset["spec"]["podManagementPolicy"], "Parallel");
}

#[test]
fn dashboard_links_are_not_in_a_menu() {
    for text in [
        include_str!("../../dashboards/overview.json"),
        include_str!("../../dashboards/group.json"),
        include_str!("../../dashboards/itself.json"),
    ] {
        let dashboard: Value = serde_json::from_str(text).unwrap();
        let links = dashboard["links"].as_array().unwrap();
        assert_eq!(links.len(), 2);
        assert!(links.iter().all(|link| link["placement"].is_null() && link["asDropdown"] == false), "{links:?}");
    }
}
