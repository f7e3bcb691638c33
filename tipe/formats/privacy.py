"""Keeps the checksums of the training images out of exports, since they tell anyone whether an image was trained on.

An export holds only a digest of the weights. `tipe eval` still needs the checksums, and finds them under that digest
in the cache of the machine that made the export, or in the best.tipe that lies beside it.
"""

import contextlib
import hashlib
import json
import re
from pathlib import Path

from tipe.errors import TipeError
from tipe.formats import checkpoint
from tipe.graph import Graph
from tipe.graph.trained_on import KNOWN_UP_TO, TRAINED_ON, TrainedOn
from tipe.support.cache import cache_folder
from tipe.support.files import reading, replacing

MODEL_ID = "model_id"  # metadata of an export


def model_id(graph: Graph) -> str:
    return hashlib.sha256(graph.values.data).hexdigest()[:32]


def exported_metadata(graph: Graph) -> dict[str, str]:
    """Return the graph's metadata as an export may hold it, and keep what that lacks in the cache."""
    if TRAINED_ON not in graph.metadata:
        return dict(graph.metadata)
    identifier = model_id(graph)
    with contextlib.suppress(TipeError), replacing(cache_folder("trained-on") / identifier) as file:  # it is optional
        file.write(json.dumps(TrainedOn.of(graph.metadata).as_metadata()).encode())
    return graph.metadata | {TRAINED_ON: "", KNOWN_UP_TO: "-1", MODEL_ID: identifier}


def restore_trained_on(graph: Graph, path: Path) -> None:
    """Give the graph of the export at `path` its checksums back, if this machine has them."""
    identifier = graph.metadata.get(MODEL_ID, "")
    if not re.fullmatch("[0-9a-f]{32}", identifier):
        return
    record = record_in_cache(identifier) or record_in_checkpoint(identifier, path.with_name("best.tipe"))
    del graph.metadata[MODEL_ID]
    if record:
        graph.metadata.pop(KNOWN_UP_TO, None)
        graph.metadata |= record.as_metadata()


def record_in_cache(identifier: str) -> TrainedOn | None:
    with contextlib.suppress(TipeError, ValueError), reading(cache_folder("trained-on") / identifier) as file:
        return TrainedOn.of(json.load(file))
    return None


def record_in_checkpoint(identifier: str, path: Path) -> TrainedOn | None:
    with contextlib.suppress(TipeError):
        graph = checkpoint.read(path).graph
        if model_id(graph) == identifier:
            return TrainedOn.of(graph.metadata)
    return None
