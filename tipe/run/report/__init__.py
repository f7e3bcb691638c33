"""A run's facts, as results.json has them, and the one page that shows them."""

from tipe.run.report.facts import duplicate_rows, facts_of, suspect_rows
from tipe.run.report.page import render_report

__all__ = ["duplicate_rows", "facts_of", "render_report", "suspect_rows"]
