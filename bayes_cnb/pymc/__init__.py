"""The censored likelihood and the fitted model in PyMC. Importing this package imports PyMC."""

from bayes_cnb.pymc.likelihood import CCCL, cccl

__all__ = ["CCCL", "cccl"]
