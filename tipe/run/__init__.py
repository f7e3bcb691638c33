"""What the commands do, each as one call: `tipe.train`, `tipe.evaluate`, `tipe.export` and `tipe.inspect`."""
