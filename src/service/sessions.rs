//! The sessions that replicas share.
//!
//! Each replica mirrors the table, and catches up before it answers. During a store outage it answers from the mirror,
//! and keeps its own changes until they can be written.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{sleep, timeout},
};
use tracing::warn;

use super::{Actor, Error, Result};
use crate::{
    model::{AuditEntry, Person, SIGN_IN_ACTION, SignInReason, text},
    retention::EXPIRED_SESSION_TTL,
    runtime::{AppState, FailureTracker},
    store::{
        Db, alerts, audit,
        sessions::{self, SessionRow},
    },
};

const SYNC_INTERVAL: Duration = Duration::from_secs(2);
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// A store that cannot be written may still be readable, so it is tried briefly.
const OUTAGE_STORE_TIMEOUT: Duration = Duration::from_millis(500);

/// This replica's view of the sessions.
pub struct Sessions {
    app: Arc<AppState>,
    created_at: Timestamp,
    mirror: Mutex<Mirror>,
    shared_secret: OnceCell<Vec<u8>>,
}

#[derive(Default)]
struct Mirror {
    rows: HashMap<String, SessionRow>,
    /// The highest stored id that `rows` includes. `None` until the store has been read.
    last_id: Option<i64>,
    /// This replica's changes that are not known to be stored, by key.
    unsaved: HashMap<String, (SessionRow, Option<AuditEntry>)>,
}

impl Mirror {
    /// Reads and writes can finish in any order, so a session that has ended stays ended.
    fn merge_row(&mut self, row: SessionRow) {
        if self.rows.get(&row.key).is_none_or(|known| known.person.is_some()) {
            self.rows.insert(row.key.clone(), row);
        }
    }
}

impl Sessions {
    /// Creates an empty mirror. [`Self::run_synchronization`] must run for as long as it is used.
    pub fn new(app: Arc<AppState>) -> Self {
        Self { app, created_at: Timestamp::now(), mirror: Mutex::default(), shared_secret: OnceCell::new() }
    }

    /// Returns `person` with the grants of the current bindings. Fails if there is none.
    pub fn authorize_person(&self, person: &Person) -> Result<Actor> {
        let grants = self.app.config().auth.list_grants(&person.teams);
        if grants.is_empty() {
            let failure =
                SignInReason::NoBinding.with_cause(text!("sign_in_cause.teams", teams = person.teams.join(", ")));
            return Err(Error::SignIn(failure.with_actor(&person.name)));
        }
        Ok(Actor::new(&person.name, grants))
    }

    /// Starts the session `key` for `person`, whom the provider identifies as `subject`. Fails if no binding matches.
    pub async fn start_session(&self, key: String, person: Person, subject: &str) -> Result<()> {
        let entry = self
            .authorize_person(&person)?
            .build_audit_entry(SIGN_IN_ACTION, text!("audit.sign_in", subject = format!("{subject:?}")));
        let expires_at = Timestamp::now() + *self.app.config().auth.session_ttl;
        self.apply_change(SessionRow { key, expires_at, person: Some(person) }, Some(entry)).await;
        Ok(())
    }

    /// Ends the session `key`, of a person or a token, which would otherwise last until `expires_at`.
    pub async fn end_session(&self, key: String, expires_at: Timestamp) {
        self.apply_change(SessionRow { key, expires_at, person: None }, None).await;
    }

    /// Returns the person and the expiry time of the session `key`, unless it is unknown, ended or expired.
    pub async fn find_person(&self, key: &str) -> Result<Option<(Person, Timestamp)>> {
        self.refresh_unless_in_outage().await?;
        let row = self.mirror.lock().rows.get(key).filter(|row| row.expires_at > Timestamp::now()).cloned();
        Ok(row.and_then(|row| Some((row.person?, row.expires_at))))
    }

    /// Returns whether the token session `key`, which began at `started_at`, may have been ended.
    pub async fn may_have_ended(&self, key: &str, started_at: Timestamp) -> Result<bool> {
        self.refresh_unless_in_outage().await?;
        let mirror = self.mirror.lock();
        let is_unknown = mirror.last_id.is_none() && started_at.as_second() < self.created_at.as_second();
        Ok(is_unknown || mirror.rows.contains_key(key))
    }

    /// Returns a random secret that all replicas share. It also signs acknowledgement links, so derive keys from it.
    pub async fn get_shared_secret(&self) -> Result<Vec<u8>> {
        if let Some(secret) = self.shared_secret.get() {
            return Ok(secret.clone());
        }
        let alert_store = &self.app.alert_store;
        // In memory, the secret may be one that is replaced when the store returns.
        let was_in_memory = alert_store.is_in_memory();
        let secret = match alert_store.read(alerts::find_link_key).await? {
            Some(secret) => secret,
            None => alert_store.write(alerts::get_or_create_link_key).await?,
        };
        if !was_in_memory && !alert_store.is_in_memory() {
            let _ = self.shared_secret.set(secret.clone());
        }
        Ok(secret)
    }

    /// Keeps the mirror current for an outage, retries unsaved changes, and forgets expired sessions. Never returns.
    pub async fn run_synchronization(&self) -> anyhow::Result<()> {
        let mut failure_tracker = FailureTracker::new("synchronizing sessions");
        loop {
            failure_tracker.record(self.save_changes().await.and(self.refresh_mirror().await));
            let cutoff = Timestamp::now() - EXPIRED_SESSION_TTL;
            self.mirror.lock().rows.retain(|_, row| row.expires_at > cutoff);
            sleep(SYNC_INTERVAL).await;
        }
    }

    async fn apply_change(&self, row: SessionRow, entry: Option<AuditEntry>) {
        {
            let mut mirror = self.mirror.lock();
            mirror.merge_row(row.clone());
            mirror.unsaved.insert(row.key.clone(), (row, entry));
        }
        if let Err(error) = self.limit_duration(self.save_changes()).await {
            warn!(
                cause = format!("{error:#}"),
                "a sign-in or sign-out applies only to this replica until it is stored"
            );
        }
    }

    /// Saving a change twice is harmless, so calls may overlap or be cancelled.
    async fn save_changes(&self) -> anyhow::Result<()> {
        let changes: Vec<_> = self.mirror.lock().unsaved.values().cloned().collect();
        if changes.is_empty() {
            return Ok(());
        }
        let save = move |db: &Db| {
            for (row, entry) in &changes {
                if let (true, Some(entry)) = (sessions::save_session(db, row)?, entry) {
                    audit::insert_entry(db, entry)?;
                }
            }
            Ok(changes)
        };
        let saved_changes = self.app.store.write_without_notifying(save).await?;
        let unsaved = &mut self.mirror.lock().unsaved;
        for change in saved_changes {
            if unsaved.get(&change.0.key) == Some(&change) {
                unsaved.remove(&change.0.key);
            }
        }
        Ok(())
    }

    async fn refresh_mirror(&self) -> anyhow::Result<()> {
        let known_id = self.mirror.lock().last_id;
        if known_id.is_some() && !self.app.store.supports_replicas() {
            return Ok(());
        }
        let load = move |db: &Db| {
            let last_id = sessions::get_last_id(db)?;
            // Ids go back when the database is restored.
            let after_id = known_id.filter(|id| *id <= last_id).unwrap_or(0);
            Ok((last_id, sessions::list_sessions_after(db, after_id)?))
        };
        let (last_id, rows) = self.app.store.read(load).await?;
        let mut mirror = self.mirror.lock();
        rows.into_iter().for_each(|row| mirror.merge_row(row));
        mirror.last_id = Some(last_id);
        Ok(())
    }

    /// A store that is merely slow fails the request, since it could still serve letters to an ended session.
    async fn refresh_unless_in_outage(&self) -> Result<()> {
        match self.limit_duration(self.refresh_mirror()).await {
            Err(error) if !self.is_in_outage() => Err(Error::Unavailable(error.context(text!("unavailable.session")))),
            _ => Ok(()),
        }
    }

    fn is_in_outage(&self) -> bool {
        !self.app.store.is_open() || self.app.store_status().failure.is_some()
    }

    async fn limit_duration(&self, operation: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let duration = if self.is_in_outage() { OUTAGE_STORE_TIMEOUT } else { STORE_TIMEOUT };
        timeout(duration, operation).await.map_err(|_| text!("unavailable.store_timeout", timeout = duration))?
    }
}
