"""The kernel IR: what one GPU thread does, between the schedulers and the CUDA printer."""
