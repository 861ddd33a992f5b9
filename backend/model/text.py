"""Other people's text, made safe to show."""


def printable(text: str) -> str:
    r"""One line, with control and direction codes spelled out: a newline as \n, an escape as \x1b."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
