"""Counts as messages write them."""


def counted(number: int, noun: str) -> str:
    """Such as `1 error`, `2 errors` and `3 classes`."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"
