"""Tables, and errors in one line."""


def print_table(lines: list[list[str]], *, notes: bool = False) -> None:
    """With `notes`, the last column is text."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *cells in lines:
        aligned = [cell.rjust(n) for cell, n in zip(cells, widths[1:], strict=True)]
        print("   ".join([first.ljust(widths[0]), *aligned[:-1], (cells if notes else aligned)[-1]]).rstrip())


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
