//! `RocketMQMessageRetrying`: messages fail repeatedly, but have not reached the dead-letter queue yet.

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
    model::{GroupView, NotificationDetails, Severity, State},
};

pub(super) static DEFINITION: AlertDefinition = AlertDefinition {
    name: "RocketMQMessageRetrying",
    scope: AlertScope::Group { evaluate, add_details, select_sample_state },
    rules: &[
        RuleDefinition {
            severity: Severity::Warning,
            build_condition: build_warning_condition,
            summary: "Messages keep failing, and will be dead-lettered.",
            description: describe_group!(r#"messages that keep failing: {{ $value | printf "%.0f" }}."#),
        },
        RuleDefinition {
            severity: Severity::Critical,
            build_condition: build_critical_condition,
            summary: "A consumer is failing, and its messages will be dead-lettered.",
            description: describe_group!(r#"messages that keep failing: {{ $value | printf "%.0f" }}."#),
        },
    ],
    get_cooldown: |policy| policy.cooldown,
    // The condition also clears when the messages are dead-lettered, so "resolved" would be misleading.
    notifies_resolution: false,
    inspect_command: None,
    english: AlertText {
        label: "Messages keep failing",
        firing_title: "{{ retrying | number }} {% if retrying == 1 %}message keeps{% else %}messages keep{% endif %} \
                       failing in {{ group }}",
        resolved_title: "failing messages in {{ group }}",
        details: None,
    },
    chinese: AlertText {
        label: "消息反复消费失败",
        firing_title: "消费组 {{ group }} 有 {{ retrying | number }} 条消息反复消费失败",
        resolved_title: "消费组 {{ group }} 的消息重试告警已解除",
        details: None,
    },
};

fn evaluate(group: &GroupView, policy: &GroupPolicy, _now: Timestamp) -> Option<ConditionResult> {
    let thresholds = policy.alerts.retrying.as_ref()?;
    let (message_count, persistent_count) =
        group.retries.as_ref().map_or((0, 0), |retries| (retries.messages, retries.persistent_messages));
    let warning_threshold = if policy.critical { 1 } else { thresholds.messages };
    // A group with little traffic never reaches `critical_messages`. Several persistent messages are neither one poison
    // message, nor a restart of the consumer, whose failures end sooner.
    let is_outage = policy.critical && persistent_count >= thresholds.persistent_messages;
    let is_critical = is_outage || message_count >= thresholds.critical_messages;
    Some(ConditionResult::immediate(message_count >= warning_threshold, is_critical))
}

fn add_details(group: &GroupView, details: &mut NotificationDetails) {
    if let Some(retries) = &group.retries {
        details.retrying_count = Some(retries.messages);
        details.max_attempts = Some(retries.max_attempts.into());
        details.keys = retries.keys.iter().take(NotificationDetails::MAX_KEYS).cloned().collect();
    }
}

/// The keys of the failing messages replace those of archived letters.
fn select_sample_state(group: &GroupView) -> Option<State> {
    select_backlog_state(group).filter(|_| group.retries.is_none())
}

fn build_warning_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let any_group = build_count_condition(selector, policy.alerts.retrying.as_ref()?.messages);
    let critical_group = build_count_condition(selector, 1).restrict_to_critical_groups(selector);
    Some(RuleCondition::immediate(format!("{}\nor {}", any_group.expression, critical_group.expression)))
}

fn build_critical_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let thresholds = policy.alerts.retrying.as_ref()?;
    let any_group = build_count_condition(selector, thresholds.critical_messages).expression;
    // Only `critical` groups have this series.
    let persistent_count = selector.max_by_group("retrying_persistent_messages");
    Some(RuleCondition::immediate(format!("{any_group}\nor {persistent_count} >= {}", thresholds.persistent_messages)))
}

fn build_count_condition(selector: &Selector, min_message_count: u64) -> RuleCondition {
    RuleCondition::immediate(format!("{} >= {min_message_count}", selector.max_by_group("retrying_messages")))
}
