"""Readers that yield the records of a data source as `RecordChunk`s, one module per file format."""
