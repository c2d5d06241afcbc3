//! Operators' edits. Each is stored with the resend that first carried it, and applies until the letter's next one.
//!
//! An empty edit records that an operator chose the original again.

use std::{collections::HashMap, ops::ControlFlow::Continue};

use anyhow::Result;
use bytes::Bytes;

use crate::{
    model::{Edit, GroupKey, Letter, LetterId, ParsedFilter, ResendId},
    store::{
        backend::{Db, OnConflict, Update, build_id_condition, params, row},
        letters::{
            self, KEY_ENTRY_BYTES,
            filter_sql::FilterSql,
            index::{
                hash_index::{self, TermHash},
                key_index::{self, MAX_TERM_BUCKET_KEYS},
            },
        },
    },
};

/// The most edits whose letters are looked up by id, in place of a join.
const MAX_LOOKUP_EDITS: usize = 10_000;

/// Returns the condition for a row of `edits` that is its letter's last and is not empty. `empty_changes` is the
/// SQL expression for [`encode_empty_changes`].
fn build_active_condition(empty_changes: &str) -> String {
    format!(
        "(edits.body IS NOT NULL OR edits.changes <> {empty_changes}) AND NOT EXISTS
         (SELECT 1 FROM edits later WHERE later.letter_id = edits.letter_id AND later.attempt > edits.attempt)"
    )
}

fn encode_empty_changes() -> Result<String> {
    Ok(serde_json::to_string(&Edit::default())?)
}

/// Stores the `edit` of resend `id`.
pub fn save_edit(db: &Db, id: ResendId, edit: &Edit) -> Result<()> {
    save_edits(db, &[(id, edit)])
}

/// Stores the edit of each resend in `edits`, indexes its new keys, and adds it to its group's archived size.
pub fn save_edits(db: &Db, edits: &[(ResendId, &Edit)]) -> Result<()> {
    if edits.is_empty() {
        return Ok(());
    }
    let letter_ids = Vec::from_iter(edits.iter().map(|(id, _)| id.letter_id));
    let changes = edits.iter().map(|(_, edit)| serde_json::to_string(edit)).collect::<Result<Vec<_>, _>>()?;
    let rows = edits.iter().zip(&changes).map(|((id, edit), changes)| {
        let size = (changes.len() + edit.body.as_ref().map_or(0, Bytes::len)) as u64 + get_index_bytes(edit);
        row! { letter_id: id.letter_id, attempt: id.attempt, changes: changes, body: edit.body.as_deref(), size: size }
    });
    let insert = || db.insert_rows("edits", OnConflict::Fail, rows).map(drop);
    letters::track_archived_sizes(db, || sum_sizes_by_group(db, &letter_ids), insert)?;
    index_edited_keys(db, edits.iter().map(|(id, edit)| (id.letter_id, *edit)))
}

/// Returns the archived size of the edits of `letter_ids`, in each group that has any.
pub(in crate::store) fn sum_sizes_by_group(db: &Db, letter_ids: &[LetterId]) -> Result<Vec<(GroupKey, u64)>> {
    let sql = format!(
        "SELECT group_id, CAST(SUM(edits.size) AS BIGINT) AS total_size FROM edits CROSS JOIN letters
         WHERE letter_id {} AND letters.id = letter_id GROUP BY group_id",
        build_id_condition(letter_ids.iter().copied())
    );
    db.query(&sql, &[], |row| Ok((row.get("group_id")?, row.get("total_size")?)))
}

fn get_new_keys(edit: &Edit) -> &[String] {
    edit.keys.as_deref().unwrap_or_default()
}

fn get_index_bytes(edit: &Edit) -> u64 {
    KEY_ENTRY_BYTES * get_new_keys(edit).len() as u64
}

/// Adds the new keys of `edits` to the search index, in which the letters' earlier keys stay.
fn index_edited_keys<'a>(db: &Db, edits: impl Iterator<Item = (LetterId, &'a Edit)>) -> Result<()> {
    let list_keys =
        |(letter_id, edit): (LetterId, &'a Edit)| get_new_keys(edit).iter().map(move |key| (key.as_str(), letter_id));
    let (many_keys, few_keys): (Vec<_>, Vec<_>) =
        edits.partition(|(_, edit)| get_new_keys(edit).len() > MAX_TERM_BUCKET_KEYS);
    key_index::insert_keys(db, many_keys.into_iter().flat_map(list_keys))?;
    let terms = Vec::from_iter(few_keys.into_iter().flat_map(list_keys).map(|(key, id)| (TermHash::from_key(key), id)));
    if terms.is_empty() { Ok(()) } else { hash_index::insert_terms(db, terms) }
}

/// Indexes the new keys of every stored edit, and adds it to its group's archived size. Before format 4, an edit was made
/// by hand for one letter, so they are few.
pub(in crate::store) fn backfill_edits(db: &Db) -> Result<()> {
    let edits: Vec<(ResendId, Edit)> = db.query("SELECT letter_id, attempt, changes FROM edits", &[], |row| {
        Ok((ResendId { letter_id: row.get("letter_id")?, attempt: row.get("attempt")? }, row.get_json("changes")?))
    })?;
    let letter_ids = Vec::from_iter(edits.iter().map(|(id, _)| id.letter_id));
    let rows = edits.iter().map(|(id, edit)| params![id.letter_id, id.attempt, get_index_bytes(edit)]);
    let build_update = |[letter_id, attempt, index_bytes]: [&str; 3]| Update {
        assignments: format!(
            "size = CAST(OCTET_LENGTH(changes) + COALESCE(LENGTH(body), 0) AS BIGINT) + {index_bytes}"
        ),
        condition: format!("letter_id = {letter_id} AND attempt = {attempt}"),
    };
    let update = || db.update_rows("edits", rows, build_update).map(drop);
    letters::track_archived_sizes(db, || sum_sizes_by_group(db, &letter_ids), update)?;
    index_edited_keys(db, edits.iter().map(|(id, edit)| (id.letter_id, edit)))
}

/// Returns the last edit up to resend `id`, and the size of its new body if it has one. Reads the body only if
/// `with_body`.
pub fn load_edit(db: &Db, id: ResendId, with_body: bool) -> Result<Option<(Edit, Option<u64>)>> {
    let body = if with_body { "body" } else { "NULL" };
    let sql = format!(
        "SELECT changes, {body} AS new_body, CAST(LENGTH(body) AS BIGINT) AS body_size FROM edits
         WHERE letter_id = ?1 AND attempt <= ?2 ORDER BY attempt DESC LIMIT 1"
    );
    db.query_optional(&sql, &params![id.letter_id, id.attempt], |row| {
        let changes = row.get_json("changes")?;
        Ok((Edit { body: row.get("new_body")?, ..changes }, row.get("body_size")?))
    })
}

/// Returns the last edit of letter `letter_id`, which is empty if it has none. Reads the body only if `with_body`.
pub fn load_last_edit(db: &Db, letter_id: LetterId, with_body: bool) -> Result<Edit> {
    let edit = load_edit(db, ResendId { letter_id, attempt: i64::MAX }, with_body)?;
    Ok(edit.map(|(edit, _)| edit).unwrap_or_default())
}

/// Returns the query for `columns` of the last edit of each of `letter_ids`, unless that edit is empty.
fn build_last_edits_query(columns: &str, letter_ids: impl IntoIterator<Item = LetterId>) -> Result<String> {
    // A literal, because a statement without parameters stays out of SQLite's statement cache.
    let is_active = build_active_condition(&format!("'{}'", encode_empty_changes()?));
    let id_condition = build_id_condition(letter_ids);
    Ok(format!("SELECT letter_id, {columns} FROM edits WHERE letter_id {id_condition} AND {is_active}"))
}

/// Returns, for each of `letter_ids` whose last edit is not empty, the attempt with which that edit is stored.
pub fn find_edited_letters(db: &Db, letter_ids: impl IntoIterator<Item = LetterId>) -> Result<HashMap<LetterId, i64>> {
    let sql = build_last_edits_query("attempt", letter_ids)?;
    Ok(db.query(&sql, &[], |row| Ok((row.get("letter_id")?, row.get("attempt")?)))?.into_iter().collect())
}

/// Loads the last edits that are not empty, of the shortest prefix of `letter_ids` whose edits reach `max_bytes`. Also
/// returns the length of that prefix.
pub fn load_last_edits(db: &Db, letter_ids: &[LetterId], max_bytes: u64) -> Result<(HashMap<LetterId, Edit>, usize)> {
    let column = "CAST(LENGTH(changes) + COALESCE(LENGTH(body), 0) AS BIGINT) AS edit_size";
    let sql = build_last_edits_query(column, letter_ids.iter().copied())?;
    let sizes = db.query(&sql, &[], |row| Ok((row.get::<LetterId>("letter_id")?, row.get::<u64>("edit_size")?)))?;
    if sizes.is_empty() {
        return Ok((HashMap::new(), letter_ids.len()));
    }
    let sizes: HashMap<_, _> = sizes.into_iter().collect();
    let loaded_count = letters::count_up_to_bytes(letter_ids.iter().map(|id| *sizes.get(id).unwrap_or(&0)), max_bytes);
    let sql = build_last_edits_query("changes, body", letter_ids[..loaded_count].iter().copied())?;
    let edits = db.query(&sql, &[], |row| {
        Ok((row.get("letter_id")?, Edit { body: row.get("body")?, ..row.get_json("changes")? }))
    })?;
    Ok((edits.into_iter().collect(), loaded_count))
}

/// Calls `visit` with each edit that any of `letter_ids` has ever had.
pub fn visit_edits(db: &Db, letter_ids: &[LetterId], mut visit: impl FnMut(LetterId, Edit)) -> Result<()> {
    if letter_ids.is_empty() {
        return Ok(());
    }
    let id_condition = build_id_condition(letter_ids.iter().copied());
    db.query(&format!("SELECT letter_id, changes, body FROM edits WHERE letter_id {id_condition}"), &[], |row| {
        visit(row.get("letter_id")?, Edit { body: row.get("body")?, ..row.get_json("changes")? });
        Ok(())
    })
    .map(drop)
}

/// A letter with the contents that a resend of it carries.
pub struct EditedRecord {
    pub letter: Letter,
    /// The raw record.
    pub record: Bytes,
    /// The default changes nothing.
    pub edit: Edit,
    /// Identifies the letter's last edit, whether or not `edit` is that one.
    pub last_edit_attempt: Option<i64>,
}

/// Loads the shortest prefix of `letters` whose records or edits reach `max_bytes`, or all of them.
///
/// Each has its letter's last edit, unless `is_original`.
pub fn load_edited_records(
    db: &Db,
    letters: Vec<Letter>,
    is_original: bool,
    max_bytes: u64,
) -> Result<Vec<EditedRecord>> {
    let mut letters = letters::take_up_to_bytes(letters, max_bytes);
    if letters.is_empty() {
        return Ok(Vec::new());
    }
    let letter_ids = Vec::from_iter(letters.iter().map(|letter| letter.id));
    let attempts = find_edited_letters(db, letter_ids.iter().copied())?;
    let mut edits = HashMap::new();
    if !is_original && !attempts.is_empty() {
        let loaded_count;
        (edits, loaded_count) = load_last_edits(db, &letter_ids, max_bytes)?;
        letters.truncate(loaded_count);
    }
    let attach_edit = |(letter, record): (Letter, Bytes)| EditedRecord {
        edit: edits.remove(&letter.id).unwrap_or_default(),
        last_edit_attempt: attempts.get(&letter.id).copied(),
        letter,
        record,
    };
    Ok(letters::load_records(db, letters, max_bytes)?.into_iter().map(attach_edit).collect())
}

/// Returns the number of letters of `filter` whose last edit is not empty, in each group that has any.
pub fn count_edited_letters(db: &Db, filter: &ParsedFilter) -> Result<HashMap<GroupKey, u64>> {
    let mut filter = filter.clone();
    // PostgreSQL takes every group to be of average size, and would probe `edits` once for each letter of a large one.
    if !filter.is_lookup() {
        let sql = format!("SELECT letter_id FROM edits LIMIT {}", MAX_LOOKUP_EDITS + 1);
        let letter_ids = db.query(&sql, &[], |row| row.get::<LetterId>("letter_id"))?;
        filter.ids = (letter_ids.len() <= MAX_LOOKUP_EDITS).then(|| letter_ids.into_iter().collect());
    }
    let mut counts = HashMap::new();
    FilterSql::for_each_letter_batch(db, &filter, |mut batch| {
        let is_active = build_active_condition(&batch.bind_parameter(encode_empty_changes()?));
        let sql = format!(
            "SELECT group_id, COUNT(*) AS letter_count {}
             AND letters.id IN (SELECT letter_id FROM edits WHERE {is_active}) GROUP BY group_id",
            batch.to_clauses()
        );
        db.query(&sql, batch.params(), |row| {
            *counts.entry(row.get("group_id")?).or_default() += row.get::<u64>("letter_count")?;
            Ok(())
        })?;
        Ok(Continue(()))
    })?;
    Ok(counts)
}
