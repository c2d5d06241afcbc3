//! A job does at most what its dry run counted, and a discard can be undone without loss.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use dlq_warden::{
    model::{LetterStatus, ManualReason, State},
    store::{groups, letters, queues},
};
use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{FakeCluster, ServerProcess, wait_until_equal};

use crate::api::{
    assert_error_response, extract_letter_ids,
    fixture::{BROKER_NAME, StoreFixture, build_letter, build_letters, on_each_database, start_server},
};

fn run_job(warden: &ServerProcess, action: &str, filter: &Value) -> Value {
    warden.post("jobs", json!({"action": action, "filter": filter}))
}

/// Returns the `filter` of a dry run, whose total must be `expected_total`.
#[track_caller]
fn count_letters(warden: &ServerProcess, action: &str, filter: &Value, expected_total: u64) -> Value {
    let mut preview = warden.post("jobs", json!({"action": action, "filter": filter, "dry_run": true}));
    assert_eq!(preview["total"], expected_total);
    preview["filter"].take()
}

fn list_ids_in_state(warden: &ServerProcess, state: &str) -> Vec<i64> {
    extract_letter_ids(&warden.get(&format!("letters?state={state}")))
}

on_each_database!(job_skips_counted_letters_that_changed_and_takes_no_others);
fn job_skips_counted_letters_that_changed_and_takes_no_others(fixture: StoreFixture) {
    let warden = fixture.with_letters(build_letters("G", 6)).start();
    for filter in [json!({"group": "G"}), json!({"ids": [1, 2, 3, 4, 5, 6]}), json!({"contains": "k"})] {
        run_job(&warden, "discard", &json!({"ids": [1, 3, 5]}));
        let confirmed = count_letters(&warden, "discard", &filter, 3);
        run_job(&warden, "reopen", &json!({}));
        run_job(&warden, "discard", &json!({"ids": [2]}));

        let job = run_job(&warden, "discard", &confirmed);
        assert_eq!([&job["total"], &job["done"], &job["skipped"]], [3, 2, 1], "{filter}");
        assert_eq!(list_ids_in_state(&warden, "open"), [5, 3, 1], "{filter}");
        assert!(job["filter"].get("counted").is_none(), "{job}");
        let detail = warden.get("audit?action=discard")["entries"][0]["detail"].to_string();
        assert!(detail.contains("2 in all, 1 more had changed"), "{detail}");
        run_job(&warden, "reopen", &json!({}));
    }
    let request = json!({"action": "discard", "filter": {"counted": "truncated"}});
    assert_error_response(warden.build_request("POST", "jobs").json(&request), 400, "repeat the dry run");
}

on_each_database!(job_takes_no_uncounted_letter_between_long_runs_of_counted_ones);
fn job_takes_no_uncounted_letter_between_long_runs_of_counted_ones(fixture: StoreFixture) {
    // Every tenth letter is in another group.
    let build_numbered_letter = |id| build_letter(if id % 10 == 0 { "OTHER" } else { "G" }, "k");
    let warden = fixture.with_letters((1..=1500).map(build_numbered_letter).collect()).start();
    let is_excluded = |id: &i64| [1, 701, 1499].contains(id) || ((200..1200).contains(id) && id % 4 == 1);
    let excluded_ids = Vec::from_iter((1..=1500).rev().filter(is_excluded));
    run_job(&warden, "discard", &json!({"ids": excluded_ids}));
    let letter_count = 1350 - excluded_ids.len() as u64;
    let counted = count_letters(&warden, "discard", &json!({"group": "G"}), letter_count)["counted"].take();
    run_job(&warden, "reopen", &json!({}));

    // `counted` alone limits a wider filter.
    let job = run_job(&warden, "discard", &json!({"counted": counted}));
    assert_eq!([&job["total"], &job["done"], &job["skipped"]], [letter_count, letter_count, 0]);
    assert_eq!(extract_letter_ids(&warden.get("letters?group=G&state=open&limit=1000")), excluded_ids);
    assert_eq!(warden.get("letters/counts?group=OTHER&state=open")["letter_count"], 150);
}

#[test]
fn resend_takes_no_letter_that_was_reopened_after_the_count() {
    let warden = start_server(build_letters("G", 100));
    run_job(&warden, "discard", &json!({"max_id": 99}));
    let confirmed = count_letters(&warden, "resend", &json!({"group": "G"}), 1);
    run_job(&warden, "reopen", &json!({}));
    assert_eq!(run_job(&warden, "resend", &confirmed)["total"], 1);
}

on_each_database!(discard_takes_no_unarchived_record_that_died_after_the_count);
fn discard_takes_no_unarchived_record_that_died_after_the_count(fixture: StoreFixture) {
    let add_lost_records = |fixture: StoreFixture, record_count| {
        fixture.write_store(move |db| {
            let group = groups::find_or_insert_group(db, "default", "G")?;
            queues::add_lost_count(db, group, record_count, None, Timestamp::now())
        })
    };
    let before = add_lost_records(StoreFixture::new(None).with_unarchived("G", 50), 2).start();
    let confirmed = count_letters(&before, "discard", &json!({"group": "G"}), 52);

    let later = add_lost_records(fixture.with_unarchived("G", 80), 7).start();
    assert_eq!(run_job(&later, "discard", &confirmed)["done"], 52);
    count_letters(&later, "discard", &json!({"group": "G"}), 35);
}

#[test]
fn discard_takes_counted_records_that_were_archived_after_the_count() {
    let brokers = FakeCluster::start(1);
    brokers.add_dead_letters(0, "G", 3);
    let config = format!("{}groups: [{{match: G, archive: false}}]\n", brokers.server_config());
    let mut warden = ServerProcess::start(crate::BINARY, &config);
    wait_until_equal("unarchived records", json!(3), || warden.get("groups")["groups"][0]["unarchived"].clone());
    let request = json!({"action": "discard", "filter": {"group": "G"}, "dry_run": true});
    wait_until_equal("the dry run's total", json!(3), || warden.post("jobs", request.clone())["total"].take());
    let confirmed = count_letters(&warden, "discard", &request["filter"], 3);

    brokers.add_dead_letters(0, "G", 2);
    warden.write_config(&brokers.server_config());
    warden.restart();
    wait_until_equal("open letters", 5, || list_ids_in_state(&warden, "open").len());
    assert_eq!(run_job(&warden, "discard", &confirmed)["done"], 3);
    assert_eq!(list_ids_in_state(&warden, "open"), [5, 4]);
}

#[test]
fn command_line_does_only_what_its_prompt_counted() {
    let warden = start_server(build_letters("G", 5));
    run_job(&warden, "discard", &json!({"max_id": 4}));
    // The prompt needs a terminal, which `script` provides.
    let (program, mut script) = (warden.build_command(), Command::new("script"));
    let command_line = format!("'{}' letters discard --group G", program.get_program().display());
    script.args(["--quiet", "--return", "--command", &command_line, "/dev/null"]).env_clear();
    script.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    script.current_dir(warden.working_directory()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = script.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("This would discard 1 letter.")));

    run_job(&warden, "reopen", &json!({}));
    child.stdin.as_mut().unwrap().write_all(b"y\n").unwrap();
    let output = Vec::from_iter(lines);
    assert!(child.wait().unwrap().success(), "{output:?}");
    assert_eq!(list_ids_in_state(&warden, "discarded"), [5]);
}

#[test]
fn discard_that_lost_a_race_is_refused_and_not_audited() {
    let warden = start_server(build_letters("G", 2));
    let confirmed = count_letters(&warden, "discard", &json!({"group": "G"}), 2);
    run_job(&warden, "discard", &json!({}));

    let request = warden.build_request("POST", "jobs").json(&json!({"action": "discard", "filter": confirmed}));
    assert_error_response(request, 409, "nothing was changed");
    let letter_form = [("action", "discard"), ("filter", r#"{"ids": [1]}"#), ("reason", "late"), ("back", "letters/1")];
    assert_eq!(warden.build_request("POST", "/jobs").form(&letter_form).send().unwrap().status(), 409);
    let lengths = [warden.get("jobs")["jobs"].take(), warden.get("audit?action=discard")["entries"].take()];
    assert_eq!(lengths.map(|list| list.as_array().unwrap().len()), [1, 1]);

    // A script may repeat a job that has no dry run.
    assert_eq!(run_job(&warden, "discard", &json!({"ids": [1]}))["total"], 0);
    assert!(warden.get("audit?action=discard")["entries"][0]["detail"].to_string().contains("nothing was changed"));
}

on_each_database!(manual_and_its_reason_survive_a_discard_and_a_reopen);
fn manual_and_its_reason_survive_a_discard_and_a_reopen(fixture: StoreFixture) {
    let fixture = fixture.with_letters(build_letters("G", 2)).write_store(|db| {
        letters::update_statuses(db, &[1], Timestamp::now(), |letter| {
            Some(LetterStatus { state: State::Manual, reason: Some(ManualReason::Ordered.into()), ..letter.status })
        })
        .map(drop)
    });
    let warden = fixture.start();
    warden.post("jobs", json!({"action": "discard", "filter": {}, "reason": "too_old"}));
    let history = warden.get("letters/1")["history"].take();
    assert_eq!([&history[1]["event"], &history[1]["detail"], &history[2]["event"]], ["manual", "ordered", "discarded"]);

    for action in ["reopen", "discard", "reopen"] {
        run_job(&warden, action, &json!({}));
    }
    let statuses = [1, 2].map(|id| warden.get(&format!("letters/{id}"))).map(|it| json!([it["state"], it["reason"]]));
    assert_eq!(statuses, [json!(["manual", "ordered"]), json!(["open", null])]);
}

#[test]
fn reason_of_only_spaces_is_refused() {
    let warden = StoreFixture::new(None).with_letters(build_letters("G", 1)).with_unarchived("G", 1).start();
    wait_until_equal("the broker's outage", true, || warden.get("brokers")["brokers"][0]["blind"].is_object());
    for reason in ["  ", "\u{3000}\t", "\u{200b}"] {
        for (path, mut body) in [
            ("jobs", json!({"action": "discard", "filter": {}})),
            ("brokers/retire", json!({"broker": BROKER_NAME})),
            ("recovery/pause", json!({"group": "G"})),
            ("letters/1/resend", json!({})),
            ("silences", json!({"matchers": {"group": "G"}, "ends_at": "1h"})),
        ] {
            body["reason"] = json!(reason);
            assert_error_response(warden.build_request("POST", path).json(&body), 400, "only spaces");
        }
    }
    assert_eq!(warden.get("audit")["entries"], json!([]));
}
