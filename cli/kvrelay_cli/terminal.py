"""Makes text from a server or a file safe to print."""

MESSAGE_CHARACTERS = 300


def printable(text: str) -> str:
    """Replaces line breaks and terminal control characters with spaces."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def safe_message(message: str, key: str) -> str:
    """A server's message, short and printable, without the API key that it may quote."""
    return printable(message.replace(key, "***") if key else message)[:MESSAGE_CHARACTERS]
