//! Tests that idle and slow HTTP clients starve neither other clients nor the server's own work.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    thread::sleep,
    time::Duration,
};

use crate::BINARY;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use testbed::{
    ADMIN_TOKEN, Certificates, DEFAULT_TIMEOUT, FakeCluster, MockWebhook, ServerProcess, ServerProcessBuilder,
    http_client, wait_until,
};

const CONNECTION_COUNT: usize = 1100;
const PARTIAL_HEADER: &str = "GET /metrics HTTP/1.1\r\nHost: localhost\r\n";
const COMPLETE_REQUEST: &str = "GET /-/healthy HTTP/1.1\r\nHost: localhost\r\n\r\n";
const PARTIAL_BODY: &str = "POST /sign-in HTTP/1.1\r\nHost: localhost\r\nSec-Fetch-Site: same-origin\r\n\
                            Content-Type: application/x-www-form-urlencoded\r\nContent-Length: 100\r\n\r\ntoken=";
/// The first bytes of a TLS record.
const PARTIAL_HANDSHAKE: &str = "\x16\x03\x01";

/// Returns a server with a limit of 1,024 file descriptors, and raises that of this process.
fn build_limited_server(config: &str) -> ServerProcessBuilder {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    ServerProcess::builder(BINARY, config).wrap_command(&["prlimit", "--nofile=1024:1024"])
}

/// Opens a connection, sends `request`, and reads nothing.
fn open_connection(server: &ServerProcess, request: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    socket.set_read_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
    // The server may have evicted the connection already.
    let _ = socket.write_all(request.as_bytes());
    socket
}

fn open_many_connections(server: &ServerProcess, request: &str) -> Vec<TcpStream> {
    (0..CONNECTION_COUNT).map(|_| open_connection(server, request)).collect()
}

/// Whether the server has not closed `socket`. It discards what the server has sent.
fn is_open(mut socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    socket.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// For each of `requests`, holds connections that sent it, and asserts that monitoring, archiving and alerts go on.
fn assert_service_continues(certificates: Option<&Certificates>, requests: &[&str]) {
    let (cluster, webhook) = (FakeCluster::start(1), MockWebhook::start());
    let mut config = format!(
        "{}defaults: {{alerts: {{backlog_warning: {{above: 1, for: 0s}}}}}}\nchannels: {{hook: {{type: webhook, url: '{}'}}}}\n",
        cluster.server_config(),
        webhook.url("/")
    );
    let (mut client, mut scheme) = (http_client().clone(), "http");
    if let Some(Certificates { ca, server_cert, server_key, .. }) = certificates {
        config += &format!("tls: {{cert_file: {server_cert:?}, key_file: {server_key:?}}}\n");
        let root = reqwest::Certificate::from_pem(&fs::read(ca).unwrap()).unwrap();
        let builder = reqwest::blocking::Client::builder().no_proxy().pool_max_idle_per_host(0);
        (client, scheme) = (builder.tls_certs_only([root]).build().unwrap(), "https");
    }
    let server = build_limited_server(&config).spawn();
    let fetch_text = |path: &str| {
        let request = client.get(format!("{scheme}://{}{path}", server.address())).bearer_auth(ADMIN_TOKEN);
        request.send()?.error_for_status()?.text()
    };
    wait_until("readiness", || fetch_text("/-/ready").is_ok());

    for (index, request) in requests.iter().enumerate() {
        let connections = open_many_connections(&server, request);
        for path in ["/-/healthy", "/-/ready", "/metrics"] {
            fetch_text(path).unwrap_or_else(|error| panic!("{path} failed beside {request:?}: {error}"));
        }
        let open_count = connections.iter().filter(|socket| is_open(socket)).count();
        assert!((1..=512).contains(&open_count), "{open_count} connections are open after {request:?}");

        let group = format!("group-{index}");
        cluster.add_dead_letters(0, &group, 3);
        webhook.wait_for_alert("firing", &[("alertname", "RocketMQDLQBacklog"), ("group", &group)]);
        wait_until("the letters to be archived", || {
            fetch_text(&format!("/api/v1/letters/export?group={group}")).unwrap().lines().count() == 3
        });
    }
    assert!(!server.read_log().contains("Too many open files"));
}

#[test]
fn idle_and_slow_connections_block_nothing() {
    assert_service_continues(None, &["", PARTIAL_HEADER, PARTIAL_BODY, COMPLETE_REQUEST]);
}

#[test]
#[ignore = "needs openssl"]
fn idle_and_slow_tls_connections_block_nothing() {
    assert_service_continues(Some(&Certificates::generate()), &["", PARTIAL_HANDSHAKE]);
}

#[test]
fn idle_and_slow_connections_time_out() {
    let cluster = FakeCluster::start(1);
    let server = ServerProcess::start(BINARY, &cluster.server_config());
    let connections =
        ["", PARTIAL_HEADER, PARTIAL_BODY, COMPLETE_REQUEST].map(|request| open_connection(&server, request));
    // A header that keeps arriving, but never ends, times out too.
    let mut trickling = open_connection(&server, PARTIAL_HEADER);
    assert!(connections.iter().all(is_open));
    wait_until("the connections to be closed", || {
        let _ = trickling.write_all(b"X-Padding");
        !is_open(&trickling) && !connections.iter().any(is_open)
    });
}

#[test]
fn export_is_cut_only_if_its_client_stops_reading() {
    // The export must be larger than the socket buffers.
    const LETTER_COUNT: usize = 20_000;
    let cluster = FakeCluster::start(1);
    cluster.add_dead_letters(0, "orders", LETTER_COUNT);
    let server = build_limited_server(&cluster.server_config()).start();
    wait_until("the letters to be archived", || server.get("groups")["groups"][0]["open"] == LETTER_COUNT);

    let mut slow_export =
        server.build_request("GET", "letters/export").timeout(Duration::from_hours(1)).send().unwrap();
    let mut exported = Vec::new();
    // Reads about 8 KiB a second.
    let mut read_slowly = || {
        assert_eq!(slow_export.by_ref().take(2048).read_to_end(&mut exported).unwrap(), 2048);
        sleep(Duration::from_millis(250));
    };
    // This starts later than the slow export blocks, so a timeout that ignored its reads would cut it first.
    (0..20).for_each(|_| read_slowly());
    let request = format!(
        "GET /api/v1/letters/export HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\n\r\n"
    );
    let mut stalled_export = open_connection(&server, &request);
    let mut status_line = [0; 12];
    stalled_export.read_exact(&mut status_line).unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 200");
    let _idle_connections = open_many_connections(&server, "");

    testbed::wait_with_timeout(Duration::from_mins(5), "the stalled export to be closed", || {
        (0..4).for_each(|_| read_slowly());
        // A write detects the closure without reading the response.
        stalled_export.write_all(b"\r\n").err()
    });
    slow_export.read_to_end(&mut exported).unwrap();
    assert_eq!(exported.iter().filter(|byte| **byte == b'\n').count(), LETTER_COUNT);
}
