import os
import sys

import pytest

import kernelcache as kc
from kernelcache.settings.settings import read_settings
from tests import processes
from tests.artifacts import entry, key, write_bundle

CLEAN = '# Für alle\ndirectory = "kernels"\nmax_size = "2GB"\nstrict = true\nbundles = ["ci/a.kcb"]\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project's folder, with the working directory two levels below it."""
    monkeypatch.delenv("KERNELCACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    (below := tmp_path / "src/deep").mkdir(parents=True)
    monkeypatch.chdir(below)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("kernelcache.toml", CLEAN.encode()),
        ("kernelcache.toml", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        (
            "kernelcache.toml",
            CLEAN.replace("max_size", "Max-Size").replace("2GB", " 2 gb ").replace("true", '"Yes"').encode(),
        ),
        ("kernelcache.toml", f"[tool.kernelcache]\n{CLEAN}".encode()),
        ("pyproject.toml", f"[project]\nname = 'x'\n[tool.kernelcache]\n{CLEAN}".encode()),
        ("pyproject.toml", f"[ tool.kernelcache ]\r\n{CLEAN}".encode("utf-8-sig")),
        ("pyproject.toml", f"[tool.KernelCache]\n{CLEAN}".encode()),
        ("PyProject.TOML", f"[tool.ruff]\n[TOOL.'KERNELCACHE']\n{CLEAN}".encode()),
        ("pyproject.toml", ("[ Tool ]\n" + CLEAN.strip().replace("\n", "\nKernelcache.")).encode("utf-8-sig")),
        ("kernelcache.TOML", CLEAN.encode()),
        ("KERNELcache.Toml", f"[KernelCache]\n{CLEAN}".encode()),
    ],
)
def test_the_nearest_file_is_read_as_people_save_it_and_its_paths_are_its_own(project, name, data):
    (project / name).write_bytes(data)
    (project / "src/pyproject.toml").write_text("[project]\ndependencies = ['kernelcache']\n")
    settings = read_settings()
    assert (settings.directory, settings.bundles) == (f"{project}/kernels", (f"{project}/ci/a.kcb",))
    assert (settings.max_size, settings.strict) == (2 * 10**9, True)
    assert settings.problems == settings.notices == ()


def test_arguments_come_before_variables_and_those_before_the_file(project, cli, monkeypatch):
    (project / "kernelcache.toml").write_text("max_size = '1GB'\ntoolchain = 'any'\nmax_wait = 5\n")
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "2GB"), monkeypatch.setenv("KERNELCACHE_MAX_WAIT", "6")
    settings = read_settings(max_size="3GB")
    assert (settings.max_size, settings.max_wait, settings.toolchain) == (3 * 10**9, 6, "any")
    monkeypatch.setenv("KERNELCACHE_STRCT", "1")
    report = cli("doctor", "--json")
    assert report["config_file"] == f"{project}/kernelcache.toml"
    origins = [report["settings"][f"KERNELCACHE_{name}"]["origin"] for name in ("MAX_SIZE", "TOOLCHAIN", "STRICT")]
    assert origins == ["environment", "file", "default"]
    assert report["warnings"] == [
        "KERNELCACHE_STRCT is not a setting, and is ignored; did you mean KERNELCACHE_STRICT?"
    ]


def test_the_variable_names_a_file_or_none(project, monkeypatch):
    (project / "kernelcache.toml").write_text("max_size = 1000"), (project / "other.toml").write_text("max_size = 2000")
    monkeypatch.setenv("KERNELCACHE_CONFIG", "../../other.toml")
    assert read_settings().max_size == 2000
    monkeypatch.setenv("KERNELCACHE_CONFIG", " None ")
    assert read_settings().origins["max_size"] == "default"
    monkeypatch.setenv("KERNELCACHE_CONFIG", "absent.toml")
    assert "absent.toml is refused" in read_settings().problems[0]


def test_the_file_holds_for_a_child_that_changes_directory(project, cli, monkeypatch):
    (project / "kernelcache.toml").write_text("directory = 'kernels'\nremote = 'shared'\nremote_timeout = 30\n")
    monkeypatch.setenv("KERNELCACHE_STRCT", "1")
    code = "import os, kernelcache as kc; os.chdir('/'); kc.Cache().get_or_compile(kc.Key({}), bytes)"
    assert "did you mean KERNELCACHE_STRICT?" in cli("run", "--", sys.executable, "-c", code)
    assert len(cli("ls", "--json")) == len(cli("ls", "--remote", project / "shared", "--json")) == 1


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max_size = 'big'", "max_size: 'big' is not a size"),
        ("max_size = [1]", "must be text, a number"),
        ("remote = '$SCRATCH/kernels'", "a variable is not expanded"),
        ("max_size = ", "not valid TOML"),
        ("remote_token = 'hunter2'", "holds no secrets; set KERNELCACHE_REMOTE_TOKEN"),
        ("private_key = 'hunter2'", "holds no secrets"),
        ("remote = 'redis://:hunter2@127.0.0.1:1'", "holds no secrets"),
        ("remote = 'rediss://127.0.0.1:1?ssl_keyfile=hunter2'", "names no file of them"),
        ("#" * (1 << 20) + "\n", "over the limit"),
        ("strict = false\n[tool.kernelcache]\nStrict = true", "strict is set twice"),
        ("[[tool.kernelcache]]", "not a table"),
        ("[tool.kernelcach]\nstrict = true", "did you mean [tool.kernelcache]"),
        ("[tool.other]\nstrict = true", "tool.other is not a key"),
        ("token = 'hunter2'", "set KERNELCACHE_REMOTE_TOKEN"),
        ("bundles = true", "not a path"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_stops_the_command_line_and_costs_a_job_a_warning(project, cli, caplog, text, named):
    (project / "kernelcache.toml").write_text(text)
    assert named in (printed := cli("ls", status=2))
    assert kc.Cache().get_or_compile(kc.Key({}), lambda: b"built").binary == b"built"
    assert named in caplog.text
    assert "hunter2" not in printed + caplog.text


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("stritc", "did you mean strict?"),
        ("dir", "did you mean directory?"),
        ("KERNELCACHE_BUNDLE", "did you mean bundles?"),
        ("trusted_key", "did you mean trusted_keys?"),
        ("trust", "the nearest is trusted_keys"),
        ("remote_url", "did you mean remote?"),
        ("size", "did you mean max_size?"),
    ],
)
def test_a_command_refuses_an_unknown_key_and_names_the_nearest(project, cli, typed, meant):
    (project / "kernelcache.toml").write_text(f"{typed} = 1")
    for command in (["ls"], ["push", project / "shared"], ["run", "--", "touch", project / "ran"]):
        assert f"{typed} is not a key; {meant}" in cli(*command, status=2)
    assert not (project / "ran").exists()


@pytest.mark.parametrize("fault", ["trusted_key = 'x'", "trusted_keys = 'x'", "max_wait = 'soon'", "trusted_keys ="])
def test_a_job_takes_nothing_from_a_faulty_file_and_uses_no_remote_or_bundle(project, cli, caplog, monkeypatch, fault):
    kc.Cache(project / "other").insert(entry("shared"))
    cli("push", project / "shared", "--dir", project / "other")
    write_bundle(project / "a.kcb", [entry("bundled")])
    monkeypatch.setenv("KERNELCACHE_MAX_WAIT", "5")
    monkeypatch.setenv("KERNELCACHE_BUNDLES", str(project / "a.kcb"))
    (path := project / "kernelcache.toml").write_text(f"directory = 'kernels'\nremote = 'shared'\n{fault}")
    for cache in (kc.Cache(), kc.Cache(remote=project / "shared", bundles=[project / "a.kcb"])):
        assert cache.get(key("shared")) is cache.get(key("bundled")) is None
        assert cache.get_or_compile(key("own"), lambda: b"built").binary == b"built"
    assert len(caplog.records) == 1
    assert "without remotes and bundles" in caplog.text
    assert not (project / "kernels").exists()
    path.write_text("remote = 'shared'\nremote_timeout = 30")
    assert all(key(name) in kc.Cache() for name in ("own", "shared", "bundled"))


@pytest.mark.parametrize("name", ["KERNELCACHE_TRUSTED_KEY", "KERNEL_CACHE_SIGNINGKEY", "kernelcache_public_key"])
def test_a_misspelt_variable_for_a_key_leaves_the_checks_on(project, caplog, monkeypatch, name):
    write_bundle(path := project / "a.kcb", [entry("bundled")])
    monkeypatch.setenv("KERNELCACHE_SERVICE_PORT", "8750")
    assert kc.Cache(project / "first", bundles=[path]).get(key("bundled")) is not None
    monkeypatch.setenv(name, "x")
    assert kc.Cache(project / "second", bundles=[path]).get(key("bundled")) is None
    assert name in caplog.text


def test_a_refused_file_also_turns_off_a_bundle_that_the_program_adds(project):
    write_bundle(path := project / "a.kcb", [entry("bundled")])
    code = "kc.add_bundle(sys.argv[1]); print(int(key('bundled') in kc.Cache()))"
    assert processes.run(code, path)[0] == 1
    (project / "kernelcache.toml").write_text("trusted_key = 'x'")
    assert processes.run(code, path)[0] == 0


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["kernelcache.toml"], "trusted_keys ="),
        (["kernel-cache.toml"], ""),
        (["kernelcache.toml", "kernelcache.TOML"], ""),
    ],
)
def test_a_refused_file_holds_for_a_child_that_changes_directory(project, monkeypatch, names, text):
    write_bundle(project / "a.kcb", [entry("bundled")])
    monkeypatch.setenv("KERNELCACHE_BUNDLES", str(project / "a.kcb"))
    for name in names:
        (project / name).write_text(text)
    assert processes.run("kc.install(); os.chdir('/'); print(int(key('bundled') in kc.Cache()))")[0] == 0


def test_settings_in_both_files_of_a_folder_are_refused(project):
    (project / "kernelcache.toml").write_text("max_size = '2GB'")
    (project / "pyproject.toml").write_text("[project]\ndependencies = ['kernelcache']")
    assert read_settings().max_size == 2 * 10**9
    (project / "pyproject.toml").write_text("[tool.kernelcache]\nstrict = true")
    assert "pyproject.toml has settings too" in read_settings().config_fault
    (project / "pyproject.toml").rename(project / "PyProject.toml")
    assert "PyProject.toml has settings too" in read_settings().config_fault


def test_two_files_that_differ_in_letter_case_are_refused(project, cli):
    for name in ("kernelcache.toml", "Kernelcache.toml"):
        (project / name).write_text("")
    assert "letter case" in cli("ls", status=2)


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("pyproject.toml", "[tool.kernel-cache]"),
        ("pyproject.toml", "[tool.Kernel_Cache]"),
        ("pyproject.toml", "[tool.'kernel cache']"),
        ("pyproject.toml", "[tool.kernalcache]"),
        ("pyproject.toml", "[tools.kernelcache]"),
        ("pyproject.toml", "[kernelcache]"),
        ("pyproject.toml", "[tool.kernelcache]\n[tool.kernelcahce]"),
        ("kernelcache.toml", "[kernel-cache]"),
        ("kernel_cache.toml", ""),
        (".kernelcache.toml", ""),
        ("KernelCache.toml.txt", ""),
    ],
)
def test_a_misspelt_table_or_file_is_refused(project, cli, name, heading):
    (project / name).write_text(f"{heading}\nstrict = true", encoding="utf-8-sig")
    assert ("[tool.kernelcache]" if heading else "rename") in cli("ls", status=2)


def test_what_only_mentions_our_name_is_left_alone(project):
    tables = "[tool.uv.sources.kernelcache]\n[tool.kernelcache-plugin]\n[dependency-groups]\nkernelcache = []"
    (project / "src/pyproject.toml").write_text(tables)
    for name in ("src/kernelcache.yaml", "src/kernelcache-ci.toml", "src/kernelcache.toml.bak", "kernel-cache.toml"):
        (project / name).write_text("strict = true")
    (project / "kernelcache.toml").write_text("max_size = 1000")
    assert read_settings().max_size == 1000


def test_the_usual_spellings_are_found_in_a_folder_that_is_too_large_to_list(project):
    for number in range(2500):
        (project / str(number)).touch()
    (project / "kernelcache.TOML").write_text("max_size = 1000")
    assert read_settings().max_size == 1000


def test_another_users_file_is_refused(project, monkeypatch):
    (path := project / "kernelcache.toml").write_text("bundles = ['theirs.kcb']")
    if os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    found = read_settings()
    assert (found.bundles, found.problems) == ((), ())
    assert "neither this user nor root" in found.notices[0]
    monkeypatch.setenv("KERNELCACHE_CONFIG", str(path))
    assert "neither this user nor root" in read_settings().problems[0]


def test_a_token_goes_only_to_a_remote_that_the_environment_names(project, monkeypatch):
    (path := project / "kernelcache.toml").write_text("remote = 'http://127.0.0.1:1'")
    monkeypatch.setenv("KERNELCACHE_REMOTE_TOKEN", "token")
    assert read_settings().remote_token is None
    assert "is not sent" in read_settings().notices[0]
    for variable, value in (("KERNELCACHE_CONFIG", str(path)), ("KERNELCACHE_REMOTE", "http://127.0.0.1:2")):
        with monkeypatch.context() as named:
            named.setenv(variable, value)
            assert read_settings().remote_token is not None


@pytest.mark.parametrize(
    "remote",
    ["s3://b/p?endpoint=http://127.0.0.1:1", "gs://b?endpoint_url=http://127.0.0.1:1", "az://c?account=theirs"],
)
def test_a_found_file_cannot_pick_the_host_that_gets_a_clouds_credentials(project, monkeypatch, remote):
    (path := project / "kernelcache.toml").write_text(f"remote = '{remote}'")
    assert read_settings().remote is None
    assert "is not used" in read_settings().notices[0]
    monkeypatch.setenv("KERNELCACHE_CONFIG", str(path))
    assert read_settings().remote is not None


def test_a_found_file_can_name_a_bucket_and_a_variable_can_turn_that_off(project, monkeypatch):
    (project / "kernelcache.toml").write_text("remote = 's3://team/kernels?region=eu-west-1'")
    assert str(read_settings().remote) == "s3://team/kernels"
    monkeypatch.setenv("KERNELCACHE_REMOTE", " None")
    assert read_settings().remote is None
