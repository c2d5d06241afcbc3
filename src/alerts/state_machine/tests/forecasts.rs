//! Checks that a forecast predicts what the state machine then does, evaluated each minute.

use std::ops::Range;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{
    alerts::CompiledSilence,
    model::{Forecast, NextStep, Silence, SuppressionReason},
};

const ESCALATIONS: [&str; 4] = [
    THREE_STEP_ESCALATION,
    "escalations: {default: {warning: [{to: [chat], during: '01:30-03:00,05:00-23:00'}],
  critical: [{to: [chat]}, {after: 7m, to: [phone], repeat: 11m}, {after: 3h, to: [lead], during: '04:00-21:00'}]}}",
    "defaults: {cooldown: 6h}
escalations: {default: {warning: [], critical: [{after: 2m, to: [chat, phone]}, {after: 40m, to: [phone, lead]}]}}",
    "users: {primary: {phone: '13800000000'}, secondary: {phone: '13800000001'}}
schedules: {duty: {users: [primary, secondary], shift: 1h, start: '2027-01-01 22:20'}}
escalations: {default: {critical: [{to: [chat]}, {after: 5m, to: [phone], schedule: duty}, {after: 90m, to: [lead]}]}}",
];

impl Simulation {
    fn to_minute(&self, time: Timestamp) -> i64 {
        self.minute + time.duration_since(self.now()).as_mins()
    }

    /// Forecasts with a silence for `silenced_minutes`.
    fn forecast(&self, silenced_minutes: &Range<i64>) -> Forecast {
        let [starts_at, ends_at] = [silenced_minutes.start, silenced_minutes.end]
            .map(|minute| self.now() + SignedDuration::from_mins(minute - self.minute));
        let matchers = [("group".into(), "ORDER".into())].into();
        let silence = Silence { id: 1, matchers, starts_at, ends_at, author: String::new(), reason: String::new() };
        let settings = AlertSettings::new(&self.config, &self.key, &self.overrides);
        let condition = conditions::evaluate_condition(&self.key, &self.snapshot, settings.policy);
        self.state.clone().forecast(
            &self.key,
            condition,
            &[CompiledSilence::new(&silence).unwrap()],
            &settings,
            self.now(),
        )
    }

    /// Runs up to `end_minute`, and returns the notifications of firing incidents.
    fn collect_steps(&mut self, end_minute: i64, silenced_minutes: &Range<i64>) -> Vec<NextStep> {
        let mut steps = Vec::new();
        while self.minute < end_minute {
            self.is_silenced = silenced_minutes.contains(&self.minute);
            let at = self.now();
            let update = self.run_one_minute().filter(|update| update.incident.resolved_at.is_none());
            if let Some(IncidentUpdate { incident: TrackedIncident { severity, .. }, targets }) = update {
                steps.extend(targets.into_iter().map(|Target { channel, recipients }| NextStep {
                    at,
                    severity,
                    channel,
                    recipients,
                }));
            }
        }
        steps
    }
}

#[test]
fn step_outside_working_hours_waits_for_monday() {
    let escalation = "escalations: {default: {warning: [{to: [chat], during: Mon-Fri 09:00-18:00}]}}";
    let mut simulation = Simulation::new(BACKLOG_ALERT, escalation);
    let Forecast { next_steps, suppressions } = simulation.set_backlog(500, 0).run_until(30).forecast(&(0..0));
    let monday = "2027-01-04T09:00+08:00".parse().unwrap();
    assert_eq!(Vec::from_iter(next_steps.iter().map(|step| (step.at, &*step.channel))), [(monday, "chat")]);
    assert_eq!(
        Vec::from_iter(suppressions.iter().map(|it| (it.reason, it.until))),
        [(SuppressionReason::TimeWindow, Some(monday))]
    );
}

#[test]
fn severity_without_steps_has_no_next_step() {
    let mut simulation = Simulation::new(BACKLOG_ALERT, ESCALATIONS[2]);
    let Forecast { next_steps, suppressions } = simulation.set_backlog(500, 0).run_until(30).forecast(&(0..0));
    assert_eq!((next_steps, suppressions[0].reason), (vec![], SuppressionReason::NoChannel));
}

#[test]
fn forecast_of_a_new_incident_lists_each_step_and_handover() {
    let simulation = Simulation::new(BACKLOG_ALERT, ESCALATIONS[3]);
    let settings = AlertSettings::new(&simulation.config, &simulation.key, &[]);
    let forecast = forecast_new_incident(&settings, &simulation.key, Severity::Critical, &[], simulation.now());
    let format_step =
        |step: &NextStep| format!("{} {} {}", simulation.to_minute(step.at), step.channel, step.recipients.concat());
    assert_eq!(
        Vec::from_iter(forecast.next_steps.iter().map(format_step)),
        ["0 chat ", "5 phone secondary", "20 phone primary", "90 lead "]
    );
}

/// Generates the backlog, its growth, whether the incident is acknowledged, and the duration of each phase.
fn generate_phases() -> impl Strategy<Value = Vec<((u64, i64), bool, i64)>> {
    let backlog = prop::sample::select(vec![(0, 0), (500, 0), (2000, 0), (2000, 50), (2000, 50)]);
    prop::collection::vec((backlog, prop::bool::weighted(0.25), prop_oneof![3 => 1..25i64, 1 => 25..130i64]), 1..5)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(20), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn forecast_predicts_the_notifications(
        escalation in prop::sample::select(&ESCALATIONS[..]),
        phases in generate_phases(),
        (silence_start, silence_duration) in (0..200i64, prop_oneof![Just(0), 1..150i64]),
    ) {
        let mut simulation = Simulation::new(BACKLOG_ALERT, escalation);
        let silenced_minutes = silence_start..silence_start + silence_duration;
        for ((backlog, growth), is_acknowledged, minutes) in phases {
            if is_acknowledged && simulation.state.incident.is_some() {
                simulation.acknowledge();
            }
            let end_minute = simulation.minute + minutes;
            simulation.set_backlog(backlog, growth).collect_steps(end_minute, &silenced_minutes);
        }
        prop_assume!(simulation.state.incident.is_some());

        let predicted = simulation.forecast(&silenced_minutes).next_steps;
        let last_predicted_at = predicted.last().map_or(simulation.now(), |step| step.at);
        let actual = simulation.collect_steps(simulation.to_minute(last_predicted_at) + 5 * HOUR, &silenced_minutes);
        prop_assert_eq!(predicted.first(), actual.first());
        for step in &predicted {
            prop_assert!(actual.contains(step), "{:?} did not happen", step);
        }
        // Only repeats are left out, and handovers after the last predicted step.
        for step in &actual {
            let is_predicted = predicted.iter().any(|it| {
                it.at <= step.at && it.channel == step.channel && (it.recipients == step.recipients || step.at > last_predicted_at)
            });
            prop_assert!(is_predicted, "{:?} was not predicted", step);
        }
    }
}
