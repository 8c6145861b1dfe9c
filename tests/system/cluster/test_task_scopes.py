"""A task that is served from the store still needs its tool's scopes."""

import pytest

from tests.behaviour.auth.issuer import Issuer
from tests.behaviour.tasks.servers import WITH_TASKS, LegacyTasks, ModernTasks, poll
from tests.support.deployments import at
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, text
from tests.support.task_clients import start


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_narrower_token_does_not_get_a_kept_task(rig, replicas, tmp_path, era):
    issuer = await rig.stack.enter_async_context(Issuer(rig.clock))
    (rules := tmp_path / "rules.yaml").write_text('rules: [{match: {tool: "*"}, scopes: [deploy]}]')
    tasks = ModernTasks(await rig.server(MODERN)) if era == "legacy" else LegacyTasks(await rig.server())
    a, b = await replicas.start(tasks.server, settings=issuer.settings() | {"rules": rules})
    if era == "legacy":
        task_id = await start(client := await rig.legacy(headers=issuer.headers(scope="deploy"), url=a.url))
    else:
        client = rig.modern(WITH_TASKS, issuer.headers(scope="deploy"), url=a.url)
        task_id = (await client.call("required")).result["taskId"]
    (await until(lambda: tasks.jobs))[0].end(text("done"))
    await poll(client, task_id, "completed")
    await a.drain()
    assert (await at(client, b).request("tasks/get", {"taskId": task_id}, headers=issuer.headers())).status == 403
    await poll(at(client, b), task_id, "completed")
