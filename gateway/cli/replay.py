"""`mcp-era-gateway replay`."""

import asyncio
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from gateway.cli._migration import (
    could_not_run,
    headers_from,
    quiet_settings,
    report_options,
    report_writer,
    run_to_end,
    seconds,
    server_options,
)
from gateway.config.load import settings_from_values
from gateway.config.settings import Settings
from gateway.config.values import ConfigError
from gateway.migration.addresses import address_of
from gateway.migration.recording.credentials import own_credentials
from gateway.migration.recording.reader import Recording
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.baseline import Baseline, load_baseline, save_baseline
from gateway.migration.replay.criteria import Criteria
from gateway.migration.replay.ignores import Ignores
from gateway.migration.replay.results import Results
from gateway.migration.replay.runner import Replay, ReplayPlan
from gateway.migration.replay.selection import Selection
from gateway.migration.reports.replay import report
from gateway.migration.text import count, printable

_FILE = click.Path(path_type=Path)
_MOST_TOOLS_NAMED = 20
_EXCLUSIVE = {"learn": ("baseline", "probe", "old"), "both_eras": ("upstream_era",)}


def _expressions(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[re.Pattern[str]]:
    try:
        return [re.compile(text) for text in texts]
    except re.error as error:
        raise click.BadParameter(f"not a regular expression: {error}") from None


@click.command()
@click.argument("file", type=_FILE)
@click.option("--yes", "-y", is_flag=True, help="Calls the tools without asking first.")
@click.option("--learn", type=_FILE, metavar="FILE", help="For the old server: writes what varies to this baseline.")
@click.option("--baseline", type=_FILE, metavar="FILE", help="What may vary, and what the old server listed.")
@click.option("--probe", is_flag=True, help="Also tries each approval with a decline, altered state and more.")
@click.option("--second", metavar="URL", help="Another instance of an HTTP server, for --probe.")
@click.option("--both-eras", is_flag=True, help="Replays on the server's modern path, and then on its legacy one.")
@click.option("--old", metavar="URL|COMMAND", help="The old server, to compare its tools, prompts and resources.")
@click.option("--ignore", multiple=True, metavar="PATH", help="A value that may differ, such as `created_at`.")
@click.option("--ignore-text", multiple=True, metavar="REGEX", callback=_expressions, help="Text that may differ.")
@click.option("--ignore-in-questions", is_flag=True, help="Answers a question that differs only in what is ignored.")
@click.option("--only", multiple=True, metavar="GLOB", help="Replays only the calls of these names or methods.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leaves out the calls of these names or methods.")
@click.option("--skip-damaged", is_flag=True, help="Goes on without the recording's damaged lines.")
@click.option("--timeout", default="300", callback=seconds, metavar="SECONDS", show_default=True, help="For one call.")
@report_options
@server_options
def replay(**options: Any) -> None:
    """Send recorded calls to a server, and compare its questions, outcomes and lists.

    The tools really run, and get the recorded approvals. Exits 1 if something differs or a probe fails.
    """
    plan, learn = _plan(options), options["learn"]
    [route], recording = plan.settings.routes.values(), plan.selection.recording
    address = address_of(route.upstream)

    async def work(results: Results, advance: Callable[[], object]) -> None:
        try:
            await Replay(plan, results, advance).run()
        except asyncio.CancelledError:  # what ran so far is still worth its report
            results.stopped = "Interrupted. The call that was under way may have run."

    with (
        report_writer(options["output"], recording.path) as write,
        Results(str(recording.path), address, recording.notes) as results,
    ):
        if not options["yes"]:
            _confirm(plan, address)
        with _progress(plan.steps) as advance:
            run_to_end(work(results, advance))
        write(report(results, options["form"]))
    if results.stopped:
        raise could_not_run(results.stopped)
    if results.learned is not None:
        save_baseline(learn, results.learned, results.listed)
        click.echo(f"Wrote {learn}", err=True)
    sys.exit(results.exit_status)


def _plan(options: dict[str, Any]) -> ReplayPlan:
    for flag, others in _EXCLUSIVE.items():
        for other in others:
            if options[flag] and options[other]:
                raise ConfigError(f"--{flag} and --{other} cannot be given together".replace("_", "-"))
    settings = quiet_settings(options, route_is_recorded=True)
    headers, [name] = headers_from(options, settings), settings.routes
    criteria = Criteria(
        Redactor(settings.record, [*headers.values(), *own_credentials(settings)]),
        Ignores(options["ignore"], options["ignore_text"], in_questions=options["ignore_in_questions"]),
        _baseline(options),
        is_learning=options["learn"] is not None,
    )
    recording = Recording(options["file"], options["route"], name, skip_damaged=options["skip_damaged"])
    selection = Selection(recording, options["only"], options["exclude"])
    _require_calls(selection)
    plan = ReplayPlan(
        settings, selection, criteria, options["timeout"], headers, options["both_eras"], options["probe"]
    )
    plan.old = options["old"] and _old_server(options["old"])
    plan.second = options["second"] and _second_instance(options)
    return plan


def _baseline(options: dict[str, Any]) -> Baseline | None:
    path, output = options["learn"] or options["baseline"], options["output"]
    if path is None:
        return None
    if output is not None and output.resolve() == path.resolve():
        raise ConfigError(f"--output {output} would overwrite the baseline")
    if options["learn"] and not os.access(path.resolve().parent, os.W_OK):
        raise ConfigError(f"--learn {path}: its folder is missing, or cannot be written to")
    is_new = options["learn"] and (not path.exists() or not path.stat().st_size)
    return None if is_new else load_baseline(path)


def _old_server(target: str) -> Settings:
    is_url = re.match(r"https?://|unix:", target.strip(), re.IGNORECASE)
    try:
        return settings_from_values({"upstream": {"url" if is_url else "command": target}})
    except ConfigError as error:
        raise ConfigError(f"--old: {error}") from None


def _second_instance(options: dict[str, Any]) -> Settings:
    """It has all the settings of the first, but for its address."""
    if not options["probe"] or options["command"]:
        raise ConfigError("--second is for --probe with an HTTP server. A command is started a second time anyway.")
    return quiet_settings(options | {"upstream": options["second"]}, route_is_recorded=True)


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


def _confirm(plan: ReplayPlan, address: str) -> None:
    selection = plan.selection
    lines = [
        f"This sends {count(selection.to_send, 'call')} to {address}. Tools really run, with the recorded approvals."
    ]
    lines += [f"  {number:>7,}  {tool}" for tool, number in selection.tools.most_common(_MOST_TOOLS_NAMED)]
    if len(selection.tools) > _MOST_TOOLS_NAMED:
        lines.append(f"  and {len(selection.tools) - _MOST_TOOLS_NAMED} more tools")
    if selection.recording.rotation_note:
        lines.append(selection.recording.rotation_note)
    if plan.both_eras:
        lines.append("--both-eras sends them all twice.")
    if plan.probes:
        lines.append(
            f"--probe sends them once more, and tries {count(selection.approvals, 'approval')} about ten times each, "
            "once with a changed argument. A faulty server may run the action each time."
        )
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
