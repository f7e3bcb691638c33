from .dataset import Dataset as Dataset
from .loading import load as load
from .loading import prepare as prepare
from .sources.finding import NAMES as NAMES
from .sources.finding import holds_data as holds_data
from .splits import Data as Data
