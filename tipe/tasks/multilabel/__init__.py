"""The task `multilabel`: any number of labels for each image."""

from tipe.data.labels.kinds import TagLabels
from tipe.tasks.multilabel.calibration import ThresholdCalibrator
from tipe.tasks.multilabel.metrics import MultilabelEvaluation
from tipe.tasks.multilabel.predictor import MultilabelPredictor
from tipe.tasks.multilabel.presenter import MultilabelPresenter
from tipe.tasks.multilabel.training import LabelProbabilities, MultilabelHead, MultilabelObjective
from tipe.tasks.task import Task, register

MULTILABEL = register(
    Task(
        name="multilabel",
        metrics=MultilabelEvaluation,
        labels=TagLabels(),
        head=MultilabelHead(),
        objective=MultilabelObjective(),
        predictor=MultilabelPredictor,
        presenter=MultilabelPresenter(),
        teaching=LabelProbabilities(),
        calibrator=ThresholdCalibrator(),
    )
)
