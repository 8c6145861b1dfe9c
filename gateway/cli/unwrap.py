"""`mcp-era-gateway unwrap`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from gateway.cli._host_file import HostFile, chosen_file, host_options
from gateway.config.editing import Edit, with_edits
from gateway.config.files import Location
from gateway.config.host_files import Entry
from gateway.config.values import ConfigError
from gateway.config.wrapped import CannotWrapError, launcher_of, unwrapped, wrapped


@click.command()
@host_options
def unwrap(file: Path | None, host: str | None, server: tuple[str, ...], yes: bool) -> None:
    """Take the gateway out of a host's file again. Changes made since `wrap` are kept."""
    if (path := chosen_file(file, host)) is None:
        return
    host_file = HostFile(path)
    changes = host_file.changes(server, lambda name, entry: unwrapped(entry) if launcher_of(entry) else entry)
    # That gives each entry its meaning back. A backup also knows how the entry was laid out.
    waiting, edits = dict(changes), []
    restored: dict[Location, Entry] = {}
    for backup_path in host_file.backups():
        if not waiting:
            break
        with contextlib.suppress(ConfigError, CannotWrapError):
            backup = HostFile(backup_path)
            for locations, edit in _undoing(host_file, backup, waiting):
                restored |= {location: backup.servers[location].entry for location in locations}
                edits.append(edit)
        waiting = {location: entry for location, entry in waiting.items() if location not in restored}
    raw = host_file.edited(changes | restored, [*edits, *(host_file.edits(waiting) if waiting else ())])
    host_file.save(changes if raw is None else changes | restored, raw, ask=not yes)


def _undoing(now: HostFile, backup: HostFile, changes: dict[Location, Entry]) -> Iterator[tuple[list[Location], Edit]]:
    """Wraps the backup's entries again. Where the file still has the text that this gives, the backup's replaces it."""
    written = {}
    for location in changes.keys() & backup.servers.keys():
        old, entry = backup.servers[location].entry, now.servers[location].entry
        launcher = None if launcher_of(old) else launcher_of(entry)
        if launcher and (again := wrapped(old, launcher, for_codex=now.is_codexs)) == entry:
            written[location] = again
    if len(written) == len(changes) and with_edits(backup.text, backup.edits(written)) == now.text:
        yield list(written), Edit(0, len(now.text), backup.text)
        return
    for location, entry in written.items():
        [made], [near] = backup.edits({location: entry}), now.edits({location: changes[location]})
        # Both edits cover the gateway's own words, so they overlap.
        start = now.text.find(made.text, max(0, near.start - len(made.text) + 1), near.end + len(made.text) - 1)
        if start >= 0:
            yield [location], Edit(start, start + len(made.text), backup.text[made.start : made.end])
