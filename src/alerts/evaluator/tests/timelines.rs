//! Scenarios that assert an incident's forecast, its notifications and its stored events.

use super::*;
use crate::{
    alerts::{Forecaster, acknowledgement},
    model::{
        CallOutcome, CallStage, CallTransition, DeliveryState, Forecast, IncidentEvent, PlacedCall, TimelineEntry,
        UnsavedSilence,
    },
    store::{
        calls::{self, CallKey},
        incident_events, silences,
    },
};

const CONFIG: &str = "
clusters: [{name: main, namesrv: '127.0.0.1:1'}]
channels:
  chat: {type: webhook, url: 'http://127.0.0.1:1/'}
  phone: {type: webhook, phone: true, url: 'http://127.0.0.1:1/'}
  lead: {type: webhook, phone: true, url: 'http://127.0.0.1:1/'}
escalations:
  default:
    warning: [{to: [chat]}]
    critical: [{to: [chat]}, {after: 5m, to: [phone]}, {after: 15m, to: [lead]}]
";

/// One group, evaluated once per minute. Actions and assertions apply to its latest incident.
struct Scenario {
    fixture: Fixture,
    group: GroupView,
    minute: u64,
}

fn to_minute(time: Timestamp) -> i64 {
    time.duration_since(timestamp_at_minute(0)).as_mins()
}

impl Scenario {
    async fn start() -> Self {
        let data_directory = TempDir::new().unwrap();
        let config = Config::parse(CONFIG, Path::new("."), STUB_PROVIDER_TYPES).unwrap();
        let app = AppState::new(config, Store::open(data_directory.path(), None).await.unwrap()).unwrap();
        let fixture = Fixture { app, evaluator: Evaluator::default(), _data_directory: data_directory };
        Self { fixture, group: GroupView::default(), minute: 0 }
    }

    /// Evaluates `backlog` and `growth` up to but excluding `end_minute`. Every notification is delivered.
    async fn run_until(&mut self, end_minute: u64, backlog: u64, growth: i64) {
        (self.group.backlog, self.group.growth) = (backlog, growth);
        while self.minute < end_minute {
            self.fixture.evaluate(self.minute, build_snapshot(1, self.group.clone())).await;
            self.minute += 1;
        }
    }

    async fn with_incident<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Db, &mut Incident, Timestamp) -> Result<T> + Send + 'static,
    ) -> T {
        let now = timestamp_at_minute(self.minute);
        let write = move |db: &Db| {
            work(db, &mut incidents::list_incidents(db, &incidents::IncidentFilter::default(), 1)?.remove(0), now)
        };
        self.fixture.app.store.write(write).await.unwrap()
    }

    async fn acknowledge(&self, actor: &'static str) -> bool {
        self.with_incident(move |db, incident, now| acknowledgement::acknowledge(db, incident, actor, None, now)).await
    }

    async fn undo_acknowledgement(&self) -> bool {
        self.with_incident(|db, incident, now| {
            acknowledgement::undo_acknowledgement(db, incident, "primary", None, now)
        })
        .await
    }

    async fn add_silence(&self, end_minute: u64) {
        let (starts_at, ends_at) = (timestamp_at_minute(self.minute), timestamp_at_minute(end_minute));
        let matchers = [("group".into(), "G*".into())].into();
        let silence =
            UnsavedSilence { matchers, starts_at, ends_at, author: "primary".into(), reason: "upgrade".into() };
        self.fixture.app.store.write(|db| silences::insert_silence(db, silence)).await.unwrap();
    }

    /// Returns the suppressions, such as `silence until 60`, and then the next steps, such as `65 critical phone`.
    async fn forecast(&self) -> Vec<String> {
        let context = self.fixture.build_context(self.minute, build_snapshot(1, self.group.clone()));
        let forecast = self.with_incident(move |db, incident, now| {
            Forecaster::load(db, context.config, vec![context.snapshot], now)?.forecast_incident(db, incident)
        });
        let Forecast { next_steps, suppressions } = forecast.await;
        let suppressions =
            suppressions.iter().map(|it| format!("{} until {}", <&str>::from(it.reason), to_minute(it.until.unwrap())));
        suppressions
            .chain(next_steps.iter().map(|it| format!("{} {} {}", to_minute(it.at), it.severity, it.channel)))
            .collect()
    }

    async fn list_notifications(&self) -> Vec<String> {
        let deliveries = self.with_incident(|db, incident, _| outbox::list_deliveries(db, incident.id)).await;
        let deliveries = deliveries.iter().filter(|it| it.firing && it.state != DeliveryState::Withdrawn);
        deliveries.map(|it| format!("{} {} {}", to_minute(it.queued_at), it.severity, it.channel)).collect()
    }

    async fn list_entries(&self) -> Vec<TimelineEntry> {
        self.with_incident(|db, incident, _| incident_events::list_events(db, incident.id, 100)).await
    }

    /// Returns the minute and the kind of each event, except peaks.
    async fn list_events(&self) -> Vec<String> {
        let entries = self.list_entries().await.into_iter();
        let entries = entries.filter(|entry| !matches!(entry.event, IncidentEvent::PeakBacklog { .. }));
        entries.map(|entry| format!("{} {}", to_minute(entry.at), <&str>::from(&entry.event))).collect()
    }
}

#[tokio::test]
async fn undone_acknowledgement_restores_the_severity_and_the_steps() {
    let mut scenario = Scenario::start().await;
    scenario.run_until(2, 2000, 50).await;
    assert!(!scenario.undo_acknowledgement().await);
    assert!(scenario.acknowledge("primary").await);
    // The backlog stops growing, so the acknowledged incident falls to a warning.
    scenario.run_until(4, 2000, 0).await;
    assert!(!scenario.acknowledge("secondary").await);
    scenario.run_until(8, 2000, 0).await;
    assert_eq!(scenario.forecast().await, ["acknowledgement until 242", "242 warning chat"]);

    assert!(scenario.undo_acknowledgement().await);
    assert_eq!(scenario.forecast().await, ["8 critical phone", "15 critical lead", "120 critical chat"]);
    scenario.run_until(20, 2000, 0).await;
    assert_eq!(scenario.list_notifications().await, ["0 critical chat", "8 critical phone", "15 critical lead"]);
    assert_eq!(
        scenario.list_events().await,
        ["0 opened", "2 acknowledged", "2 severity_changed", "4 acknowledgement_repeated", "8 acknowledgement_undone"]
    );

    let list_times =
        |db: &Db, _: &mut Incident, _| incident_events::list_acknowledgement_times(db, Timestamp::UNIX_EPOCH);
    assert!(scenario.with_incident(list_times).await.is_empty());
    assert!(scenario.acknowledge("secondary").await);
    assert_eq!(scenario.with_incident(list_times).await, [(1, timestamp_at_minute(20))].into());
}

#[tokio::test]
async fn undone_acknowledgement_tracks_again_only_the_unanswered_call_that_was_not_redialled() {
    let mut scenario = Scenario::start().await;
    scenario.run_until(16, 2000, 50).await;
    scenario.acknowledge("primary").await;
    let end_calls = |db: &Db, _: &mut Incident, now| {
        for channel in ["phone", "lead"] {
            let ids = [outbox::list_queued(db, channel)?[0].id];
            let key = CallKey { channel: channel.into(), call_id: channel.into() };
            outbox::finish_deliveries(db, &ids, DeliveryState::Sent, now)?;
            calls::record_placed_call(db, &ids, &PlacedCall { id: channel.into(), reports_outcome: true })?;
            calls::save_transition(
                db,
                &key,
                CallTransition { outcome: CallOutcome::Busy, stage: None, should_escalate: true },
            )?;
            if channel == "phone" {
                calls::enqueue_redials(db, vec![&calls::list_rows(db, &ids)?[0]], now)?;
            }
        }
        Ok(())
    };
    scenario.with_incident(end_calls).await;
    scenario.undo_acknowledgement().await;
    let tracked = scenario.with_incident(|db, _, _| calls::list_tracked_calls(db)).await;
    assert_eq!(
        Vec::from_iter(tracked.iter().map(|call| (&*call.key.channel, call.stage, call.outcome))),
        [("lead", CallStage::Placed, CallOutcome::Busy)]
    );
}

#[tokio::test]
async fn warning_that_turns_critical_is_notified_through_its_acknowledgement() {
    let mut scenario = Scenario::start().await;
    scenario.run_until(12, 500, 0).await;
    scenario.acknowledge("primary").await;
    scenario.run_until(30, 500, 0).await;
    scenario.run_until(50, 2000, 50).await;
    assert_eq!(
        scenario.list_notifications().await,
        ["10 warning chat", "30 critical chat", "35 critical phone", "45 critical lead"]
    );
    assert_eq!(
        scenario.list_events().await,
        ["10 opened", "12 acknowledged", "30 severity_changed", "30 acknowledgement_superseded"]
    );
}

#[tokio::test]
async fn warning_that_turns_critical_during_a_silence_is_notified_at_its_end() {
    let mut scenario = Scenario::start().await;
    scenario.add_silence(60).await;
    scenario.run_until(30, 500, 0).await;
    assert_eq!(scenario.forecast().await, ["silence until 60", "60 warning chat"]);
    scenario.run_until(31, 2000, 50).await;
    let expected = ["60 critical chat", "65 critical phone", "75 critical lead"];
    assert_eq!(scenario.forecast().await[1..], expected);

    scenario.fixture.evaluator = Evaluator::default();
    scenario.run_until(80, 2000, 50).await;
    assert_eq!(scenario.list_notifications().await, expected);
    assert_eq!(scenario.list_events().await, ["10 opened", "10 suppressed", "30 severity_changed", "60 silence_ended"]);
}

#[tokio::test]
async fn acknowledged_warning_that_turns_critical_during_a_silence_can_be_acknowledged_again() {
    let mut scenario = Scenario::start().await;
    scenario.run_until(12, 500, 0).await;
    scenario.acknowledge("primary").await;
    scenario.add_silence(30).await;
    scenario.run_until(20, 2000, 50).await;
    assert_eq!(scenario.forecast().await[..2], ["silence until 30", "30 critical chat"]);
    assert!(scenario.acknowledge("secondary").await);
    assert_eq!(scenario.forecast().await[..3], ["silence until 30", "acknowledgement until 260", "260 critical chat"]);
}

#[tokio::test]
async fn incident_within_the_cooldown_says_when_it_is_notified() {
    let mut scenario = Scenario::start().await;
    scenario.run_until(20, 500, 0).await;
    scenario.run_until(22, 0, 0).await;
    assert_eq!(scenario.forecast().await, ["resolving until 30"]);
    scenario.run_until(40, 0, 0).await;
    scenario.run_until(55, 500, 0).await;
    assert_eq!(scenario.forecast().await, ["cooldown until 130", "130 warning chat"]);
    scenario.run_until(135, 500, 0).await;
    assert_eq!(scenario.list_notifications().await, ["130 warning chat"]);
    assert_eq!(scenario.list_events().await, ["50 opened", "50 suppressed"]);
}

#[tokio::test]
async fn peak_between_two_transitions_is_stored_with_its_time() {
    let mut scenario = Scenario::start().await;
    for (end_minute, backlog) in [(15, 500), (16, 900), (18, 300), (20, 0), (21, 200), (35, 0)] {
        scenario.run_until(end_minute, backlog, 0).await;
    }
    let mut entries = scenario.list_entries().await;
    entries.retain(|entry| matches!(entry.event, IncidentEvent::PeakBacklog { .. }));
    assert_eq!(
        entries,
        [TimelineEntry { at: timestamp_at_minute(15), event: IncidentEvent::PeakBacklog { backlog: 900 } }]
    );
    assert_eq!(scenario.list_events().await, ["10 opened", "18 cleared", "20 recurred", "21 cleared"]);
}
