"""The arithmetic that every operator's layout shares."""

INT32_MAX = 2**31 - 1


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
