"""What can be known of a Triton kernel's recipe without importing Triton."""

from collections.abc import Iterable

RECIPE_KIND = "triton"
RECIPE_VERSION = 1
# The label in which a kernel that has no recipe says why.
NO_RECIPE = "(no recipe)"


def why_not_imported(module: str, allowed: Iterable[str]) -> str:
    """Says why a recipe's module may not be imported, or returns "" if the user has named it or its package."""
    # A package's __main__ is a program, which naming the package does not ask to run.
    is_program = "__main__" in module.split(".")
    if any(module == name or (module.startswith(f"{name}.") and not is_program) for name in allowed):
        return ""
    return f"importing its module runs code, so that needs --import {module}"
