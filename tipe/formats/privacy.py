"""Keeps the checksums of the training images out of exports, since they tell anyone whether an image was trained on.

An export holds only a digest of the weights. `tipe eval` still needs the checksums, and finds them under that digest
in the cache of the machine that made the export, or in the best.tipe that lies beside it.
"""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path

from tipe import checkpoint
from tipe.errors import TipeError
from tipe.graph import Graph
from tipe.graph.card import ModelCard
from tipe.graph.trained_on import UNKNOWN_IMAGES, TrainedOn
from tipe.support.cache import cache_folder
from tipe.support.files import atomic_write, reading
from tipe.support.run_files import BEST


def model_id(graph: Graph) -> str:
    """Return a digest of a graph's parameters and running statistics, which links an export to its checkpoint."""
    return graph.digest()[:32]


def exported_card(graph: Graph) -> ModelCard:
    """Return the graph's card without its training images' checksums, and save those in this machine's cache.

    The card is the model's metadata. Its `trained_on` holds the training images' checksums, which would tell anyone
    whether an image was trained on. An export has a digest of the weights instead, by which `restore_trained_on` finds
    them again.
    """
    if graph.card.trained_on is None:
        return graph.card
    identifier = model_id(graph)
    with (
        contextlib.suppress(TipeError),
        atomic_write(cache_folder("trained-on") / identifier) as file,
    ):  # the export goes ahead even if the cache cannot be written
        file.write(json.dumps(ModelCard(graph.card.trained_on).to_metadata()).encode())
    return replace(graph.card, trained_on=UNKNOWN_IMAGES, model_id=identifier)


def restore_trained_on(graph: Graph, path: Path) -> None:
    """Give the graph of the export at `path` its checksums back, if this machine has them.

    These are the checksums of the training images, by which evaluation avoids scoring on them. An export holds only
    `model_id`, a digest of its weights. That is looked up in the cache, and then in the best.tipe beside the export.
    """
    identifier = graph.card.model_id or ""
    # The identifier comes from the file and becomes part of a path, so only a real digest is accepted.
    if re.fullmatch("[0-9a-f]{32}", identifier):
        record = record_in_cache(identifier) or record_in_checkpoint(identifier, path.with_name(BEST))
        graph.card = replace(graph.card, trained_on=record or graph.card.trained_on, model_id=None)


def record_in_cache(identifier: str) -> TrainedOn | None:
    """Return the training images' checksums that were cached under this digest of a model's weights, or None."""
    with contextlib.suppress(TipeError, ValueError), reading(cache_folder("trained-on") / identifier) as file:
        return ModelCard.from_metadata(json.load(file)).trained_on
    return None


def record_in_checkpoint(identifier: str, path: Path) -> TrainedOn | None:
    """Return the training images' checksums in the checkpoint at `path`, or None if it is unreadable or has none.

    The result is also None unless its weights have the digest `identifier`, since it is then another model.
    """
    with contextlib.suppress(TipeError):
        graph = checkpoint.read(path).graph
        if model_id(graph) == identifier:
            return graph.card.trained_on
    return None
