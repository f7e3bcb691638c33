"""Any model as a .safetensors file: its state dict, with its graph in the file's metadata.

PyTorch loads the tensors into a module that has the same names, and tipe loads the whole model.
"""

import base64
import json
from collections.abc import Callable, Mapping

import numpy as np
from safetensors.numpy import save

from tipe.checkpoint import reporting_corruption
from tipe.checkpoint.header import Entry, graph_from_json, graph_to_json
from tipe.formats.privacy import exported_card
from tipe.graph import Graph
from tipe.network.state_dict import load_state, state_of, torch_shapes
from tipe.support.files import PathLike, atomic_write

GRAPH_KEY = "tipe.model"  # of the metadata


def write(path: PathLike, graph: Graph) -> None:
    """Write a model's parameters and statistics as tensors, and all else about it as metadata."""
    description = {
        "graph": graph_to_json(graph) | {"metadata": exported_card(graph).to_metadata()},
        "tensors": [[name, tensor.role, tensor.shape] for name, tensor in graph.tensors.items()],
        # As tensors, the constants would be names that no PyTorch module expects.
        "constants": base64.b64encode(graph.constants.astype("<f4").data).decode(),
    }
    with atomic_write(path) as file:
        file.write(save(state_of(graph), {GRAPH_KEY: json.dumps(description)}))


def read(path: PathLike, metadata: Mapping[str, str], get_tensor: Callable[[str], np.ndarray]) -> Graph:
    """Return the model in a file that `write` wrote, given its `metadata` and a function that reads its tensors."""
    with reporting_corruption(path):
        description = json.loads(metadata[GRAPH_KEY])
        entries = [Entry(name, role, shape, offset=0, crc32=0) for name, role, shape in description["tensors"]]
        graph = graph_from_json(description["graph"], entries)
        graph.constants[:] = np.frombuffer(base64.b64decode(description["constants"]), "<f4")
        load_state(graph, {name: get_tensor(name) for name in torch_shapes(graph)}, strict=True)
    return graph
