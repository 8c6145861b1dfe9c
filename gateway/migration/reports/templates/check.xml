<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
<testsuite name="check {{ result.target }}" tests="{{ result.findings|length or 1 }}" failures="{{ result.count('error') }}" errors="0" skipped="0">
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
</testsuite>
</testsuites>
