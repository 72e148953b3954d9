"""Every kernel that the package declares."""

import importlib
from pathlib import Path

import acl_cupy
from acl_cupy._core.device import Kernel

_PACKAGE = Path(acl_cupy.__file__).parent
_MODULES = [
    importlib.import_module(".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts))
    for path in sorted(_PACKAGE.rglob("*.py"))
    if "Kernel(" in path.read_text(encoding="utf-8")
]
KERNELS = list({value: None for module in _MODULES for value in vars(module).values() if isinstance(value, Kernel)})
