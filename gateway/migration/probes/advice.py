"""What each probe checks, and how to fix what it finds."""

from gateway.migration.replay.baseline import ProbeKind

CHECKS: dict[ProbeKind, str] = {
    "refusal_ignored": "a decline or a cancel stops the call",
    "unasked_answer_accepted": "an answer to no question is not taken",
    "invalid_answer_accepted": "an answer that breaks the form's schema is not taken",
    "work_repeated": "the work before the question is done once",
    "altered_state_accepted": "an altered requestState is rejected",
    "state_not_bound": "a requestState is rejected with other arguments",
    "state_in_one_process": "another process can take the answer",
}
FAULTS: dict[str, str] = {
    "refusal_ignored": "A decline or a cancel does not stop the call",
    "unasked_answer_accepted": "An answer that nobody was asked for performs the action",
    "invalid_answer_accepted": "An answer that breaks the form's schema is taken",
    "work_repeated": "The work before the question is done again in every round",
    "altered_state_accepted": "An altered requestState is accepted",
    "state_not_bound": "The requestState of one call serves for another",
    "state_in_one_process": "Only the process that asked can take the answer",
    "not_tested": "Its approval could not be tested",
}
UNTESTED_FIX = (
    "Each probe needs a call that succeeds, and data of its own. `--reset` restores the data, and "
    "`compare --examples` gives arguments that work."
)
FIXES: dict[ProbeKind, str] = {
    "unasked_answer_accepted": "Send a signed `requestState` with the question, and ignore `inputResponses` without "
    "it. Otherwise a client can approve what nobody was shown.",
    "invalid_answer_accepted": "Check the answer's `content` against the form's schema. `ctx.elicit` and "
    "`elicitInput` did that for you, and nothing checks `inputResponses`.",
    "refusal_ignored": "Go on only if the answer's `action` is `accept`. An answer, or its content, is no consent.",
    "work_repeated": "The handler starts from the top in every round. Move the work behind the question, or note in "
    "`requestState` that it is done.",
    "altered_state_accepted": "Sign or encrypt `requestState`, and reject one that fails the check. The Python SDK's "
    "MCPServer does so by default. If altering it can do no harm, accept this in the baseline.",
    "state_not_bound": "Put the tool's name and a digest of its arguments in `requestState`, and compare them in each "
    "round. Otherwise the approval of one call serves for another.",
    "state_in_one_process": "Where several processes share an address, keep the call's progress in requestState or a "
    "shared store, and give them the same key: in the Python SDK, RequestStateSecurity(keys=[...]).",
}
