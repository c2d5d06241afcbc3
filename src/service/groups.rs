//! Lists consumer groups from the latest snapshots, and resolves group names.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Actor, Error, Result,
    group_search::strip_namespace,
    input::{strip_dlq_prefix, trim_non_blank},
    scope_cache::ScopedSnapshot,
};
use crate::{
    config::{Config, GroupPolicy, Role},
    model::{ArchiveGap, GroupId, GroupView, OverdueCause, Text, UnscheduledCause, text},
    runtime::AppState,
    store,
};

/// The maximum edit distance between an unknown group name and a suggested one.
const MAX_SUGGESTION_DISTANCE: usize = 2;

/// Selects consumer groups.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams, clap::Args)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
#[command(about = None, long_about = None)]
pub struct GroupQuery {
    /// Only groups whose name contains this, in any letter case
    pub search: Option<String>,
    /// Only this cluster's groups
    #[arg(long)]
    pub cluster: Option<String>,
    /// Only the group with exactly this name
    #[arg(short, long)]
    pub group: Option<String>,
}

/// The groups that match a query.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GroupList {
    /// Groups with `manual` letters first, then by descending backlog.
    pub groups: Vec<Group>,
}

/// A consumer group's backlog and recovery state.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Group {
    /// The cluster's name in the configuration.
    pub cluster: String,
    /// The consumer group's name.
    pub group: String,
    /// Unhandled letters: the sum of `open`, `resending`, `manual`, `unarchived` and `lost`.
    pub backlog: u64,
    /// Letters in state `open`.
    pub open: u64,
    /// Letters in state `resending`.
    pub resending: u64,
    /// Letters in state `manual`.
    pub manual: u64,
    /// Records that are only on the broker.
    pub unarchived: u64,
    /// Records that expired unread and have not been discarded.
    pub lost: u64,
    /// Messages that were ever dead-lettered.
    pub arrived: u64,
    /// Net change of the backlog over the group's `growth_window`.
    pub growth: i64,
    /// `growth`, per second.
    pub growth_per_second: f64,
    /// Letters that recovery or `handled_by` should have moved by now.
    #[serde(default)]
    pub overdue: u64,
    /// How long ago the first of them became due.
    #[serde(default)]
    pub overdue_seconds: u64,
    /// Why letters are overdue, if any are.
    pub overdue_cause: Option<OverdueCause>,
    /// Letters of a `critical` group that nothing will move, and that are not in `manual`.
    #[serde(default)]
    pub unattended: u64,
    /// Letters outside `manual` that nothing will resend until an operator acts, in a group of any kind.
    #[serde(default)]
    pub unscheduled: u64,
    /// Why nothing will resend them, if there are any.
    pub unscheduled_cause: Option<UnscheduledCause>,
    /// When the oldest letter in the backlog was dead-lettered.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub oldest: Option<Timestamp>,
    /// Whether the group is configured as `critical`.
    pub critical: bool,
    /// Whether one of the group's brokers is unreachable, so that the counts may be too low.
    #[serde(rename = "blind")]
    pub stale: bool,
    /// Why records that should be archived are not.
    pub archive_gap: Option<Text>,
    /// The state and the recent outcomes of recovery.
    pub recovery: RecoveryStatus,
}

/// The state and the recent outcomes of a group's recovery.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RecoveryStatus {
    /// How the group's letters are resent.
    pub state: RecoveryState,
    /// The cause of a pause: `breaker`, `refused`, `person` or `restored`.
    pub cause: Option<String>,
    /// A description of the pause, or the name of the `handled_by` group if that is in the caller's scope.
    pub detail: Option<Text>,
    /// Letters with an outcome in the recovery window.
    pub attempts: u64,
    /// The fraction of `attempts` that succeeded.
    pub success_ratio: Option<f64>,
}

/// How a group's letters are resent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RecoveryState {
    /// Only operators resend.
    Off,
    /// Letters are resent after the group's `recovery.delays`.
    Automatic,
    /// Recovery is paused; `cause` says why.
    Paused,
    /// Another consumer group reads the dead-letter queue.
    Handled,
}

impl Group {
    /// Combines a snapshot's `view` of a group in `cluster` with the group's policy.
    fn from_view(config: &Config, actor: &Actor, cluster: &str, view: &GroupView) -> Self {
        let policy = config.resolve_policy(cluster, &view.name);
        let recovery = view.recovery.as_deref();
        let pause = recovery.and_then(|recovery| recovery.pause.as_ref());
        let overdue = view.overdue.as_deref().cloned().unwrap_or_default();
        let state = if pause.is_some() {
            RecoveryState::Paused
        } else if policy.handled_by.is_some() {
            RecoveryState::Handled
        } else if policy.automatic_recovery().is_some() {
            RecoveryState::Automatic
        } else {
            RecoveryState::Off
        };
        Self {
            cluster: cluster.into(),
            group: view.name.to_string(),
            backlog: view.backlog,
            open: view.open,
            resending: view.resending,
            manual: view.manual,
            unarchived: view.unarchived,
            lost: view.lost_open,
            arrived: view.arrived,
            growth: view.growth,
            growth_per_second: view.growth_rate,
            overdue: overdue.letter_count,
            overdue_seconds: overdue.age.as_secs(),
            overdue_cause: overdue.cause,
            unattended: view.unattended.unwrap_or(0),
            unscheduled: count_unscheduled(view),
            unscheduled_cause: view.unscheduled.map(|letters| letters.cause),
            oldest: view.oldest_died_at,
            critical: policy.critical,
            stale: view.stale,
            archive_gap: view.archive_gap.as_ref().map(|gap| match gap {
                ArchiveGap::Full => text!("archive.full"),
                ArchiveGap::Unreadable(cause) | ArchiveGap::Unwritable(cause) => Text::clone(cause),
            }),
            recovery: RecoveryStatus {
                state,
                cause: pause.map(|pause| pause.cause.to_string()),
                detail: pause.map(|pause| pause.detail.clone()).or_else(|| {
                    policy.handled_by.clone().filter(|name| actor.can_view(cluster, name)).map(Text::verbatim)
                }),
                attempts: recovery.map_or(0, |recovery| recovery.window_attempts),
                success_ratio: recovery.and_then(|recovery| recovery.success_ratio()),
            },
        }
    }
}

/// A slice of the groups that match a query.
pub struct GroupPage {
    /// In the order of [`GroupList::groups`].
    pub groups: Vec<Group>,
    /// The number of matching groups on all pages.
    pub total_count: usize,
}

/// Returns all the groups that match `query`. Fails if `query.cluster` is not configured.
pub fn list_groups(app: &AppState, actor: &Actor, query: &GroupQuery) -> Result<GroupList> {
    require_cluster(app, actor, query.cluster.as_deref())?;
    Ok(GroupList { groups: list_group_page(app, actor, query, 0, usize::MAX).groups })
}

/// Returns up to `limit` of the groups that match `query`, after the first `offset`.
pub fn list_group_page(app: &AppState, actor: &Actor, query: &GroupQuery, offset: usize, limit: usize) -> GroupPage {
    let (config, snapshots) = (app.config(), actor.get_scope(Role::Viewer).list_snapshots(app));
    let matches: Vec<_> = filter_groups(&snapshots, query).collect();
    // The index breaks ties, so that pages neither overlap nor skip a group.
    let mut ranking: Vec<_> =
        matches.iter().enumerate().map(|(index, (_, view))| (priority_sort_key(view), index)).collect();
    // There may be ten thousand groups, so only those up to the end of the page are sorted.
    let page_end = offset.saturating_add(limit);
    if page_end < ranking.len() {
        ranking.select_nth_unstable(page_end);
        ranking.truncate(page_end);
    }
    ranking.sort_unstable();
    let page = ranking.into_iter().skip(offset).map(|(_, index)| matches[index]);
    let groups = page.map(|(cluster, view)| Group::from_view(&config, actor, cluster, view)).collect();
    GroupPage { groups, total_count: matches.len() }
}

/// Returns the `limit` groups that have the most `unscheduled` letters, most first.
pub fn list_unscheduled_groups(app: &AppState, actor: &Actor, limit: usize) -> GroupPage {
    let (config, snapshots) = (app.config(), actor.get_scope(Role::Viewer).list_snapshots(app));
    let query = GroupQuery::default();
    let mut matches = Vec::from_iter(filter_groups(&snapshots, &query).filter(|(_, view)| view.unscheduled.is_some()));
    matches.sort_by_key(|(_, view)| Reverse(count_unscheduled(view)));
    let groups = matches.iter().take(limit).map(|(cluster, view)| Group::from_view(&config, actor, cluster, view));
    GroupPage { groups: groups.collect(), total_count: matches.len() }
}

fn count_unscheduled(view: &GroupView) -> u64 {
    view.unscheduled.map_or(0, |letters| letters.letter_count)
}

/// Sorts groups with `manual` letters first, then by descending backlog, then stale ones first.
fn priority_sort_key(view: &GroupView) -> Reverse<(bool, u64, bool)> {
    Reverse((view.manual > 0, view.backlog, view.stale))
}

/// Returns the groups that match `query`, unsorted, each with the name of its cluster.
fn filter_groups<'a>(
    snapshots: &'a [ScopedSnapshot],
    query: &'a GroupQuery,
) -> impl Iterator<Item = (&'a str, &'a GroupView)> {
    let cluster = trim_non_blank(query.cluster.as_deref());
    let exact_name = trim_non_blank(query.group.as_deref()).map(strip_dlq_prefix);
    let substring = trim_non_blank(query.search.as_deref()).map(strip_dlq_prefix);
    snapshots
        .iter()
        .filter(move |snapshot| cluster.is_none_or(|name| **snapshot.cluster() == *name))
        .flat_map(|snapshot| snapshot.iter_groups().map(|view| (&**snapshot.cluster(), view)))
        .filter(move |(_, view)| exact_name.is_none_or(|name| *view.name == *name))
        .filter(move |(_, view)| substring.is_none_or(|substring| contains_ignoring_case(&view.name, substring)))
}

fn contains_ignoring_case(text: &str, substring: &str) -> bool {
    text.as_bytes().windows(substring.len()).any(|window| window.eq_ignore_ascii_case(substring.as_bytes()))
}

/// Resolves `group` in the latest snapshots. `cluster` is optional if only one cluster has a group of that name.
pub fn resolve_group(app: &AppState, actor: &Actor, cluster: Option<&str>, group: &str) -> Result<GroupId> {
    require_cluster(app, actor, cluster)?;
    let name = strip_dlq_prefix(group.trim());
    let mut snapshots = actor.get_scope(Role::Viewer).list_snapshots(app);
    snapshots.retain(|snapshot| trim_non_blank(cluster).is_none_or(|cluster| **snapshot.cluster() == *cluster));
    let cluster_names: Vec<_> =
        snapshots.iter().filter(|snapshot| snapshot.has_group(name)).map(|snapshot| &**snapshot.cluster()).collect();
    match cluster_names[..] {
        [cluster] => Ok(GroupId::new(cluster, name)),
        [] => {
            let suggestion = find_similar_name(&snapshots, name).map(|similar| text!("group.suggestion", similar));
            let incomplete = snapshots.iter().find(|snapshot| !snapshot.is_complete());
            let hint = suggestion.or(incomplete.map(|it| text!("group.incomplete_cluster", cluster = it.cluster())));
            Err(Error::NotFound(text!("group.not_found", name, hint)))
        }
        _ => Err(Error::Invalid(text!(
            "group.cluster_required",
            name,
            clusters = Text::join_with(&text!("separator.and"), cluster_names.iter().map(Text::verbatim)),
            parameter = "cluster"
        ))),
    }
}

fn find_similar_name<'a>(snapshots: &'a [ScopedSnapshot], name: &str) -> Option<&'a str> {
    // A group is often typed without its namespace.
    let lowercase_name = strip_namespace(name).to_lowercase();
    snapshots
        .iter()
        .flat_map(ScopedSnapshot::iter_groups)
        .filter(|view| strip_namespace(&view.name).len().abs_diff(lowercase_name.len()) <= MAX_SUGGESTION_DISTANCE)
        .map(|view| (&*view.name, strsim::levenshtein(&strip_namespace(&view.name).to_lowercase(), &lowercase_name)))
        .filter(|(_, distance)| *distance <= MAX_SUGGESTION_DISTANCE)
        .min_by_key(|(_, distance)| *distance)
        .map(|(similar, _)| similar)
}

/// Like [`resolve_group`], but also resolves a group that has only closed letters left and so is in no snapshot.
pub async fn resolve_archived_group(
    app: &AppState,
    actor: &Actor,
    cluster: Option<&str>,
    group: &str,
) -> Result<GroupId> {
    let not_found = match resolve_group(app, actor, cluster, group) {
        Err(error @ Error::NotFound(_)) => error,
        result => return result,
    };
    let name = strip_dlq_prefix(group.trim()).to_owned();
    let mut candidates = app.store.read(move |db| store::groups::list_groups_by_name(db, &name)).await?;
    candidates.retain(|id| trim_non_blank(cluster).is_none_or(|cluster| *id.cluster == *cluster));
    candidates.retain(|id| actor.can_view(&id.cluster, &id.group));
    let [id] = <[GroupId; 1]>::try_from(candidates).map_err(|_| not_found)?;
    Ok(id)
}

/// Returns the latest snapshot's view of group `id`, or an empty view if the snapshot does not have the group.
pub fn get_group_view(app: &AppState, actor: &Actor, id: &GroupId) -> GroupView {
    let view = app.find_cluster(&id.cluster).and_then(|cluster| cluster.snapshot().find_group(&id.group).cloned());
    let view = view.filter(|_| actor.can_view(&id.cluster, &id.group));
    view.unwrap_or_else(|| GroupView { name: id.group.clone(), ..GroupView::default() })
}

/// Returns the summary and the policy of group `id`.
pub fn describe_group(app: &AppState, actor: &Actor, id: &GroupId) -> Result<(Group, GroupPolicy)> {
    require_visible_group(actor, id)?;
    let config = app.config();
    let group = Group::from_view(&config, actor, &id.cluster, &get_group_view(app, actor, id));
    Ok((group, config.resolve_policy(&id.cluster, &id.group).clone()))
}

/// Sums over the groups that a caller may view.
#[derive(Default)]
pub struct BacklogTotals {
    /// Unhandled letters.
    pub backlog: u64,
    /// Letters in state `manual`.
    pub manual_count: u64,
    /// The other letters that nothing will resend.
    pub unscheduled_count: u64,
    /// The number of groups with unhandled letters.
    pub groups_with_backlog: u64,
}

/// Returns the totals of the latest snapshots.
pub fn sum_backlogs(app: &AppState, actor: &Actor) -> BacklogTotals {
    let (snapshots, mut totals) = (actor.get_scope(Role::Viewer).list_snapshots(app), BacklogTotals::default());
    snapshots.iter().flat_map(ScopedSnapshot::iter_groups).for_each(|view| {
        totals.backlog += view.backlog;
        totals.manual_count += view.manual;
        totals.unscheduled_count += count_unscheduled(view);
        totals.groups_with_backlog += u64::from(view.backlog > 0);
    });
    totals
}

/// Returns the names of the configured clusters that `actor` may know of.
pub(super) fn list_cluster_names<'a>(app: &'a AppState, actor: &Actor) -> Vec<&'a str> {
    app.clusters.iter().map(|cluster| &*cluster.name).filter(|name| actor.knows_cluster(name)).collect()
}

/// Fails with [`Error::NotFound`] unless `actor` may view group `id`.
pub(super) fn require_visible_group(actor: &Actor, id: &GroupId) -> Result<()> {
    if actor.can_view(&id.cluster, &id.group) {
        Ok(())
    } else {
        Err(Error::NotFound(text!("group.not_found", name = id.group, hint = "")))
    }
}

/// Fails if `cluster` is given and is not the name of a configured cluster that `actor` may know of.
pub fn require_cluster(app: &AppState, actor: &Actor, cluster: Option<&str>) -> Result<()> {
    let known_names = list_cluster_names(app, actor);
    let Some(name) = trim_non_blank(cluster).filter(|name| !known_names.contains(name)) else { return Ok(()) };
    Err(Error::NotFound(text!("cluster.unknown", name, choices = known_names.join(", "), parameter = "cluster")))
}
