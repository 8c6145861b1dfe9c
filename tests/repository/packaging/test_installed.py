"""The gateway as users install it: in a new environment, with no extras, away from the checkout."""

import shutil
import sys
import venv
from pathlib import Path

import pytest

from tests.support.clients import call, run_client
from tests.support.processes import run
from tests.support.tools import ROOT, require

pytestmark = pytest.mark.slow

PACKAGES = {"gateway": ROOT / "gateway", "gateway_rules": ROOT / "rules" / "gateway_rules"}
INSTALL_SECONDS = 280


def build_wheel(folder):
    run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], timeout=INSTALL_SECONDS)
    [wheel] = folder.glob("*.whl")
    return wheel


def commit_to_git(folder):
    """A repository of the files as they are now, committed or not, so that the test sees the change in hand."""
    git = [require("git"), "-C", folder]
    for name in ("gateway", "rules"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run([*git, "init"])
    run([*git, "add", "."])
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run([*git, *identity, "commit", "--message", "The working tree"])
    return f"git+{folder.as_uri()}"


@pytest.fixture(scope="module", params=[build_wheel, commit_to_git], ids=["wheel", "git-url"])
def installed(request, tmp_path_factory):
    """The folder of an environment that holds only the gateway and its pinned dependencies."""
    source = request.param(tmp_path_factory.mktemp("source"))
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    pins = ["--constraint", ROOT / "requirements" / "runtime.txt"]
    run([*pip, "install", "--no-compile", *pins, source], cwd=folder, timeout=INSTALL_SECONDS)
    return folder


def files_in(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in files if not any(part.startswith((".", "__pycache__")) for part in path.parts)}


@pytest.mark.parametrize("package", PACKAGES)
def test_every_file_of_a_package_is_installed(package, installed):
    show_folder = f"import {package}; print({package}.__path__[0])"
    folder = Path(run([installed / "bin" / "python", "-c", show_folder], cwd=installed).stdout.strip())
    assert folder.is_relative_to(installed)
    assert files_in(folder) == files_in(PACKAGES[package])


def test_demo_shows_both_sides_of_an_elicitation(installed):
    shown = run([installed / "bin" / "mcp-era-gateway", "demo"], cwd=installed)
    assert "elicitation/create" in shown.stdout
    assert "input_required" in shown.stdout
    assert "Traceback" not in shown.stderr


def test_serve_carries_an_elicitation(installed, start_peer, start_gateway):
    peer = start_peer("legacy", "stdio")
    gateway = start_gateway(*peer.target, program=[installed / "bin" / "mcp-era-gateway"], cwd=installed)
    seen = run_client("py2", gateway.url, call("ask", label="deploy"), answers={"answer": "yes"})
    assert seen.texts == ["deploy: yes"]
