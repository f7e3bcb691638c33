"""What every layer uses and none owns: files, memory, typed records, the terminal and text."""
