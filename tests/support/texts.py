"""Text that framing and encoding get wrong."""

AWKWARD = "line\u2028next\u0085para\u2029 \x0b\x0c\x1c\x00 \U0001f600 \ufeff\r\n"
