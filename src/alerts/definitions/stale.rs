//! `RocketMQDLQStale`: a warning when the oldest letter in the backlog exceeds a maximum age.

use jiff::Timestamp;

use super::types::{AlertDefinition, AlertScope, AlertText, select_backlog_state};
use crate::{
    alerts::{
        condition_result::ConditionResult,
        promql::{
            rule::{RuleCondition, RuleDefinition, describe_group},
            selector::Selector,
        },
    },
    config::GroupPolicy,
    model::{GroupView, Severity},
};

pub(super) static DEFINITION: AlertDefinition = AlertDefinition {
    name: "RocketMQDLQStale",
    scope: AlertScope::Group { evaluate, add_details: |_, _| {}, select_sample_state: select_backlog_state },
    rules: &[RuleDefinition {
        severity: Severity::Warning,
        build_condition,
        summary: "Old dead letters are still in the backlog.",
        description: describe_group!("the oldest letter was dead-lettered {{ $value | humanizeDuration }} ago."),
    }],
    get_cooldown: |policy| policy.alerts.stale.as_ref().map_or(policy.cooldown, |thresholds| thresholds.cooldown),
    notifies_resolution: true,
    inspect_command: None,
    english: AlertText {
        label: "Letters have waited too long",
        firing_title: "dead letters in {{ group }} have waited {{ oldest_seconds | duration }}",
        resolved_title: "old dead letters in {{ group }}",
        details: None,
    },
    chinese: AlertText {
        label: "死信长期未处理",
        firing_title: "消费组 {{ group }} 的死信已有 {{ oldest_seconds | duration }}无人处理",
        resolved_title: "消费组 {{ group }} 已没有长期未处理的死信",
        details: None,
    },
};

fn evaluate(group: &GroupView, policy: &GroupPolicy, now: Timestamp) -> Option<ConditionResult> {
    let max_age = *policy.alerts.stale.as_ref()?.older_than;
    let is_too_old = group.oldest_died_at.is_some_and(|died_at| died_at < now - max_age);
    Some(ConditionResult::immediate(is_too_old, false))
}

fn build_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let max_age_seconds = policy.alerts.stale.as_ref()?.older_than.as_secs_f64();
    let oldest_died_at = selector.max_by_group("oldest_message_timestamp_seconds");
    let backlog = selector.max_by_group("backlog_messages");
    Some(RuleCondition::immediate(format!("time() - {oldest_died_at} > {max_age_seconds}\nand {backlog} > 0")))
}
