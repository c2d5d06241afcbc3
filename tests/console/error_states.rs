//! Pagination of groups, and the pages' error states, against fake brokers.

use testbed::{FakeCluster, Fault, ServerProcess, wait_until, wait_until_equal};

use crate::console::BINARY;

fn get_page(warden: &ServerProcess, path: &str) -> String {
    String::from_utf8(warden.get_bytes(path)).unwrap()
}

#[test]
fn groups_are_paginated_by_priority_and_searchable_by_name() {
    let brokers = FakeCluster::start(1);
    (1..=20).for_each(|size| brokers.add_dead_letters(0, &format!("ns%G{size:02}"), size));
    let warden = ServerProcess::start(BINARY, &brokers.server_config());
    wait_until("every letter", || get_page(&warden, "/").contains("<b>210</b>"));
    let list_group_numbers = |path| -> Vec<usize> {
        let links = get_page(&warden, path);
        let names = links.split(r#"class="row-title" href="#).skip(1).map(|link| link.split_once("ns%25G").unwrap().1);
        names.map(|name| name[..2].parse().unwrap()).collect()
    };
    assert_eq!(list_group_numbers("/"), (6..=20).rev().collect::<Vec<_>>());
    assert_eq!(list_group_numbers("/?skip=15"), [5, 4, 3, 2, 1]);
    assert_eq!(list_group_numbers("/?search=g2"), [20]);
    assert!(get_page(&warden, "/groups/default/ns%25G20").contains("<h1>ns%G20"));
}

#[test]
fn unreadable_records_and_brokers_are_reported_and_can_be_closed() {
    let brokers = FakeCluster::start(2);
    let corrupt_record = brokers.add_corrupt_record(0, "DAMAGED");
    brokers.add_dead_letters(1, "COUNTED", 7);
    let second_cluster = format!("  - {{name: east, namesrv: '127.0.0.1:{}'}}\n", testbed::allocate_port());
    let settings = format!("{}{second_cluster}groups: [{{match: COUNTED, archive: false}}]\n", brokers.server_config());
    let warden = ServerProcess::start(BINARY, &settings);
    wait_until("the corrupt letter", || warden.get("letters")["letters"][0].is_object());
    assert!(get_page(&warden, "/letters/1").contains("The body cannot be read"));
    assert_eq!(warden.get_bytes("/letters/1/record"), corrupt_record);

    warden.wait_for_backlog("COUNTED", 7);
    brokers.set_fault(1, Some(Fault::Disconnect));
    wait_until("the unreachable broker", || {
        get_page(&warden, "/").contains("Broker broker-1 of default has been unreachable")
    });
    assert!(get_page(&warden, "/").contains("Cluster east has been unreachable"));
    let group = get_page(&warden, "/groups/default/COUNTED");
    assert!(["<b>7+</b>", "may be too low", "not listed: 7"].iter().all(|text| group.contains(text)), "{group}");

    assert!(get_page(&warden, "/jobs/new?action=discard&group=COUNTED").contains("Not in the archive: 7"));
    let retire =
        warden.build_request("POST", "/brokers/retire").form(&[("broker", "broker-1"), ("cluster", "default")]);
    brokers.set_listed(1, false);
    assert_eq!(retire.send().unwrap().status(), 303);
    wait_until_equal("mentions of the broker", false, || get_page(&warden, "/").contains("Broker broker-1"));
    assert_eq!(warden.build_request("GET", "/brokers/retire").send().unwrap().status(), 404);
}
