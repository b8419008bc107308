"""CSV and TSV files as people save them."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterator

MAX_TITLE_ROWS = 20

_NO_SEPARATOR = "\x1f"
"""With one column, no real separator may split its text."""

_Numbered = list[tuple[int, list[str]]]


def read_table(
    text: str, source: str, columns_used: Callable[[list[str]], int], wanted: str
) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Where each row is, and its cells by name. `columns_used` says how many of a header's names make an example."""
    lines = io.StringIO(text).readlines()
    found = _find_header(lines, columns_used)
    if found is None:
        raise ValueError(f"{source}: none of the first {MAX_TITLE_ROWS} lines is a header with {wanted}")
    start, delimiter = found
    (_, header), *rows = (_tabbed if delimiter == "\t" else _quoted)(lines, start, delimiter, source)
    for number, cells in rows:
        unnamed = (cell for cell, name in zip(cells, header, strict=False) if not name.strip() and header.index(name))
        if any(cell.strip() for cell in [*cells[len(header) :], *unnamed]):
            raise ValueError(
                f"{source}, line {number}: there are more cells than in the header; quote text that holds {delimiter!r}"
            )
        if cells != header:
            yield f"{source}, line {number}", [*zip(header, cells, strict=False)]
    if repeats := [number for number, cells in rows if cells == header]:
        logging.getLogger(__name__).warning(
            f"{source}: left out {len(repeats)} row(s) that repeat the header, from line {repeats[0]} on"
        )


def _find_header(lines: list[str], columns_used: Callable[[list[str]], int]) -> tuple[int, str] | None:
    """The first line that names the columns, and the separator with which it does."""
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in f"{_NO_SEPARATOR},;\t|":
            names = _names(line, delimiter)
            used = columns_used(names)
            # Below a line that is as full as it, one fitting word is a cell of some other table.
            full = (_names(above, delimiter) for above in lines[:number] if f"{delimiter} " not in above)
            if used > 1 or (used and not any(1 < len(names) == len(cells) and _are_words(cells) for cells in full)):
                return number, delimiter
    return None


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _are_words(cells: list[str]) -> bool:
    return all(cell[:1].isalpha() for cell in cells)


def _quoted(lines: list[str], start: int, delimiter: str, source: str) -> _Numbered:
    """Each row that is not blank, after the number of its first line."""
    spaced = f"{delimiter} " in lines[start]
    reader, rows, ended = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=spaced), [], 0
    try:
        for cells in reader:
            rows += [(start + ended + 1, cells)] if any(cell.strip() for cell in cells) else []
            ended = reader.line_num
    except csv.Error as error:
        raise ValueError(f"{source}, line {start + ended + 1}: {error}") from None
    return rows


def _tabbed(lines: list[str], start: int, delimiter: str, source: str) -> _Numbered:
    """Spreadsheets quote a TSV's cells where they must. Other writers never do, so their quotes are text."""
    numbered = enumerate(lines[start:], start + 1)
    plain = [(number, line.rstrip("\n").split(delimiter)) for number, line in numbered if line.strip()]
    if '"' in lines[start] or any(len(cells) != len(plain[0][1]) for _, cells in plain):
        return _quoted(lines, start, delimiter, source)
    try:
        quoted = _quoted(lines, start, delimiter, source)
    except ValueError:
        return plain
    raw = [(number, cell) for number, cells in plain[1:] for cell in cells if '"' in cell]
    if any('""' in cell[1:] for _, cell in raw) or not raw:
        return quoted
    texts = {number for number, cells in plain if any(cell.strip('" ') for cell in cells)}
    joined = texts - dict(quoted).keys()
    if not joined and any(not cell.startswith('"') for _, cell in raw):
        return plain
    # A writer quotes a cell for its commas or spaces, or else quotes its whole column.
    bare = {column for _, cells in plain[1:] for column, cell in enumerate(cells) if cell and cell[0] != '"'}
    needless = {
        number
        for number, cells in plain[1:]
        for column, cell in enumerate(cells)
        if re.fullmatch(r'"[^\s",;]([^",;]*[^\s",;])?"', cell) and column in bare
    }
    if unclear := joined or needless:
        raise ValueError(f"{source}, line {min(unclear)}: its quotes may or may not be text; save it as CSV or JSONL")
    return quoted
