//! Tests of TLS on the HTTP listener.

use std::{fs, net::TcpStream};

use testbed::{Certificates, ServerProcess, allocate_port, wait_until};

use crate::production::BINARY;

fn build_config(certificates: &Certificates) -> String {
    let Certificates { server_cert, server_key, .. } = certificates;
    let unused_port = allocate_port();
    format!(
        "clusters: [{{namesrv: '127.0.0.1:{unused_port}'}}]\ntls: {{cert_file: {server_cert:?}, key_file: {server_key:?}}}\n"
    )
}

fn is_trusted(server: &ServerProcess, certificates: &Certificates) -> bool {
    let url = format!("https://{}", server.address());
    server.run_cli(&["groups", "--url", &url, "--ca-file", certificates.ca.to_str().unwrap()]).status.success()
}

#[test]
#[ignore = "needs openssl"]
fn only_https_is_served_and_a_reload_renews_the_certificate() {
    let (first, second) = (Certificates::generate(), Certificates::generate());
    let server = ServerProcess::builder(BINARY, &build_config(&first)).spawn();
    wait_until("HTTPS", || is_trusted(&server, &first));
    let _idle_connection = TcpStream::connect(server.address()).unwrap();
    assert!(is_trusted(&server, &first));
    assert!(!is_trusted(&server, &second));
    assert_eq!(server.get_status("/-/healthy"), None);

    fs::copy(&second.server_cert, &first.server_cert).unwrap();
    server.reload();
    server.wait_for_log("not a certificate and its key");
    assert!(is_trusted(&server, &first));

    fs::copy(&second.server_key, &first.server_key).unwrap();
    server.reload();
    wait_until("the new certificate", || is_trusted(&server, &second));
}
