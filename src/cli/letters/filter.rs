//! The flags that select letters.

use std::path::PathBuf;

use anyhow::Result;

use super::ids_file::read_ids;
use crate::model::{Filter, JobId, LetterId, UnarchivedScope};

/// The command-line form of a [`Filter`].
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Which letters")]
pub struct FilterArgs {
    /// Letters with these ids
    #[arg(value_name = "ID", value_delimiter = ',')]
    ids: Option<Vec<LetterId>>,
    /// Letters with the ids in this file, up to 100,000: a list, or a CSV export; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "ids")]
    ids_file: Option<PathBuf>,
    /// The cluster's name in the configuration
    #[arg(long)]
    cluster: Option<String>,
    /// The consumer group that failed, or a glob such as 'PAY_*'
    #[arg(short, long)]
    group: Option<String>,
    /// One or more of open, resending, manual, recovered, discarded and handled; or backlog, or closed
    #[arg(long)]
    state: Option<String>,
    /// The origin topic
    #[arg(long)]
    topic: Option<String>,
    /// The message's tag
    #[arg(long)]
    tag: Option<String>,
    /// One of the message's keys, in full
    #[arg(short, long)]
    key: Option<String>,
    /// The producer's id, or the offset id of the original or of the dead-letter record
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
    /// First dead-lettered at or after this time: 2h, 2027-01-02, '2027-01-02 15:04' or RFC 3339
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// First dead-lettered before this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Text anywhere in the keys, tag, topic, ids, user properties or body, in any letter case
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    contains: Option<String>,
    /// A jq expression that is true of the letter, such as '.body.currency == "RMB"'
    #[arg(long = "where", value_name = "JQ")]
    condition: Option<String>,
    /// Why the letter is manual, such as exhausted or undecided
    #[arg(long, value_name = "REASON")]
    manual_reason: Option<String>,
    /// The job that last resent the letter
    #[arg(long, value_name = "ID")]
    job: Option<JobId>,
    /// The outcome of its last resend by a job: recovered, returned, unsent, unknown or pending
    #[arg(long)]
    outcome: Option<String>,
}

impl FilterArgs {
    /// Returns the filter, with the ids of `--ids-file`.
    pub fn read_filter(&self) -> Result<Filter> {
        // Neither side uses `..`, so a filter part without a flag, or the reverse, fails to compile.
        let Self {
            ids,
            ids_file,
            cluster,
            group,
            state,
            topic,
            tag,
            key,
            message_id,
            since,
            until,
            contains,
            condition,
            manual_reason,
            job,
            outcome,
        } = self.clone();
        let ids = ids_file.as_deref().map(read_ids).transpose()?.or(ids);
        Ok(Filter {
            ids,
            cluster,
            group,
            state,
            topic,
            tag,
            key,
            message_id,
            since,
            until,
            contains,
            condition,
            reason: manual_reason,
            job,
            outcome,
            max_id: None,
            unarchived: UnarchivedScope::Auto,
            counted: None,
        })
    }
}

/// Lets a command that changes nothing take `--reason` as the filter part. In the others, it is the audit log's reason.
pub fn add_reason_alias(argument: clap::Arg) -> clap::Arg {
    if argument.get_id() == "manual_reason" { argument.visible_alias("reason") } else { argument }
}
