//! `RocketMQDLQArchiveIncomplete`: archiving has stopped, or records recently expired before they were archived.
//!
//! It is critical if a `critical` group's queue cannot even be counted, since no other alert can then see its letters.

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
    model::{ArchiveGap, GroupView, NotificationDetails, Severity},
};

pub(super) static DEFINITION: AlertDefinition = AlertDefinition {
    name: "RocketMQDLQArchiveIncomplete",
    scope: AlertScope::Group { evaluate, add_details, select_sample_state: select_backlog_state },
    rules: &[
        RuleDefinition {
            severity: Severity::Warning,
            build_condition: build_warning_condition,
            summary: "Dead letters are missing from the archive.",
            description: describe_group!("the archive is full, a queue is unreadable, or records expired unread."),
        },
        RuleDefinition {
            severity: Severity::Critical,
            build_condition: build_critical_condition,
            summary: "A dead-letter queue of a critical group cannot be read.",
            description: describe_group!("new dead letters are not detected."),
        },
    ],
    get_cooldown: |policy| policy.cooldown,
    notifies_resolution: true,
    inspect_command: None,
    english: AlertText {
        label: "The archive is incomplete",
        firing_title: "dead letters of {{ group or cluster }} are missing from the archive",
        resolved_title: "the incomplete archive of {{ group or cluster }}",
        details: Some(
            "{% if archive_full %}The archive is full. Close old letters, or raise its size limit.{% endif %}
             {% if unreadable_queue %}A dead-letter queue cannot be read. Check its permissions.{% endif %}
             {% if store_unavailable %}The store is unavailable. The letters are still on the brokers.{% endif %}
             {% if lost %}Expired before they were archived: {{ lost | number }}{% endif %}",
        ),
    },
    chinese: AlertText {
        label: "归档不完整",
        firing_title: "{{ group or cluster }} 有死信未能归档",
        resolved_title: "{{ group or cluster }} 的归档告警已解除",
        details: Some(
            "{% if archive_full %}归档空间已满。请处理旧死信，或调大归档上限。{% endif %}
             {% if unreadable_queue %}有死信队列无法读取，请检查权限。{% endif %}
             {% if store_unavailable %}存储不可用，死信仍保留在 Broker 上。{% endif %}
             {% if lost %}归档前已过期：{{ lost | number }} 条{% endif %}",
        ),
    },
};

fn evaluate(group: &GroupView, policy: &GroupPolicy, now: Timestamp) -> Option<ConditionResult> {
    policy.alerts.archive_incomplete.as_ref()?;
    let has_recent_loss = group.last_lost_at.is_some_and(|last_lost_at| last_lost_at > now - *policy.cooldown);
    let is_blind = policy.critical && group.has_unreadable_offset;
    Some(ConditionResult {
        critical: policy.alerts.blind.as_ref().filter(|_| is_blind).map(|blind| *blind.for_duration),
        ..ConditionResult::immediate(group.archive_gap.is_some() || has_recent_loss, false)
    })
}

fn add_details(group: &GroupView, details: &mut NotificationDetails) {
    match group.archive_gap {
        Some(ArchiveGap::Full) => details.is_archive_full = true,
        Some(ArchiveGap::Unreadable(_)) => details.has_unreadable_queue = true,
        Some(ArchiveGap::Unwritable(_)) => details.is_store_unavailable = true,
        None => {}
    }
    details.lost_count = Some(group.lost_open);
}

fn build_warning_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    policy.alerts.archive_incomplete.as_ref()?;
    let is_stopped = selector.max_by_group("archive_stopped");
    let last_lost_at = selector.max_by_group("last_lost_timestamp_seconds");
    let cooldown_seconds = policy.cooldown.as_secs_f64();
    Some(RuleCondition::immediate(format!("{is_stopped} == 1\nor time() - {last_lost_at} < {cooldown_seconds}")))
}

fn build_critical_condition(policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    policy.alerts.archive_incomplete.as_ref()?;
    let expression = format!("{} == 1", selector.max_by_group("offset_unreadable"));
    let for_duration = policy.alerts.blind.as_ref()?.for_duration;
    Some(RuleCondition { expression, for_duration }.restrict_to_critical_groups(selector))
}
