"""The task `segment`: a class for each pixel."""

from tipe.data.labels.kinds import MaskLabels
from tipe.tasks.segment.defaults import SegmentDefaults
from tipe.tasks.segment.metrics import SegmentEvaluation
from tipe.tasks.segment.predictor import SegmentPredictor
from tipe.tasks.segment.presenter import SegmentPresenter
from tipe.tasks.segment.training import PredictedMasks, SegmentHead, SegmentObjective
from tipe.tasks.task import Task, register

SEGMENT = register(
    Task(
        name="segment",
        metrics=SegmentEvaluation,
        labels=MaskLabels(),
        head=SegmentHead(),
        objective=SegmentObjective(),
        predictor=SegmentPredictor,
        presenter=SegmentPresenter(),
        defaults=SegmentDefaults,
        teaching=PredictedMasks(),
    )
)
