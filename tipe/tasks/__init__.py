"""What a model predicts. Each task is a folder here, around a subclass of `Task`."""

from tipe.network import Network
from tipe.tasks.base import TASKS, Task
from tipe.tasks.guess import task_of_network

__all__ = ["TASKS", "Task", "task_of"]


def task_of(network: Network) -> Task:
    """The task that a network states or suggests, bound to it."""
    return task_of_network(network)(network)
