"""Migrations: what files of earlier formats say, in today's terms."""

from dataclasses import replace
from typing import Any

from tipe.graph import Graph
from tipe.graph.card import ModelCard
from tipe.graph.trained_on import UNKNOWN_IMAGES, TrainedOn
from tipe.network import Network
from tipe.tasks.guess import task_of_non_classifier

HELD_OUT = "held_out"  # metadata of format 1: the fingerprint of the test split, if `tipe train` made one
PREPARATION = "preparation"  # metadata of format 1: "digit" or "plain"
NEAR_COPIES = "near_copies"  # metadata of format 3, which tells its models from those that it took over from format 2
CHECKSUMS_IN_FORMAT_2 = 64
CHECKSUMS_IN_ONNX = 1024  # as the release of format 3 exported it


def upgrade_header(fields: dict[str, Any], version: int) -> None:
    """Change a checkpoint's header, in place, into one of today's format.

    `fields` is the header's JSON, and `version` is the format that the file was written in. Its "run" holds the state
    from which training resumes, or None. Fields that were added later get values that keep the old behaviour.
    """
    run = fields["run"]
    if version < 2:
        fields["graph"]["task"] = fields["graph"]["preparation"] = None
    if version < 2 and run:
        # `merits` has the validation scores by which the best epoch is chosen. None keeps format 1's rule: by accuracy,
        # and then by loss.
        run["progress"]["merits"] = None
        if run["settings"]["augment"]:
            # What augmentation brings in from outside the image was always black.
            run["settings"]["augment"]["fill"] = "zero"
    if version < 4 and run:
        # Each batch made one update, and only the correct predictions were summed beside the loss.
        run["progress"]["passes"] = run["progress"]["step"]
        run["progress"]["sums"] = {"accuracy": run["progress"].pop("hits")}
        # Those releases split the data in another way, which resuming must allow for.
        run["progress"]["split_may_differ"] = True
        # Whether an epoch must beat the starting model to be the best. Older formats kept this under "findings".
        run["progress"]["keeps_start"] = run["progress"].get("findings", {}).pop("keeps_start", False)
        if run["progress"]["notes"].get("freeze") == []:  # "notes" holds the options, and [] was a bare --freeze
            run["progress"]["notes"]["freeze"] = True


def upgraded(graph: Graph) -> Graph:
    """Fill in the metadata that an earlier release of tipe did not store in its files, and return the graph.

    The graph is changed in place. It may gain its preparation (how an image becomes the input) and its task. Its card's
    `trained_on`, the checksums of its training images, is marked as incomplete if that release cut it short.
    """
    card = graph.card
    other = dict(card.other)  # the metadata that today's model card has no field for
    trained_on = card.trained_on
    # Format 1 noted only whether the images are drawn digits. The rest is guessed from the input's shape.
    if other.get(PREPARATION) in ("digit", "plain") and not graph.preparation:
        guessed = Network(graph).preparation
        graph.preparation = guessed and replace(guessed, digit=other[PREPARATION] == "digit")
        trained_on = trained_on or UNKNOWN_IMAGES  # it was trained, but on which images is not recorded
    # This key shows that `tipe train` wrote the model in format 1, which stored no task.
    if HELD_OUT in other and not (graph.task or graph.classes):  # every classifier had named classes
        graph.task = task_of_non_classifier(Network(graph)).name
    if trained_on and trained_on.is_complete:
        trained_on = with_its_limit(trained_on, card)
    # This key only shows that the model was trained in format 3. `with_its_limit` has read it by now.
    other.pop(NEAR_COPIES, None)
    graph.card = replace(card, trained_on=trained_on, other=other)
    return graph


def with_its_limit(record: TrainedOn, card: ModelCard) -> TrainedOn:
    """Return an old file's record of training images, marked as incomplete if it is empty or was cut short.

    `record` holds the sorted checksums of a model's training images, and `card` is that model's metadata. Earlier
    releases kept only a fixed number of the lowest checksums, and did not note whether any were dropped. So a list of
    exactly that length is assumed to be cut, and to be complete only up to its last checksum.
    """
    count = len(record.checksums)
    if not count:
        return UNKNOWN_IMAGES
    # Models that were trained in format 3 have the key NEAR_COPIES, and were not held to format 2's limit.
    is_cut_by_format_2 = count == CHECKSUMS_IN_FORMAT_2 and NEAR_COPIES not in card.other
    # Format 3's ONNX export cut the list, unless the model had been cross-validated.
    is_cut_by_export = count == CHECKSUMS_IN_ONNX and not card.cross_validated
    return TrainedOn(record.checksums, int(record.checksums[-1])) if is_cut_by_format_2 or is_cut_by_export else record
