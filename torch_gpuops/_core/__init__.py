"""What every operator shares: loading, arguments, the internals of torch, and its rules."""
