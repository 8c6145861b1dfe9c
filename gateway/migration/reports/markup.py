"""Renders the HTML and JUnit templates. Whatever a peer said stays text."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from gateway.migration.text import count, printable


def render(template: str, **values: Any) -> Iterator[str]:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value, lines=True) if type(value) is str else value,
    )
    return environment.get_template(template).generate(count=count, **values)


def now() -> str:
    """The date of a report."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
