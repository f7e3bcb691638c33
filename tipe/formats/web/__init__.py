"""Exports a model as an ES module or as one web page. Both hold its C export, compiled to WebAssembly."""
