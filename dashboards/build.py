"""Generates the dashboard JSON files in this directory.

With --check, fails if a file is out of date or does not round-trip through Grafana's SDK.
"""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import common as common_model
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

type Panel = stat.Panel | table.Panel | timeseries.Panel
type ColorsByThreshold = dict[float, str]

DATA_SOURCE = common_model.DataSourceRef(type_val="prometheus", uid="${datasource}")
SERVER_MATCHERS = 'job=~"$job", instance=~"$instance"'
CLUSTER_MATCHERS = f'{SERVER_MATCHERS}, cluster=~"$cluster"'
GROUP_MATCHERS = f'{SERVER_MATCHERS}, cluster="$cluster", group="$group"'
RATE_INTERVAL = "[$__rate_interval]"
GROUP_DASHBOARD_URL = (
    "d/dlq-warden-group?var-cluster=${__data.fields.cluster:percentencode}&var-group=${__data.fields.group:percentencode}"
    "&${datasource:queryparam}&${__url_time_range}"
)


def select_series(name: str, matchers: str) -> str:
    return f"rocketmq_dlq_{name}{{{matchers}}}"


def query_gauge(name: str, matchers: str = CLUSTER_MATCHERS, by: str = "cluster, group") -> str:
    """Returns the maximum across replicas, which report the same values and must not be summed."""
    return f"max by ({by}) ({select_series(name, matchers)})"


def query_rate_per_minute(name: str, matchers: str = CLUSTER_MATCHERS, by: str = "cluster, group") -> str:
    return f"max by ({by}) (rate({select_series(name, matchers)}{RATE_INTERVAL})) * 60"


def set_common_options[P: Panel](panel: P, title: str, description: str, unit: str, span: int) -> P:
    panel.title(title).description(description).unit(unit).span(span).datasource(DATA_SOURCE).no_value("No data")
    return panel


def build_stat_panel(
    title: str, description: str, query: str, colors: ColorsByThreshold, unit: str = "short"
) -> stat.Panel:
    """Uses an instant query, so that missing data is shown as such, without a color, and not as an old value."""
    thresholds = [model.Threshold(color="text"), *(model.Threshold(value, color) for value, color in colors.items())]
    return (
        set_common_options(stat.Panel(), title, description, unit, 4)
        .height(4)
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .graph_mode(common_model.BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds))
    )


def map_boolean_values(panel: stat.Panel, zero_text: str, one_text: str) -> stat.Panel:
    return panel.mappings(
        [model.ValueMap({"0": model.ValueMappingResult(zero_text), "1": model.ValueMappingResult(one_text)})]
    )


def build_time_series_panel(
    title: str, description: str, queries: dict[str, str], unit: str = "short"
) -> timeseries.Panel:
    """`queries` maps each legend to its PromQL expression."""
    panel = set_common_options(timeseries.Panel(), title, description, unit, 12).height(8).axis_soft_min(0)
    for ref_id, (legend, query) in zip("ABCDE", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(ref_id).expr(query).legend_format(legend).range())
    return panel.legend(common.VizLegendOptions().show_legend(True)).tooltip(
        common.VizTooltipOptions().mode(common_model.TooltipDisplayMode.MULTI).sort(common_model.SortOrder.DESCENDING)
    )


def build_top_groups_table(title: str, description: str, query: str, column: str, unit: str = "short") -> table.Panel:
    """Shows the 20 groups with the highest positive value of `query`."""
    target = prometheus.Dataquery().ref_id("A").expr(f"topk(20, {query} > 0)").instant().format(PromQueryFormat.TABLE)
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": column}}
    return (
        set_common_options(table.Panel(), title, description, unit, 8)
        .height(9)
        .with_target(target)
        .with_transformation(model.DataTransformerConfig("organize", options=columns))
        .sort_by([common.TableSortByFieldState().display_name(column).desc(True)])
        .override_by_name(
            "group", [model.DynamicConfigValue("links", [{"title": "Open this group", "url": GROUP_DASHBOARD_URL}])]
        )
    )


def build_label_variable(name: str, series: str, label: str | None = None) -> dashboard.QueryVariable:
    query = f"label_values({series}, {label or name})"
    variable = (
        dashboard.QueryVariable(name).label(name.capitalize()).datasource(DATA_SOURCE).query(query).definition(query)
    )
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(model.VariableSort.ALPHABETICAL_ASC)


def enable_multi_select(variable: dashboard.QueryVariable) -> dashboard.QueryVariable:
    return variable.multi(True).include_all(True).all_value(".+").current(model.VariableOption(True, "All", "$__all"))


def build_dashboard(
    uid: str, title: str, variables: list[dashboard.QueryVariable], console_path: str, panels: list[Panel]
) -> dashboard.Dashboard:
    dashboards_link = (
        dashboard.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags(["dlq-warden"])
    )
    console = dashboard.DashboardLink("Console").type(model.DashboardLinkType.LINK).url("${console:raw}" + console_path)
    builder = (
        dashboard.Dashboard(f"RocketMQ dead letters / {title}")
        .uid(f"dlq-warden-{uid}")
        .tags(["dlq-warden"])
        .readonly()
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .links([dashboards_link.keep_time(True).include_vars(True), console.target_blank(True)])
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(enable_multi_select(build_label_variable("job", "rocketmq_dlq_build_info")))
        .with_variable(
            enable_multi_select(build_label_variable("instance", select_series("build_info", 'job=~"$job"')))
        )
    )
    console_url = build_label_variable("console", select_series("console_info", SERVER_MATCHERS), "url").hide(
        model.VariableHide.HIDE_VARIABLE
    )
    for variable in [*variables, console_url]:
        builder.with_variable(variable)
    for panel_id, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(panel_id))
    return builder


def build_overview_dashboard() -> dashboard.Dashboard:
    backlog, manual, retrying = (query_gauge(f"{name}_messages") for name in ("backlog", "manual", "retrying"))
    age = f"time() - {query_gauge('oldest_message_timestamp_seconds')}"
    clusters = f"min by (cluster) ({select_series('up', CLUSTER_MATCHERS)})"
    brokers = f"min by (cluster, broker) ({select_series('broker_up', CLUSTER_MATCHERS)})"
    # Ranked once, at the end of the range: topk at each step would draw every group that was ever among the ten.
    top_groups = f"topk(10, max by (cluster, group) (max_over_time({select_series('backlog_messages', CLUSTER_MATCHERS)}[1h] @ end())))"
    panels: list[Panel] = [
        map_boolean_values(
            build_stat_panel(
                "Reachability",
                "Whether every broker can be read. If not, the other figures may be too low.",
                f"min({brokers} or {clusters})",
                {0: "red", 1: "green"},
            ),
            "Unreachable",
            "All brokers",
        ),
        # The comparison drops NaN, the backlog of a group whose queue has never been readable.
        build_stat_panel(
            "Backlog",
            "Dead letters that are not recovered, discarded or handled.",
            f"sum({backlog} >= 0)",
            {1: "orange"},
        ),
        build_stat_panel(
            "Groups with a backlog", "Groups with at least one.", f"sum({backlog} > bool 0)", {1: "orange"}
        ),
        build_stat_panel("Manual handling", "Letters that recovery will not resend.", f"sum({manual})", {1: "red"}),
        build_stat_panel(
            "Still retrying",
            "Messages that keep failing and are not dead-lettered yet.",
            f"sum({retrying})",
            {1: "orange"},
        ),
        build_stat_panel(
            "Recovery paused",
            "Groups that are not being resent to.",
            f"sum({query_gauge('recovery_paused')})",
            {1: "red"},
        ),
        build_top_groups_table("Largest backlogs", "The twenty groups with the most letters.", backlog, "Letters"),
        build_top_groups_table(
            "Fastest growing", "Net change a minute.", f"{query_gauge('growth_messages_per_second')} * 60", "A minute"
        ),
        build_top_groups_table("Oldest letters", "How long the oldest letter has waited.", age, "Age", "s"),
        build_time_series_panel(
            "Ten largest backlogs",
            "The groups with the largest backlog in the last hour of the range.",
            {"{{cluster}} / {{group}}": f"{backlog} and {top_groups}"},
        ),
        build_time_series_panel(
            "Dead letters a minute",
            "Messages that reached a dead-letter queue.",
            {"{{cluster}}": f"sum by (cluster) ({query_rate_per_minute('arrived_messages_total')})"},
        ),
        build_time_series_panel(
            "Brokers that can be read",
            "1 while a broker can be read at its master or a slave, and while a cluster can be read at all.",
            {"{{cluster}} / {{broker}}": brokers, "{{cluster}}": clusters},
            "bool_yes_no",
        ),
        build_time_series_panel(
            "Overdue letters",
            "Letters that recovery or handled_by should have processed by now.",
            {"{{cluster}}": f"sum by (cluster) ({query_gauge('overdue_messages')})"},
        ),
    ]
    return build_dashboard(
        "overview",
        "Overview",
        [enable_multi_select(build_label_variable("cluster", select_series("up", SERVER_MATCHERS)))],
        "/",
        panels,
    )


def build_group_dashboard() -> dashboard.Dashboard:
    def query_group_gauge(name: str) -> str:
        return query_gauge(name, GROUP_MATCHERS)

    def query_threshold(matchers: str) -> str:
        return query_gauge("backlog_threshold_messages", matchers, "severity")

    age = f"time() - {query_group_gauge('oldest_message_timestamp_seconds')}"
    defaults = f'{SERVER_MATCHERS}, group=""'
    up_series = " or ".join(
        select_series(name, f'{SERVER_MATCHERS}, cluster="$cluster"') for name in ("broker_up", "up")
    )
    dashed_line_style = [model.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})]
    panels: list[Panel] = [
        map_boolean_values(
            build_stat_panel(
                "Reachability", "Whether all of the cluster can be read.", f"min({up_series})", {0: "red", 1: "green"}
            ),
            "Unreachable",
            "All brokers",
        ),
        build_stat_panel(
            "Backlog",
            "Dead letters that are not recovered, discarded or handled.",
            query_group_gauge("backlog_messages"),
            {1: "orange"},
        ),
        build_stat_panel(
            "Manual handling",
            "Letters that recovery will not resend.",
            query_group_gauge("manual_messages"),
            {1: "red"},
        ),
        build_stat_panel(
            "Expired unread",
            "Letters lost in this range.",
            f"max(increase({select_series('lost_messages_total', GROUP_MATCHERS)}[$__range]))",
            {1: "red"},
        ),
        build_stat_panel(
            "Highest retry",
            "The highest retry count in the recent window.",
            query_group_gauge("retry_max_attempts"),
            {},
        ),
        map_boolean_values(
            build_stat_panel(
                "Recovery",
                "Whether the circuit breaker is open, or recovery is otherwise paused.",
                query_group_gauge("recovery_paused"),
                {0: "green", 1: "red"},
            ),
            "Running",
            "Paused",
        ),
        build_time_series_panel(
            "Backlog and its thresholds",
            "The critical alert also needs the backlog to be growing.",
            {
                "backlog": query_group_gauge("backlog_messages"),
                "{{severity}}": f"({query_threshold(GROUP_MATCHERS)} or {query_threshold(defaults)}) < Inf",
            },
        ).override_by_query("B", dashed_line_style),
        build_time_series_panel(
            "Dead letters a minute",
            "Messages that were dead-lettered, and the net change of the backlog.",
            {
                "dead-lettered": query_rate_per_minute("arrived_messages_total", GROUP_MATCHERS),
                "net": f"{query_group_gauge('growth_messages_per_second')} * 60",
            },
        ),
        build_time_series_panel("Age of the oldest letter", "Empty while there is no backlog.", {"age": age}, "s"),
        build_time_series_panel(
            "Retries",
            "Messages that keep failing, and all that wait on the retry topics.",
            {
                "keep failing": query_group_gauge("retrying_messages"),
                "waiting": query_group_gauge("retry_backlog_messages"),
            },
        ),
        build_time_series_panel(
            "Recovery success",
            "The share of resent letters that were consumed, and whether recovery is paused.",
            {"succeeded": query_group_gauge("recovery_success_ratio"), "paused": query_group_gauge("recovery_paused")},
            "percentunit",
        ).max(1),
        build_time_series_panel(
            "Resends a minute",
            "By outcome.",
            {"{{outcome}}": query_rate_per_minute("recovery_attempts_total", GROUP_MATCHERS, "outcome")},
        ),
        build_time_series_panel(
            "Overdue letters",
            "Letters that recovery or handled_by should have processed by now, by cause.",
            {
                "overdue {{cause}}": f"{query_gauge('overdue_cause_info', GROUP_MATCHERS, 'cluster, group, cause')}"
                f" * on (cluster, group) group_left () {query_group_gauge('overdue_messages')}"
                f" or on (cluster, group) {query_group_gauge('overdue_messages')}"
            },
        ).span(24),
    ]
    variables = [
        build_label_variable("cluster", select_series("up", SERVER_MATCHERS)),
        build_label_variable("group", select_series("backlog_messages", f'{SERVER_MATCHERS}, cluster="$cluster"')),
    ]
    return build_dashboard(
        "group", "Group", variables, "/groups/${cluster:percentencode}/${group:percentencode}", panels
    )


def build_self_monitoring_dashboard() -> dashboard.Dashboard:
    def filter_to_replicas(name: str) -> str:
        return f"{name} and on (job, instance) {select_series('build_info', SERVER_MATCHERS)}"

    last_poll_age = f"time() - {query_gauge('last_success_timestamp_seconds', SERVER_MATCHERS, 'cluster')}"
    archive, outbox = (
        f"max({select_series(name, SERVER_MATCHERS)})" for name in ("archive_bytes", "outbox_notifications")
    )
    notifications = select_series("notifications_total", SERVER_MATCHERS)
    dropped = select_series("notifications_total", f'{SERVER_MATCHERS}, outcome="dropped"')
    reloaded = f"min({select_series('config_last_reload_successful', SERVER_MATCHERS)})"
    store_up = f"min({select_series('store_up', SERVER_MATCHERS)})"
    panels: list[Panel] = [
        map_boolean_values(
            build_stat_panel(
                "Store",
                "Whether every replica can write to it. If not, letters are counted but not archived or resent.",
                store_up,
                {0: "red", 1: "green"},
            ),
            "Unavailable",
            "Writable",
        )
        .span(24)
        .height(3),
        build_stat_panel(
            "Replicas",
            "Processes that can be scraped.",
            f"sum({select_series('build_info', SERVER_MATCHERS)})",
            {1: "green"},
        ),
        build_stat_panel(
            "Last full poll",
            "Since every broker was last read.",
            f"max({last_poll_age})",
            {0: "green", 120: "red"},
            "s",
        ),
        build_stat_panel("Archive", "The size of the archived letters.", archive, {}, "bytes"),
        build_stat_panel("Notifications queued", "Notifications in the outbox.", outbox, {1: "orange"}),
        build_stat_panel(
            "Notifications dropped",
            "Dropped permanently in this range.",
            f"sum(increase({dropped}[$__range]))",
            {1: "red"},
        ),
        map_boolean_values(
            build_stat_panel("Configuration", "Whether the last reload worked.", reloaded, {0: "red", 1: "green"}),
            "Refused",
            "Loaded",
        ),
        build_time_series_panel(
            "Poll duration",
            "One full sweep of offsets.",
            {"{{cluster}}": query_gauge("poll_duration_seconds", SERVER_MATCHERS, "cluster")},
            "s",
        ),
        build_time_series_panel(
            "Time since a full poll", "Rises while any broker cannot be read.", {"{{cluster}}": last_poll_age}, "s"
        ),
        build_time_series_panel(
            "Archive size", "Past archive.max_size, archiving stops.", {"archive": archive}, "bytes"
        ),
        build_time_series_panel(
            "Notifications a minute",
            "By channel and outcome, and those that are queued.",
            {
                "{{channel}} {{outcome}}": f"sum by (channel, outcome) (rate({notifications}{RATE_INTERVAL})) * 60",
                "queued": outbox,
            },
        ),
        build_time_series_panel(
            "Memory",
            "Resident.",
            {"{{instance}}": filter_to_replicas(f"process_resident_memory_bytes{{{SERVER_MATCHERS}}}")},
            "bytes",
        ),
        build_time_series_panel(
            "CPU",
            "Of one core.",
            {
                "{{instance}}": filter_to_replicas(
                    f"rate(process_cpu_seconds_total{{{SERVER_MATCHERS}}}{RATE_INTERVAL})"
                )
            },
            "percentunit",
        ),
    ]
    return build_dashboard("itself", "dlq-warden itself", [], "/", panels)


def encode_dashboard(dashboard_model: model.Dashboard) -> str:
    document = json.loads(JSONEncoder().encode(dashboard_model))
    # The SDK always sets `placement` to the controls menu. Without it, Grafana shows a link above the panels.
    for link in document["links"]:
        del link["placement"]
    return json.dumps(document, sort_keys=True, indent=2) + "\n"


def main() -> None:
    register_default_plugins()
    builders = {
        "overview": build_overview_dashboard(),
        "group": build_group_dashboard(),
        "itself": build_self_monitoring_dashboard(),
    }
    for name, builder in builders.items():
        file, text = Path(__file__).with_name(f"{name}.json"), encode_dashboard(builder.build())
        if "--check" not in sys.argv:
            file.write_text(text)
        elif file.read_text() != text:
            sys.exit(f"{file} is out of date: run {__file__}")
        elif json.loads(encode_dashboard(model.Dashboard.from_json(json.loads(text)))) != json.loads(text):
            sys.exit(f"{file} changes when Grafana's SDK loads it")


if __name__ == "__main__":
    main()
