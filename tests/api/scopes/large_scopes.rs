//! The store's paths for a scope of many groups, compared with filtering the letters of all groups.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use dlq_warden::{
    model::{GroupKeySet, LetterId, ParsedFilter, State},
    store::{
        Db, Store, groups,
        letters::{self, MatchedGroups},
    },
};

use crate::api::fixture::{LetterFixture, StoreFixture, build_letter, on_each_database};

fn is_in_scope(_cluster: &str, group: &str) -> bool {
    group.starts_with("own")
}

/// Builds letters in `group_count` groups, of which every other one is in the scope.
fn build_mixed_letters(letter_count: usize, group_count: usize) -> Vec<LetterFixture> {
    let build = |index: usize| {
        let number = index * 7 % group_count;
        let group = format!("{}-{number}", ["own", "other"][number % 2]).leak();
        let state = [State::Open, State::Manual, State::Open, State::Discarded, State::Open][index / 3 % 5];
        let tag = Some(if index.is_multiple_of(97) { "rare" } else { "paid" });
        LetterFixture { state, tag, ..build_letter(group, format!("k{}", index % 11)) }
    };
    (0..letter_count).map(build).collect()
}

fn assert_queries_match(db: &Db, keys: &GroupKeySet) -> anyhow::Result<()> {
    let (last_id, text) = (letters::get_last_letter_id(db)?, |text: &str| Some(text.to_owned()));
    let all = ParsedFilter { max_id: Some(last_id), ..ParsedFilter::default() };
    let all_letters = letters::list_letters(db, &all, LetterId::MAX, usize::MAX)?;
    let own_ids = BTreeSet::from_iter(all_letters.iter().filter(|it| keys.contains_key(it.group)).map(|it| it.id));
    for filter in [
        ParsedFilter { states: Some(vec![State::Manual]), ..all.clone() },
        ParsedFilter { tag: text("rare"), ..all.clone() },
        ParsedFilter { tag: text("unused"), ..all.clone() },
        ParsedFilter { key: text("k3"), ..all.clone() },
        ParsedFilter { since: Some(all_letters[all_letters.len() - 700].stored_at), ..all.clone() },
        ParsedFilter { max_id: Some(630), ..all.clone() },
        all,
    ] {
        let mut expected_ids = letters::list_letter_ids(db, &filter, LetterId::MAX, usize::MAX)?;
        expected_ids.retain(|id| own_ids.contains(id));
        let scoped = ParsedFilter { group_keys: Some(keys.clone()), ..filter.clone() };
        for page_size in [26, 1001] {
            let mut ids = Vec::new();
            loop {
                let page =
                    letters::list_letter_ids(db, &scoped, ids.last().copied().unwrap_or(LetterId::MAX), page_size)?;
                ids.extend(page.iter().copied());
                if page.len() < page_size {
                    break;
                }
            }
            assert_eq!(ids, expected_ids, "pages of {page_size} of {filter:?}");
        }
        let category_total: u64 = letters::list_letter_counts(db, &scoped)?.iter().map(|it| it.letter_count).sum();
        assert_eq!(
            [letters::count_letters(db, &scoped)?, category_total],
            [expected_ids.len() as u64; 2],
            "{filter:?}"
        );
    }
    Ok(())
}

on_each_database!(cached_groups_select_the_same_letters_as_the_predicate);

fn cached_groups_select_the_same_letters_as_the_predicate(store: StoreFixture) {
    let cache = Arc::new(Mutex::new(MatchedGroups::default()));
    let refresh_and_compare = |store: StoreFixture| {
        let cache = cache.clone();
        let compare = move |db: &Db| {
            let mut matched = cache.lock().unwrap();
            // A request can read letters that are newer than its bitmap.
            assert_queries_match(db, &matched.keys)?;
            *matched = matched.refresh(db, false, is_in_scope)?;
            assert_eq!(GroupKeySet::from(groups::find_matching_groups(db, is_in_scope)?)[..], matched.keys[..]);
            assert_eq!(matched.keys.letters().unwrap().last_id, letters::get_last_letter_id(db)?);
            assert_queries_match(db, &matched.keys)
        };
        // PostgreSQL would end a write transaction that is idle during a long comparison.
        let data_dir = store.builder.working_directory().join("dlq-warden-data");
        let read = async { Store::open(&data_dir, store.database_url.as_deref()).await?.read(compare).await };
        tokio::runtime::Runtime::new().unwrap().block_on(read).unwrap();
        store
    };
    let store = refresh_and_compare(store.with_letters(build_mixed_letters(1000, 20)));
    let store = refresh_and_compare(store.with_letters(build_mixed_letters(600, 500)));
    // More letters than a refresh reads one by one, and few of them in the scope.
    let storm = (0..20_100).map(|index| build_letter(if index % 900 == 0 { "own-0" } else { "other-1" }, "storm"));
    let storm = Vec::from_iter(storm);
    refresh_and_compare(storm.chunks(2010).fold(store, |store, batch| store.with_letters(batch.to_vec())));
}
