"""Reading a plan: as people save it, with each kind of mistake, and in shards."""

import json

import pytest

from kernelcache.workflows.prewarming.gpus import read_targets
from kernelcache.workflows.prewarming.plans.plan import read_plan

CLEAN = """targets = ["A100", "H100"]

[[job]]
name = "pretrain"
command = ["touch", "ran"]

[[job]]
name = "serve"
command = ["python", "serve.py", " a b "]
targets = ["L4"]
env = { BATCH = 8, Mode = "fast" }
gpus = 2
real_gpu = true
time_limit = "10m"
"""
UNTIDY = """\ufeff Targets = " a100 ; h100, sm_90"  # the last is the same card
[[ JOB ]]
  NAME = " pretrain "
  Command = [
     " touch", 'ran',
  ]
[[Job]]
name = 'serve'
command = ["python", "serve.py", " a b "]
TARGETS = [" l4 "]
GPUs = 2
real-gpu = true
"time limit" = 600
[Job.Env]
BATCH = "8"
Mode = "fast"
""".replace("\n", "\r\n")


def cells_of(tmp_path, text):
    (path := tmp_path / "plan.toml").write_bytes(text.encode())
    return read_plan(str(path)).cells


def test_a_plan_as_people_save_it_is_the_clean_one(tmp_path):
    cells = cells_of(tmp_path, CLEAN)
    assert [cell.title for cell in cells] == ["pretrain for A100", "pretrain for H100", "serve for L4"]
    assert cells[2][2:] == (("python", "serve.py", " a b "), {"BATCH": "8", "Mode": "fast"}, 2, True, 600, False)
    assert cells_of(tmp_path, UNTIDY) == cells


def test_a_plan_may_be_a_link_and_its_profiles_lie_beside_it(tmp_path):
    card = read_targets("H100").gpus[0].profile
    for name, profile in {"a": card, "b": card._replace(memory_bytes=1 << 36)}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(profile._asdict()))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/text").write_text(CLEAN.replace('"A100", "H100"', '"a.json", "b.json"'))
    (tmp_path / "plan.toml").symlink_to("data/text")
    first, second, _ = read_plan(str(tmp_path / "plan.toml")).cells
    assert (first.gpu.profile, second.gpu.profile.memory_bytes) == (card, 1 << 36)
    assert first.title != second.title


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("gpus", "gpsu", ["'serve'", "'gpsu'", "did you mean gpus"]),
        ("time_limit", "timeout", ["'serve'", "did you mean time_limit"]),
        ("gpus = 2", "colour = 2", ["'serve'", "'colour'", "the keys are"]),
        ("gpus = 2", "gpus = 2\nGPUS = 3", ["'serve'", "gpus is set twice"]),
        ("gpus = 2", "gpus = true", ["'serve'", "gpus", "whole number"]),
        ("gpus = 2", "gpus = 65", ["'serve'", "gpus", "64"]),
        ("gpus = 2", "gpus = 0", ["'serve'", "real_gpu"]),
        ("= true", '= "yes"', ["'serve'", "real_gpu"]),
        ('"10m"', '"soon"', ["'serve'", "time_limit"]),
        ('"10m"', "0", ["'serve'", "time_limit"]),
        ('"10m"', "nan", ["'serve'", "time_limit"]),
        ('"L4"', '"L5"', ["'serve'", "targets", "'L5'"]),
        ('["L4"]', "[]", ["'serve'", "targets"]),
        ('["L4"]', "[90]", ["'serve'", "targets"]),
        ('["python", "serve.py", " a b "]', '"python serve.py"', ["'serve'", "command", '["python", "serve.py"]']),
        *(('" a b "', f'"{word}"', ["'serve'", f"{word} needs a shell", '"-c"']) for word in ("&&", "|", "2>&1")),
        ('["python", "serve.py", " a b "]', '"make && ./a"', ['["sh", "-c", "make && ./a"]']),
        ('" a b "', "2", ["'serve'", "command", "word 3"]),
        ('command = ["python", "serve.py", " a b "]', "", ["'serve'", "command is missing"]),
        ('name = "serve"', "", ["job 2", "name is missing"]),
        ('"serve"', '"Pretrain "', ["'Pretrain'", "name", "same"]),
        ('"serve"', '"a\\u001b[2J"', ["name", "one line"]),
        ("BATCH = 8", "BATCH = 8.10", ["'serve'", "env", "BATCH"]),
        ("BATCH = 8", 'KERNELCACHE_REMOTE = "x"', ["'serve'", "env", "KERNELCACHE_REMOTE"]),
        ('targets = ["A100", "H100"]', "", ["'pretrain'", "targets is missing"]),
        ('targets = ["A100", "H100"]', 'target = "A100"', ["'target'", "did you mean targets"]),
        ('targets = ["A100", "H100"]', 'targets = "A100"\ngpus = 2', ["gpus belongs under a [[job]]"]),
        ("[[job]]", "[[jobs]]", ["'jobs'", "did you mean job"]),
        ("gpus = 2", "gpus = ", ["TOML", "line 12"]),
        pytest.param(CLEAN, "[job]\nname = 'a'", ["double brackets"], id="one table"),
        pytest.param(CLEAN, "", ["no job"], id="empty"),
        pytest.param("gpus = 2", "#" * (1 << 20), ["over"], id="too large"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_runs(cli, tmp_path, old, new, words):
    (path := tmp_path / "plan.toml").write_text(CLEAN.replace(old, new))
    said = cli("prewarm", "--plan", path, "-o", tmp_path / "all.kcb", status=2)
    assert [word for word in words if word not in said] == [], said
    assert "\x1b" not in said
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ([], "KERNELCACHE_REMOTE"),
        (["--check"], "nothing to check"),
        (["--ray", "127.0.0.1:1", "-o", "a.kcb"], "remote"),
        (["--ray", "local"], "running cluster"),
        (["--ray", "127.0.0.1:1", "--shard", "1/2"], "--shard"),
        (["--upload"], "--ray"),
        (["--target", "H100"], "--target"),
        (["--", "true"], "command"),
        *((["--shard", shard], "counts from 1") for shard in ("0/2", "3/2", "1", "1/0", "", "-1/2")),
    ],
)
def test_options_that_cannot_work_are_refused(cli, tmp_path, options, word):
    (path := tmp_path / "plan.toml").write_text(CLEAN)
    assert word in cli("prewarm", "--plan", path, *options, status=2)


def test_a_plans_options_need_a_plan(cli):
    assert "--check needs --plan" in cli("prewarm", "--target", "H100", "--check", "--", "true", status=2)
    assert "--target" in cli("prewarm", "--", "true", status=2)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_shards_part_the_cells_evenly(tmp_path, count):
    cells = cells_of(tmp_path, CLEAN)
    shards = [read_plan(str(tmp_path / "plan.toml")).shard(index, count).cells for index in range(1, count + 1)]
    assert sorted(cell.title for shard in shards for cell in shard) == [cell.title for cell in cells]
    assert max(map(len, shards)) - min(map(len, shards)) <= 1
