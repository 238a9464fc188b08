"""Adapters that put the MetaShuffle layer into serving engines."""
