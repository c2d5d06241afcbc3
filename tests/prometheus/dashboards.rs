//! Reimplements the rules of Grafana's dashboard-linter, and extracts the dashboards' queries for the end-to-end test.

use serde_json::{Value, json};

use crate::prometheus::read_repository_file;

const UNITS: [&str; 5] = ["short", "s", "bytes", "percentunit", "bool_yes_no"];

fn load_dashboards() -> [Value; 3] {
    ["overview", "group", "itself"]
        .map(|name| serde_json::from_str(&read_repository_file(&format!("dashboards/{name}.json"))).unwrap())
}

fn iter_array(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn load_panels() -> Vec<Value> {
    load_dashboards().iter().flat_map(|dashboard| iter_array(&dashboard["panels"]).cloned()).collect()
}

fn list_expressions(panel: &Value) -> impl Iterator<Item = &str> {
    iter_array(&panel["targets"]).map(|target| target["expr"].as_str().unwrap())
}

fn substitute_variables(expression: &str, group: &str) -> String {
    let values = [
        ("$job", ".+"),
        ("$instance", ".+"),
        ("$cluster", "default"),
        ("$group", group),
        ("$__rate_interval", "1m"),
        ("$__range", "6h"),
    ];
    values.iter().fold(expression.into(), |filled, (variable, value)| filled.replace(variable, value))
}

/// Returns the query of every panel and variable, with the variables substituted for `group`.
pub fn list_all_queries(group: &str) -> Vec<String> {
    let (dashboards, panels) = (load_dashboards(), load_panels());
    let variables = dashboards.iter().flat_map(|dashboard| iter_array(&dashboard["templating"]["list"]));
    let variable_queries = variables.filter(|variable| variable["type"] == "query").map(|variable| {
        let arguments =
            variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap().trim_end_matches(')');
        let (series, label) = arguments.rsplit_once(", ").unwrap();
        substitute_variables(&format!("{series} unless on ({label}) vector(1)"), group)
    });
    panels
        .iter()
        .flat_map(list_expressions)
        .map(|expression| substitute_variables(expression, group))
        .chain(variable_queries)
        .collect()
}

/// Returns the queries of the stat panels that show a current value, not a total over the time range.
pub fn list_instant_stat_queries(group: &str) -> Vec<String> {
    let panels = load_panels();
    let stat_expressions = panels.iter().filter(|panel| panel["type"] == "stat").flat_map(list_expressions);
    stat_expressions
        .filter(|expression| !expression.contains("$__range"))
        .map(|expression| substitute_variables(expression, group))
        .collect()
}

#[test]
fn each_dashboard_has_the_standard_variables_and_links() {
    for dashboard in load_dashboards() {
        assert_eq!(dashboard["editable"], false);
        let variables: Vec<_> = iter_array(&dashboard["templating"]["list"]).collect();
        let has_fields = |variable: &Value, fields: Value| {
            fields.as_object().unwrap().iter().all(|(key, value)| variable[key] == *value)
        };
        assert!(has_fields(
            variables[0],
            json!({"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"})
        ));
        for (variable, (name, label)) in variables[1..].iter().zip([("job", "Job"), ("instance", "Instance")]) {
            assert!(
                has_fields(variable, json!({"name": name, "label": label, "multi": true, "allValue": ".+"})),
                "{variable}"
            );
        }
        for variable in &variables[1..] {
            assert!(variable["refresh"] == 2 && variable["datasource"]["uid"] == "${datasource}", "{variable}");
        }
        assert_eq!(dashboard["links"][0]["tags"], dashboard["tags"]);
        assert!(dashboard["links"][1]["url"].as_str().unwrap().starts_with("${console:raw}/"));
    }
}

#[test]
fn each_panel_has_a_description_and_a_no_data_value() {
    for panel in load_panels() {
        let (title, field) = (&panel["title"], &panel["fieldConfig"]["defaults"]);
        assert!([title, &panel["description"]].iter().all(|text| text.as_str().is_some_and(|text| !text.is_empty())));
        assert!(UNITS.iter().any(|unit| field["unit"] == *unit), "{title}");
        assert!(panel["datasource"]["uid"] == "${datasource}" && list_expressions(&panel).count() > 0, "{title}");
        assert_eq!(field["noValue"], "No data", "{title}");
        assert!(panel["type"] != "stat" || field["thresholds"]["steps"][0]["color"] == "text", "{title}");
    }
}

#[test]
fn each_query_filters_by_the_variables_and_takes_the_rate_of_counters() {
    for expression in load_panels().iter().flat_map(list_expressions) {
        let selector_count = expression.matches("rocketmq_dlq_").count() + expression.matches("process_").count();
        assert_eq!(
            expression.matches(r#"{job=~"$job", instance=~"$instance""#).count(),
            selector_count,
            "{expression}"
        );
        let rate_count = expression.matches("rate(").count();
        assert_eq!(
            expression.matches("_total{").count(),
            rate_count + expression.matches("increase(").count(),
            "{expression}"
        );
        assert_eq!(expression.matches("[$__rate_interval]").count(), rate_count, "{expression}");
        let is_bounded =
            ["topk(", "$group"].iter().any(|limit| expression.contains(limit)) || expression.starts_with("sum");
        assert!(is_bounded || !expression.contains("group)"), "query returns one series per group: {expression}");
    }
}
