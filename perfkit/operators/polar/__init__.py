"""Polar: `abs * exp(i * angle)`, with broadcasting."""
