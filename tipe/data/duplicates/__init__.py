"""Finds near-duplicates, so that no split separates them.

A test image whose near-duplicate was trained on flatters the metric. `names` finds those that file names give away,
`similarity` those that only the pixels do, and `groups` joins both. docs/evaluation.md has the measurements.
"""

from tipe.data.duplicates.groups import has_duplicate_in, with_groups

__all__ = ["has_duplicate_in", "with_groups"]
