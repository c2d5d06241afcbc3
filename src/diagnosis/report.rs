//! The answer of a diagnosis. It holds structured values, which each language renders.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};
use utoipa::ToSchema;

use crate::model::Text;

/// What sets a filter's letters apart from the messages that their groups consumed.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Diagnosis {
    /// The number of letters that match the filter.
    pub letter_count: u64,
    /// The number of those that were read. Each `letter_ratio` is a share of these.
    pub sample_count: usize,
    /// The number of consumed messages that they were compared with.
    pub baseline_count: usize,
    /// The share of letters that match no finding. It includes those of outages.
    pub unexplained_ratio: f64,
    /// Largest first.
    pub findings: Vec<Finding>,
    /// In order of time.
    pub outages: Vec<Outage>,
    /// The exception classes that applications reported, most frequent first.
    pub exceptions: Vec<ReportedException>,
    /// One for each group and origin topic in the sample, largest first.
    pub baselines: Vec<Baseline>,
}

/// A group and one of its origin topics. Letters are compared only with messages of the same source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = DiagnosisSource)]
pub struct Source {
    pub cluster: String,
    pub group: String,
    /// Null for letters whose origin is unknown.
    pub topic: Option<String>,
}

/// Something that is frequent in a group's letters, and rare in the messages that it consumed.
#[derive(Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    /// Selects the finding's letters among those of its group that match the filter.
    #[serde(rename = "where")]
    pub expression: String,
    pub letter_ratio: f64,
    /// The share of its source's consumed messages that match.
    pub baseline_ratio: f64,
    /// One or two, which all hold.
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub source: Source,
}

/// One part of a finding.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = FindingCondition)]
pub struct Condition {
    pub subject: Subject,
    /// The property's name, or the path within the body, such as `items[].sku`. Empty for a whole subject.
    pub field: String,
    /// The path within the letter document, such as `.body.items[].sku`.
    pub path: String,
    #[serde(flatten)]
    pub test: ConditionTest,
}

/// The part of a message that a condition is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = FindingSubject)]
pub enum Subject {
    Body,
    Tag,
    Property,
    BornHost,
}

/// What holds for a field. Values are JSON text, so that numbers keep their digits.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ConditionTest {
    /// It has this value.
    Value { value: String },
    /// It has this value in some element of an array.
    Element { value: String },
    /// It is absent or null.
    Missing,
    /// It is neither.
    Present,
    /// It has one of `types`, where consumed messages have `expected_type`.
    Mistyped { types: Vec<JsonType>, expected_type: JsonType },
    /// It is a number within these inclusive bounds.
    Range { min: Option<String>, max: Option<String> },
    /// The body is text or binary, where consumed messages have JSON.
    Unparsable,
}

/// A result of jq's `type`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, ToSchema, Display, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JsonType {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

/// A period in which nearly every message of a source failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Outage {
    /// When the first of those messages was sent.
    pub since: Timestamp,
    /// When the last was sent.
    pub until: Timestamp,
    pub letter_ratio: f64,
    /// The filter's `since` for its letters, which were dead-lettered after their retries.
    pub died_since: Timestamp,
    /// The filter's `until` for its letters.
    pub died_until: Timestamp,
    #[serde(flatten)]
    pub source: Source,
}

/// An exception class of failure reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ReportedException {
    pub exception: String,
    pub letter_ratio: f64,
    /// Selects its letters.
    #[serde(rename = "where")]
    pub expression: String,
}

/// The consumed messages that the letters of one source were compared with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Baseline {
    #[serde(flatten)]
    pub source: Source,
    /// The number of sampled letters from the source.
    pub sample_count: usize,
    pub baseline_count: usize,
    /// Why there is no baseline, and so no finding.
    pub problem: Option<BaselineProblem>,
    /// The broker's error.
    pub error: Option<Text>,
    /// No consumer reported its subscription, so only messages with the tag and properties of some letter were used.
    pub is_subscription_inferred: bool,
}

/// Why a source has no baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, Display, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BaselineProblem {
    /// The letters name no origin topic.
    NoOrigin,
    /// No broker has the topic.
    NoTopic,
    /// The topic no longer has the messages of the letters' period.
    Expired,
    /// The ACL denies reading the topic.
    AccessDenied,
    /// A broker is unreachable, slow, or returned an error.
    Unavailable,
    /// The group consumed too few messages around the letters' period.
    NothingConsumed,
    /// Too few consumed messages match the filter.
    NoMatch,
    /// No consumer reported its subscription, and too few consumed messages have a letter's tag and properties.
    UnknownSubscription,
    /// The filter has too many larger sources.
    Skipped,
}

impl std::error::Error for BaselineProblem {}

/// Formats `ratio` as a whole percentage, which is 0 or 100 only if that is exact.
pub fn format_percentage(ratio: f64) -> String {
    match (ratio * 100.0).round() {
        0.0 if ratio > 0.0 => "<1%".into(),
        100.0 if ratio < 1.0 => ">99%".into(),
        percentage => format!("{percentage}%"),
    }
}
