"""Reads feeds and records: their tables, their times, their outliers and their scale."""
