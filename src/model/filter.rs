//! The filter that selects the letters of a search, an export or a job.
//!
//! Code that must handle every part of a filter destructures it without `..`, so that a new part fails to compile until
//! it is handled. An ignored part would widen a discard or a resend to letters that the operator did not select.

use std::{fmt, ops::RangeInclusive, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{GroupKeySet, JobId, LetterId, LetterOutcome, ManualReason, State, Text, text};

/// The maximum number of `ids` that a job or a scan keeps of its filter.
const MAX_KEPT_IDS: usize = 1000;
/// The maximum number of `ids` in the text of a filter.
const MAX_FORMATTED_IDS: usize = 20;

/// A filter for letters, as the user entered it. Every part that is given must match.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// Letters with these ids, up to 100,000
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ids: Option<Vec<i64>>,
    /// The cluster's name in the configuration
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// The consumer group that failed, or a glob such as PAY_*
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// One or more of open, resending, manual, recovered, discarded and handled; or backlog, or closed
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// The origin topic
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// The message's tag
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// One of the message's keys, in full. With spaces, each part must be a key
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The producer's id, or the offset id of the original or of the dead-letter record
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_id: Option<String>,
    /// First dead-lettered at or after this time: 2h, 2027-01-02, '2027-01-02 15:04' or RFC 3339
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// First dead-lettered before this time
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<String>,
    /// Text anywhere in the keys, tag, topic, ids, user properties or body, in any letter case
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contains: Option<String>,
    /// A jq expression that is true of the letter document, such as `.body.currency == "RMB"`
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub condition: Option<String>,
    /// Why the letter is `manual`, such as exhausted or undecided
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The id of the job that last resent the letter
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<i64>,
    /// The outcome of the letter's last resend by a job: recovered, returned, unsent, unknown or pending
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<String>,
    /// The highest letter id to match. A dry run sets it, so that the job excludes letters that arrive afterwards
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_id: Option<i64>,
    /// Whether a discard of whole groups covers what is not archived. By default it does, unless `max_id` is given
    #[serde(default, skip_serializing_if = "UnarchivedScope::is_auto")]
    #[schema(value_type = Option<bool>)]
    #[param(value_type = Option<bool>)]
    pub unarchived: UnarchivedScope,
    /// An opaque value that a dry run sets. A job then covers at most the letters and records that the dry run counted
    #[serde(skip_serializing_if = "Option::is_none")]
    #[param(ignore)]
    pub counted: Option<String>,
}

impl Filter {
    /// The parts that are text, each with its name.
    pub fn text_parts(&self) -> [(&'static str, Option<&str>); 13] {
        let Self {
            cluster,
            group,
            state,
            topic,
            tag,
            key,
            message_id,
            since,
            until,
            contains,
            condition,
            reason,
            outcome,
            job: _,
            ids: _,
            max_id: _,
            unarchived: _,
            counted: _,
        } = self;
        [
            ("cluster", cluster),
            ("group", group),
            ("state", state),
            ("topic", topic),
            ("tag", tag),
            ("key", key),
            ("message_id", message_id),
            ("since", since),
            ("until", until),
            ("contains", contains),
            ("where", condition),
            ("reason", reason),
            ("outcome", outcome),
        ]
        .map(|(name, text)| (name, text.as_deref()))
    }

    /// `contains` and `where`, unless they are blank. Only a scan of the letters' contents can apply them.
    pub fn content_parts(&self) -> [Option<&str>; 2] {
        let is_given = |text: &&str| !text.trim().is_empty();
        // `where` is not trimmed, so that the position of an error in it is the one that the user sees.
        [self.contains.as_deref().map(str::trim).filter(is_given), self.condition.as_deref().filter(is_given)]
    }

    /// Whether it has `contains` or `where`.
    pub fn has_content_parts(&self) -> bool {
        self.content_parts().iter().any(Option::is_some)
    }

    /// The parts that can quote a message: `tag`, `key`, `contains` and `where`.
    pub fn message_parts_mut(&mut self) -> [&mut Option<String>; 4] {
        [&mut self.tag, &mut self.key, &mut self.contains, &mut self.condition]
    }

    /// Whether `group` is a glob.
    pub fn has_group_glob(&self) -> bool {
        self.group.as_deref().is_some_and(is_group_glob)
    }

    /// Returns a copy for display, with at most the first 1,000 `ids` and without `counted`.
    pub fn with_truncated_ids(&self) -> Self {
        Self {
            ids: self.ids.as_ref().map(|ids| ids[..ids.len().min(MAX_KEPT_IDS)].to_vec()),
            counted: None,
            ..self.clone()
        }
    }

    /// Whether a discard of whole groups also covers their records that are not archived.
    pub fn includes_unarchived(&self) -> bool {
        match self.unarchived {
            UnarchivedScope::Auto => self.max_id.is_none(),
            UnarchivedScope::Include => true,
            UnarchivedScope::Exclude => false,
        }
    }
}

impl Filter {
    /// Returns the text parts, `job` and the first `ids`, such as `group=ORDER tag=paid`. It is empty if none is given.
    pub fn to_text(&self) -> Text {
        let ids = self.ids.as_ref().map(|ids| {
            let first_ids = Vec::from_iter(ids.iter().take(MAX_FORMATTED_IDS).map(i64::to_string)).join(",");
            if ids.len() > MAX_FORMATTED_IDS { first_ids + ",…" } else { first_ids }
        });
        let job = self.job.map(|id| id.to_string());
        let parts = self.text_parts().into_iter().chain([("job", job.as_deref()), ("ids", ids.as_deref())]);
        let describe_part = |(part, value): (&str, Option<&str>)| {
            let (name, value) = (Text::from_name("filter_name", part), value?);
            Some(match (part, value.parse::<Timestamp>()) {
                ("tag" | "key" | "contains" | "where", _) => text!("filter.content_part", name, content = value),
                ("since" | "until", Ok(time)) => text!("filter.part", name, value = time),
                ("state", _) => text!("filter.part", name, value = Text::from_name("state", value)),
                _ => text!("filter.part", name, value),
            })
        };
        Text::join_with(&text!("separator.space"), parts.filter_map(describe_part))
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.to_text(), formatter)
    }
}

/// The `unarchived` part of a [`Filter`]. It is serialized as an optional boolean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Option<bool>", into = "Option<bool>")]
pub enum UnarchivedScope {
    /// `Include`, unless the filter has a `max_id`.
    #[default]
    Auto,
    Include,
    Exclude,
}

impl UnarchivedScope {
    fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

impl From<Option<bool>> for UnarchivedScope {
    fn from(flag: Option<bool>) -> Self {
        match flag {
            None => Self::Auto,
            Some(true) => Self::Include,
            Some(false) => Self::Exclude,
        }
    }
}

impl From<UnarchivedScope> for Option<bool> {
    fn from(scope: UnarchivedScope) -> Self {
        match scope {
            UnarchivedScope::Auto => None,
            UnarchivedScope::Include => Some(true),
            UnarchivedScope::Exclude => Some(false),
        }
    }
}

/// Returns whether `group` is a glob. No group's name has any of these characters.
pub fn is_group_glob(group: &str) -> bool {
    group.contains(['*', '?', '[', '{'])
}

/// Returns whether a message with `keys` matches `key_part`, which is the `key` of a filter.
pub fn has_keys(keys: &[String], key_part: &str) -> bool {
    let mut expected_keys = key_part.split(' ').filter(|key| !key.trim().is_empty());
    expected_keys.all(|expected| keys.iter().any(|key| key == expected || key == expected.trim()))
}

/// A set of letter ids. A scan can find millions, so clones share them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LetterIdSet(Arc<[LetterId]>);

impl LetterIdSet {
    /// The memory that the ids take.
    pub fn size_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    /// Returns the ids in `range`, in ascending order.
    pub fn get_range(&self, range: RangeInclusive<LetterId>) -> &[LetterId] {
        let ids = &self.0[self.0.partition_point(|id| id < range.start())..];
        &ids[..ids.partition_point(|id| id <= range.end())]
    }
}

impl FromIterator<LetterId> for LetterIdSet {
    fn from_iter<I: IntoIterator<Item = LetterId>>(ids: I) -> Self {
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        ids.dedup();
        Self(ids.into())
    }
}

/// The parts of a [`Filter`] that the store can apply, which are all but `contains` and `where`. A part that is `None`
/// matches every letter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ParsedFilter {
    pub ids: Option<LetterIdSet>,
    pub cluster: Option<String>,
    /// The exact name of a group.
    pub group: Option<String>,
    /// The groups that a glob matches, and that are in the caller's scope.
    pub group_keys: Option<GroupKeySet>,
    pub states: Option<Vec<State>>,
    pub topic: Option<String>,
    pub tag: Option<String>,
    pub key: Option<String>,
    pub message_id: Option<String>,
    /// The commit log offset that `message_id` encodes, if it has the format of an offset id.
    pub commit_log_offset: Option<u64>,
    /// The inclusive lower bound of a letter's `stored_at`.
    pub since: Option<Timestamp>,
    /// The exclusive upper bound of a letter's `stored_at`.
    pub until: Option<Timestamp>,
    pub reason: Option<ManualReason>,
    /// The job that last resent a letter.
    pub job_id: Option<JobId>,
    /// The outcome of a letter's last resend by a job.
    pub outcome: Option<LetterOutcome>,
    /// The inclusive upper bound of a letter's id.
    pub max_id: Option<LetterId>,
}

/// What must be known about a letter to evaluate a filter, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Granularity {
    /// Its cluster, group and state.
    Group,
    /// Also its topic and tag.
    Category,
    /// Any of its other attributes.
    Letter,
    /// Its id, a term by which the search index finds it, or the job that resent it.
    Lookup,
}

impl ParsedFilter {
    /// Intersects the filter's states with `allowed_states`.
    pub fn restrict_to_states(mut self, allowed_states: &[State]) -> Self {
        self.states.get_or_insert_with(|| allowed_states.to_vec()).retain(|state| allowed_states.contains(state));
        self
    }

    /// Whether it selects letters by id, key, message id or job.
    pub fn is_lookup(&self) -> bool {
        self.classify_granularity() == Granularity::Lookup
    }

    /// Whether it has no part other than cluster, group, state, topic, tag and `max_id`.
    pub fn is_countable_by_category(&self) -> bool {
        self.classify_granularity() <= Granularity::Category
    }

    /// Whether it has no part other than cluster, group, state and `max_id`. Only such a filter can apply to records
    /// that are not archived, about which nothing else is known.
    pub fn has_only_group_criteria(&self) -> bool {
        self.classify_granularity() == Granularity::Group
    }

    fn classify_granularity(&self) -> Granularity {
        let Self {
            ids,
            key,
            message_id,
            since,
            until,
            reason,
            job_id,
            outcome,
            topic,
            tag,
            // These are allowed at every granularity. Callers check `max_id` themselves.
            cluster: _,
            group: _,
            group_keys: _,
            states: _,
            max_id: _,
            // Derived from `message_id`.
            commit_log_offset: _,
        } = self;
        if ids.is_some() || key.is_some() || message_id.is_some() || job_id.is_some() {
            Granularity::Lookup
        } else if since.is_some() || until.is_some() || reason.is_some() || outcome.is_some() {
            Granularity::Letter
        } else if topic.is_some() || tag.is_some() {
            Granularity::Category
        } else {
            Granularity::Group
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unarchived_is_an_optional_boolean_whose_default_depends_on_max_id() {
        for (json, expected) in [
            ("{}", true),
            (r#"{"max_id":7}"#, false),
            (r#"{"max_id":7,"unarchived":true}"#, true),
            (r#"{"unarchived":false}"#, false),
        ] {
            let filter: Filter = serde_json::from_str(json).unwrap();
            assert_eq!(filter.includes_unarchived(), expected, "{json}");
            assert_eq!(serde_json::to_string(&filter).unwrap(), json);
        }
        assert_eq!(serde_json::from_str::<Filter>(r#"{"unarchived":null}"#).unwrap(), Filter::default());
        assert_eq!(
            serde_html_form::from_str::<Filter>("unarchived=false").unwrap().unarchived,
            UnarchivedScope::Exclude
        );
    }

    #[test]
    fn any_part_about_a_single_letter_rules_out_whole_groups() {
        let (text, time) = (|| Some("x".to_owned()), Some(Timestamp::UNIX_EPOCH));
        let group = || ParsedFilter { cluster: text(), group: text(), max_id: Some(1), ..ParsedFilter::default() };
        assert!(group().restrict_to_states(&[State::Open]).has_only_group_criteria());
        for filter in [
            ParsedFilter { ids: Some(LetterIdSet::default()), ..group() },
            ParsedFilter { topic: text(), ..group() },
            ParsedFilter { tag: text(), ..group() },
            ParsedFilter { key: text(), ..group() },
            ParsedFilter { message_id: text(), ..group() },
            ParsedFilter { since: time, ..group() },
            ParsedFilter { until: time, ..group() },
            ParsedFilter { reason: Some(ManualReason::Exhausted), ..group() },
            ParsedFilter { job_id: Some(1), ..group() },
            ParsedFilter { outcome: Some(LetterOutcome::Returned), ..group() },
        ] {
            assert!(!filter.has_only_group_criteria(), "{filter:?}");
        }
    }
}
