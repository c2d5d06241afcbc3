//! Measures the comparison on generated incidents. `DIAGNOSIS_SEEDS=1000..1200` chooses other seeds than the default.

use std::{collections::HashSet, env, ops::Range};

use dlq_warden::{
    diagnosis::{BLOCK_SIZE, Comparison, ComparisonResult, Observation, QueuePicker, SAMPLE_SIZE},
    query::Program,
};
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};

use crate::diagnosis::generator::{Incident, Message, Scenario};

/// The number of letters on which findings are evaluated. They are drawn independently of the diagnosis's sample.
const EVALUATED_LETTER_COUNT: usize = 1000;

fn read_seeds() -> Range<u64> {
    let Ok(range) = env::var("DIAGNOSIS_SEEDS") else { return 0..15 };
    let (start, end) = range.split_once("..").expect("DIAGNOSIS_SEEDS must be START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

fn draw_letters(incident: &Incident, count: usize, seed: u64) -> Vec<&Message> {
    let letters = Vec::from_iter(incident.messages.iter().filter(|message| message.is_dead));
    letters.sample(&mut Xoshiro256PlusPlus::seed_from_u64(seed), count).copied().collect()
}

/// Runs the comparison, and serves its probes from the incident's queues as a broker would.
fn diagnose_incident(incident: &Incident) -> ComparisonResult {
    let mut comparison = Comparison::default();
    for letter in draw_letters(incident, SAMPLE_SIZE, 1) {
        comparison.add_letter(letter.time, &letter.build_document());
    }
    let mut queues = vec![Vec::new(); incident.queue_count];
    incident.messages.iter().for_each(|message| queues[message.queue_id].push(message));
    let mut picker = QueuePicker::new(queues.iter().map(|queue| 0..queue.len() as u64).collect());
    while let Some(times) = comparison.plan_probes() {
        for time in times {
            let Some(queue_index) = picker.pick_queue() else { break };
            let queue = &queues[queue_index];
            let offset = queue.partition_point(|message| message.time < time);
            let Some(block) = picker.take_nearest_block(queue_index, offset as u64) else { continue };
            assert!(block.end - block.start <= BLOCK_SIZE);
            for message in &queue[block.start as usize..block.end as usize] {
                comparison.add_observation(Observation {
                    time: message.time,
                    queue_index,
                    has_failed: message.is_dead,
                });
                if !message.is_dead && !comparison.is_baseline_full() {
                    comparison.add_consumed(message.time, &message.build_document());
                }
            }
        }
    }
    comparison.finish()
}

#[test]
fn causes_with_a_twentieth_of_the_letters_are_found() {
    let (mut cause_count, mut found_count, mut finding_count, mut false_outage_count) = (0, 0, 0, 0);
    for (seed, scenario) in read_seeds().flat_map(|seed| [(seed, Scenario::Causes), (seed, Scenario::Mixed)]) {
        let incident = Incident::generate(scenario, seed);
        let result = diagnose_incident(&incident);
        let letters = draw_letters(&incident, EVALUATED_LETTER_COUNT, 2);
        let documents = Vec::from_iter(letters.iter().map(|letter| letter.build_document()));
        let select_letters = |expression: &str| -> HashSet<usize> {
            let program = Program::compile(expression).unwrap_or_else(|error| panic!("{expression} {error}"));
            (0..documents.len()).filter(|&index| program.test_document(&documents[index]) == Ok(true)).collect()
        };
        let expressions = Vec::from_iter(result.findings.iter().map(|finding| finding.expression.as_str()));
        let selections = Vec::from_iter(expressions.iter().copied().map(select_letters));
        finding_count += selections.len();
        false_outage_count += usize::from(scenario == Scenario::Causes && !result.outages.is_empty());
        for cause in &incident.causes {
            let expected = HashSet::from_iter((0..letters.len()).filter(|&index| cause.matches(letters[index])));
            if expected.len() * 20 < letters.len() {
                continue;
            }
            // The overlap is the Jaccard index: the intersection divided by the union.
            let overlaps = |selected: &HashSet<usize>| {
                selected.intersection(&expected).count() * 10 >= selected.union(&expected).count() * 9
            };
            cause_count += 1;
            if selections.iter().any(overlaps) {
                found_count += 1;
            } else {
                println!("{scenario:?} {seed}: missed {cause:?} in {:?}; found {expressions:?}", incident.causes);
            }
        }
    }
    println!("found {found_count} of {cause_count} causes with {finding_count} findings");
    println!("{false_outage_count} of {} incidents without an outage got one", read_seeds().count());
    assert!(found_count * 100 >= cause_count * 95 && cause_count > 0);
    assert!(finding_count * 2 <= cause_count * 3, "findings repeat each other");
}

/// Calls `inspect` with each incident of `scenario`, and asserts that at most 1 % of them have a finding.
fn assert_few_findings(scenario: Scenario, mut inspect: impl FnMut(u64, &Incident, &ComparisonResult)) {
    let mut blamed_count = 0;
    for seed in read_seeds() {
        let incident = Incident::generate(scenario, seed);
        let result = diagnose_incident(&incident);
        if let Some(finding) = result.findings.first() {
            println!("{scenario:?} {seed}: blamed {}", finding.expression);
            blamed_count += 1;
        }
        inspect(seed, &incident, &result);
    }
    println!("{blamed_count} of {} incidents of {scenario:?} have a finding", read_seeds().count());
    assert!(blamed_count * 100 <= read_seeds().count());
}

#[test]
fn random_failures_get_no_finding() {
    let mut false_outage_count = 0;
    assert_few_findings(Scenario::Random, |_, _, result| false_outage_count += usize::from(!result.outages.is_empty()));
    println!("{false_outage_count} incidents of random failures got an outage");
    assert!(false_outage_count * 10 <= read_seeds().count());
}

#[test]
fn outages_get_their_period_and_no_finding() {
    let mut located_count = 0;
    assert_few_findings(Scenario::Outage, |seed, incident, result| {
        let (mut shared_count, mut total_count) = (0, 0);
        for Message { number, time, .. } in &incident.messages {
            let is_expected = incident.outages.iter().any(|(first, last)| (first..=last).contains(&number));
            let is_reported = result.outages.iter().any(|outage| outage.period.contains(time));
            shared_count += usize::from(is_expected && is_reported);
            total_count += usize::from(is_expected || is_reported);
        }
        if shared_count * 10 >= total_count * 9 {
            located_count += 1;
        } else {
            println!("Outage {seed}: the periods share {shared_count} of {total_count} messages");
        }
    });
    println!("{located_count} of {} incidents have the periods of their outages", read_seeds().count());
    assert!(located_count * 100 >= read_seeds().count() * 90);
}
