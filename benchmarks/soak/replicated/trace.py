"""With --logs, every message and fault in order, from which a case can be followed by its tag."""

import logging

trace = logging.getLogger("soak")


def write_trace_to(path):
    handler = logging.FileHandler(path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    trace.addHandler(handler)
    trace.setLevel(logging.DEBUG)
