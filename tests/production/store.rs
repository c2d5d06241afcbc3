//! Tests of backups, the copy from SQLite to PostgreSQL, and a database that loses committed writes.

use std::{fs, os::unix::fs::PermissionsExt};

use rusqlite::config::DbConfig;
use serde_json::json;
use testbed::{
    Cluster, Message, Postgres, ServerProcess, Version, allocate_port, create_temp_directory, unique_name, wait_until,
    wait_until_equal,
};

use crate::production::{BINARY, export_letters, wait_until_archived};

/// Starts a server that archives `count` letters of its own group, and discards one. Returns the server, the group, and
/// the configuration without `extra_config`.
fn start_server_with_letters(count: u32, extra_config: &str) -> (ServerProcess, String, String) {
    let (cluster, group) = (Cluster::shared(Version::V4_9_7), unique_name("payments"));
    let policy = format!("{{match: {group}, ignore: false, recovery: {{delays: [1h]}}}}");
    let config = format!("{}defaults: {{ignore: true}}\ngroups: [{policy}]\n", cluster.server_config());
    let server = ServerProcess::start(BINARY, &format!("{config}{extra_config}"));
    let body: Vec<u8> = (0..=255).collect();
    cluster
        .send_many(&Message::dead_letter(&group).origin_topic("orders").keys("订单-{n}").body(body), 0..count as usize);
    wait_until_archived(&server, &group, count);
    discard_by_key(&server, &group, "订单-0");
    server.wait_for_backlog(&group, count - 1);
    (server, group, config)
}

fn discard_by_key(server: &ServerProcess, group: &str, key: &str) -> i64 {
    let job = json!({"action": "discard", "filter": {"group": group, "key": key}, "reason": "refunded"});
    server.post("jobs", job)["id"].as_i64().unwrap()
}

fn assert_backup_restores_paused(extra_config: &str) {
    let (server, group, config) = start_server_with_letters(1500, extra_config);
    let backup_directory = create_temp_directory("backups");
    let backup = backup_directory.path().join("monday");
    let command = ["store", "backup", backup.to_str().unwrap(), "--config", "dlq-warden.yml"];
    assert!(server.run_cli(&command).expect_success().contains("1500 letters"));
    assert_eq!(fs::metadata(&backup).unwrap().permissions().mode() & 0o077, 0);
    assert!(server.run_cli(&command).expect_failure().contains("exists already"));

    let restored = ServerProcess::builder(BINARY, &config).data_dir(&backup).start();
    restored.wait_for_backlog(&group, 1499);
    assert!(export_letters(&restored, &group) == export_letters(&server, &group));
    restored.wait_for_metric("rocketmq_dlq_recovery_paused", &[("group", &group)], 1.0);
    server.wait_for_metric("rocketmq_dlq_recovery_paused", &[("group", &group)], 0.0);
    restored.post("recovery/resume", json!({}));
    restored.wait_for_metric("rocketmq_dlq_recovery_paused", &[("group", &group)], 0.0);
}

#[test]
#[ignore = "needs Java and Maven"]
fn a_backup_of_running_sqlite_starts_with_recovery_paused() {
    assert_backup_restores_paused("");
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn a_backup_of_running_postgres_starts_with_recovery_paused() {
    assert_backup_restores_paused(&format!("database: {}\n", Postgres::shared().create_database()));
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn copy_on_postgres_continues_from_the_sqlite_state() {
    let (mut server, group, config) = start_server_with_letters(1500, "");
    let (before, audit) = (export_letters(&server, &group), server.get("audit"));
    let database = Postgres::shared().create_database();
    let command = ["store", "copy", "--to", &database];
    assert!(server.run_cli(&command).expect_failure().contains("another dlq-warden is using it"));
    server.stop();
    assert!(server.run_cli(&command).expect_success().contains("1500 letters"));
    assert!(server.run_cli(&command).expect_failure().contains("holds a store already"));

    fs::remove_dir_all(server.data_dir()).unwrap();
    server.write_config(&format!("{config}database: {database}\n"));
    server.restart();
    assert_eq!(server.get(&format!("audit?group={group}")), audit);
    assert!(export_letters(&server, &group) == before);
    assert_eq!(discard_by_key(&server, &group, "订单-1"), 2);
    Cluster::shared(Version::V4_9_7).send(&Message::dead_letter(&group));
    wait_until("one more letter", || export_letters(&server, &group).len() == 1501);
    server.wait_for_backlog(&group, 1499);
}

#[test]
fn store_in_use_or_from_a_newer_release_is_rejected_unmodified() {
    let config = format!("clusters: [{{namesrv: '127.0.0.1:{}'}}]", allocate_port());
    let first = ServerProcess::start(BINARY, &config);
    let start_second_server = || {
        let second = ServerProcess::builder(BINARY, &config).data_dir(first.data_dir()).spawn();
        assert!(!second.wait_for_exit().success());
        second.read_log()
    };
    assert!(start_second_server().contains("another dlq-warden is using it"));

    first.stop();
    let file = first.data_dir().join("store.sqlite");
    rusqlite::Connection::open(&file).unwrap().execute("UPDATE store SET format = 1000", []).unwrap();
    let before = fs::read(&file).unwrap();
    assert!(start_second_server().contains("written by a newer dlq-warden"));
    assert!(first.run_cli(&["store", "backup", "copy"]).expect_failure().contains("written by a newer dlq-warden"));
    assert!(fs::read(&file).unwrap() == before);
}

#[test]
fn empty_store_file_is_rejected_until_it_is_deleted() {
    let mut server = ServerProcess::start(BINARY, &format!("clusters: [{{namesrv: '127.0.0.1:{}'}}]", allocate_port()));
    // This leaves the write-ahead log, which must not be applied to the new store.
    server.kill();
    let file = server.data_dir().join("store.sqlite");
    let read_identity = || -> String {
        let connection = rusqlite::Connection::open(&file).unwrap();
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
        connection.query_row("SELECT identity FROM store", [], |row| row.get(0)).unwrap()
    };
    let old_identity = read_identity();
    fs::write(&file, "").unwrap();
    for command in
        [&["serve", "--config", "dlq-warden.yml", "--listen", server.address()][..], &["store", "backup", "copy"]]
    {
        let error_output = server.run_cli(command).expect_failure();
        assert!(error_output.contains("store.sqlite is empty"), "{error_output}");
    }
    fs::remove_file(&file).unwrap();
    server.restart();
    assert_ne!(read_identity(), old_identity);
}

#[test]
fn backup_without_a_store_fails() {
    let builder = ServerProcess::builder(BINARY, "");
    assert!(builder.run_cli(&["store", "backup", "copy"]).expect_failure().contains("there is no store"));
    assert!(
        !builder.working_directory().join("copy").exists()
            && !builder.working_directory().join("dlq-warden-data").exists()
    );
}

#[test]
#[ignore = "needs Java, Maven and PostgreSQL"]
fn letters_that_the_database_loses_are_archived_again() {
    const TABLES: [&str; 7] = ["store", "consumer_groups", "queues", "letters", "records", "term_buckets", "tallies"];
    let postgres = Postgres::start();
    let database = postgres.create_database();
    let (server, group, _) = start_server_with_letters(3, &format!("database: {database}\n"));
    let execute_for_each_table = |sql: &str| {
        let statements = TABLES.map(|table| sql.replace("{}", table)).concat();
        postgres.execute_sql(
            &database,
            &format!("SELECT pg_advisory_xact_lock(hashtext('dlq-warden public')); {statements}"),
        )
    };
    let roll_back_tables = || execute_for_each_table("DELETE FROM {}; INSERT INTO {} TABLE earlier_{};");
    let send_dead_letter = || Cluster::shared(Version::V4_9_7).send(&Message::dead_letter(&group));
    let wait_for_letter_count =
        |count| wait_until_equal("the archive", count, || export_letters(&server, &group).len());
    execute_for_each_table("CREATE TABLE earlier_{} AS TABLE {};");
    send_dead_letter();
    wait_for_letter_count(4);

    // As after a database crash under load: the next batch detects the loss.
    roll_back_tables();
    send_dead_letter();
    wait_for_letter_count(5);

    // As after a failover to a lagging standby: no batch follows.
    roll_back_tables();
    postgres.restart();
    wait_until_equal("the archive", "5".into(), || postgres.execute_sql(&database, "SELECT COUNT(*) FROM letters"));
    server.wait_for_backlog(&group, 4);
    assert_eq!(postgres.execute_sql(&database, "SELECT SUM(lost) FROM consumer_groups"), "0");
}
