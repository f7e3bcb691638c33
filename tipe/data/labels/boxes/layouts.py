"""Recognises a folder of images with boxes, in any format of annotations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tipe.data.dataset import Dataset
from tipe.data.options import ReadOptions
from tipe.data.sources.selection import option_for
from tipe.data.sources.split_lists import list_files
from tipe.data.sources.tree import LayoutMatch, Tree
from tipe.support.terminal import note
from tipe.support.text import counted

if TYPE_CHECKING:
    from tipe.data.files.annotations import Annotations


def match_boxes(tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return a match for each format in which a folder has boxes.

    Unless the user gave the task, annotations do not match if they have no object, only regions, or keypoints.
    """
    if not tree.others:
        return []
    from tipe.data.files import annotations  # Pillow takes time to import

    exports = tree.once(annotations.exports_in)
    return [
        match_for(export, tree, options)
        for export in exports
        if options.task or not (export.is_about_points or all(mark.is_region for mark in export.marks))
    ]


def match_for(export: "Annotations", tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Return the match that reads one format's annotations as boxes."""
    marks = export.marks

    def read() -> Mapping[str, Dataset]:
        """Decode the images, and return a data set for each split."""
        from tipe.data.labels.boxes.reading import from_annotations

        outline_count = sum(bool(mark.outline) for mark in marks)
        if outline_count and not options.task:
            note(f"{counted(outline_count, 'outline')} taken as boxes; --task segment makes masks of them")
        return from_annotations(export, tree, options)

    return LayoutMatch(
        name=export.format,
        evidence=f"{len(marks):,} boxes in {export.where(tree)}",
        task="detect",
        used=[*export.used, *list_files(tree, "main")],
        read=read,
        option=f"--task detect {option_for('--labels', tree, export.manifests or export.files)}",
        image_count=len(export.images),
        object_count=len(marks),
        has_manifest=bool(export.manifests),
        yields_to_table=export.format != "a table of boxes",
    )


LAYOUTS = (match_boxes,)
