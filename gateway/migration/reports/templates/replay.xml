<?xml version="1.0" encoding="UTF-8"?>
{% set errors = 1 if results.stopped else 0 %}
<testsuites>
<testsuite name="replay {{ results.recording }}" tests="{{ results.totals.total() + errors }}" failures="{{ results.totals['different'] }}" errors="{{ errors }}" skipped="{{ results.totals['skipped'] }}">
{% for call in results.calls() %}
<testcase classname="{{ call.method }}" name="{{ call.name }} (line {{ call.line }})">
{% if call.verdict == "skipped" %}
<skipped message="{{ call.reason }}"/>
{% elif call.verdict == "different" %}
<failure type="{{ call.differences[0].kind }}" message="{{ call.differences[0].summary }}">
{% for difference in call.differences %}
{{ difference.summary }} [{{ difference.path }}]
{% for sign, line in diff_lines(difference) %}
{{ sign }} {{ line }}
{% endfor %}
{% endfor %}
</failure>
{% endif %}
</testcase>
{% endfor %}
{% if results.stopped %}
<testcase classname="replay" name="The whole recording was replayed"><error message="{{ results.stopped }}"/></testcase>
{% endif %}
</testsuite>
</testsuites>
