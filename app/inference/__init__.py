"""An ingress's side of inference: checks tensors, places them in its arena, awaits answers."""
