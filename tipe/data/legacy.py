"""Data as earlier releases read and split it, so that their models and runs keep their parts."""

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.data import folders, sources
from tipe.data.assembly import Data, arranged, labelled_parts, with_test_part
from tipe.dataset import COPIES, Dataset
from tipe.errors import DataError
from tipe.formats.legacy import HELD_OUT
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.readers.labels import RawLabels, are_whole, numbered
from tipe.readers.layout import Match, Tree
from tipe.readers.options import ReadOptions
from tipe.readers.parts import Listing
from tipe.support.terminal import note
from tipe.tasks.guess import task_of_labels, task_of_values

UNKNOWN_PICTURES = (".jpe", ".mpo", ".heic", ".heif", ".hif", ".avif")


def data_of(network: Network, source: Any, options: ReadOptions) -> Data | None:
    """The parts that a model of format 1 was trained and tested on, if they came from this source."""
    if HELD_OUT in network.graph.metadata:
        with contextlib.suppress(DataError):  # that release could not read it
            data = read(source, options)
            return data if is_held_out(data.test, network) else None
    return None


def is_held_out(test: Dataset, network: Network) -> bool:
    return HELD_OUT in network.graph.metadata and network.graph.metadata[HELD_OUT] == test.fingerprint()


def was_split_without_copies(sets: Mapping[str, Dataset], network: Network) -> bool:
    """Whether the release of format 2 trained a model on these sets. It looked for no copies, and evened no class."""
    return COPIES not in network.graph.metadata and any(map(network.knows, sets.values()))


def run_parts(data: Dataset, validation: Dataset | None, fingerprint: str) -> tuple[Dataset, Dataset | None]:
    """The parts that a run of an earlier release was started on, where today's calls make others of the same files."""
    if not data.origin or data.fingerprint() == fingerprint:
        return data, validation
    for version in (2, 1):
        with contextlib.suppress(DataError):  # that release could not read it
            if (old := replayed(data, version)).fingerprint() == fingerprint:
                note(
                    "this run was started by an earlier release, and goes on with that release's split of the data; "
                    "`tipe eval` knows which images it has not seen"
                )
                return old, validation and replayed(validation, version)
    return data, validation


def replayed(data: Dataset, version: int = 1) -> Dataset:
    """What the calls that gave `data` would have given in the release of that format."""
    if not (origin := data.origin):
        return data
    whole = read(origin.source, origin.options) if version == 1 else with_test_part(origin.sets, origin.options.seed)
    data = whole.parts[origin.part]
    for kind, *arguments in origin.steps:
        data = data.subset(*arguments) if kind == "subset" else data.split(*arguments[:2])[arguments[2]]
    return data


def read(source: Any, options: ReadOptions) -> Data:
    """As for format 1. It knew no tables of labels and no masks, and split by class rather than by content."""
    options = replace(options, has_parts=False, finds_scale=False, is_old=True)
    with warnings.catch_warnings(action="ignore"):  # they are the same as today's
        found = sources.find(source, options, [sources.stored_files, any_class_folders])[0]
        if isinstance(found, sources.Pictures):
            from tipe.readers.picture_sets import ImageSpec, decode

            listings = {name: known_pictures(listing) for name, listing in found.listings.items()}
            parts = decode(found.root, listings, ImageSpec.of(options), read_drafted)
        else:
            assert isinstance(found, sources.Arrays)
            parts = arranged(found.parts, options)
        parts = {name: replace(part, hashes=None) for name, part in labelled_parts(parts, options).items()}
        raw = RawLabels.of(list(parts.values()))
        if np.asarray(raw.first.labels).dtype.kind == "U":  # it kept two Unicode forms of one name apart
            arrays, classes = numbered([np.ravel(np.asarray(part.labels)) for part in parts.values()], True)
            raw = RawLabels(arrays, replace(raw.first, classes=classes))
        if all(map(are_whole, raw.arrays)):  # they were always classes
            task = task_of_values(raw.arrays[0].astype(int))
        else:
            task = task_of_labels(raw, None, None, False)[0]
        return with_test_part(task.read_parts(parts, raw, options), options.seed)


def any_class_folders(tree: Tree, options: ReadOptions) -> Match:
    return Match(
        "class folders", "", None, tree.files, lambda: sources.Pictures(tree.root, folders.listings(tree.root))
    )


def known_pictures(listing: Listing) -> Listing:
    rows = [row for row, file in enumerate(listing.files) if not file.lower().endswith(UNKNOWN_PICTURES)]
    labels = None if listing.labels is None else listing.labels[rows]
    return listing._replace(files=[listing.files[row] for row in rows], labels=labels)


def read_drafted(record: Preparation, file: str) -> tuple[int, np.ndarray]:
    """It kept a deep colour's high byte, and ignored a drafted JPEG's box."""
    from PIL import Image

    from tipe.readers import decoding, pictures

    with decoding.opened(file) as opened:
        if isinstance(opened, Image.Image):
            opened.draft(None, (pictures.draft_side(record),) * 2)
            opened.load()
        return 0, pictures.decoded(record, opened)
