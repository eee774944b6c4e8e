"""The reference for what `torch.compile` generated: the ATen graph that it was made from."""
