"""Times the CUDA kernels: `python -m benchmarks.gpu`."""
