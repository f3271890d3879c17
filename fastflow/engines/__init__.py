"""The ways to run a classifier, and the choice between them."""
