"""Figures, sentences, reports and the panel. Nothing here names an operator."""
