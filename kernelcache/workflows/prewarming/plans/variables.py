"""The environment of a cell: the driver's settings, on what passes for a fresh node."""

import os
from collections.abc import Mapping
from urllib.parse import quote

from kernelcache.settings.address import FOLDER, Address
from kernelcache.settings.config_file import CONFIG_VARIABLE, FOUND_VARIABLE
from kernelcache.settings.settings import SETTINGS, Settings
from kernelcache.support.rehearsal import CELL_VARIABLE
from kernelcache.workflows.prewarming.plans.cells import Order

# A machine keeps its own value of these where the driver has none, so that a cluster can hold its secrets itself.
_SECRETS = ("remote_token", "signing_key", "private_key")
# These go from the driver to every cell as they are.
_PASSED_ON = (*_SECRETS, "trusted_keys", "remote_read_only", "max_size", "max_wait")
# The same, but a job may have its own.
_OF_A_JOB = ("toolchain", "adapters", "cc_keep_paths", "log")
# What a job's `env` cannot set.
FIXED_VARIABLES = {
    *(setting.variable for name, setting in SETTINGS.items() if name not in (*_OF_A_JOB, "job", "labels")),
    CONFIG_VARIABLE,
    CELL_VARIABLE,
}
# No job waits for a cell, and a remote that was only slow would make it look cold.
_LEAST_TIMEOUT = 30.0
# Each names a folder in which a library keeps what it has compiled. A kernel in there could hide from the cell.
_LIBRARY_FOLDERS = (
    "TMPDIR",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
    "HELION_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "QUACK_CACHE_DIR",
    "SGLANG_CACHE_DIR",
    "SGLANG_JIT_CACHE_DIR",
    "TILELANG_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "TVM_FFI_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "WARP_CACHE_PATH",
)
# Setting one of these turns a cache on.
_FOLDERS_IF_SET = ("JAX_COMPILATION_CACHE_DIR",)


def variables_of(settings: Settings) -> dict[str, str | None]:
    """Returns the variables that give a process these settings, on any machine and in any folder. None removes one."""
    texts: dict[str, str | None] = {name: None for name in SETTINGS if name not in _SECRETS}
    for name in (*_PASSED_ON, *_OF_A_JOB):
        value = getattr(settings, name)
        if settings.origins[name] == "environment":
            texts[name] = os.environ[SETTINGS[name].variable]
        elif settings.origins[name] == "file" and name != "log":
            texts[name] = ",".join(value) if isinstance(value, tuple) else str(value)
    if settings.origins["remote"] == "file":
        # Any checkout can bring a file that names a remote, and must not get a machine's token sent there.
        texts.setdefault("remote_token", None)
    texts["remote"] = settings.remote and _text_of(settings.remote, settings.origins["remote"])
    texts["remote_timeout"] = str(max(settings.remote_timeout, _LEAST_TIMEOUT))
    texts["bundles"] = os.pathsep.join(settings.bundles) or None
    variables = {SETTINGS[name].variable: text for name, text in texts.items()}
    # Ray sets the last for its workers, and Inductor's code for the CPU depends on it.
    return variables | {
        CONFIG_VARIABLE: "none",
        FOUND_VARIABLE: None,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS"),
    }


def environment_for(order: Order, inherited: Mapping[str, str], scratch: str) -> dict[str, str]:
    """Makes an empty store and empty library folders in `scratch`, and returns the environment of a cell's process."""
    variables = {**inherited, **order.variables, **order.cell.env, CELL_VARIABLE: order.cell.gpu.target}
    # The path of a socket must be short.
    variables.setdefault("VLLM_RPC_BASE_PATH", os.path.dirname(scratch))
    for name in (*_LIBRARY_FOLDERS, *filter(variables.get, _FOLDERS_IF_SET), "KERNELCACHE_DIR"):
        variables[name] = folder = os.path.join(scratch, name)
        os.mkdir(folder, 0o700)
    return {name: value for name, value in variables.items() if value is not None} | {"PWD": order.folder}


def _text_of(remote: Address, origin: str) -> str:
    if remote.scheme == FOLDER:
        return remote.path
    if origin == "environment":
        return os.environ[SETTINGS["remote"].variable]
    # A config file's remote has no user and no password.
    options = "&".join(f"{name}={quote(text.value)}" for name, text in remote.options)
    return f"{remote}?{options}" if options else str(remote)
