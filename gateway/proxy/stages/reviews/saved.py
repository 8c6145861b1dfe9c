"""What another replica needs to carry a review on. It is part of a stored format."""

from dataclasses import fields

from gateway.core.exchange.call import Call, Caller, Client, ClientSession, TaskOffer
from gateway.core.exchange.question import NoChannel
from gateway.core.wire.codec import Json
from gateway.proxy.stages.reviews.case import Case
from gateway.proxy.stages.reviews.status import CaseFacts, arguments_of


def describe_review(case: Case, call: Call, params: Json, rounds: int, request_id: object) -> Json:
    """The caller's credentials are part of it, because an answer on the page brings none."""
    client, session, headers = call.client, call.session, call.parameter_headers
    facts = {member.name: getattr(case.facts, member.name) for member in fields(CaseFacts)}
    return {
        "case": facts | {"arguments": None},  # they are among the parameters
        "last_number": case.last_number,
        "rounds": rounds,
        "call_id": call.id,
        "request_id": request_id,
        "params": params,
        "parameter_headers": None if headers is None else dict(headers),
        "log_level": call.log_level,
        "caller": call.caller.as_json(),
        "client": {
            "era": client.era,
            "revision": client.revision,
            "capabilities": client.capabilities,
            "info": client.info,
            "own_capabilities": client.own_capabilities,
            "reviewed_modes": sorted(client.reviewed_modes),
        },
        "session": None if session is None else _describe_session(session, call.task_offer),
    }


def _describe_session(session: ClientSession, offer: TaskOffer) -> Json:
    return {"id": session.id, "owner": session.owner, "handshake": session.handshake, "has_tasks": offer.by_server}


def facts_of(described: Json) -> CaseFacts:
    known = {
        member.name: described["case"][member.name] for member in fields(CaseFacts) if member.name in described["case"]
    }
    known["arguments"] = arguments_of(known["method"], described["params"])
    return CaseFacts(**known)


def call_of(described: Json) -> Call:
    """A review outlives its legacy client's session, so the call gets a session object of its own."""
    caller, facts = Caller.from_json(described["caller"]), facts_of(described)
    client = Client(**described["client"] | {"reviewed_modes": frozenset(described["client"]["reviewed_modes"])})
    call = Call(facts.route, facts.method, described["params"], caller, client, id=described["call_id"])
    call.log_level, call.parameter_headers = described["log_level"], described["parameter_headers"]
    if (session := described["session"]) is not None:
        offer = TaskOffer(by_server=session["has_tasks"])
        call.session = ClientSession(
            session["id"], client, session["owner"], caller, session["handshake"], NoChannel(), task_offer=offer
        )
    return call
