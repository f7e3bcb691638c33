"""Data for semantic segmentation: images with a class for each pixel."""
