"""Readers for the file formats that hold arrays of images, tables of labels, or annotations."""
