"""Bounds on what clients and servers can make the gateway hold."""

from pydantic import Field

from gateway.config.values import Count, Section, Size


class LimitSettings(Section):
    max_message_bytes: Size = Field(
        default=32 * 2**20, description="One message in either direction, after decompression."
    )
    max_nesting: Count = Field(default=200, description="Levels of arrays and objects in a client's message.")
    max_batch: Count = Field(default=100, description="Messages in one JSON-RPC batch.")
    max_calls: Count = Field(
        default=50_000, description="Calls in flight on a route, parked ones and listens included."
    )
    max_calls_per_caller: Count = Field(default=20_000, description="The same, for one caller.")
    requests_per_second: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="New requests of one caller over HTTP. Unset: no limit."
    )
    request_burst: Count | None = Field(
        default=None, description="Requests that may come at once. The default is two seconds' worth, at least 10."
    )
    max_rounds: Count = Field(default=100, description="Rounds of questions in one call.")
    max_questions: Count = Field(default=100, description="Open questions of one call or one client session.")
    max_parked: Count = Field(default=20_000, description="Calls of a route that wait for a modern client's answer.")
    max_parked_per_caller: Count = Field(default=10_000, description="The same, for one caller.")
    max_kept_outcomes: Count = Field(default=20_000, description="Outcomes that a route keeps for repeated retries.")
    max_kept_bytes: Size = Field(default=128 * 2**20, description="The size of those outcomes together.")
    max_client_sessions: Count = Field(default=10_000, description="Sessions of legacy clients on a route.")
    max_client_sessions_per_caller: Count = Field(default=1_000, description="The same, for one caller.")
    max_subscriptions: Count = Field(default=1_000, description="Resources in one listen filter or one client session.")
    max_backlog_bytes: Size = Field(
        default=16 * 2**20, description="Unsent messages after which a slow reader is dropped."
    )
    max_replay_bytes: Size = Field(
        default=2**20, description="What a legacy client's session keeps for `Last-Event-ID`."
    )
    max_tasks: Count = Field(default=10_000, description="Tasks that a route holds, finished ones included.")
    max_tasks_per_caller: Count = Field(default=1_000, description="The same, for one caller.")
