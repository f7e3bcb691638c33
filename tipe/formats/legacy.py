"""What files of earlier formats say, in today's terms. `tipe.data.legacy` has how those releases split their data."""

from dataclasses import replace
from typing import Any

from tipe.graph import Graph
from tipe.network import TRAINED_ON, Network
from tipe.tasks.guess import task_of_targets

HELD_OUT = "held_out"  # metadata of format 1: the fingerprint of the test part that `tipe train` split off
PREPARATION = "preparation"  # metadata of format 1: "digit" or "plain"


def upgrade_header(fields: dict[str, Any], version: int) -> None:
    """Make a checkpoint's header one of today's format, whose run goes on as it would have."""
    graph, run = fields["graph"], fields["run"]
    if version < 2:
        graph["task"] = graph["preparation"] = None
    if version < 2 and run:
        run["progress"]["merits"] = None
        if run["settings"]["augment"]:
            run["settings"]["augment"]["fill"] = "zero"
    if run and run["progress"]["notes"].get("freeze") == []:  # a bare --freeze
        run["progress"]["notes"]["freeze"] = True


def upgraded(graph: Graph) -> Graph:
    """The graph of a checkpoint or an ONNX file, with the task and the preparation that format 1 only implied."""
    if graph.metadata.get(PREPARATION) in ("digit", "plain") and not graph.preparation:
        is_digit, guessed = graph.metadata[PREPARATION] == "digit", Network(graph).preparation
        graph.preparation = guessed and replace(guessed, digit=is_digit)
        graph.metadata.setdefault(TRAINED_ON, "")
    if HELD_OUT in graph.metadata and not (graph.task or graph.classes):  # every classifier had named classes
        graph.task = task_of_targets(Network(graph)).name
    return graph
