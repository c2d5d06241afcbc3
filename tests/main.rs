//! Tests that drive the built program. They are one executable, so that they share clusters and start each only once.

mod alerts;
mod api;
mod channels;
mod client;
mod console;
mod diagnosis;
mod discovery;
mod docs;
mod matrix;
mod monitoring;
mod production;
mod prometheus;
mod recovery;
mod upgrade;

const BINARY: &str = env!("CARGO_BIN_EXE_dlq-warden");
