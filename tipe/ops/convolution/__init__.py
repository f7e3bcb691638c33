"""The three methods that compute a convolution (direct, depthwise and Winograd's), and the choice among them."""
