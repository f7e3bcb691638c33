"""Finds what a source holds: names, archives, folders, tables and Python objects."""
