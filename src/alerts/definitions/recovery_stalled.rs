//! `RocketMQDLQRecoveryStalled`: letters have been overdue for too long. It is critical in a `critical` group.

use std::time::Duration;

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
    config::{GroupPolicy, Period},
    model::{GroupView, Language, NotificationDetails, OverdueCause, Severity, State},
};

const MAX_PENDING_DURATION: Duration = Duration::from_mins(1);
/// The cause is queried, because a label would start a new alert whenever the cause changes.
const DESCRIPTION: &str = describe_group!(
    r#"letters have been overdue for {{ $value | humanizeDuration }}.{{ with printf "rocketmq_dlq_overdue_cause_info{cluster=%q, group=%q}" $labels.cluster $labels.group | query }} Cause: {{ . | first | label "cause" }}.{{ end }}"#
);

pub(super) static DEFINITION: AlertDefinition = AlertDefinition {
    name: "RocketMQDLQRecoveryStalled",
    scope: AlertScope::Group { evaluate, add_details, select_sample_state },
    rules: &[
        RuleDefinition {
            severity: Severity::Warning,
            build_condition: |policy, selector| build_condition("overdue_age_seconds", policy, selector),
            summary: "Dead letters are not being recovered.",
            description: DESCRIPTION,
        },
        RuleDefinition {
            severity: Severity::Critical,
            build_condition: |policy, selector| build_condition("critical_overdue_age_seconds", policy, selector),
            summary: "Dead letters of a critical group are not being recovered.",
            description: DESCRIPTION,
        },
    ],
    get_cooldown: |policy| policy.cooldown,
    notifies_resolution: true,
    inspect_command: None,
    english: AlertText {
        label: "Recovery has stalled",
        firing_title: "recovery of {{ group }} has stalled\
                       {% if overdue %}, with {{ overdue | number }} letter{% if overdue != 1 %}s{% endif %} overdue\
                       {% endif %}",
        resolved_title: "the stalled recovery of {{ group }}",
        details: Some(
            "{% if overdue_cause %}Overdue for {{ overdue_seconds | duration }}. \
             {{ overdue_cause | explain_overdue_cause }}{% endif %}",
        ),
    },
    chinese: AlertText {
        label: "死信处理停滞",
        firing_title: "消费组 {{ group }} 的死信处理已停滞\
                       {% if overdue %}，{{ overdue | number }} 条逾期未处理{% endif %}",
        resolved_title: "消费组 {{ group }} 已没有逾期未处理的死信",
        details: Some(
            "{% if overdue_cause %}已逾期 {{ overdue_seconds | duration }}。\
             {{ overdue_cause | explain_overdue_cause }}{% endif %}",
        ),
    },
};

/// Splits `recovery_stalled.for` into the age that letters must exceed, and how long that must then hold. The latter
/// lets recovery catch up on letters that are long overdue when it starts, as after a downtime.
fn split_for_duration(policy: &GroupPolicy) -> Option<(Duration, Duration)> {
    let for_duration = *policy.alerts.recovery_stalled.as_ref()?.for_duration;
    let pending_duration = Duration::from_secs(for_duration.as_secs() / 5).min(MAX_PENDING_DURATION);
    Some((for_duration - pending_duration, pending_duration))
}

fn evaluate(group: &GroupView, policy: &GroupPolicy, _now: Timestamp) -> Option<ConditionResult> {
    let (max_age, pending_duration) = split_for_duration(policy)?;
    let Some(overdue) = &group.overdue else { return Some(ConditionResult::default()) };
    Some(ConditionResult {
        warning: (overdue.age > max_age).then_some(pending_duration),
        critical: (overdue.critical_age > Some(max_age)).then_some(pending_duration),
        is_warning_only: overdue.age > max_age && overdue.critical_age.is_some_and(|age| age <= max_age),
        ..ConditionResult::default()
    })
}

fn build_condition(age_metric: &str, policy: &GroupPolicy, selector: &Selector) -> Option<RuleCondition> {
    let (max_age, pending_duration) = split_for_duration(policy)?;
    let expression = format!("{} > {}", selector.max_by_group(age_metric), max_age.as_secs_f64());
    Some(RuleCondition { expression, for_duration: Period(pending_duration) })
}

fn add_details(group: &GroupView, details: &mut NotificationDetails) {
    if let Some(overdue) = &group.overdue {
        details.overdue_count = Some(overdue.letter_count);
        details.overdue_seconds = Some(overdue.age.as_secs());
        details.overdue_cause = overdue.cause;
    }
}

fn select_sample_state(group: &GroupView) -> Option<State> {
    Some(if group.open > 0 { State::Open } else { State::Resending })
}

/// Returns what `cause` means and what an operator can do, as plain text for notifications and the console.
pub fn explain_overdue_cause(cause: OverdueCause, language: Language) -> &'static str {
    use OverdueCause::*;
    let (english, chinese) = match cause {
        NoConsumer => (
            "No consumer of the group is online. Start one, and the letters are resent.",
            "该消费组没有在线的消费者。消费者上线后会自动重发。",
        ),
        Behind => (
            "Letters become due faster than they are resent. Check the consumer's speed and the group's resend rate.",
            "重发速度跟不上死信的产生速度。请检查消费者的处理速度和该消费组的重发速率。",
        ),
        NotSent => (
            "Nothing is being resent. Check that a consumer of the group is online, and read dlq-warden's log.",
            "死信没有被重发。请确认该消费组有在线的消费者，并查看 dlq-warden 的日志。",
        ),
        Paused => ("An operator paused recovery, and has not resumed it.", "重发被手动暂停，至今未继续。"),
        Restored => (
            "Recovery has been paused since the store was restored from a backup. Check what was resent, then resume.",
            "数据从备份还原后，重发一直处于暂停状态。请核对已重发的死信，再继续重发。",
        ),
        Breaker => ("Nothing is resent while the circuit breaker is open.", "熔断期间不会自动重发。"),
        Refused => ("Nothing is resent while the broker refuses sends.", "Broker 拒绝写入期间无法重发。"),
        Held => (
            "Recovery is held, because the brokers may belong to another cluster. dlq-warden's log names the command.",
            "当前 Broker 可能属于另一个集群，重发已挂起。请按 dlq-warden 日志中给出的命令确认。",
        ),
        InDoubt => (
            "The broker has not confirmed that it stored the copies. Check the broker and the network.",
            "Broker 尚未确认是否收到重发的消息。请检查 Broker 和网络。",
        ),
        Unconsumed => (
            "The copies were sent, but not consumed. The consumer is offline or stuck.",
            "消息已重发，但一直未被消费。消费者可能已离线或卡住。",
        ),
        RetryDelay => (
            "The consumer failed the copies, and they wait for RocketMQ's next retry. Fix the consumer.",
            "重发的消息再次消费失败，正在等待 RocketMQ 的下一次重试。请修复消费者。",
        ),
        Unconfirmed => (
            "The consumer has read the copies, but their outcome is not confirmed. Check the consumer's log.",
            "消费者已读取重发的消息，但消费结果尚未确认。请查看消费者日志。",
        ),
        HandlerMissing => (
            "The group's handled_by names a consumer group that does not exist. Correct the name, or start that consumer.",
            "handled_by 指定的消费组不存在。请更正名称，或启动该消费者。",
        ),
        HandlerBehind => (
            "The handled_by consumer has not read them. It is offline, stuck or too slow.",
            "handled_by 指定的消费者尚未读取这些死信，可能已离线、卡住或处理过慢。",
        ),
        Unarchived => (
            "They are not archived, so they cannot be handled. Check the archive's size, its disk and the read permission.",
            "这些死信尚未归档，因此无法处理。请检查归档上限、磁盘空间和读取权限。",
        ),
        BrokerUnreachable => ("A broker of the group cannot be read.", "该消费组所在的 Broker 无法读取。"),
        StoreUnavailable => ("dlq-warden's store is unavailable.", "dlq-warden 的存储不可用。"),
    };
    match language {
        Language::En => english,
        Language::Zh => chinese,
    }
}
