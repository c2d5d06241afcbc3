//! Archiving, updating, searching and deleting letters and their groups.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::fixtures::{build_letter, build_time, list_all_ids, run_in_transaction, test_on_each_database};
use crate::{
    model::{
        Edit, Letter, LetterId, LetterReason, LetterStatus, ManualReason, ParsedFilter, QueueCursor, ResendId, State,
    },
    store::{
        backend::{Db, params},
        edits, groups,
        letters::{self, CategoryExample, NewLetter},
        migrations::migrate_to_latest,
        queues::{self, QueueKey},
    },
};

test_on_each_database!(
    indexed_search_matches_a_full_scan,
    duplicate_record_is_archived_and_counted_once,
    record_of_any_size_round_trips,
    key_shared_by_thousands_finds_each_letter_once,
    range_update_preserves_unchanged_letters,
    reason_round_trips_as_code_or_comment,
    only_unused_groups_are_deleted,
);

fn set_last_letter_id(db: &Db, id: LetterId) -> Result<()> {
    db.execute("UPDATE store SET last_letter_id = ?1", &params![id]).map(drop)
}

fn discard_letter(letter: &Letter) -> Option<LetterStatus> {
    Some(LetterStatus { state: State::Discarded, ..letter.status.clone() })
}

fn replace_nul(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

/// The reference implementation of every filter part except `group`, for the filters that the search test generates.
fn matches_filter(letter: &Letter, filter: &ParsedFilter) -> bool {
    let is_same_text = |stored: &str, expected: &str| replace_nul(stored) == replace_nul(expected);
    filter.states.as_ref().is_none_or(|states| states.contains(&letter.status.state))
        && filter.tag.as_ref().is_none_or(|tag| letter.tag.iter().any(|stored| is_same_text(stored, tag)))
        && filter.key.as_ref().is_none_or(|key| letter.keys.iter().any(|stored| is_same_text(stored, key)))
        && filter.message_id.as_ref().is_none_or(|id| letter.message_id == Some(id.to_uppercase()))
        && filter.since.is_none_or(|since| letter.stored_at >= since)
        && filter.until.is_none_or(|until| letter.stored_at < until)
        && filter.max_id.is_none_or(|max_id| letter.id <= max_id)
}

fn indexed_search_matches_a_full_scan(db: &Db) -> Result<()> {
    migrate_to_latest(db)?;
    let mut rng = StdRng::seed_from_u64(1);
    let long_key = "订".repeat(2000);
    let keys = ["a", "b", "订单", "nul\0", "nul\u{fffd}", &long_key];
    let groups = ["g", "h"].map(|name| (name, groups::find_or_insert_group(db, "c", name).unwrap()));
    let mut archived = Vec::new();
    for batch_index in 0..8 {
        // Every second batch starts in one segment and ends in the next.
        let last_id = (batch_index + 1) * 8192 - 10;
        set_last_letter_id(db, last_id)?;
        let mut batch = Vec::new();
        for id in last_id + 1..=last_id + 20 {
            let letter_keys: Vec<_> = keys.sample(&mut rng, 2).copied().collect();
            let died_at = build_time(batch_index * 100 + rng.random_range(0..150));
            let new = build_letter(groups[rng.random_range(0..2)].1, id as u64, died_at, &letter_keys);
            archived.push(Letter { id, ..new.letter.clone() });
            batch.push(new);
        }
        letters::insert_letters(db, batch)?;
    }
    let deleted = Vec::from_iter(archived.extract_if(.., |letter| letter.id < 16_384 || letter.id % 5 == 0));
    letters::delete_letters(db, &deleted)?;
    let mut discarded_ids = Vec::new();
    for letter in archived.iter_mut().step_by(3) {
        letter.status.state = State::Discarded;
        discarded_ids.push(letter.id);
    }
    letters::update_statuses(db, &discarded_ids, build_time(0), discard_letter)?;

    for _ in 0..300 {
        let mut sample_optional = |bound: i64| rng.random_bool(0.35).then(|| rng.random_range(0..bound));
        let group = sample_optional(2).map(|index| groups[index as usize]);
        let filter = ParsedFilter {
            group: group.map(|(name, _)| name.into()),
            states: sample_optional(2).map(|index| vec![[State::Open, State::Discarded][index as usize]]),
            tag: sample_optional(6).map(|index| keys[index as usize].into()),
            key: sample_optional(6).map(|index| keys[index as usize].into()),
            message_id: sample_optional(50).filter(|number| number % 2 == 0).map(|number| format!("id{number}")),
            since: sample_optional(900).map(build_time),
            until: sample_optional(900).map(build_time),
            max_id: sample_optional(70_000),
            ..ParsedFilter::default()
        };
        let in_group = archived.iter().rev().filter(|letter| group.is_none_or(|(_, key)| letter.group == key));
        let expected = Vec::from_iter(in_group.filter(|letter| matches_filter(letter, &filter)));
        assert_eq!(list_all_ids(db, &filter)?, Vec::from_iter(expected.iter().map(|letter| letter.id)), "{filter:?}");
        assert_eq!(letters::count_letters(db, &filter)?, expected.len() as u64, "{filter:?}");

        let mut expected_examples = BTreeMap::new();
        for letter in expected {
            let category = (letter.group, letter.tag.as_deref().map(replace_nul));
            let first_seen = CategoryExample { group: letter.group, latest_letter_id: letter.id, letter_count: 0 };
            expected_examples.entry(category).or_insert(first_seen).letter_count += 1;
        }
        let examples = letters::list_category_examples(db, &filter, 100)?;
        assert_eq!(BTreeSet::from_iter(examples), expected_examples.into_values().collect(), "{filter:?}");
    }

    letters::delete_letters(db, &archived)?;
    for table in ["letters", "records", "shelves", "term_buckets", "tallies"] {
        assert_eq!(db.query_scalar::<u64>(&format!("SELECT COUNT(*) FROM {table}"), &[])?, 0, "{table}");
    }
    Ok(())
}

fn duplicate_record_is_archived_and_counted_once(db: &Db) -> Result<()> {
    migrate_to_latest(db)?;
    let group = groups::find_or_insert_group(db, "c", "g")?;
    for offsets in [0..3, 1..5, 0..5] {
        letters::insert_letters(
            db,
            offsets.map(|offset| build_letter(group, offset, build_time(0), &["k"])).collect(),
        )?;
    }
    let totals = groups::list_changed_totals(db, "c", 0)?;
    assert_eq!((totals[0].arrived_count, totals[0].open_count), (5, 5));
    assert_eq!(list_all_ids(db, &ParsedFilter { key: Some("k".into()), ..ParsedFilter::default() })?, [7, 6, 3, 2, 1]);
    Ok(())
}

fn record_of_any_size_round_trips(db: &Db) -> Result<()> {
    migrate_to_latest(db)?;
    let group = groups::find_or_insert_group(db, "c", "g")?;
    let mut rng = StdRng::seed_from_u64(1);
    let sizes = [1, 8099, 8100, 8101, 16_200, 16_201, 2, 1 << 20];
    let records = sizes.map(|size| Bytes::from_iter((0..size).map(|_| rng.random::<u8>())));
    let new_letters = records.iter().zip(0..).map(|(record, offset)| {
        let letter = build_letter(group, offset, build_time(0), &[]).letter;
        NewLetter::new(Letter { record_size: record.len() as u64, ..letter }, record.clone(), None)
    });
    letters::insert_letters(db, new_letters.collect())?;

    let archived = letters::get_letters(db, &Vec::from_iter(1..=8))?;
    assert!(letters::load_records(db, archived.clone(), u64::MAX)?.iter().map(|(_, record)| record).eq(&records));
    letters::delete_letters(db, &archived[..7])?;
    assert!(letters::get_record(db, 8)?.as_ref() == records.last());
    assert_eq!(db.query_scalar::<i64>("SELECT MIN(letter_id) FROM record_pieces", &[])?, 8);
    Ok(())
}

fn key_shared_by_thousands_finds_each_letter_once(db: &Db) -> Result<()> {
    migrate_to_latest(db)?;
    let group = groups::find_or_insert_group(db, "c", "g")?;
    let mut ids = Vec::new();
    // More segments than a lookup's first batch, and in one of them more letters than one query takes.
    for segment_id in 0..30 {
        let (last_id, letter_count) = (segment_id * 16_384, if segment_id == 20 { 2500 } else { 3 });
        set_last_letter_id(db, last_id)?;
        let new_ids = last_id + 1..=last_id + letter_count;
        let new_letters = new_ids.clone().map(|id| build_letter(group, id as u64, build_time(0), &["same", "same"]));
        letters::insert_letters(db, new_letters.collect())?;
        ids.extend(new_ids);
    }
    ids.reverse();

    let filter = ParsedFilter { key: Some("same".into()), ..ParsedFilter::default() };
    for limit in [10, 1100, 5000] {
        let page = letters::list_letters(db, &filter, LetterId::MAX, limit)?;
        assert!(page.iter().map(|letter| &letter.id).eq(ids.iter().take(limit)), "limit {limit}");
    }
    assert_eq!(letters::count_letters_by_group(db, &filter)?, [(group, 2587)]);
    let expected_example = CategoryExample { group, latest_letter_id: ids[0], letter_count: 2587 };
    assert_eq!(letters::list_category_examples(db, &filter, 5)?, [expected_example]);
    Ok(())
}

fn range_update_preserves_unchanged_letters(db: &Db) -> Result<()> {
    migrate_to_latest(db)?;
    let group = groups::find_or_insert_group(db, "c", "g")?;
    let mut rng = StdRng::seed_from_u64(1);
    let new_letters = (0..200).map(|offset| build_letter(group, offset, build_time(offset as i64), &[]));
    letters::insert_letters(db, new_letters.collect())?;
    let ids = Vec::from_iter(1..=200);
    let mut expected = letters::get_letters(db, &ids)?;
    for (state, now) in [State::Resending, State::Discarded, State::Open].into_iter().zip((1000..).map(build_time)) {
        let updated = letters::update_statuses(db, &ids, now, |letter| {
            let died_at = if rng.random_bool(0.1) { now } else { letter.status.died_at };
            rng.random_bool(0.9).then(|| LetterStatus { state, died_at, ..letter.status.clone() })
        })?;
        for letter in updated {
            let index = letter.id as usize - 1;
            expected[index] = letter;
        }
        assert_eq!(letters::get_letters(db, &ids)?, expected);
    }
    Ok(())
}

fn reason_round_trips_as_code_or_comment(db: &Db) -> Result<()> {
    migrate_to_latest(db)?;
    let group = groups::find_or_insert_group(db, "c", "g")?;
    letters::insert_letters(db, vec![build_letter(group, 0, build_time(0), &[])])?;
    for (state, reason, stored_text) in [
        (State::Manual, LetterReason::Manual(ManualReason::Unattended), "unattended"),
        (State::Manual, LetterReason::Manual(ManualReason::TooOld), "too_old"),
        (State::Discarded, LetterReason::Comment("too_old".into()), "too_old"),
    ] {
        let status = |letter: &Letter| LetterStatus { state, reason: Some(reason.clone()), ..letter.status };
        let updated = letters::update_statuses(db, &[1], build_time(1), |letter| Some(status(letter)))?;
        assert_eq!(letters::get_letters(db, &[1])?, updated);
        assert_eq!(db.query_scalar::<String>("SELECT reason FROM letters", &[])?, stored_text);
    }
    Ok(())
}

fn only_unused_groups_are_deleted(db: &Db) -> Result<()> {
    migrate_to_latest(db)?;
    let names = ["unused", "has a letter", "has a loss", "has a cursor", "changed last"];
    let keys = names.map(|name| groups::find_or_insert_group(db, "c", name).unwrap());
    letters::insert_letters(db, vec![build_letter(keys[1], 0, build_time(0), &[])])?;
    queues::add_lost_count(db, keys[2], 1, None, build_time(0))?;
    queues::save_cursors(
        db,
        &[(&QueueKey { group: keys[3], broker: "a".into(), queue_id: 0 }, &QueueCursor::default())],
    )?;
    groups::increment_revisions(db, [keys[4]])?;
    let revision = groups::get_revision(db)?;

    groups::delete_unused_groups(db, &keys)?;
    let exists = names.map(|name| groups::find_group_key(db, "c", name).unwrap().is_some());
    assert_eq!(exists, [false, true, true, true, true]);
    assert_eq!(groups::get_revision(db)?, revision);
    Ok(())
}

/// Returns how many index entries of `letters` this PostgreSQL transaction has read.
fn count_index_reads(db: &Db) -> Result<u64> {
    let sum = "CAST(SUM(pg_stat_get_xact_tuples_returned(indexrelid)) AS BIGINT)";
    db.query_scalar(&format!("SELECT {sum} FROM pg_index WHERE indrelid = 'letters'::regclass"), &[])
}

#[test]
#[ignore = "needs PostgreSQL"]
fn edited_letters_are_counted_without_scanning_their_group() {
    run_in_transaction(Some(testbed::Postgres::shared().create_database()), |db| {
        db.session.execute_ddl("SET LOCAL idle_in_transaction_session_timeout = 0")?;
        migrate_to_latest(db)?;
        let [group, other_group] = ["large", "other"].map(|name| groups::find_or_insert_group(db, "c", name).unwrap());
        letters::insert_letters(db, (0..3000).map(|offset| build_letter(group, offset, build_time(0), &[])).collect())?;
        letters::insert_letters(db, vec![build_letter(other_group, 3000, build_time(0), &[])])?;
        let edit = Edit { body: Some("edited".into()), ..Edit::default() };
        let edits = [7, 3001].map(|letter_id| (ResendId { letter_id, attempt: 1 }, &edit));
        edits::save_edits(db, &edits)?;

        let reads_before = count_index_reads(db)?;
        let filter = ParsedFilter { group: Some("large".into()), ..ParsedFilter::default() };
        assert_eq!(edits::count_edited_letters(db, &filter)?, [(group, 1)].into());
        let read_count = count_index_reads(db)? - reads_before;
        assert!(read_count < 100, "{read_count} index entries were read");
        Ok(())
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn page_does_not_scan_its_group_with_stale_statistics() {
    run_in_transaction(Some(testbed::Postgres::shared().create_database()), |db| {
        // Encoding the fixture's 98,000 letters in a debug build can outlast the timeout.
        db.session.execute_ddl("SET LOCAL idle_in_transaction_session_timeout = 0")?;
        migrate_to_latest(db)?;
        let [small_group, large_group] =
            ["small", "large"].map(|name| groups::find_or_insert_group(db, "c", name).unwrap());
        letters::insert_letters(
            db,
            (0..2000).map(|offset| build_letter(small_group, offset, build_time(0), &[])).collect(),
        )?;
        letters::update_statuses(db, &Vec::from_iter(1..=2000), build_time(1), discard_letter)?;
        db.session.execute_ddl("ANALYZE letters")?;
        let burst = (2000..100_000).map(|offset| build_letter(large_group, offset, build_time(2), &[]));
        letters::insert_letters(db, burst.collect())?;

        let reads_before = count_index_reads(db)?;
        let filter = ParsedFilter { group: Some("large".into()), ..ParsedFilter::default() };
        assert_eq!(letters::list_letters(db, &filter, LetterId::MAX, 10)?.len(), 10);
        let read_count = count_index_reads(db)? - reads_before;
        assert!((10..100).contains(&read_count), "{read_count} index entries were read");
        Ok(())
    });
}
