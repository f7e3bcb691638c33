"""Works out which columns of a table hold the labels, the splits and the groups, and converts their cells.

Terms:
    target: A column that holds labels.
    flag: A cell that says whether one class applies to its row, such as 0, 1, "no" or "true".
    tag: One of several class names in a cell, as in "cat;dog".
    cell type: What the task needs the labels to be: CLASS, TAGS or NUMBERS. It is None if the task is not known yet.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.arrays import UNKNOWN
from tipe.data.files.sheet import ERROR_VALUES, Sheet, is_number, parse_number
from tipe.data.options import CLASS, NUMBERS, TAGS, ReadOptions
from tipe.data.raw import SPLIT_NAMES, clean_name, natural_sort_key, nfc_normalized
from tipe.errors import DataError, suggest
from tipe.graph.card import Columns
from tipe.support.system import shell_line
from tipe.support.terminal import note
from tipe.support.text import listed

LABEL_HEADINGS = ("label", "labels", "class", "classes", "classid", "target", "digit", "category", "tags")
ROW_ID_HEADINGS = ("", "id", "imageid", "index", "unnamed: 0")
SHAPE_HEADINGS = ("encodedpixels", "rle", "rlemask", "regionshapeattributes", "bbox", "boxes", "predictionstring")
SPLIT_HEADINGS = ("split", "set", "subset", "usage", "partition", "phase")
# The split that a cell stands for. The last two words are those of the FER data set.
SPLIT_BY_WORD = SPLIT_NAMES | {"dev": "validation", "publictest": "validation", "privatetest": "test"}
SPLIT_BY_IS_VALID = {0: "train", 1: "validation"}  # for fastai's column `is_valid`

BLANK_FLAG = -2
NOT_A_FLAG = 2
FLAG_BY_WORD = {"false": 0, "no": 0, "true": 1, "yes": 1, "": BLANK_FLAG}
MIN_FLAG_SHARE = 0.9  # of a column's cells, for it to be a column of flags; the other cells are then mistakes

MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "nan", "null", "-", "?")
TAG_SEPARATORS = re.compile("[;|,]")
# Matches a number as a spreadsheet displays it: $5, 5 kg, 5%, or (5) for a negative amount.
NUMBER_WITH_UNIT = re.compile(r"[-+(]?[$€£¥]\s?-?[\d.,]+\)?|[-+]?[\d.,]+\s?[^\d\s.,]{1,3}|\([\d.,]+\)")
INTEGER = re.compile(r"\s*[+-]?\d{1,15}\s*")
COLUMNS_IN_MESSAGE = 20
VALUES_IN_MESSAGE = 3  # of each
MIN_ROWS_PER_CLASS = 3  # a column of text with fewer rows for each distinct value is taken for identifiers


class TableLabels(NamedTuple):
    """The labels of a table's rows.

    Attributes:
        values: One label for each row, of shape (rows,), or several flags or numbers, of shape (rows, targets).
        known: Whether each row has a label. The values of the other rows mean nothing.
        names: The name of each column of `values`, if it has columns.
    """

    values: np.ndarray
    known: np.ndarray
    names: Sequence[str] | None = None


def normalised(text: str) -> str:
    """Return a heading or a cell in a form for comparing: Unicode NFC, stripped, and in lower case."""
    return nfc_normalized(text).strip().casefold()


def bare_heading(text: str) -> str:
    """Return a heading in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", normalised(text))


def has_words(cells: list[str]) -> bool:
    """Return whether a column has a cell that is neither a number nor a missing one."""
    return not all(is_number(cell) or normalised(cell) in MISSING_NUMBERS for cell in set(cells))


def refuse_shapes(sheet: Sheet, has_repeats: bool) -> None:
    """Raise a DataError if a table holds boxes or masks in a form that tipe does not read, and so no plain labels.

    `has_repeats` says whether some image has several rows.
    """
    otherwise = "To train on another column, name it with --target"
    for heading, cells in sheet.columns.items():
        if bare_heading(heading) in SHAPE_HEADINGS and any(re.search(r"\d\D+\d+\D+\d|\d \d", cell) for cell in cells):
            raise DataError(
                f"the column {heading!r} of {sheet.path} holds boxes or masks, in a form that tipe does not read. "
                "Export them as COCO JSON, as mask images, or with the columns filename, class, xmin, ymin, xmax, "
                f"ymax. {otherwise}"
            )
    has_no_header = all(re.fullmatch(r"column \d+", heading) for heading in sheet.columns)
    if has_no_header and has_repeats and sum(map(are_numbers, sheet.columns.values())) >= 4:
        raise DataError(
            f"{sheet.path} may hold boxes, but has no header. Add a first line that names its columns, with filename, "
            f"class, and either xmin, ymin, xmax, ymax or left, top, width, height. {otherwise}"
        )


def with_examples(sheet: Sheet, headings: Sequence[str]) -> str:
    """Return a line for each of some columns, with its heading and a few of its values."""
    lines = []
    for heading in headings[:COLUMNS_IN_MESSAGE]:
        values = [f"{cell!r:.30}" for cell in dict.fromkeys(sheet.columns[heading]) if cell.strip()]
        lines.append(f"  {shell_line(['--target', heading])}: {listed(values, VALUES_IN_MESSAGE)}")
    rest = headings[COLUMNS_IN_MESSAGE:]
    return "\n".join([*lines, f"  or {listed(rest)}"] if rest else lines)


def requested_columns(headings: Sequence[str], options: ReadOptions, path: Path) -> Columns:
    """Return the target and group columns that the user named, or else those that the model was trained with.

    The model's columns are used only if the table has them. The result's `target` is empty if nothing names one.
    Target columns hold the labels. Rows that agree in the group column, such as a patient's, stay in one split.
    `headings` are those of the table at `path`, and `options.remembered` holds the model's columns.
    """
    remembered = options.remembered or Columns((), None)
    target = options.target or ()
    if not target and set(remembered.target) <= set(headings):
        target = remembered.target
    group = options.group or None
    if not group and remembered.group in headings:
        group = remembered.group
    target = tuple(dict.fromkeys(heading_named(headings, name, "--target", path) for name in target))
    if group:
        group = heading_named(headings, group, "--group", path)
    return Columns(target, group)


def heading_named(headings: Sequence[str], name: str, option: str, path: Path) -> str:
    """Return the heading that equals `name`, or else the only one that differs from it in just case or spacing.

    If there is none, the DataError names the command-line `option` that asked for it, and the table's `path`.
    """
    if name in headings:
        return name
    matches = [heading for heading in headings if normalised(heading) == normalised(name)]
    if len(matches) != 1:
        raise DataError(f"{path} has no column {name!r} for {option}; {suggest(name, headings)}")
    return matches[0]


def find_split_column(sheet: Sheet, targets: Sequence[str]) -> tuple[str | None, list[str | None] | None]:
    """Return the heading of the column that assigns rows to splits, and each row's split. Both are None if none does.

    The first column that passes either of two tests is taken, leaving out the `targets`, which hold the labels:
    its heading is a word such as "split", and at least one cell names a split; or most of its cells name a split, and
    not all the same one. A row whose cell names no split gets None.
    """
    for heading, cells in sheet.columns.items():
        if heading in targets:
            continue
        if normalised(heading) == "is_valid":  # fastai's column, where yes means validation and no means train
            split_by_cell = {cell: SPLIT_BY_IS_VALID.get(parse_flag(cell)) for cell in set(cells)}
        else:
            split_by_cell = {cell: SPLIT_BY_WORD.get(normalised(cell)) for cell in set(cells)}
        row_splits = [split_by_cell[cell] for cell in cells]
        distinct_splits = set(split_by_cell.values())
        has_split_heading = normalised(heading) in SPLIT_HEADINGS and distinct_splits != {None}
        has_split_cells = len(distinct_splits - {None}) > 1 and 2 * row_splits.count(None) < len(row_splits)
        if has_split_heading or has_split_cells:
            return heading, row_splits
    return None, None


def check_splits(
    sheet: Sheet, heading: str | None, row_splits: Sequence[str | None] | None, rows: Iterable[int]
) -> None:
    """Raise a DataError if the table has a column of splits, under `heading`, and one of `rows` names no split.

    `row_splits` has the split of every row of the sheet, or None where its cell names none. `rows` are the indices of
    the rows that are used.
    """
    if not heading or not row_splits:
        return
    for row in rows:
        if row_splits[row] is None:
            raise sheet.error(row, f"{heading} is {sheet.columns[heading][row]!r:.40}, not train, validation or test")


def group_keys(sheet: Sheet, heading: str) -> np.ndarray:
    """Return a uint32 hash of each cell in a column. `tipe.data.splitting` keeps rows with one key in one split."""
    cells = sheet.columns[heading]
    for row, cell in enumerate(cells):
        if not cell.strip():
            raise sheet.error(row, f"{heading} is empty, but --group needs it in every row")
    return np.array([zlib_ng.crc32(normalised(cell).encode()) for cell in cells], np.uint32)


@functools.lru_cache(maxsize=256)
def parse_flag(cell: str) -> int:
    """Return 1, 0 or -1 for a cell such as "yes", "0" or "-1.0", BLANK_FLAG for an empty one, and else NOT_A_FLAG.

    A flag says whether one class applies to a row. The caller decides whether -1 means no or unknown.
    """
    word = normalised(cell)
    if word in FLAG_BY_WORD:
        return FLAG_BY_WORD[word]
    readings = {parse_number(cell), parse_number(cell, ",")}  # with either decimal mark
    return next((flag for flag in (1, 0, -1) if flag in readings), NOT_A_FLAG)


def are_flags(cells: list[str]) -> bool:
    """Return whether nearly all of a column's cells are yes-or-no flags, or blank."""
    return sum(parse_flag(cell) != NOT_A_FLAG for cell in cells) >= MIN_FLAG_SHARE * len(cells)


def are_flag_columns(sheet: Sheet, headings: Sequence[str]) -> bool:
    """Return whether each of those columns holds yes-or-no flags."""
    return all(are_flags(sheet.columns[heading]) for heading in headings)


def are_numbers(cells: list[str]) -> bool:
    """Return whether at least half of a column's cells are numbers, without counting missing values such as "n/a"."""
    is_numeric = {cell: is_number(cell) for cell in set(cells) if normalised(cell) not in MISSING_NUMBERS}
    verdicts = [is_numeric[cell] for cell in cells if cell in is_numeric]
    return bool(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def guess_targets(sheet: Sheet, headings: list[str], options: ReadOptions) -> list[str]:
    """Return which of those columns hold the labels, for a user who has not said.

    Empty columns and row numbers are dropped. If one column is left, or only columns of flags, that is the answer.
    Otherwise the strongest clue that fits any column decides: a heading such as "label", or else cells that look
    like labels. `options.cells` is NUMBERS for a regression, whose labels must be numeric.

    Raises:
        DataError: If no clue fits, or the strongest fits several columns that are not all flags.
    """
    filled = [heading for heading in headings if any(map(str.strip, sheet.columns[heading]))]
    headings = [heading for heading in filled if normalised(heading) not in ROW_ID_HEADINGS]
    if not headings:  # only columns with headings such as "id" are filled, so they are the candidates after all
        headings = [heading for heading in filled if heading.strip()]
    has_label_heading = any(normalised(heading) in LABEL_HEADINGS for heading in headings)
    if len(headings) < 2 or (not has_label_heading and are_flag_columns(sheet, headings)):
        return headings

    targets = target_candidates(sheet, headings, needs_numbers=options.cells == NUMBERS)
    if not targets or (len(targets) > 1 and not are_flag_columns(sheet, targets)):
        raise DataError(
            f"several columns of {sheet.path} may hold the labels. Say which, or name several:\n"
            f"{with_examples(sheet, headings)}"
        )
    others = listed([heading for heading in headings if heading not in targets])
    note(f"the labels are taken from {listed(targets)} in {sheet.path}, not from {others}; --target overrides that")
    return targets


def target_candidates(sheet: Sheet, headings: list[str], needs_numbers: bool) -> list[str]:
    """Return the columns that fit the strongest clue to being labels that any of them fits.

    The clues, strongest first: the heading is a word such as "label"; the heading contains such a word; the cells
    vary, and are numbers or repeat as classes do. If the task `needs_numbers`, only numeric columns are considered.
    """
    numeric = [heading for heading in headings if are_numbers(sheet.columns[heading])]
    by_heading = []
    by_word = []
    by_cells = []
    for heading in numeric if needs_numbers else headings:
        words = re.findall(r"[^\W_]+", normalised(heading))
        if normalised(heading) in LABEL_HEADINGS:
            by_heading.append(heading)
        if any(word in LABEL_HEADINGS for word in words):
            by_word.append(heading)
        distinct_count = len(set(sheet.columns[heading]))
        repeats_like_classes = distinct_count * MIN_ROWS_PER_CLASS <= len(sheet.lines)
        is_identifier = words[-1:] == ["id"]
        if distinct_count > 1 and not is_identifier and (heading in numeric or repeats_like_classes):
            by_cells.append(heading)
    return by_heading or by_word or by_cells


def read_labels(sheet: Sheet, targets: Sequence[str], cell_type: str | None, allows_mixed: bool = False) -> TableLabels:
    """Return the labels in a table's target columns, as flags, numbers or class names.

    Args:
        sheet: The table.
        targets: The headings of the columns that hold the labels.
        cell_type: What the task needs for each row: one CLASS, any number of TAGS (classes), or NUMBERS to regress.
            With None, the cells decide.
        allows_mixed: Whether numbers and words in one column are class names, as 1, 2 and 3a are. Otherwise a word
            among numbers is an error.
    """
    # A spreadsheet's error, such as that of a failed look-up, leaves its row without a label.
    has_failed = np.array([[cell.strip() in ERROR_VALUES for cell in sheet.columns[name]] for name in targets]).any(
        axis=0
    )
    if has_failed.any():
        cleared = {name: np.where(has_failed, "", np.array(sheet.columns[name], object)).tolist() for name in targets}
        labels = read_labels(replace(sheet, columns=sheet.columns | cleared), targets, cell_type, allows_mixed)
        return labels._replace(known=labels.known & ~has_failed)
    has_several = len(targets) > 1
    # Several columns are a yes-or-no flag for each class, unless the task or the cells show that they are numbers.
    if has_several and cell_type != NUMBERS and (cell_type or are_flag_columns(sheet, targets)):
        return flag_labels(sheet, targets, cell_type)
    if has_several or cell_type == NUMBERS:
        values = np.stack([numbers_in(sheet, heading) for heading in targets], axis=1)
        # A row counts as labelled only if none of its numbers is missing.
        return TableLabels(values, ~np.isnan(values).any(axis=1), targets)

    heading = targets[0]
    cells = sheet.columns[heading]
    if cell_type == TAGS:
        return flag_labels(sheet, targets, cell_type) if are_flags(cells) else tag_labels(cells)
    if not are_numbers(cells) or (has_words(cells) and allows_mixed):
        return class_labels(sheet, heading, cell_type)
    return number_labels(sheet, heading)


def number_labels(sheet: Sheet, heading: str) -> TableLabels:
    """Return a numeric column as labels: int64 if every number is written as an integer, and else floats.

    The result's `known` is False for each row whose number is missing. That row's value means nothing.
    """
    values = numbers_in(sheet, heading)
    known = ~np.isnan(values)
    known_cells = set(np.array(sheet.columns[heading], object)[known])
    if all(INTEGER.fullmatch(cell) for cell in known_cells):
        values = np.nan_to_num(values).astype(np.int64)
    return TableLabels(values, known)


def numbers_in(sheet: Sheet, heading: str) -> np.ndarray:
    """Return a column as floats, with NaN for a missing value. Other text, or a number beyond float32, is an error."""
    cells = sheet.columns[heading]
    values = sheet.numbers(heading)
    is_valid = np.abs(values) <= np.finfo(np.float32).max  # False for NaN too
    for row in np.flatnonzero(~is_valid).tolist():
        if normalised(cells[row]) not in MISSING_NUMBERS:
            expected = "a number like those on most lines" if are_numbers(cells) else "a number"
            raise sheet.error(row, f"the label is {cells[row]!r:.40}, not {expected}")
    return values


def flag_labels(sheet: Sheet, headings: Sequence[str], cell_type: str | None) -> TableLabels:
    """Return the labels of a table with a column of flags for each class, as int8 of shape (rows, classes).

    A value is 1 for yes, 0 for no, or UNKNOWN. A blank means no in a column without zeros, and -1 means no in a table
    without zeros. Otherwise both mean unknown. If `cell_type` is CLASS, each labelled row must mark exactly one class.
    """
    flags = np.array([np.fromiter(map(parse_flag, sheet.columns[heading]), np.int8) for heading in headings]).T
    bad_cells = np.argwhere(flags == NOT_A_FLAG)
    if len(bad_cells):
        row, column = bad_cells[0]
        heading = headings[column]
        cell = sheet.columns[heading][row]
        raise sheet.error(row, f"{heading} is {cell!r:.40}, not 0 or 1; numbers to predict need --task regress")

    column_has_zeros = (flags == 0).any(axis=0)
    flags[(flags == BLANK_FLAG) & ~column_has_zeros] = 0
    table_has_zeros = (flags == 0).any()
    # UNKNOWN is -1 and BLANK_FLAG is -2, so clipping turns both of them into unknown, or both into no.
    flags = flags.clip(min=UNKNOWN if table_has_zeros else 0)
    known = (flags != UNKNOWN).any(axis=1)  # whether each row has any label

    if cell_type == CLASS:
        flags = flags.clip(min=0)
        bad_rows = np.flatnonzero(known & (flags.sum(axis=1) != 1))
        if bad_rows.size:
            row = bad_rows[0]
            raise sheet.error(row, f"{flags[row].sum()} classes are marked, so the task is multilabel, not classify")
    elif unknown_count := np.count_nonzero(flags[known] == UNKNOWN):
        note(
            f"{unknown_count:,} labels in {sheet.path} are blank or -1, and count in neither training nor testing; "
            "0 means no"
        )
    return TableLabels(flags, known, headings)


def tags_by_cell(cells: Sequence[str]) -> dict[str, list[str]]:
    """Return the tags that each distinct cell lists.

    Semicolons, bars and commas separate the tags if any cell has one, and otherwise spaces do. A cell may also be a
    printed Python list, such as "['cat', 'dog']".
    """
    separator = TAG_SEPARATORS if any(map(TAG_SEPARATORS.search, cells)) else re.compile(r"\s")
    tags = {}
    for cell in set(cells):
        pieces = separator.split(nfc_normalized(cell).strip().strip("[]"))
        unquoted = [clean_name(piece).strip("'\"") for piece in pieces]
        tags[cell] = [tag for tag in unquoted if tag]
    return tags


def tag_labels(cells: list[str]) -> TableLabels:
    """Return multi-hot labels for a column whose cells list tags. An empty cell is a row that no class applies to."""
    tags = tags_by_cell(cells)
    classes = sorted(set().union(*tags.values()), key=natural_sort_key)
    index_of = {name: index for index, name in enumerate(classes)}
    flags = np.zeros((len(cells), len(classes)), np.int8)
    for row, cell in enumerate(cells):
        flags[row, [index_of[tag] for tag in tags[cell]]] = 1
    return TableLabels(flags, np.ones(len(cells), bool), classes)


def class_labels(sheet: Sheet, heading: str, cell_type: str | None) -> TableLabels:
    """Return a column's cells as class names. A row whose cell is blank has no label.

    `cell_type` is what the task needs the labels to be. If it is None, the task is not known yet, and cells that may be
    several labels or a measurement are refused.
    """
    cells = sheet.columns[heading]
    distinct_cells = list(dict.fromkeys(cell for cell in cells if cell.strip()))
    if cell_type is None and distinct_cells:
        refuse_likely_tags(sheet, heading, distinct_cells)
        refuse_likely_measurements(sheet, heading, distinct_cells)
    first_spellings: dict[str, str] = {}
    for cell in distinct_cells:
        first = first_spellings.setdefault(clean_name(cell), cell)
        if nfc_normalized(first) != nfc_normalized(cell):
            note(f"the labels {first!r} and {cell!r} differ only in their spaces, and are taken as one class")
    names = {cell: clean_name(cell) for cell in set(cells)}
    values = np.array([names[cell] for cell in cells])
    return TableLabels(values, values != "")


def refuse_likely_tags(sheet: Sheet, heading: str, distinct_cells: list[str]) -> None:
    """Raise a DataError if a cell of several words may be several labels, and not one class such as "polar bear".

    That is so if the column has more combinations of words than it has words, if each of the cell's words also
    appears alone, or if the cell has a semicolon, a bar or a bracket.
    `distinct_cells` are the different non-blank cells in the sheet's column under `heading`.
    """
    tags = tags_by_cell(distinct_cells)
    all_tags = set().union(*tags.values())
    lone_tags = {cell_tags[0] for cell_tags in tags.values() if len(cell_tags) == 1}
    combinations = {tuple(cell_tags) for cell_tags in tags.values()}
    has_many_combinations = len(combinations) > len(all_tags)
    for cell in distinct_cells:
        if len(tags[cell]) < 2:
            continue
        if has_many_combinations or lone_tags.issuperset(tags[cell]) or re.search(r"[;|\[]", cell):
            advice = "If these are several labels, give --task multilabel; if it is one class, --task classify"
            raise sheet.error(sheet.columns[heading].index(cell), f"{heading} is {cell!r:.60}. {advice}")


def refuse_likely_measurements(sheet: Sheet, heading: str, distinct_cells: list[str]) -> None:
    """Raise a DataError if all the cells are numbers with units, such as "5 kg", and repeat too seldom for classes."""
    cells = sheet.columns[heading]
    seldom_repeat = len(distinct_cells) * MIN_ROWS_PER_CLASS > len(cells)
    if seldom_repeat and all(NUMBER_WITH_UNIT.fullmatch(cell.strip()) for cell in distinct_cells):
        example = distinct_cells[0]
        advice = "To regress it, save plain numbers; if these are classes, give --task classify"
        raise sheet.error(cells.index(example), f"{heading} is {example!r:.40}. {advice}")
