<?xml version="1.0" encoding="UTF-8"?>
{% set remaining = result.remaining_legacy_clients %}
<testsuites>
<testsuite name="check {{ result.target }}" timestamp="{{ date }}" tests="{{ (result.findings|length or 1) + remaining|length }}" failures="{{ result.count('error') + remaining|length }}" errors="0" skipped="0">
{% for finding in result.findings %}
{% set check = finding.check %}
{% set tag = "failure" if check.severity == "error" else "system-out" %}
<testcase classname="{{ check.id }}" name="{{ finding.about }}: {{ finding.message }}">
<{{ tag }}{% if tag == "failure" %} type="{{ check.id }}" message="{{ finding.message }}"{% endif %}>{{ check.severity }}: {{ finding.message }}
Change: {{ check.advice }}
{{ coverage(check) }}
{{ check.spec }}</{{ tag }}>
</testcase>
{% else %}
<testcase classname="check" name="{{ verdict }}"/>
{% endfor %}
{% for name, revision in remaining %}
<testcase classname="legacy-client" name="{{ name }} ({{ revision }})"><failure type="legacy-client" message="This client still speaks {{ revision }}."/></testcase>
{% endfor %}
<system-out>{{ verdict }}</system-out>
</testsuite>
</testsuites>
