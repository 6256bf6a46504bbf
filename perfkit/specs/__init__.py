"""What is computed: each operator's contract, case and reference. Importing this fills `CASE_TYPES`."""

from perfkit.specs.attention.case import SparseAttention
from perfkit.specs.case import CASE_TYPES, Case
from perfkit.specs.indexer.case import Indexer
from perfkit.specs.pipeline import Pipeline
from perfkit.specs.polar import Polar

__all__ = ["CASE_TYPES", "Case", "Indexer", "Pipeline", "Polar", "SparseAttention"]
