"""Recording what `torch.compile` runs: each graph, and the kernels that were generated for it."""
