//! Previews, starts, lists and cancels jobs.

use std::collections::HashMap;

use anyhow::ensure;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, de};
use tokio::task::spawn_blocking;
use utoipa::ToSchema;

pub use super::job_start::{PreparedJob, prepare_job, start_job};
use super::{
    Actor, Error, Operator, Paging, Result,
    contents::list_redacted_groups,
    filter::parse_filter,
    groups::{require_cluster, resolve_archived_group},
    input::{deserialize_without_nulls, parse_reason},
    job_scope::JobRestriction,
    operator_text::OperatorTextRedactor,
    paging::{ListCount, MAX_PAGE_SIZE, collect_selected_rows},
    read_audit::{attach_filter, record_view},
    redaction::build_redaction,
    routes::{RouteView, preview_filter_routes, preview_sample_routes},
    scans::apply_content_parts,
    transform::DryRun,
};
use crate::{
    config::Role,
    jobs::{self, JobPlan, JobSpec},
    model::{AuditEntry, Destination, Filter, GroupId, Job, JobAction, JobId, JobState, Text, TransformPreview, text},
    recovery::list_held_groups,
    runtime::AppState,
    store::{self, Db, audit, groups, outcomes, transform_failures},
};

const MAX_PAUSED_GROUPS: usize = 10;

/// The parameters of a new job.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobRequest {
    /// What to do to each letter.
    pub action: JobAction,
    /// `{}` matches every letter that `action` applies to. No part may be null.
    #[serde(deserialize_with = "deserialize_without_nulls")]
    pub filter: Filter,
    /// The destination of a resend; by default the group's own setting.
    pub to: Option<Destination>,
    /// Resends per second; by default the group's own setting.
    pub rate: Option<u32>,
    /// Resend edited letters without their last edit. Later resends then carry the original too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub original: bool,
    /// A jq expression from letter document to letter document. Its result is resent, and stored as the letter's edit.
    #[serde(default, deserialize_with = "deserialize_transform", skip_serializing_if = "Option::is_none")]
    #[schema(example = ".body.currency = \"CNY\"", nullable = false)]
    pub transform: Option<String>,
    /// With false, a resend does not wait for the outcomes of its first ten letters in each group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<bool>,
    /// The reason, for the audit log.
    pub reason: Option<String>,
    /// Change nothing, and return a `Preview`.
    #[serde(default)]
    pub dry_run: bool,
}

/// Rejects null and blank, so that a script's unset variable cannot resend letters unchanged.
fn deserialize_transform<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let expression = Option::<String>::deserialize(deserializer)?.filter(|text| !text.trim().is_empty());
    expression.map(Some).ok_or_else(|| de::Error::custom("must not be null or blank; omit it to change nothing"))
}

/// A page of jobs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JobList {
    /// Newest first.
    pub jobs: Vec<Job>,
    /// The `cursor` of the next page, if there is one.
    pub next: Option<String>,
}

/// What a job would do.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// The job's action.
    pub action: JobAction,
    /// The number of letters that the job would cover, `unarchived` included.
    pub total: u64,
    /// In a discard of whole groups: records that are only on the broker, or expired unread.
    pub unarchived: u64,
    /// In a resend: the number of letters that have an edit. They carry it, unless the job has `original`.
    #[serde(default)]
    pub edited: u64,
    /// The number of letters for which `where` raised an error. The job would not cover them.
    #[serde(default)]
    pub error_count: u64,
    /// What the job's `transform` would do. Absent without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transform: Option<TransformPreview>,
    /// Present if the caller sees some of the letters with redaction, and so cannot give the job a `transform`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub redacted: bool,
    /// The filter to send with the job, so that it covers at most what this preview counted.
    pub filter: Filter,
    /// Largest first.
    pub groups: Vec<PreviewGroup>,
}

/// One group's part of a `Preview`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PreviewGroup {
    /// The cluster's name in the configuration.
    pub cluster: String,
    /// The consumer group's name.
    pub group: String,
    /// The number of letters that the job would cover.
    pub letters: u64,
    /// In a resend: the number of those that have an edit.
    #[serde(default)]
    pub edited: u64,
    /// In a resend: the routes that the letters would take.
    #[serde(default)]
    pub routes: Vec<RouteView>,
}

/// Returns what `request` would do, and changes nothing.
pub async fn preview_job(app: &AppState, operator: &Operator, request: JobRequest) -> Result<Preview> {
    let (action, requested_filter) = (request.action, request.filter.clone());
    let (mut plan, error_count) = plan_job(app, operator, request).await?;
    let read = move |db: &Db| {
        let mut scope = jobs::preview_job(db, &plan)?;
        scope.set_counted(db)?;
        // A transform must not count the letters that are archived while it runs.
        plan.parsed_filter = scope.selection.letter_filter.clone();
        Ok((scope, jobs::count_edited_letters(db, &plan)?, plan))
    };
    let (scope, edited_counts, plan) = app.store.read(read).await?;
    let (mut routes, transform) = match DryRun::start(app, operator, &plan, &requested_filter).await? {
        Some(dry_run) => {
            let (transform, samples) = dry_run.finish(app).await?;
            (preview_sample_routes(app, operator, samples, plan.spec.to).await?, Some(transform))
        }
        None => (preview_routes(app, operator, &plan).await?, None),
    };
    if let Some((text, result)) = plan.spec.transform.as_ref().zip(transform.as_ref())
        && !(result.examples.is_empty() && result.failures.is_empty())
    {
        let entry = operator.build_audit_entry("view", text!("audit.transform_dry_run", transform = text));
        let groups = scope.group_counts.iter().map(|(id, _)| id.clone()).collect();
        record_view(app, attach_filter(entry, &requested_filter, groups)).await?;
    }
    let (redaction, letter_filter) = (build_redaction(app, operator), plan.parsed_filter);
    let redacted = !app.store.read(move |db| list_redacted_groups(db, &redaction, &letter_filter)).await?.is_empty();
    let groups: Vec<_> = scope
        .group_counts
        .into_iter()
        .map(|(id, letters)| PreviewGroup {
            cluster: id.cluster.to_string(),
            group: id.group.to_string(),
            letters,
            edited: edited_counts.get(&id).copied().unwrap_or(0),
            routes: routes.remove(&id).unwrap_or_default(),
        })
        .collect();
    let total = groups.iter().map(|group| group.letters).sum();
    Ok(Preview {
        action,
        total,
        unarchived: scope.unarchived_count,
        edited: edited_counts.values().sum(),
        error_count,
        transform,
        redacted,
        filter: scope.filter,
        groups,
    })
}

/// Returns job `id` with its progress.
pub async fn get_job(app: &AppState, actor: &Actor, id: JobId) -> Result<Job> {
    let restriction = JobRestriction::load(app, actor, Role::Viewer).await?;
    let redactor = OperatorTextRedactor::new(app, actor);
    Ok(app.store.read(move |db| redactor.redact_job(db, load_visible_job(db, &restriction, id)?)).await?)
}

/// Returns a page of jobs.
pub async fn list_jobs(app: &AppState, actor: &Actor, paging: Paging) -> Result<JobList> {
    let restriction = JobRestriction::load(app, actor, Role::Viewer).await?;
    let redactor = OperatorTextRedactor::new(app, actor);
    let read = move |db: &Db| {
        let page = collect_selected_rows(
            (paging.before_id, paging.fetch_limit()),
            |before_id, batch_size| store::jobs::list_jobs(db, before_id, batch_size),
            |job| job.id,
            |job| restriction.restrict_job(db, job),
        )?;
        page.into_iter().map(|job| redactor.redact_job(db, attach_resend_counts(db, job)?)).collect()
    };
    let mut jobs: Vec<_> = app.store.read(read).await?;
    let next = paging.truncate_to_page(&mut jobs, |job| job.id);
    Ok(JobList { jobs, next })
}

/// Counts the jobs of [`list_jobs`].
pub async fn count_jobs(app: &AppState, actor: &Actor) -> Result<ListCount> {
    if actor.get_scope(Role::Viewer).is_unrestricted() {
        return Ok(ListCount::new(app.store.read(|db| store::jobs::count_jobs(db, MAX_PAGE_SIZE)).await?));
    }
    let restriction = JobRestriction::load(app, actor, Role::Viewer).await?;
    let read = move |db: &Db| {
        collect_selected_rows(
            (JobId::MAX, MAX_PAGE_SIZE),
            |before_id, batch_size| store::jobs::list_jobs(db, before_id, batch_size),
            |job| job.id,
            |job| restriction.restrict_job(db, job),
        )
    };
    Ok(ListCount::new(app.store.read(read).await?.len()))
}

/// Cancels job `id` if it is running. The letters that it has processed are not rolled back.
pub async fn cancel_job(app: &AppState, operator: &Operator, id: JobId) -> Result<Job> {
    let operator = operator.clone();
    let redactor = OperatorTextRedactor::new(app, &operator);
    let view_restriction = JobRestriction::load(app, &operator, Role::Viewer).await?;
    let operate_restriction = JobRestriction::load(app, &operator, Role::Operator).await?;
    let write = move |db: &Db| {
        // The operator can read the audit entry, so it is built from what they may know of the job.
        let job = load_visible_job(db, &view_restriction, id)?;
        ensure!(
            operate_restriction.restrict_job(db, load_job(db, id)?)?.is_some_and(|job| !job.partial),
            Error::OutOfScope(text!("job.out_of_scope", name = operator.name, id))
        );
        if store::jobs::abort_job(db, id, JobState::Cancelled, &Text::verbatim(&operator.name), Timestamp::now())? {
            let detail = text!("audit.job_cancelled", id, done = job.done, total = job.total);
            audit::insert_entry(db, &build_audit_entry(db, &operator, "cancel", &job, detail)?)?;
        }
        redactor.redact_job(db, load_visible_job(db, &view_restriction, id)?)
    };
    Ok(app.store.write(write).await?)
}

/// Validates `request`, and resolves its filter. Also returns the number of letters for which `where` raised an error.
pub(super) async fn plan_job(app: &AppState, operator: &Operator, request: JobRequest) -> Result<(JobPlan, u64)> {
    let requested_filter = request.filter.clone();
    let JobRequest { action, filter, to, rate, original, transform, canary, reason, dry_run: _ } = request;
    let mut spec =
        JobSpec { action, filter, to, rate, original, transform, canary, reason: parse_reason(reason.as_deref())? };
    spec.validate()?;
    let filter = &mut spec.filter;
    require_cluster(app, operator, filter.cluster.as_deref())?;
    if let Some(group) = filter.group.as_ref().filter(|_| !filter.has_group_glob()) {
        let id = resolve_archived_group(app, operator, filter.cluster.as_deref(), group).await?;
        operator.require_group(&id.cluster, &id.group)?;
        (filter.cluster, filter.group) = (Some(id.cluster.to_string()), Some(id.group.to_string()));
    }
    let parsed_filter = parse_filter(app, operator, filter).await?;
    let parsed_filter = operator.get_scope(Role::Operator).restrict_filter(app, parsed_filter).await?;
    let snapshots = app.snapshots();
    // It decompresses `counted`, and visits every group.
    let plan = spawn_blocking(move || JobPlan::new(spec, parsed_filter, &snapshots));
    let mut plan = plan.await.map_err(anyhow::Error::from)??;
    let resolved = apply_content_parts(app, operator, &requested_filter, plan.parsed_filter).await?;
    plan.spec.filter.max_id = resolved.filter.max_id;
    plan.parsed_filter = resolved.filter;
    Ok((plan, resolved.error_count))
}

/// Returns each group's routes if `plan` is a resend, and an empty map otherwise.
pub(super) async fn preview_routes(
    app: &AppState,
    operator: &Operator,
    plan: &JobPlan,
) -> Result<HashMap<GroupId, Vec<RouteView>>> {
    match plan.spec.action {
        JobAction::Resend => {
            preview_filter_routes(app, operator, plan.parsed_filter.clone(), plan.spec.to, plan.spec.original).await
        }
        JobAction::Discard | JobAction::Reopen => Ok(HashMap::new()),
    }
}

pub(super) fn load_job(db: &Db, id: JobId) -> anyhow::Result<Job> {
    attach_resend_counts(db, store::jobs::get_job(db, id)?.ok_or_else(|| job_not_found(id))?)
}

fn load_visible_job(db: &Db, restriction: &JobRestriction, id: JobId) -> anyhow::Result<Job> {
    Ok(restriction.restrict_job(db, load_job(db, id)?)?.ok_or_else(|| job_not_found(id))?)
}

fn job_not_found(id: JobId) -> Error {
    Error::NotFound(text!("job.not_found", id))
}

fn attach_resend_counts(db: &Db, job: Job) -> anyhow::Result<Job> {
    if job.partial {
        return Ok(job);
    }
    let has_canaries = job.canary && job.state == JobState::Running;
    let pending_canaries = if has_canaries { store::jobs::count_pending_canaries(db, job.id)? } else { 0 };
    let failures = if job.failed > 0 { transform_failures::list_failures(db, job.id)? } else { Vec::new() };
    let held_keys = list_held_groups(db, &job, MAX_PAUSED_GROUPS)?;
    let held_groups = if held_keys.is_empty() { Vec::new() } else { groups::list_group_ids(db, held_keys)? };
    let paused_groups = held_groups.iter().map(|id| id.group.to_string()).collect();
    Ok(Job { resends: outcomes::count_job_stages(db, job.id)?, paused_groups, pending_canaries, failures, ..job })
}

pub(super) fn build_audit_entry(
    db: &Db,
    operator: &Operator,
    action: &str,
    job: &Job,
    detail: Text,
) -> anyhow::Result<AuditEntry> {
    let keys = store::jobs::list_group_counts(db, job.id)?.into_iter().map(|(key, _)| key);
    let entry = operator.build_audit_entry(action, detail).with_groups(groups::list_group_ids(db, keys)?);
    Ok(entry.with_scope(job.filter.cluster.as_deref(), job.filter.group.as_deref()))
}
