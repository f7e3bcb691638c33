"""The task `detect`: where the objects in an image are, and how many there are."""

from tipe.data.labels.kinds import BoxLabels
from tipe.tasks.detect.defaults import DetectDefaults
from tipe.tasks.detect.metrics import DetectEvaluation
from tipe.tasks.detect.predictor import DetectPredictor
from tipe.tasks.detect.presenter import DetectPresenter
from tipe.tasks.detect.training import DetectHead, DetectObjective, PredictedBoxes, ScoreCalibrator
from tipe.tasks.task import Task, register

DETECT = register(
    Task(
        name="detect",
        metrics=DetectEvaluation,
        labels=BoxLabels(),
        head=DetectHead(),
        objective=DetectObjective(),
        predictor=DetectPredictor,
        presenter=DetectPresenter(),
        defaults=DetectDefaults,
        teaching=PredictedBoxes(),
        calibrator=ScoreCalibrator(),
    )
)
