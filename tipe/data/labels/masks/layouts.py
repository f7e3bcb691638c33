"""Recognises a folder of images with masks: in files of their own, or as outlines in an annotation tool's export."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from tipe.data.dataset import Dataset
from tipe.data.labels.masks.class_names import name_files, numbered_after_background
from tipe.data.labels.masks.pairs import Pair, Pairs, pairs_of_files
from tipe.data.options import ReadOptions
from tipe.data.sources.folder_names import IMAGE_ROLE, LABEL_ROLE, is_role_name, role_of
from tipe.data.sources.listing import is_image
from tipe.data.sources.pairing import Partners, paired
from tipe.data.sources.selection import FOLDERS_IN_OPTION, option_for
from tipe.data.sources.split_lists import list_files
from tipe.data.sources.tree import LayoutMatch, Tree
from tipe.support.system import shell_line
from tipe.support.text import counted

if TYPE_CHECKING:
    from tipe.data.files.annotations import Annotations

VOC_EXTRAS = re.compile("segmentation(object.*|class.*visualization)")  # the folders beside Pascal VOC's masks
MOST_UNNAMED_FOLDERS = 4  # among which images and masks are looked for by their content
PAIRED_SHARE = 1 / 3  # of the images, that a folder of another name must have masks for


def segmentation_match(
    name: str, evidence: str, used: list[str], list_pairs: Callable[[], Pairs], options: ReadOptions
) -> LayoutMatch:
    """Return a match for the task `segment`. Only if it is chosen and read does it call `list_pairs`."""

    def read() -> Mapping[str, Dataset]:
        """Decode the images and masks, and return a data set for each split."""
        from tipe.data.labels.masks.reading import from_files  # Pillow takes time to import

        return from_files(list_pairs(), options)

    return LayoutMatch(name, evidence, "segment", used, read)


def match_of_files(
    name: str, images: list[str], masks: list[str], partners: Partners, tree: Tree, options: ReadOptions
) -> LayoutMatch:
    """Return the match for some image files and mask files, which pair up as the `partners`."""
    evidence = counted(len(partners), "pair")
    if partners:
        image = next(iter(partners))
        evidence += f", such as {tree.relative(image)} with {tree.relative(partners[image][0])}"
    used = [*images, *masks, *name_files(tree), *list_files(tree, "segmentation")]
    match = segmentation_match(name, evidence, used, partial(pairs_of_files, tree, images, masks, partners), options)
    return match._replace(image_count=len(partners), option="--task segment")


class Roles:
    """A tree's image files by the role of their folders, such as "images", "masks" or "1st_manual".

    A file's role is that of its outermost folder which is named for images or labels. Failing that, it is that of its
    outermost folder which holds no such folder of images, or else "".

    Attributes:
        files: The files of each role.
        folders: The names of each role's folders, such as trainannot and valannot.
    """

    def __init__(self, tree: Tree) -> None:
        self.files: dict[str, list[str]] = defaultdict(list)
        self.folders: dict[str, dict[str, None]] = defaultdict(dict)
        all_steps = set(map(tree.steps, tree.all_images))
        above_images = {
            steps[: depth + 1]
            for steps in all_steps
            if any(IMAGE_ROLE.fullmatch(role_of(name)) for name in steps)
            for depth in range(len(steps))
        }
        folder_by_steps = {}
        for steps in all_steps:
            others = [
                name for depth, name in enumerate(steps) if role_of(name) and steps[: depth + 1] not in above_images
            ]
            folder_by_steps[steps] = [*filter(is_role_name, steps), *others, *steps, "."][0]
        for file in tree.all_images:
            folder = folder_by_steps[tree.steps(file)]
            role = "" if folder == "." else role_of(folder)
            self.files[role].append(file)
            self.folders[role][folder] = None

    def images(self, tree: Tree) -> list[str]:
        """Return the files in folders that are named for images, or else those in a folder without a role."""
        named = {file for role in self.files if IMAGE_ROLE.fullmatch(role) for file in self.files[role]}
        return [file for file in tree.files if file in named] or self.files.get("", [])

    def option(self, option: str, files: list[str]) -> str:
        """Return an `option` that selects some files by the folders of their roles."""
        wanted = set(files)
        roles = [role for role in self.files if not wanted.isdisjoint(self.files[role])]
        names = ["./*.*" if name == "." else name for role in roles for name in self.folders[role]]
        return shell_line([option, *names[: 2 * FOLDERS_IN_OPTION]])


def match_mask_files(tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return a match for the masks that the user named, or else one for each folder that could hold the masks."""
    roles = Roles(tree)
    if tree.chosen_labels is not None:
        masks = list(filter(is_image, tree.chosen_labels))
        if not masks:
            return []
        chosen = set(masks)
        images = (
            tree.files if options.images else [file for file in roles.images(tree) if file not in chosen] or tree.files
        )
        return [match_of_files("masks", images, masks, paired(tree, images, masks), tree, options)]

    from tipe.data.labels.masks.beside import look_like_masks  # Pillow takes time to import

    named_images = tree.files if options.images else roles.images(tree)
    candidates = (
        [named_images]
        if named_images
        else list(roles.files.values())
        if len(roles.files) <= MOST_UNNAMED_FOLDERS
        else []
    )
    has_image_folder = bool(options.images) or any(map(IMAGE_ROLE.fullmatch, roles.files))
    matches = []
    for images in candidates:
        image_set = set(images)
        for role, files in roles.files.items():
            masks = [file for file in files if file not in image_set]
            is_named = bool(named_images and LABEL_ROLE.fullmatch(role))
            is_evident = is_named and has_image_folder
            if not masks or VOC_EXTRAS.fullmatch(role) or (not is_evident and len(masks) < PAIRED_SHARE * len(images)):
                continue
            partners = paired(tree, images, masks)
            if is_evident or (
                partners.clear_count >= PAIRED_SHARE * len(images) and (is_named or look_like_masks(partners))
            ):
                match = match_of_files("folders of masks", images, masks, partners, tree, options)
                option = f"{roles.option('--images', images)} {roles.option('--labels', masks)}"
                matches.append(match._replace(option=option, is_certain=is_named))
    return matches


def match_masks_beside(tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return a match if masks lie in the same folder as their images, such as 7_mask.png beside 7.png."""
    from tipe.data.labels.masks.beside import masks_beside

    mask_of = tree.once(masks_beside) if tree.chosen_labels is None else {}
    if not mask_of:
        return []
    masks = set(mask_of.values())
    images = [file for file in tree.files if file not in masks]
    partners = Partners({image: [mask] for image, mask in mask_of.items()})
    match = match_of_files("masks beside their images", images, list(mask_of.values()), partners, tree, options)
    return [match._replace(yields_to_table=True)]


def match_outlines(tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return a match for each format in which a folder has outlines to draw masks from.

    Unless the user gave the task, every object must have been drawn as a region. Otherwise they are taken as boxes.
    """
    if not tree.others:
        return []
    from tipe.data.files import annotations

    return [
        match_of_outlines(export, tree, options)
        for export in tree.once(annotations.exports_in)
        if any(mark.outline for mark in export.marks)
        and (options.task or (all(mark.is_region for mark in export.marks) and not export.is_about_points))
    ]


def match_of_outlines(export: "Annotations", tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Return the match that draws masks from one format's annotations."""

    def list_pairs() -> Pairs:
        """Return the images with the annotations that their masks are to be drawn from."""
        from tipe.data.files import annotations

        items = annotations.placed(export, tree, "segmentation")
        pairs = [Pair(str(item.image_file), (), item.part, outlines=(item, export)) for item in items]
        return Pairs(tree.root, pairs, numbered_after_background(export.class_names), export.files)

    marks = export.marks
    evidence = f"{counted(sum(bool(mark.outline) for mark in marks), 'outline')} in {export.where(tree)}"
    return segmentation_match(f"{export.format} outlines", evidence, export.used, list_pairs, options)._replace(
        option=f"--task segment {option_for('--labels', tree, export.manifests or export.files)}",
        image_count=len(export.images),
        object_count=len(marks),
        has_manifest=bool(export.manifests),
    )


LAYOUTS = (match_mask_files, match_masks_beside, match_outlines)
