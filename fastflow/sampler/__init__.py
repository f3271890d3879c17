"""From features and logits to draws and a result."""
