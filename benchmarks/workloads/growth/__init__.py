"""Workloads that compare the cost of one item among N with its cost among 10 N."""
