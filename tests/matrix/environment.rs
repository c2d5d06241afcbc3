//! The cluster and the server that all cells of one broker version share.

use std::env;

use serde_json::{Value, json};
use testbed::{Cluster, Consumer, Message, ServerProcess, Version, unique_name, wait_until, wait_until_some};

const CONSUMER_SEND_MSG_BACK: i32 = 36;
const NO_PERMISSION: i32 = 16;
/// The name of a healthy group, and of its topic.
const CONTROL: &str = "control";

/// The first round is a person's. The second is automatic, so a wrong return would be delivered a second time.
const POLICIES: &str = "
defaults: {recovery: {delays: [0s, 0s], allow_reordering: true}}
groups: [{match: 'topic-*', recovery: {delays: [0s, 0s], allow_reordering: true, to: topic}}]
";

/// Two masters, and one dlq-warden whose automatic recovery is paused until a cell resumes its group.
pub struct Environment {
    pub server: ServerProcess,
    _control_consumer: Consumer,
    pub cluster: Cluster,
}

impl Environment {
    pub fn start(version: Version) -> Self {
        let builder = Cluster::builder(version).brokers(2);
        let cluster = if version == Version::V5_5_1 { builder.proxy() } else { builder }.start();
        let binary = env::var_os("MATRIX_BINARY").unwrap_or(crate::BINARY.into());
        let config = cluster.server_config().replace("poll_interval: 200ms", "poll_interval: 500ms") + POLICIES;
        let server = ServerProcess::start(binary, &config);
        server.run_cli(&["recovery", "pause", "--all"]).expect_success();
        cluster.create_topic(CONTROL);
        Self { server, _control_consumer: cluster.consumer(CONTROL, CONTROL).start(), cluster }
    }

    /// Drains `broker-a`, and checks that it refuses a send-back.
    pub fn drain_first_broker(&self) {
        let broker = self.cluster.broker(0);
        self.cluster.set_broker_permission(broker, 4);
        let header = json!({"group": CONTROL, "offset": i64::MAX, "delayLevel": 0, "unitMode": false});
        let response = self.cluster.send_request(&broker.address(), CONSUMER_SEND_MSG_BACK, header, "");
        assert_eq!(response.code, NO_PERMISSION, "{}", response.remark);
    }

    /// Returns the letters of `group`, oldest first.
    pub fn list_letters(&self, group: &str) -> Vec<Value> {
        let page = self.server.get(&format!("letters?group={group}&limit=1000"));
        page["letters"].as_array().unwrap().iter().rev().cloned().collect()
    }

    /// Resends a new letter of a healthy group, and waits until it is `recovered`. That shows that the server has had
    /// time for a whole verification since this call began, however loaded the machine is.
    pub fn wait_for_control_outcome(&self) {
        let key = unique_name("control");
        let letter = Message::dead_letter(CONTROL).origin_topic(CONTROL).keys(&key).broker(self.cluster.broker(1));
        self.cluster.send(&letter);
        let find_letter = || self.list_letters(CONTROL).into_iter().find(|letter| letter["keys"][0] == key);
        let id = wait_until_some("the control letter", find_letter)["id"].clone();
        self.server.post(&format!("letters/{id}/resend"), json!({}));
        wait_until("the control letter to be recovered", || find_letter().unwrap()["state"] == "recovered");
    }
}
