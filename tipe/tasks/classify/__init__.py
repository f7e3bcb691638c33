"""The task `classify`: one class for each image."""

from tipe.data.labels.kinds import ClassLabels
from tipe.tasks.classify.calibration import ClassCalibrator
from tipe.tasks.classify.defaults import ClassifyDefaults
from tipe.tasks.classify.metrics import ClassifyEvaluation
from tipe.tasks.classify.predictor import ClassifyPredictor
from tipe.tasks.classify.presenter import ClassifyPresenter
from tipe.tasks.classify.training import ClassifyHead, ClassifyObjective, SharpenedLabels
from tipe.tasks.task import Task, register

CLASSIFY = register(
    Task(
        name="classify",
        metrics=ClassifyEvaluation,
        labels=ClassLabels(),
        head=ClassifyHead(),
        objective=ClassifyObjective(),
        predictor=ClassifyPredictor,
        presenter=ClassifyPresenter(),
        defaults=ClassifyDefaults,
        teaching=SharpenedLabels(),
        calibrator=ClassCalibrator(),
    )
)
