"""What a client is told about tasks when the server is of the other era."""

from gateway.core.exchange.call import Call, Server, TaskOffer
from gateway.core.wire import jsonrpc, tasks
from gateway.core.wire.codec import Json

_CORE_TASKS: Json = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}


def offer_tasks(call: Call, server: Server, own: Json, translated: Json) -> Json:
    """The capabilities that the client is told, from the server's `own` and their translation."""
    if call.client.era == "modern":
        is_offered = server.era == "legacy" and (tasks.has_core_tasks(own) or call.rules.promotes_tasks)
        return tasks.with_extension(translated) if is_offered else translated
    by_server = server.era == "modern" and tasks.has_extension(own)
    if by_server and call.client.revision == tasks.CORE_REVISION:
        translated = translated | {"tasks": _CORE_TASKS}
    if call.session is not None and call.session.task_offer is None:
        call.session.task_offer = TaskOffer(by_server, tasks.has_core_tasks(translated))
    return translated


def with_task_support(page: Json) -> Json:
    """Marks each of a modern server's tools as one that a legacy client may run as a task."""
    if not isinstance(tools := page.get("tools"), list):
        return page
    return page | {"tools": [_optional(tool) if isinstance(tool, dict) else tool for tool in tools]}


def _optional(tool: Json) -> Json:
    return tool | {"execution": jsonrpc.object_at(tool, "execution") | {"taskSupport": "optional"}}
