"""Figures of a run, a model and its data. Each function returns its figure, and writes it to any `path`."""

from tipe.plots.images import filters, preview
from tipe.plots.results import curves, mistakes, overlays, report
from tipe.tasks.classify.plots import confusion
from tipe.tasks.multilabel.plots import precision_recall
from tipe.tasks.regress.plots import scatter

__all__ = ["confusion", "curves", "filters", "mistakes", "overlays", "precision_recall", "preview", "report", "scatter"]
