//! Checks the documentation against the program: configuration examples, commands, links, metrics and module order.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use clap::{Parser, error::ErrorKind};
use dlq_warden::{
    cli::Cli,
    config::Config,
    metrics::ScrapeChunks,
    model::{BrokerView, GroupView, OverdueCause, OverdueView, RecoveryView, Snapshot},
    notify::PROVIDER_TYPES,
};
use jiff::Timestamp;
use testbed::{FakeCluster, MockWebhook, ServerProcess, wait_until};

fn read_pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain(["README.md", "README.zh.md", "CONTRIBUTING.md"].map(Into::into));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// Returns each fenced code block in `language`, with the path of its page.
fn list_code_blocks(language: &str) -> Vec<(PathBuf, String)> {
    let list_page_blocks = |(path, text): (PathBuf, String)| -> Vec<_> {
        let fenced =
            text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
        fenced.map(|block| (path.clone(), block.to_owned())).collect()
    };
    read_pages().into_iter().flat_map(list_page_blocks).collect()
}

#[test]
fn every_configuration_example_is_valid() {
    let examples = list_code_blocks("yaml");
    assert!(examples.len() > 5);
    let mut errors = Vec::new();
    for (page, example) in examples.into_iter().filter(|(_, example)| !example.starts_with("# plain_acl.yml")) {
        // An example may take secrets from the environment, and use the channels that others define.
        let mut yaml =
            example.split("${").enumerate().fold(String::new(), |filled, (index, part)| match part.split_once('}') {
                Some((name, rest)) if index > 0 && name.ends_with("URL") => {
                    format!("{filled}https://example.com/{name}{rest}")
                }
                Some((name, rest)) if index > 0 => format!("{filled}0123456789abcdef-{name}{rest}"),
                _ => filled + part,
            });
        if !yaml.contains("channels:") {
            yaml += "channels:\n";
            yaml.extend(
                ["ops", "duty", "lead"]
                    .map(|name| format!("  {name}: {{type: webhook, url: 'https://example.com/'}}\n")),
            );
        }
        match Config::parse(&yaml, Path::new(""), PROVIDER_TYPES).map_err(|error| error.to_string()) {
            Err(message) if !message.contains(": cannot read ") => {
                errors.push(format!("{}: {message}\n{example}", page.display()))
            }
            _ => {}
        }
    }
    assert!(errors.is_empty(), "{}", errors.join("\n"));
}

#[test]
fn every_command_example_parses() {
    let (mut command_count, mut errors) = (0, Vec::new());
    for (page, block) in list_code_blocks("sh") {
        for line in
            block.replace("\\\n", " ").lines().map(str::trim_start).filter(|line| line.starts_with("dlq-warden "))
        {
            let arguments = shlex::split(&line.replace(" ID", " 1"))
                .unwrap()
                .into_iter()
                .take_while(|argument| !["|", ">", "<", "&&"].contains(&argument.as_str()));
            command_count += 1;
            if let Some(error) = Cli::try_parse_from(arguments)
                .err()
                .filter(|error| !matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayVersion))
            {
                errors.push(format!("{}: {line}\n{error}", page.display()));
            }
        }
    }
    assert!(command_count > 20 && errors.is_empty(), "{}", errors.join("\n"));
}

/// The testbed's consumers compile these files, and `tests/recovery/failure_reports.rs` runs them.
#[test]
fn failure_report_examples_are_the_tested_code() {
    let page = Path::new("docs/diagnosis.md");
    for (language, file, first_line) in [
        ("java", "testbed/java/spring/FailureReporter.java", "/** Reports"),
        ("go", "testbed/go/failure_reports.go", "// reportFailures"),
    ] {
        let source = fs::read_to_string(file).unwrap();
        let code_after_imports = &source[source.find(first_line).unwrap()..];
        assert!(
            list_code_blocks(language).contains(&(page.into(), code_after_imports.into())),
            "{page:?} differs from {file}"
        );
    }
}

#[test]
fn every_link_target_exists() {
    let to_anchor = |heading: &str| {
        heading.trim().to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    let mut broken_links = Vec::new();
    for (page, text) in read_pages() {
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(')')?.0))
            .filter(|link| !link.contains("://"))
        {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = |text: String| {
                text.lines().any(|line| line.starts_with('#') && to_anchor(line.trim_start_matches('#')) == section)
            };
            if !target.exists() || !(section.is_empty() || fs::read_to_string(target).is_ok_and(has_section)) {
                broken_links.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken_links, [] as [String; 0]);
}

/// Rules link to a runbook's sections by alert name, so every language needs the same headings.
#[test]
fn each_runbook_has_a_section_for_every_alert() {
    let rules = fs::read_to_string("rules/dlq-warden.rules.yml").unwrap();
    let alert_names: BTreeSet<_> = rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(alert_names.len() > 10);
    for path in ["docs/runbook.md", "docs/runbook.zh.md"] {
        let runbook = fs::read_to_string(path).unwrap();
        let headings: BTreeSet<_> = runbook.lines().filter_map(|line| line.strip_prefix("## ")).collect();
        assert_eq!(headings, alert_names, "{path}");
    }
}

#[test]
fn translations_have_the_same_commands_and_table_keys() {
    let list_untranslated_parts = |path: String| -> Vec<String> {
        let text = fs::read_to_string(path).unwrap();
        let table_keys = text.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
        let code_lines = text.split("```").skip(1).step_by(2).flat_map(str::lines).map(str::trim);
        // Comments and the text of `--reason` are translated.
        let commands = code_lines
            .filter_map(|line| line.strip_prefix("dlq-warden ")?.split(" #").next()?.split(" --reason").next());
        table_keys.chain(commands).map(|part| part.trim().to_owned()).collect()
    };
    for page in ["docs/getting-started", "docs/runbook"] {
        let english_parts = list_untranslated_parts(format!("{page}.md"));
        assert!(english_parts.len() > 10, "{page}");
        assert_eq!(list_untranslated_parts(format!("{page}.zh.md")), english_parts, "{page}");
    }
}

/// Follows each guide up to the dry run. The fake broker takes no sends, so `tests/recovery` covers the resend.
#[test]
fn getting_started_leads_to_the_quoted_alert() {
    for (path, title) in [
        ("docs/getting-started.md", "1 dead letter needs manual handling"),
        ("docs/getting-started.zh.md", "有 1 条死信需要人工处理"),
    ] {
        assert!(fs::read_to_string(path).unwrap().contains(title), "{path}");
        let list_blocks = |language: &str| -> Vec<String> {
            let blocks = list_code_blocks(language).into_iter();
            blocks.filter(|(page, _)| page == Path::new(path)).map(|(_, block)| block).collect()
        };
        let (cluster, robot) = (FakeCluster::start(1), MockWebhook::start());
        robot.set_response(200, r#"{"errcode": 0}"#);
        cluster.add_dead_letters(0, "ORDER_PAY", 0);
        let config = list_blocks("yaml")[0]
            .replace("mq1:9876", cluster.namesrv())
            .replace("${DINGTALK_URL}", &robot.url("/robot/send?access_token=token"))
            .replace("${DINGTALK_SECRET}", "SEC_YOUR_SECRET");
        let server = ServerProcess::start(crate::BINARY, &format!("poll_interval: 200ms\n{config}"));
        server.wait_for_backlog("ORDER_PAY", 0);

        cluster.add_dead_letters(0, "ORDER_PAY", 1);
        wait_until("the alert", || {
            robot.received_requests().iter().any(|request| request.json().to_string().contains(title))
        });
        wait_until("the letter to be archived", || server.get("letters")["letters"][0]["id"] == 1);

        let script = list_blocks("sh").concat().replace(" ID", " 1").replace("ORDER-1042", "order-0");
        let commands = script.lines().filter_map(|line| line.strip_prefix("dlq-warden "));
        let mut output = String::new();
        for command in commands.skip_while(|command| *command != "brokers") {
            let arguments = shlex::split(command).unwrap();
            output = server.run_cli(&Vec::from_iter(arguments.iter().map(String::as_str))).expect_success();
            if command.ends_with("--dry-run") {
                break;
            }
        }
        assert!(output.contains("resend 1 letter"), "{path}: {output}");
    }
}

#[test]
fn readme_links_to_every_page() {
    let readmes = ["README.md", "README.zh.md"].map(|path| fs::read_to_string(path).unwrap()).concat();
    for (page, _) in read_pages().iter().filter(|(page, _)| page.starts_with("docs")) {
        assert!(readmes.contains(&format!("]({})", page.display())), "no README links to {page:?}");
    }
}

#[test]
fn documented_metrics_match_exported_metrics() {
    let timestamp = Some(Timestamp::UNIX_EPOCH);
    let group_with_everything = GroupView {
        arrived: 1,
        oldest_died_at: timestamp,
        last_manual_at: timestamp,
        last_lost_at: timestamp,
        recovery: Some(RecoveryView { window_attempts: 1, ..RecoveryView::default() }.into()),
        retries: Some(Arc::default()),
        unattended: Some(0),
        overdue: Some(
            OverdueView {
                critical_age: Some(Duration::ZERO),
                cause: Some(OverdueCause::Paused),
                ..OverdueView::default()
            }
            .into(),
        ),
        ..GroupView::default()
    };
    let snapshot = Snapshot {
        ready: true,
        brokers: vec![BrokerView { clock_skew: Some(jiff::SignedDuration::ZERO), ..BrokerView::default() }],
        groups: vec![group_with_everything],
        ..Snapshot::default()
    };
    let critical = Config::parse("defaults: {critical: true}", Path::new(""), PROVIDER_TYPES).unwrap();
    let mut text: String = ScrapeChunks::new(vec![snapshot.into()], critical.into()).collect();

    let cluster = FakeCluster::start(1);
    let config = format!("{}channels: {{ops: {{type: webhook, url: 'http://127.0.0.1:1/'}}}}", cluster.server_config());
    let server = ServerProcess::start(crate::BINARY, &config);
    let has_metric = |name: &str| server.get_metric(&format!("rocketmq_dlq_{name}"), &[]).is_some();
    wait_until("every task to have started", || {
        has_metric("poll_duration_seconds") && has_metric("notifications_total")
    });
    text += &String::from_utf8(server.get_bytes("/metrics")).unwrap();

    let parse_names = |text: &str, before: &str, after: char| -> BTreeSet<String> {
        text.lines().filter_map(|line| Some(line.strip_prefix(before)?.split_once(after)?.0.to_owned())).collect()
    };
    let page = fs::read_to_string("docs/metrics.md").unwrap();
    assert_eq!(
        parse_names(page.split_once("## Probes").unwrap().0, "| `", '`'),
        parse_names(&text, "# TYPE rocketmq_dlq_", ' ')
    );

    for (page, page_text) in read_pages() {
        for suffix in page_text.split("rocketmq_dlq_").skip(1) {
            let name = suffix.split(|c: char| !c.is_ascii_lowercase() && c != '_').next().unwrap();
            let is_exported = name.is_empty() || text.contains(&format!("# TYPE rocketmq_dlq_{name} "));
            assert!(is_exported, "{page:?} names rocketmq_dlq_{name}, which is not exported");
        }
    }
}

#[test]
fn modules_depend_only_on_those_above_them() {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let table = page.split("\n## ").find(|section| section.starts_with("Modules")).unwrap();
    let order: Vec<_> = table.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0)).collect();
    let lib = fs::read_to_string("src/lib.rs").unwrap();
    let modules: BTreeSet<_> =
        lib.lines().filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';')).collect();
    assert_eq!(modules, order.iter().copied().collect());

    let mut errors = Vec::new();
    for (index, module) in order.iter().enumerate() {
        for file in list_source_files(&Path::new("src").join(module)) {
            let text = fs::read_to_string(&file).unwrap();
            let used: BTreeSet<_> = text.split("crate::").skip(1).flat_map(parse_first_segments).collect();
            let below = order[index + 1..].iter().filter(|below| used.contains(**below));
            errors.extend(below.map(|below| format!("{} uses {below}", file.display())));
        }
    }
    assert_eq!(errors, [] as [String; 0]);
}

fn list_source_files(module: &Path) -> Vec<PathBuf> {
    match fs::read_dir(module) {
        Ok(entries) => entries.flat_map(|entry| list_source_files(&entry.unwrap().path())).collect(),
        Err(_) => Some(module.with_extension("rs")).into_iter().filter(|file| file.exists()).collect(),
    }
}

/// Returns the first segments of the use tree at the start of `text`: `a` and `c` for `{a::{b, d}, c}`.
fn parse_first_segments(text: &str) -> Vec<&str> {
    let (mut depth, mut starts) = (0, vec![0]);
    for (offset, character) in text.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) => break,
            (1, '{' | ',') => starts.push(offset + 1),
            _ => {}
        }
    }
    let is_name = |character: char| character.is_alphanumeric() || character == '_';
    starts
        .into_iter()
        .filter_map(|start| text[start..].trim_start().split(|character| !is_name(character)).next())
        .collect()
}
