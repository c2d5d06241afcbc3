//! The Prometheus metrics of notification delivery.

use anyhow::Result;
use prometheus::{IntCounterVec, IntGauge, Opts, Registry};
use strum::VariantArray;

/// The `outcome` label of `rocketmq_dlq_notifications_total`.
#[derive(Clone, Copy, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum DeliveryOutcome {
    /// The provider accepted a message that names or counts the notification.
    Sent,
    /// A person answered the call.
    Answered,
    /// No person answered the call.
    Unanswered,
    /// The provider should have reported whether a person answered the call, and did not.
    Unconfirmed,
    /// One attempt failed.
    Failed,
    /// The notification was moved to the channel's fallback.
    Diverted,
    /// A call was cancelled, because its incident was acknowledged or resolved.
    Withdrawn,
    /// The notification will not be retried.
    Dropped,
}

/// Handles to the delivery metrics. Clones share the same series.
#[derive(Clone)]
pub struct DeliveryMetrics {
    outcomes: IntCounterVec,
    queued: IntGauge,
}

impl DeliveryMetrics {
    /// Creates the metrics and registers them in `registry`.
    pub fn register(registry: &Registry) -> Result<Self> {
        let help =
            "Notifications sent, failed in an attempt, diverted to a fallback, withdrawn, or dropped permanently.";
        let outcomes =
            IntCounterVec::new(Opts::new("rocketmq_dlq_notifications_total", help), &["channel", "outcome"])?;
        let queued = IntGauge::new("rocketmq_dlq_outbox_notifications", "Notifications queued for their channel.")?;
        registry.register(Box::new(outcomes.clone()))?;
        registry.register(Box::new(queued.clone()))?;
        Ok(Self { outcomes, queued })
    }

    /// Creates the series of `channel` with the value 0, so that PromQL's `increase` detects its first failure.
    pub fn initialize_channel(&self, channel: &str) {
        for outcome in DeliveryOutcome::VARIANTS {
            self.add_outcomes(channel, *outcome, 0);
        }
    }

    /// Adds `notification_count` to the counter of `channel` and `outcome`.
    pub fn add_outcomes(&self, channel: &str, outcome: DeliveryOutcome, notification_count: u64) {
        self.outcomes.with_label_values(&[channel, outcome.into()]).inc_by(notification_count);
    }

    /// Sets the number of queued notifications across all channels.
    pub fn set_queued_count(&self, queued_count: i64) {
        self.queued.set(queued_count);
    }
}
