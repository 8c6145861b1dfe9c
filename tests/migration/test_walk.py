"""Runs the commands of docs/migration.md, and holds their exit statuses and output to what the page says."""

import re
import shlex
import shutil
import sys
from urllib.parse import urlsplit

from tests.support.gateways import gateway_command
from tests.support.peers import peer_program
from tests.support.processes import run
from tests.support.tools import ROOT

PAGE = (ROOT / "docs" / "migration.md").read_text()


def test_the_documented_migration(tmp_path, start_gateway):
    folder = shutil.copytree(ROOT / "examples" / "migration", tmp_path / "walk")
    stand_ins = {"sdk1/bin/python": peer_program("mcp1"), "sdk2/bin/python": sys.executable}
    gateway, output, statuses = None, "", []
    for language, block in re.findall(r"```(sh|text)\n(.*?)```", PAGE[PAGE.index("## 1.") :], re.DOTALL):
        if language == "text":
            assert re.search(".*".join(map(re.escape, block.split("…\n"))), output, re.DOTALL), output
            continue
        output = ""
        for command in block.replace("\\\n", "").splitlines():
            program, name, *args = [stand_ins.get(word, word) for word in shlex.split(command, comments=True)]
            assert program == "mcp-era-gateway"
            if name == "serve":
                gateway = start_gateway(*args, cwd=folder)
                continue
            if gateway is not None and name != "call":
                gateway.kill()  # a crash must leave a recording that serves
            args = [gateway.url if urlsplit(word).port == 8080 else word for word in args]
            done = run(gateway_command(name, *args), check=False, cwd=folder)
            assert done.returncode == (1 if command.endswith("# exits 1") else 0), done.stdout + done.stderr
            output += done.stdout
            statuses.append((name, done.returncode))
    assert statuses[-2:] == [("replay", 0), ("replay", 1)]
