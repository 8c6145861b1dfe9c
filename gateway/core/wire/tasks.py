"""Names that the two kinds of task define: the core tasks of 2025-11-25, and the modern extension."""

from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.core.wire.sealing import BrokenSealError, Sealer, looks_sealed

_ID_PURPOSE = "taskId"
EXTENSION = "io.modelcontextprotocol/tasks"
META_RELATED = "io.modelcontextprotocol/related-task"
# The only revision that has core tasks.
CORE_REVISION = "2025-11-25"

GET = "tasks/get"
UPDATE = "tasks/update"
CANCEL = "tasks/cancel"
LIST = "tasks/list"
RESULT = "tasks/result"

CORE_STATUS = "notifications/tasks/status"
EXTENSION_STATUS = "notifications/tasks"
LISTEN_FILTER = "taskIds"

WORKING = "working"
INPUT_REQUIRED = "input_required"
COMPLETED = "completed"
FAILED = "failed"
CANCELLED = "cancelled"
TERMINAL = (COMPLETED, FAILED, CANCELLED)


def has_extension(capabilities: Json) -> bool:
    return isinstance(jsonrpc.object_at(capabilities, "extensions").get(EXTENSION), dict)


def with_extension(capabilities: Json) -> Json:
    return capabilities | {"extensions": jsonrpc.object_at(capabilities, "extensions") | {EXTENSION: {}}}


def has_core_tasks(capabilities: Json) -> bool:
    """Whether a legacy server says that it runs tool calls as tasks."""
    if "tasks" not in capabilities:
        return False
    tools = jsonrpc.object_at(jsonrpc.object_at(capabilities["tasks"], "requests"), "tools")
    return isinstance(tools.get("call"), dict)


def is_creation(result: Json) -> bool:
    """Whether a modern result is a task in place of the real one."""
    return result.get("resultType") == "task"


def mint_task_id(sealer: Sealer, replica: str) -> str:
    """The id of a task that a gateway holds. It cannot be guessed, and it names the replica."""
    return sealer.seal(_ID_PURPOSE, replica.encode())  # the seal's nonce makes each one unique


def replica_of_task(sealer: Sealer, task_id: object) -> str | None:
    """None for any other id, such as a server's own."""
    if not isinstance(task_id, str) or not looks_sealed(task_id):
        return None
    try:
        return sealer.open(_ID_PURPOSE, task_id).decode()
    except BrokenSealError:
        return None
