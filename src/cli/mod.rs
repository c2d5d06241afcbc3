//! The command line: one module for each subcommand, and the API client and terminal output that they share.
//!
//! Doc comments on clap types are the `--help` text.

mod audit;
mod brokers;
mod check;
mod client;
mod clusters;
mod connection;
mod diagnose;
mod drill;
mod groups;
mod incidents;
mod jobs;
mod letters;
mod notify_test;
mod on_call;
mod recovery;
mod reload;
mod report;
mod rules;
mod scan_progress;
mod serve;
mod silences;
mod store;
mod terminal;

use std::io::{Write, stdout};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use self::client::ApiCommand;
use crate::{config::generate_json_schema, notify::PROVIDER_TYPES, query, service::groups::GroupQuery};

/// The parsed command line.
#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Monitor clusters, and serve metrics, the API and the console
    Serve(serve::ServeArgs),
    /// Validate the configuration; with --connect, also test the store, servers, grants and resend routes
    Check(check::CheckArgs),
    /// Reload the configuration of a server on this host, and fail if the server rejects it
    Reload(reload::ReloadArgs),
    /// Send a test notification to one channel, and print the provider's error if it fails
    NotifyTest(notify_test::NotifyTestArgs),
    /// Print Prometheus rules with a configuration's thresholds
    Rules(rules::RulesArgs),
    /// List consumer groups and their backlogs, worst first
    Groups(ApiCommand<GroupQuery>),
    /// List incidents, show their notifications, and acknowledge them
    Incidents(ApiCommand<incidents::IncidentsArgs>),
    /// Suppress the notifications of matching incidents for a period
    Silences(ApiCommand<silences::SilencesArgs>),
    /// Show who is on call now and next, and override a schedule
    OnCall(ApiCommand<on_call::OnCallArgs>),
    /// Run a marked alert through a group's escalation, and report who was reached and how fast
    Drill(ApiCommand<drill::DrillArgs>),
    /// Find, read, export, resend, discard and reopen dead letters
    Letters(Box<ApiCommand<letters::LettersArgs>>),
    /// Show why messages were dead-lettered: what sets them apart from the messages that their group consumed
    #[command(mut_args = letters::filter::add_reason_alias)]
    Diagnose(Box<ApiCommand<letters::filter::FilterArgs>>),
    /// Show, pause and resume automatic recovery
    Recovery(ApiCommand<recovery::RecoveryArgs>),
    /// Follow and cancel bulk changes
    Jobs(ApiCommand<jobs::JobsArgs>),
    /// Show which brokers can be read, and retire one that was removed
    Brokers(ApiCommand<brokers::BrokersArgs>),
    /// Show which clusters are on hold, and rename or confirm one
    Clusters(ApiCommand<clusters::ClustersArgs>),
    /// Report what was dead-lettered, was recovered and is left, with incidents and calls, as Markdown or JSON
    Report(ApiCommand<report::ReportArgs>),
    /// Show who did what, when and why
    Audit(ApiCommand<audit::AuditArgs>),
    /// Print a script that completes these commands in your shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Back up the store, or move it to PostgreSQL
    #[command(subcommand)]
    Store(store::StoreCommand),
    /// Print the configuration file's JSON Schema, for editors
    Schema,
    /// Evaluate a jq expression for the server that started this process
    #[command(name = query::WORKER_COMMAND, hide = true)]
    JqWorker,
}

impl Cli {
    /// Runs the subcommand to completion.
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Serve(args) => args.run(),
            Command::Check(args) => args.run(),
            Command::Reload(args) => args.run(),
            Command::NotifyTest(args) => args.run(),
            Command::Rules(args) => args.run(),
            Command::Groups(command) => command.run(groups::list_groups),
            Command::Incidents(command) => command.run(incidents::IncidentsArgs::run),
            Command::Silences(command) => command.run(silences::SilencesArgs::run),
            Command::OnCall(command) => command.run(on_call::OnCallArgs::run),
            Command::Drill(command) => command.run(drill::DrillArgs::run),
            Command::Letters(command) => command.run(letters::LettersArgs::run),
            Command::Diagnose(command) => command.run(diagnose::print_diagnosis),
            Command::Recovery(command) => command.run(recovery::RecoveryArgs::run),
            Command::Jobs(command) => command.run(jobs::JobsArgs::run),
            Command::Brokers(command) => command.run(brokers::BrokersArgs::run),
            Command::Clusters(command) => command.run(clusters::ClustersArgs::run),
            Command::Report(command) => command.run(report::ReportArgs::run),
            Command::Audit(command) => command.run(audit::AuditArgs::run),
            Command::Completions { shell } => print_completions(shell),
            Command::Store(command) => command.run(),
            Command::JqWorker => query::run_worker(),
            Command::Schema => terminal::print_json(&generate_json_schema(PROVIDER_TYPES)),
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // Buffered, because `generate` panics on a write error such as a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), env!("CARGO_PKG_NAME"), &mut script);
    Ok(stdout().write_all(&script)?)
}
