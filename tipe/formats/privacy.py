"""Keeps the checksums of the training images out of exports, since they tell anyone whether an image was trained on.

An export holds only a digest of the weights. `tipe eval` still needs the checksums, and finds them under that digest
in the cache of the machine that made the export, or in the best.tipe that lies beside it.
"""

import contextlib
import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

from tipe.errors import TipeError
from tipe.formats import checkpoint
from tipe.graph import Graph
from tipe.graph.card import ModelCard
from tipe.graph.trained_on import UNKNOWN_IMAGES, TrainedOn
from tipe.support.cache import cache_folder
from tipe.support.files import reading, replacing
from tipe.support.run_files import BEST


def model_id(graph: Graph) -> str:
    return hashlib.sha256(graph.values.data).hexdigest()[:32]


def exported_card(graph: Graph) -> ModelCard:
    """Return the graph's card as an export may hold it, and keep the checksums that this lacks in the cache."""
    if graph.card.trained_on is None:
        return graph.card
    identifier = model_id(graph)
    with contextlib.suppress(TipeError), replacing(cache_folder("trained-on") / identifier) as file:  # it is optional
        file.write(json.dumps(ModelCard(graph.card.trained_on).to_metadata()).encode())
    return replace(graph.card, trained_on=UNKNOWN_IMAGES, model_id=identifier)


def restore_trained_on(graph: Graph, path: Path) -> None:
    """Give the graph of the export at `path` its checksums back, if this machine has them."""
    identifier = graph.card.model_id or ""
    if re.fullmatch("[0-9a-f]{32}", identifier):
        record = record_in_cache(identifier) or record_in_checkpoint(identifier, path.with_name(BEST))
        graph.card = replace(graph.card, trained_on=record or graph.card.trained_on, model_id=None)


def record_in_cache(identifier: str) -> TrainedOn | None:
    with contextlib.suppress(TipeError, ValueError), reading(cache_folder("trained-on") / identifier) as file:
        return ModelCard.from_metadata(json.load(file)).trained_on
    return None


def record_in_checkpoint(identifier: str, path: Path) -> TrainedOn | None:
    with contextlib.suppress(TipeError):
        graph = checkpoint.read(path).graph
        if model_id(graph) == identifier:
            return graph.card.trained_on
    return None
