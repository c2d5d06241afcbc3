//! Integration tests of incidents, escalations, acknowledgements and silences.

mod acknowledgements;
mod alertmanager;
mod brokers;
mod drills;
mod growth;
mod on_call;
mod overdue;
mod restarts;
mod silences;

use serde_json::{Value, json};
use testbed::{MockWebhook, ServerProcess, allocate_port, unique_name, wait_until_some};

use crate::BINARY;

/// A server with one chat channel and two phone channels, each backed by a mock webhook.
struct Fixture {
    server: ServerProcess,
    chat: MockWebhook,
    phone: MockWebhook,
    lead: MockWebhook,
}

impl Fixture {
    /// Starts a server whose name server is unreachable, so incidents come from [`Fixture::send_alert`].
    fn start(settings: &str) -> Self {
        Self::start_with_clusters(
            &format!("clusters: [{{namesrv: '127.0.0.1:{}'}}]\npoll_interval: 200ms\n", allocate_port()),
            settings,
        )
    }

    fn start_with_clusters(clusters: &str, settings: &str) -> Self {
        let [chat, phone, lead] = [(); 3].map(|()| MockWebhook::start());
        let format_channel = |name, webhook: &MockWebhook, is_phone| {
            format!(
                "  {name}: {{type: webhook, phone: {is_phone}, url: '{}', budget: [{{max: 1000, per: 1s}}]}}\n",
                webhook.url("/")
            )
        };
        let channels = [
            format_channel("chat", &chat, false),
            format_channel("phone", &phone, true),
            format_channel("lead", &lead, true),
        ]
        .concat();
        let config = format!("{clusters}external_url: '{{url}}'\nchannels:\n{channels}{settings}");
        Self { server: ServerProcess::start(BINARY, &config), chat, phone, lead }
    }

    /// Posts one alert in the format of Alertmanager's webhook.
    fn send_alert(&self, status: &str, alertname: &str, group: &str, severity: &str) {
        let labels = json!({"alertname": alertname, "group": group, "severity": severity});
        let alert = json!({"status": status, "labels": labels, "startsAt": "2027-01-01T00:00:00Z"});
        self.server.post("alertmanager", json!({"version": "4", "alerts": [alert]}));
    }

    /// Waits until `group` has a firing incident, and returns the newest.
    fn wait_for_incident(&self, group: &str) -> Value {
        wait_until_some("an incident", || {
            self.server.get(&format!("incidents?group={group}"))["incidents"].get(0).cloned()
        })
    }

    /// Waits until a delivery of the incident of `group` to `channel` is stored as `sent`.
    fn wait_for_delivery(&self, group: &str, channel: &str) {
        wait_until_some("a delivery", || {
            let is_sent_to_channel = |delivery: &Value| delivery["channel"] == channel && delivery["state"] == "sent";
            self.wait_for_incident(group)["deliveries"].as_array()?.iter().any(is_sent_to_channel).then_some(())
        });
    }

    /// Sends an unrelated alert and waits for it at `webhook`. Every notification that was due earlier has then arrived.
    fn flush_channel(&self, webhook: &MockWebhook) {
        let group = unique_name("later");
        self.send_alert("firing", "Later", &group, "critical");
        webhook.wait_for_alert("firing", &[("group", &group)]);
    }
}

fn count_firing_alerts(webhook: &MockWebhook, group: &str) -> usize {
    webhook.find_alerts("firing", &[("group", group)]).len()
}

/// Returns an escalation that notifies `chat` and `phone` immediately, and `lead` after `lead_delay`.
fn build_escalation_config(lead_delay: &str) -> String {
    format!(
        "escalations:
  default:
    warning: [{{to: [chat]}}]
    critical: [{{to: [chat, phone]}}, {{after: {lead_delay}, to: [lead]}}]
"
    )
}
