//! Exports letters as a stream of chunks, so that memory use does not grow with the letter count.

use std::borrow::Cow;

use base64::{display::Base64Display, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{Stream, stream};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use serde::{Deserialize, Serialize, Serializer};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use utoipa::ToSchema;

use super::{
    Actor, Result,
    contents::{RecordContents, VisibleContents, list_redacted_groups, load_contents},
    job_scope::withhold_job_reasons,
    letters::LetterSummary,
    read_audit::{attach_filter, describe_read, load_matching_groups, record_read},
    redaction::build_redaction,
    scans::{ResolvedFilter, resolve_filter},
};
use crate::{
    model::{Failure, Filter, GroupId, Letter, LetterId, LetterIdSet, text},
    query::redaction::Redaction,
    runtime::AppState,
    store::{Db, letters},
};

const MAX_CHUNK_LETTERS: usize = 500;
/// A chunk ends with the letter that takes it to this size.
const MAX_CHUNK_BYTES: usize = 1 << 20;
const MAX_FILE_NAME_GROUP_CHARS: usize = 200;
/// Leaves the store's other readers to other requests.
const MAX_CONCURRENT_CHUNKS: usize = 4;
/// Excel's limit is 32,767 UTF-16 code units.
const MAX_CELL_BYTES: usize = 32_000;

/// Starts with a byte order mark, without which Excel does not decode the file as UTF-8.
const CSV_HEADER: &str = "\u{feff}id,cluster,group,state,reason,topic,tag,keys,message_id,offset_id,resends,\
    reconsume_times,born_at,stored_at,died_at,body_size,body_note,body,born_host\r\n";

/// The file format of an export.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = Format)]
pub enum ExportFormat {
    /// One JSON object per line, with each body's exact bytes
    #[default]
    #[serde(alias = "JSONL", alias = "ndjson")]
    Jsonl,
    /// For spreadsheets
    #[serde(alias = "CSV")]
    Csv,
}

/// An export that has been recorded in the audit log.
pub struct Export<S> {
    /// The contents of the file.
    pub chunks: S,
    /// Has only ASCII letters, digits, `_`, `-` and the dot before the extension.
    pub file_name: String,
    /// The number of letters for which `where` raised an error.
    pub error_count: u64,
    /// The memory that `chunks` holds until it ends: the ids that the filter lists, or that its scan has matched.
    pub retained_bytes: usize,
}

/// Returns `letters-GROUP-DATE-TIME.FORMAT`. `GROUP` is the only one of `groups`, or else that of `filter`, if any.
fn build_file_name(groups: &[GroupId], filter: &Filter, now: DateTime, format: ExportFormat) -> String {
    let name = if let [id] = groups { &id.group } else { filter.group.as_deref().unwrap_or_default() };
    let words = name.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    let group: String = words.filter(|word| !word.is_empty()).flat_map(|word| [word, "-"]).collect();
    format!("letters-{group:.MAX_FILE_NAME_GROUP_CHARS$}{}.{format}", now.strftime("%F-%H%M"))
}

/// Where the next chunk of an export starts.
#[derive(Clone, Copy)]
enum ExportCursor {
    Start,
    Before(LetterId),
    End,
}

/// Streams the letters that match `filter`, newest first, once the export is in the audit log. Letters archived after
/// that are not included.
pub async fn export_letters(
    app: &AppState,
    actor: &Actor,
    filter: &Filter,
    format: ExportFormat,
) -> Result<Export<impl Stream<Item = anyhow::Result<Vec<u8>>> + use<>>> {
    static PERMITS: Semaphore = Semaphore::const_new(MAX_CONCURRENT_CHUNKS);
    let (store, zone) = (app.store.clone(), app.config().timezone.0.clone());
    let ResolvedFilter { filter: mut parsed_filter, error_count } = resolve_filter(app, actor, filter).await?;
    let redaction = build_redaction(app, actor);
    let count = move |db: &Db| {
        parsed_filter.max_id =
            Some(letters::get_last_letter_id(db)?.min(parsed_filter.max_id.unwrap_or(LetterId::MAX)));
        let is_redacted = !list_redacted_groups(db, &redaction, &parsed_filter)?.is_empty();
        Ok((load_matching_groups(db, &parsed_filter)?, is_redacted, parsed_filter, redaction))
    };
    let permit = PERMITS.acquire().await.map_err(anyhow::Error::from)?;
    let ((groups, letter_count), is_redacted, parsed_filter, redaction) = store.read(count).await?;
    drop(permit);
    let detail = describe_read(text!("audit.export", n = letter_count, format = format.to_string()), is_redacted);
    let file_name = build_file_name(&groups, filter, zone.to_datetime(Timestamp::now()), format);
    record_read(app, attach_filter(actor.build_audit_entry("export", detail), filter, groups)).await?;
    let (actor, retained_bytes) = (actor.clone(), parsed_filter.ids.as_ref().map_or(0, LetterIdSet::size_bytes));
    let chunks = stream::try_unfold(ExportCursor::Start, move |cursor| {
        let (store, parsed_filter, zone) = (store.clone(), parsed_filter.clone(), zone.clone());
        let (actor, redaction) = (actor.clone(), redaction.clone());
        async move {
            let (mut chunk, before_id) = match cursor {
                ExportCursor::Start if format == ExportFormat::Csv => (CSV_HEADER.into(), LetterId::MAX),
                ExportCursor::Start => (Vec::new(), LetterId::MAX),
                ExportCursor::Before(id) => (Vec::new(), id),
                ExportCursor::End => return Ok(None),
            };
            let read = move |db: &Db| {
                let mut page = letters::list_letters(db, &parsed_filter, before_id, MAX_CHUNK_LETTERS)?;
                withhold_job_reasons(db, &actor, &mut page)?;
                let next_cursor = fill_chunk(db, &redaction, &mut chunk, page, format, &zone)?;
                Ok((chunk, next_cursor))
            };
            // hyper stops polling this stream while its client is not reading, so the permit is held in a task.
            let read_with_permit = async move {
                let _permit = PERMITS.acquire().await?;
                store.read(read).await
            };
            AbortOnDropHandle::new(tokio::spawn(read_with_permit)).await?.map(Some)
        }
    });
    Ok(Export { chunks, file_name, error_count, retained_bytes })
}

/// Appends the letters of `page` to `chunk` until it is full, and returns the cursor of the next chunk.
fn fill_chunk(
    db: &Db,
    redaction: &Redaction,
    chunk: &mut Vec<u8>,
    page: Vec<Letter>,
    format: ExportFormat,
    zone: &TimeZone,
) -> anyhow::Result<ExportCursor> {
    let mut next_cursor = ExportCursor::End;
    for visible in load_contents(db, redaction, page, MAX_CHUNK_BYTES as u64)? {
        let VisibleContents { letter, contents, body, record, failure, redactor: _ } = visible;
        let letter = LetterSummary::new(letter);
        match format {
            ExportFormat::Jsonl => {
                let record_base64 = record.filter(|_| body.is_none());
                let line = JsonLine { letter: &letter, contents, failure, body_base64: body, record_base64 };
                serde_json::to_writer(&mut *chunk, &line)?;
                chunk.push(b'\n');
            }
            ExportFormat::Csv => write_csv_row(chunk, &letter, &contents, body, zone)?,
        }
        next_cursor = ExportCursor::Before(letter.id);
        if chunk.len() >= MAX_CHUNK_BYTES {
            break;
        }
    }
    Ok(next_cursor)
}

#[derive(Serialize)]
struct JsonLine<'a> {
    #[serde(flatten)]
    letter: &'a LetterSummary,
    #[serde(flatten)]
    contents: RecordContents,
    failure: Option<Failure>,
    #[serde(serialize_with = "serialize_base64")]
    body_base64: Option<Bytes>,
    /// Present only if the body cannot be decoded, and the letter is not redacted.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "serialize_base64")]
    record_base64: Option<Bytes>,
}

/// Encodes `bytes` without an intermediate string, since a body can be 32 MiB.
fn serialize_base64<S: Serializer>(bytes: &Option<Bytes>, serializer: S) -> Result<S::Ok, S::Error> {
    match bytes {
        Some(bytes) => serializer.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD)),
        None => serializer.serialize_none(),
    }
}

fn write_csv_row(
    output: &mut Vec<u8>,
    letter: &LetterSummary,
    contents: &RecordContents,
    body: Option<Bytes>,
    zone: &TimeZone,
) -> anyhow::Result<()> {
    let body_error = contents.body_error.as_ref().map(ToString::to_string);
    let (body_note, body) = match body.as_deref().map(str::from_utf8) {
        None => (body_error.as_deref(), None),
        Some(Err(_)) => (Some("not UTF-8 text; export JSONL for the exact bytes"), None),
        Some(Ok(text)) => {
            let note = (text.len() > MAX_CELL_BYTES).then_some("cut short; export JSONL for the whole body");
            (note, Some(&text[..text.floor_char_boundary(MAX_CELL_BYTES)]))
        }
    };
    let format_time = |time: Timestamp| format!("{:.3}", time.display_with_offset(zone.to_offset(time)));
    let keys = Some(letter.keys.as_str().to_owned());
    let text_fields = [&letter.reason, &letter.topic, &letter.tag, &keys, &letter.message_id, &letter.offset_id];
    // The nested tuples are flattened into the columns of `CSV_HEADER`.
    let row = (
        (letter.id, escape_cell(&letter.cluster), escape_cell(&letter.group), letter.state),
        text_fields.map(|text| text.as_deref().map(escape_cell)),
        (letter.resends, letter.reconsume_times),
        (letter.born_at.map(format_time), format_time(letter.stored_at), format_time(letter.died_at)),
        (contents.body_size, body_note, body.map(escape_cell), &contents.born_host),
    );
    let mut writer = csv::WriterBuilder::new().has_headers(false).terminator(csv::Terminator::CRLF).from_writer(output);
    writer.serialize(row)?;
    Ok(writer.flush()?)
}

/// Escapes `text` so that a spreadsheet neither evaluates it as a formula nor reformats it as a number.
fn escape_cell(text: &str) -> Cow<'_, str> {
    let is_formula = text.starts_with(['\t', '\r', '\n'])
        || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    // Excel would round a long order number, drop leading zeros, and parse 12E34 as scientific notation.
    let is_number =
        text.bytes().all(|byte| byte.is_ascii_digit() || b".eE".contains(&byte)) && text.parse::<f64>().is_ok();
    let round_trips = text.len() < 12 && text.parse::<u64>().is_ok_and(|number| number.to_string() == text);
    if is_formula {
        format!("'{text}").into()
    } else if is_number && !round_trips {
        format!("{text}\t").into()
    } else {
        text.into()
    }
}

#[cfg(test)]
mod tests {
    use super::escape_cell;

    #[test]
    fn escaped_cells_are_neither_evaluated_nor_rounded() {
        for formula in ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "＝1"] {
            assert_eq!(escape_cell(formula), format!("'{formula}"));
        }
        for number in ["202701021504050001", "007", "12E34", "1.10"] {
            assert_eq!(escape_cell(number), format!("{number}\t"));
        }
        for plain in ["", "订单", "42", "a=b", "inf"] {
            assert_eq!(escape_cell(plain), plain);
        }
    }
}
