"""The workloads, and how they are timed and checked beside their peers and the floor."""
