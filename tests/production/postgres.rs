//! Tests of PostgreSQL with TLS, and behind PgBouncer.

use std::{fs, path::Path, process::Command};

use serde_json::json;
use testbed::{
    Certificates, FakeCluster, PgBouncer, Postgres, ServerProcess, ServerProcessBuilder, create_temp_directory,
    run_command, wait_until_equal,
};

use crate::production::{BINARY, export_letters, wait_until_archived};

const POOLER_LOG: &str = "behind a connection pooler";
const CERTIFICATE_HINT: &str = "set `sslrootcert`";

/// A dedicated server with one database.
struct TlsFixture {
    postgres: Postgres,
    database_url: String,
    cluster: FakeCluster,
}

impl TlsFixture {
    fn start() -> Self {
        let postgres = Postgres::start();
        Self { database_url: postgres.create_database(), postgres, cluster: FakeCluster::start(1) }
    }

    fn build_server(&self, host: &str, query: &str) -> ServerProcessBuilder {
        let url = self.database_url.replace("127.0.0.1", host);
        ServerProcess::builder(BINARY, &format!("{}database: '{url}?{query}'\n", self.cluster.server_config()))
    }

    /// Starts `server`, and asserts that `pg_stat_ssl` shows `is_encrypted` for all of its connections.
    #[track_caller]
    fn assert_encryption(&self, server: ServerProcessBuilder, is_encrypted: bool) -> ServerProcess {
        let sql = "SELECT DISTINCT ssl::text FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                   WHERE application_name = 'dlq-warden'";
        let list_states = || self.postgres.execute_sql(&self.database_url, sql);
        wait_until_equal("the previous server's connections", String::new(), list_states);
        let server = server.start();
        wait_until_equal("pg_stat_ssl.ssl", is_encrypted.to_string(), list_states);
        server
    }
}

#[track_caller]
fn assert_startup_fails(server: ServerProcessBuilder, expected_error: &str) {
    let server = server.spawn();
    assert!(!server.wait_for_exit().success());
    assert!(server.read_log().contains(expected_error), "expected {expected_error:?}");
}

fn build_query(ssl_mode: &str, root_file: &Path) -> String {
    format!("sslmode={ssl_mode}&sslrootcert={}", root_file.display())
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn each_sslmode_encrypts_and_verifies_as_in_libpq() {
    let (fixture, certificates, other) = (TlsFixture::start(), Certificates::generate(), Certificates::generate());
    let build_server = |query: &str| fixture.build_server("127.0.0.1", query);
    // The name is not in the certificate, and is never resolved.
    let build_misnamed_server =
        |query: &str| fixture.build_server("other.invalid", &format!("hostaddr=127.0.0.1&{query}"));
    assert_startup_fails(build_server(&build_query("require", &certificates.ca)), "server does not support TLS");
    let log = fixture.assert_encryption(build_server(""), false).read_log();
    assert!(!log.contains(POOLER_LOG), "{log}");

    fixture.postgres.enable_tls(&certificates.server_cert, &certificates.server_key, "host");
    fixture.assert_encryption(build_server("sslmode=disable"), false);
    fixture.assert_encryption(build_server(""), true);
    fixture.assert_encryption(build_server("sslmode=prefer"), true);
    fixture.assert_encryption(build_server(&build_query("verify-full", &certificates.ca)), true);
    fixture.assert_encryption(build_server("sslmode=require").env("SSL_CERT_FILE", &certificates.ca), true);
    for ssl_mode in ["require", "verify-ca"] {
        fixture.assert_encryption(build_misnamed_server(&build_query(ssl_mode, &certificates.ca)), true);
    }
    let home = create_temp_directory("home");
    fs::create_dir(home.path().join(".postgresql")).unwrap();
    assert_startup_fails(build_server("sslmode=verify-ca").env("HOME", home.path()), "needs `sslrootcert`");
    fs::copy(&certificates.ca, home.path().join(".postgresql/root.crt")).unwrap();
    fixture.assert_encryption(build_server("sslmode=verify-ca").env("HOME", home.path()), true);

    assert_startup_fails(build_server("sslmode=require"), CERTIFICATE_HINT);
    assert_startup_fails(build_server("sslrootcert=system"), CERTIFICATE_HINT);
    for ssl_mode in ["require", "verify-ca", "verify-full"] {
        assert_startup_fails(build_server(&build_query(ssl_mode, &other.ca)), CERTIFICATE_HINT);
    }
    assert_startup_fails(build_misnamed_server(&build_query("verify-full", &certificates.ca)), CERTIFICATE_HINT);
    assert_startup_fails(build_server("sslmode=require&sslrootcert=missing.pem"), "missing.pem");
    assert_startup_fails(build_server("sslmode=verify"), "`sslmode` must be");

    fixture.postgres.enable_tls(&certificates.server_cert, &certificates.server_key, "hostnossl");
    fixture.assert_encryption(build_server(""), false).wait_for_log("is not encrypted");
    assert_startup_fails(build_server(&build_query("require", &certificates.ca)), "pg_hba.conf");
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn certificates_without_alternative_names_are_verified_as_in_libpq() {
    let (fixture, directory) = (TlsFixture::start(), create_temp_directory("certificates"));
    let new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    for arguments in [
        format!("req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.pem"),
        format!("req -x509 {new_key} -subj /CN=ca -keyout other.key -out other.pem"),
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out self-signed.pem".into(),
        "req -new -key server.key -subj /CN=localhost -out server.csr".into(),
        // OpenSSL 3.0 creates a certificate of version 1.
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -out issued.pem".into(),
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -days -1 -out expired.pem".into(),
        "x509 -in ca.pem -key ca.key -days -1 -out expired-ca.pem".into(),
        "req -x509 -key ca.key -subj /CN=ca -addext keyUsage=digitalSignature -out non-issuer.pem".into(),
    ] {
        run_command(Command::new("openssl").current_dir(&directory).args(arguments.split(' ')));
    }
    let get_path = |name: &str| directory.path().join(name);
    let build_server = |host, root_file| fixture.build_server(host, &build_query("verify-full", &get_path(root_file)));

    for (certificate_file, root_file) in [("issued.pem", "ca.pem"), ("self-signed.pem", "self-signed.pem")] {
        fixture.postgres.enable_tls(&get_path(certificate_file), &get_path("server.key"), "host");
        fixture.assert_encryption(fixture.build_server("localhost", ""), true);
        fixture.assert_encryption(build_server("localhost", root_file), true);
        assert_startup_fails(build_server("127.0.0.1", root_file), CERTIFICATE_HINT);
        assert_startup_fails(build_server("localhost", "other.pem"), CERTIFICATE_HINT);
    }
    fixture.postgres.enable_tls(&get_path("issued.pem"), &get_path("server.key"), "host");
    for root_file in ["expired-ca.pem", "non-issuer.pem"] {
        assert_startup_fails(build_server("localhost", root_file), CERTIFICATE_HINT);
    }
    fixture.postgres.enable_tls(&get_path("expired.pem"), &get_path("server.key"), "host");
    assert_startup_fails(build_server("localhost", "ca.pem"), CERTIFICATE_HINT);
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn key_usage_of_the_whole_chain_is_verified_as_in_libpq() {
    let (fixture, directory) = (TlsFixture::start(), create_temp_directory("certificates"));
    let get_path = |name: &str| directory.path().join(name);
    let create_certificate = |name: &str, arguments: &str| {
        let new_key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
        let arguments = format!("req -x509 {new_key} -subj /CN={name} -out {name}.pem -addext {arguments}");
        run_command(Command::new("openssl").current_dir(&directory).args(arguments.split(' ')));
        fs::read_to_string(get_path(&format!("{name}.pem"))).unwrap()
    };
    create_certificate("root", "keyUsage=keyCertSign");
    let query = build_query("verify-ca", &get_path("root.pem"));

    for (issuer_usage, server_usage, is_valid) in [
        ("keyCertSign", "digitalSignature", true),
        ("digitalSignature", "digitalSignature", false),
        ("keyCertSign", "nonRepudiation", false),
    ] {
        let issuer = create_certificate("issuer", &format!("keyUsage={issuer_usage} -CA root.pem -CAkey root.key"));
        let arguments = "-addext basicConstraints=CA:FALSE -CA issuer.pem -CAkey issuer.key";
        let server = create_certificate("server", &format!("keyUsage={server_usage} {arguments}"));
        fs::write(get_path("chain.pem"), server + &issuer).unwrap();
        fixture.postgres.enable_tls(&get_path("chain.pem"), &get_path("server.key"), "host");

        let url = format!("{}?{query}&connect_timeout=60", fixture.database_url);
        let psql = Command::new("psql").args(["-X", "-d", &url, "-c", "SELECT 1"]).output().unwrap();
        assert_eq!(psql.status.success(), is_valid, "{psql:?}");
        if is_valid {
            fixture.assert_encryption(fixture.build_server("127.0.0.1", &query), true);
        } else {
            assert_startup_fails(fixture.build_server("127.0.0.1", &query), CERTIFICATE_HINT);
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL and PgBouncer"]
fn restarts_replicas_backup_and_copy_work_behind_pgbouncer() {
    let (postgres, cluster) = (Postgres::start(), FakeCluster::start(1));
    let pgbouncer = PgBouncer::start(&postgres);
    let create_database = || pgbouncer.build_url(&postgres.create_database());
    let build_config = |url: &str| format!("{}database: {url}\n", cluster.server_config());
    let config = build_config(&create_database());
    let mut first = ServerProcess::start(BINARY, &config);
    for restart_count in 1..=3 {
        cluster.add_dead_letters(0, "orders", 100);
        wait_until_archived(&first, "orders", 100 * restart_count);
        first.stop();
        first.restart();
    }
    first.wait_for_log(POOLER_LOG);

    let second = ServerProcess::start(BINARY, &config);
    wait_until_archived(&second, "orders", 300);
    first.stop();
    cluster.add_dead_letters(0, "orders", 100);
    wait_until_archived(&second, "orders", 400);
    second.post("jobs", json!({"action": "discard", "filter": {"group": "orders"}, "reason": "refunded"}));
    second.wait_for_backlog("orders", 0);

    let backup_output = second.run_cli(&["store", "backup", "backup", "--config", "dlq-warden.yml"]).expect_success();
    assert!(backup_output.contains("400 letters"), "{backup_output}");
    let copy_url = create_database();
    second.run_cli(&["store", "copy", "--data-dir", "backup", "--to", &copy_url]).expect_success();
    let restored = ServerProcess::start(BINARY, &build_config(&copy_url));
    wait_until_equal("the restored letters", 400, || export_letters(&restored, "orders").len());
    let log = postgres.read_log();
    assert!(!log.contains("prepared statement"), "{log}");
}
