//! Reads a letter together with the edited bodies of its resends.

use bytes::Bytes;
use tokio::sync::SemaphorePermit;

use super::{
    Actor, Result,
    contents::load_edited_body,
    letters::{LetterDetail, acquire_body_permit, view_letter_with_permit},
    redaction::build_redaction,
};
use crate::{
    model::{LetterId, ResendId},
    query::redaction::load_letter_redactor,
    runtime::AppState,
    store::Db,
};

/// Each can have several MiB.
const MAX_EDITED_BODIES: usize = 4;

/// A letter with its original body, and the latest bodies that replaced it.
pub struct LetterVersions {
    /// The letter's metadata and history.
    pub detail: LetterDetail,
    /// `None` if `detail` has a `body_error`.
    pub original_body: Option<Bytes>,
    /// Oldest first, each with the `attempt` of its resend. A body that is withheld from the caller is left out.
    pub edited_bodies: Vec<(i64, Bytes)>,
    /// Limits how many requests keep bodies in memory at once.
    _permit: Option<SemaphorePermit<'static>>,
}

/// The letter without its bodies.
impl From<LetterDetail> for LetterVersions {
    fn from(detail: LetterDetail) -> Self {
        Self { detail, original_body: None, edited_bodies: Vec::new(), _permit: None }
    }
}

impl LetterDetail {
    /// Returns the `attempt` of each resend that has an edited body, oldest first.
    pub fn list_attempts_with_edited_body(&self) -> Vec<i64> {
        let resends = self.history.iter().filter_map(|event| event.resend.as_ref());
        let edited = resends.filter(|resend| resend.edit.as_ref().is_some_and(|edit| edit.body_size.is_some()));
        edited.map(|resend| resend.attempt).collect()
    }
}

/// Returns letter `id` with its bodies, and records the view in the audit log.
pub async fn view_letter_versions(app: &AppState, actor: &Actor, id: LetterId) -> Result<LetterVersions> {
    let permit = acquire_body_permit().await?;
    let (detail, original_body) = view_letter_with_permit(app, actor, id, &permit).await?;
    let mut attempts = detail.list_attempts_with_edited_body();
    if attempts.is_empty() {
        return Ok(LetterVersions { detail, original_body, edited_bodies: Vec::new(), _permit: Some(permit) });
    }
    attempts.drain(..attempts.len().saturating_sub(MAX_EDITED_BODIES));
    let rules = build_redaction(app, actor).get_rules(&detail.letter.cluster, &detail.letter.group);
    let read = move |db: &Db| {
        let (redactor, mut bodies) = (load_letter_redactor(db, &rules, id)?, Vec::new());
        for attempt in attempts {
            if let Some(Ok(body)) = load_edited_body(db, &redactor, ResendId { letter_id: id, attempt })? {
                bodies.push((attempt, body));
            }
        }
        Ok(bodies)
    };
    Ok(LetterVersions { detail, original_body, edited_bodies: app.store.read(read).await?, _permit: Some(permit) })
}
