"""The messages that a modern client's request may be sent."""

from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.reply import Reply, refuse
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json

_STATUS_OF_CODE = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    jsonrpc.HEADER_MISMATCH: 400,
    jsonrpc.MISSING_CAPABILITY: 400,
    jsonrpc.UNSUPPORTED_VERSION: 400,
}


class OpenRequest:
    """One request that waits for its response: a call's first, or a retry."""

    def __init__(self, reply: Reply, request_id: jsonrpc.RequestId, call: Call) -> None:
        self.reply = reply
        self._request_id = request_id
        self._token = mcp.progress_token(call.params)
        self._log_level = call.log_level
        self._is_listen = call.method == mcp.LISTEN

    def notify(self, method: str, params: Json) -> None:
        if method == mcp.PROGRESS:
            if self._token is None or self._is_listen:
                return
            params = params | {mcp.PROGRESS_TOKEN: self._token}
        elif method == mcp.LOG:
            if (
                self._log_level is None
                or self._is_listen
                or not mcp.reaches_level(params.get("level"), self._log_level)
            ):
                return
        elif self._is_listen:
            params = mcp.with_meta(params, mcp.META_SUBSCRIPTION, self._request_id)
        elif method in mcp.CHANGE_NOTIFICATIONS:
            return
        self.reply.send(codec.dumps(jsonrpc.notification(method, params)))

    def finish(self, ending: Outcome | Fault) -> None:
        if isinstance(ending, Fault):
            refuse(self.reply, self._request_id, ending)
            return
        if self._is_listen and not ending.is_error:
            ending = Outcome(mcp.with_meta(ending.body, mcp.META_SUBSCRIPTION, self._request_id))
        status = _STATUS_OF_CODE.get(ending.body["code"], 200) if ending.is_error else 200
        self.reply.finish(codec.dumps(ending.as_response(self._request_id)), status)


def completed(call: Call, result: Json) -> Json:
    """Adds the members that every modern result needs, whoever made it."""
    if "resultType" not in result:
        result = result | {"resultType": "complete"}
    if call.method in mcp.CACHEABLE and result["resultType"] == "complete":
        result = result | {"ttlMs": result.get("ttlMs", 0), "cacheScope": result.get("cacheScope", "private")}
    if call.server is not None and (info := call.server.info) is not None:
        result = mcp.with_meta(result, mcp.META_SERVER_INFO, info)
    return result
