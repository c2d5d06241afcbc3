//! `RocketMQDLQBacklog`: a warning when the backlog stays above a threshold, and critical when a large one grows.

use std::time::Duration;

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
    model::{GroupView, NotificationDetails, Severity},
};

pub(super) static DEFINITION: AlertDefinition = AlertDefinition {
    name: "RocketMQDLQBacklog",
    scope: AlertScope::Group { evaluate, add_details, select_sample_state: select_backlog_state },
    rules: &[
        RuleDefinition {
            severity: Severity::Warning,
            build_condition: build_warning_condition,
            summary: "The dead-letter backlog is above its threshold.",
            description: describe_group!(r#"the backlog is {{ $value | printf "%.0f" }}."#),
        },
        RuleDefinition {
            severity: Severity::Critical,
            build_condition: build_critical_condition,
            summary: "A large backlog of dead letters is growing.",
            description: describe_group!(r#"the backlog is {{ $value | printf "%.0f" }}, and rising."#),
        },
    ],
    get_cooldown: |policy| policy.cooldown,
    notifies_resolution: true,
    inspect_command: None,
    english: AlertText {
        label: "Backlog of dead letters",
        firing_title: "{{ backlog | number }} dead letter{% if backlog != 1 %}s{% endif %} in {{ group }}",
        resolved_title: "the dead-letter backlog of {{ group }}",
        details: Some(
            "{% if recent_arrivals %}Dead-lettered recently, while others were closed: \
             {{ recent_arrivals | number }}{% endif %}",
        ),
    },
    chinese: AlertText {
        label: "死信积压",
        firing_title: "消费组 {{ group }} 积压 {{ backlog | number }} 条死信",
        resolved_title: "消费组 {{ group }} 的死信积压告警已解除",
        details: Some(
            "{% if recent_arrivals %}近期新增死信：{{ recent_arrivals | number }} 条（同期另有死信被处理）{% endif %}",
        ),
    },
};

fn evaluate(group: &GroupView, policy: &GroupPolicy, _now: Timestamp) -> Option<ConditionResult> {
    let (warning, critical) = (policy.alerts.backlog_warning.as_ref(), policy.alerts.backlog_critical.as_ref());
    if warning.is_none() && critical.is_none() {
        return None;
    }
    let exceeded_warning = warning.filter(|thresholds| group.backlog > thresholds.above);
    let exceeded_critical = critical.filter(|thresholds| group.backlog > thresholds.above);
    // Closed letters lower only the net growth, and reopened or returned ones raise only that.
    let growth = group.recent_arrivals.max(group.growth.try_into().unwrap_or(0));
    let is_critical = exceeded_critical.is_some_and(|thresholds| growth >= thresholds.min_growth);
    Some(ConditionResult {
        warning: exceeded_warning.map(|thresholds| *thresholds.for_duration),
        critical: is_critical.then_some(Duration::ZERO),
        // A large backlog that has stopped growing is not resolved, even if the warning is disabled.
        keeps_open: exceeded_critical.is_some(),
        ..ConditionResult::default()
    })
}

/// Reports the arrivals if the net growth understates them, and then omits a net growth that says the opposite.
fn add_details(group: &GroupView, details: &mut NotificationDetails) {
    if group.recent_arrivals.cast_signed() > group.growth.max(0) {
        details.recent_arrivals = Some(group.recent_arrivals);
        details.growth_per_second.take_if(|rate| *rate < 0.0);
    }
}

fn build_warning_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let thresholds = policy.alerts.backlog_warning.as_ref()?;
    let expression = format!("{} > {}", selector.max_by_group("backlog_messages"), thresholds.above);
    Some(RuleCondition { expression, for_duration: thresholds.for_duration })
}

fn build_critical_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let thresholds = policy.alerts.backlog_critical.as_ref()?;
    let backlog = selector.max_by_group("backlog_messages");
    let growth_rate = selector.max_by_group("growth_messages_per_second");
    let growth = format!("round({growth_rate} * {})", thresholds.growth_window.as_secs_f64());
    let (arrivals, min_growth) = (selector.max_by_group("recent_arrived_messages"), thresholds.min_growth);
    let expression =
        format!("{backlog} > {}\nand ({arrivals} >= {min_growth}\nor {growth} >= {min_growth})", thresholds.above);
    Some(RuleCondition::immediate(expression))
}
