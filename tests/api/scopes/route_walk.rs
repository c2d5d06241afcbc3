//! Sends requests to every operation of the OpenAPI document and every route of the console, as a scoped and redacted
//! caller. Routes, parameters and request bodies are derived, so a new route is covered without a change to this file.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use testbed::ADMIN_TOKEN;
use url::form_urlencoded;

use super::*;
use crate::api::{
    fixture::{format_message_id, on_each_database},
    layering::list_rust_files,
};

/// In lower case. Every text of the other team and of the other cluster contains one.
const OTHER_TEAM_MARKERS: [&str; 3] = ["parcel", "ship_", "overseas"];
/// The other team's names that a request may contain, each with one that does not exist. Responses must not differ.
const TWIN_NAMES: [(&str, &str); 4] = [
    ("SHIP_PARCEL", "NONE_NOSUCH"),
    ("SHIP_PARCEX", "NONE_NOSUCX"),
    ("parcel-key", "nosuch-key"),
    ("overseas", "nowhere0"),
];
const GROUPS: [&str; 4] = ["PAY_CARD", "PAY_WALLET", "SHIP_PARCEL", "SHIP_PARCEX"];
/// The number of letters, which is more than that of the jobs or silences.
const MAX_ID: i64 = 8;
const QUERIES: [&str; 29] = [
    "group=PAY_CARD",
    "group=PAY_WALLET",
    "group=SHIP_PARCEL",
    "group=SHIP_PARCEX",
    "group=*",
    "cluster=overseas",
    "cluster=unknown",
    "search=P",
    "state=all",
    "format=csv",
    "field=cardNo",
    "field=item",
    "contains=order",
    "where=true",
    "key=order-1",
    "key=parcel-key",
    "job=1",
    "q=order-1",
    "q=parcel-key",
    "q=SHIP_PARCEL",
    "part=counts",
    "part=letters",
    "part=live",
    "view=hex",
    "alertname=*&ends_at=1h&reason=work",
    "group=SHIP_PARCEL&ends_at=1h&reason=work",
    "action=discard",
    "action=resend&cluster=default&to=topic",
    "cluster=default&transform_mode=field&set_field=amount&set_value=6&transform_preview=true",
];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Request {
    method: String,
    /// The path, with its placeholders.
    route: String,
    url: String,
    body: String,
}

/// The ids of stored things that a path can name.
struct PathValues {
    ids: BTreeSet<i64>,
    attempts: Vec<Value>,
}

impl PathValues {
    fn expand_route(&self, route: &str) -> Vec<String> {
        let Some((prefix, rest)) = route.split_once('{') else { return vec![route.into()] };
        let (name, suffix) = rest.split_once('}').unwrap();
        let values = match name {
            "cluster" => vec!["default".into(), "overseas".into()],
            "group" => GROUPS.map(String::from).into(),
            "attempt" => Vec::from_iter(self.attempts.iter().map(Value::to_string)),
            _ => Vec::from_iter(self.ids.iter().map(i64::to_string)),
        };
        values.iter().flat_map(|value| self.expand_route(&format!("{prefix}{value}{suffix}"))).collect()
    }
}

/// Builds a value of `schema` with its required properties and those of `overrides`. `variant` selects an enum's value.
fn build_value(document: &Value, schema: &Value, overrides: &Value, variant: usize) -> Value {
    if let Some(reference) = schema["$ref"].as_str() {
        return build_value(document, document.pointer(&reference[1..]).unwrap(), overrides, variant);
    }
    if let Some(values) = schema["enum"].as_array() {
        return values[variant % values.len()].clone();
    }
    match schema["type"].as_str() {
        Some("array") => json!([build_value(document, &schema["items"], overrides, variant)]),
        Some("integer" | "number") => json!(1),
        Some("boolean") => json!(false),
        // A valid name, reason and duration.
        Some("string") => json!("1h"),
        _ if schema["additionalProperties"].is_object() => {
            let labels = ["cluster", "group"].into_iter().filter_map(|name| Some((name, overrides.get(name)?.clone())));
            Value::from_iter(labels.chain([("alertname", json!("Slow"))]))
        }
        _ => Value::from_iter(schema["properties"].as_object().into_iter().flatten().filter_map(|(name, property)| {
            let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
            let required_value = || is_required.then(|| build_value(document, property, overrides, variant));
            Some((name.clone(), overrides.get(name).cloned().or_else(required_value)?))
        })),
    }
}

fn build_bodies(document: &Value, schema: &Value) -> BTreeSet<String> {
    let mut targets = vec![json!({}), json!({"cluster": "default"}), json!({"cluster": "overseas"})];
    targets.extend(GROUPS.map(|group| json!({"cluster": "default", "group": group})));
    let options = [
        json!({"dry_run": true}),
        json!({"dry_run": true, "transform": ".body.amount = .body.cardNo", "tag": "edited"}),
        json!({"broker": "broker-a"}),
    ];
    let mut bodies = BTreeSet::new();
    for (target, option) in targets.iter().flat_map(|target| options.iter().map(move |option| (target, option))) {
        let overrides = Value::from_iter([target, option].into_iter().flat_map(|it| it.as_object().unwrap().clone()));
        bodies.extend((0..3).map(|variant| build_value(document, schema, &overrides, variant).to_string()));
    }
    bodies
}

fn list_api_requests(document: &Value, path_values: &PathValues) -> Vec<Request> {
    let mut requests = Vec::new();
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let (route, method) = (format!("/api/v1{path}"), method.to_uppercase());
            let parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
            let is_declared = |query: &&str| parameters.iter().any(|it| it["name"].as_str() == query.split('=').next());
            let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
            let bodies = if schema.is_null() { [String::new()].into() } else { build_bodies(document, schema) };
            for path in path_values.expand_route(&route) {
                for query in QUERIES.into_iter().filter(is_declared).chain([""]) {
                    let (url, route) = (format!("{path}?{query}"), route.clone());
                    let request = Request { method: method.clone(), route, url, body: String::new() };
                    requests.extend(bodies.iter().map(|body| Request { body: body.clone(), ..request.clone() }));
                }
            }
        }
    }
    requests
}

/// Reads the console's routes from its source. Only the assets have a path that is neither a literal nor a constant.
fn list_console_routes() -> BTreeSet<String> {
    let files = list_rust_files(Path::new("src/web/console")).into_iter().filter(|file| !file.ends_with("assets.rs"));
    let source: String = files.map(|file| fs::read_to_string(file).unwrap()).collect();
    let calls = source.split(".route(").skip(1).map(|call| call.split(',').next().unwrap().trim());
    let resolve_path = |argument: &str| {
        let definition = source.split_once(&format!("const {argument}: &str = ")).map_or(argument, |(_, rest)| rest);
        definition.split('"').nth(1).unwrap_or_else(|| panic!("cannot find the path of `{argument}`")).to_owned()
    };
    calls.map(resolve_path).collect()
}

/// The console's forms have the fields of the API's bodies. A silence has its matchers among them.
fn to_form(json_body: &str) -> Option<String> {
    let Value::Object(mut fields) = serde_json::from_str(json_body).ok()? else { return None };
    if let Some(Value::Object(matchers)) = fields.remove("matchers") {
        fields.extend(matchers);
    }
    let pairs =
        fields.iter().map(|(name, value)| (name, value.as_str().map_or_else(|| value.to_string(), String::from)));
    (!fields.contains_key("dry_run"))
        .then(|| form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
}

fn list_console_requests(api_requests: &[Request], path_values: &PathValues) -> Vec<Request> {
    let mut requests = Vec::new();
    for route in list_console_routes() {
        let same_api_requests = api_requests.iter().filter(|it| it.route.strip_prefix("/api/v1") == Some(&route[..]));
        let forms = BTreeSet::from_iter(same_api_requests.filter_map(|it| to_form(&it.body)).chain([String::new()]));
        for path in path_values.expand_route(&route) {
            let build_request = |method: &str, query: &str, body: &str| Request {
                method: method.into(),
                route: route.clone(),
                url: format!("{path}?{query}"),
                body: body.into(),
            };
            let is_relevant = |query: &&str| match route.rsplit_once('{') {
                Some((_, "group}")) => query.starts_with("part=") || query.starts_with("field="),
                Some(_) => query.starts_with("view="),
                None => !query.contains("ends_at=") || route == "/silences/new",
            };
            requests.extend(QUERIES.into_iter().filter(is_relevant).chain([""]).map(|it| build_request("GET", it, "")));
            requests.extend(forms.iter().map(|form| build_request("POST", "", form)));
        }
    }
    requests
}

/// Returns the status, and the headers and the body with their CSV and base64 decoded.
fn fetch_decoded(caller: Caller<'_>, Request { method, url, body, .. }: &Request) -> (u16, String) {
    let response = caller.build_request(method, url).body(body.clone()).send().unwrap();
    let (status, mut text) = (response.status().as_u16(), format!("{:?}\n", response.headers()));
    let bytes = response.bytes().unwrap();
    if text.contains("text/csv") {
        for record in csv::ReaderBuilder::new().has_headers(false).from_reader(&bytes[..]).records() {
            text.extend(record.unwrap().iter().flat_map(|field| [field, "\n"]));
        }
    } else {
        text += &String::from_utf8_lossy(&bytes);
    }
    thread_local!(static BASE64_REGEX: Regex = Regex::new("[A-Za-z0-9+/]{8,}={0,2}").unwrap());
    let decoded: Vec<_> = BASE64_REGEX
        .with(|regex| regex.find_iter(&text).filter_map(|it| BASE64_STANDARD.decode(it.as_str()).ok()).collect());
    (status, text + &String::from_utf8_lossy(&decoded.join(&b'\n')))
}

/// Returns the markers and the locations of the cards that occur in `text`, each with its surroundings.
fn find_traces(text: &str) -> BTreeMap<&'static str, String> {
    let text = text.to_ascii_lowercase();
    // Redaction keeps the last four digits.
    let needles =
        OTHER_TEAM_MARKERS.map(|it| (it, it)).into_iter().chain(CARDS.map(|(name, card)| (name, &card[..12])));
    let find_excerpt = |(name, needle): (&'static str, &str)| {
        let index = text.find(needle)?;
        Some((
            name,
            text[text.floor_char_boundary(index.saturating_sub(80))..text.floor_char_boundary(index + 60)].into(),
        ))
    };
    needles.filter_map(find_excerpt).collect()
}

/// Sends `request`, and returns its status and what it revealed. A response may repeat a name from its request, exactly
/// as often as it repeats one that does not exist.
fn probe_request(caller: Caller<'_>, request: &Request) -> (u16, Vec<String>) {
    let (status, mut text) = fetch_decoded(caller, request);
    let (mut twin, mut leaks) = (request.clone(), Vec::new());
    let used_names =
        Vec::from_iter(TWIN_NAMES.iter().filter(|(it, _)| request.url.contains(it) || request.body.contains(it)));
    for (name, twin_name) in &used_names {
        (twin.url, twin.body) = (twin.url.replace(name, twin_name), twin.body.replace(name, twin_name));
    }
    if twin != *request {
        let (twin_status, twin_text) = fetch_decoded(caller, &twin);
        for (name, twin_name) in used_names {
            if (status, text.matches(name).count()) != (twin_status, twin_text.matches(twin_name).count()) {
                leaks.push(format!("`{name}` ({status}) can be told from `{twin_name}` ({twin_status})"));
            }
            text = text.replace(name, "");
        }
    }
    leaks.extend(find_traces(&text).into_iter().map(|(name, excerpt)| format!("{name} in {excerpt:?}")));
    (status, leaks)
}

/// Stores incidents, silences, jobs, edits, failure reports and audit entries of each team, and some that span both.
fn populate_server(warden: &ServerProcess) -> PathValues {
    let ids = (1..=MAX_ID).chain(fire_alerts(warden)).collect();
    for (group, reason) in [("PAY_CARD", "own"), ("SHIP_PARCEL", "parcel"), ("{PAY_*,SHIP_*}", "parcel")] {
        warden.post("silences", build_silence(json!({"cluster": "default", "group": group}), reason));
        let filter = json!({"cluster": "default", "group": group});
        warden.post("jobs", json!({"action": "resend", "filter": filter, "reason": reason}));
        warden.build_request("POST", "letters/export").json(&filter).send().unwrap().bytes().unwrap();
    }
    warden.post("silences", build_silence(json!({"cluster": "{default,overseas}", "service": "parcel"}), "parcel"));
    // These match only the caller's letters, and name what the caller must not see.
    let filter = json!({"cluster": "default", "group": "{PAY_CARD,SHIP_NONE}", "contains": get_card("body")});
    let transform = format!(".body.cardNo = \"{}\"", get_card("edit"));
    warden.post("jobs", json!({"action": "resend", "filter": filter, "transform": transform}));
    warden.get_bytes(&format!("letters/export?cluster=default&key={}", get_card("key")));
    warden.post("jobs", json!({"action": "discard", "filter": {"ids": [4, 7]}, "reason": "parcel"}));
    warden.post("recovery/pause", json!({"group": "SHIP_PARCEL", "reason": "parcel"}));
    warden.post("recovery/pause", json!({"cluster": "overseas"}));

    let mut attempts = Vec::new();
    for (id, group, edit, failure) in
        [(2, "PAY_CARD", get_card("edit"), get_card("failure report")), (6, "SHIP_PARCEL", "parcel", "parcel")]
    {
        let (message_id, message) = (format_message_id(id), format!("{failure} was declined"));
        let report = json!({"cluster": "default", "group": group, "message_id": message_id, "exception": "E", "message": message});
        warden.post("failure-reports", json!([report]));
        let body = json!({"cardNo": edit}).to_string();
        let resend = json!({"body": body, "keys": [edit], "properties": {"account": edit}});
        attempts.push(warden.post(&format!("letters/{id}/resend"), resend)["attempt"].take());
    }
    PathValues { ids, attempts }
}

/// Returns everything of the other team that a request could change.
fn read_other_teams_state(warden: &ServerProcess) -> Value {
    let list_states =
        |path: &str, field: &str| extract_field(&warden.get(path)[path.split('?').next().unwrap()], field);
    let silences = list_states("silences", "reason");
    json!([
        list_states("letters?group=SHIP_PARCEL", "state"),
        list_states("letters?cluster=overseas", "state"),
        list_states("groups?group=SHIP_PARCEL", "backlog"),
        list_states("brokers", "broker"),
        silences.as_array().unwrap().iter().filter(|reason| *reason == "parcel").count(),
        [warden.get("jobs/2")["state"], warden.get("jobs/3")["state"]],
        warden.get("recovery")["paused_clusters"],
        warden.get("audit?actor=payments&action=change&group=SHIP_*")["entries"],
    ])
}

on_each_database!(no_route_reveals_another_team_or_a_card_number);

fn no_route_reveals_another_team_or_a_card_number(store: StoreFixture) {
    let warden = &start_shared_server(store);
    let [admin, payments] = [ADMIN_TOKEN, PAYMENTS_TOKEN].map(|token| Caller { warden, token });
    let path_values = populate_server(warden);
    let mut requests = list_api_requests(&warden.get("openapi.json"), &path_values);
    requests.extend(list_console_requests(&requests, &path_values));
    let (reads, writes): (Vec<_>, Vec<_>) = requests.iter().partition(|request| request.method == "GET");

    // The same search finds everything in the admin's responses, through the API and through the console.
    let mut traces_by_route = BTreeMap::<_, BTreeSet<_>>::new();
    for request in reads.iter().filter(|it| TWIN_NAMES.iter().all(|(name, _)| !it.url.contains(name))) {
        let traces = find_traces(&fetch_decoded(admin, request).1);
        traces_by_route.entry(&*request.route).or_default().extend(traces.into_keys());
    }
    for is_api in [true, false] {
        let traces = traces_by_route.iter().filter(|(route, _)| route.starts_with("/api/") == is_api);
        let expected = BTreeSet::from_iter(OTHER_TEAM_MARKERS.into_iter().chain(CARDS.map(|(location, _)| location)));
        assert_eq!(BTreeSet::from_iter(traces.flat_map(|(_, traces)| traces.iter().copied())), expected);
    }
    for route in ["/", "/manual", "/jobs", "/incidents", "/silences", "/audit", "/api/v1/recovery", "/api/v1/diagnosis"]
    {
        assert!(traces_by_route[route].contains("ship_"), "the admin does not see the other team in {route}");
    }
    assert!(traces_by_route["/api/v1/letters/export"].contains("binary body"), "base64 is not decoded");

    let state_before = read_other_teams_state(warden);
    let (mut leaks, mut statuses_by_route) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
    let repeated_reads = reads.iter().filter(|request| request.url.ends_with('?'));
    for request in reads.iter().chain(&writes).chain(repeated_reads) {
        let (status, request_leaks) = probe_request(payments, request);
        statuses_by_route.entry((&*request.method, &*request.route)).or_default().insert(status);
        if let Some(leak) = request_leaks.first() {
            let Request { method, route, url, body } = request;
            leaks.entry((method, route)).or_insert_with(|| format!("{method} {url} {body}: {leak}"));
        }
    }
    assert!(leaks.is_empty(), "{}", Vec::from_iter(leaks.into_values()).join("\n"));
    assert_eq!(read_other_teams_state(warden), state_before);

    // `/language` needs a parameter of its own, and shows nothing.
    statuses_by_route.retain(|(_, route), statuses| *route != "/language" && statuses.iter().all(|it| *it == 400));
    assert!(statuses_by_route.is_empty(), "no request reached the handlers of {statuses_by_route:?}");
}
