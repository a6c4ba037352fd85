"""The objects that users hold, and what joins the layers: ingest and export."""
