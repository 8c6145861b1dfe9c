<?xml version="1.0" encoding="UTF-8"?>
{% macro described(difference) %}
{{ difference.summary }} [{{ difference.path }}]
{% for sign, line in diff_lines(difference) %}
{{ sign }} {{ line }}
{% endfor %}
{% endmacro %}
{% set errors = 1 if results.stopped else 0 %}
{% set others = results.breaking + results.missing_announcements %}
{% set skipped = probes|selectattr("status", "eq", "skipped")|list %}
<testsuites>
<testsuite name="replay {{ results.recording }}" timestamp="{{ date }}" tests="{{ results.totals.total() + errors + others|length + probes|length }}" failures="{{ results.totals['different'] + others|length + results.failed_probes|length }}" errors="{{ errors }}" skipped="{{ results.totals['skipped'] + skipped|length }}">
{% if results.stopped %}
<testcase classname="replay" name="The whole recording was replayed"><error message="{{ results.stopped }}"/></testcase>
{% endif %}
{% for call in results.calls() %}
<testcase classname="{{ call.method }}" name="{{ call.name }} (line {{ call.line }}{% if 'era' in call %}, {{ call.era }} path{% endif %})">
{% if call.verdict == "skipped" %}
<skipped message="{{ call.reason }}"/>
{% elif call.verdict == "different" %}
<failure type="{{ call.differences[0].kind }}" message="{{ call.differences[0].summary }}">
{% for difference in call.differences %}
{{ described(difference) -}}
{% endfor %}
{% if call.more_differences %}
And {{ count(call.more_differences, "more difference") }}.
{% endif %}
</failure>
{% endif %}
</testcase>
{% endfor %}
{% for entry in others %}
<testcase classname="{{ entry.kind }}" name="{{ entry.path }}">
<failure type="{{ entry.kind }}" message="{{ entry.summary }}">{{ described(entry) }}</failure>
</testcase>
{% endfor %}
{% for probe in probes %}
<testcase classname="{{ probe.kind }}" name="{{ probe.name }}: {{ checks[probe.kind] }}">
{% if probe.status == "skipped" %}
<skipped message="{{ probe.summary }}"/>
{% elif probe.status == "unknown" %}
<failure type="not_tested" message="{{ faults.not_tested }}">Line {{ probe.line }}: {{ probe.summary }}</failure>
{% elif probe.status == "failed" %}
<failure type="{{ probe.kind }}" message="{{ faults[probe.kind] }}">Line {{ probe.line }}: {{ probe.summary }}
Fix: {{ fixes[probe.kind] }}</failure>
{% elif probe.status == "warning" %}
<system-out>{{ probe.summary }}</system-out>
{% endif %}
</testcase>
{% endfor %}
<system-out>
{{ verdict }}
{% for note in notes %}
{{ note }}
{% endfor %}
{% for cause in causes %}
To accept: {{ cause.accept|join("\n") }}
{% endfor %}
</system-out>
</testsuite>
</testsuites>
