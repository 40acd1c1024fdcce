"""A training step's operations outside the recurrent layers. Each has a fused kernel and a plain-tensor twin."""
