//! The invariant that silence means healthy: whenever a critical group has an unhandled letter for longer than its
//! stated delay, a working channel has heard of it.
//!
//! A probe is a new critical group with letters that nothing handles. The test knows that without asking the server,
//! and no earlier incident or cooldown can stand in for the probe's own notification.

use testbed::{Cluster, Message, MockWebhook, wait_until};

/// The entries of `groups` for the probes. Their stated delay is at most two seconds.
pub const PROBE_POLICIES: &str = "
  - {match: probe-unattended-*, critical: true, recovery: off, alerts: {backlog_warning: off}}
  - {match: probe-offline-*, critical: true, recovery: {delays: [1s]}, alerts: {backlog_warning: off, recovery_stalled: {for: 1s}}}
  - match: probe-handler-*
    critical: true
    recovery: off
    handled_by: missing
    alerts: {backlog_warning: off, recovery_stalled: {for: 1s}}
";
/// Each kind of probe, and the alert that it must raise.
const PROBE_KINDS: [(&str, &str); 3] = [
    ("unattended", "RocketMQDLQManualHandling"),
    ("offline", "RocketMQDLQRecoveryStalled"),
    ("handler", "RocketMQDLQRecoveryStalled"),
];
const DINGTALK_ACCEPTED: &str = r#"{"errcode": 0}"#;
const DINGTALK_THROTTLED: &str = r#"{"errcode": 660026, "errmsg": "sending too fast"}"#;

/// A generic webhook and a DingTalk robot, which both receive every notification.
pub struct Channels {
    pub webhook: MockWebhook,
    robot: MockWebhook,
}

impl Channels {
    /// Starts both mocks, without faults.
    pub fn start() -> Self {
        let channels = Self { webhook: MockWebhook::start(), robot: MockWebhook::start() };
        channels.clear_faults();
        channels
    }

    /// Returns the key `channels` of the server's configuration.
    pub fn format_config(&self) -> String {
        let (webhook_url, robot_url) = (self.webhook.url("/"), self.robot.url("/robot/send?access_token=soak"));
        format!(
            "channels:
  hook: {{type: webhook, url: '{webhook_url}', budget: [{{max: 1000, per: 1s}}]}}
  robot: {{type: dingtalk, url: '{robot_url}', budget: [{{max: 1000, per: 1s}}]}}
"
        )
    }

    /// Makes both accept requests.
    pub fn clear_faults(&self) {
        self.webhook.set_response(200, "{}");
        self.robot.set_response(200, DINGTALK_ACCEPTED);
    }

    /// Makes the robot respond with its throttling code, and returns the number of requests that it has received.
    pub fn throttle_robot(&self) -> usize {
        // The status only distinguishes these requests in the mock's log; the provider reads the code.
        self.robot.set_response(202, DINGTALK_THROTTLED);
        self.count_robot_requests()
    }

    /// Returns the number of requests that the robot has received, accepted or not.
    pub fn count_robot_requests(&self) -> usize {
        self.robot.received_requests().len()
    }

    /// Returns whether the webhook and the robot have each accepted the critical alert of `probe`.
    fn check_notified(&self, Probe { group, alertname }: &Probe) -> [bool; 2] {
        let labels = [("alertname", *alertname), ("group", group), ("severity", "critical")];
        let is_probe_title = |line: &str| line.contains("CRITICAL") && line.contains(group.as_str());
        let mut robot_requests = self.robot.received_requests().into_iter();
        let is_robot_notified = robot_requests.any(|request| {
            request.response_status == Some(200)
                && request.json()["markdown"]["text"].as_str().is_some_and(|text| text.lines().any(is_probe_title))
        });
        [!self.webhook.find_alerts("firing", &labels).is_empty(), is_robot_notified]
    }
}

struct Probe {
    group: String,
    alertname: &'static str,
}

/// The probes that have been created so far.
pub struct Probes<'a> {
    cluster: &'a Cluster,
    channels: &'a Channels,
    probes: Vec<Probe>,
    /// The number of probes, from the first, that a channel is known to have heard of.
    notified_count: usize,
}

impl<'a> Probes<'a> {
    /// Starts without probes. `cluster` must have two brokers.
    pub fn new(cluster: &'a Cluster, channels: &'a Channels) -> Self {
        Self { cluster, channels, probes: Vec::new(), notified_count: 0 }
    }

    /// Creates a probe of the next kind, with three dead letters on the next broker.
    pub fn create_probe(&mut self) {
        let index = self.probes.len();
        let (kind, alertname) = PROBE_KINDS[index % PROBE_KINDS.len()];
        let group = format!("probe-{kind}-{index:05}");
        let letter = Message::dead_letter(&group).origin_topic("orders").keys("probe-{n}");
        self.cluster.send_many(&letter.broker(self.cluster.broker(index % 2)), 0..3);
        self.probes.push(Probe { group, alertname });
    }

    /// Creates one probe of each kind, and waits until a channel has heard of every probe. The caller keeps the fault
    /// called `fault_name` in effect, so an alert that depends on its end never arrives.
    pub fn assert_notified_during(&mut self, fault_name: &str) {
        PROBE_KINDS.iter().for_each(|_| self.create_probe());
        for probe in &self.probes[self.notified_count..] {
            let description = format!("a critical alert on {} during the fault {fault_name}", probe.group);
            wait_until(&description, || self.channels.check_notified(probe).contains(&true));
        }
        self.notified_count = self.probes.len();
    }

    /// Waits until both channels have heard of every probe, including those that a fault delayed.
    pub fn assert_all_channels_notified(&self) {
        for probe in &self.probes {
            let description = format!("a critical alert on {} in both channels", probe.group);
            wait_until(&description, || self.channels.check_notified(probe) == [true; 2]);
        }
        println!("both channels heard of all {} critical groups with unhandled letters", self.probes.len());
    }
}
