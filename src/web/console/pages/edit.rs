//! The page that edits a copy of a letter, shows the diff, and resends the copy.

use std::collections::{BTreeMap, HashSet};

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use minijinja::{Value, context, value::Serde};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::{
    model::{LetterId, text},
    rocketmq::is_system_property,
    service::{
        Error, Operator, Result,
        letters::{self, LetterDetail},
        resend::{self, ResendRequest},
        routes::RouteView,
    },
    web::{
        console::{
            body::{EditableBody, find_json_error, is_json, normalize_newlines},
            context::PageContext,
            diff::diff_texts,
            form::FormError,
        },
        error::to_status_code,
        extract::{Form, Id, parse_fields_keeping_blanks},
    },
};

/// The form's fields. Each user property is one `name` and the `value` at the same index.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct EditForm {
    body: String,
    keys: String,
    tag: String,
    name: Vec<String>,
    value: Vec<String>,
}

impl EditForm {
    /// Returns the form as a browser submits it unmodified: single-line inputs drop line breaks, and HTML replaces NUL.
    fn from_letter(LetterDetail { letter, contents, .. }: &LetterDetail, body: Option<&EditableBody>) -> Self {
        let to_single_line = |text: &str| text.replace(['\r', '\n'], "").replace('\0', "\u{fffd}");
        let user_properties = contents.properties.iter().filter(|(name, _)| !is_system_property(name));
        let (name, value) = user_properties.map(|(name, value)| (to_single_line(name), to_single_line(value))).unzip();
        Self {
            body: body.map(|body| body.text.clone()).unwrap_or_default(),
            keys: to_single_line(letter.keys.as_str()),
            tag: to_single_line(letter.tag.as_deref().unwrap_or_default()),
            name,
            value,
        }
    }

    fn collect_properties(&self) -> BTreeMap<&String, &String> {
        self.name.iter().zip(&self.value).filter(|(name, value)| !name.is_empty() && !value.is_empty()).collect()
    }

    /// Removes the rows of properties in which nothing is typed.
    fn drop_empty_rows(mut self) -> Self {
        let rows = self.name.into_iter().zip(self.value);
        (self.name, self.value) = rows.filter(|(name, value)| !name.is_empty() || !value.is_empty()).unzip();
        self
    }

    /// Rejects a property that would be dropped, or sent under another name than the one that it seems to have. What
    /// the letter already has, as in `original`, is accepted.
    fn validate_properties(&self, original: &Self) -> Result<()> {
        let mut seen_names = HashSet::new();
        for (row, (name, value)) in (1_u32..).zip(self.name.iter().zip(&self.value)) {
            let is_original = original.name.contains(name);
            let is_repeated = !seen_names.insert(name) && original.name.iter().filter(|it| *it == name).count() < 2;
            let error = match name.trim() {
                _ if is_repeated => text!("property.duplicate", name),
                _ if is_original => continue,
                "" => text!("property.blank_name"),
                trimmed_name if trimmed_name != name => text!("property.padded_name", name = trimmed_name),
                _ if is_system_property(name) => text!("edit.system_property", name),
                _ if value.is_empty() => text!("property.blank_value", name),
                _ => continue,
            };
            return Err(Error::Invalid(error.with_argument("row", &row).with_parameter("name")));
        }
        Ok(())
    }

    /// Includes only the fields that differ from `original`, so that the others are sent exactly as stored.
    fn to_resend_request(&self, original: &Self, body: Option<&EditableBody>) -> ResendRequest {
        let (old, new) = (original.collect_properties(), self.collect_properties());
        let changed_names = old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name));
        ResendRequest {
            body: body.and_then(|body| body.apply_edit(&self.body)),
            keys: (self.keys != original.keys).then(|| vec![self.keys.clone()]),
            tag: (self.tag != original.tag).then(|| self.tag.clone()),
            properties: changed_names.map(|name| (name.to_string(), new.get(name).map(ToString::to_string))).collect(),
            ..ResendRequest::default()
        }
    }

    /// Returns what the review step shows of the changes to `original`. Blocks while it compares them.
    fn build_review(&self, original: &Self, route: &RouteView) -> Value {
        let body = normalize_newlines(&self.body);
        let json_error = find_json_error(&body).filter(|_| is_json(&original.body));
        let sections = original.to_diff_sections().into_iter().zip(self.to_diff_sections());
        let changed_sections = sections.filter(|(old, new)| old != new);
        let differences =
            Vec::from_iter(changed_sections.map(|((name, old), (_, new))| (name, diff_texts(&old, &new))));
        context! {
            json_error => Serde(json_error.map(|error| FormError::new(&error).with_excerpt(&body))),
            differences => Serde(differences),
            route => Serde(route),
        }
    }

    /// Returns the name and the text of each section of the diff.
    fn to_diff_sections(&self) -> [(&'static str, String); 4] {
        let properties = self.collect_properties().iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
        [
            ("body", normalize_newlines(&self.body)),
            ("keys", self.keys.clone()),
            ("tag", self.tag.clone()),
            ("properties", properties),
        ]
    }
}

/// Returns letter `id` and its body, if that is editable, with the last edit applied, because a new edit starts from that.
async fn load_edited_letter(page: &PageContext, id: LetterId) -> Result<(LetterDetail, Option<EditableBody>)> {
    let edit = resend::get_last_edit(&page.app, page.actor(), id).await?;
    let (mut detail, body) = letters::view_letter(&page.app, page.actor(), id).await?;
    detail.letter.keys = edit.keys.map_or(detail.letter.keys, FromIterator::from_iter);
    detail.letter.tag = edit.tag.map(String::from).or(detail.letter.tag);
    detail.contents.properties.extend(edit.properties.into_iter().map(|(name, value)| (name, value.into())));
    detail.contents.properties.retain(|_, value| !value.is_empty());
    Ok((detail, edit.body.or(body).as_deref().and_then(EditableBody::from_bytes)))
}

/// Shows the form with the values that a plain resend would carry.
pub async fn show_edit_form(page: PageContext, _: Operator, Id(id): Id) -> Result<Response> {
    let (letter, body) = load_edited_letter(&page, id).await?;
    let form = EditForm::from_letter(&letter, body.as_ref());
    page.render("edit", context! { letter => Serde(letter), form => Serde(form), has_body => body.is_some() })
}

/// Resends the copy, returns to the form, or shows the diff, as the form's `step` selects.
pub async fn submit_edit_form(page: PageContext, operator: Operator, Id(id): Id, raw_form: Form) -> Result<Response> {
    let (letter, body) = load_edited_letter(&page, id).await?;
    let original = EditForm::from_letter(&letter, body.as_ref());
    let form = parse_fields_keeping_blanks::<EditForm>(&raw_form.0)?.drop_empty_rows();
    let request = form.to_resend_request(&original, body.as_ref());
    let result = match (raw_form.get_field("step").as_deref(), form.validate_properties(&original)) {
        (Some("edit"), _) => Ok(context! {}),
        (_, Err(error)) => Err(error),
        (Some("send"), _) => match resend::resend_letter(&page.app, &operator, id, request).await {
            Ok(_) => return Ok(page.redirect_after_change(&format!("letters/{id}")).await),
            Err(error) => Err(error),
        },
        _ => {
            let dry_run = resend::resend_letter(&page.app, &operator, id, ResendRequest { dry_run: true, ..request });
            match dry_run.await {
                Ok(response) => {
                    let form = form.clone();
                    let review = spawn_blocking(move || form.build_review(&original, &response.route));
                    Ok(context! { review => review.await.map_err(anyhow::Error::from)? })
                }
                Err(error) => Err(error),
            }
        }
    };
    let (status, values) = match result {
        Ok(values) => (StatusCode::OK, values),
        Err(error) => (to_status_code(&error), context! { form_error => Serde(FormError::new(&error.to_text())) }),
    };
    let has_body = body.is_some();
    let values = context! { letter => Serde(letter), form => Serde(form), has_body, is_draft => true, ..values };
    Ok((status, page.render("edit", values)?).into_response())
}
