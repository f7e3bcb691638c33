"""Provides the utilities that the rest of tipe shares: for files, memory, typed records, the terminal and text."""
