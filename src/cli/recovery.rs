//! `dlq-warden recovery`: shows, pauses and resumes automatic recovery.

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};

use super::{
    client::ApiClient,
    terminal::{Table, format_optional},
};
use crate::{
    model::PauseCause,
    service::{
        recovery::{PauseRequest, PauseResponse, RecoveryOverview, RecoveryQuery},
        routes::RouteView,
    },
};

/// The arguments of `recovery`.
#[derive(Args)]
pub struct RecoveryArgs {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Show pauses and success ratios; the default
    Status(RecoveryQuery),
    /// Pause automatic recovery, and the resend jobs that are running
    Pause(PauseArgs),
    /// End a pause or close the circuit breaker, and start with a trial of ten resends
    Resume(PauseArgs),
}

#[derive(Args)]
#[command(group(ArgGroup::new("scope").required(true).args(["group", "all"])))]
struct PauseArgs {
    /// The consumer group
    #[arg(short, long)]
    group: Option<String>,
    /// Every group, also those that appear later
    #[arg(long)]
    all: bool,
    /// Only in this cluster
    #[arg(long)]
    cluster: Option<String>,
    /// The reason, for the audit log
    #[arg(long)]
    reason: Option<String>,
}

impl RecoveryArgs {
    /// Runs the subcommand; the default is `status`.
    pub fn run(self, client: &ApiClient) -> Result<()> {
        match self.command.unwrap_or(Command::Status(RecoveryQuery::default())) {
            Command::Status(query) => client.print_response(&client.get("recovery", &query)?, format_overview),
            Command::Pause(args) => post_pause_request("recovery/pause", args, client),
            Command::Resume(args) => post_pause_request("recovery/resume", args, client),
        }
    }
}

fn post_pause_request(path: &str, args: PauseArgs, client: &ApiClient) -> Result<()> {
    // `--all` is expressed by the absence of `group`.
    let PauseArgs { cluster, group, reason, all: _ } = args;
    client.print_response(&client.post(path, &PauseRequest { cluster, group, reason })?, |response: &PauseResponse| {
        let state = if response.paused { "paused" } else { "resumed" };
        let group = response.group.as_deref().unwrap_or("every group");
        format!("Recovery is {state} for {group} in {}.", response.clusters.join(", "))
    })
}

fn format_overview(overview: &RecoveryOverview) -> String {
    let rows = overview.groups.iter().map(|group| {
        let recovery = &group.recovery;
        let success = recovery.success_ratio.map(|ratio| format!("{:.0}% of {}", ratio * 100.0, recovery.attempts));
        [
            group.cluster.clone(),
            group.group.clone(),
            recovery.state.to_string(),
            group.open.to_string(),
            group.resending.to_string(),
            group.manual.to_string(),
            format_optional(success),
            format_optional(recovery.detail.as_ref()),
        ]
    });
    let table = Table::new(["CLUSTER", "GROUP", "RECOVERY", "OPEN", "RESENDING", "MANUAL", "SUCCEEDED", "NOTE"], rows)
        .with_empty_message("No group has automatic recovery or recent resends.");
    let mut paragraphs = vec![table.to_string()];
    for pause in &overview.paused_clusters {
        paragraphs.push(format!("All of {} is paused ({}).", pause.cluster, pause.detail));
    }
    paragraphs.extend(overview.route.iter().map(format_route));
    paragraphs.join("\n\n")
}

/// Formats the target of a resend and the other groups that receive it, or the reason why it cannot be sent.
pub fn format_route(route: &RouteView) -> String {
    let explanation = &route.explanation;
    let target = match (&route.target, route.obstacle) {
        (Some(target), _) => target,
        (None, Some(_)) => return format!("No route: {explanation}."),
        (None, None) => return format!("A resend would wait: {explanation}."),
    };
    let other_groups = match &route.other_groups[..] {
        _ if route.exceeds_scope => "A group outside your scope would receive it too, so it is refused.".into(),
        [] => "No other group receives it.".into(),
        groups => format!("Also received by: {}.", groups.join(", ")),
    };
    let offline_note = if route.online { "" } else { " No consumer is reading now, so it would wait on the broker." };
    let pause_note = match route.pause {
        Some(PauseCause::Breaker) => {
            " The circuit breaker is open, because too many recent resends failed; this one may too."
        }
        Some(_) => " Recovery is paused, which does not hold this resend.",
        None => "",
    };
    format!("Route: {explanation} ({target}). {other_groups}{offline_note}{pause_note}")
}
