//! Searches and reads archived letters.

use anyhow::ensure;
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, SemaphorePermit};
use utoipa::ToSchema;

use super::{
    Actor, Error, Paging, Result,
    contents::{RecordContents, VisibleContents, VisibleLetter, load_contents, load_metadata},
    filter::parse_filter,
    history::{Event, load_history},
    input::trim_non_blank,
    job_scope::withhold_job_reasons,
    read_audit::{attach_filter, describe_read, load_matching_groups, record_read, record_view},
    redaction::{build_redaction, build_refusal},
    scans::{ScanProgress, resolve_filter, scan_page},
};
use crate::{
    model::{Evidence, Failure, Filter, GroupId, Letter, LetterId, MessageKeys, State, text},
    query::{FieldPath, load_documents, redaction::Redaction},
    runtime::AppState,
    store::{Db, edits, groups, letters},
};

const MAX_FIELD_BATCH_BYTES: u64 = 4 << 20;
const MAX_CONCURRENT_BODY_READS: usize = 4;

/// A page of letters.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LetterList {
    /// The most recently archived first.
    pub letters: Vec<LetterSummary>,
    /// The `cursor` of the next page, if there is one.
    pub next: Option<String>,
    /// The ids of those `letters` that have an edit.
    #[serde(default)]
    pub edited: Vec<i64>,
    /// Present if the filter has `contains` or `where`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scan: Option<ScanProgress>,
}

/// A letter's metadata.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LetterSummary {
    /// The letter's id in the archive.
    pub id: i64,
    /// The cluster's name in the configuration.
    pub cluster: String,
    /// The consumer group that failed to consume the message.
    pub group: String,
    /// The letter's current state.
    pub state: State,
    /// Why it is `manual` (a reason code) or `discarded` (the operator's text).
    pub reason: Option<String>,
    /// The origin topic. Absent if an application sent the message directly to the dead-letter queue.
    pub topic: Option<String>,
    /// The message's tag.
    pub tag: Option<String>,
    /// The message's keys.
    #[schema(value_type = Vec<String>)]
    pub keys: MessageKeys,
    /// The id that the producer assigned.
    pub message_id: Option<String>,
    /// The id that the broker assigned to the dead-letter record.
    pub offset_id: Option<String>,
    /// The number of resend rounds used.
    pub resends: u32,
    /// RocketMQ's own count of failed deliveries.
    pub reconsume_times: Option<i64>,
    /// When the producer created the message.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub born_at: Option<Timestamp>,
    /// When the message first reached the dead-letter queue.
    #[schema(value_type = String, format = DateTime)]
    pub stored_at: Timestamp,
    /// When the message, or its latest copy, reached the dead-letter queue.
    #[schema(value_type = String, format = DateTime)]
    pub died_at: Timestamp,
    /// When the letter entered `state`.
    #[schema(value_type = String, format = DateTime)]
    pub changed_at: Timestamp,
    /// The broker that stored the dead-letter record.
    pub broker: String,
    /// The record's queue in the dead-letter topic.
    pub queue_id: u32,
    /// The record's offset in that queue.
    pub queue_offset: u64,
    /// The size of the stored record, in bytes.
    pub size: u64,
    /// In a list with `field`: that field of the body as text, up to 200 characters. Absent if the body lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// Present if the caller sees the letter with redaction. They can then resend it, but not edit or transform it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub redacted: bool,
}

impl LetterSummary {
    pub(super) fn new(visible: VisibleLetter) -> Self {
        let (group, redacted, letter) = (visible.group.clone(), visible.is_redacted, visible.into_letter());
        Self {
            id: letter.id,
            cluster: group.cluster.to_string(),
            group: group.group.to_string(),
            state: letter.status.state,
            reason: letter.status.reason.map(|reason| reason.as_str().into()),
            topic: letter.topic,
            tag: letter.tag,
            keys: letter.keys,
            message_id: letter.message_id,
            offset_id: letter.offset_id,
            resends: letter.status.resend_count,
            reconsume_times: letter.reconsume_times,
            born_at: letter.born_at,
            stored_at: letter.stored_at,
            died_at: letter.status.died_at,
            changed_at: letter.status.changed_at,
            broker: letter.broker,
            queue_id: letter.queue_id,
            queue_offset: letter.queue_offset,
            size: letter.record_size,
            field: None,
            redacted,
        }
    }
}

/// A letter's metadata, properties and history.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LetterDetail {
    #[serde(flatten)]
    pub letter: LetterSummary,
    #[serde(flatten)]
    pub contents: RecordContents,
    /// The letter that holds the same message, and is resent in place of this one.
    pub duplicate_of: Option<i64>,
    /// The letters in whose place this one is resent.
    #[serde(default)]
    pub duplicates: Vec<i64>,
    /// What showed that a `recovered` letter was consumed. Absent if a release before 0.4.0 recovered it.
    pub evidence: Option<Evidence>,
    /// Whether the letter has an edit, which a resend carries unless it has `original`.
    #[serde(default)]
    pub edited: bool,
    /// Why the consumer last failed the message, if its application reported that.
    pub failure: Option<Failure>,
    /// The group's `log_url`, filled in for this letter.
    pub log_url: Option<String>,
    /// Oldest first.
    pub history: Vec<Event>,
}

/// Returns a page of the letters that match `filter`. `field` is the path of a body field to add to each.
pub async fn list_letters(
    app: &AppState,
    actor: &Actor,
    filter: &Filter,
    paging: Paging,
    field: Option<&str>,
) -> Result<LetterList> {
    let field_path = trim_non_blank(field).map(|text| {
        FieldPath::parse(text).ok_or_else(|| Error::Invalid(text!("filter.invalid_field", parameter = "field")))
    });
    let (field_path, parsed_filter) = (field_path.transpose()?, parse_filter(app, actor, filter).await?);
    let (redaction, audited_filter) = (build_redaction(app, actor), parsed_filter.clone());
    let (page, next, scan) = if filter.has_content_parts() {
        let scanned = scan_page(app, actor, filter, parsed_filter, Some(paging)).await?;
        let mut page = app.store.read(move |db| letters::get_letters(db, &scanned.ids)).await?;
        page.reverse();
        (page, scanned.cursor.map(|id| id.to_string()), Some(scanned.progress))
    } else {
        let read = move |db: &Db| letters::list_letters(db, &parsed_filter, paging.before_id, paging.fetch_limit());
        let mut page = app.store.read(read).await?;
        let next = paging.truncate_to_page(&mut page, |letter| letter.id);
        (page, next, None)
    };
    let mut values = Vec::new();
    if let Some(path) = field_path.filter(|_| !page.is_empty()) {
        // The groups are those of all pages, so that each page has the same entry.
        let (groups, _) = app.store.read(move |db| load_matching_groups(db, &audited_filter)).await?;
        let detail = text!("audit.list_field", field = field.unwrap_or_default().trim());
        record_view(app, attach_filter(actor.build_audit_entry("view", detail), filter, groups)).await?;
        values = read_field_values(app, &redaction, &page, path).await?;
    }
    let actor = actor.clone();
    let read = move |db: &Db| {
        let mut page = page;
        withhold_job_reasons(db, &actor, &mut page)?;
        let mut edited =
            Vec::from_iter(edits::find_edited_letters(db, page.iter().map(|letter| letter.id))?.into_keys());
        edited.sort_unstable();
        Ok((load_metadata(db, &redaction, page)?, edited))
    };
    let (page, edited) = app.store.read(read).await?;
    let mut letters = Vec::from_iter(page.into_iter().map(LetterSummary::new));
    letters.iter_mut().zip(values).for_each(|(letter, value)| letter.field = value);
    Ok(LetterList { letters, next, edited, scan })
}

/// Returns the value at `path` in the body of each of `letters`. Large bodies take several transactions.
async fn read_field_values(
    app: &AppState,
    redaction: &Redaction,
    letters: &[Letter],
    path: FieldPath,
) -> Result<Vec<Option<String>>> {
    let mut values = Vec::new();
    while values.len() < letters.len() {
        let (remaining, path, redaction) = (letters[values.len()..].to_vec(), path.clone(), redaction.clone());
        let read = move |db: &Db| {
            let documents = load_documents(db, &redaction, remaining, MAX_FIELD_BATCH_BYTES)?;
            Ok(Vec::from_iter(documents.iter().map(|(_, document)| path.read_value(document.body.as_ref()?))))
        };
        values.extend(app.store.read(read).await?);
    }
    Ok(values)
}

/// Returns the number of letters that match `filter`.
pub async fn count_letters(app: &AppState, actor: &Actor, filter: &Filter) -> Result<u64> {
    let resolved = resolve_filter(app, actor, filter).await?;
    Ok(app.store.read(move |db| letters::count_letters(db, &resolved.filter)).await?)
}

/// Returns letter `id` without its body.
pub async fn get_letter(app: &AppState, actor: &Actor, id: LetterId) -> Result<LetterDetail> {
    Ok(load_detail(app, actor, id).await?.0)
}

/// Returns letter `id` and its body, unless that has a `body_error`, and records the view in the audit log.
pub async fn view_letter(app: &AppState, actor: &Actor, id: LetterId) -> Result<(LetterDetail, Option<Bytes>)> {
    view_letter_with_permit(app, actor, id, &acquire_body_permit().await?).await
}

/// Like [`view_letter`], for a caller that keeps `_permit` for as long as it keeps the body.
pub(super) async fn view_letter_with_permit(
    app: &AppState,
    actor: &Actor,
    id: LetterId,
    _permit: &SemaphorePermit<'static>,
) -> Result<(LetterDetail, Option<Bytes>)> {
    let (detail, body) = load_detail(app, actor, id).await?;
    let LetterSummary { cluster, group, redacted, .. } = &detail.letter;
    let entry = actor.build_audit_entry("view", describe_read(text!("audit.letter", id), *redacted));
    record_view(app, entry.with_scope(Some(cluster), Some(group))).await?;
    Ok((detail, body))
}

async fn load_detail(app: &AppState, actor: &Actor, id: LetterId) -> Result<(LetterDetail, Option<Bytes>)> {
    let (config, redaction, actor) = (app.config(), build_redaction(app, actor), actor.clone());
    let read = move |db: &Db| {
        let VisibleContents { letter: visible, contents, body, failure, redactor, record: _ } =
            load_letter_contents(db, &actor, &redaction, id)?;
        let (letter, group) = (visible.letter(), &visible.group);
        let history = load_history(db, &actor, letter, &redactor)?;
        let edited = !edits::find_edited_letters(db, [id])?.is_empty();
        let evidence = history.iter().rev().find_map(|event| event.evidence);
        let evidence = evidence.filter(|_| letter.status.state == State::Recovered);
        let (duplicate_of, duplicates) = (letters::find_original_id(db, id)?, letters::list_duplicate_ids(db, id)?);
        let failure_host = failure.as_ref().and_then(|failure| failure.host.as_deref());
        let log_url_template = config.resolve_policy(&group.cluster, &group.group).log_url.as_ref();
        let log_url = log_url_template.map(|template| template.render(group, letter, failure_host));
        let letter = LetterSummary::new(visible);
        Ok((
            LetterDetail { letter, edited, contents, evidence, duplicate_of, duplicates, failure, log_url, history },
            body,
        ))
    };
    Ok(app.store.read(read).await?)
}

/// Returns the decompressed body of letter `id`, exactly as the producer sent it unless it is redacted, and records the
/// download in the audit log.
pub async fn get_letter_body(app: &AppState, actor: &Actor, id: LetterId) -> Result<Bytes> {
    let _permit = acquire_body_permit().await?;
    let VisibleContents { letter, contents, body, .. } = read_letter_contents(app, actor, id).await?;
    let cause = contents.body_error.unwrap_or_default();
    let body = body.ok_or_else(|| match contents.body_withheld {
        Some(_) => Error::Redacted(text!("redaction.withheld", cause)),
        None if letter.is_redacted => Error::Conflict(cause),
        None => Error::Conflict(text!("letter.only_raw_record", cause)),
    })?;
    let detail = describe_read(text!("audit.letter_body", id), letter.is_redacted);
    record_read(app, actor.build_audit_entry("download", detail).with_group(&letter.group)).await?;
    Ok(body)
}

/// Returns the record of letter `id` as the broker stored it, and records the download in the audit log.
pub async fn get_letter_record(app: &AppState, actor: &Actor, id: LetterId) -> Result<Bytes> {
    let _permit = acquire_body_permit().await?;
    let VisibleContents { letter, record, .. } = read_letter_contents(app, actor, id).await?;
    let record = record.ok_or_else(|| build_refusal(&letter.group, text!("operation.read_record")))?;
    let entry = actor.build_audit_entry("download", text!("audit.letter_record", id));
    record_read(app, entry.with_group(&letter.group)).await?;
    Ok(record)
}

/// Limits the requests that hold a body while they wait for its audit entry to be written.
pub(super) async fn acquire_body_permit() -> anyhow::Result<SemaphorePermit<'static>> {
    static PERMITS: Semaphore = Semaphore::const_new(MAX_CONCURRENT_BODY_READS);
    Ok(PERMITS.acquire().await?)
}

async fn read_letter_contents(app: &AppState, actor: &Actor, id: LetterId) -> Result<VisibleContents> {
    let (redaction, actor) = (build_redaction(app, actor), actor.clone());
    Ok(app.store.read(move |db| load_letter_contents(db, &actor, &redaction, id)).await?)
}

fn load_letter_contents(
    db: &Db,
    actor: &Actor,
    redaction: &Redaction,
    id: LetterId,
) -> anyhow::Result<VisibleContents> {
    let mut letters = vec![load_letter(db, actor, id)?.0];
    withhold_job_reasons(db, actor, &mut letters)?;
    Ok(load_contents(db, redaction, letters, u64::MAX)?.next().ok_or_else(|| letter_not_found(id))?)
}

/// Loads letter `id` with its group. A letter that `actor` may not view fails exactly as a missing one does.
pub(super) fn load_letter(db: &Db, actor: &Actor, id: LetterId) -> anyhow::Result<(Letter, GroupId)> {
    let letter = letters::get_letters(db, &[id])?.pop().ok_or_else(|| letter_not_found(id))?;
    let group = groups::get_group_id(db, letter.group)?;
    ensure!(actor.can_view(&group.cluster, &group.group), letter_not_found(id));
    Ok((letter, group))
}

/// Loads the record of `letter` without redaction, for a use case that returns no part of it.
pub(super) fn load_record(db: &Db, letter: &Letter) -> anyhow::Result<Bytes> {
    Ok(letters::get_record(db, letter.id)?.ok_or_else(|| letter_not_found(letter.id))?)
}

fn letter_not_found(id: LetterId) -> Error {
    Error::NotFound(text!("letter.not_found", id))
}
