"""The Dockerfile, built and run by buildah. No registry is asked: the base is made from Debian's packages."""

import json
import os
import signal
import ssl
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.processes import free_port, run, wait_until
from tests.support.scripted_clients import accept
from tests.support.scripted_server import form, text
from tests.support.tools import ROOT, require

BUILD_SECONDS = 900
BASE, IMAGE = "localhost/base", "localhost/mcp-era-gateway"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"

pytestmark = pytest.mark.timeout(2 * BUILD_SECONDS)


class Image:
    """Everything is stored under `folder`. chroot isolation needs no container runtime."""

    def __init__(self, folder):
        storage = ["--root", folder / "root", "--runroot", folder / "run", "--storage-driver", "vfs"]
        self.buildah = [require("buildah"), *storage]
        self.folder = folder

    def ask(self, *arguments):
        return run([*self.buildah, *arguments], timeout=BUILD_SECONDS).stdout.strip()

    def build(self):
        self._make_base()
        self.ask(
            "build",
            "--isolation=chroot",
            "--format=docker",
            "--pull-never",
            f"--build-arg=BASE={BASE}",
            f"--tag={IMAGE}",
            ROOT,
        )
        self.config = json.loads(self.ask("inspect", "--type=image", IMAGE))["Docker"]["config"]
        self.container = self.ask("from", "--pull-never", IMAGE)
        self.root = Path(self.ask("mount", self.container))

    def _make_base(self):
        files = self.folder / "base.tar"
        packages = "--include=python3-venv,ca-certificates,passwd"
        run([require("mmdebstrap"), "--variant=apt", packages, "bookworm", files], timeout=BUILD_SECONDS)
        base = self.ask("from", "scratch")
        self.ask("add", base, files, "/")
        # pip in the build trusts what this machine trusts, as it must behind a proxy or a mirror.
        self.ask("copy", base, os.path.realpath(ssl.get_default_verify_paths().cafile or CERTIFICATES), CERTIFICATES)
        path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.ask("config", "--env", path, "--env", f"PIP_CERT={CERTIFICATES}", base)
        self.ask("commit", "--rm", base, BASE)

    def command(self, *arguments, env=None):
        """Runs as the image's user, with its environment."""
        variables = [f"--env={name}={value}" for name, value in (env or {}).items()]
        return [*self.buildah, "run", "--isolation=chroot", *variables, self.container, "--", *arguments]

    def files(self):
        return {path: path.lstat().st_mtime_ns for path in self.root.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("building the image needs root on Linux")
    image = Image(tmp_path_factory.mktemp("image"))
    try:
        image.build()
        yield image
    finally:
        image.ask("rm", "--all")
        image.ask("rmi", "--all", "--force")


@pytest.fixture
def serve(image, start_process):
    """Starts the image's entry point and default command on loopback."""

    def start(*arguments, **env):
        port, admin_port = free_port(), free_port()
        env |= {"MCP_GATEWAY_LISTEN": f"127.0.0.1:{port}", "MCP_GATEWAY_ADMIN_LISTEN": f"127.0.0.1:{admin_port}"}
        command = image.command(*image.config["Entrypoint"], *image.config["Cmd"], *arguments, env=env)
        process = start_process(command)
        process.wait_listening(port, admin_port)
        process.url, process.env = f"http://127.0.0.1:{port}/mcp", env
        [process.init] = [pid for pid in descendants(process.pid) if name_of(pid) == "tini"]
        return process

    return start


def children(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


def descendants(pid):
    return [found for child in children(pid) for found in (child, *descendants(child))]


def name_of(pid):
    return Path(f"/proc/{pid}/comm").read_text().strip()


def test_it_holds_the_extras_and_no_build_files(image):
    run(image.command("/opt/gateway/bin/python", "-c", "import redis, gateway.telemetry.trace_export"))
    assert not (image.root / "source").exists()
    assert not (image.root / "opt/pip").exists()


async def test_it_serves_as_nobody_special_and_writes_nothing(image, serve, rig):
    server = await rig.server()

    @server.tool
    async def deploy(turn):
        return text((await turn.ask("elicitation/create", form()))["result"]["content"]["answer"])

    assert image.config["User"] == "65532:65532"
    assert run(image.command("id", "-u")).stdout == "65532\n"
    before = image.files()
    gateway = serve(MCP_GATEWAY_UPSTREAM=server.url)
    client = rig.modern(url=gateway.url)
    assert (await client.retry(await client.call("deploy"), {"answer": accept(answer="yes")})).text == "yes"
    health_check = image.command(*image.config["Healthcheck"]["Test"][1:], env=gateway.env)
    run(health_check)

    await server.close()
    os.kill(gateway.init, signal.SIGTERM)
    assert gateway.wait() == 0
    assert run(health_check, check=False).returncode != 0
    # So a read-only root takes nothing away from it.
    assert image.files() == before


def test_an_orphan_of_a_stdio_server_is_reaped(serve):
    server = textwrap.dedent("""
        (setsid sleep 120 </dev/null >/dev/null 2>&1 &)
        exec cat >/dev/null
    """)
    # chroot isolation makes no process 1, so tini is told to adopt orphans as process 1 would.
    gateway = serve("--", "sh", "-c", server, TINI_SUBREAPER="1")

    def orphans():
        return [pid for pid in children(gateway.init) if name_of(pid) == "sleep"]

    adopted = wait_until(orphans, "tini to adopt the orphan")
    for pid in adopted:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not set(adopted) & set(children(gateway.init)), "tini to reap the orphan")
    for pid in orphans():
        os.kill(pid, signal.SIGKILL)
    os.kill(gateway.init, signal.SIGTERM)
    assert gateway.wait() == 0
