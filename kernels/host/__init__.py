"""The kernels for host memory, in C++. segment.h explains how its files fit together."""
