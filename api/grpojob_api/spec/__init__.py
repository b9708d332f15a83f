"""The spec of a GRPOJob, with one module per manifest section. `job` assembles the sections.

This package is the only source of defaults. The CRD, the JSON Schema and the field reference are generated from it, so
class and attribute docstrings are user documentation. Attribute names determine the manifest's field names.
"""
