//! Resends to every kind of consumer under every disturbance, judged by the consumers' own logs.
//!
//! A cell is one consumer group with two letters: the consumer has been healed for one, and is still broken for the
//! other. By default a sample of the cells runs. `MATRIX_CELLS` is `all`, or parts of cell names with commas between
//! them. `MATRIX_BINARY` is another build of dlq-warden to judge.

mod audit;
mod cell;
mod environment;
mod run;
mod scenarios;

use std::{
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use parking_lot::Mutex;
use testbed::Version;

use crate::matrix::{cell::Cell, environment::Environment, run::CellRun};

/// How many cells of a cluster run at once. Cells mostly wait, but each Java consumer has dozens of threads.
const MAX_CONCURRENT_CELLS: usize = 16;

#[test]
#[ignore = "needs Java, Maven and Go"]
fn matrix_holds_on_4_9_7() {
    run_matrix(Version::V4_9_7);
}

#[test]
#[ignore = "needs Java, Maven and Go"]
fn matrix_holds_on_5_5_1() {
    run_matrix(Version::V5_5_1);
}

fn run_matrix(version: Version) {
    let selection = env::var("MATRIX_CELLS").ok();
    let cells = Cell::select(selection.as_deref());
    assert!(!cells.is_empty(), "MATRIX_CELLS={selection:?} matches no cell");
    let (drained_cells, other_cells): (Vec<_>, Vec<_>) =
        cells.into_iter().filter(|cell| cell.version == version).partition(|cell| cell.scenario.drains_broker());
    if drained_cells.is_empty() && other_cells.is_empty() {
        return;
    }
    let environment = Environment::start(version);
    let mut failures = Vec::new();

    let run_cell = |cell| CellRun::prepare(&environment, cell).complete();
    let mut runs = map_cells(other_cells, |cell| *cell, run_cell, &mut failures);

    // A drained broker disturbs every group, so these cells are prepared together and then share one drain.
    if !drained_cells.is_empty() {
        let prepare_cell = |cell| CellRun::prepare(&environment, cell);
        let prepared_runs = map_cells(drained_cells, |cell| *cell, prepare_cell, &mut failures);
        environment.drain_first_broker();
        runs.extend(map_cells(prepared_runs, |run| run.cell, CellRun::complete, &mut failures));
    }

    // A false outcome can come late, so every cell is judged once more.
    let mut rows = map_cells(runs, |run| run.cell, |run| run.audit_history(), &mut failures);
    rows.sort();
    failures.sort();
    println!("{}", rows.join("\n"));
    assert!(failures.is_empty(), "{} cells failed, {} passed:\n{}", failures.len(), rows.len(), failures.join("\n"));
}

/// Applies `step` to `inputs` concurrently, and returns the results. A panic fails only its cell, and is added to
/// `failures`.
fn map_cells<I: Send, O: Send>(
    inputs: Vec<I>,
    get_cell: fn(&I) -> Cell,
    step: impl Fn(I) -> O + Sync,
    failures: &mut Vec<String>,
) -> Vec<O> {
    let (inputs, outputs, failures) = (Mutex::new(inputs.into_iter()), Mutex::new(Vec::new()), Mutex::new(failures));
    let take_input = || inputs.lock().next();
    let run_worker = || {
        while let Some(input) = take_input() {
            let cell = get_cell(&input);
            match catch_unwind(AssertUnwindSafe(|| step(input))) {
                Ok(output) => outputs.lock().push(output),
                Err(panic) => {
                    let message = panic.downcast_ref::<String>().map_or("see the panic above", String::as_str);
                    println!("{cell} failed");
                    failures.lock().push(format!("{cell}: {message}"));
                }
            }
        }
    };
    thread::scope(|scope| (0..MAX_CONCURRENT_CELLS).for_each(|_| _ = scope.spawn(run_worker)));
    outputs.into_inner()
}
