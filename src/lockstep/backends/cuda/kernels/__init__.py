"""The Triton kernels of the forward pass, each beside the function that launches it.

Floats keep their bits in any batch because nothing is chosen by timing, and because there is no
cuBLAS, split-K, atomic on floats or fusing of multiplies with adds by the compiler. With an fp32 KV
cache and heads of 128 dimensions or more, attention spills registers.
"""
