//! Compares the server's final state with what the consumers and the webhook recorded.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use testbed::{Consumer, MockWebhook, ServerProcess, wait_until_equal};

use crate::production::soak::evidence_loss::EvidenceLoss;

/// Returns whether the consumers always fail the letter with this number. At 5 %, the circuit breaker stays closed.
pub fn is_poison(number: usize) -> bool {
    number % 20 == 19
}

/// Asserts that each of the group's `count` letters ends in its expected state, and that none was lost or resent twice
/// in a round. `poison_outcome` is the final state and resend count of a poison letter. Only one of `losses` may leave
/// a letter undecided.
pub fn assert_letters_accounted_for(
    server: &ServerProcess,
    group: &str,
    consumer: &Consumer,
    count: usize,
    poison_outcome: (&str, u64),
    losses: &[EvidenceLoss],
) {
    let export_letters = || -> Vec<Value> {
        let export = server.get_bytes(&format!("letters/export?format=jsonl&group={group}"));
        serde_json::Deserializer::from_slice(&export).into_iter().map(Result::unwrap).collect()
    };
    let get_details = |letter: &Value| server.get(&format!("letters/{}", letter["id"]));
    // A consumer whose send-back is cut off by a broker restart retries the copy itself, up to two hours later.
    let is_parked = |letter: &Value| {
        letter["state"] == "resending"
            && get_details(letter)["history"].as_array().unwrap().last().unwrap()["event"] == "retrying"
            && is_poison(letter["keys"][0].as_str().unwrap().trim_start_matches("order-").parse().unwrap())
    };
    let is_settled = |letter: &Value| {
        ["recovered", "manual"].iter().any(|state| letter["state"] == *state)
            || (letter["state"] == poison_outcome.0 && letter["resends"] == poison_outcome.1)
            || is_parked(letter)
    };
    server.wait_for_metric("rocketmq_dlq_arrived_messages_total", &[("group", group)], count as f64);
    let poison_count = (0..count).filter(|&number| is_poison(number)).count();
    let mut letters = Vec::new();
    wait_until_equal(
        &format!("the backlog gauge of {group} minus its letters, and one that is not settled"),
        (0.0, None),
        || {
            letters = export_letters();
            let backlog = server.get_metric("rocketmq_dlq_backlog_messages", &[("group", group)]).unwrap();
            let backlog_count = letters.iter().filter(|letter| letter["state"] != "recovered").count();
            let unsettled = letters.iter().find(|letter| !is_settled(letter));
            (backlog - backlog_count as f64, unsettled.map(|letter| get_details(letter).to_string()))
        },
    );
    let is_undecided = |letter: &Value| letter["state"] == "manual" && letter["reason"] == "undecided";
    let mut undecided_counts = BTreeMap::<_, usize>::new();
    for details in letters.iter().filter(|letter| is_undecided(letter)).map(get_details) {
        assert!(losses.iter().any(|loss| loss.affects_letter(&details)), "none of {losses:?} explains {details:#}");
        let cause = details["history"].as_array().unwrap().iter().rev().find_map(|event| event["cause"].as_str());
        *undecided_counts.entry(cause.expect("the history has no cause").to_owned()).or_default() += 1;
    }
    let by_key: BTreeMap<_, _> = letters.iter().map(|letter| (letter["keys"][0].as_str().unwrap(), letter)).collect();
    assert_eq!(letters.len(), by_key.len(), "one message was archived as two letters");
    println!(
        "{group}: {count} died, {poison_count} are poison, {undecided_counts:?} are undecided, and {} were purged to free disk space",
        count - letters.len()
    );

    // A restarted broker may deliver one copy twice. Two copies in one round would be a duplicate resend.
    let deliveries = consumer.deliveries();
    let mut copies = BTreeMap::<_, BTreeSet<_>>::new();
    for delivery in &deliveries {
        copies.entry((&delivery.keys, &delivery.properties["resendTimes"])).or_default().insert(&delivery.record);
    }
    copies.retain(|_, records| records.len() > 1);
    assert!(copies.is_empty(), "resent twice in a round: {copies:?}");

    let consumed: BTreeSet<_> =
        deliveries.iter().filter(|delivery| delivery.succeeded).map(|delivery| &delivery.keys).collect();
    let later_rounds = deliveries.iter().filter(|delivery| delivery.properties["resendTimes"] != "1");
    let resent_again: BTreeSet<_> = later_rounds.map(|delivery| &delivery.keys).collect();
    for number in 0..count {
        let key = format!("order-{number}");
        let Some(letter) = by_key.get(&*key) else {
            // A full disk purges recovered letters early.
            assert!(consumed.contains(&key), "{key} is missing from the archive, and was never consumed");
            assert!(!resent_again.contains(&key), "{key} was resent after it had been consumed");
            continue;
        };
        if is_undecided(letter) || letter["state"] == "resending" {
            assert!(is_poison(number) || !resent_again.contains(&key), "{key} was resent after an undecided outcome");
            continue;
        }
        let expected =
            if is_poison(number) { (poison_outcome.0, poison_outcome.1, false) } else { ("recovered", 1, true) };
        let actual = (letter["state"].as_str().unwrap(), letter["resends"].as_u64().unwrap(), consumed.contains(&key));
        assert_eq!(actual, expected, "{:#}", get_details(letter));
    }
}

/// Asserts that there is an incident, and that the webhook was notified of each one.
pub fn assert_incidents_notified(server: &ServerProcess, webhook: &MockWebhook) {
    let incidents = server.get("incidents?state=all");
    let incidents = incidents["incidents"].as_array().unwrap();
    assert!(!incidents.is_empty(), "the dead letters raised no incident");
    for incident in incidents {
        let labels = ["alertname", "group"].into_iter().filter_map(|name| Some((name, incident[name].as_str()?)));
        webhook.wait_for_alert("firing", &labels.collect::<Vec<_>>());
    }
}
