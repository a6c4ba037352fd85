"""Shared by the formats that hold tables: Parquet, Arrow and text."""
