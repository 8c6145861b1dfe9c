"""The mix of calls and faults. The seed and a call's number decide what it is."""

import random
from dataclasses import dataclass

from tests.system.faults.servers import UPSTREAMS

# The share of calls that get each fault, where it applies.
SERVER_FAULTS = {
    "acts and drops the connection": 0.006,
    "dies with a question open": 0.004,
    "writes half a message": 0.003,
    "writes noise": 0.01,
    "loses its session": 0.01,
    "answers 500": 0.01,
    "goes silent": 0.0005,
}
CLIENT_FAULTS = {
    "hangs up": 0.015,
    "cancels": 0.015,
    "resumes its stream": 0.02,
    "never answers": 0.01,
    "sends its answer twice": 0.03,
    "changes its answer": 0.02,
    "has its state stolen": 0.02,
    "abandons its session": 0.005,
}
# A child that dies often is started ever later, which would leave the run waiting instead of working.
_CHILD_DEATH_SHARE = 0.15
_NEED_A_QUESTION = {"dies with a question open", "never answers", "sends its answer twice", "changes its answer"}


@dataclass
class Plan:
    route: str
    era: str
    client_fault: str | None
    arguments: dict

    @property
    def faults(self):
        named = {"server": self.arguments["server_fault"], "client": self.client_fault}
        return [f"{side} {fault}" for side, fault in named.items() if fault]


def _draw(rng, shares):
    return rng.choices([*shares, None], [*shares.values(), 1 - sum(shares.values())])[0]


def _applies(fault, era, route):
    return {
        "dies with a question open": route.startswith("legacy"),
        "loses its session": route == "legacy-http",
        "answers 500": route.endswith("http"),
        "cancels": era == "legacy",
        "resumes its stream": era == "legacy",
        "abandons its session": era == "legacy",
        # Between two modern peers the gateway holds nothing, and a repeat is the server's own affair.
        "sends its answer twice": era == "legacy" or route.startswith("legacy"),
        "changes its answer": era == "legacy" or route.startswith("legacy"),
        "has its state stolen": era == "modern" and route.startswith("legacy"),
    }.get(fault, True)


def plan_call(seed, number, tag, user):
    rng = random.Random(f"{seed} {number}")
    route, era = rng.choice(UPSTREAMS), rng.choice(["modern", "legacy"])
    drawn = _draw(rng, SERVER_FAULTS), _draw(rng, CLIENT_FAULTS)
    server_fault, client_fault = (fault if _applies(fault, era, route) else None for fault in drawn)
    if route.endswith("stdio") and server_fault != "writes noise" and rng.random() > _CHILD_DEATH_SHARE:
        server_fault = None
    needs_question = {server_fault, client_fault} & {*_NEED_A_QUESTION, "has its state stolen"}
    is_interrupted = client_fault in ("hangs up", "cancels", "resumes its stream")
    arguments = {
        "tag": tag,
        "user": user,
        "number": 2**80 + number,
        "questions": rng.choice([1, 2] if needs_question else [0, 0, 0, 0, 1, 1, 2]),
        "on_get": route == "legacy-http" and rng.random() < 0.3,
        "talks": server_fault != "answers 500" and (is_interrupted or rng.random() < 0.3),
        "seconds": rng.uniform(0, 0.05) if is_interrupted else 0,
        "size": 200_000 if rng.random() < 0.01 else 20,
        "server_fault": server_fault,
    }
    return Plan(route, era, client_fault, arguments)
