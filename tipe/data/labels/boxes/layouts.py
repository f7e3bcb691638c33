"""The layouts of pictures with boxes: one for each format of annotations."""

from functools import partial
from typing import Any

from tipe.data.options import ReadOptions
from tipe.data.sources.tree import Layout, LayoutMatch, Tree
from tipe.support.terminal import note
from tipe.support.text import counted


def boxes(format: str, tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """labelme's polygons are taken for masks, unless the task is given."""
    if not tree.others:
        return None
    from tipe.data.files import annotations  # Pillow takes time to import

    if not (found := tree.once(getattr(annotations, format))) or not (found.marks or options.task):
        return None
    outlines = sum(bool(mark.outline) for mark in found.marks)
    if format == "labelme" and outlines == len(found.marks) and not options.task:
        return None

    def read() -> Any:
        from tipe.data.labels.boxes.reading import from_annotations

        if outlines and not options.task:
            note(f"{counted(outlines, 'outline')} taken as boxes; --task segment makes masks of them")
        return from_annotations(found, tree, options)

    lists = [file for file in tree.others if "ImageSets" in tree.steps(file)]
    evidence = f"{len(found.marks):,} boxes in {counted(len(found.files), 'file')}"
    return LayoutMatch(
        found.format, evidence, "detect", found.used + lists, read, yields_to_table=format != "box_table"
    )


LAYOUTS: tuple[Layout, ...] = tuple(partial(boxes, name) for name in ("coco", "voc", "yolo", "labelme", "box_table"))
