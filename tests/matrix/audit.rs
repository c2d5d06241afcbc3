//! The invariants of every cell, as a pure function of the server's outcomes and the consumer's log.

use std::collections::HashSet;

use testbed::Delivery;

use crate::matrix::cell::Cell;

/// The key of the message that the consumer fails only until it has become a letter.
pub const HEALED_KEY: &str = "healed";
/// The key of the message that the consumer always fails.
pub const BROKEN_KEY: &str = "broken";
pub const KEYS: [&str; 2] = [BROKEN_KEY, HEALED_KEY];

const MARKER_PROPERTY: &str = "DLQ_WARDEN_MARK";

/// Returns whether `delivery` is of a copy that dlq-warden sent.
pub fn is_copy(delivery: &Delivery) -> bool {
    delivery.properties.contains_key(MARKER_PROPERTY)
}

/// What was observed about one message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub was_recovered: bool,
    pub was_undecided: bool,
    pub success_count: usize,
    /// The distinct copies among the successes. RocketMQ itself repeats a record whose acknowledgement is late.
    pub consumed_copy_count: usize,
    pub failed_copy_count: usize,
}

impl Observation {
    /// Counts the deliveries of `key`.
    pub fn from_deliveries(deliveries: &[Delivery], key: &str) -> Self {
        let iter_deliveries = || deliveries.iter().filter(|delivery| delivery.keys == key);
        let consumed_copies: HashSet<_> = iter_deliveries()
            .filter(|delivery| delivery.succeeded)
            .filter_map(|delivery| Some((delivery.properties.get(MARKER_PROPERTY)?, &delivery.record)))
            .collect();
        Self {
            consumed_copy_count: consumed_copies.len(),
            success_count: iter_deliveries().filter(|delivery| delivery.succeeded).count(),
            failed_copy_count: iter_deliveries().filter(|delivery| is_copy(delivery) && !delivery.succeeded).count(),
            ..Self::default()
        }
    }

    /// Returns the invariant that is violated in `cell`, if any.
    pub fn find_violation(&self, cell: Cell) -> Option<&'static str> {
        // Two rounds of three attempts each, with room for a slow send-back. Other consumers back off for minutes
        // after ten attempts.
        let max_failed_copy_count = if cell.is_ordered && !cell.is_fifo() { 8 } else { 24 };
        if self.was_recovered && self.success_count == 0 {
            Some("false `recovered`")
        } else if self.consumed_copy_count > 1 {
            Some("second successful delivery")
        } else if self.was_undecided && cell.scenario.is_undisturbed() {
            Some("`undecided` without a disturbance")
        } else if self.failed_copy_count > max_failed_copy_count {
            Some("copy in a retry loop")
        } else {
            None
        }
    }
}

#[test]
fn matrix_audit_reports_each_violation() {
    let [undisturbed, disturbed] =
        ["java-ordered-undisturbed", "java-ordered-offset-reset"].map(|name| Cell::select(Some(name))[0]);
    let consumed = Observation { was_recovered: true, success_count: 1, ..Observation::default() };
    let undecided = Observation { was_undecided: true, ..Observation::default() };
    assert_eq!((consumed.find_violation(undisturbed), undecided.find_violation(disturbed)), (None, None));
    for violation in [
        Observation { success_count: 0, ..consumed },
        Observation { success_count: 2, consumed_copy_count: 2, ..consumed },
        Observation { failed_copy_count: 9, ..consumed },
        undecided,
    ] {
        assert!(violation.find_violation(undisturbed).is_some(), "{violation:?}");
    }
}
