"""Shared by the formats that hold named arrays: NumPy, IDX, HDF5, Zarr and TileDB."""
