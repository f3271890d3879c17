"""Training. It depends on the model and never on a backend."""
