"""The task `restore`: an image for each image, as in denoising, deblurring or enlarging."""

from tipe.data.labels.kinds import ImageLabels
from tipe.tasks.restore.metrics import RestorationEvaluation
from tipe.tasks.restore.predictor import RestorationPredictor
from tipe.tasks.restore.presenter import RestorationPresenter
from tipe.tasks.restore.training import RestorationDefaults, RestorationHead, RestorationObjective
from tipe.tasks.task import Task, register

RESTORE = register(
    Task(
        name="restore",
        metrics=RestorationEvaluation,
        labels=ImageLabels(),
        head=RestorationHead(),
        objective=RestorationObjective(),
        predictor=RestorationPredictor,
        presenter=RestorationPresenter(),
        defaults=RestorationDefaults,
    )
)
