"""Migrations: what files of earlier formats say, in today's terms."""

from dataclasses import replace
from typing import Any

from tipe.graph import Graph
from tipe.graph.card import ModelCard
from tipe.graph.trained_on import UNKNOWN_IMAGES, TrainedOn
from tipe.network import Network
from tipe.tasks.guess import task_of_targets

HELD_OUT = "held_out"  # metadata of format 1: the fingerprint of the test split, if `tipe train` made one
PREPARATION = "preparation"  # metadata of format 1: "digit" or "plain"
NEAR_COPIES = "near_copies"  # metadata of format 3, which tells its models from those that it took over from format 2
CHECKSUMS_IN_FORMAT_2 = 64
CHECKSUMS_IN_ONNX = 1024  # as the release of format 3 exported it


def upgrade_header(fields: dict[str, Any], version: int) -> None:
    """Change a checkpoint's header, in place, into one of today's format."""
    graph = fields["graph"]
    run = fields["run"]
    if version < 2:
        graph["task"] = graph["preparation"] = None
    if version < 2 and run:
        run["progress"]["merits"] = None
        if run["settings"]["augment"]:
            run["settings"]["augment"]["fill"] = "zero"
    if version < 4 and run:
        run["progress"]["split_may_differ"] = True
        if run["progress"]["notes"].get("freeze") == []:  # a bare --freeze
            run["progress"]["notes"]["freeze"] = True


def upgraded(graph: Graph) -> Graph:
    """Return the graph of an earlier release's checkpoint or export, with what that release only implied."""
    card = graph.card
    other = dict(card.other)
    trained_on = card.trained_on
    if other.get(PREPARATION) in ("digit", "plain") and not graph.preparation:
        guessed = Network(graph).preparation
        graph.preparation = guessed and replace(guessed, digit=other[PREPARATION] == "digit")
        trained_on = trained_on or UNKNOWN_IMAGES
    if HELD_OUT in other and not (graph.task or graph.classes):  # every classifier had named classes
        graph.task = task_of_targets(Network(graph)).name
    if trained_on and trained_on.is_complete:
        trained_on = with_its_limit(trained_on, card)
    other.pop(NEAR_COPIES, None)
    graph.card = replace(card, trained_on=trained_on, other=other)
    return graph


def with_its_limit(record: TrainedOn, card: ModelCard) -> TrainedOn:
    """Return the record, marked as incomplete if its release kept no checksums, or only the lowest."""
    count = len(record.checksums)
    if not count:
        return UNKNOWN_IMAGES
    is_cut_by_format_2 = count == CHECKSUMS_IN_FORMAT_2 and NEAR_COPIES not in card.other
    is_cut_by_export = count == CHECKSUMS_IN_ONNX and not card.cross_validated
    return TrainedOn(record.checksums, int(record.checksums[-1])) if is_cut_by_format_2 or is_cut_by_export else record
