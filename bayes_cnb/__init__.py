"""Predict how long a spell will last, with naive Bayes on a right-censored class."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("pymc")  # `import *` must not hide PyMC itself
