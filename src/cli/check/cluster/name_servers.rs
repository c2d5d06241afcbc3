//! Queries every name server, and reports where their lists differ.

use crate::{
    cli::check::report::Report,
    rocketmq::{BrokerSet, Cause, Client, Directory, NameServerListing},
};

/// Checks each name server of `client`, and returns the union of their lists.
pub async fn check_name_servers(client: &Client, report: &mut Report) -> Vec<BrokerSet> {
    let mut directory = Directory::start(client.clone());
    directory.wait_for_pending_queries().await;
    for error in directory.list_errors() {
        match error.cause {
            Cause::Proxy(_) => report.add_failure(error),
            _ => report.add_failure(format_args!(
                "{error}; check the address in `namesrv`, the firewall, and whether it needs `tls`"
            )),
        }
    }
    let all_sets = directory.list_brokers().unwrap_or_default();
    for NameServerListing { label, broker_sets } in directory.list_responding() {
        if broker_sets.is_empty() {
            report.add_failure(format_args!("name server {label} lists no broker; check the brokers' namesrvAddr"));
            continue;
        }
        let names: Vec<_> = broker_sets.iter().map(|set| set.name.as_str()).collect();
        report.add_success(format_args!("name server {label} lists {}", names.join(", ")));
        for difference in list_differences(broker_sets, &all_sets) {
            report.add_warning(format_args!(
                "the name servers disagree: {label} {difference}; if this lasts over two minutes, check that broker's \
                 namesrvAddr"
            ));
        }
    }
    all_sets
}

/// Describes how one name server's `listed_sets` differ from `all_sets`, the brokers that are monitored.
fn list_differences(listed_sets: &[BrokerSet], all_sets: &[BrokerSet]) -> Vec<String> {
    let describe_difference = |set: &BrokerSet| {
        let Some(listed) = listed_sets.iter().find(|listed| listed.name == set.name) else {
            return Some(format!("does not list {}, which is monitored through another", set.name));
        };
        let (listed_addresses, addresses) = (describe_addresses(listed), describe_addresses(set));
        (listed_addresses != addresses)
            .then(|| format!("lists {} with {listed_addresses}, but it is monitored with {addresses}", set.name))
    };
    let outdated = listed_sets.iter().filter(|listed| all_sets.iter().all(|set| set.name != listed.name));
    let outdated = outdated.map(|listed| format!("lists {} at the address of another broker", listed.name));
    all_sets.iter().filter_map(describe_difference).chain(outdated).collect()
}

fn describe_addresses(set: &BrokerSet) -> String {
    let mut addresses: Vec<_> = set.slaves.iter().map(|address| format!("slave {address}")).collect();
    addresses.sort();
    addresses.insert(0, set.master.as_ref().map_or("no master".into(), |address| format!("master {address}")));
    addresses.join(", ")
}
