"""The kinds of label, and how each is read."""
