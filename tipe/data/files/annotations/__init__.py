"""Reads boxes and outlines as annotation tools export them, with a module for each format.

Each of `voc`, `coco`, `labelme`, `yolo` and `box_table` takes the files of a folder. It returns their `Annotations`,
or None if none of the files is in its format.
"""

from tipe.data.files.annotations.box_tables import box_table
from tipe.data.files.annotations.coco_json import coco
from tipe.data.files.annotations.common import CORNERS, Annotated, Annotations, Mark
from tipe.data.files.annotations.labelme_json import labelme
from tipe.data.files.annotations.placing import DRAWN, doubt_of_turns, is_stored, placed
from tipe.data.files.annotations.voc_xml import voc
from tipe.data.files.annotations.yolo_text import yolo

__all__ = [
    "CORNERS",
    "DRAWN",
    "Annotated",
    "Annotations",
    "Mark",
    "box_table",
    "coco",
    "doubt_of_turns",
    "is_stored",
    "labelme",
    "placed",
    "voc",
    "yolo",
]
