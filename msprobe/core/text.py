"""Showing text that came from a user's file."""


def printable(text: str) -> str:
    """With control characters spelled out: they could steer a terminal, or forge a line in a log."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
