//! Slow clients, letters with many keys, edits and resends take bounded memory and storage.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use dlq_warden::{
    model::{Edit, MessageLocation, ParsedFilter, QueueAddress, Resend, ResendEvent, ResendId, Route, SendError, Text},
    store::{Db, edits, groups, letters, resends},
};
use jiff::Timestamp;
use testbed::{ADMIN_TOKEN, DEFAULT_TIMEOUT, ServerProcess, wait_until};

use crate::api::fixture::{LetterFixture, StoreFixture, build_letter, on_each_database, start_server};

on_each_database!(each_of_many_keys_is_found_and_counted);
on_each_database!(edits_count_towards_the_archive_size);
on_each_database!(resends_count_towards_the_archive_size);

/// Requests `path`, and stops reading after the start of the response.
fn start_stalled_request(server: &ServerProcess, path: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.address()).unwrap();
    socket.set_read_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
    let headers = format!("Host: localhost\r\nConnection: close\r\nAuthorization: Bearer {ADMIN_TOKEN}");
    socket.write_all(format!("GET {path} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
    let mut status_line = [0; 12];
    socket.read_exact(&mut status_line).unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 200");
    socket
}

#[test]
fn stalled_downloads_are_closed_above_the_budget() {
    // Larger than the socket buffers.
    const BODY_BYTES: usize = 16 << 20;
    let server = start_server(vec![LetterFixture { body: vec![b'x'; BODY_BYTES], ..build_letter("orders", "k") }]);
    // Responses that have been read are no longer charged.
    for _ in 0..5 {
        assert_eq!(server.get_bytes("letters/1/body").len(), BODY_BYTES);
    }

    let sockets = Vec::from_iter((0..8).map(|_| start_stalled_request(&server, "/api/v1/letters/1/body")));
    assert_eq!(server.get_bytes("letters/1/body").len(), BODY_BYTES);
    let is_complete = |mut socket: &TcpStream| socket.read_to_end(&mut Vec::new()).is_ok_and(|size| size > BODY_BYTES);
    let complete_count = sockets.iter().filter(|socket| is_complete(socket)).count();
    assert!(complete_count <= 3, "{complete_count} stalled responses were kept");
}

#[test]
fn stalled_scrapes_are_closed_above_the_budget() {
    // Long names make the scrape larger than the socket buffers.
    let group_names = Vec::from_iter((0..3000).map(|index| &*format!("{index:g>250}").leak()));
    let server = start_server(Vec::from_iter(group_names.iter().map(|group| build_letter(group, "k"))));
    server.wait_for_backlog(group_names[2999], 1);

    let sockets = Vec::from_iter((0..40).map(|_| start_stalled_request(&server, "/metrics")));
    assert_eq!(server.get_metric("rocketmq_dlq_backlog_messages", &[]), Some(3000.0));
    let is_complete = |mut socket: &TcpStream| {
        let mut response = Vec::new();
        socket.read_to_end(&mut response).is_ok() && response.ends_with(b"\r\n0\r\n\r\n")
    };
    assert_eq!([&sockets[0], &sockets[39]].map(is_complete), [false, true]);
}

#[test]
fn list_across_many_groups_loads_its_counts_separately() {
    let server = start_server(Vec::from_iter((0..501).map(|index| build_letter(format!("group-{index}").leak(), "k"))));
    server.wait_for_backlog("group-500", 1);
    let get_page = |path| String::from_utf8(server.get_bytes(path)).unwrap();
    let has_counts = |path| get_page(path).contains("501 letters");
    assert!(get_page("/letters").contains("part=counts"));
    assert!(get_page("/letters?part=counts").contains(r#"id="value-counts" data-live"#));
    assert_eq!(["/letters", "/letters?part=counts", "/letters?part=live"].map(has_counts), [false, true, true]);
}

#[test]
fn stalled_exports_do_not_block_another() {
    // Control characters take more space as JSON, so few letters fill the socket buffers.
    let large_letter = LetterFixture { keys: "\x03".repeat(30_000), ..build_letter("orders", "") };
    let server = start_server([vec![large_letter; 40], vec![build_letter("payments", "k")]].concat());
    let _sockets =
        Vec::from_iter((0..5).map(|_| start_stalled_request(&server, "/api/v1/letters/export?group=orders")));
    let export = String::from_utf8(server.get_bytes("letters/export?group=payments")).unwrap();
    assert_eq!(export.lines().count(), 1);
}

#[test]
fn stalled_uploads_are_closed_above_the_budget() {
    const MAX_STALLED_COUNT: usize = 6;
    let server = start_server(vec![build_letter("orders", "k")]);
    let mut body = br#"{"action": "discard", "filter": {"group": "orders"}, "dry_run": true}"#.to_vec();
    body.resize(8 << 20, b' ');
    let start_stalled_upload = |_| {
        let mut socket = TcpStream::connect(server.address()).unwrap();
        socket.set_write_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
        let headers =
            format!("Host: localhost\r\nAuthorization: Bearer {ADMIN_TOKEN}\r\nContent-Length: {}", body.len());
        socket.write_all(format!("POST /api/v1/jobs HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
        socket.write_all(&body[..body.len() - 1]).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    };
    let sockets = Vec::from_iter((0..MAX_STALLED_COUNT + 2).map(start_stalled_upload));
    // A request that has timed out gets a response first.
    let is_closed = |socket: &&TcpStream| match socket.peek(&mut [0]) {
        Ok(byte_count) => byte_count == 0,
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    };
    wait_until("two connections to be closed", || sockets.iter().filter(is_closed).count() == 2);
    assert_eq!(server.build_request("POST", "jobs").body(body).send().unwrap().status(), 200);
}

fn find_by_key(db: &Db, key: &str) -> anyhow::Result<Vec<i64>> {
    letters::list_letter_ids(db, &ParsedFilter { key: Some(key.into()), ..ParsedFilter::default() }, i64::MAX, 1000)
}

fn each_of_many_keys_is_found_and_counted(mut store: StoreFixture) {
    const KEY_COUNT: usize = 300;
    // The repeated key fills blocks within each letter and across batches.
    let build_keys = |id| String::from_iter((0..KEY_COUNT).map(|index| format!("{id}-{index} same ")));
    for first_id in [1, 4] {
        store = store.with_letters((first_id..first_id + 3).map(|id| build_letter("orders", build_keys(id))).collect());
    }
    store.with_letters(vec![build_letter("orders", "same")]).write_store(|db| {
        let archived = letters::get_letters(db, &Vec::from_iter(1..=7))?;
        let record_bytes: u64 = archived.iter().map(|letter| letter.record_size).sum();
        assert!(groups::get_total_archive_bytes(db)? > record_bytes + 6 * 2 * 10 * KEY_COUNT as u64);
        assert_eq!(find_by_key(db, "same")?, [7, 6, 5, 4, 3, 2, 1]);

        letters::delete_letters(db, &letters::get_letters(db, &[2, 6])?)?;
        assert_eq!(find_by_key(db, "same")?, [7, 5, 4, 3, 1]);
        for index in 0..KEY_COUNT {
            assert_eq!(find_by_key(db, &format!("3-{index}"))?, [3]);
        }
        assert_eq!(find_by_key(db, "same 4-0")?, [4]);

        letters::delete_letters(db, &letters::get_letters(db, &[1, 3, 4, 5, 7])?)?;
        assert_eq!(groups::get_total_archive_bytes(db)?, 0);
        Ok(())
    });
}

fn edits_count_towards_the_archive_size(store: StoreFixture) {
    store.with_letters(vec![build_letter("orders", "k"); 2]).write_store(|db| {
        let initial_bytes = groups::get_total_archive_bytes(db)?;
        let keys = Some(Vec::from_iter((0..20).map(|index| format!("new-{index}"))));
        let edit = Edit { body: Some(vec![0; 100_000].into()), keys, ..Edit::default() };
        let ids = [(1, 1), (1, 2), (2, 1)].map(|(letter_id, attempt)| ResendId { letter_id, attempt });
        edits::save_edits(db, &ids.map(|id| (id, &edit)))?;
        let total_bytes = groups::get_total_archive_bytes(db)?;
        assert!((300_000..305_000).contains(&(total_bytes - initial_bytes)), "{total_bytes}");
        assert_eq!(find_by_key(db, "new-19")?, [2, 1]);

        assert_eq!(letters::delete_letters(db, &letters::get_letters(db, &[1, 2])?)?, total_bytes);
        assert_eq!(groups::get_total_archive_bytes(db)?, 0);
        Ok(())
    });
}

fn resends_count_towards_the_archive_size(store: StoreFixture) {
    store.with_letters(vec![build_letter("orders", "k"); 2]).write_store(|db| {
        let (initial_bytes, now) = (groups::get_total_archive_bytes(db)?, Timestamp::now());
        let get_added_bytes = || groups::get_total_archive_bytes(db).map(|bytes| bytes - initial_bytes);
        let build_resend = |letter: &_| Some(Resend { actor: Some("admin".into()), ..Resend::for_letter(letter, now) });
        let id = resends::begin_resends(db, &[1, 2], now, build_resend)?[0].id;
        assert_eq!(get_added_bytes()?, 400);

        let queue = QueueAddress { broker: "a".into(), topic: "t".into(), queue_id: 0 };
        let dispatched =
            ResendEvent::Dispatched(Route::Retry, MessageLocation { queue, offset: 0, reconsume_times: 0 });
        let refused = ResendEvent::Refused(SendError::Transient, Text::verbatim("忙".repeat(100)));
        resends::apply_events(db, &[(id, dispatched.clone()), (id, refused)], now)?;
        assert!(get_added_bytes()? >= 700);
        resends::apply_events(db, &[(id, dispatched), (id, ResendEvent::Stored(0))], now)?;
        assert_eq!(get_added_bytes()?, 400);
        resends::apply_events(db, &[(id, ResendEvent::Failed(now))], now)?;
        assert!(get_added_bytes()? > 400);

        letters::delete_letters(db, &letters::get_letters(db, &[1, 2])?)?;
        assert_eq!(groups::get_total_archive_bytes(db)?, 0);
        Ok(())
    });
}
