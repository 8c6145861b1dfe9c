"""The manual agrees with the product."""

import re
import shlex

import click
import pytest

from gateway.cli.main import main
from tests.repository.docs import losses_reference
from tests.repository.docs.settings_reference import all_settings, render
from tests.support.tools import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "SECURITY.md", ROOT / "rules" / "README.md"],
    ids=lambda page: page.name,
)


def shell_lines(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            yield shlex.split(line, comments=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_settings_reference_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == render() + "\n", "run `make docs`"
    assert [path for path, field in all_settings().items() if not field.description] == []


def test_the_list_of_losses_is_current():
    assert (ROOT / "docs" / "compatibility.md").read_text() == losses_reference.render(), "run `make docs`"


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pages
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_command_line_is_one_that_the_cli_takes():
    lines = [words for page in PAGES for words in shell_lines(page) if "mcp-era-gateway" in words[:3]]
    lines = [words[words.index("mcp-era-gateway") + 1 :] for words in lines if words[0] not in ("helm", "docker")]
    assert len(lines) > 20
    for name, *arguments in lines:
        command = main.get_command(click.Context(main), name)
        assert command is not None, name
        command.make_parser(click.Context(command)).parse_args(arguments)


def test_every_make_target_exists():
    makefiles = "\n".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("benchmarks/*.mk")])
    used = {words[1] for page in PAGES for words in shell_lines(page) if words[:1] == ["make"]}
    assert {"demo", "test"} <= used <= set(re.findall(r"^([a-z-]+):", makefiles, re.MULTILINE))


def test_settings_named_in_docs_and_messages_exist():
    known = set(all_settings())
    names = r"\b(?:timeouts|limits|sessions)\.[a-z_]+\b"
    current = [page for page in PAGES if page.name != "upgrading.md"]  # which names the settings that have gone
    in_docs = {name for page in current for name in re.findall(f"`({names})[`:]", page.read_text())}
    in_messages = {
        name for path in ROOT.glob("gateway/**/*.py") for name in re.findall(rf"\(({names})\)\.?\"", path.read_text())
    }
    assert len(in_docs) > 20
    assert len(in_messages) > 10
    assert (in_docs | in_messages) - known == set()
