"""Finds the HLO text in whatever form people hold it."""
