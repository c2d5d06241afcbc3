# Sentences about reports, as `key: [English, Chinese]`.
report.since_out_of_range: ["`since` must be within the last {max_age}, after which the data is purged", "`since` 必须在最近 {max_age}之内，更早的数据已被清理"]
report.unknown_cluster: ["cluster `{name}` not found", "找不到集群 `{name}`"]
report.duration: ["{duration}", "{duration}"]

# The Markdown document.
report.title: ["# Dead letters from {since} to {until}", "# 死信报告：{since} 至 {until}"]
report.letters: ["## Letters", "## 死信"]
report.incidents: ["## Incidents", "## 告警事件"]
report.letter_columns: ["| Group | Dead-lettered | Recovered | Discarded | Handled | Left now |", "| 消费组 | 新增死信 | 已恢复 | 已丢弃 | 外部已处理 | 当前积压 |"]
report.incident_columns:
  - "| Group | Incidents | Acknowledged | Time to acknowledge | Resolved | Time to resolve | Calls | At night |"
  - "| 消费组 | 事件 | 已确认 | 确认用时 | 已解除 | 解除用时 | 电话 | 夜间电话 |"
report.total: ["**All**", "**合计**"]
report.none: ["None.", "无。"]
report.group_in_cluster: ["{group} in {cluster}", "{group}（集群 {cluster}）"]
report.whole_cluster: ["Cluster {cluster}", "集群 {cluster}"]
report.no_cluster: [No cluster, 不属于任何集群]
report.median_and_max: ["{median} / {max}", "{median} / {max}"]
report.incomplete:
  - "A figure with + may be too low: a broker cannot be read, or records are not archived."
  - "带 + 的数字可能偏低：有 Broker 无法读取，或有死信尚未归档。"
report.calls_purged: ["Some deliveries of this period have been purged, so there may have been more calls.", "该时段的部分通知记录已被清理，实际电话数可能更多。"]
report.legend:
  - "Times are the median and the maximum. Night is from 22:00 to 08:00. Drills are not counted."
  - "用时为中位数和最大值。夜间指 22:00 至 08:00。演练不计入。"
