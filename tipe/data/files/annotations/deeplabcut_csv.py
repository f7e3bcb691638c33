"""Reads the CSV files of DeepLabCut and Lightning Pose, which have a row for each frame.

Their header has the rows `scorer`, `bodyparts` and `coords`, and `individuals` too in a project of several animals.
An image's path takes one column, or one for each of its parts.
"""

import contextlib
import itertools
from collections import defaultdict
from pathlib import Path

from tipe.data.files import sheet
from tipe.data.files.annotations.box_tables import HEADER_SEARCH_ROWS
from tipe.data.files.annotations.common import Annotated, Annotations, Keypoint, Mark, at, class_name, parsing
from tipe.data.files.annotations.point_tables import PointColumns, points_under
from tipe.data.files.sheet import Sheet
from tipe.data.sources import tables
from tipe.data.sources.folder_names import split_in
from tipe.data.sources.tree import Tree
from tipe.errors import DataError
from tipe.support.text import counted, listed

HEADER = ("scorer", "bodyparts", "coords")  # what each of its rows starts with
COORDINATES = ("x", "y", "visible")
SCORE = "likelihood"  # the third of a point's columns in a file of predictions
COPIES_FOLDER = "training-datasets"  # where DeepLabCut keeps merged copies of the labels, which may be out of date
NO_INDIVIDUAL = "single"  # owns the points that are on no animal, such as an arena's corners
HELD_OUT_ENDING = "_new"  # of the stem of Lightning Pose's test labels


def deeplabcut(tree: Tree) -> Annotations | None:
    """Return the keypoints in a folder's DeepLabCut files, or None if it has none.

    Its predictions are passed over. So is a frame without any of several points, which is yet to be labelled.
    """
    headers = {file: header for file in tree.label_files(".csv") if (header := header_of(file))}
    files = [file for file, header in headers.items() if SCORE not in header[-1]]
    if headers and not files and tree.chosen_labels:
        raise DataError(
            f"{min(headers)} holds predictions, which are no ground truth. Once you have checked its points, delete "
            f"its columns `{SCORE}` to say so"
        )
    files = [file for file in files if COPIES_FOLDER not in tree.steps(file)] or files
    items = []
    names: list[str] = []
    for file in files:
        with parsing(file, "as DeepLabCut's labels"):
            its_names, its_items = contents_of(file, headers[file], tree)
        names += [name for name in its_names if name not in names]
        items += its_items
    if not items:
        return None

    notes = []
    blank = [item.source for item in items if not item.marks]
    if len(names) > 1 and 0 < len(blank) < len(items):
        notes.append(f"{counted(len(blank), 'frame')} without any point, left out as unlabelled: {listed(blank, 5)}")
        items = [item for item in items if item.marks]
    return Annotations(
        "DeepLabCut", items, files, manifests=tuple(files), notes=tuple(notes), declared_points=tuple(names)
    )


def header_of(file: str) -> list[list[str]]:
    """Return a table's rows in lower case down to `coords`, if its header is DeepLabCut's; or else an empty list."""
    # The reader of tables of labels reports what is wrong with any other file.
    with contextlib.suppress(DataError), sheet.open_rows(Path(file)) as (rows, _):
        start = [[cell.strip().lower() for cell in cells] for _, cells in itertools.islice(rows, HEADER_SEARCH_ROWS)]
        for length in range(2, len(start) + 1):
            if (start[length - 2][0], start[length - 1][0]) == HEADER[1:]:
                return start[:length]
    return []


def contents_of(file: str, header: list[list[str]], tree: Tree) -> tuple[list[str], list[Annotated]]:
    """Return the names of a file's points, and the annotations of each frame."""
    header_length = len(header)
    has_individuals = header_length > 2 and header[-3][0] == "individuals"
    with sheet.open_rows(Path(file)) as (rows, delimiter):
        lines, all_columns = tables.as_columns(rows, Path(file))
    path_width = 1 + len(list(itertools.takewhile(lambda cells: not cells[header_length - 1], all_columns[1:])))
    path_parts = zip(*(cells[header_length:] for cells in all_columns[:path_width]), strict=True)
    paths = ["/".join(filter(None, map(str.strip, parts))) for parts in path_parts]

    table = Sheet(Path(file), delimiter, lines[header_length:], {})
    names_by_individual: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for number, cells in enumerate(all_columns[path_width:], path_width + 1):
        *individual, name, coordinate = map(str.strip, cells[header_length - 2 - has_individuals : header_length])
        coordinate = coordinate.lower()
        if coordinate not in COORDINATES:
            continue
        with at(f"column {number}"):
            name = class_name(name)
            heading = " ".join([*individual, name, coordinate])
            if heading in table.columns:
                raise ValueError(f"{heading!r:.80} is the heading of an earlier column too")
        table.columns[heading] = cells[header_length:]
        names_by_individual["".join(individual)][name] = None

    points = {
        individual: points_of(table, individual, list(names)) for individual, names in names_by_individual.items()
    }
    unowned = points.pop(NO_INDIVIDUAL, [[] for _ in paths])
    stem = Path(file).stem
    split = "test" if stem.endswith(HELD_OUT_ENDING) else split_in(stem)
    items = []
    for row, (path, image) in enumerate(zip(paths, tree.images_for(file, paths), strict=True)):
        marks = [Mark.of_subject(rows[row]) for rows in points.values() if rows[row]]
        marks += [Mark.of_point(*point) for point in unowned[row]]
        items.append(Annotated(f"{path} in {file}", image, marks, part=split))
    return [name for names in names_by_individual.values() for name in names], items


def points_of(table: Sheet, individual: str, names: list[str]) -> list[list[Keypoint]]:
    """Return one individual's visible points in each row."""
    columns = []
    for name in names:
        x, y, visible = (f"{individual} {name} {coordinate}".strip() for coordinate in COORDINATES)
        if not {x, y} <= table.columns.keys():
            raise ValueError(f"{name!r:.80} needs both a column `x` and a column `y`")
        columns.append(PointColumns(name, x, y, visible if visible in table.columns else None))
    return points_under(table, columns)
