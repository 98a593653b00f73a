"""A library's command is taken apart, and its sources are compiled from copies."""

import pytest

from tests.integrations.launcher.projects import Project, compiler

OPTIONAL = '#if __has_include("only.h")\n#define STATUS 3\n#else\n#define STATUS 4\n#endif'


@pytest.mark.parametrize("start", ['#include "a.h"', '#define NAME "a.h"\n#include NAME', OPTIONAL])
def test_a_source_finds_the_headers_beside_it(tmp_path, start):
    files = {"own/a.c": f"{start}\nint main() {{ return STATUS; }}\n", "own/only.h": ""}
    project = Project(
        tmp_path / "project", files | {"own/a.h": "#define STATUS 3\n", "other/a.h": "#define STATUS 4\n"}
    )
    project.build("--generated", "kernel", "", compiler("gcc"), "-Iother", "own/a.c", "-o", "program")
    project.run("./program", status=3)


def test_a_source_hits_under_any_name(tmp_path):
    source = '#include <stddef.h>\n#include "a.h"\nint main() { return STATUS; }\n'
    project = Project(tmp_path / "project", {"1/a.c": source, "2/b.c": source, "other/a.h": "#define STATUS 4\n"})
    for path, outcome in (("1/a.c", "miss"), ("2/b.c", "hit")):
        assert project.build("--generated", "kernel", "", compiler("gcc"), "-Iother", path, "-o", "program") == outcome
