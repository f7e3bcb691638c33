"""Chooses among the ways in which a folder can be read, or stops and asks.

1. A set's own manifest is the authority.
2. Without one, a reading must account for the files. If another could as well be meant, the user must say which.
3. What the user names with `--images` and `--labels` is never second-guessed.
"""

import os

from tipe.data.options import ReadOptions
from tipe.data.sources.general_layouts import CLASS_FOLDERS, TABLE_OF_LABELS
from tipe.data.sources.tree import LayoutMatch, Tree
from tipe.errors import DataError
from tipe.support.terminal import note

RIVAL_SHARE = 1 / 3  # of the images that the widest reading labels, from which another reading is a rival
TOLERATED_STRAY_IMAGES = 20  # so many may always lie outside the folders that a layout uses


def choose(matches: list[LayoutMatch], tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Return the match to read a folder by, with a note about each of the others.

    Raises:
        DataError: If only the user can choose, or if the one match would leave most of the images unused.
    """
    matches = [match for match in matches if not any(is_piece_of(match, other) for other in matches)]
    if len({match.task for match in matches} - {None}) > 1:  # one folder may then hold the labels of both tasks
        matches = list(map(with_task_option, matches))
    rivals = rivals_among(matches, options)
    best = rivals[0]
    # Several exports of the same labels are no choice.
    are_alike = best.object_count and all(
        (rival.task, rival.object_count) == (best.task, best.object_count) for rival in rivals
    )
    if not best.is_certain or (len(rivals) > 1 and not are_alike):
        raise choice_error(rivals, tree)
    for other in matches:
        if other is not best and other.is_certain and not (best.has_manifest and other.name == CLASS_FOLDERS):
            note(
                f"{tree.root} is read as {best.name}. It also has {other.name} ({other.evidence}); "
                f"{other.option} reads that"
            )
    if not (best.has_manifest or tree.is_chosen or options.task):
        refuse_many_strays(best, tree)
    return best


def with_task_option(match: LayoutMatch) -> LayoutMatch:
    """Return a match whose option names its task, if it has one."""
    if not match.task or match.option.startswith("--task"):
        return match
    return match._replace(option=f"--task {match.task} {match.option}")


def is_piece_of(match: LayoutMatch, other: LayoutMatch) -> bool:
    """Return whether a match is for the same task as the `other`, and uses only some of its files."""
    return bool(match.task) and match.task == other.task and set(match.used) < set(other.used)


def rivals_among(matches: list[LayoutMatch], options: ReadOptions) -> list[LayoutMatch]:
    """Return the matches that could each be what the user means."""
    general = [match for match in matches if not match.task]
    if general and (options.is_for_trained_model or any(match.name == TABLE_OF_LABELS for match in general)):
        return general
    if any(match.has_manifest for match in matches):
        matches = [match for match in matches if match.task and match.is_certain]
    most_images = max(match.image_count for match in matches)
    rivals = [match for match in matches if match.has_manifest or match.image_count >= RIVAL_SHARE * most_images]
    # Class folders count each folder of masks as images, so their number is no reason to pass such a folder over.
    if [match.name for match in rivals] == [CLASS_FOLDERS]:
        class_images = set(rivals[0].used)
        rivals += [match for match in matches if not match.is_certain and class_images.issuperset(match.used)]
    # An annotation tool's files name the classes themselves, and class folders would leave all of them unused.
    if any(match.object_count for match in rivals):
        return [match for match in rivals if match.task and match.is_certain]
    return rivals


def choice_error(rivals: list[LayoutMatch], tree: Tree) -> DataError:
    """Return the error that shows each reading, with the option that chooses it."""
    width = max(len(match.option) for match in rivals)
    lines = [f"  {match.option:{width}}  {match.name}: {match.evidence}" for match in rivals]
    problem = (
        "can be read in several ways. Say which" if len(rivals) > 1 else "has no usual layout. If this is right, say so"
    )
    return DataError("\n".join([f"{tree.root} {problem}:", *lines, f"It has {tree.description()}"]))


def refuse_many_strays(match: LayoutMatch, tree: Tree) -> None:
    """Raise a DataError if a match leaves so many images unused that it probably fits only a part of the data.

    Images in a folder that the match uses do not count, nor do those of a split, such as an unlabelled test/.
    """
    used_folders = {os.path.dirname(file) for file in match.used}
    strays = [file for file in tree.files if os.path.dirname(file) not in used_folders and not tree.split_of(file)]
    if len(strays) > max(len(match.used), TOLERATED_STRAY_IMAGES):
        raise DataError(
            f"{tree.root} looks like {match.name} ({match.evidence}), but that leaves {len(strays):,} images unused, "
            f"such as {strays[0]}. To go on without them, give {match.option}"
        )
