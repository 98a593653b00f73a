"""A plan on a real Ray cluster. tests/integrations/stand_in/test_plan_on_ray.py has one with real libraries."""

import json

import pytest

from tests.processes import only_loopback, start, wait_until
from tests.workflows.plans.plans import job, states, write_plan
from tests.workflows.plans.ray_cluster import RayCluster, ended

pytestmark = pytest.mark.slow
KEY = "a-signing-key-that-must-not-leak"


def test_ray_places_cells_retries_a_lost_one_and_is_kept_off_a_worker_with_other_versions(cli, tmp_path, monkeypatch):
    (other := tmp_path / "other/triton-0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: triton\nVersion: 0.1\n")
    builds = tmp_path / "builds"
    common = {"BUILDS": str(builds)}
    has_gpu = "assert os.environ['CUDA_VISIBLE_DEVICES'] == '0' and 'KERNELCACHE_REHEARSAL' not in os.environ"
    jobs = [
        job("lost", "os.path.exists(os.environ['BUILDS'] + '.sm_89') or hang()", env=common, targets=["L4"]),
        job("real", has_gpu, env=common, real_gpu=True),
        # Only the worker that is refused has so many.
        job("two", env=common, real_gpu=True, gpus=2),
        job("leaks", "print(os.environ['KERNELCACHE_SIGNING_KEY']); sys.exit(3)", env=common),
    ]
    plan = write_plan(tmp_path / "project", *jobs)
    settings = {"KERNELCACHE_REMOTE": tmp_path / "remote", "KERNELCACHE_SIGNING_KEY": KEY}
    with RayCluster(tmp_path / "cluster") as cluster:
        cluster.add_worker("--num-gpus=1")
        cluster.add_worker("--num-gpus=2", PYTHONPATH=other.parent)
        driver = cluster.start_plan(plan, "--upload", "-o", tmp_path / "all.kcb", **settings)
        wait_until(lambda: (tmp_path / "builds.sm_89").exists() or driver.poll() is not None)
        pids = (tmp_path / "builds.sm_89").read_text().split()
        # Above the cell's process are its two guards, and above those Ray's worker.
        up = "pid=$(awk '/^PPid/ {print $2}' /proc/$pid/status); "
        cluster.run("sh", "-c", f"pid={pids[0]}; {up * 3} kill -9 $pid")
        out, err = ended(driver, status=1)
        cluster.run("sh", "-c", f"for pid in {' '.join(pids)}; do while [ -e /proc/$pid ]; do sleep 0.1; done; done")
        # The status for no match.
        cluster.run("grep", "-rqs", "--devices=skip", KEY, "/dev/shm/ray", status=1)

        plan = write_plan(plan.parent, job("eight", env=common, real_gpu=True, gpus=8))
        unplaced, _ = ended(cluster.start_plan(plan, "--ray-wait", "5s", **settings), status=1)
    assert "no node has had a CPU and 8 GPUs" in unplaced
    assert out.startswith("{"), out + err
    results = json.loads(out)
    # What the lost try had compiled may have been shared in time.
    assert [*states(results).values()] in ([first, "built", "failed", "failed"] for first in ("built", "warm")), out
    assert "triton is 0.1 there" in results["cells"][2]["cause"]
    assert "exited with 3" in results["cells"][3]["cause"]
    assert KEY not in out + err
    monkeypatch.setenv("KERNELCACHE_SIGNING_KEY", KEY)
    cli("verify", "--bundle", tmp_path / "all.kcb")
    assert sorted(row["name"] for row in cli("ls", "--bundle", tmp_path / "all.kcb", "--json")) == ["lost", "real"]


@pytest.mark.parametrize(("listens", "words"), [(False, "refused"), (True, "has not answered")])
def test_an_address_that_does_not_answer_is_an_error(tmp_path, listens, words):
    code = f"""
        import socket, subprocess
        server = socket.socket()
        server.bind(("127.0.0.1", 6379))
        {listens} and server.listen()
        sys.exit(subprocess.run([sys.executable, "-m", "kernelcache", "prewarm", *sys.argv[1:]]).returncode)
    """
    options = "--plan", write_plan(tmp_path, job("train")), "--ray", "127.0.0.1:6379", "--ray-wait", "1s"
    variables = {"KERNELCACHE_REMOTE": tmp_path / "remote", "HOME": tmp_path, "RAY_USAGE_STATS_ENABLED": "0"}
    variables["RAY_AUTH_MODE"] = "disabled"
    _, err = ended(start(code, *options, env=variables, wrapper=only_loopback(), prelude="import sys\n"), status=1)
    assert words in err
    assert "Traceback" not in err
