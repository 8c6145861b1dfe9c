"""`mcp-era-gateway replay`."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from gateway.cli._migration import (
    headers_from,
    quiet_settings,
    report_options,
    report_writer,
    run_to_end,
    seconds,
    server_options,
)
from gateway.config.values import ConfigError
from gateway.migration.driver import Driver, address_of
from gateway.migration.recording.credentials import own_credentials
from gateway.migration.recording.reader import Recording
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.diff import Differ
from gateway.migration.replay.results import Results
from gateway.migration.replay.runner import Replay, with_few_sessions
from gateway.migration.replay.selection import Selection
from gateway.migration.reports.replay import report
from gateway.migration.text import count, printable

_MOST_TOOLS_NAMED = 20


def _expressions(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[re.Pattern[str]]:
    try:
        return [re.compile(text) for text in texts]
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from None


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--yes", "-y", is_flag=True, help="Calls the tools without asking first.")
@click.option("--ignore", multiple=True, metavar="PATH", help="A value that may differ, such as `created_at`.")
@click.option("--ignore-text", multiple=True, metavar="REGEX", callback=_expressions, help="Text that may differ.")
@click.option("--only", multiple=True, metavar="GLOB", help="Replays only the calls of these names or methods.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leaves out the calls of these names or methods.")
@click.option("--skip-damaged", is_flag=True, help="Goes on without the recording's damaged lines.")
@click.option("--timeout", default="300", callback=seconds, metavar="SECONDS", show_default=True, help="For one call.")
@report_options
@server_options
def replay(**options: Any) -> None:
    """Send recorded calls to a server, and compare its questions and outcomes.

    The tools really run, and get the recorded approvals. Exits 1 if a call differs.
    """
    settings = with_few_sessions(quiet_settings(options, route_is_recorded=True))
    headers, [(name, route)] = headers_from(options, settings), settings.routes.items()
    differ = Differ(options["ignore"], options["ignore_text"])
    redactor = Redactor(settings.record, [*headers.values(), *own_credentials(settings)])
    recording = Recording(options["file"], options["route"], name, skip_damaged=options["skip_damaged"])
    selection = Selection(recording, options["only"], options["exclude"])
    _require_calls(selection)
    address = address_of(route.upstream)

    async def work(results: Results, advance: Callable[[], object]) -> None:
        async with Driver(settings, headers) as driver:
            try:
                await Replay(driver, differ, redactor, options["timeout"]).run(selection, results, advance)
            except asyncio.CancelledError:  # what ran so far is still worth its report
                results.stopped = "Interrupted. The call that was under way may have run."

    with (
        report_writer(options["output"], recording.path) as write,
        Results(str(recording.path), address, recording.notes) as results,
    ):
        if not options["yes"]:
            _confirm(selection, address)
        with _progress(selection.total) as advance:
            run_to_end(work(results, advance))
        write(report(results, options["form"]))
    if results.stopped:
        raise ConfigError(printable(results.stopped, lines=True))
    sys.exit(results.exit_status)


def _require_calls(selection: Selection) -> None:
    path = selection.recording.path
    if not selection.to_send:
        problem = f"{path} has no call to replay."
    elif selection.skipped_tool_calls and not selection.tools:  # equal lists would pass for a port that works
        problem = f"None of the tool calls in {path} can be replayed. To compare the rest, give --exclude tools/call."
    else:
        return
    reasons = [f"Skipped {number:,}: {printable(reason)}." for reason, number in selection.skipped.most_common()]
    raise ConfigError("\n".join([problem, *reasons]))


def _confirm(selection: Selection, address: str) -> None:
    lines = [
        f"This sends {count(selection.to_send, 'call')} to {address}. Tools really run, with the recorded approvals."
    ]
    lines += [f"  {number:>7,}  {tool}" for tool, number in selection.tools.most_common(_MOST_TOOLS_NAMED)]
    if len(selection.tools) > _MOST_TOOLS_NAMED:
        lines.append(f"  and {len(selection.tools) - _MOST_TOOLS_NAMED} more tools")
    click.echo("\n".join(map(printable, lines)), err=True)
    click.echo("Go on? [y/N]: ", err=True, nl=False)
    with contextlib.suppress(KeyboardInterrupt, OSError, ValueError):
        if sys.stdin is not None and sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    click.echo(err=True)
    raise ConfigError("Nothing was sent. Give --yes to replay without this question.")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], object]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("Replaying", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda: progress.advance(task)
