"""Bulk prediction on Ray."""

from fastflow.bulk.cluster import answers

__all__ = ["answers"]
