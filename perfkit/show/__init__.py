"""Figures and sentences computed from results. Nothing here names an operator."""
