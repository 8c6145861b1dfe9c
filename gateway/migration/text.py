"""Text from a peer, made safe to show."""

from gateway.core.wire import codec


def printable(text: str, *, lines: bool = False) -> str:
    """No character that moves a terminal's cursor, reorders text or is illegal in XML is left as it is."""
    if text.isprintable():
        return text
    kept = "\n\t" if lines else ""
    return "".join(char if char.isprintable() or char in kept else ascii(char)[1:-1] for char in text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit} more characters)"


def quoted(value: object, limit: int = 200) -> str:
    return shorten(codec.dumps_text(value), limit)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
