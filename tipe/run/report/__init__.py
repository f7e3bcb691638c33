"""A run's facts, as results.json has them, and the one page that shows them."""

from tipe.run.report.facts import Tested, duplicate_rows, facts_of, mistake_rows, suspect_rows
from tipe.run.report.page import render_report

__all__ = ["Tested", "duplicate_rows", "facts_of", "mistake_rows", "render_report", "suspect_rows"]
