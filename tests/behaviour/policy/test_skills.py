"""Skills are resources, so the rules for resources hold for the extension's own methods."""

import pytest
from mcp import Client
from mcp.extensions.skills.client import SkillsClientExtension

from tests.behaviour.policy.helpers import every_pairing, every_server
from tests.support.scripted_server import CAPABILITIES, MODERN

RULES = """
rules:
  - {match: {resource: ["skill://secret*", "skill://open/private/*"]}, hide: true}
  - {match: {resource: "skill://guarded*"}, scopes: [admin]}
"""
SHOWN_FILES = ["skill://open/SKILL.md", "skill://open/notes.md"]


def skill(name):
    files = [f"skill://{name}/{path}" for path in ("SKILL.md", "notes.md", "private/key.md")]
    resources = [{"uri": uri, "digest": "sha256:" + "0" * 64, "size": 1} for uri in files]
    return {"uri": files[0], "frontmatter": {"name": name, "description": "A skill."}, "resources": resources}


async def serve_skills(rig, revision, folder):
    server = await rig.server(revision)
    server.capabilities = CAPABILITIES | {"extensions": {"io.modelcontextprotocol/skills": {"directoryRead": True}}}
    hints = {"ttlMs": 5, "cacheScope": "public"} if revision == MODERN else {}

    async def list_skills(turn):
        return {"skills": [skill("open"), skill("secret")], **hints}

    async def get_skill(turn):
        return {"skill": skill(turn.params["uri"].split("/")[2]), **hints}

    async def read_directory(turn):
        folder = {"uri": f"{turn.params['uri']}/private", "name": "private", "mimeType": "inode/directory"}
        return {"resources": [{"uri": f"{turn.params['uri']}/notes.md", "name": "notes.md"}, folder], **hints}

    server.methods = {"skills/list": list_skills, "skills/get": get_skill, "resources/directory/read": read_directory}
    (rules := folder / "rules.yaml").write_text(RULES)
    return server, await rig.serve(server, {"rules": rules})


@every_pairing
async def test_the_official_client_sees_no_hidden_skill_file_or_folder(rig, tmp_path, era, revision):
    _, gateway = await serve_skills(rig, revision, tmp_path)
    async with Client(
        gateway.url_of("default"), mode="auto" if era == "modern" else era, extensions=[SkillsClientExtension()]
    ) as client:
        skills = client.extension(SkillsClientExtension)
        (listed,) = (await skills.list_skills()).skills
        got = (await skills.get_skill(listed.uri)).skill
        children = (await skills.read_directory("skill://open")).resources
    assert [file.uri for file in listed.resources] == [file.uri for file in got.resources] == SHOWN_FILES
    assert [child.name for child in children] == ["notes.md"]


@every_pairing
@pytest.mark.parametrize(("method", "path"), [("skills/get", "/SKILL.md"), ("resources/directory/read", "")])
async def test_a_hidden_or_guarded_skill_is_not_fetched(rig, tmp_path, era, revision, method, path):
    server, _ = await serve_skills(rig, revision, tmp_path)
    client = rig.modern() if era == "modern" else await rig.legacy()
    assert (await client.request(method, {"uri": f"skill://secret{path}"})).error["code"] == -32602
    assert (await client.request(method, {"uri": f"skill://guarded{path}"})).status == 403
    assert server.got(method) == []


@every_server
async def test_a_modern_client_gets_cache_hints(rig, tmp_path, revision):
    await serve_skills(rig, revision, tmp_path)
    for method in ("skills/list", "skills/get", "resources/directory/read"):
        result = (await rig.modern().request(method, {"uri": "skill://open/SKILL.md"})).result
        assert (result["ttlMs"], result["cacheScope"]) == ((5, "public") if revision == MODERN else (0, "private"))
