"""What a release is made of: `make dist`, the desktop host's entries, and the workflows."""

import json
import re
import sys
import tarfile
from pathlib import Path

import pytest

from gateway import __version__
from tests.support.clients import call, run_client
from tests.support.peers import peer_program
from tests.support.processes import run
from tests.support.tools import ROOT, require

pytestmark = pytest.mark.slow

INSTALL_SECONDS = 280
UVX, PIPX = (
    json.loads(block)["mcpServers"]["orders"]
    for block in re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "desktop.md").read_text(), re.DOTALL)[:2]
)


def make_dist(folder, *variables, **options):
    require("helm")
    # The tests already run in the environment that `dev` would install.
    command = [require("make"), "--old-file=dev", "dist", f"DIST={folder}", f"BIN={Path(sys.executable).parent}"]
    return run([*command, *variables], cwd=ROOT, timeout=INSTALL_SECONDS, **options)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    make_dist(folder := tmp_path_factory.mktemp("dist"))
    return folder


def test_one_command_builds_three_files_of_one_version(dist):
    assert sorted(str(path.relative_to(dist)) for path in dist.glob("*/*")) == [
        f"chart/mcp-era-gateway-{__version__}.tgz",
        f"python/mcp_era_gateway-{__version__}-py3-none-any.whl",
        f"python/mcp_era_gateway-{__version__}.tar.gz",
    ]
    with tarfile.open(next(dist.glob("python/*.tar.gz"))) as archive:
        folders = {name.split("/")[1] for name in archive.getnames() if name.count("/") > 1}
    assert folders == {"docs", "gateway", "rules"}


def test_a_tag_of_another_version_builds_nothing(tmp_path):
    done = make_dist(tmp_path, "VERSION=9.9.9", check=False)
    assert done.returncode != 0
    assert "must all be 9.9.9" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("entry", [UVX, PIPX], ids=["uvx", "pipx"])
def test_a_desktop_hosts_entry_carries_an_approval(entry, dist, start_peer, tmp_path):
    peer = start_peer("legacy", "http" if "--upstream" in entry["args"] else "stdio")
    [wheel] = dist.glob("python/*.whl")
    words = [word.replace("/path/to/the.whl", str(wheel)) for word in entry["args"]]
    words[words.index("stdio") + 1 :] = peer.target
    pins = str(ROOT / "requirements" / "runtime.txt")
    env = {"UV_CONSTRAINT": pins, "PIP_CONSTRAINT": pins, "UV_PYTHON": sys.executable, "PIPX_HOME": str(tmp_path)}
    command = [peer_program("installers", entry["command"]), *words]

    seen = run_client("py2", command, call("ask", label="a"), answers={"answer": "yes"}, env=env)

    assert seen.texts == ["a: yes"]


def test_the_workflows_pass_actionlint():
    workflows = sorted((ROOT / ".github" / "workflows").iterdir())
    assert [path.name for path in workflows] == ["ci.yml", "release.yml"]
    run([require("actionlint"), "-shellcheck", require("shellcheck"), *workflows], cwd=ROOT)
