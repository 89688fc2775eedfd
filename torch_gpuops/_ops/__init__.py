"""Each operator's function, with its rules for vmap, decomposition, FLOP counts and DTensor.

A decomposition is the operator in ATen, or in simpler ones of ours, for exported programs that must
run without this package. Every shape follows from the inputs' shapes, and only operators that ONNX
has are used. An index or an offset that is an error becomes a position past the end, which every
runtime refuses.
"""
