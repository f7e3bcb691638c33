"""What a model predicts. Each task is a folder here, whose `__init__.py` puts a `Task` together from small parts."""

from tipe.tasks import keypoints as keypoints  # which registers it. `guess` imports the tasks that can be guessed
from tipe.tasks.guess import predictor_of, task_of
from tipe.tasks.task import TASKS, Task, register

__all__ = ["TASKS", "Task", "predictor_of", "register", "task_of"]
