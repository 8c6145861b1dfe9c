"""What the legacy and the modern server share, so that one test can expect the same of both. Imports no SDK."""

import argparse
import json
from pathlib import Path

NOTE_URI = "peer://note"
LOG_LEVELS = ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]
LEVELS_SENT = ["debug", "info", "warning", "error"]


def option_parser(description, transports):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--transport", choices=transports, default="stdio")
    parser.add_argument("--port", type=int, default=0, help="the port on 127.0.0.1")
    parser.add_argument("--run-log", type=Path, help="append a line here when a labelled call starts or finishes")
    return parser


def record_run(run_log, stage, label):
    if run_log:
        with run_log.open("a") as file:
            file.write(json.dumps({"stage": stage, "label": label}) + "\n")


def form(field):
    return {"type": "object", "properties": {field: {"type": "string"}}, "required": [field]}


def answer_of(elicited, field):
    """The field's value, or the action when the form was not accepted."""
    return elicited.content[field] if elicited.action == "accept" else elicited.action


def uris_of(listed):
    return " ".join(str(root.uri) for root in listed.roots)


def wire(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
