"""`mcp-era-gateway validate`."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any

import click

from gateway.auth.authenticator import build_authenticator
from gateway.cli._options import settings_from, target_options
from gateway.config.load import CONFIG_VARIABLE
from gateway.config.schema import config_schema, schema_of
from gateway.config.settings import VARIABLE_PREFIX, Settings
from gateway.config.values import ConfigError
from gateway.core.clock import Clock
from gateway.migration.shadow.comparison import ShadowComparison
from gateway.proxy.stages.policy.format import RuleFile
from gateway.proxy.stages.policy.loading import load_rules
from gateway.proxy.stages.reviews.checks import check_reviews

_TARGET_VARIABLES = (CONFIG_VARIABLE, *(f"{VARIABLE_PREFIX}UPSTREAM{end}" for end in ("", "__URL", "__COMMAND")))


@click.command()
@target_options
@click.option("--schema", type=click.Choice(["rules", "config"]), help="Prints that file's JSON Schema, for editors.")
def validate(schema: str | None, **options: Any) -> None:
    """Check a configuration and a rule file, without starting or calling any server.

    Exits 1 if there are mistakes, and 2 if there is nothing to read.
    """
    if schema is not None:
        click.echo(json.dumps(schema_of(RuleFile) if schema == "rules" else config_schema(), indent=2))
        return
    has_target = any(options[flag] for flag in ("config", "upstream", "command"))
    has_target = has_target or any(map(os.environ.get, _TARGET_VARIABLES))
    rules = options["rules"] or os.environ.get(f"{VARIABLE_PREFIX}RULES")
    if not has_target and not rules:
        raise ConfigError("nothing to validate: give --config FILE or --rules FILE")
    for path in filter(None, (options["config"], rules)):
        if not Path(path).exists():
            raise ConfigError(f"{path}: No such file or directory")

    mistakes, settings = [], None
    if has_target:
        try:
            settings = settings_from(options)
            rules = settings.rules
            _show_routes(settings)
            mistakes += asyncio.run(_refusals_to_serve(settings))
        except ConfigError as error:
            mistakes.append(str(error))
    if rules:
        try:
            count = len(load_rules(Path(rules), routes=settings.routes if settings else None))
            click.echo(f"{rules}: {count} {'rule' if count == 1 else 'rules'}, no mistakes")
        except ConfigError as error:
            mistakes.append(str(error))
    if mistakes:
        click.echo("\n".join(mistakes))
        raise SystemExit(1)


async def _refusals_to_serve(settings: Settings) -> list[str]:
    """The checks that `serve` makes, apart from those that need secrets, which may be elsewhere."""
    refusals = []
    for name, route in settings.routes.items():
        if route.candidate is not None:
            try:
                ShadowComparison(route.shadow, lambda path: None)
            except ConfigError as error:
                refusals.append(str(error))
        auth = route.auth
        if any(key.value is None for key in auth.keys.values()) or (
            auth.jwt and (auth.jwt.ca_file or auth.jwt.token_file)
        ):
            continue
        try:
            await build_authenticator(settings, name, Clock()).close()
        except ConfigError as error:
            refusals.append(str(error))
    if settings.review.access is not None:
        try:
            check_reviews(settings, settings.listen, settings.public_base)
        except ConfigError as error:
            refusals.append(str(error))
    return refusals


def _show_routes(settings: Settings) -> None:
    """Without the targets, whose URLs and arguments may hold secrets."""
    for name, route in settings.routes.items():
        kind = "stdio" if route.upstream.command else "HTTP"
        click.echo(f"route {name}: {kind} server at {settings.prefix_of(name)}/mcp, auth {route.auth.mode}")
