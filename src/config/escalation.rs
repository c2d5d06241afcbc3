//! Escalations: which channels are notified of an incident, and when.

use std::{borrow::Cow, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, ConfigError, GroupPolicy, KeyPath, Period, TimeWindow};
use crate::model::Severity;

/// The escalation that exists even if `escalations` does not define it.
const DEFAULT_ESCALATION: &str = "default";

/// The notification steps for each severity.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Escalation {
    /// The steps for a warning. By default the chat channels of the first critical step; `[]` notifies no channel.
    pub warning: Option<Vec<EscalationStep>>,
    /// The steps for a critical incident. By default the same as `warning`.
    pub critical: Option<Vec<EscalationStep>>,
}

impl Escalation {
    /// Returns the configured steps of both severities.
    pub fn iter_steps(&self) -> impl Iterator<Item = &EscalationStep> {
        self.warning.iter().chain(&self.critical).flatten()
    }
}

/// A set of channels, and when they are notified.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EscalationStep {
    /// Names of channels.
    pub to: Vec<String>,
    /// The name of a schedule. The channels call, text, mail or mention the user who is on call.
    pub schedule: Option<String>,
    /// Names of users whom the channels call, text, mail or mention. Without this and `schedule`, each uses its own `to`.
    #[serde(default)]
    pub users: Vec<String>,
    /// The delay from the start of the escalation. The step is skipped while the incident is acknowledged.
    #[serde(default = "EscalationStep::default_delay")]
    pub after: Period,
    /// The interval at which the notification is repeated.
    pub repeat: Option<Period>,
    /// Defer the notification to this time window in `timezone`, such as `Mon-Fri 09:00-18:00`.
    #[schemars(with = "Option<String>")]
    pub during: Option<TimeWindow>,
}

impl EscalationStep {
    fn default_delay() -> Period {
        Period(Duration::ZERO)
    }
}

impl Config {
    /// Returns the steps for an incident of `severity` under `policy`; none if no channel is to be notified.
    pub fn resolve_escalation_steps(&self, policy: &GroupPolicy, severity: Severity) -> Cow<'_, [EscalationStep]> {
        let Some(escalation) = self.escalations.get(&policy.escalation) else {
            return self.build_implicit_step(self.channels.keys(), severity);
        };
        match (severity, &escalation.warning, &escalation.critical) {
            (Severity::Critical, _, Some(steps)) | (_, Some(steps), _) => steps.into(),
            (.., critical) => {
                self.build_implicit_step(critical.iter().flatten().take(1).flat_map(|step| &step.to), severity)
            }
        }
    }

    /// Builds one immediate step for `channels`. For a warning, only chat channels are included.
    fn build_implicit_step<'a>(
        &self,
        channels: impl Iterator<Item = &'a String>,
        severity: Severity,
    ) -> Cow<'static, [EscalationStep]> {
        let is_notified = |name: &&String| severity == Severity::Critical || self.channels[*name].is_chat();
        let has_address = |name: &&String| !self.channels[*name].addressing.needs_user;
        let step = EscalationStep {
            to: channels.filter(has_address).filter(is_notified).cloned().collect(),
            schedule: None,
            users: Vec::new(),
            after: EscalationStep::default_delay(),
            repeat: None,
            during: None,
        };
        if step.to.is_empty() { Cow::Borrowed(&[]) } else { Cow::Owned(vec![step]) }
    }

    pub(super) fn validate_escalations(&self) -> Result<(), ConfigError> {
        for (name, escalation) in &self.escalations {
            let path = KeyPath::from_key("escalations").join(name);
            let is_used = name == DEFAULT_ESCALATION
                || self.groups.iter().chain([&self.defaults]).any(|policy| policy.escalation == *name);
            let resembles_default = strsim::damerau_levenshtein(&name.to_lowercase(), DEFAULT_ESCALATION) <= 1;
            path.require(is_used || !resembles_default, "no group uses this escalation; did you mean `default`?")?;
            let has_steps = escalation.warning.is_some() || escalation.critical.is_some();
            path.require(has_steps, "needs `warning` or `critical`")?;
            for (severity, steps) in [("warning", &escalation.warning), ("critical", &escalation.critical)] {
                for (index, step) in steps.iter().flatten().enumerate() {
                    self.validate_step(step, &path.join(severity).join(index))?;
                }
            }
        }
        self.require_defined_escalation(&self.defaults, &KeyPath::from_key("defaults"))?;
        for (index, policy) in self.groups.iter().enumerate() {
            self.require_defined_escalation(policy, &KeyPath::from_key("groups").join(index))?;
        }
        Ok(())
    }

    fn require_defined_escalation(&self, policy: &GroupPolicy, path: &KeyPath) -> Result<(), ConfigError> {
        let other_names = self.escalations.keys().map(String::as_str).filter(|name| *name != DEFAULT_ESCALATION);
        path.join("escalation").require_defined(
            "escalation",
            &policy.escalation,
            other_names.chain([DEFAULT_ESCALATION]),
        )
    }

    fn validate_step(&self, step: &EscalationStep, path: &KeyPath) -> Result<(), ConfigError> {
        path.join("to").require(!step.to.is_empty(), "needs at least one channel")?;
        path.join("repeat")
            .require(step.repeat.is_none_or(|interval| interval.as_secs() >= 1), "must be at least 1s")?;
        step.to.iter().enumerate().try_for_each(|(index, name)| {
            path.join("to").join(index).require_defined("channel", name, self.channels.keys().map(String::as_str))
        })?;
        self.validate_step_users(step, path)
    }

    /// Fails unless `step` can reach each user whom it may notify, and each of its channels has an address.
    fn validate_step_users(&self, step: &EscalationStep, path: &KeyPath) -> Result<(), ConfigError> {
        self.require_defined_users(&step.users, &path.join("users"))?;
        let mut users: Vec<_> = step.users.iter().map(|name| (path.join("users"), name)).collect();
        if let Some(name) = &step.schedule {
            let path = path.join("schedule");
            path.require_defined("schedule", name, self.schedules.keys().map(String::as_str))?;
            users.extend(self.schedules[name].users.iter().map(|name| (path.clone(), name)));
        }
        for channel_name in &step.to {
            let addressing = &self.channels[channel_name].addressing;
            path.require(
                !users.is_empty() || !addressing.needs_user,
                format_args!("channel `{channel_name}` has no `to`, so this step needs `schedule` or `users`"),
            )?;
            for (path, user_name) in &users {
                let Some(error) = addressing.errors.get(*user_name) else { continue };
                // A step may have one provider for mainland numbers and one for the others.
                let is_alternative = |other: &String| {
                    self.channels[other].addressing.kind == addressing.kind && self.can_reach_user(other, user_name)
                };
                path.require(
                    step.to.iter().any(is_alternative),
                    format_args!("channel `{channel_name}` rejects the address of user `{user_name}`: {error}"),
                )?;
            }
        }
        users.iter().try_for_each(|(path, user_name)| {
            path.require(
                self.can_step_reach_user(step, user_name),
                format_args!(
                    "no channel of this step can reach user `{user_name}`; give the user a `phone`, `email` or \
                     `mention` for one of: {}",
                    step.to.join(", ")
                ),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::channels::STUB_PROVIDER_TYPES;

    const CHANNELS: &str = "channels:
  ops: {type: webhook, url: 'http://127.0.0.1:1/'}
  team: {type: webhook, url: 'http://127.0.0.1:1/'}
  duty: {type: webhook, phone: true, url: 'http://127.0.0.1:1/'}
";

    fn parse_config(yaml: &str) -> anyhow::Result<Config> {
        Config::parse(&format!("{CHANNELS}{yaml}"), Path::new("."), STUB_PROVIDER_TYPES)
    }

    fn list_recipients(yaml: &str) -> [String; 2] {
        let config = parse_config(yaml).unwrap();
        [Severity::Warning, Severity::Critical].map(|severity| {
            let steps = config.resolve_escalation_steps(&config.defaults, severity);
            steps.iter().map(|step| step.to.join("+")).collect::<Vec<_>>().join(", ")
        })
    }

    #[test]
    fn omitted_escalation_steps_fall_back_to_default_channels() {
        assert_eq!(list_recipients(""), ["ops+team", "duty+ops+team"]);
        assert_eq!(list_recipients("escalations: {default: {warning: [{to: [team]}]}}"), ["team", "team"]);
        let only_critical = "escalations: {default: {critical: [{to: [ops, duty]}, {after: 5m, to: [team]}]}}";
        assert_eq!(list_recipients(only_critical), ["ops", "ops+duty, team"]);
        assert_eq!(list_recipients("escalations: {default: {warning: [], critical: [{to: [ops]}]}}"), ["", "ops"]);
    }

    #[test]
    fn undefined_names_are_rejected_with_their_line() {
        let get_error = |yaml| parse_config(yaml).unwrap_err().to_string();
        assert_eq!(
            get_error("escalations:\n  default:\n    critical:\n      - to: [ops, dutty]"),
            "line 8: escalations.default.critical.0.to.1: there is no channel `dutty`; did you mean `duty`?"
        );
        assert_eq!(
            get_error("groups:\n  - match: A\n    escalation: night"),
            "line 7: groups.0.escalation: there is no escalation `night`; the choices are default"
        );
        assert!(
            get_error("escalations: {a: {warning: [{to: [ops], during: always}]}}").contains("Mon-Fri 09:00-18:00")
        );
    }
}
