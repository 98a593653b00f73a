"""`kernelcache runs` tells which jobs last ran on which versions."""

from kernelcache.events.run_log import RunLog
from kernelcache.settings.folder import choose_folder
from kernelcache.workflows.prewarming.gpus import read_targets
from tests.server.pages import event, report

A100, H100 = (gpu.profile._asdict() for gpu in read_targets("A100,H100").gpus)
OLD, NEW = {"torch": "2.13.0"}, {"torch": "2.14.0", "triton": "3.8.0"}


def test_the_latest_run_of_each_job_on_each_gpu_shows_its_versions(cli, folder):
    hit = event("gemm", "hit")
    for each in (
        report("train.py", days_ago=1, user="ana"),
        report("train.py", hit, days_ago=2, user="ana", gpu=H100, versions=NEW),
        report("train.py", hit, days_ago=3, user="ana", gpu=H100, versions=OLD),
        report("train.py", hit, days_ago=4, user="ana", gpu=A100, versions=OLD),
        report("train.py", hit, days_ago=5, user="other", gpu=H100, versions=OLD),
        *(report("noise", hit, days_ago=number / 100, versions={"jaxlib": "0.9"}) for number in range(25)),
    ):
        RunLog(choose_folder(str(folder))).add(each)
    listed = [(run["user"], run["gpu"], run["versions"]) for run in cli("runs", "--latest", "--json")[1:]]
    assert listed == [("ana", H100, NEW), ("ana", A100, OLD), ("other", H100, OLD)]
    _, line = cli("runs", "--latest", "--job", "train.py", "--since", "60h").splitlines()
    assert H100["name"] in line
    assert "torch 2.14.0, triton 3.8.0" in line
    assert "jaxlib 0.9" in cli("runs")
