"""Reads boxes, outlines and keypoints as annotation tools export them, with a module for each format.

Each of the `READERS` takes the files of a folder. It returns their `Annotations`, or None if none of the files is in
its format.
"""

from collections.abc import Callable

from tipe.data.files.annotations.box_tables import box_table
from tipe.data.files.annotations.coco_json import coco, coco_keypoints
from tipe.data.files.annotations.common import CORNERS, Annotated, Annotations, Mark
from tipe.data.files.annotations.cvat_xml import cvat
from tipe.data.files.annotations.deeplabcut_csv import deeplabcut
from tipe.data.files.annotations.label_studio import label_studio
from tipe.data.files.annotations.labelme_json import labelme
from tipe.data.files.annotations.placing import DRAWN, DRAWN_POINTS, doubt_of_turns, is_stored, placed
from tipe.data.files.annotations.point_tables import point_table
from tipe.data.files.annotations.small_formats import create_ml, hugging_face
from tipe.data.files.annotations.voc_xml import voc
from tipe.data.files.annotations.yolo_text import yolo
from tipe.data.sources.tree import Tree

__all__ = [
    "CORNERS",
    "DRAWN",
    "DRAWN_POINTS",
    "Annotated",
    "Annotations",
    "Mark",
    "doubt_of_turns",
    "exports_in",
    "is_stored",
    "placed",
    "point_exports_in",
]

READERS: tuple[Callable[[Tree], Annotations | None], ...] = (
    coco,
    voc,
    yolo,
    labelme,
    cvat,
    label_studio,
    create_ml,
    hugging_face,
    box_table,
)


def exports_in(tree: Tree) -> list[Annotations]:
    """Return the annotations that a folder holds in each format."""
    return [export for reader in READERS if (export := reader(tree))]


def point_exports_in(tree: Tree, is_wanted: bool) -> list[Annotations]:
    """Return a folder's annotations of keypoints. If those are `is_wanted`, it may be mainly about something else."""
    exports = [export for export in tree.once(exports_in) if export.is_about_points or is_wanted]
    exports = [export for export in exports if any(mark.points for mark in export.marks)]
    exports += filter(None, [deeplabcut(tree), point_table(tree, is_wanted)])
    if is_wanted and not exports:
        exports += filter(None, [coco_keypoints(tree)])
    return exports
