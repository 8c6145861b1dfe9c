"""The id of a task that a gateway holds. It cannot be guessed, and it names the replica."""

from gateway.core.wire.sealing import BrokenSealError, Sealer, looks_sealed

_PURPOSE = "taskId"


def mint_task_id(sealer: Sealer, replica: str) -> str:
    return sealer.seal(_PURPOSE, replica.encode())  # the seal's nonce makes each one unique


def replica_of_task(sealer: Sealer, task_id: object) -> str | None:
    """None for any other id, such as a server's own."""
    if not isinstance(task_id, str) or not looks_sealed(task_id):
        return None
    try:
        return sealer.open(_PURPOSE, task_id).decode()
    except BrokenSealError:
        return None
