//! gRPC consumers, which the broker does not list because they connect to a proxy.

use super::*;

#[test]
#[ignore = "needs Java and Maven"]
fn grpc_group_receives_copies_and_fifo_group_has_no_route() {
    let cluster = Cluster::builder(Version::V5_5_1).proxy().start();
    let fixture = Fixture::with_cluster(&cluster, "recovery: {delays: [0s, 0s]}");
    let consumer = fixture.build_consumer().grpc().max_retries(1).behaviour(Behaviour::Fail).start();
    let healthy_consumer = cluster.consumer(&unique_name("healthy"), &fixture.topic).grpc().start();
    let fifo_fixture = Fixture::with_cluster(&cluster, "recovery: {delays: [0s]}");
    let _fifo_consumer = fifo_fixture.build_consumer().grpc_fifo().start();

    fixture.server.run_cli(&["recovery", "pause", "--all"]).expect_success();
    cluster.send_many(&fixture.build_order().tag("paid").property("customer", "买家"), 0..3);
    fixture.wait_for_open_letters(3);
    let failures = consumer.delivery_count();
    consumer.set_behaviour(Behaviour::fail_keys(&["order-2"]));
    fixture.run_recovery_command("resume");
    fixture.wait_for_outcomes("recovered", 2.0);
    fixture.wait_for_metric("manual_messages", 1.0);

    let copies = consumer.deliveries().split_off(failures);
    assert_eq!(count_by_key(&copies), [("order-0", 1), ("order-1", 1), ("order-2", 2)].into());
    let originals = healthy_consumer.wait_for_deliveries(3);
    assert_each_delivered_once(&originals, 3);
    for copy in &copies {
        let original = originals.iter().find(|original| original.keys == copy.keys).unwrap();
        assert_eq!((&copy.topic, &copy.tag, &copy.message_id), (&original.topic, &original.tag, &original.message_id));
        assert_eq!(copy.properties["customer"], "买家");
    }
    assert_eq!(fixture.list_letters().len(), 3);

    cluster.send(&Message::dead_letter(&fixture.group));
    fixture.wait_for_metric("manual_messages", 2.0);
    assert_eq!(fixture.list_letters()[3]["reason"], "no_origin");
    fifo_fixture.send_dead_letters(0..1);
    fifo_fixture.wait_for_letters(&["manual: no_retry_topic"]);
}
