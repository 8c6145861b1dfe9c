"""Late answers among replicas, since the call may be sent again to any of them."""

import contextlib
import secrets

from gateway.cluster.store.records import Records
from gateway.core.exchange.faults import Fault
from gateway.core.wire.codec import Json

# Long enough for its taker to read that it has won.
_TAKEN_SECONDS = 60


class SharedAnswers:
    """Only the store has an answer, so that only one replica can take it. If the store fails, the person is asked."""

    def __init__(self, records: Records) -> None:
        self._records = records

    @property
    def may_have_any(self) -> bool:
        return self._records.store.is_up

    async def keep(self, key: str, answer: Json, seconds: float) -> None:
        with contextlib.suppress(Fault):
            await self._records.write(f"late:{key}", {"answer": answer}, seconds)

    async def take(self, key: str) -> Json | None:
        mark, answer = {"taken_by": secrets.token_hex(8)}, None

        def take_out(record: Json | None) -> Json | None:
            nonlocal answer
            answer = None if record is None else record.get("answer")
            return None if answer is None else mark

        with contextlib.suppress(Fault):
            if await self._records.update(f"late:{key}", take_out, _TAKEN_SECONDS) == mark:
                return answer
        return None
