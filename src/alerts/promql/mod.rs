//! Renders the built-in alerts as a Prometheus rules file, so that thresholds are configured in one place.

pub(super) mod rule;
pub(super) mod selector;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use self::{
    rule::{RuleCondition, RuleDefinition},
    selector::Selector,
};
use super::definitions::ALERTS;
use crate::{
    config::{Config, Period},
    model::Severity,
};

const FILE_HEADER: &str = "# Printed by `dlq-warden rules`. To change a threshold, change it in dlq-warden's configuration and print again.\n";

/// The flags of `dlq-warden rules`.
#[derive(clap::Args)]
pub struct RulesOptions {
    /// Read only this scrape job's series, where one Prometheus monitors several installations
    #[arg(long)]
    pub job: Option<String>,
    /// Where your team reads the runbook
    #[arg(long, value_name = "URL", default_value = "docs/runbook.md")]
    pub runbook_url: String,
}

/// Returns the YAML of a rules file with the thresholds of `config`.
pub fn render_rules_file(config: &Config, options: &RulesOptions) -> Result<String> {
    let selector = Selector::new(options.job.as_deref());
    let to_json = |rule: AlertingRule| rule.into_json(&options.runbook_url);
    let mut builtin_rules = Vec::new();
    for alert in ALERTS {
        for rule in alert.rules {
            builtin_rules.extend(expand_rule(alert.name, rule, config, &selector).map(to_json));
        }
    }
    let backlog = selector.max_by_group("backlog_messages");
    let accumulation_rule = json!({
        "record": "rocketmq_message_accumulation",
        "expr": format!(r#"label_replace({backlog}, "queue", "%DLQ%$1", "group", "(.+)")"#),
    });
    let file = json!({"groups": [
        {"name": "rocketmq-dlq", "rules": builtin_rules},
        {"name": "rocketmq-dlq-compatibility", "rules": [accumulation_rule]},
        {"name": "dlq-warden", "rules": build_self_monitoring_rules(config, &selector).map(to_json)},
    ]});
    Ok(format!("{FILE_HEADER}{}", yaml_serde::to_string(&file)?))
}

/// Applies `rule` to every group policy. Returns one alerting rule for each distinct `for` duration.
fn expand_rule(
    name: &'static str,
    rule: &RuleDefinition,
    config: &Config,
    selector: &Selector,
) -> impl Iterator<Item = AlertingRule> {
    let &RuleDefinition { severity, build_condition, summary, description } = rule;
    let default_condition = build_condition(&config.defaults, selector);
    let partitions =
        selector.partition_by_policy(config, |policy| build_condition(policy, selector) == default_condition);
    let mut expressions_by_duration: BTreeMap<Period, Vec<String>> = BTreeMap::new();
    for (policy, partition) in &partitions {
        if let Some(RuleCondition { expression, for_duration }) = build_condition(policy, partition) {
            expressions_by_duration.entry(for_duration).or_default().push(expression);
        }
    }
    expressions_by_duration.into_iter().map(move |(for_duration, expressions)| {
        // `or` has the lowest precedence, so its operands need no parentheses.
        let condition = RuleCondition { expression: expressions.join("\nor\n"), for_duration };
        AlertingRule { name, severity, condition, summary, description }
    })
}

/// Returns the rules for failures that dlq-warden cannot report itself. They have no built-in equivalent.
fn build_self_monitoring_rules(config: &Config, selector: &Selector) -> [AlertingRule; 2] {
    let down = AlertingRule {
        name: "DLQWardenDown",
        severity: Severity::Critical,
        condition: RuleCondition {
            expression: format!("absent({})", selector.select_series("build_info")),
            for_duration: config.defaults.alerts.blind.0.clone().unwrap_or_default().for_duration,
        },
        summary: "dlq-warden is down.",
        description: "No replica can be scraped, so the dead-letter queues are not monitored.",
    };
    let [failed, sent, dropped] = ["failed", "sent", "dropped"].map(|outcome| {
        let counter = selector.with_matcher("outcome", "=", outcome).select_series("notifications_total");
        format!("sum by (channel) (increase({counter}[10m])) > 0")
    });
    let notifications_failing = AlertingRule {
        name: "DLQWardenNoticesFailing",
        severity: Severity::Critical,
        condition: RuleCondition {
            expression: format!("{failed}\nunless {sent}\nor {dropped}"),
            for_duration: Period::from_mins(5),
        },
        summary: "dlq-warden cannot deliver its notifications.",
        description: "Notifications to channel {{ $labels.channel }} are not being delivered.",
    };
    [down, notifications_failing]
}

/// One `alert:` entry of the rules file.
struct AlertingRule {
    name: &'static str,
    severity: Severity,
    condition: RuleCondition,
    summary: &'static str,
    description: &'static str,
}

impl AlertingRule {
    fn into_json(self, runbook_base_url: &str) -> Value {
        let Self { name, severity, condition, summary, description } = self;
        let runbook_url = format!("{runbook_base_url}#{}", name.to_lowercase());
        let mut rule = json!({"alert": name, "expr": condition.expression});
        if !condition.for_duration.is_zero() {
            rule["for"] = condition.for_duration.to_string().into();
        }
        rule["labels"] = json!({"severity": severity});
        rule["annotations"] = json!({"summary": summary, "description": description, "runbook_url": runbook_url});
        rule
    }
}
