//! Tests the files in rules/ and dashboards/ with promtool, amtool, Prometheus and Alertmanager.

mod dashboards;
mod end_to_end;
mod files;
mod stack;

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::BINARY;

fn get_repository_path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(file)
}

fn read_repository_file(file: &str) -> String {
    fs::read_to_string(get_repository_path(file)).unwrap()
}
