"""`python -m lm board`: `server` runs TensorBoard, and `view` shows it the runs as their folders describe them."""
