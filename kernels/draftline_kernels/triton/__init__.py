"""The path for NVIDIA GPUs: Triton kernels, replayed as CUDA graphs.

With TRITON_INTERPRET=1 the same code runs on the CPU, slowly, which is how it is tested without a GPU.
No kernel is specialized on a number of rows or a length, so nothing compiles after the warm-up.
"""
