from . import data as data
from . import errors as errors
from . import nn as nn
from . import plots as plots
from . import zoo as zoo
from .engine.machine import get_num_threads as get_num_threads
from .engine.machine import instruction_set as instruction_set
from .engine.machine import set_num_threads as set_num_threads
from .errors import TipeError as TipeError
from .evaluation import Evaluation as Evaluation
from .formats import inspect as inspect
from .formats import load as load
from .formats import save as save
from .formats.inspection import Inspection as Inspection
from .model import Model as Model
from .ops.loss import BinaryCrossEntropy as BinaryCrossEntropy
from .ops.loss import CrossEntropy as CrossEntropy
from .ops.loss import MeanSquaredError as MeanSquaredError
from .training.augment import Augment as Augment
from .training.optimizers import SGD as SGD
from .training.optimizers import Adam as Adam
from .training.optimizers import AdamW as AdamW
from .training.schedule import Schedule as Schedule
from .training.trainer import Trainer as Trainer

__version__: str
