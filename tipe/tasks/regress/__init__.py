"""The task `regress`: numbers for each image, in the user's own units."""

from tipe.tasks.regress.metrics import RegressionEvaluation
from tipe.tasks.regress.predictor import RegressionPredictor
from tipe.tasks.regress.presenter import RegressionPresenter
from tipe.tasks.regress.training import RegressionDefaults, RegressionHead, RegressionObjective
from tipe.tasks.task import Task, register

REGRESS = register(
    Task(
        name="regress",
        metrics=RegressionEvaluation,
        head=RegressionHead(),
        objective=RegressionObjective(),
        predictor=RegressionPredictor,
        presenter=RegressionPresenter(),
        defaults=RegressionDefaults,
    )
)
