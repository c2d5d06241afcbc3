//! `RocketMQDLQManualHandling`: a warning while letters are in `manual` or unattended in a `critical` group, and
//! critical while one in `manual` is recent.

use jiff::Timestamp;

use super::types::{AlertDefinition, AlertScope, AlertText};
use crate::{
    alerts::{
        condition_result::ConditionResult,
        promql::{
            rule::{RuleCondition, RuleDefinition, describe_group},
            selector::Selector,
        },
    },
    config::GroupPolicy,
    model::{GroupView, NotificationDetails, Severity, State},
};

pub(super) static DEFINITION: AlertDefinition = AlertDefinition {
    name: "RocketMQDLQManualHandling",
    scope: AlertScope::Group { evaluate, add_details, select_sample_state },
    rules: &[
        RuleDefinition {
            severity: Severity::Warning,
            build_condition: build_warning_condition,
            summary: "Dead letters need manual handling.",
            description: describe_group!(r#"letters awaiting manual handling: {{ $value | printf "%.0f" }}."#),
        },
        RuleDefinition {
            severity: Severity::Critical,
            build_condition: build_critical_condition,
            summary: "A new dead letter needs manual handling.",
            description: describe_group!(r#"letters awaiting manual handling: {{ $value | printf "%.0f" }}."#),
        },
    ],
    get_cooldown: |policy| policy.cooldown,
    notifies_resolution: true,
    inspect_command: None,
    english: AlertText {
        label: "Manual handling needed",
        firing_title: "{% set total = (manual or 0) + (unattended or 0) %}\
                       {{ total | number }} dead {% if total == 1 %}letter needs{% else %}letters need{% endif %} \
                       manual handling in {{ group }}",
        resolved_title: "dead letters that needed manual handling in {{ group }}",
        details: Some(
            "{% if unattended %}Letters of this critical group that will not be resent automatically, such as those \
             from before it was monitored: {{ unattended | number }}. Resend or discard them.{% endif %}",
        ),
    },
    chinese: AlertText {
        label: "死信需要人工处理",
        firing_title: "消费组 {{ group }} 有 {{ ((manual or 0) + (unattended or 0)) | number }} 条死信需要人工处理",
        resolved_title: "消费组 {{ group }} 已没有待人工处理的死信",
        details: Some(
            "{% if unattended %}该核心消费组有 {{ unattended | number }} 条死信不会被自动处理（例如开始监控之前产生的），\
             请重发或丢弃。{% endif %}",
        ),
    },
};

fn evaluate(group: &GroupView, policy: &GroupPolicy, now: Timestamp) -> Option<ConditionResult> {
    let window = *policy.alerts.manual_handling.as_ref()?.window;
    let has_manual_letters = group.manual > 0;
    let is_recent = group.last_manual_at.is_some_and(|last_manual_at| last_manual_at > now - window);
    let is_warning_only = !has_manual_letters && group.unattended > Some(0);
    let result = ConditionResult::immediate(has_manual_letters || is_warning_only, has_manual_letters && is_recent);
    Some(ConditionResult { is_warning_only, ..result })
}

fn add_details(group: &GroupView, details: &mut NotificationDetails) {
    details.unattended_count = group.unattended;
}

fn select_sample_state(group: &GroupView) -> Option<State> {
    Some(if group.manual > 0 { State::Manual } else { State::Open })
}

fn build_warning_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    policy.alerts.manual_handling.as_ref()?;
    let [manual, unattended] = ["manual_messages", "unattended_messages"].map(|metric| selector.max_by_group(metric));
    Some(RuleCondition::immediate(format!("{manual} > 0\nor {unattended} > 0")))
}

/// Compares a timestamp, because `increase` would miss a group's first letter.
fn build_critical_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let window_seconds = policy.alerts.manual_handling.as_ref()?.window.as_secs_f64();
    let has_manual_letters = format!("{} > 0", selector.max_by_group("manual_messages"));
    let last_manual_at = selector.max_by_group("last_manual_timestamp_seconds");
    Some(RuleCondition::immediate(format!("{has_manual_letters}\nand time() - {last_manual_at} < {window_seconds}")))
}
