//! Refuses a resend to the origin topic that would reach a group outside the operator's scope.

use std::collections::BTreeSet;

use anyhow::Context;

use super::{Error, Operator, Result};
use crate::{
    config::Role,
    model::{Destination, GroupId, ParsedFilter, text},
    recovery::{ResendOptions, list_topic_subscribers},
    runtime::AppState,
    store::{Db, groups, letters},
};

/// A group whose letters would be sent to their origin topics.
struct TopicResend {
    group: GroupId,
    options: ResendOptions,
    /// `None` stands for the letters that name no origin topic.
    origin_topics: BTreeSet<Option<String>>,
}

/// Fails if a resend of the letters of `filter` to `to` would reach a group that `operator` may not operate, or if a
/// broker cannot say. Narrows `filter` to the letters that were checked, and returns the destination to store.
pub(super) async fn authorize_destination(
    app: &AppState,
    operator: &Operator,
    filter: &mut ParsedFilter,
    to: Option<Destination>,
) -> Result<Option<Destination>> {
    let scope = operator.get_scope(Role::Operator);
    if to == Some(Destination::Group) || scope.covers_cluster(filter.cluster.as_deref().unwrap_or_default()) {
        return Ok(to);
    }
    let (config, checked_filter) = (app.config(), filter.clone());
    let read = move |db: &Db| {
        let keys =
            Vec::from_iter(letters::count_letters_by_group(db, &checked_filter)?.into_iter().map(|(key, _)| key));
        let mut resends = Vec::new();
        for key in keys {
            let group = groups::get_group_id(db, key)?;
            let options = ResendOptions::manual(config.resolve_policy(&group.cluster, &group.group), to);
            if options.to_topic {
                let group_filter = ParsedFilter { group_keys: Some([key].into()), ..checked_filter.clone() };
                let origin_topics = letters::list_letter_counts(db, &group_filter)?.into_iter().map(|it| it.topic);
                resends.push(TopicResend { group, options, origin_topics: origin_topics.collect() });
            }
        }
        Ok((resends, letters::get_last_letter_id(db)?))
    };
    let (resends, last_id) = app.store.read(read).await?;
    if resends.is_empty() && to.is_none() {
        // So that a reload cannot redirect the resend to the topic.
        return Ok(Some(Destination::Group));
    }
    filter.max_id = Some(filter.max_id.map_or(last_id, |max_id| max_id.min(last_id)));
    for TopicResend { group: GroupId { cluster, group }, options, origin_topics } in resends {
        if scope.covers_cluster(&cluster) {
            continue;
        }
        let state = app.find_cluster(&cluster).with_context(|| text!("unavailable.removed_cluster", cluster))?;
        for topic in origin_topics {
            let subscribers = list_topic_subscribers(state, &group, &options, topic.as_deref())
                .await
                .context(text!("resend.scope_unknown"))?;
            if !subscribers.iter().all(|subscriber| scope.contains_group(&cluster, subscriber)) {
                return Err(Error::OutOfScope(text!("resend.exceeds_scope", group)));
            }
        }
    }
    Ok(to)
}
