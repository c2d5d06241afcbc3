//! Formats a letter's original body, its edited bodies, and their differences.

use bytes::Bytes;
use minijinja::{Value, context, value::Serde};
use serde::Serialize;

use super::{
    body::{BodyView, RenderedBody, render_body},
    diff::{DiffLine, diff_texts},
};
use crate::service::edit_history::LetterVersions;

/// An edited body, and the resend that carried it.
#[derive(Serialize)]
struct EditedBody {
    attempt: i64,
    size: usize,
    body: RenderedBody,
    /// From the original. Empty if the resend before it carried the same body.
    diff: Vec<DiffLine>,
}

/// Returns the values `letter`, `body` and `edited_bodies` of `letter.html`. Blocks while it compares the bodies.
pub fn render_versions(versions: &LetterVersions, view: Option<BodyView>) -> Value {
    let LetterVersions { detail, original_body, edited_bodies, .. } = versions;
    let render_edited_body = |(index, (attempt, body)): (usize, &(i64, Bytes))| {
        let is_repeated = edited_bodies[..index].last().is_some_and(|(_, previous)| previous == body);
        let original = original_body.as_ref().filter(|_| !is_repeated);
        let diff = original.map(|original| diff_bodies(original, body)).unwrap_or_default();
        EditedBody { attempt: *attempt, size: body.len(), body: render_body(body, view), diff }
    };
    context! {
        letter => Serde(detail),
        body => Serde(original_body.as_ref().map(|body| render_body(body, view))),
        edited_bodies => Serde(Vec::from_iter(edited_bodies.iter().enumerate().map(render_edited_body))),
    }
}

/// Compares two bodies in their default view, or as text if their default views differ.
fn diff_bodies(old: &[u8], new: &[u8]) -> Vec<DiffLine> {
    let mut rendered = [old, new].map(|body| render_body(body, None));
    if rendered[0].view != rendered[1].view {
        rendered = [old, new].map(|body| render_body(body, Some(BodyView::Text)));
    }
    diff_texts(&rendered[0].text, &rendered[1].text)
}
