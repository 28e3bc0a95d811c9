"""Code, requirements and environments. Wheels are made on the spot, so no test needs an index."""

import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from airflow_tfsub.backends.interfaces import BaseEnvironment
from airflow_tfsub.bundle import packages
from airflow_tfsub.bundle.bundle_store import BundleStore
from airflow_tfsub.bundle.code import pack_code
from airflow_tfsub.bundle.requirements import read_requirements
from airflow_tfsub.errors import RequirementsError, SpecError, Unavailable
from airflow_tfsub.remote.fs.local import FileStore
from tests.harness.support import make_wheel

LOCAL_ONLY = ["--no-index", "--find-links wheels"]


@pytest.fixture
def code(tmp_path):
    (tmp_path / "src" / "lib").mkdir(parents=True)
    (tmp_path / "src" / "lib" / "words.py").write_text("WORD = 'hello'")
    (tmp_path / "src" / "main.py").write_text("from lib.words import WORD; print(WORD)")
    return tmp_path / "src"


@pytest.fixture
def wheels(tmp_path):
    return tmp_path / "wheels"


@pytest.mark.parametrize("form", ["folder", "zip", "tar", "gztar"])
def test_code_runs_from_a_folder_or_an_archive(jobs, code, form):
    source = code if form == "folder" else shutil.make_archive(str(jobs.folder / "packed"), form, code)
    assert jobs.run(code=source, command="python main.py").said("worker-0") == ["hello"]


def test_code_may_be_one_executable_file(jobs):
    (jobs.folder / "one.sh").write_text("#!/bin/sh\nls")
    (jobs.folder / "one.sh").chmod(0o755)
    assert jobs.run(code="one.sh", command="./one.sh").said("worker-0") == ["one.sh"]


def test_a_codes_name_follows_its_content_and_nothing_else(cluster, code):
    bundle_store = BundleStore(cluster.workspace)
    first = pack_code(bundle_store, str(code))
    os.utime(code / "main.py", (1, 1))
    for clutter in ("__pycache__/a.pyc", ".git/HEAD", "venv/pyvenv.cfg", "results/big"):
        FileStore().write(str(code / clutter), b"")
    (code / "loop").symlink_to(code)
    assert pack_code(bundle_store, str(code), leave_out=[str(code / "results")]) == first
    (code / "lib" / "words.py").write_text("WORD = 'hellO'")
    assert pack_code(bundle_store, str(code), leave_out=[str(code / "results")]) != first


@pytest.mark.parametrize(("count", "size"), [(3, 3 << 20), (90, 100_000)])
def test_an_edit_in_large_code_stores_little_and_replicas_get_all_of_it(jobs, cluster, tmp_path, count, size):
    data = {f"data/{number}": os.urandom(size) for number in range(count)}
    for name, content in data.items():
        FileStore().write(str(tmp_path / "large" / name), content)
    stored, hashes = [], set()
    for word in ("first", "second"):
        (tmp_path / "large" / "run.sh").write_text(f"echo {word}; cat $(ls -v data/*) | sha256sum")
        run = jobs.run(code="large", command="sh run.sh")
        assert run.said("worker-0") == [word, f"{hashlib.sha256(b''.join(data.values())).hexdigest()}  -"]
        stored.append(sum(file.size for file in FileStore().walk(cluster.workspace.bundles)))
        hashes.add(run.result["code_hash"])
    assert (stored[0] > count * size, stored[1] - stored[0] < count * size / 8, len(hashes)) == (True, True, 2)


def test_a_bad_archive_is_refused_before_it_is_stored(cluster, tmp_path):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr("../escaped", "")
    (tmp_path / "cut.tar.gz").write_bytes(b"\x1f\x8b\x08")
    for name, message in (("bad.zip", "points outside"), ("cut.tar.gz", "not a whole zip or tar")):
        with pytest.raises(SpecError, match=f"code: .*{message}"):
            pack_code(BundleStore(cluster.workspace), str(tmp_path / name))
    assert not cluster.workspace.store.entries(cluster.workspace.bundles)


def test_requirements_lie_over_the_base_and_reuse_its_numpy_and_tensorflow(jobs, wheels):
    make_wheel(wheels, "numpy", "99.0")
    make_wheel(wheels, "helper", requires=["numpy>=1"])
    wheel = make_wheel(
        wheels, "features", requires=["helper", "tensorflow"], source="def main(): print('cli')", script="feat"
    )
    script = "import features, helper, numpy; print(numpy.__version__); subprocess.run(['feat'], check=True)"
    run = jobs.run(script, requirements=[*LOCAL_ONLY, f"wheels/{wheel.name}"])
    assert run.said("worker-0") == [version("numpy"), "cli"]
    shipped = {name.partition("/")[0] for name in zipfile.ZipFile(run.job.load().work.bundles.packages).namelist()}
    assert shipped == {"bin", "features", "features-1.0.dist-info", "helper", "helper-1.0.dist-info"}


def test_a_requirements_file_may_nest_and_may_upgrade_another_base_package(jobs, wheels):
    make_wheel(wheels, "psutil", "99.0")
    make_wheel(wheels, "mine")
    (wheels / "base.txt").write_text("./mine-1.0-py3-none-any.whl  # beside this file\r\n", encoding="utf-16")
    (jobs.folder / "requirements.txt").write_text("-r wheels/base.txt\n--no-index\n-f wheels\npsutil \\\n  >=99\n")
    run = jobs.run("import mine, psutil; print(psutil.__version__)", requirements="requirements.txt")
    assert run.said("worker-0") == ["99.0"]


def test_what_cannot_live_with_the_bases_numpy_gets_an_environment_of_its_own(jobs, wheels):
    make_wheel(wheels, "numpy", "0.5")
    make_wheel(wheels, "tensorflow", version("tensorflow"), requires=["numpy"], source="ours = True")
    make_wheel(wheels, "old", requires=["numpy<1"])
    script = """
        import importlib.util, numpy, tensorflow
        print(numpy.__version__, tensorflow.ours, importlib.util.find_spec("airflow"))
    """
    assert jobs.run(script, requirements=[*LOCAL_ONLY, "old"]).said("worker-0") == ["0.5 True None"]


def test_an_unchanged_second_run_builds_and_copies_nothing(jobs, code, wheels, monkeypatch):
    arguments = {"code": code, "command": "python main.py", "requirements": [str(make_wheel(wheels, "mine"))]}
    jobs.run(**arguments)

    def state():
        kept = [jobs.cluster.workspace.bundles, f"{jobs.cluster.workspace.uri}/local/cache"]
        return [
            file for folder in kept for file in FileStore().walk(folder) if not file.name.endswith((".lock", ".pyc"))
        ]

    before = state()
    with monkeypatch.context() as patch:
        patch.setattr(packages, "find_uv_bin", lambda: pytest.fail("resolved twice"))
        jobs.run(**arguments)
    assert state() == before
    make_wheel(wheels, "mine", source="rebuilt = True")
    assert jobs.run("import mine; print(mine.rebuilt)", requirements=arguments["requirements"]).said("worker-0") == [
        "True"
    ]


def test_wheels_are_chosen_for_the_replicas_python_and_platform(cluster, wheels, tmp_path):
    for tag in (
        "cp39-cp39-manylinux_2_17_aarch64",
        "cp39-cp39-manylinux_2_17_x86_64",
        "cp311-cp311-manylinux_2_17_aarch64",
    ):
        make_wheel(wheels, "native", tag=tag, source=tag, requires=["tensorflow"])
    base = BaseEnvironment("3.9", "aarch64-manylinux_2_28", {"tensorflow-cpu": "2.15.0+vendor"})
    wanted = read_requirements([*LOCAL_ONLY, "native"], [str(tmp_path)], str)
    bundle, alone = packages.pack_packages(BundleStore(cluster.workspace), wanted, base)
    assert zipfile.ZipFile(bundle).read("native/__init__.py").endswith(b"cp39-cp39-manylinux_2_17_aarch64")
    assert not alone
    with pytest.raises(RequirementsError, match="native"):
        packages.pack_packages(BundleStore(cluster.workspace), wanted, dataclasses.replace(base, python_version="3.10"))


@pytest.mark.parametrize(
    ("requirements", "kind", "message"),
    [
        (["wheels/absent-1.0-py3-none-any.whl"], SpecError, "does not exist. Looked for"),
        ("absent.txt", SpecError, "absent.txt does not exist"),
        (["pandas=2.3"], SpecError, "neither a requirement nor a path"),
        (["--no-index", "absent"], RequirementsError, "Check their names and versions"),
        (["--index-url http://me:hunter2@127.0.0.1:9/simple", "absent"], Unavailable, "index did not answer"),
    ],
)
def test_bad_requirements_stop_the_job_before_it_starts(jobs, monkeypatch, requirements, kind, message):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    for name in ("UV_INDEX_URL", "UV_DEFAULT_INDEX", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(kind, match=message) as raised:
        jobs.start("", requirements=requirements)
    assert "hunter2" not in str(raised.value)
    assert not jobs.cluster.backend.list()


WHERE = """
    from importlib.util import find_spec
    print(json.dumps([sys.version_info[:2], *(bool(find_spec(name)) for name in sys.argv[1:])]))
"""


def test_a_packed_virtualenv_replaces_the_base(jobs, wheels):
    venv, archive = jobs.folder / "venv", jobs.folder / "venv.tar.gz"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    zipfile.ZipFile(make_wheel(wheels, "packed")).extractall(next(venv.glob("lib/*/site-packages")))
    subprocess.run([Path(sys.executable).with_name("venv-pack"), "-q", "-p", venv, "-o", archive], check=True)
    shutil.rmtree(venv)
    added = make_wheel(jobs.folder / "more", "added", requires=["packed"])
    run = jobs.run(WHERE, command="python script.py packed added numpy", environment=archive, requirements=[str(added)])
    assert json.loads(run.said("worker-0")[0])[1:] == [True, True, False]


def test_a_conda_archive_brings_its_own_python_and_requirements_are_resolved_for_it(jobs, wheels, conda):
    make_wheel(wheels, "for_old")
    requirements = [*LOCAL_ONLY, "for_old; python_version < '3.9'"]
    run = jobs.run(
        WHERE, command="python script.py for_old numpy", workers=2, environment=conda, requirements=requirements
    )
    assert json.loads(run.said("worker-1")[0]) == [[3, 8], True, False]


def test_an_archive_that_is_no_environment_is_refused(jobs, code):
    with pytest.raises(SpecError, match=r"environment: .* has no bin/python"):
        jobs.start("", environment=shutil.make_archive(str(jobs.folder / "packed"), "zip", code))
