"""Finds the images and labels in a source of data: a data set's name, an archive, a folder, a table or an object."""
