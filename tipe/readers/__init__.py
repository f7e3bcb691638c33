"""One reader for each kind of data file. `tipe.data` makes data sets of what they give."""
