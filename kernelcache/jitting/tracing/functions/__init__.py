"""The NumPy functions and array methods that can be traced, with NumPy's own parameter names.

Each module has a table of them, in which a name that starts with a dot is only a method. Importing this package
fills the tracer's tables from those.
"""

import numpy as np

from kernelcache.jitting.tracing import tracer
from kernelcache.jitting.tracing.functions import along_axes, basic, creation, joining, products, subscripts

for _module in (along_axes, basic, creation, joining, products, subscripts):
    tracer.FUNCTIONS.update(_module.FUNCTIONS)

tracer.METHODS.update({name: name for name in tracer.FUNCTIONS if callable(getattr(np.ndarray, name, None))})
tracer.METHODS.update({name[1:]: name for name in tracer.FUNCTIONS if name[0] == "." and hasattr(np.ndarray, name[1:])})
