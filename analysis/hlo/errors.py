"""The one error that the reader raises for text it cannot accept."""

_MAX_CAUSE_LENGTH = 400


class HloError(ValueError):
    """Text that is not a valid module. The message is one line.

    Attributes:
      cause: What is wrong.
      line: Where, counting from 1 in the text as it was given; None if no one line is at fault.
    """

    def __init__(self, cause: str, line: int | None = None) -> None:
        cause = "".join(c if c.isprintable() else "?" for c in shorten(cause, _MAX_CAUSE_LENGTH))
        super().__init__(cause if line is None else f"line {line}: {cause}")
        self.cause = cause
        self.line = line


def shorten(text: str, length: int) -> str:
    """Puts `text` on one line of about `length` characters at most."""
    text = " ".join(text.split())
    return text if len(text) <= length else text[:length] + "..."
