"""The Dockerfile, built and run by buildah. No registry is asked: the base is made from Debian's packages."""

import json
import os
import ssl
from pathlib import Path

from tests.support.processes import run
from tests.support.tools import ROOT, require

BUILD_SECONDS = 900
BASE, IMAGE = "localhost/base", "localhost/mcp-era-gateway"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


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

    def remove(self):
        self.ask("rm", "--all")
        self.ask("rmi", "--all", "--force")

    def files(self):
        return {path: path.lstat().st_mtime_ns for path in self.root.rglob("*") if not path.is_dir()}
