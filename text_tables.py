"""Find x, y and z in a text table as people save them: any separator, titles, headers, counts and extra columns.

NumPy parses the numbers. This file decides where they start, how they are written and which columns to keep.
"""

from __future__ import annotations

import io
import itertools
import re
from pathlib import Path

import numpy as np

NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
AXIS = re.compile(r"(?:(?:pos|position|point|points|coord|coordinate|vertex|p)[\W_]*)?([xyz])(?:[\W_].*)?")
SURVEY_AXES = {"easting": "x", "east": "x", "northing": "y", "north": "y", "elevation": "z", "height": "z"}
SEPARATORS = (";", "\t", "|", ",", None)  # None: runs of blanks
HEAD = 200  # lines in which the numbers must start


def cells(line: str, separator: str | None) -> list[str]:
    return [cell.strip() for cell in line.split(separator)]


def is_data(row: list[str], separator: str | None) -> bool:
    """At least three numbers. Between blanks there may be one other word, as in `v 1 2 3`; a title has more."""
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in row)
    split_decimals = separator == "," and any(re.fullmatch(r"[-+\d]+\s+[-+\d]+", cell) for cell in row)
    return numbers >= 3 and not split_decimals and (separator is not None or len(row) - numbers <= 1)


def axis_of(heading: str) -> str | None:
    name = heading.lower().lstrip("/#% ")
    match = AXIS.fullmatch(name)
    return match[1] if match else SURVEY_AXES.get(re.split(r"[\W_]", name)[0])


def named_columns(above: list[str], separator: str | None, width: int) -> list[int] | None:
    """The columns that a header calls x, y and z, if one of the lines above the numbers is such a header."""
    for line in reversed(above):
        line = re.sub(r"\s*(\(.*?\)|\[.*?\])", "", line).lstrip("/#%")  # units, and a comment sign
        for row in cells(line, separator), re.split(r"[\s,;]+", line.strip()):
            axes = [axis_of(cell) for cell in row]
            if not {*"xyz"} <= {*axes} or (separator is None and len(row) > width):  # a title may mention them
                continue
            exact = [cell.lower() for cell in row]
            if any(axes.count(axis) > 1 and exact.count(axis) != 1 for axis in "xyz"):
                raise ValueError(f"its header {line.strip()!r} names an axis twice")
            unnamed = 1 if len(row) == width - 1 and separator is None else 0  # a printed table's index
            return [(exact if axes.count(axis) > 1 else axes).index(axis) + unnamed for axis in "xyz"]
    return None


def unnamed_columns(table: np.ndarray) -> list[int]:
    """The first three columns, unless the first of more than three numbers the rows."""
    first = table[:, 0]
    if table.shape[1] > 3 and len(table) > 3 and first[0] % 1 == 0 and (first[1:] > first[:-1]).all():
        if (np.diff(first) == 1).all():
            return [1, 2, 3]
        if (first % 1 == 0).all() and (table[:, 1:4] % 1 != 0).any():
            raise ValueError("its first column may be x or a row number; add a header that names x, y and z")
    return [0, 1, 2]


def find_start(head: list[str]) -> tuple[int, str | None]:
    """The first line of numbers, and its separator. Whatever stands above a header is a title, numbers or not."""
    headers = [i for i, line in enumerate(head) if {*"xyz"} <= {*map(axis_of, re.split(r"[\s,;|]+", line))}]
    titles = headers[0] if headers and headers[0] < 10 and not head[headers[0]].startswith("#") else 0
    for i, line in enumerate(head[titles:], titles):
        for separator in SEPARATORS:
            if is_data(cells(line, separator), separator) and not line.lstrip().startswith(("#", "//", "%")):
                return i, separator
    raise ValueError(f"has no row of three or more numbers in its first {HEAD} lines")


def read(path: Path) -> np.ndarray:
    text = path.read_text("utf-8-sig", errors="replace").replace("\u2212", "-")
    text = re.sub(r'"([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)"', r"\1.\2", text).replace('"', "") if '"' in text else text
    head = [line.rstrip("\n") for line in itertools.islice(io.StringIO(text[: 2**20]), HEAD)]
    if any("\0" in line for line in head):
        raise ValueError("is not UTF-8 text (it may be UTF-16, or binary); save it as UTF-8")
    start, separator = find_start(head)
    first = cells(head[start], separator)
    named = named_columns(head[:start], separator, len(first))
    columns = named or [i for i, cell in enumerate(first) if NUMBER.fullmatch(cell)][:4]
    # 1,5,2,25,0,75 is three numbers with decimal commas, or six. A leading zero or -0 settles it.
    rows = "\n".join(head[start:])
    split = len(first) >= 6 and "." not in rows and re.search(r"(,0\d|(?<!\d)-0,)", rows)
    if separator == "," and split:
        raise ValueError("commas seem to mark both its decimals and its columns; save it with another separator")

    body = text.split("\n", start)[-1]
    del text
    if separator != ",":
        if re.search(r"\d\.\d+,\d|\d,\d+\.\d", body[: 2**16]):
            raise ValueError("its numbers have thousands separators; save them without")
        body = body.replace(",", ".")
    table = parse(body, separator, columns, start)
    counts = [int(match[1]) for line in head[:start] if (match := re.fullmatch(r"\s*(\d+)[\s,;]*", line))]
    if counts and len(table) < counts[-1] and path.suffix.lower() != ".csv":
        raise ValueError(f"is cut off: it has {len(table)} of the {counts[-1]} points that its count line promises")
    return table if named else table[:, unnamed_columns(table)]


def parse(body: str, separator: str | None, columns: list[int], skipped: int) -> np.ndarray:
    def load(lines: object, **options: object) -> np.ndarray:
        return np.loadtxt(lines, delimiter=separator, usecols=columns, ndmin=2, **options)  # type: ignore[call-overload]

    try:
        return load(io.BytesIO(body.encode()), encoding="utf-8")
    except ValueError:
        pass  # not clean, so go line by line: empty rows, a depth camera's empty cells, a second scan's count

    def usable() -> object:
        for number, line in enumerate(body.split("\n"), skipped + 1):
            row = cells(line.partition("#")[0], separator)
            wanted = [row[i] if i < len(row) else None for i in columns]
            if all(cell is not None and NUMBER.fullmatch(cell) for cell in wanted):
                yield line
            elif not (all(cell in ("", None) for cell in wanted[-3:]) or line.lstrip().startswith(("//", "%"))):
                raise ValueError(f"line {number} is cut off or not numbers: {line.strip()[:60]!r}")

    return load(list(usable()))  # type: ignore[call-overload]
