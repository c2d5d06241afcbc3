//! A temporary certificate authority.

use std::{path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::{create_temp_directory, run_command};

/// The PEM files of a CA, and of the certificates that it signed for a server on 127.0.0.1 and for a client.
pub struct Certificates {
    pub ca: PathBuf,
    pub server_cert: PathBuf,
    pub server_key: PathBuf,
    pub client_cert: PathBuf,
    pub client_key: PathBuf,
    _directory: TempDir,
}

impl Certificates {
    /// Generates the files with `openssl`. They are deleted on drop.
    pub fn generate() -> Self {
        let directory = create_temp_directory("certificates");
        let issue = |name: &str, extra_arguments: &str| {
            let new_key = format!("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key");
            let arguments = format!("req -x509 {new_key} -days 2 -subj /CN={name} -out {name}.pem {extra_arguments}");
            run_command(Command::new("openssl").current_dir(&directory).args(arguments.split_whitespace()));
            (directory.path().join(format!("{name}.pem")), directory.path().join(format!("{name}.key")))
        };
        let (ca, _) = issue("ca", "");
        let leaf_arguments = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE \
                    -addext subjectAltName=IP:127.0.0.1,DNS:localhost";
        let (server_cert, server_key) = issue("server", leaf_arguments);
        let (client_cert, client_key) = issue("client", leaf_arguments);
        Self { ca, server_cert, server_key, client_cert, client_key, _directory: directory }
    }
}
