//! A letter's page.

use axum::response::Response;
use minijinja::{context, value::Serde};
use serde::Deserialize;
use tokio::task::spawn_blocking;

use super::route_preview::await_route_preview;
use crate::{
    model::{GroupId, JobAction},
    service::{
        Operator, Result,
        edit_history::{LetterVersions, view_letter_versions},
        letters,
        resend::{self, ResendRequest},
        routes,
    },
    web::{
        console::{
            body::BodyView,
            context::{PageContext, PagePart},
            letter_versions::render_versions,
        },
        extract::{Id, Query},
    },
};

/// The query string of a letter's page.
#[derive(Deserialize)]
pub struct BodyViewQuery {
    view: Option<BodyView>,
}

/// Shows a letter, with the route of a resend if its state allows one.
pub async fn show_letter(page: PageContext, Id(id): Id, Query(query): Query<BodyViewQuery>) -> Result<Response> {
    // A refresh is a read of the bodies only if the history compares them.
    let detail_without_bodies = match page.part {
        PagePart::Live => Some(letters::get_letter(&page.app, page.actor(), id).await?),
        _ => None,
    };
    let (versions, has_bodies) = match detail_without_bodies.filter(|it| it.list_attempts_with_edited_body().is_empty())
    {
        Some(detail) => (LetterVersions::from(detail), false),
        None => (view_letter_versions(&page.app, page.actor(), id).await?, true),
    };
    let letter = &versions.detail.letter;
    let (group, state) = (GroupId::new(&*letter.cluster, &*letter.group), letter.state);
    // This drops the bodies, which must not stay in memory while the preview waits for a broker.
    let values = spawn_blocking(move || render_versions(&versions, query.view)).await.map_err(anyhow::Error::from)?;
    let route = if JobAction::Resend.eligible_states().contains(&state) {
        Some(await_route_preview(routes::preview_plain_resend_route(&page.app, page.actor(), &group, id)).await)
    } else {
        None
    };
    let can_write = page.actor().can_operate(&group.cluster, &group.group);
    page.render("letter", context! { can_write, has_bodies, route => Serde(route), ..values })
}

/// Resends a letter with its last edit, if any, and redirects to its page.
pub async fn resend_letter(page: PageContext, operator: Operator, Id(id): Id) -> Result<Response> {
    resend::resend_letter(&page.app, &operator, id, ResendRequest::default()).await?;
    Ok(page.redirect_after_change(&format!("letters/{id}")).await)
}
