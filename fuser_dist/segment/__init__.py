"""Groups the nodes of a planned graph into kernels."""
