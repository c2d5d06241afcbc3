# The built-in English templates. A channel's `templates` override them key by key.
# The text of each built-in alert is included from its file in src/alerts/definitions/.
title: >-
  RocketMQ {% if not firing %}resolved{% elif critical %}CRITICAL{% else %}warning{% endif %}:
  {% if summary %}{{ summary }}{% if group and group not in summary %} ({{ group }}){% endif %}
  {% elif alertname is built_in_alert %}{% include alertname ~ ("/firing_title" if firing else "/resolved_title") %}
  {% elif alertname == "DLQWardenTest" %}this is a test from dlq-warden, and nothing is wrong
  {% elif drill %}only a test of who is reached for {{ group }}, and nothing is wrong
  {% else %}{{ alertname }}{% if group %} in {{ group }}{% endif %}{% endif %}

details: |
  {% if drill and firing %}{{ annotations.started_by }} started this drill. Please acknowledge it, so that it is known to have reached you.{% endif %}
  {% if description %}{{ description }}{% endif %}
  {% if backlog is not none %}Backlog: {{ backlog | number }}
    {%- if firing and growth_per_minute %}, {% if growth_per_minute > 0 %}rising{% else %}falling{% endif %} by {{ growth_per_minute | abs | number }} a minute{% endif %}
    {%- if firing and oldest_seconds %}; the oldest was dead-lettered {{ oldest_seconds | duration }} ago{% endif %}
  {% endif %}
  {% if firing %}
    {% if retrying %}Still being retried: {{ retrying | number }}{% if max_attempts %}, up to retry {{ max_attempts }}{% endif %}. Fix the consumer before they are dead-lettered.{% endif %}
    {% if manual %}Awaiting manual handling: {{ manual | number }}{% endif %}
    {% if success_ratio is not none %}Resends that succeeded: {{ (success_ratio * 100) | number }}%{% if resends %} of {{ resends | number }}{% endif %}{% endif %}
    {% if paused == "breaker" %}Too many resends failed. Fix the consumer, then resume recovery{% if resume_command %}: {{ resume_command }}{% else %}.{% endif %}{% endif %}
    {% if paused == "refused" %}The broker refuses resends. Recovery resumes automatically once it accepts them.{% endif %}
    {% if alertname is built_in_alert %}{% include alertname ~ "/details" %}{% endif %}
    {% if exception %}Most frequent exception: {{ exception }} ({{ (exception_ratio * 100) | number }}% of the latest letters){% endif %}
    {% if topics %}Topics: {% for topic, letters in topics %}{{ topic }} ({{ letters | number }}){% if not loop.last %}, {% endif %}{% endfor %}{% endif %}
    {% if keys %}Keys: {% for key in keys %}{{ key }}{% if not loop.last %}, {% endif %}{% endfor %}{% endif %}
  {% endif %}
  Incident {{ incident }}{% if cluster %} on cluster {{ cluster }}{% endif %}, {% if firing %}since {{ started }}{% else %}lasted {{ lasted_seconds | duration }}{% endif %}
  {% if recipients and firing %}For: {% for name in recipients %}{{ name }}{% if not loop.last %}, {% endif %}{% endfor %}{% endif %}
  {% if instead_of %}Sent here because channel {{ instead_of }} could not deliver it.{% endif %}
  {% if look_command %}Inspect: {{ look_command }}{% endif %}
  {% if diagnose_command %}Diagnose: {{ diagnose_command }}{% endif %}
  {% if ack_command %}Acknowledge: {{ ack_command }}{% endif %}

digest_title: >-
  RocketMQ: {{ count | number }} incidents (
  {%- if criticals %}{{ criticals | number }} CRITICAL{% if warnings or resolved %}, {% endif %}{% endif %}
  {%- if warnings %}{{ warnings | number }} at warning{% if resolved %}, {% endif %}{% endif %}
  {%- if resolved %}{{ resolved | number }} resolved{% endif %})

digest_line: "{{ title }} (incident {{ incident }}{% if cluster and cluster != 'default' %}, {{ cluster }}{% endif %})"

digest_end: |
  {% if following %}{{ following | number }} more will follow.{% endif %}
  {% if left_out %}{{ left_out | number }} more left out{% if criticals %}, {{ criticals | number }} of them CRITICAL{% endif %}.{% endif %}
  {% if list_command %}See them all: {{ list_command }}{% endif %}

speech: >-
  {{ title }}. {% if count == 2 %}There is 1 more incident.{% elif count > 2 %}There are {{ count - 1 }} more incidents.{% endif %}
  Please acknowledge incident {{ incident }}.

report_title: "RocketMQ weekly report: {{ since }} to {{ until }}"

report: |
  Letters: {{ totals.died | number }} dead-lettered, {{ totals.recovered | number }} recovered, {{ totals.discarded | number }} discarded,
    {%- if totals.handled %} {{ totals.handled | number }} handled,{% endif %} {{ totals.left | number }} left
  {% if totals.incomplete %}These counts may be too low: a broker cannot be read, or records are not archived.{% endif %}
  Incidents: {{ totals.incidents | number }}
  {% for name, times in [["acknowledge", totals.time_to_acknowledge], ["resolve", totals.time_to_resolve]] if times %}
    Time to {{ name | safe }}: median {{ times.median_seconds | duration }}, longest {{ times.max_seconds | duration }}, for {{ times.count | number }} of them
  {% endfor %}
  Calls: {% if calls_purged %}at least {% endif %}{{ totals.calls | number }}, of which {{ totals.night_calls | number }} at night
  {% for row in groups %}
    {% if row.group %}{{ row.group }}{% if row.cluster and row.cluster != "default" %} ({{ row.cluster }}){% endif %}: {{ row.died | number }} dead-lettered, {{ row.recovered | number }} recovered, {{ row.discarded | number }} discarded, {{ row.left | number }} left;
    {%- elif row.cluster %}Cluster {{ row.cluster }}:{% else %}No cluster:{% endif %} {{ row.incidents | number }} incident{% if row.incidents != 1 %}s{% endif %}
    {%- if row.night_calls %}, {{ row.night_calls | number }} call{% if row.night_calls != 1 %}s{% endif %} at night{% endif %}
  {% endfor %}
  {% if left_out %}{{ left_out | number }} more left out.{% endif %}
  {% if report_command %}See it all: {{ report_command }}{% endif %}

ack_label: Acknowledge
open_label: Open console
diagnosis_label: Diagnosis
