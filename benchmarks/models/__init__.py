"""Whole models with random weights: their cases, loaders and measurements."""
