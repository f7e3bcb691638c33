"""Recognises a folder of images with keypoints, in any format of annotations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tipe.data.dataset import Dataset
from tipe.data.options import ReadOptions
from tipe.data.sources.selection import option_for
from tipe.data.sources.split_lists import list_files
from tipe.data.sources.tree import LayoutMatch, Tree
from tipe.support.text import counted

if TYPE_CHECKING:
    from tipe.data.files.annotations import Annotations


def match_points(tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return a match for each format in which a folder has keypoints."""
    if not tree.others:
        return []
    from tipe.data.files import annotations  # Pillow takes time to import

    return [match_for(export, tree, options) for export in annotations.point_exports_in(tree, bool(options.task))]


def match_for(export: "Annotations", tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Return the match that reads one format's annotations as keypoints."""

    def read() -> Mapping[str, Dataset]:
        """Decode the images, and return a data set for each split."""
        from tipe.data.labels.points.reading import from_annotations

        return from_annotations(export, tree, options)

    count = sum(len(mark.points) for mark in export.marks)
    return LayoutMatch(
        name=export.format,
        evidence=f"{counted(count, 'point')} in {export.where(tree)}",
        task="keypoints",
        used=[*export.used, *list_files(tree)],
        read=read,
        option=f"--task keypoints {option_for('--labels', tree, export.manifests or export.files)}",
        image_count=len(export.images),
        object_count=count,
        has_manifest=bool(export.manifests),
    )


LAYOUTS = (match_points,)
