"""Pictures of a run, a model and its data. Each returns its figure, and writes it to `path` if there is one."""

from tipe.plots.images import filters, preview
from tipe.plots.masks import overlays
from tipe.plots.results import confusion, curves, mistakes, precision_recall, report, scatter

__all__ = ["confusion", "curves", "filters", "mistakes", "overlays", "precision_recall", "preview", "report", "scatter"]
