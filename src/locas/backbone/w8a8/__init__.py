"""A copy of the frozen weights with 8-bit weights and activations (W8A8), run by ONNX Runtime.

A forward pass is then a few calls into C++, where transformers makes thousands from Python.
"""

SLOT_INPUTS = ("gates", "keys", "values", "scales")  # of each layer, in the graph
