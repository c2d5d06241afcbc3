//! Simulates one alert key on a fake clock. The state is serialized and deserialized after each step, so each test
//! also covers restarts.

mod forecasts;
mod handovers;
mod properties;
pub(in crate::alerts) mod retry_outages;
mod stored_format;
mod timelines;

use std::path::Path;

use jiff::SignedDuration;

use super::*;
use crate::{
    alerts::{
        conditions,
        definitions::{AlertScope, find_definition},
    },
    config::Config,
    config::channels::STUB_PROVIDER_TYPES,
    model::{AlertKey, GroupView, ScheduleOverride, Snapshot},
};

const CHANNELS: &str = "
timezone: Asia/Shanghai
channels:
  chat: {type: webhook, url: 'http://127.0.0.1:1/'}
  phone: {type: webhook, phone: true, url: 'http://127.0.0.1:1/'}
  lead: {type: webhook, phone: true, url: 'http://127.0.0.1:1/'}
  pager: {type: pagerduty, routing_key: '0123456789abcdef0123456789abcdef', url: 'http://127.0.0.1:1/'}
";
const THREE_STEP_ESCALATION: &str = "
escalations:
  default:
    warning: [{to: [chat]}]
    critical: [{to: [chat]}, {after: 5m, to: [phone]}, {after: 15m, to: [lead]}]
";
/// Simulated time is measured in minutes.
const HOUR: i64 = 60;
const BACKLOG_ALERT: &str = "RocketMQDLQBacklog";

struct Simulation {
    config: Config,
    key: AlertKey,
    snapshot: Snapshot,
    state: AlertState,
    is_silenced: bool,
    overrides: Vec<ScheduleOverride>,
    /// The number of minutes that have elapsed.
    minute: i64,
    /// The wall clock's offset from `minute`, in minutes.
    clock_skew: i64,
    /// The minute, status and channels of each notification, such as `15 critical lead`.
    notifications: Vec<String>,
}

impl Simulation {
    fn new(alertname: &str, yaml: &str) -> Self {
        let is_group_alert = matches!(find_definition(alertname).unwrap().scope, AlertScope::Group { .. });
        let group = GroupView { name: "ORDER".into(), ..GroupView::default() };
        let snapshot = Snapshot { cluster: "main".into(), ready: true, ..Snapshot::default() };
        Self {
            config: Config::parse(&format!("{CHANNELS}{yaml}"), Path::new("."), STUB_PROVIDER_TYPES).unwrap(),
            key: AlertKey::new(alertname, &snapshot.cluster, is_group_alert.then_some(&group.name)),
            snapshot: Snapshot { groups: vec![group], ..snapshot },
            state: AlertState::default(),
            is_silenced: false,
            overrides: Vec::new(),
            minute: 0,
            clock_skew: 0,
            notifications: Vec::new(),
        }
    }

    /// The simulation starts on a Friday at 22:00.
    fn now(&self) -> Timestamp {
        "2027-01-01T22:00+08:00".parse::<Timestamp>().unwrap()
            + SignedDuration::from_mins(self.minute + self.clock_skew)
    }

    fn group_mut(&mut self) -> &mut GroupView {
        &mut self.snapshot.groups[0]
    }

    fn set_backlog(&mut self, backlog: u64, growth: i64) -> &mut Self {
        (self.group_mut().backlog, self.group_mut().growth) = (backlog, growth);
        self
    }

    fn acknowledge(&mut self) -> &mut Self {
        let now = self.now();
        let incident = self.state.incident.as_mut().expect("an incident is firing");
        incident.acknowledged = Some(Acknowledgement::new("on call", incident.severity, now));
        self
    }

    /// Evaluates once per minute, up to but excluding `minute`.
    fn run_until(&mut self, minute: i64) -> &mut Self {
        while self.minute < minute {
            self.run_one_minute();
        }
        self
    }

    fn run_one_minute(&mut self) -> Option<IncidentUpdate> {
        self.snapshot.taken_at = self.now();
        let settings = AlertSettings::new(&self.config, &self.key, &self.overrides);
        let condition = conditions::evaluate_condition(&self.key, &self.snapshot, settings.policy);
        let update = self.state.advance(condition, |_| self.is_silenced, &settings, self.snapshot.taken_at);

        let stored: AlertState = serde_json::from_str(&serde_json::to_string(&self.state).unwrap()).unwrap();
        self.state = AlertState {
            incident: self.state.incident.take(),
            notified_targets: std::mem::take(&mut self.state.notified_targets),
            ..stored
        };
        if let Some(IncidentUpdate { incident, targets }) = update.as_ref().filter(|update| !update.targets.is_empty())
        {
            let channels = Vec::from_iter(targets.iter().map(format_target));
            let status = if incident.resolved_at.is_some() { "resolved" } else { incident.severity.into() };
            self.notifications.push(format!("{} {status} {}", self.minute, channels.join("+")));
            self.state.notified_targets.extend(targets.iter().filter(|_| incident.resolved_at.is_none()).cloned());
        }
        self.minute += 1;
        update
    }

    /// Asserts that the notifications since the previous call equal `expected`.
    #[track_caller]
    fn assert_notified(&mut self, expected: &[&str]) -> &mut Self {
        assert_eq!(std::mem::take(&mut self.notifications), expected);
        self
    }
}

/// Returns the channel of `target`, followed by any recipients, such as `phone:primary`.
fn format_target(target: &Target) -> String {
    let Target { channel, recipients } = target;
    if recipients.is_empty() { channel.clone() } else { format!("{channel}:{}", recipients.join(",")) }
}
