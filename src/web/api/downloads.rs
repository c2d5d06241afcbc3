//! API handlers that return files. The console serves the same handlers behind its session.

use std::sync::Arc;

use axum::{
    Extension,
    body::Body,
    extract::{Path, RawQuery, State, rejection::PathRejection},
    http::header,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::ERROR_COUNT_HEADER;
use crate::{
    model::{Filter, text},
    runtime::AppState,
    service::{
        Actor, Error, Result,
        export::{self, Export, ExportFormat},
        letters,
        post_mortem::{self, PostMortemFormat, PostMortemQuery},
        resend,
    },
    web::{
        extract::{Id, Json, SharedState, parse_fields},
        listener::RetainedBytes,
    },
};

/// The content type of every message body, whatever it contains, so that no browser renders or executes one.
const OCTET_STREAM: &str = "application/octet-stream";

/// Returns the routes of this file's handlers.
pub(super) fn build_router() -> OpenApiRouter<Arc<AppState>> {
    OpenApiRouter::new()
        .routes(routes!(export_letters, export_posted_filter))
        .routes(routes!(download_body))
        .routes(routes!(export_incident))
        .routes(routes!(download_record))
        .routes(routes!(download_edited_body))
}

/// Download an incident's figures and timeline, as the start of a post-mortem
#[utoipa::path(
    get, path = "/incidents/{id}/export", tag = "alerts", params(("id" = i64, Path), PostMortemQuery),
    responses((status = OK, content(("text/markdown"), ("application/json"))))
)]
pub async fn export_incident(
    State(app): SharedState,
    actor: Actor,
    Id(id): Id,
    RawQuery(query): RawQuery,
) -> Result<Response> {
    let query: PostMortemQuery = parse_fields(query.unwrap_or_default().as_bytes(), |_| true)?;
    let post_mortem = post_mortem::build_post_mortem(&app, &actor, id, query.language).await?;
    Ok(match query.format {
        PostMortemFormat::Markdown => {
            build_attachment(&format!("incident-{id}.md"), "text/markdown; charset=utf-8", post_mortem.to_markdown())
        }
        PostMortemFormat::Json => {
            let json = serde_json::to_string_pretty(&post_mortem).map_err(anyhow::Error::from)?;
            build_attachment(&format!("incident-{id}.json"), "application/json", json)
        }
    })
}

/// Download the producer's exact bytes, decompressed
#[utoipa::path(
    get, path = "/letters/{id}/body", tag = "letters", params(("id" = i64, Path)),
    responses((status = OK, content_type = OCTET_STREAM))
)]
pub async fn download_body(State(app): SharedState, actor: Actor, Id(id): Id) -> Result<Response> {
    let body = letters::get_letter_body(&app, &actor, id).await?;
    Ok(build_attachment(&format!("letter-{id}.bin"), OCTET_STREAM, body))
}

/// Download the record as the broker stored it, even if it cannot be decoded
#[utoipa::path(
    get, path = "/letters/{id}/record", tag = "letters", params(("id" = i64, Path)),
    responses((status = OK, content_type = OCTET_STREAM))
)]
pub async fn download_record(State(app): SharedState, actor: Actor, Id(id): Id) -> Result<Response> {
    let record = letters::get_letter_record(&app, &actor, id).await?;
    Ok(build_attachment(&format!("letter-{id}.record"), OCTET_STREAM, record))
}

/// Download the edited body of one resend
#[utoipa::path(
    get, path = "/letters/{id}/resends/{attempt}/body", tag = "recovery",
    params(("id" = i64, Path), ("attempt" = i64, Path)), responses((status = OK, content_type = OCTET_STREAM))
)]
pub async fn download_edited_body(
    State(app): SharedState,
    actor: Actor,
    path: Result<Path<(i64, i64)>, PathRejection>,
) -> Result<Response> {
    let Path((id, attempt)) = path.map_err(|_| Error::NotFound(text!("request.invalid_path_ids")))?;
    let body = resend::get_edited_body(&app, &actor, id, attempt).await?;
    Ok(build_attachment(&format!("letter-{id}-{attempt}.bin"), OCTET_STREAM, body))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ExportParams {
    /// `jsonl` by default.
    #[param(inline)]
    format: Option<ExportFormat>,
}

/// Stream every letter that matches
#[utoipa::path(
    get, path = "/letters/export", tag = "letters", params(ExportParams, Filter),
    responses((status = OK, content(("application/jsonl"), ("text/csv"))))
)]
async fn export_letters(State(app): SharedState, actor: Actor, RawQuery(query): RawQuery) -> Result<Response> {
    let query = query.unwrap_or_default();
    let ExportParams { format } = parse_fields(query.as_bytes(), |name| name == "format")?;
    build_export(&app, &actor, &parse_fields(query.as_bytes(), |name| name != "format")?, format.unwrap_or_default())
        .await
}

/// Stream every letter that matches a filter that may be too long for a URL
#[utoipa::path(
    post, path = "/letters/export", tag = "letters", params(ExportParams), request_body = Filter,
    responses((status = OK, content(("application/jsonl"), ("text/csv"))))
)]
async fn export_posted_filter(
    State(app): SharedState,
    actor: Actor,
    RawQuery(query): RawQuery,
    Json(filter): Json<Filter>,
) -> Result<Response> {
    let ExportParams { format } = parse_fields(query.unwrap_or_default().as_bytes(), |_| true)?;
    build_export(&app, &actor, &filter, format.unwrap_or_default()).await
}

/// Returns the letters of `filter` as an attachment.
pub async fn build_export(app: &AppState, actor: &Actor, filter: &Filter, format: ExportFormat) -> Result<Response> {
    let Export { chunks, file_name, error_count, retained_bytes } =
        export::export_letters(app, actor, filter, format).await?;
    let content_type = match format {
        ExportFormat::Csv => "text/csv; charset=utf-8",
        ExportFormat::Jsonl => "application/jsonl",
    };
    let attachment = build_attachment(&file_name, content_type, Body::from_stream(chunks));
    Ok(([(ERROR_COUNT_HEADER, error_count.to_string())], Extension(RetainedBytes(retained_bytes)), attachment)
        .into_response())
}

fn build_attachment(file_name: &str, content_type: &str, body: impl Into<Body>) -> Response {
    let disposition = format!("attachment; filename=\"{file_name}\"");
    ([(header::CONTENT_TYPE, content_type), (header::CONTENT_DISPOSITION, &disposition)], body.into()).into_response()
}
