"""Keeps secrets out of all that the gateway writes or shows.

`secrets.py` knows which values are secret, and gives out a `Scrubber` that holds them. `scrubber.py` takes them out of
text, together with whatever its name or shape gives away. Nothing else makes either decision. The work is done where
something is written, so a call that leaves no more than its `call` line pays nothing.
"""
