"""Keypoints: the places of some named points, on one subject in each image."""
