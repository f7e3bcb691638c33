"""The task `keypoints`: where some named points of one subject are, such as an animal's snout and paws."""

from tipe.data.labels.kinds import PointLabels
from tipe.tasks.keypoints.defaults import KeypointDefaults
from tipe.tasks.keypoints.metrics import KeypointEvaluation
from tipe.tasks.keypoints.predictor import KeypointPredictor
from tipe.tasks.keypoints.presenter import KeypointPresenter
from tipe.tasks.keypoints.training import KeypointHead, KeypointObjective, PredictedPoints, VisibilityCalibrator
from tipe.tasks.task import Task, register

register(
    Task(
        name="keypoints",
        metrics=KeypointEvaluation,
        labels=PointLabels(),
        head=KeypointHead(),
        objective=KeypointObjective(),
        predictor=KeypointPredictor,
        presenter=KeypointPresenter(),
        defaults=KeypointDefaults,
        teaching=PredictedPoints(),
        calibrator=VisibilityCalibrator(),
    )
)
