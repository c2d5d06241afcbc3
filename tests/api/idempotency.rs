//! A console form that is submitted several times runs once.

use std::{io::Write, net::TcpStream, thread};

use serde_json::json;
use testbed::{ADMIN_TOKEN, Postgres, ServerProcess, http_client, wait_until, wait_until_equal};

use crate::api::fixture::{StoreFixture, build_config, build_letters, on_each_database, start_server};

const SILENCE_FIELDS: &str = "group=G&ends_at=2h&reason=work";

/// A page of a console session, whose forms all have one `form_token`.
struct Page {
    cookie: String,
    form_token: String,
}

impl Page {
    fn load(warden: &ServerProcess) -> Self {
        let response = http_client().post(warden.url("/sign-in")).form(&[("token", ADMIN_TOKEN)]).send().unwrap();
        let cookie = response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().into();
        Self { cookie, form_token: String::new() }.reload(warden)
    }

    fn reload(&self, warden: &ServerProcess) -> Self {
        let html = http_client().get(warden.url("/")).header("cookie", &self.cookie).send().unwrap().text().unwrap();
        let form_token = html.split(r#"name="form_token" value=""#).nth(1).unwrap().split('"').next().unwrap().into();
        Self { cookie: self.cookie.clone(), form_token }
    }

    /// Returns the status and the location of the response.
    fn submit_form(&self, warden: &ServerProcess, path: &str, fields: &str) -> (u16, String) {
        let request = http_client().post(warden.url(path)).header("cookie", &self.cookie);
        let response = request.body(format!("form_token={}&{fields}", self.form_token)).send().unwrap();
        let location = response.headers().get("location").map(|value| value.to_str().unwrap().into());
        (response.status().as_u16(), location.unwrap_or_default())
    }

    /// Submits a form to each of `servers` at once, and then once more. All must redirect to one location.
    fn submit_repeatedly(&self, servers: [&ServerProcess; 2], path: &str, fields: &str) {
        let [first, second] = thread::scope(|scope| {
            servers
                .map(|warden| scope.spawn(move || self.submit_form(warden, path, fields)))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(first.0, 303, "{path}");
        assert_eq!([&second, &self.submit_form(servers[0], path, fields)], [&first; 2], "{path}");
    }
}

fn count_silences(warden: &ServerProcess) -> usize {
    warden.get("silences")["silences"].as_array().unwrap().len()
}

on_each_database!(repeated_submission_gets_the_result_of_the_first);
fn repeated_submission_gets_the_result_of_the_first(fixture: StoreFixture) {
    let warden = fixture.with_letters(build_letters("G", 2)).start();
    let page = Page::load(&warden);
    for (path, fields) in [
        ("/silences", SILENCE_FIELDS),
        ("/silences/1/remove", ""),
        ("/jobs", r#"action=discard&filter={"ids":[1]}&reason=test"#),
        ("/letters/2/resend", ""),
    ] {
        page.submit_repeatedly([&warden; 2], path, fields);
    }
    let entries = warden.get("audit?action=change")["entries"].take();
    let actions = Vec::from_iter(entries.as_array().unwrap().iter().map(|entry| &entry["action"]));
    assert_eq!(json!(actions), json!(["resend", "discard", "unsilence", "silence"]));
}

#[test]
fn only_an_equal_submission_that_succeeded_is_a_duplicate() {
    let mut warden = start_server(build_letters("G", 1));
    let page = Page::load(&warden);
    assert_eq!(page.submit_form(&warden, "/silences/1/remove", "").0, 404);
    page.submit_form(&warden, "/silences", SILENCE_FIELDS);
    page.submit_form(&warden, "/silences", &SILENCE_FIELDS.replace("2h", "3h"));
    page.reload(&warden).submit_form(&warden, "/silences", SILENCE_FIELDS);
    assert_eq!(count_silences(&warden), 3);

    warden.restart();
    page.submit_form(&warden, "/silences", SILENCE_FIELDS);
    assert_eq!(page.submit_form(&warden, "/silences/1/remove", "").0, 303);
    assert_eq!(count_silences(&warden), 2);
}

#[test]
fn form_runs_again_after_its_effect_was_reversed() {
    let warden = start_server(build_letters("G", 1));
    wait_until("an incident", || warden.get("incidents")["incidents"][0].is_object());
    let page = Page::load(&warden);
    for _ in 0..2 {
        page.submit_repeatedly([&warden; 2], "/incidents/1/ack", "");
        page.submit_repeatedly([&warden; 2], "/incidents/1/unack", "");
        page.submit_repeatedly([&warden; 2], "/recovery/pause", "group=G");
        page.submit_repeatedly([&warden; 2], "/recovery/resume", "group=G");
    }
    for action in ["acknowledge", "unacknowledge", "pause", "resume"] {
        assert_eq!(warden.get(&format!("audit?action={action}"))["entries"].as_array().unwrap().len(), 2, "{action}");
    }
}

#[test]
fn second_tap_succeeds_after_the_browser_has_closed_the_first_connection() {
    let warden = start_server(build_letters("G", 1));
    let page = Page::load(&warden);
    for (path, fields) in [("/silences", SILENCE_FIELDS), ("/jobs", "action=discard&filter={}&reason=test")] {
        let (body, address) = (format!("form_token={}&{fields}", page.form_token), warden.address());
        let headers = format!("Host: {address}\r\nCookie: {}\r\nContent-Length: {}", page.cookie, body.len());
        let request = format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}");
        TcpStream::connect(address).unwrap().write_all(request.as_bytes()).unwrap();
        assert_eq!(page.submit_form(&warden, path, fields).0, 303, "{path}");
    }
    assert_eq!((count_silences(&warden), warden.get("jobs")["jobs"].as_array().unwrap().len()), (1, 1));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn submission_to_two_replicas_runs_once() {
    let config = build_config(&format!("database: '{}'", Postgres::shared().create_database()));
    let [first, second] = [(); 2].map(|()| ServerProcess::start(crate::BINARY, &config));
    Page::load(&first).submit_repeatedly([&first, &second], "/silences", SILENCE_FIELDS);
    wait_until_equal("silences", 1, || count_silences(&second));
}
