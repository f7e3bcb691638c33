"""Data for object detection: images with a box around each object."""
