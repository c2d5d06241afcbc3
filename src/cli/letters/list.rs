//! `dlq-warden letters list` and `letters count`.

use anyhow::Result;
use clap::Args;
use indicatif::ProgressBar;

use super::filter::FilterArgs;
use crate::{
    cli::{
        client::{ApiClient, PageArgs, append_query, format_page},
        scan_progress::{create_progress_bar, format_error_note, show_scan_progress},
        terminal::{Table, format_optional},
    },
    service::{
        DEFAULT_PAGE_SIZE,
        group_stats::{FilterCounts, ValueCount},
        letters::LetterList,
    },
};

/// The arguments of `letters list`.
#[derive(Args)]
pub struct ListArgs {
    #[command(flatten)]
    page: PageArgs,
    /// Show this field of each JSON body, such as user.id or items[0].sku
    #[arg(long, value_name = "PATH")]
    field: Option<String>,
    #[command(flatten)]
    filter: FilterArgs,
}

impl ListArgs {
    /// Prints one page. If the server stops scanning early, it continues until the page is full or all is scanned.
    pub fn run(self, client: &ApiClient) -> Result<()> {
        let filter = self.filter.read_filter()?;
        let path = append_query("letters/search", &[("field", &self.field)])?;
        let fetch_page = |page: &PageArgs| client.post::<LetterList>(&append_query(&path, page)?, &filter);
        let (mut list, mut progress_bar) = (fetch_page(&self.page)?, None::<ProgressBar>);
        while let Some(progress) = list.scan.filter(|progress| progress.stopped_early) {
            let progress_bar = progress_bar.get_or_insert_with(create_progress_bar);
            progress_bar.set_length(progress.total_count);
            progress_bar.set_position(progress.scanned_count);
            let limit = self.page.limit.unwrap_or(DEFAULT_PAGE_SIZE) - list.letters.len();
            let mut rest = fetch_page(&PageArgs { limit: Some(limit), cursor: list.next })?;
            rest.letters.splice(..0, list.letters);
            if let Some(rest_progress) = &mut rest.scan {
                rest_progress.scanned_count += progress.scanned_count;
                rest_progress.error_count += progress.error_count;
            }
            list = rest;
        }
        drop(progress_bar);
        client.print_response(&list, |list| format_letter_list(list, self.field.as_deref(), client))
    }
}

/// Formats one page of letters, with a last column for `field` if it is given.
fn format_letter_list(list: &LetterList, field: Option<&str>, client: &ApiClient) -> String {
    let rows = list.letters.iter().map(|letter| {
        [
            letter.id.to_string(),
            client.format_timestamp(letter.stored_at),
            letter.group.clone(),
            letter.state.to_string(),
            format_optional(letter.topic.as_ref()),
            format_optional(letter.tag.as_ref()),
            letter.resends.to_string(),
            letter.keys.as_str().to_owned(),
            field.map(|_| format_optional(letter.field.as_ref())).unwrap_or_default(),
        ]
    });
    let header =
        ["ID", "DEAD-LETTERED", "GROUP", "STATE", "TOPIC", "TAG", "RESENDS", "KEYS", field.unwrap_or_default()];
    let page = format_page(Table::new(header, rows).with_empty_message("No letter matches."), list.next.as_deref());
    page + &format_error_note(list.scan.map_or(0, |progress| progress.error_count))
}

/// Prints the number of letters that match `filter`, by state, origin topic and tag.
pub fn count_letters(filter: &FilterArgs, client: &ApiClient) -> Result<()> {
    let filter = filter.read_filter()?;
    let counts: FilterCounts = show_scan_progress(client, &filter, || client.post("letters/counts", &filter))?;
    let build_table = |name, counts: &[ValueCount]| {
        let rows = counts.iter().map(|count| [format_optional(count.value.as_ref()), count.letters.to_string()]);
        Table::new([name, "LETTERS"], rows)
    };
    client.print_response(&counts, |counts| {
        let mut text = String::new();
        for (name, counts) in [("STATE", &counts.states), ("TOPIC", &counts.topics), ("TAG", &counts.tags)] {
            if !counts.is_empty() {
                text += &format!("{}\n\n", build_table(name, counts));
            }
        }
        format!("{text}Matching letters: {}{}", counts.letter_count, format_error_note(counts.error_count))
    })
}
