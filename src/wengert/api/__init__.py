"""Holds the import paths that stored pickles contain. No code imports this package.

A pickle names a function by the module that defined it, so `nn.Dense(4, wg.tanh)` from an earlier release asks for
`wengert.api.elementwise.tanh`. Each such module has a stand-in here, which looks the name up among the public names.
"""

import wengert
from wengert.transforms.jit.compiled import Compiled
from wengert.utils.old_paths import keep_old_path

_OLD_MODULES = """
    arranging callback collectives control creation custom einsum elementwise forward indexing inspection jacobians jit
    pmap products reductions reverse roots scopes sequences shaping sorting statistics vmap
"""

for _name in _OLD_MODULES.split():
    keep_old_path(f"{__name__}.{_name}", {"__getattr__": wengert.__getattr__})
keep_old_path(f"{__name__}.jit", {"Compiled": Compiled})
