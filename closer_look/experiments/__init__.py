"""What the three experiments of Ilyas et al. share: `gradients`, `values` and `landscape`."""
