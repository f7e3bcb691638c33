"""Trainer, optimisers, schedules and augmentation. Their public names are in `tipe`."""
