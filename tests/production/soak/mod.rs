//! The soak test: recovers a burst of dead letters under seeded faults, then audits the result against the consumers' logs.
//! Each round also holds one fault until a channel has heard of new letters in critical groups.
//!
//! `SOAK_KILLS` sets the number of times that the server is killed (default 10), and `SOAK_SEED` the random seed.

mod audit;
mod evidence_loss;
mod jobs;
mod probes;

use std::{
    env,
    net::TcpStream,
    thread::sleep,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use testbed::{Behaviour, Cluster, FakeNameServer, FaultProxy, Message, ServerProcess, SmallDisk, Version, wait_until};

use crate::production::soak::{
    audit::is_poison,
    evidence_loss::{EvidenceLoss, FaultScope},
    probes::{Channels, PROBE_POLICIES, Probes},
};

/// The first two are recovered automatically, and the last by resend jobs.
const GROUPS: [&str; 3] = ["payments", "ledger", MANUAL_GROUP];
const MANUAL_GROUP: &str = "refunds";
const LETTERS_PER_KILL: usize = 40;
const SEND_REQUEST_CODE: i32 = 310;
const FILE_DESCRIPTOR_LIMIT: usize = 256;

/// A fault that could hide dead letters.
#[derive(Clone, Copy, Debug)]
enum HeldFault {
    FullDisk,
    WriteErrors,
    EmptyNameServer,
    IdleConnections,
    ThrottlingRobot,
    FailingWebhook,
    OfflineConsumer,
}

/// Their number is coprime with that of the other faults, so a long run has every pair.
const HELD_FAULTS: [HeldFault; 7] = {
    use HeldFault::*;
    [FullDisk, WriteErrors, EmptyNameServer, IdleConnections, ThrottlingRobot, FailingWebhook, OfflineConsumer]
};

fn read_env_number(name: &str, default: usize) -> usize {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
#[ignore = "needs Java, Maven and user namespaces"]
fn nothing_is_lost_doubled_or_unannounced() {
    let (kill_count, seed) = (read_env_number("SOAK_KILLS", 10), read_env_number("SOAK_SEED", 1));
    let letter_count = kill_count * LETTERS_PER_KILL;
    let mut random = StdRng::seed_from_u64(seed as u64);

    let cluster = Cluster::builder(Version::V4_9_7).brokers(2).start();
    cluster.create_topic("orders");
    let poison_keys: Vec<_> = (0..letter_count).filter(|&n| is_poison(n)).map(|n| format!("order-{n}")).collect();
    let start_failing_consumer =
        |group| cluster.consumer(group, "orders").behaviour(Behaviour::FailKeys(poison_keys.clone())).start();
    let consumers = GROUPS.map(start_failing_consumer);
    let healthy_consumer = cluster.consumer("shipping", "orders").start();
    let (proxy, channels, disk) = (FaultProxy::start(&cluster), Channels::start(), SmallDisk::with_size_mib(256));
    // The first name server never lists the second broker.
    let first_address = proxy.broker_address(0);
    let partial_list = [("broker-a", 0, first_address.as_str())];
    let name_server = FakeNameServer::start(&partial_list);
    // The latency makes it likely that a kill interrupts a send.
    proxy.set_latency(Duration::from_millis(10));
    let config = format!(
        "poll_interval: 200ms
clusters: [{{namesrv: ['{}', '{}']}}]
defaults:
  recovery: {{delays: [0s, 1s]}}
  alerts: {{backlog_warning: {{above: 1, for: 0s}}}}
groups:{PROBE_POLICIES}  - {{match: {MANUAL_GROUP}, recovery: off}}
{}",
        name_server.address(),
        proxy.namesrv(),
        channels.format_config()
    );
    let mut server = ServerProcess::builder(crate::BINARY, &config)
        .wrap_command(&["prlimit", &format!("--nofile={FILE_DESCRIPTOR_LIMIT}")])
        .on_disk(&disk)
        .start();
    // Automatic recovery takes only letters that die after it has seen the group.
    for group in &GROUPS[..2] {
        server.wait_for_metric("rocketmq_dlq_recovery_paused", &[("group", group)], 0.0);
    }

    // Letters that are there before a broker's first scan raise only a warning.
    cluster.send(&Message::dead_letter("sentinel").origin_topic("orders").broker(cluster.broker(0)));
    cluster.send(&Message::dead_letter("sentinel").origin_topic("orders").broker(cluster.broker(1)));
    wait_until("both brokers to be archived", || server.get("letters?group=sentinel")["letters"][1].is_object());

    let (mut probes, mut kills_during_resends) = (Probes::new(&cluster, &channels), 0);
    let mut losses = Vec::new();
    for round in 0..kill_count {
        // The resends that the previous kill interrupted meet this fault.
        let held_fault = HELD_FAULTS[(round + seed) % HELD_FAULTS.len()];
        let mut assert_notified = || probes.assert_notified_during(&format!("{held_fault:?} of round {round}"));
        match held_fault {
            HeldFault::FullDisk => {
                let filler = disk.keep_full();
                assert_notified();
                drop(filler);
                disk.free_space();
            }
            HeldFault::WriteErrors => {
                server.set_file_writes_failing(true);
                assert_notified();
                server.set_file_writes_failing(false);
            }
            HeldFault::EmptyNameServer => {
                name_server.set_brokers(&[]);
                assert_notified();
                name_server.set_brokers(&partial_list);
            }
            HeldFault::IdleConnections => {
                let connect = |_| TcpStream::connect(server.address()).unwrap();
                let _connections: Vec<_> = (0..FILE_DESCRIPTOR_LIMIT + 50).map(connect).collect();
                assert_notified();
                assert_eq!(server.get_status("/metrics"), Some(200));
            }
            HeldFault::ThrottlingRobot => {
                let request_count = channels.throttle_robot();
                assert_notified();
                wait_until("a throttled request", || channels.count_robot_requests() > request_count);
            }
            HeldFault::FailingWebhook => {
                channels.webhook.set_response(429, "{}");
                assert_notified();
            }
            HeldFault::OfflineConsumer => {
                losses.push(EvidenceLoss::record_fault(FaultScope::Group(GROUPS[0]), || consumers[0].stop()));
                assert_notified();
            }
        }
        channels.clear_faults();

        let tag = format!("round-{round}");
        for group in GROUPS.iter().rev() {
            let letter = Message::dead_letter(group).origin_topic("orders").keys("order-{n}").tag(&tag);
            let key_range = round * LETTERS_PER_KILL..(round + 1) * LETTERS_PER_KILL;
            cluster.send_many(&letter.broker(cluster.broker(random.random_range(0..2))), key_range);
            if *group == MANUAL_GROUP {
                jobs::start_job(&server, &tag);
            }
        }
        if matches!(held_fault, HeldFault::OfflineConsumer) {
            let labels = [("group", GROUPS[0])];
            wait_until("overdue letters", || server.get_metric("rocketmq_dlq_overdue_messages", &labels) > Some(0.0));
            consumers[0].redeploy();
        }
        let mut sleep_random_delay = || sleep(Duration::from_millis(random.random_range(0..700)));
        sleep_random_delay();
        // Ten rounds, the default, cover every kind of fault.
        match (round + seed) % 10 {
            0 => {
                let broker = cluster.broker(round / 10 % 2);
                losses.push(EvidenceLoss::record_fault(FaultScope::Broker(broker.name().into()), || broker.restart()));
            }
            1 | 6 => proxy.close_connections(),
            2 | 7 => proxy.drop_responses(SEND_REQUEST_CODE, 5),
            3 => {
                disk.fill();
                sleep_random_delay();
                disk.free_space();
            }
            8 => {
                server.set_file_writes_failing(true);
                sleep_random_delay();
                server.set_file_writes_failing(false);
            }
            4 => channels.webhook.set_response(500, "{}"),
            5 => channels.webhook.stop_responding(),
            _ => wait_for_in_doubt_sends(&server),
        }
        probes.create_probe();
        sleep_random_delay();
        assert_eq!(server.get_status("/-/healthy"), Some(200), "round {round} ended the process");
        kills_during_resends += usize::from(is_resending(&server));
        server.restart();
        channels.clear_faults();
    }
    let delivered: usize = consumers.iter().map(|consumer| consumer.delivery_count()).sum();
    println!(
        "{kills_during_resends} of {kill_count} kills interrupted resends; {delivered} copies were delivered before the last"
    );
    assert!(kills_during_resends > 0, "no kill interrupted anything");

    jobs::complete_jobs(&server, kill_count);
    for (group, consumer) in GROUPS.iter().zip(&consumers) {
        let poison_outcome = if *group == MANUAL_GROUP { ("open", 1) } else { ("manual", 2) };
        audit::assert_letters_accounted_for(&server, group, consumer, letter_count, poison_outcome, &losses);
    }
    assert_eq!(healthy_consumer.delivery_count(), 0, "a healthy group got copies");
    probes.assert_all_channels_notified();
    audit::assert_incidents_notified(&server, &channels.webhook);
}

fn is_resending(server: &ServerProcess) -> bool {
    server.get("letters?state=resending&limit=1")["letters"][0].is_object()
}

/// An in-doubt send is resolved only after ten stable seconds, and in other rounds the process is killed sooner.
fn wait_for_in_doubt_sends(server: &ServerProcess) {
    let started_at = Instant::now();
    while is_resending(server) && started_at.elapsed() < Duration::from_secs(11) {
        sleep(Duration::from_millis(200));
    }
}
