"""Tells the server that the client can be asked, in the modes that a review will show in the client's place."""

from dataclasses import replace

from gateway.core.exchange.call import Call, Client
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway_rules import LATEST_LEGACY, Translation, missing_capability

_MODES = ("form", "url")


def usable_capabilities(client: Client) -> Json:
    """What the client itself declared, without the modes that its revision does not have."""
    declared = client.capabilities if client.own_capabilities is None else client.own_capabilities
    if client.era == "modern" or "elicitation" not in declared:
        return declared
    translation = Translation(client.revision, LATEST_LEGACY, dumps=codec.dumps_text, fired=lambda rule: None)
    usable = translation.client_capabilities({"elicitation": declared["elicitation"]})
    return {name: value for name, value in declared.items() if name != "elicitation"} | usable


def has_mode(client: Client, mode: str) -> bool:
    return missing_capability(mcp.ELICIT, {"mode": mode}, usable_capabilities(client)) is None


def lend_modes(call: Call) -> None:
    """What is lent does not depend on the tool, so that all of a conversation's calls share one upstream session."""
    client, session = call.client, call.session
    if session is not None and call.method != mcp.INITIALIZE:
        return
    if not (lacking := frozenset(mode for mode in _MODES if not has_mode(client, mode))):
        return
    own = usable_capabilities(client)
    modes: Json = jsonrpc.object_at(own, "elicitation") | {mode: {} for mode in _MODES if mode in lacking}
    lent: Json = own | {"elicitation": {"form": {}} | modes}
    call.client = replace(client, capabilities=lent, own_capabilities=own, reviewed_modes=lacking)
    if session is not None:
        session.client = call.client
        # An older revision has no way to declare both modes. The bridge translates the rest for the client.
        session.handshake = session.handshake | {"capabilities": lent, "protocolVersion": LATEST_LEGACY}
        call.params = session.handshake
