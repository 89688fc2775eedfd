"""The backend "gpuops" of torch.compile."""
