"""Fairness and calibration metrics with intervals, and the report that shows them."""
