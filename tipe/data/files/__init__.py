"""One reader for each kind of file that holds arrays, tables or annotations."""
