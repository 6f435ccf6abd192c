"""Keeps other people's text from acting as anything but text."""


def printable(text: str) -> str:
    """Escapes line breaks and terminal controls."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
