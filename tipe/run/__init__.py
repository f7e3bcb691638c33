"""What each command does, as one call. `train.py` shows the stages of a run, and each stage has a module here."""
