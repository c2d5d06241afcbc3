//! `RocketMQDLQBlind`: a warning when a broker is unreachable, and critical when the whole cluster is.

use super::types::{AlertDefinition, AlertScope, AlertText};
use crate::{
    alerts::{
        condition_result::ConditionResult,
        promql::{
            rule::{RuleCondition, RuleDefinition},
            selector::Selector,
        },
    },
    config::GroupPolicy,
    model::{NotificationDetails, Severity, Snapshot},
};

pub(super) static DEFINITION: AlertDefinition = AlertDefinition {
    name: "RocketMQDLQBlind",
    scope: AlertScope::Cluster { evaluate, collect_details },
    rules: &[
        RuleDefinition {
            severity: Severity::Warning,
            build_condition: build_warning_condition,
            summary: "A broker cannot be read.",
            description: "Dead letters on part of cluster {{ $labels.cluster }} are not detected.",
        },
        RuleDefinition {
            severity: Severity::Critical,
            build_condition: build_critical_condition,
            summary: "A cluster cannot be read.",
            description: "Dead letters on cluster {{ $labels.cluster }} are not detected.",
        },
    ],
    get_cooldown: |policy| policy.cooldown,
    notifies_resolution: true,
    inspect_command: Some("dlq-warden brokers list"),
    english: AlertText {
        label: "Brokers cannot be read",
        firing_title: "{% if not critical %}part of {% endif %}cluster {{ cluster }} cannot be read",
        resolved_title: "cluster {{ cluster }} can be read again",
        details: Some(
            r#"{% if blind_brokers %}Unreadable brokers: {{ blind_brokers | join(", ") }}{% endif %}
               {% if on_hold %}They may belong to another cluster, so it is on hold. Run: dlq-warden clusters{% endif %}
               New dead letters there are not detected until it can be read again."#,
        ),
    },
    chinese: AlertText {
        label: "Broker 无法读取",
        firing_title: "集群 {{ cluster }} {% if not critical %}的部分 Broker {% endif %}无法读取",
        resolved_title: "集群 {{ cluster }} 已可正常读取",
        details: Some(
            r#"{% if blind_brokers %}无法读取的 Broker：{{ blind_brokers | join("、") }}{% endif %}
               {% if on_hold %}这些 Broker 可能属于另一个集群，已挂起。请执行：dlq-warden clusters{% endif %}
               恢复读取之前，新产生的死信不会被发现。"#,
        ),
    },
};

fn evaluate(snapshot: &Snapshot, policy: &GroupPolicy) -> Option<ConditionResult> {
    let for_duration = *policy.alerts.blind.as_ref()?.for_duration;
    Some(ConditionResult {
        warning: snapshot.is_partly_unreachable().then_some(for_duration),
        critical: snapshot.unreachable.is_some().then_some(for_duration),
        ..ConditionResult::default()
    })
}

fn collect_details(snapshot: &Snapshot) -> NotificationDetails {
    let unreachable_brokers = snapshot.brokers.iter().filter(|broker| broker.unreachable.is_some());
    NotificationDetails {
        unreachable_brokers: unreachable_brokers.map(|broker| broker.name.to_string()).collect(),
        is_on_hold: snapshot.hold.is_some(),
        ..NotificationDetails::default()
    }
}

fn build_warning_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let up_series = format!("{} or {}", selector.last_over_time("broker_up"), selector.last_over_time("up"));
    build_any_down_condition(policy, &up_series)
}

fn build_critical_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    build_any_down_condition(policy, &selector.last_over_time("up"))
}

fn build_any_down_condition(policy: &GroupPolicy, up_series: &str) -> Option<RuleCondition> {
    let for_duration = policy.alerts.blind.as_ref()?.for_duration;
    Some(RuleCondition { expression: format!("min by (cluster) ({up_series}) == 0"), for_duration })
}
