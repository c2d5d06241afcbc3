//! Failure reports from the documented Spring and Go examples, and the exception in notifications.

use testbed::{wait_until, wait_until_some};

use super::*;

const REPORTER_TOKEN: &str = "a-reporters-token-0123456789";

impl Fixture<'static> {
    fn start_with_reporter(version: Version, policy: &str) -> Self {
        let cluster = Cluster::shared(version);
        let tokens = format!("tokens: {{app: {{role: reporter, token: {REPORTER_TOKEN}}}}}");
        Self::with_base_config(
            cluster,
            &format!("{}{tokens}\nexternal_url: {{url}}\n", cluster.server_config()),
            policy,
        )
    }

    fn start_reporting_consumer(&self, builder: ConsumerBuilder<'_>) -> Consumer {
        let url = format!("http://{}", self.server.address());
        builder.behaviour(Behaviour::Fail).report_failures(&url, REPORTER_TOKEN).start()
    }

    /// Sends the order `with-id`, and the order `without-id`, which lacks `UNIQ_KEY` like those in a Go producer's batch.
    fn send_orders_with_and_without_id(&self) {
        const SEND_MESSAGE_V2: i32 = 310;
        self.cluster.send(&Message::new(&self.topic).keys("with-id"));
        let header = json!({
            "a": "driver", "b": self.topic, "c": "TBW102", "d": 1, "e": 0, "f": 0,
            "g": jiff::Timestamp::now().as_millisecond(), "h": 0, "i": "KEYS\u{1}without-id\u{2}", "j": 0, "k": false, "m": false,
        });
        assert_eq!(self.cluster.send_request(&self.cluster.broker(0).address(), SEND_MESSAGE_V2, header, "{}").code, 0);
    }

    fn wait_for_letter(&self, key: &str) -> Value {
        let path = format!("letters?group={}&key={key}", self.group);
        wait_until_some(key, || self.server.get(&path)["letters"].get(0).cloned())
    }

    fn get_failure(&self, letter: &Value) -> Value {
        self.server.get(&format!("letters/{}", letter["id"]))["failure"].take()
    }

    /// Waits until the failure of `letter` is the one that its consumer reported for `delivery`, and returns it.
    #[track_caller]
    fn wait_for_report_of(&self, letter: &Value, delivery: &Delivery) -> Value {
        let (_, commit_log_offset) = delivery.record.as_ref().unwrap().rsplit_once('@').unwrap();
        wait_until_equal("the offset in the reported message", Some(commit_log_offset.to_owned()), || {
            Some(self.get_failure(letter)["message"].as_str()?.rsplit(' ').next()?.to_owned())
        });
        self.get_failure(letter)
    }
}

/// Waits for delivery number `index`, from 0, of the message with `key`.
fn wait_for_delivery(consumer: &Consumer, key: &str, index: usize) -> Delivery {
    wait_until_some(key, || consumer.deliveries().into_iter().filter(|delivery| delivery.keys == key).nth(index))
}

fn assert_example_reports_failures(
    version: Version,
    select_client: for<'a> fn(ConsumerBuilder<'a>) -> ConsumerBuilder<'a>,
    expected_exception: &str,
) {
    let mut fixture = Fixture::start_with_reporter(version, "");
    let consumer = fixture.start_reporting_consumer(select_client(fixture.build_consumer()).max_retries(1));
    fixture.send_orders_with_and_without_id();
    for key in ["with-id", "without-id"] {
        let letter = fixture.wait_for_letter(key);
        let failure = fixture.wait_for_report_of(&letter, &wait_for_delivery(&consumer, key, 1));
        assert!(failure["exception"] == expected_exception && failure["host"].is_string(), "{failure}");

        fixture.resend_letter(&letter, json!({}));
        wait_for_delivery(&consumer, key, 2);
        wait_until("the copy to return", || fixture.list_history_events(&letter).contains(&"returned".into()));
        let last_delivery = consumer.deliveries().into_iter().rfind(|delivery| delivery.keys == key).unwrap();
        fixture.wait_for_report_of(&letter, &last_delivery);
    }

    // A reporter that waited for its five-second timeout would take far longer than the test allows.
    fixture.server.suspend();
    let previous_count = consumer.delivery_count();
    fixture.cluster.send_many(&fixture.build_order(), 0..400);
    consumer.wait_for_deliveries(previous_count + 800);
    fixture.server.kill();
    fixture.cluster.send_many(&fixture.build_order(), 400..410);
    consumer.wait_for_deliveries(previous_count + 820);

    fixture.server.restart();
    fixture.cluster.send(&Message::new(&fixture.topic).keys("after"));
    fixture.wait_for_report_of(&fixture.wait_for_letter("after"), &wait_for_delivery(&consumer, "after", 1));
    fixture.wait_for_open_letters(413);
}

#[test]
#[ignore = "needs Java and Maven"]
fn spring_example_reports_retries_and_copies_and_survives_an_outage() {
    assert_example_reports_failures(Version::V5_5_1, |builder| builder.spring(), "java.lang.IllegalStateException");
}

#[test]
#[ignore = "needs Java, Maven and Go"]
fn go_example_reports_retries_and_copies_and_survives_an_outage() {
    assert_example_reports_failures(Version::V4_9_7, |builder| builder.go(), "syscall.Errno");
}

#[test]
#[ignore = "needs Java, Maven and Go"]
fn ids_that_consumers_see_match_the_letter() {
    for client in ["java", "java-ordered", "spring", "spring-ordered", "go"] {
        let fixture = Fixture::start(Version::V5_5_1, "");
        let builder = fixture.build_consumer().max_retries(1).behaviour(Behaviour::Fail);
        let consumer = match client {
            "java" => builder.start(),
            "java-ordered" => builder.ordered().start(),
            "spring" => builder.spring().start(),
            "spring-ordered" => builder.spring().ordered().start(),
            _ => builder.go().start(),
        };
        fixture.send_orders_with_and_without_id();
        for key in ["with-id", "without-id"] {
            let letter = fixture.wait_for_letter(key);
            let born_host = fixture.server.get(&format!("letters/{}", letter["id"]))["born_host"].take();
            assert_eq!(born_host.as_str(), (!client.ends_with("ordered")).then_some("127.0.0.1"), "{client}");
            let mut deliveries =
                Vec::from_iter(consumer.deliveries().into_iter().filter(|delivery| delivery.keys == key));
            let copy_index = deliveries.len();
            // Without `UNIQ_KEY` a retry has the offset id of its own record, which is why the examples fall back.
            deliveries.truncate(if key == "with-id" { copy_index } else { 1 });
            if !client.ends_with("ordered") {
                fixture.resend_letter(&letter, json!({}));
                deliveries.push(wait_for_delivery(&consumer, key, copy_index));
            }
            for (index, delivery) in deliveries.iter().enumerate() {
                let exception = format!("{client} {key} {index}");
                let report = json!({"group": fixture.group, "message_id": delivery.message_id, "exception": exception});
                fixture.server.post("failure-reports", json!([report]));
                assert_eq!(fixture.get_failure(&letter)["exception"], exception);
            }
        }
    }
}

#[test]
#[ignore = "needs Java and Maven"]
fn notification_names_the_commonest_class_and_no_value() {
    let fixture = Fixture::start_with_reporter(Version::V4_9_7, "critical: true");
    let exceptions = [["SECRET"; 5].as_slice(), &["com.shop.CurrencyException: SECRET"; 3], &["KeyError"; 2]].concat();
    let build_report = |(index, exception): (usize, &str)| {
        json!({
            "group": fixture.group, "message_id": format!("ID{index}"),
            "exception": exception, "message": "SECRET", "host": "SECRET",
        })
    };
    fixture.server.post("failure-reports", exceptions.into_iter().enumerate().map(build_report).collect());
    fixture.cluster.create_dlq(&fixture.group);
    fixture.server.wait_for_backlog(&fixture.group, 0);
    // One batch, so that the first notification covers all the letters.
    fixture.cluster.send_many(&Message::dead_letter(&fixture.group).property("UNIQ_KEY", "ID{n}"), 0..10);

    let annotations = fixture.wait_for_alert("firing", "ManualHandling")["annotations"].take();
    let expected_line = "Most frequent exception: com.shop.CurrencyException (30% of the latest letters)";
    assert!(annotations["description"].as_str().unwrap().contains(expected_line), "{annotations}");
    let expected_url = fixture.server.url(&format!("/groups/default/{}#diagnosis", fixture.group));
    assert_eq!(annotations["diagnosis_url"], expected_url);
    let other_outputs = [fixture.server.scrape_metrics().text, fixture.server.read_log()].concat();
    assert!(!format!("{:?}{other_outputs}", fixture.webhook.find_alerts("firing", &[])).contains("SECRET"));
}
