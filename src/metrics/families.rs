//! The table of metric families that are computed from snapshots.

use std::sync::Arc;

use jiff::Timestamp;

use super::encoder::FamilyEncoder;
use crate::{
    config::{Config, GroupPolicy},
    model::{GroupView, PauseCause, Snapshot},
};

/// One metric family.
pub(super) struct Family {
    /// Without the `rocketmq_dlq_` prefix.
    pub name: &'static str,
    pub help: &'static str,
    pub samples: Samples,
}

/// How the samples of a family are computed.
pub(super) enum Samples {
    /// At most one per group, with the labels `cluster` and `group`.
    PerGroup(fn(&GroupView) -> Option<f64>),
    /// At most one per cluster, with the label `cluster`.
    PerCluster(fn(&Snapshot) -> Option<f64>),
    /// The function writes any samples, with any labels.
    Custom(fn(&mut FamilyEncoder, &[Arc<Snapshot>], &Config)),
}

const fn group_family(name: &'static str, help: &'static str, value: fn(&GroupView) -> Option<f64>) -> Family {
    Family { name, help, samples: Samples::PerGroup(value) }
}

const fn cluster_family(name: &'static str, help: &'static str, value: fn(&Snapshot) -> Option<f64>) -> Family {
    Family { name, help, samples: Samples::PerCluster(value) }
}

const fn custom_family(
    name: &'static str,
    help: &'static str,
    write: fn(&mut FamilyEncoder, &[Arc<Snapshot>], &Config),
) -> Family {
    Family { name, help, samples: Samples::Custom(write) }
}

/// Every family, in scrape order.
pub(super) static FAMILIES: &[Family] = &[
    group_family("backlog_messages", "Dead letters that are not recovered, discarded or handled.", |group| {
        Some(if group.backlog == 0 && group.has_uncounted_queue { f64::NAN } else { group.backlog as f64 })
    }),
    group_family("arrived_messages_total", "Messages that were dead-lettered.", |group| Some(group.arrived as f64)),
    group_family("growth_messages_per_second", "Net change of the backlog over growth_window.", |group| {
        Some(group.growth_rate)
    }),
    group_family("recent_arrived_messages", "Messages dead-lettered within growth_window.", |group| {
        (group.arrived > 0).then_some(group.recent_arrivals as f64)
    }),
    group_family(
        "oldest_message_timestamp_seconds",
        "When the oldest letter in the backlog was dead-lettered.",
        |group| group.oldest_died_at.map(to_unix_seconds),
    ),
    group_family("manual_messages", "Letters that need manual handling.", |group| {
        (group.arrived > 0).then_some(group.manual as f64)
    }),
    group_family(
        "unattended_messages",
        "Other letters of a critical group that will not be processed automatically.",
        |group| Some(group.unattended? as f64),
    ),
    group_family("overdue_messages", "Letters that recovery or handled_by should have processed by now.", |group| {
        let overdue_count = group.overdue.as_ref().map_or(0, |overdue| overdue.letter_count);
        (group.arrived > 0 || group.recovery.is_some()).then_some(overdue_count as f64)
    }),
    group_family("overdue_age_seconds", "How long ago the first overdue letter became due; else 0.", |group| {
        Some(group.overdue.as_ref()?.age.as_secs_f64())
    }),
    group_family(
        "critical_overdue_age_seconds",
        "The same, among the letters that make the alert critical.",
        |group| Some(group.overdue.as_ref()?.critical_age?.as_secs_f64()),
    ),
    custom_family(
        "overdue_cause_info",
        "Always 1; the label is why the group's letters are overdue.",
        write_overdue_causes,
    ),
    group_family("lost_messages_total", "Dead letters that the broker deleted before they were read.", |group| {
        (group.arrived > 0).then_some(group.lost as f64)
    }),
    group_family("last_manual_timestamp_seconds", "When a letter last moved to manual handling.", |group| {
        group.last_manual_at.map(to_unix_seconds)
    }),
    group_family("last_lost_timestamp_seconds", "When letters were last found to be lost.", |group| {
        group.last_lost_at.map(to_unix_seconds)
    }),
    group_family("archive_stopped", "Whether the archive is full or a queue is unreadable.", |group| {
        (group.arrived > 0 || group.archive_gap.is_some()).then_some(group.archive_gap.is_some().into())
    }),
    group_family("offset_unreadable", "Whether the broker withholds the end offset of a queue.", |group| {
        (group.unattended.is_some() || group.has_unreadable_offset).then_some(group.has_unreadable_offset.into())
    }),
    group_family(
        "recovery_success_ratio",
        "Share of resent letters that were consumed, in the recent window.",
        |group| group.recovery.as_ref()?.success_ratio(),
    ),
    group_family("recovery_window_attempts", "Resent letters with an outcome in the recent window.", |group| {
        Some(group.recovery.as_ref()?.window_attempts as f64)
    }),
    group_family(
        "recovery_window_operator_failures",
        "Failed resends in the recent window that an operator requested.",
        |group| Some(group.recovery.as_ref()?.window_operator_failures as f64),
    ),
    group_family("recovery_paused", "Whether automatic recovery is paused.", |group| {
        Some(group.recovery.as_ref()?.pause.is_some().into())
    }),
    custom_family(
        "recovery_paused_timestamp_seconds",
        "Since when the circuit breaker has been open, or sends have been refused; else 0.",
        write_pause_timestamps,
    ),
    custom_family("recovery_attempts_total", "Resends, by outcome.", write_resend_outcomes),
    group_family("retry_backlog_messages", "Lag on the group's retry topics.", |group| {
        Some(group.retries.as_ref()?.backlog as f64)
    }),
    group_family(
        "retrying_messages",
        "Messages at or past the retry count that alerts, in the recent window.",
        |group| Some(group.retries.as_ref()?.messages as f64),
    ),
    custom_family(
        "retrying_persistent_messages",
        "Retrying messages of a critical group that were retried again after persistent_for.",
        write_persistent_retries,
    ),
    group_family("retry_max_attempts", "The highest retry count in the recent window.", |group| {
        Some(group.retries.as_ref()?.max_attempts.into())
    }),
    cluster_family("up", "Whether a name server and at least one broker can be read.", |cluster| {
        Some(cluster.unreachable.is_none().into())
    }),
    cluster_family("last_success_timestamp_seconds", "When every broker had last been read.", |cluster| {
        cluster.last_success_at.map(to_unix_seconds)
    }),
    cluster_family("poll_duration_seconds", "How long the last full sweep of offsets took.", |cluster| {
        Some(cluster.poll_duration?.as_secs_f64())
    }),
    custom_family("broker_up", "Whether the broker can be read, at its master or a slave.", write_broker_up),
    custom_family("broker_clock_skew_seconds", "The broker's clock minus ours.", write_clock_skews),
    custom_family("archive_bytes", "The size of the archived letters.", write_archive_bytes),
    custom_family("console_info", "Always 1; the label is the console's address.", write_console_info),
    custom_family("critical_group_info", "Always 1, for each group that is marked critical.", write_critical_groups),
    custom_family(
        "backlog_threshold_messages",
        "The backlog that alerts: the default, and that of each group with its own. Infinite when off.",
        write_backlog_thresholds,
    ),
];

/// Writes zero when not paused, since a rule cannot distinguish an absent series from a failed scrape.
fn write_pause_timestamps(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], _: &Config) {
    for (cluster, group) in iter_groups(snapshots) {
        let Some(recovery) = &group.recovery else { continue };
        for cause in [PauseCause::Breaker, PauseCause::Refused] {
            let since =
                recovery.pause.as_ref().filter(|pause| pause.cause == cause).map(|pause| to_unix_seconds(pause.since));
            encoder.write_sample(
                &[("cluster", cluster), ("group", &group.name), ("cause", cause.into())],
                since.unwrap_or(0.0),
            );
        }
    }
}

fn write_overdue_causes(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], _: &Config) {
    for (cluster, group) in iter_groups(snapshots) {
        if let Some(cause) = group.overdue.as_ref().and_then(|overdue| overdue.cause) {
            encoder.write_sample(&[("cluster", cluster), ("group", &group.name), ("cause", cause.into())], 1.0);
        }
    }
}

fn write_resend_outcomes(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], _: &Config) {
    for (cluster, group) in iter_groups(snapshots) {
        let Some(recovery) = &group.recovery else { continue };
        let outcomes = [
            ("recovered", recovery.recovered_total),
            ("returned", recovery.returned_total),
            ("refused", recovery.refused_total),
            ("unknown", recovery.unknown_total),
        ];
        for (outcome, count) in outcomes {
            encoder.write_sample(&[("cluster", cluster), ("group", &group.name), ("outcome", outcome)], count as f64);
        }
    }
}

fn write_broker_up(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], _: &Config) {
    for snapshot in snapshots {
        for broker in &snapshot.brokers {
            encoder.write_sample(
                &[("cluster", &snapshot.cluster), ("broker", &broker.name)],
                broker.unreachable.is_none().into(),
            );
        }
    }
}

fn write_clock_skews(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], _: &Config) {
    for snapshot in snapshots {
        for broker in &snapshot.brokers {
            if let Some(skew) = broker.clock_skew {
                encoder.write_sample(&[("cluster", &snapshot.cluster), ("broker", &broker.name)], skew.as_secs_f64());
            }
        }
    }
}

fn write_archive_bytes(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], _: &Config) {
    if !snapshots.is_empty() {
        encoder.write_sample(&[], snapshots.iter().map(|snapshot| snapshot.archive_bytes as f64).sum());
    }
}

fn write_console_info(encoder: &mut FamilyEncoder, _: &[Arc<Snapshot>], config: &Config) {
    let url = config.external_url.as_ref().map_or_else(|| format!("http://{}", config.listen), ToString::to_string);
    encoder.write_sample(&[("url", url.trim_end_matches('/'))], 1.0);
}

fn write_critical_groups(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], config: &Config) {
    for (cluster, group) in
        iter_groups(snapshots).filter(|(cluster, group)| config.resolve_policy(cluster, &group.name).critical)
    {
        encoder.write_sample(&[("cluster", cluster), ("group", &group.name)], 1.0);
    }
}

/// Only a `critical` group alerts on them, so the other groups add no series.
fn write_persistent_retries(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], config: &Config) {
    for (cluster, group) in iter_groups(snapshots) {
        if let Some(retries) = &group.retries
            && config.resolve_policy(cluster, &group.name).critical
        {
            encoder.write_sample(&[("cluster", cluster), ("group", &group.name)], retries.persistent_messages as f64);
        }
    }
}

/// Writes the default thresholds, and each group's threshold that differs from its default.
fn write_backlog_thresholds(encoder: &mut FamilyEncoder, snapshots: &[Arc<Snapshot>], config: &Config) {
    let defaults = get_backlog_thresholds(&config.defaults);
    for (severity, threshold) in defaults {
        encoder.write_sample(&[("severity", severity)], threshold);
    }
    for (cluster, group) in iter_groups(snapshots) {
        let thresholds = get_backlog_thresholds(config.resolve_policy(cluster, &group.name));
        for (severity, threshold) in thresholds.into_iter().filter(|entry| !defaults.contains(entry)) {
            encoder.write_sample(&[("cluster", cluster), ("group", &group.name), ("severity", severity)], threshold);
        }
    }
}

/// Returns `(severity, threshold)` of both backlog alerts. The threshold of a disabled alert is infinite.
fn get_backlog_thresholds(GroupPolicy { alerts, .. }: &GroupPolicy) -> [(&'static str, f64); 2] {
    [
        ("warning", alerts.backlog_warning.as_ref().map_or(f64::INFINITY, |alert| alert.above as f64)),
        ("critical", alerts.backlog_critical.as_ref().map_or(f64::INFINITY, |alert| alert.above as f64)),
    ]
}

/// Returns `(cluster name, group)` for every group.
fn iter_groups(snapshots: &[Arc<Snapshot>]) -> impl Iterator<Item = (&str, &GroupView)> {
    snapshots.iter().flat_map(|snapshot| snapshot.groups.iter().map(|group| (&*snapshot.cluster, group)))
}

fn to_unix_seconds(time: Timestamp) -> f64 {
    time.as_millisecond() as f64 / 1000.0
}
