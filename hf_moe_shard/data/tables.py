"""CSV and TSV files as people save them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from .examples import Columns

MAX_TITLE_ROWS = 20

_NO_SEPARATOR = "\x1f"
"""With one column, no real separator may split its text."""


def read_table(lines: Callable[[], Iterator[str]], source: str, columns: Columns) -> Iterator[tuple[str, list]]:
    """Where each row is, and its pairs of a column's name and a cell. `lines()` reads the file from its start."""
    head = list(islice(lines(), MAX_TITLE_ROWS))
    if not (found := _find_header(head, columns)):
        raise ValueError(f"{source}: none of the first {MAX_TITLE_ROWS} lines is a header with {columns.wanted}")
    start, delimiter = found
    if delimiter == "\t" and '"' not in head[start] and (unclear := _unclear_quotes(islice(lines(), start, None))):
        raise ValueError(f"{source}, line {start + unclear}: its quotes may or may not be text; save as CSV or JSONL")
    spaced, line = f"{delimiter} " in head[start], start + 1
    reader = csv.reader(islice(lines(), start, None), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    try:
        header, line = next(reader), line + 1
        for cells in reader:
            # Only the first column may have no name: pandas writes its index there.
            if any(cell.strip() and not "".join(header[at : at + 1]).strip() for at, cell in enumerate(cells) if at):
                raise csv.Error(f"there are more cells than in the header; quote text that holds {delimiter!r}")
            # Tables that were joined end to end repeat their header. With one column, that may as well be an example.
            if any(cell.strip() for cell in cells) and (cells != header or len(header) == 1):
                yield f"{source}, line {line}", [*zip(header, cells, strict=False)]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{source}, line {line}: {error}") from None


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str] | None:
    """The index of the first line that names the columns, and the separator with which it does."""
    for number in range(len(lines)):
        for delimiter in f"{_NO_SEPARATOR},;\t|":
            *above, names = ([cell.strip(' "\n') for cell in line.split(delimiter)] for line in lines[: number + 1])
            # Under a row that is as full, one fitting word is more likely a cell of some other table.
            in_a_table = any(1 < len(names) == len(cells) and all(cells) for cells in above)
            if len(columns.layout(names)) > in_a_table:
                return number, delimiter
    return None


def _unclear_quotes(lines: Iterable[str]) -> int | None:
    """The first line of a TSV whose quotes could be a spreadsheet's, or text from a writer that never quotes."""
    first, width = None, None
    for number, line in enumerate(lines, 1):
        cells = line.rstrip("\n").split("\t")
        quoted, width = [cell for cell in cells if cell.startswith('"')], width or len(cells)
        if (line.strip() and len(cells) != width) or any('""' in cell[1:] for cell in quoted):
            return None
        # Spreadsheets also quote a cell for its commas, or for a space at either end.
        if not all(re.fullmatch(r'"( .*|.*[,;].*|.* )"', cell) for cell in quoted):
            first = first or number
    return first
