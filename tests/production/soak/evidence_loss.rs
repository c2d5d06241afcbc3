//! The faults that can destroy the evidence about a copy, which alone may leave a letter `undecided`.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde_json::Value;

/// Which copies a fault affects.
#[derive(Debug)]
pub enum FaultScope {
    /// Those on this broker, which crashed.
    Broker(String),
    /// Those for this group, whose consumer stopped.
    Group(&'static str),
}

/// One such fault.
#[derive(Debug)]
pub struct EvidenceLoss {
    scope: FaultScope,
    period: RangeInclusive<Timestamp>,
}

impl EvidenceLoss {
    /// Calls `inject_fault`, and records how long it lasts.
    pub fn record_fault(scope: FaultScope, inject_fault: impl FnOnce()) -> Self {
        let started_at = Timestamp::now();
        inject_fault();
        Self { scope, period: started_at..=Timestamp::now() }
    }

    /// Returns whether the last resend of the letter with these `details` was in scope and in flight during the fault.
    pub fn affects_letter(&self, details: &Value) -> bool {
        let history = details["history"].as_array().unwrap();
        let [resent, unknown] =
            ["resent", "unknown"].map(|name| history.iter().rfind(|event| event["event"] == name).unwrap());
        let parse_time = |event: &Value| event["at"].as_str().unwrap().parse::<Timestamp>().unwrap();
        let is_in_scope = match &self.scope {
            FaultScope::Broker(name) => resent["detail"].as_str().unwrap().ends_with(&format!(" on {name}")),
            FaultScope::Group(group) => details["group"] == *group,
        };
        is_in_scope && parse_time(resent) <= *self.period.end() && *self.period.start() <= parse_time(unknown)
    }
}
