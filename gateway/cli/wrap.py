"""`mcp-era-gateway wrap`."""

from pathlib import Path
from typing import Any, get_args

import click

from gateway.cli._host_file import HostFile, chosen_file, host_options
from gateway.cli._options import SESSION_STATES, log_level_option, review_option, settings_from
from gateway.config.host_files import Entry
from gateway.config.wrapped import launcher_of, launcher_with, unwrapped, wrapped
from gateway.core.exchange.call import EraChoice
from gateway.proxy.stages.policy.loading import load_rules

# A host starts the gateway in a folder of its own choice.
_FILE = click.Path(dir_okay=False)
_FILE_FLAGS = ("rules", "audit", "record")


@click.command()
@host_options
@review_option
@click.option("--rules", type=_FILE, metavar="FILE", help="The operator's rules.")
@click.option("--audit", type=_FILE, metavar="FILE", help="Appends a line of JSON for each approval and refusal.")
@click.option("--record", type=_FILE, metavar="FILE", help="Records each call, answers included.")
@click.option("--upstream-era", type=click.Choice(get_args(EraChoice)), help="The era in which to speak to servers.")
@click.option("--session-state", type=click.Choice(SESSION_STATES), help="Which calls share a legacy session.")
@click.option("--park-timeout", metavar="SECONDS", help="How long a question waits.")
@log_level_option
def wrap(file: Path | None, host: str | None, server: tuple[str, ...], yes: bool, **options: Any) -> None:
    """Put the gateway in front of the servers in a host's own file.

    With neither FILE nor --host, lists the hosts that it finds. The options from --review on go to each gateway.
    """
    if (path := chosen_file(file, host)) is None:
        return
    given = {flag: value for flag, value in sorted(options.items()) if value is not None}
    given |= {flag: Path(given[flag]).expanduser().absolute() for flag in _FILE_FLAGS if flag in given}
    # A mistake is easier to see here than in the host's log.
    settings = settings_from(given | {"command": ["server"]})
    if settings.rules is not None:
        load_rules(settings.rules)
    flags = [f"--{flag.replace('_', '-')}" + ("" if value is True else f"={value}") for flag, value in given.items()]

    def change(name: str, entry: Entry) -> Entry:
        earlier = launcher_of(entry)
        # Options from an earlier run stay, so that wrapping a new server does not take the rules from the others.
        launcher = launcher_with(flags if earlier else [f"--wrapped={name}", *flags], earlier)
        if launcher == earlier:
            return entry
        return wrapped(unwrapped(entry) if earlier else entry, launcher, for_codex=host_file.is_codexs)

    host_file = HostFile(path)
    host_file.save(host_file.changes(server, change), ask=not yes)
