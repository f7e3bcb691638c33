"""What the columns of a table mean: which name the part and the group, and which hold the labels."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.files.sheet import Sheet, is_number, number
from tipe.data.options import CLASS, NUMBERS, TAGS, ReadOptions
from tipe.data.raw import SPLIT_NAMES, composed, natural
from tipe.errors import DataError, suggest
from tipe.graph.card import Columns
from tipe.ops.loss import UNKNOWN
from tipe.support.terminal import note
from tipe.support.text import listed

LABELS = ("label", "labels", "class", "classes", "classid", "target", "digit", "category", "tags")
ROW_NUMBERS = ("", "id", "imageid", "index", "unnamed: 0")
SPLIT_HEADINGS = ("split", "set", "subset", "usage", "partition", "phase")
SPLIT_WORDS = SPLIT_NAMES | {
    "dev": "validation",
    "publictest": "validation",
    "privatetest": "test",
}  # the last two are FER's
BLANK, OTHER = -2, 2
FLAGS = {"false": 0, "no": 0, "true": 1, "yes": 1, "": BLANK}
MOSTLY = 0.9  # of a column's cells; the others are then mistakes
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")  # in place of a number
SEPARATORS = re.compile("[;|,]")
WITH_UNIT = re.compile(r"[-+(]?[$€£¥]\s?-?[\d.,]+\)?|[-+]?[\d.,]+\s?[^\d\s.,]{1,3}|\([\d.,]+\)")
ROWS_A_CLASS = 3  # a column of names with fewer is taken for identifiers


class Labels(NamedTuple):
    """A label or a row of targets for each of a sheet's rows, which is of use only where it is `known`."""

    values: np.ndarray
    known: np.ndarray
    names: Sequence[str] | None = None  # of the targets


def plain(heading: str) -> str:
    return composed(heading).strip().casefold()


def column_named(headings: Sequence[str], name: str, flag: str, source: object) -> str:
    found = [name] if name in headings else [heading for heading in headings if plain(heading) == plain(name)]
    if len(found) != 1:
        raise DataError(f"{source} has no column {name!r} for {flag}; {suggest(name, headings)}")
    return found[0]


def splits_column(sheet: Sheet, taken: Sequence[str]) -> tuple[str | None, list[str | None] | None]:
    """The column that says which part each row is in, and those parts."""
    for name, cells in sheet.columns.items():
        meanings = {cell: SPLIT_WORDS.get(plain(cell)) for cell in set(cells)}
        if plain(name) == "is_valid":  # as fastai has it
            meanings = {cell: {0: "train", 1: "validation"}.get(flag(cell)) for cell in meanings}
        parts, kinds = [meanings[cell] for cell in cells], set(meanings.values())
        is_named = plain(name) in SPLIT_HEADINGS and kinds != {None}
        if name not in taken and (is_named or (len(kinds - {None}) > 1 and 2 * parts.count(None) < len(parts))):
            return name, parts
    return None, None


def check_splits(sheet: Sheet, name: str | None, parts: Sequence[str | None] | None, rows: Iterable[int]) -> None:
    """Those `rows` must each have a part."""
    for row in rows:
        if name and parts and parts[row] is None:
            raise sheet.error(row, f"{name} is {sheet.columns[name][row]!r:.40}, not train, validation or test")


def group_keys(sheet: Sheet, name: str) -> np.ndarray:
    """A number for each row's group; see `tipe.dataset.splitting`."""
    cells = sheet.columns[name]
    if (row := next((row for row, cell in enumerate(cells) if not cell.strip()), None)) is not None:
        raise sheet.error(row, f"{name} is empty, but --group needs it in every row")
    return np.array([zlib_ng.crc32(plain(cell).encode()) for cell in cells], np.uint32)


@functools.lru_cache(maxsize=256)
def flag(cell: str) -> int:
    """0, 1 or -1; BLANK if it is empty, and OTHER if it is anything else."""
    values = {number(cell), number(cell, ",")}
    return FLAGS.get(plain(cell), next((value for value in (1, 0, -1) if value in values), OTHER))


def are_flags(cells: list[str]) -> bool:
    return sum(flag(cell) != OTHER for cell in cells) >= MOSTLY * len(cells)


def are_numbers(cells: list[str]) -> bool:
    """Whether most of the cells that are filled are."""
    kinds = {cell: is_number(cell) for cell in set(cells) if plain(cell) not in MISSING}
    verdicts = [kinds[cell] for cell in cells if cell in kinds]
    return bool(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def targets_among(sheet: Sheet, names: list[str], options: ReadOptions) -> list[str]:
    """The columns that hold the labels, where the user has not said and there is little doubt."""
    cells = sheet.columns
    names = [name for name in names if any(map(str.strip, cells[name]))]
    names = [name for name in names if plain(name) not in ROW_NUMBERS] or [name for name in names if name.strip()]
    has_label = any(plain(name) in LABELS for name in names)
    if len(names) < 2 or (not has_label and all(are_flags(cells[name]) for name in names)):
        return names
    numeric = [name for name in names if are_numbers(cells[name])]
    words = {name: re.findall(r"[^\W_]+", plain(name)) for name in names}
    varied = [name for name in names if len(set(cells[name])) > 1 and words[name][-1:] != ["id"]]
    choices = [
        [name for name in names if plain(name) in LABELS],
        [name for name in names if not set(words[name]).isdisjoint(LABELS)],
        [name for name in varied if name in numeric or len(set(cells[name])) * ROWS_A_CLASS <= len(sheet.lines)],
    ]
    for choice in choices:
        choice = [name for name in choice if name in numeric or options.cells != NUMBERS]
        if len(choice) == 1 or (choice and all(are_flags(cells[name]) for name in choice)):
            rest = listed([name for name in names if name not in choice])
            note(
                f"the labels are taken from {listed(choice)} in {sheet.path}, not from {rest}; --target overrides that"
            )
            return choice
        if choice:
            break
    raise DataError(f"several columns of {sheet.path} may hold the labels; name yours with --target: {listed(names)}")


def labels_in(sheet: Sheet, names: Sequence[str], kind: str | None, may_mix: bool = False) -> Labels:
    """A word among numbers is a mistake, unless the classes `may_mix` them, as 1, 2 and 3a do."""
    cells = sheet.columns[names[0]]
    if len(names) > 1 and kind != NUMBERS and (kind or all(are_flags(sheet.columns[name]) for name in names)):
        return flag_labels(sheet, names, kind)
    if len(names) > 1 or kind == NUMBERS:
        values = np.stack([numbers_in(sheet, name) for name in names], axis=1)
        return Labels(values, ~np.isnan(values).any(axis=1), names)
    if kind == TAGS:
        return flag_labels(sheet, names, kind) if are_flags(cells) else tag_labels(cells)
    has_words = not all(is_number(cell) or plain(cell) in MISSING for cell in set(cells))
    if not are_numbers(cells) or (has_words and may_mix):
        return class_labels(sheet, names[0], kind)
    known = ~np.isnan(values := numbers_in(sheet, names[0]))
    are_integers = all(re.fullmatch(r"\s*[+-]?\d{1,15}\s*", cell) for cell in set(np.array(cells, object)[known]))
    return Labels(np.nan_to_num(values).astype(np.int64) if are_integers else values, known)


def numbers_in(sheet: Sheet, name: str) -> np.ndarray:
    values, cells = sheet.numbers(name), sheet.columns[name]
    for row in np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max)).tolist():
        if plain(cells[row]) not in MISSING:
            expected = "a number like those on most lines" if are_numbers(cells) else "a number"
            raise sheet.error(row, f"the label is {cells[row]!r:.40}, not {expected}")
    return values


def flag_labels(sheet: Sheet, names: Sequence[str], kind: str | None) -> Labels:
    """A column for each class. A blank is UNKNOWN if its column has zeros, and -1 if the table has; else they are 0."""
    flags = np.array([np.fromiter(map(flag, sheet.columns[name]), np.int8) for name in names]).T
    for row, column in np.argwhere(flags > 1)[:1]:
        found = f"{names[column]} is {sheet.columns[names[column]][row]!r:.40}"
        raise sheet.error(row, f"{found}, not 0 or 1; numbers to predict need --task regress")
    flags[(flags == BLANK) & ~(flags == 0).any(axis=0)] = 0
    flags = flags.clip(UNKNOWN if (flags == 0).any() else 0)
    known = (flags != UNKNOWN).any(axis=1)
    flags = flags.clip(0) if kind == CLASS else flags
    if unknown := np.count_nonzero(flags[known] == UNKNOWN):
        note(
            f"{unknown:,} labels in {sheet.path} are blank or -1, and count in neither training nor testing; 0 means no"
        )
    if kind == CLASS and (odd := np.flatnonzero(known & (flags.sum(axis=1) != 1))).size:
        raise sheet.error(odd[0], f"{flags[odd[0]].sum()} classes are marked, so the task is multilabel, not classify")
    return Labels(flags, known, names)


def tags_in(cells: Sequence[str]) -> dict[str, list[str]]:
    """Each cell's words; or its phrases, if any cell has a semicolon, a bar or a comma. It may be a Python list."""
    separator = SEPARATORS if any(map(SEPARATORS.search, cells)) else re.compile(r"\s")
    pieces = {cell: separator.split(composed(cell).strip().strip("[]")) for cell in set(cells)}
    return {cell: [tag for piece in found if (tag := piece.strip().strip("'\""))] for cell, found in pieces.items()}


def tag_labels(cells: list[str]) -> Labels:
    tags = tags_in(cells)
    places = {name: i for i, name in enumerate(sorted(set().union(*tags.values()), key=natural))}
    flags = np.zeros((len(cells), len(places)), np.int8)
    for row, cell in enumerate(cells):
        flags[row, [places[tag] for tag in tags[cell]]] = 1
    return Labels(flags, np.ones(len(cells), bool), list(places))


def class_labels(sheet: Sheet, name: str, kind: str | None) -> Labels:
    cells = sheet.columns[name]
    kinds = list(dict.fromkeys(cell for cell in cells if cell.strip()))
    if kind is None and kinds:
        tags = tags_in(kinds)
        alone, words = {found[0] for found in tags.values() if len(found) == 1}, set().union(*tags.values())
        are_mixes = len({tuple(found) for found in tags.values()}) > len(words)
        for cell in kinds:
            if len(tags[cell]) > 1 and (are_mixes or alone.issuperset(tags[cell]) or re.search(r"[;|\[]", cell)):
                advice = "If these are several labels, give --task multilabel; if it is one class, --task classify"
                raise sheet.error(cells.index(cell), f"{name} is {cell!r:.60}. {advice}")
        if all(WITH_UNIT.fullmatch(cell.strip()) for cell in kinds) and len(kinds) * ROWS_A_CLASS > len(cells):
            advice = "To regress it, save plain numbers; if these are classes, give --task classify"
            raise sheet.error(cells.index(kinds[0]), f"{name} is {kinds[0]!r:.40}. {advice}")
    spellings: dict[str, str] = {}
    for cell in kinds:
        if composed(other := spellings.setdefault(composed(cell).strip(), cell)) != composed(cell):
            note(f"the labels {other!r} and {cell!r} differ only in the space around them, and are taken as one class")
    values = np.array([cell.strip() for cell in cells])
    return Labels(values, values != "")


def asked_columns(headings: Sequence[str], options: ReadOptions, source: object) -> Columns:
    """Those that the user has named, or else the ones that the model was trained with. `target` may be empty."""
    known = options.remembered or Columns((), None)
    target = options.target or (known.target if set(known.target) <= set(headings) else ())
    group = options.group or (known.group if known.group in headings else None)
    found = tuple(dict.fromkeys(column_named(headings, name, "--target", source) for name in target))
    return Columns(found, group and column_named(headings, group, "--group", source))
