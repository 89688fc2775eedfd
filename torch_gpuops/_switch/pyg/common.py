"""What the parts of this adapter share."""

PYG = "torch_geometric"
OTHER_ARGUMENTS = "its arguments have a form that we do not take"
