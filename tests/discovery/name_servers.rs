//! Name servers that disagree, hang, or are reached through a host name or an address server.

use std::fs;

use testbed::{
    Cluster, FakeCluster, FakeNameServer, Message, MockWebhook, ServerProcess, Version, allocate_port, wait_until,
};

use crate::discovery::{BINARY, CHECK_ARGUMENTS, assert_reported, wait_for_archived_keys};

fn build_config(namesrv: &str) -> String {
    format!("poll_interval: 200ms\nclusters: [{{namesrv: '{namesrv}'}}]\n")
}

/// Starts two fake brokers, with 3 and 4 dead letters of the group `orders`.
fn start_two_brokers() -> FakeCluster {
    let cluster = FakeCluster::start(2);
    cluster.add_dead_letters(0, "orders", 3);
    cluster.add_dead_letters(1, "orders", 4);
    cluster
}

/// Starts a name server on `address` that lists only the broker at `index`.
fn start_name_server(address: &str, cluster: &FakeCluster, index: usize) -> FakeNameServer {
    FakeNameServer::start_on(address, &[(&format!("broker-{index}"), 0, &cluster.broker_address(index))])
}

fn wait_for_broker_up(server: &ServerProcess, broker: &str, is_up: bool) {
    server.wait_for_metric("rocketmq_dlq_broker_up", &[("broker", broker)], is_up.into());
}

#[test]
#[ignore = "needs Java and Maven"]
fn brokers_of_all_name_servers_are_watched_and_check_shows_disagreement() {
    let cluster = Cluster::builder(Version::V4_9_7).brokers(2).second_name_server().start();
    cluster.send_many(&Message::dead_letter("orders").broker(cluster.broker(1)), 0..2000);
    let partial = cluster.second_namesrv();
    let server = ServerProcess::start(BINARY, &build_config(&format!("http://{partial};{}", cluster.namesrv())));
    server.wait_for_backlog("orders", 2000);
    wait_for_broker_up(&server, "broker-a", true);

    let output = server.run_cli(CHECK_ARGUMENTS);
    assert_reported(&output, &["warn", "disagree", partial, "does not list broker-b"]);
    assert_reported(&output, &["ok", "broker-b", "dead-letter queues can be read (1)"]);
    output.expect_success();
}

#[test]
#[ignore = "needs Java and Maven"]
fn stale_entries_do_not_override_the_live_master() {
    let cluster = Cluster::builder(Version::V4_9_7).slave().start();
    cluster.send_many(&Message::dead_letter("orders").keys("order-{n}"), 0..3);
    let (master, slave) = (cluster.broker(0).address(), cluster.slave().address());
    let closed_address = format!("127.0.0.1:{}", allocate_port());
    let stale_lists: [&[(&str, u8, &str)]; 3] = [
        &[("broker-a", 0, &closed_address)],
        &[("broker-a", 0, &slave), ("broker-a", 1, &master)],
        &[("previous-owner", 0, &master)],
    ];
    for stale_list in stale_lists {
        // The stale entry is listed first, and by the majority.
        let stale_servers = [(); 2].map(|()| FakeNameServer::start(stale_list));
        let namesrv = [stale_servers[0].address(), stale_servers[1].address(), cluster.namesrv()].join(";");
        let server = ServerProcess::start(BINARY, &build_config(&namesrv));
        wait_for_archived_keys(&server, "orders", 3);
        wait_until("the master to be polled", || {
            let brokers = server.get("brokers")["brokers"].take();
            let is_master = |broker: &serde_json::Value| {
                broker["broker"] == "broker-a" && broker["address"] == *master && broker["from_slave"] == false
            };
            brokers.as_array().unwrap().iter().any(is_master)
        });
        assert_reported(&server.run_cli(CHECK_ARGUMENTS), &["warn", "disagree", stale_servers[0].address()]);
        server.wait_for_backlog("orders", 3);
    }
}

#[test]
fn hanging_name_server_delays_no_other_and_its_brokers_are_still_polled() {
    let cluster = start_two_brokers();
    let [hanging, healthy] = [0, 1].map(|index| start_name_server("127.0.0.1:0", &cluster, index));
    let mut server = ServerProcess::start(BINARY, &build_config(&[hanging.address(), healthy.address()].join(";")));
    server.wait_for_backlog("orders", 7);

    hanging.set_hanging(true);
    let (hanging_count, healthy_count) = (hanging.request_count(), healthy.request_count());
    // Waiting for the hanging one would keep both counts equal.
    wait_until("more queries of the healthy name server", || {
        healthy.request_count() - healthy_count > hanging.request_count() - hanging_count + 10
    });
    server.wait_for_log("querying some of the name servers fails");
    cluster.add_dead_letters(0, "orders", 1);
    server.wait_for_backlog("orders", 8);
    server.wait_for_metric("rocketmq_dlq_up", &[], 1.0);
    assert_reported(&server.run_cli(CHECK_ARGUMENTS), &["FAIL", hanging.address(), "timed out"]);

    // After a restart its address is unknown, so the broker is reported as unreadable.
    wait_for_archived_keys(&server, "orders", 8);
    server.restart();
    wait_for_broker_up(&server, "broker-1", true);
    wait_for_broker_up(&server, "broker-0", false);
    server.wait_for_backlog("orders", 8);
}

#[test]
fn broker_that_only_a_dead_name_server_listed_can_be_retired() {
    let cluster = start_two_brokers();
    let [dead, healthy] = [0, 1].map(|index| start_name_server("127.0.0.1:0", &cluster, index));
    let server = ServerProcess::start(BINARY, &build_config(&[dead.address(), healthy.address()].join(";")));
    wait_for_archived_keys(&server, "orders", 7);
    drop(dead);
    server.wait_for_log("querying some of the name servers fails");
    cluster.set_fault(0, Some(testbed::Fault::Disconnect));
    wait_for_broker_up(&server, "broker-0", false);
    server.run_cli(&["brokers", "retire", "broker-0", "--yes"]).expect_success();
    wait_until("the broker's series to be removed", || {
        server.get_metric("rocketmq_dlq_broker_up", &[("broker", "broker-0")]).is_none()
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn every_address_of_a_host_name_is_queried() {
    let (cluster, port) = (start_two_brokers(), allocate_port());
    let _name_servers =
        [0, 1].map(|index| start_name_server(&format!("127.0.0.{}:{port}", index + 1), &cluster, index));
    let builder = ServerProcess::builder(BINARY, &build_config(&format!("namesrv.test:{port}")));
    let hosts = "127.0.0.1 namesrv.test\n127.0.0.2 namesrv.test\n::1 namesrv.test\n";
    fs::write(builder.working_directory().join("hosts"), hosts).unwrap();
    // The file replaces /etc/hosts only in the server's private mount namespace.
    let wrapper = ["unshare", "-rm", "sh", "-c", r#"mount --bind hosts /etc/hosts && exec "$@""#, "sh"];
    let server = builder.wrap_command(&wrapper).env("RESOLV_MULTI", "on").start();
    server.wait_for_backlog("orders", 7);

    let output = server.run_cli(CHECK_ARGUMENTS);
    assert_reported(&output, &["warn", &format!("namesrv.test:{port} (127.0.0.2:{port})"), "does not list broker-0"]);
    // Nothing listens on the IPv6 address, which is no failure.
    assert!(!output.stdout.contains("cannot list brokers"), "{output:#?}");
}

#[test]
fn address_server_is_followed_and_its_last_list_is_kept_while_it_fails() {
    let cluster = start_two_brokers();
    let [first, second] = [0, 1].map(|index| start_name_server("127.0.0.1:0", &cluster, index));
    let address_server = MockWebhook::start();
    address_server.set_response(200, &format!("{}\r\nignored", first.address()));
    let server = ServerProcess::start(BINARY, &build_config(&address_server.url("/rocketmq/nsaddr?key=hunter2")));
    server.wait_for_backlog("orders", 3);
    address_server.set_response(200, &format!("{};{}\n", first.address(), second.address()));
    server.wait_for_backlog("orders", 7);

    let other_address_server = MockWebhook::start();
    let failures = [
        (503, String::new(), "status 503"),
        (200, "<html>".into(), "not a list of host:port"),
        (200, other_address_server.url("/rocketmq/nsaddr"), "not a list of host:port"),
    ];
    for ((status, body, expected_error), expected_backlog) in failures.into_iter().zip(8..) {
        address_server.set_response(status, &body);
        address_server.wait_for_requests(address_server.received_requests().len() + 3);
        cluster.add_dead_letters(1, "orders", 1);
        server.wait_for_backlog("orders", expected_backlog);
        assert_reported(&server.run_cli(CHECK_ARGUMENTS), &["FAIL", "/rocketmq/nsaddr", expected_error]);
    }
    assert!(other_address_server.received_requests().is_empty());
    assert!(!server.read_log().contains("hunter2"));
}

#[test]
#[ignore = "needs Java and Maven"]
fn proxy_address_gets_its_own_hint() {
    let cluster = Cluster::builder(Version::V5_5_1).proxy().start();
    for address in cluster.proxy_addresses() {
        let server = ServerProcess::start(BINARY, &build_config(address));
        server.wait_for_log("a proxy cannot list brokers");
        server.wait_for_metric("rocketmq_dlq_up", &[], 0.0);
        assert_reported(&server.run_cli(CHECK_ARGUMENTS), &["FAIL", address, "this is a proxy's", "namesrvAddr"]);
    }
}
