"""What every layer uses and none owns: files, memory, typed records, progress bars and text."""
