"""Reads an audit file."""

import json


def lines_in(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def decisions_in(path):
    return [line for line in lines_in(path) if line["action"] not in ("ended", "refused", "rules_changed")]
