"""A model as an ES module and as one web page: its C export, compiled to WebAssembly."""
