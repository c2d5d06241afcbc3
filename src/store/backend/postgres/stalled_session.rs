//! Frees the locks of a replica that froze or lost its network in the middle of a transaction.
//!
//! PostgreSQL does not: `idle_in_transaction_session_timeout` applies only between statements, and neither it nor
//! `statement_timeout` interrupts a session that waits for the data of a `COPY`, or for its client to read.

use std::time::Duration;

use anyhow::Result;
use deadpool_postgres::Pool;
use tokio::{select, time::sleep};
use tracing::warn;

use super::connector::APPLICATION_NAME;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A session is stalled after this many checks without progress. That is about when a frozen replica's lease expires.
const STALLED_CHECK_COUNT: u32 = 8;

/// A session that blocks another while it waits for its client.
#[derive(PartialEq)]
struct Blocker {
    pid: i32,
    /// Changes with each statement, and with each chunk of a `COPY`.
    progress: String,
}

/// Awaits `statement`, and meanwhile terminates any stalled session that holds a lock for which it waits.
pub(super) async fn run_with_stall_checks(pool: &Pool, statement: impl Future<Output = Result<()>>) -> Result<()> {
    let check_periodically = async {
        let mut has_failed = false;
        loop {
            match terminate_next_stalled_session(pool).await {
                Ok(pid) => warn!(pid, "terminated the database session of a replica that stalled while it held a lock"),
                Err(_) if has_failed => {}
                Err(error) => {
                    warn!(cause = format!("{error:#}"), "cannot check whether a stalled session holds a lock");
                    has_failed = true;
                }
            }
        }
    };
    select! {
        result = statement => result,
        result = check_periodically => result,
    }
}

/// Waits until a session is stalled, terminates it, and returns its process id.
async fn terminate_next_stalled_session(pool: &Pool) -> Result<i32> {
    let (mut previous, mut unchanged_count) = (None, 0);
    loop {
        sleep(CHECK_INTERVAL).await;
        let blocker = find_blocker(pool).await?;
        unchanged_count = if blocker == previous { unchanged_count + 1 } else { 0 };
        if let Some(Blocker { pid, .. }) = blocker.as_ref().filter(|_| unchanged_count == STALLED_CHECK_COUNT) {
            pool.get().await?.batch_execute(&format!("SELECT pg_terminate_backend({pid})")).await?;
            return Ok(*pid);
        }
        previous = blocker;
    }
}

/// Considers only the sessions of dlq-warden.
async fn find_blocker(pool: &Pool) -> Result<Option<Blocker>> {
    let sql = format!(
        "WITH sessions AS (
             SELECT * FROM pg_stat_activity
             WHERE datname = current_database() AND usename = session_user AND application_name = '{APPLICATION_NAME}'
         )
         SELECT pid, CONCAT(state_change, bytes_processed) FROM sessions LEFT JOIN pg_stat_progress_copy USING (pid)
         WHERE wait_event_type = 'Client'
             AND pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM sessions WHERE wait_event_type = 'Lock')
         ORDER BY state_change LIMIT 1"
    );
    let rows = pool.get().await?.query_typed(&sql, &[]).await?;
    rows.first().map(|row| Ok(Blocker { pid: row.try_get(0)?, progress: row.try_get(1)? })).transpose()
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use bytes::Bytes;
    use deadpool_postgres::Object;
    use futures_util::{SinkExt, TryStreamExt};
    use tempfile::TempDir;

    use super::*;
    use crate::store::{
        Store,
        backend::{
            TransactionMode,
            postgres::{Postgres, build_begin_sql},
        },
    };

    const LONG_CHECK_COUNT: u32 = STALLED_CHECK_COUNT + 4;

    /// Takes the write lock of a new database, and runs `work` while a replica starts on that database.
    async fn run_while_replica_starts<T>(work: impl AsyncFnOnce(&Object) -> Result<T>) -> Result<T> {
        run_while_replica_opens(&testbed::Postgres::shared().create_database(), work).await
    }

    async fn run_while_replica_opens<T>(database_url: &str, work: impl AsyncFnOnce(&Object) -> Result<T>) -> Result<T> {
        let data_dir = TempDir::new()?;
        let writer = Postgres::open(database_url)?.pool.get().await?;
        writer.batch_execute("CREATE TABLE numbers (value BIGINT)").await?;
        writer.batch_execute(&build_begin_sql(TransactionMode::Write)).await?;
        let (output, store) = tokio::join!(work(&writer), Store::open(data_dir.path(), Some(database_url)));
        store.and(output)
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs PostgreSQL"]
    async fn writer_that_stalls_in_copy_is_terminated() -> Result<()> {
        let sink =
            run_while_replica_starts(async |writer| Ok(writer.copy_in::<_, Bytes>("COPY numbers FROM STDIN").await?))
                .await?;
        assert!(pin!(sink).finish().await.is_err());
        Ok(())
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs PostgreSQL and PgBouncer"]
    async fn writer_that_stalls_behind_pgbouncer_is_terminated() -> Result<()> {
        let postgres = testbed::Postgres::shared();
        let pgbouncer = testbed::PgBouncer::start(postgres);
        let start_copy = async |writer: &Object| Ok(writer.copy_in::<_, Bytes>("COPY numbers FROM STDIN").await?);
        let sink = run_while_replica_opens(&pgbouncer.build_url(&postgres.create_database()), start_copy).await?;
        assert!(pin!(sink).finish().await.is_err());
        Ok(())
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs PostgreSQL"]
    async fn writer_that_stops_reading_is_terminated() -> Result<()> {
        let sql = "SELECT repeat('x', 1000) FROM generate_series(1, 100000)";
        let rows = run_while_replica_starts(async |writer| Ok(writer.simple_query_raw(sql).await?)).await?;
        assert!(rows.try_collect::<Vec<_>>().await.is_err());
        Ok(())
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs PostgreSQL"]
    async fn writer_with_a_slow_copy_is_not_terminated() -> Result<()> {
        run_while_replica_starts(async |writer| {
            let mut sink = pin!(writer.copy_in("COPY numbers FROM STDIN").await?);
            for _ in 0..LONG_CHECK_COUNT {
                sink.send(Bytes::from("1\n".repeat(40_000))).await?;
                sleep(CHECK_INTERVAL).await;
            }
            assert_eq!(sink.finish().await?, u64::from(LONG_CHECK_COUNT) * 40_000);
            Ok(writer.batch_execute("COMMIT").await?)
        })
        .await
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs PostgreSQL"]
    async fn writer_with_a_long_statement_is_not_terminated() -> Result<()> {
        let sql = format!("SELECT pg_sleep({}); COMMIT", (CHECK_INTERVAL * LONG_CHECK_COUNT).as_secs());
        run_while_replica_starts(async |writer| Ok(writer.batch_execute(&sql).await?)).await
    }
}
