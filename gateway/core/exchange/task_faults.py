"""What a client is told when its request about a task cannot be served."""

from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import ClientFault, Fault, LimitFault, MissingCapability
from gateway.core.wire import tasks

CANCELLED_REASON = "task_cancelled"
_MAKE_ROOM = "Fetch their results or cancel some, and try again."


def require_extension(call: Call) -> None:
    if call.client.era == "modern" and not tasks.has_extension(call.client.capabilities):
        raise MissingCapability({"extensions": {tasks.EXTENSION: {}}})


def unknown_task() -> ClientFault:
    return ClientFault(
        "unknown_task",
        "Task not found: it is not this caller's, or it is no longer kept (timeouts.task_ttl, limits.max_tasks, "
        "limits.max_kept_bytes).",
    )


def task_elsewhere() -> ClientFault:
    return ClientFault(
        "other_replica",
        "The task was held by another gateway process, which was restarted or is a replica with no shared --store. "
        "Its outcome is unknown; check before you start it again.",
    )


def other_credentials() -> ClientFault:
    return ClientFault(
        "other_caller",
        "The task was started with other credentials. A refreshed token counts as another caller unless the gateway "
        "verifies tokens by JWKS.",
    )


def caller_is_full(count: int) -> LimitFault:
    return LimitFault("task_limit", f"This caller has {count} tasks (limits.max_tasks_per_caller). {_MAKE_ROOM}")


def route_is_full(count: int) -> LimitFault:
    return LimitFault("task_limit", f"The gateway holds {count} tasks (limits.max_tasks). {_MAKE_ROOM}")


def cancelled(by: str) -> Fault:
    return Fault(CANCELLED_REASON, f"The task was cancelled by {by}, so it has no result.")
