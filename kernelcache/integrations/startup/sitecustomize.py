"""Turns the integrations on when, and only if, this process imports CuPy or Triton.

Every Python 3 that the command starts runs this, whatever its version or environment, so it imports nothing
that is not already loaded and uses no recent syntax.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _install_cupy(module: "Any") -> None:
    from kernelcache.integrations.cupy import install_cupy

    install_cupy()


def _install_triton(module: "Any") -> None:
    if not hasattr(module, "knobs"):
        raise ImportError("this Triton is too old to have triton.knobs; upgrade it, or set TRITON_CACHE_MANAGER")
    # A manager that the user chose stays.
    if module.knobs.cache.manager_class is None:
        from kernelcache.integrations.triton import TritonCacheManager

        module.knobs.cache.manager_class = TritonCacheManager


class _AfterImport:
    def __init__(self) -> None:
        self.actions = {"cupy": _install_cupy, "triton": _install_triton}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.actions:
            return None
        others = (
            each for each in sys.meta_path if type(each).__name__ != "_AfterImport" and hasattr(each, "find_spec")
        )
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.origin is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self.actions[name])
        return spec


class _Loader:
    def __init__(self, loader: "Any", action: "Any") -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            self._action(module)
        except Exception as error:
            sys.stderr.write(f"kernelcache: {module.__name__} keeps its own cache in {sys.executable}: {error!r}\n")


def _run_the_next_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _run_the_next_sitecustomize()
