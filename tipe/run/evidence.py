"""The third stage of a run: measure, on the training split, all that its settings are chosen by."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.run import models, probe
from tipe.run.facts import Evidence, ProbeResult
from tipe.run.reading import LoadedData
from tipe.run.resolve import resolve
from tipe.run.start import Start
from tipe.run.workspace import Workspace
from tipe.support.text import counted
from tipe.tasks.mirroring import names_a_side


def gather_evidence(given: Mapping[str, Any], start: Start, source: LoadedData, workspace: Workspace) -> Evidence:
    """Measure what the run's open settings are chosen by: facts about the labels, and a probe of any backbone.

    The probe is a cross-validated ridge regression on a frozen pretrained backbone's features, which stands in for the
    head. The features stay in `workspace.store`, for training to use.

    Args:
        given: The settings that the user gave.
        start: The model that the run starts from and its teacher, if it has them.
        source: The run's data. Only the training split is measured.
        workspace: The run's folder and its cache of features.
    """
    task = source.task
    train = source.data.train
    task_defaults = task.defaults.measure(train, start.model.network if start.model else None)
    if not start.is_probed_for(task):
        return Evidence(task_defaults)

    workspace.say(f"Running the frozen backbone on {counted(len(train), 'training image')}.")
    backbone = probe.Backbone.of(given, start, task, train, workspace.store)
    labelled = probe.ProbeData(task, train)
    best = probe.best_probe(backbone, labelled)
    # A free head is a new dense layer, so the run may choose its form: which of the backbone's stages it sees.
    head_inputs = models.head_inputs(best.features, standardised=backbone.has_free_head)
    result = ProbeResult(
        form=best.form if backbone.has_free_head else None,
        penalty=best.penalty,
        correlation=best.ridge.correlation,
        feature_count=head_inputs.shape[1],
        feature_sum=float(np.abs(head_inputs).sum(axis=1).mean()),
    )

    # Test whether flips or crops make the probe mislabel images. That costs forward passes, so an augmentation is
    # tested only if a draft of the run's settings would use it by default. A `crop` of 1 keeps the whole image.
    draft = resolve(given, start.summary, source.summary, Evidence(task_defaults, result)).recipe
    if draft.flip and "flip" not in given and not start.teacher:
        # Mirroring would turn a class such as "left_hand" into another.
        has_sided_class = any(map(names_a_side, train.classes or ()))
        result = replace(result, flips_harm=has_sided_class or probe.flips_harm(backbone, labelled, best))
    if draft.crop and draft.crop < 1 and "crop" not in given and not start.teacher:
        result = replace(result, crops_harm=probe.crops_harm(draft.crop, backbone, labelled, best))
    return Evidence(task_defaults, result)
