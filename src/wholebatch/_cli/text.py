"""Users' text in our output stays text."""


def plain(text: object) -> str:
    """On one line, with whatever a terminal would act on spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
