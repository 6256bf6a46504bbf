"""Sentences computed from a results table, so that a notebook's conclusions follow its measurements."""

from perfkit.show.findings.crossovers import crossover
from perfkit.show.findings.decoding import decode_step
from perfkit.show.findings.layers import attention_answer
from perfkit.show.findings.predictions import limit, model_error, tiling_answer
from perfkit.show.findings.priorities import worth_doing
from perfkit.show.findings.profiles import diagnosis, profile_answer
from perfkit.show.findings.prose import Finding, together
from perfkit.show.findings.results import status, verdicts
from perfkit.show.findings.sparsity import sparse_answer
from perfkit.show.findings.sweeps import extremes, growth, steps
from perfkit.show.findings.winners import tuned, wins

__all__ = [
    "Finding",
    "attention_answer",
    "crossover",
    "decode_step",
    "diagnosis",
    "extremes",
    "growth",
    "limit",
    "model_error",
    "profile_answer",
    "sparse_answer",
    "status",
    "steps",
    "tiling_answer",
    "together",
    "tuned",
    "verdicts",
    "wins",
    "worth_doing",
]
