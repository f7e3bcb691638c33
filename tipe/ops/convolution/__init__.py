"""The three ways to compute a convolution."""
