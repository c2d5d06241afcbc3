//! The operator who recovers one group with resend jobs.

use serde_json::{Value, json};
use testbed::{ServerProcess, wait_until, wait_until_equal};

use crate::production::soak::{LETTERS_PER_KILL, MANUAL_GROUP};

/// The number of failed or undecided resends that stops a job.
const FAILED_CANARY_COUNT: u64 = 6;

/// Starts a job for the letters of one round, which have `tag`.
pub fn start_job(server: &ServerProcess, tag: &str) {
    wait_until_equal("the round's letters to be archived", LETTERS_PER_KILL, || list_letters(server, tag).len());
    wait_until("a snapshot", || server.get_status("/-/ready") == Some(200));
    server.post("jobs", json!({"action": "resend", "filter": {"group": MANUAL_GROUP, "tag": tag}, "rate": 50}));
}

/// Waits until all `job_count` jobs have ended. A fault can fail a canary, so the letters that a stopped job never sent
/// get another job, which must finish.
pub fn complete_jobs(server: &ServerProcess, job_count: usize) {
    let jobs = wait_for_ended_jobs(server);
    assert_eq!(jobs.len(), job_count);
    let mut replacement_ids = Vec::new();
    for job in jobs.iter().filter(|job| job["state"] != "done") {
        let failure_count = count_resends(job, &["unknown", "returned", "retrying"]);
        assert!(job["state"] == "stopped" && failure_count >= FAILED_CANARY_COUNT, "{job:#}");
        let letters = list_letters(server, job["filter"]["tag"].as_str().unwrap());
        let unsent = letters.iter().filter(|letter| letter["state"] == "open" && letter["resends"] == 0);
        let filter = json!({"ids": unsent.map(|letter| &letter["id"]).collect::<Vec<_>>()});
        println!("job {} stopped: {}", job["id"], job["note"]);
        replacement_ids.push(server.post("jobs", json!({"action": "resend", "filter": filter}))["id"].take());
    }
    for job in wait_for_ended_jobs(server).iter().filter(|job| replacement_ids.contains(&job["id"])) {
        assert_eq!(job["state"], "done", "{job:#}");
    }
}

/// Waits until no job runs or has a send in doubt, and returns the jobs.
fn wait_for_ended_jobs(server: &ServerProcess) -> Vec<Value> {
    let mut jobs = Vec::<Value>::new();
    wait_until_equal("every job to end", None, || {
        jobs = serde_json::from_value(server.get("jobs?limit=1000")["jobs"].take()).unwrap();
        jobs.iter().find(|job| job["state"] == "running" || count_resends(job, &["queued", "intended"]) > 0).cloned()
    });
    jobs
}

fn count_resends(job: &Value, stages: &[&str]) -> u64 {
    stages.iter().filter_map(|stage| job["resends"][stage].as_u64()).sum()
}

fn list_letters(server: &ServerProcess, tag: &str) -> Vec<Value> {
    serde_json::from_value(server.get(&format!("letters?group={MANUAL_GROUP}&tag={tag}"))["letters"].take()).unwrap()
}
