"""The cgroup layouts of Slurm and OAR, as plain folders. The lab tests cover the real ones that run here."""

import os

import pytest

from backend.agent.layouts import UNIFIED, confined_to, find_jobs, has_stopped


def scan(root, scheduler, controller, *paths):
    for path in paths:
        (root / path).mkdir(parents=True)
    return find_jobs(scheduler, "n1", {controller: str(root)})


@pytest.mark.parametrize(
    ("scheduler", "controller", "path", "label"),
    [
        ("slurm", UNIFIED, "system.slice/slurmstepd.scope/sABCDEFGH12300", "sABCDEFGH12300"),
        ("slurm", UNIFIED, "system.slice/n1_slurmstepd.scope/job_7", "7"),
        ("slurm", UNIFIED, "slurm.slice/slurmstepd.scope/job_7", "7"),
        ("slurm", "freezer", "slurm_n1/uid_1000/job_7", "7"),
        ("slurm", "memory", "slurm/uid_1000/job_7", "7"),
        ("oar", "cpuset", "oar/ana_2_maria_41", "41"),
        ("oar", UNIFIED, "oar.slice/oar-u1000.slice/oar-u1000-j41.slice", "41"),
    ],
)
def test_each_layout_maps_to_its_job(tmp_path, scheduler, controller, path, label):
    found = scan(tmp_path, scheduler, controller, f"{path}/step_0/user", "user.slice/other")
    assert found.jobs == {label: {controller: str(tmp_path / path)}}
    assert not found.strange
    assert str((tmp_path / path).parent) in found.parents


def test_another_nodes_jobs_on_the_same_machine_are_left_alone(tmp_path):
    found = scan(tmp_path, "slurm", "freezer", "slurm_n10/uid_1/job_8", "slurm_n1/system")
    assert not found.jobs and not found.strange


def test_an_unknown_layout_is_reported(tmp_path):
    scope = "system.slice/slurmstepd.scope"
    found = scan(tmp_path, "slurm", UNIFIED, f"{scope}/system", f"{scope}/alloc-7")
    assert not found.jobs
    assert found.strange == [str(tmp_path / scope / "alloc-7")]


def test_a_job_has_stopped_only_when_every_step_has(tmp_path):
    folders = {"freezer": str(tmp_path)}
    assert has_stopped(folders) is None
    for step, state in (("step_0", "FROZEN"), ("step_1", "FREEZING")):
        (tmp_path / step).mkdir()
        (tmp_path / step / "freezer.state").write_text(f"{state}\n")
        (tmp_path / step / "cgroup.procs").write_text(f"{os.getpid()}\n")
    assert has_stopped(folders) is False
    (tmp_path / "step_1" / "freezer.state").write_text("FROZEN\n")
    assert has_stopped(folders) is True


def test_cpus_are_known_only_where_the_scheduler_confines_the_job(tmp_path):
    (tmp_path / "cpuset.cpus").write_text("2-3\n")
    assert confined_to({"cpuset": str(tmp_path)}) == "2-3"
    assert confined_to({"freezer": str(tmp_path)}) == ""
