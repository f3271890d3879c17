"""The head: its network, methods, solvers and folded program."""
