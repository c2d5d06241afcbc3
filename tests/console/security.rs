//! Sessions and CSRF protection. These tests need neither a broker nor a browser.

use reqwest::blocking::{RequestBuilder, Response};
use serde_json::json;
use testbed::{ADMIN_TOKEN, ServerProcess, allocate_port, http_client, wait_until_equal};

use crate::console::{BINARY, VIEWER_TOKEN};

const GET_PATHS: [&str; 15] = [
    "/groups/default/G",
    "/search?q=k",
    "/scan-progress",
    "/manual",
    "/letters",
    "/letters/export",
    "/letters/1",
    "/letters/1/body",
    "/letters/1/record",
    "/letters/1/resends/1/body",
    "/jobs",
    "/jobs/1",
    "/incidents",
    "/silences",
    "/audit",
];
const POST_PATHS: [&str; 10] = [
    "/letters/1/resend",
    "/letters/1/edit",
    "/jobs",
    "/jobs/1/cancel",
    "/incidents/1/ack",
    "/silences",
    "/silences/1/remove",
    "/recovery/pause",
    "/recovery/resume",
    "/brokers/retire",
];

fn start_server_without_brokers() -> (ServerProcess, String) {
    let config = format!(
        "clusters: [{{name: default, namesrv: '127.0.0.1:{}'}}]\ntokens: {{reader: {{role: viewer, token: {VIEWER_TOKEN}}}}}\n",
        allocate_port()
    );
    (ServerProcess::start(BINARY, &config), config)
}

fn get_status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

fn get_header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers()[name].to_str().unwrap()
}

/// Signs in with `token`, and returns the session cookie and the session's form token.
fn sign_in(warden: &ServerProcess, token: &str) -> (String, String) {
    let response = http_client().post(warden.url("/sign-in")).form(&[("token", token)]).send().unwrap();
    let cookie = get_header(&response, "set-cookie").split(';').next().unwrap().to_owned();
    let page = http_client().get(warden.url("/")).header("cookie", &cookie).send().unwrap().text().unwrap();
    (cookie, page.split(r#"name="form_token" value=""#).nth(1).unwrap().split('"').next().unwrap().into())
}

#[test]
fn only_the_sign_in_page_is_served_without_a_session() {
    let (warden, _) = start_server_without_brokers();
    let landing = http_client().get(warden.url("/")).send().unwrap();
    assert!(
        get_header(&landing, "content-security-policy")
            .starts_with("default-src 'none'; style-src 'self'; script-src 'self';")
    );
    let landing = landing.error_for_status().unwrap().text().unwrap();
    assert!(landing.contains(r#"name="token""#) && landing.contains("metrics") && !landing.contains("Backlog"));
    for page in GET_PATHS.iter().chain(&["/letters/1/edit", "/jobs/new", "/no-such-page"]) {
        assert_eq!(warden.get_status(page), Some(401), "{page}");
    }
    assert_eq!(get_status(http_client().post(warden.url("/sign-in")).body("x".repeat(20_000))), 413);
    POST_PATHS.iter().for_each(|page| assert_eq!(get_status(http_client().post(warden.url(page))), 401, "{page}"));
}

#[test]
fn post_requires_an_operator_and_the_csrf_token_of_the_session() {
    let (warden, _) = start_server_without_brokers();
    let ((admin, admin_csrf_token), (viewer, viewer_csrf_token)) =
        (sign_in(&warden, ADMIN_TOKEN), sign_in(&warden, VIEWER_TOKEN));
    let post = |page, cookie: &str, form_token: &str| {
        let fields = [("form_token", form_token), ("group", "G"), ("ends_at", "2h"), ("reason", "planned work")];
        http_client().post(warden.url(page)).header("cookie", cookie).form(&fields)
    };
    for page in POST_PATHS {
        assert_eq!(get_status(post(page, &viewer, &viewer_csrf_token)), 403, "{page}");
        assert_eq!(get_status(post(page, &admin, "")), 403, "{page}");
        assert_eq!(get_status(post(page, &admin, &viewer_csrf_token)), 403, "{page}");
        assert_eq!(
            get_status(post(page, &admin, &admin_csrf_token).header("sec-fetch-site", "same-site")),
            403,
            "{page}"
        );
    }
    assert_eq!(get_status(http_client().get(warden.url("groups")).header("cookie", &admin)), 401);
    assert_eq!(warden.get("audit")["entries"], json!([]));
    assert_eq!(get_status(post("/silences", &admin, &admin_csrf_token)), 303);
    assert_eq!(warden.get("silences")["silences"][0]["matchers"], json!({"group": "G"}));
}

#[test]
fn session_survives_a_restart_but_not_token_revocation() {
    let (mut warden, config) = start_server_without_brokers();
    let (cookie, _) = sign_in(&warden, VIEWER_TOKEN);
    warden.restart();
    let get_status_with_cookie =
        |cookie: &str| get_status(http_client().get(warden.url("/jobs")).header("cookie", cookie));
    assert_eq!((get_status_with_cookie(&cookie), get_status_with_cookie(&cookie.replacen('=', "=9", 1))), (200, 401));
    assert!(!cookie.contains(VIEWER_TOKEN));
    warden.write_config(&config.replace(VIEWER_TOKEN, "its-successor-0123456789"));
    warden.reload();
    wait_until_equal("the old session", 401, || get_status_with_cookie(&cookie));
}

#[test]
fn sign_in_redirects_within_the_origin_and_sets_an_http_only_cookie() {
    let (warden, _) = start_server_without_brokers();
    for back in ["//elsewhere.invalid", "https://elsewhere.invalid", "\\\\elsewhere.invalid", "a\r\nb"] {
        let request = http_client().post(warden.url("/sign-in")).header("origin", "https://dlq.invalid");
        let response = request.form(&[("token", ADMIN_TOKEN), ("back", back)]).send().unwrap();
        assert_eq!(
            response.url().join(get_header(&response, "location")).unwrap().origin(),
            response.url().origin(),
            "{back}"
        );
        assert!(get_header(&response, "set-cookie").ends_with("HttpOnly; SameSite=Lax; Secure; Max-Age=604800"));
    }
}

#[test]
fn sign_out_and_the_language_link_set_cookies_without_a_path() {
    let (warden, _) = start_server_without_brokers();
    let (cookie, form_token) = sign_in(&warden, VIEWER_TOKEN);
    let request = http_client().post(warden.url("/sign-out")).header("cookie", &cookie);
    let response = request.form(&[("form_token", form_token)]).send().unwrap();
    let (cookie_name, _) = cookie.split_once('=').unwrap();
    assert!(get_header(&response, "set-cookie").starts_with(&format!("{cookie_name}=; Max-Age=0")));

    let response = http_client().get(warden.url("/language?to=zh")).send().unwrap();
    assert_eq!(get_header(&response, "set-cookie"), "dlq_warden_language=zh; SameSite=Lax; Max-Age=31536000");
}

/// Over plain HTTP a browser sends `Origin` but no `Sec-Fetch-Site`, and the proxy replaces `Host` with the server's
/// address. A CSRF check that compares `Origin` with `Host` would reject these requests.
#[test]
fn forms_work_behind_a_plain_http_proxy_that_rewrites_host() {
    let (warden, _) = start_server_without_brokers();
    let post = |path| http_client().post(warden.url(path)).header("origin", "http://dlq.invalid");
    let response = post("/sign-in").form(&[("token", ADMIN_TOKEN)]).send().unwrap();
    assert_eq!(response.status(), 303);
    assert!(!get_header(&response, "set-cookie").contains("Secure"));

    let (cookie, form_token) = sign_in(&warden, ADMIN_TOKEN);
    let add_silence = |form_token: &str| {
        let fields = [("form_token", form_token), ("group", "G"), ("ends_at", "2h"), ("reason", "planned work")];
        get_status(post("/silences").header("cookie", &cookie).form(&fields))
    };
    assert_eq!([add_silence(""), add_silence(&form_token)], [403, 303]);
}
