"""Finds the programs that tests need, and skips a test that needs a missing one."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Debian keeps nginx in /usr/sbin, which is not on every user's PATH.
SEARCH_PATH = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ.get("PATH", os.defpath), "/usr/sbin"])

PACKAGES = {
    "actionlint": "conda-forge's actionlint",
    "buildah": "Debian's buildah",
    "chromium": "Debian's chromium",
    "docker-compose": "conda-forge's docker-compose",
    "mmdebstrap": "Debian's mmdebstrap",
    "etcd": "conda-forge's etcd",
    "helm": "conda-forge's kubernetes-helm",
    "ip": "Debian's iproute2",
    "kube-apiserver": "conda-forge's kubernetes-server",
    "kubectl": "conda-forge's kubernetes-client",
    "micromamba": "micromamba",
    "depmod": "Debian's kmod",
    "mkfs.ext4": "Debian's e2fsprogs",
    "qemu-system-x86_64": "Debian's qemu-system-x86",
    "nginx": "Debian's nginx",
    "node": "Node.js 22",
    "promtool": "Debian's prometheus",
    "redis-server": "Debian's redis-server",
    "shellcheck": "conda-forge's shellcheck",
}


def require(tool):
    """The path of a program in .tools/bin or on PATH. Skips the test when there is none."""
    return shutil.which(tool, path=SEARCH_PATH) or pytest.skip(
        f"{tool} is missing: install {PACKAGES.get(tool, tool)}, or run .ci/install-tools"
    )


def require_node(major=20):
    """The path of node. Skips the test when it is older than `major`."""
    node = require("node")
    if _node_major(node) < major:
        pytest.skip(f"Node.js {_node_major(node)} is too old: install Node.js {major}, or run .ci/install-tools")
    return node


@functools.cache
def _node_major(node):
    version = subprocess.run([node, "--version"], capture_output=True, text=True, check=True, timeout=60).stdout
    return int(version.removeprefix("v").partition(".")[0])
