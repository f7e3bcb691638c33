"""Recognises a folder of images with boxes. There is one layout for each format of annotations."""

from collections.abc import Mapping
from functools import partial

from tipe.data.dataset import Dataset
from tipe.data.options import ReadOptions
from tipe.data.sources.tree import Layout, LayoutMatch, Tree
from tipe.support.terminal import note
from tipe.support.text import counted

BOX_FORMATS = ("coco", "voc", "yolo", "labelme", "box_table")  # the names of readers in `tipe.data.files.annotations`


def match_boxes(format_name: str, tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Return a match if the folder has boxes in that one of the `BOX_FORMATS`, and otherwise None.

    Unless the user gave the task, annotations without any object do not match. Nor do labelme files that hold only
    polygons, which are taken for masks.

    `tree` lists the folder's files. The match says what was found, and has a function that reads it.
    """
    # Without any files other than images, there are no annotations.
    if not tree.others:
        return None
    from tipe.data.files import annotations  # Pillow takes time to import

    # Each format has a parser of the same name, whose result `once` caches: the annotations, if it finds any.
    export = tree.once(getattr(annotations, format_name))
    if not export:
        return None
    # A mark is one annotated object. Its outline is a polygon or a mask, if it has more than a box.
    object_count = len(export.marks)
    outline_count = sum(bool(mark.outline) for mark in export.marks)
    is_for_masks = format_name == "labelme" and outline_count == object_count
    if not options.task and (not object_count or is_for_masks):
        return None

    def read() -> Mapping[str, Dataset]:
        """Decode the images, and return a data set for each split."""
        from tipe.data.labels.boxes.reading import from_annotations

        if outline_count and not options.task:
            note(f"{counted(outline_count, 'outline')} taken as boxes; --task segment makes masks of them")
        return from_annotations(export, tree, options)

    # Pascal VOC lists each split's images in a folder named ImageSets. `steps` gives the folders above a file.
    split_lists = [file for file in tree.others if "ImageSets" in tree.steps(file)]
    return LayoutMatch(
        name=export.format,
        evidence=f"{object_count:,} boxes in {counted(len(export.files), 'file')}",
        task="detect",
        used=export.used + split_lists,
        read=read,
        # A table of labels in the same folder is preferred, unless the boxes come from a table themselves.
        yields_to_table=format_name != "box_table",
    )


LAYOUTS: tuple[Layout, ...] = tuple(partial(match_boxes, format_name) for format_name in BOX_FORMATS)
