//! Populates a store through the library, then starts a server on it whose name server is unreachable.

use std::{path::Path, time::Duration};

use bytes::BufMut;
use dlq_warden::{
    model::{GroupKey, Letter, LetterStatus, QueueCursor, State},
    rocketmq::Record,
    store::{
        Db, Store,
        brokers::{self, KnownBroker},
        groups,
        letters::{self, NewLetter},
        queues::{self, QueueKey},
        samples::{self, Sample},
    },
};
use jiff::Timestamp;
use testbed::{ServerProcess, ServerProcessBuilder, allocate_port, wait_until};

pub const VIEWER_TOKEN: &str = "a-viewers-token-0123456789";
pub const OPERATOR_TOKEN: &str = "an-operators-token-0123456789";
pub const REPORTER_TOKEN: &str = "a-reporters-token-0123456789";
pub const BROKER_NAME: &str = "broker-a";
/// Letter `n` is dead-lettered `n` minutes after this time, which is 08:00 in the server's time zone.
const EPOCH: &str = "2026-03-01T00:00:00Z";

/// A letter to archive. Ids start at 1, in insertion order.
#[derive(Clone)]
pub struct LetterFixture {
    pub group: &'static str,
    pub topic: &'static str,
    pub tag: Option<&'static str>,
    pub keys: String,
    pub body: Vec<u8>,
    pub state: State,
    pub is_corrupt: bool,
}

/// Returns an open letter of `group` with the space-separated `keys`.
pub fn build_letter(group: &'static str, keys: impl Into<String>) -> LetterFixture {
    let (keys, body) = (keys.into(), b"{}".into());
    LetterFixture { group, topic: "orders", tag: Some("paid"), keys, body, state: State::Open, is_corrupt: false }
}

/// Returns `count` letters of `group`, with the keys `k1`, `k2` and so on.
pub fn build_letters(group: &'static str, count: usize) -> Vec<LetterFixture> {
    (1..=count).map(|letter_id| build_letter(group, format!("k{letter_id}"))).collect()
}

/// Returns the producer's message id of letter `letter_id`.
pub fn format_message_id(letter_id: u64) -> String {
    format!("AC1100020001{letter_id:020X}")
}

/// Returns the offset id of the original message of letter `letter_id`.
pub fn format_original_offset_id(letter_id: u64) -> String {
    format!("7F00000100002A9F{:016X}", letter_id * 1000 - 500)
}

impl LetterFixture {
    /// Encodes the record in the broker's commit log format.
    fn encode_record(&self, letter_id: u64) -> Vec<u8> {
        let stored_at = EPOCH.parse::<Timestamp>().unwrap().as_millisecond() + letter_id as i64 * 60_000;
        let (topic, host) = (format!("%DLQ%{}", self.group), [127, 0, 0, 1, 0, 0, 0x2A, 0x9F]);
        let properties = format!(
            "KEYS\x01{}\x02TAGS\x01{}\x02RETRY_TOPIC\x01{}\x02UNIQ_KEY\x01{}\x02ORIGIN_MESSAGE_ID\x01{}\x02",
            self.keys,
            self.tag.unwrap_or_default(),
            self.topic,
            format_message_id(letter_id),
            format_original_offset_id(letter_id)
        );
        let mut record = Vec::new();
        record.put_u32((91 + self.body.len() + topic.len() + properties.len()) as u32);
        record.put_u32(0xDAA3_20A7);
        record.put_u32((crc32fast::hash(&self.body) & 0x7FFF_FFFF) ^ u32::from(self.is_corrupt));
        record.put_u64(0); // Queue id and flag.
        record.put_u64(letter_id);
        record.put_u64(letter_id * 1000);
        record.put_u32(0); // System flags.
        for time in [stored_at - 1000, stored_at] {
            record.put_i64(time);
            record.put_slice(&host);
        }
        record.put_u32(17); // Reconsume times.
        record.put_u64(0); // Transaction offset.
        record.put_u32(self.body.len() as u32);
        record.put_slice(&self.body);
        record.put_u8(topic.len() as u8);
        record.put_slice(topic.as_bytes());
        record.put_u16(properties.len() as u16);
        record.put_slice(properties.as_bytes());
        record
    }

    fn to_new_letter(&self, letter_id: u64, group: GroupKey) -> NewLetter {
        let bytes = bytes::Bytes::from(self.encode_record(letter_id));
        let record = Record::parse(bytes.clone()).unwrap();
        let died_at = record.stored_at;
        let letter = Letter {
            id: 0,
            group,
            broker: BROKER_NAME.into(),
            queue_id: 0,
            queue_offset: letter_id,
            commit_log_offset: record.commit_log_offset,
            stored_at: died_at,
            first_died_at: died_at,
            born_at: Some(record.born_at),
            topic: Some(self.topic.into()),
            tag: self.tag.map(Into::into),
            keys: record.keys().collect(),
            message_id: Some(format_message_id(letter_id)),
            offset_id: Some(record.offset_id()),
            reconsume_times: Some(17),
            record_size: bytes.len() as u64,
            status: LetterStatus {
                state: self.state,
                reason: None,
                resend_count: 0,
                died_at,
                changed_at: Timestamp::now(),
            },
        };
        NewLetter::new(letter, bytes, Some(&format_original_offset_id(letter_id)))
    }
}

/// A store that is populated before its server starts.
pub struct StoreFixture {
    pub builder: ServerProcessBuilder,
    pub database_url: Option<String>,
    letter_count: u64,
}

/// Returns a configuration with one unreachable cluster, followed by `extra_yaml`.
pub fn build_config(extra_yaml: &str) -> String {
    format!(
        "poll_interval: 200ms\ntimezone: Asia/Shanghai\nclusters: [{{name: default, namesrv: '127.0.0.1:{}'}}]\n{extra_yaml}\n",
        allocate_port()
    )
}

impl StoreFixture {
    /// Uses SQLite, or the PostgreSQL database at `database_url`.
    pub fn new(database_url: Option<String>) -> Self {
        let tokens = format!(
            "tokens: {{reader: {{role: viewer, token: {VIEWER_TOKEN}}}, \
             responder: {{role: operator, token: {OPERATOR_TOKEN}}}, \
             app: {{role: reporter, token: {REPORTER_TOKEN}}}}}"
        );
        let store = database_url.as_ref().map(|url| format!("database: '{url}'")).unwrap_or_default();
        let builder = ServerProcess::builder(crate::BINARY, &build_config(&format!("{tokens}\n{store}")));
        Self { builder, database_url, letter_count: 0 }
    }

    /// Archives `fixtures`.
    pub fn with_letters(mut self, fixtures: Vec<LetterFixture>) -> Self {
        let first = self.letter_count + 1;
        self.letter_count += fixtures.len() as u64;
        self.write_store(move |db| {
            let letter = |(fixture, letter_id): (&LetterFixture, _)| {
                Ok(fixture.to_new_letter(letter_id, groups::find_or_insert_group(db, "default", fixture.group)?))
            };
            letters::insert_letters(db, fixtures.iter().zip(first..).map(letter).collect::<anyhow::Result<_>>()?)
        })
    }

    /// Adds `record_count` records to `group` that were counted on the broker and never fetched.
    pub fn with_unarchived(self, group: &'static str, record_count: u64) -> Self {
        self.write_store(move |db| {
            let broker = KnownBroker {
                name: BROKER_NAME.into(),
                address: format!("127.0.0.1:{}", allocate_port()),
                last_polled_at: None,
            };
            brokers::save_broker(db, "default", &broker)?;
            let queue = QueueKey {
                group: groups::find_or_insert_group(db, "default", group)?,
                broker: broker.name,
                queue_id: 0,
            };
            queues::save_cursors(db, &[(&queue, &QueueCursor::new(0..record_count, true))])
        })
    }

    /// Adds backlog samples to `group`, each with its age and its backlog.
    pub fn with_samples(self, group: &'static str, ages_and_backlogs: Vec<(Duration, u64)>) -> Self {
        self.write_store(move |db| {
            let key = groups::find_or_insert_group(db, "default", group)?;
            let to_row = |(age, backlog): (Duration, u64)| {
                let taken_at = Timestamp::now() - age;
                (key, Sample { taken_at, backlog, preexisting_count: 1, arrived_count: 2 * backlog })
            };
            samples::save_samples(db, &ages_and_backlogs.into_iter().map(to_row).collect::<Vec<_>>())
        })
    }

    /// Runs `work` in a write transaction.
    pub fn write_store(self, work: impl FnOnce(&Db) -> anyhow::Result<()> + Send + 'static) -> Self {
        let data_dir = Path::join(self.builder.working_directory(), "dlq-warden-data");
        let write = async { Store::open(&data_dir, self.database_url.as_deref()).await?.write(work).await };
        tokio::runtime::Runtime::new().unwrap().block_on(write).unwrap();
        self
    }

    /// Starts the server, and waits for its first snapshot.
    pub fn start(self) -> ServerProcess {
        let warden = self.builder.start();
        wait_until("the first snapshot", || warden.get("brokers")["blind_clusters"][0].is_object());
        warden
    }
}

/// Starts a server on a SQLite store that holds `fixtures`.
pub fn start_server(fixtures: Vec<LetterFixture>) -> ServerProcess {
    StoreFixture::new(None).with_letters(fixtures).start()
}

/// Generates a SQLite and a PostgreSQL test from a function that takes an empty [`StoreFixture`].
macro_rules! on_each_database {
    ($test:ident) => {
        mod $test {
            #[test]
            fn sqlite() {
                super::$test($crate::api::fixture::StoreFixture::new(None));
            }

            #[test]
            #[ignore = "needs PostgreSQL"]
            fn postgres() {
                super::$test($crate::api::fixture::StoreFixture::new(Some(
                    testbed::Postgres::shared().create_database(),
                )));
            }
        }
    };
}
pub(crate) use on_each_database;
