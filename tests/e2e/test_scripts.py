"""The scripts behind the Makefile, on pretended machines: PATH holds stubs and a few real tools."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


class Machine:
    def __init__(self, folder):
        self.folder = folder
        for tool in "bash", "env", "grep", "sed", "tr", "cat", "dirname", "basename", "chmod":
            (folder / tool).symlink_to(shutil.which(tool))

    def stub(self, name, body):
        (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / name).chmod(0o755)

    def run(self, script, *arguments, **env):
        env = {"PATH": str(self.folder), "CUDACXX": "nvcc", "WINNOW": "winnow", **env}
        options = {"env": env, "cwd": self.folder, "input": "", "text": True, "capture_output": True}
        return subprocess.run([SCRIPTS / script, *arguments], check=False, **options)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("gpu", "driver", "toolkit", "choice", "status", "found", "words"),
    [
        (None, None, "12.4", "", 0, False, ""),
        (None, None, "12.4", "1", 0, True, ""),
        (None, None, None, "1", 1, False, "nvcc was not found"),
        ("9.0", "13.0", "12.4", "", 0, True, ""),
        ("9.0", "13.0", None, "", 0, False, "nvcc was not found.\nInstall version 12.1 or later"),
        ("9.0", "13.0", "12.0", "", 0, False, "is CUDA 12.0, which is too old"),
        ("8.6", "13.0", "11.8", "", 0, False, "CUDA 11.8, which is too old"),
        ("8.6", "13.0", "11.8", "1", 1, False, "CUDA 11.8, which is too old"),
        ("12.0", "13.0", "12.4", "", 0, False, "too old for this GPU (sm_120)"),
        ("9.0", "12.8", "13.0", "", 0, False, "the driver runs only CUDA 12"),
        ("7.5", "13.0", "12.4", "", 0, False, "This GPU is too old"),
    ],
)
def test_finding_cuda(machine, gpu, driver, toolkit, choice, status, found, words):
    if gpu:
        machine.stub("nvidia-smi", f'case $1 in --query*) echo {gpu};; *) echo "| CUDA Version: {driver} |";; esac')
    if toolkit:
        version = f"Cuda compilation tools, release {toolkit}, V{toolkit}.1"
        machine.stub("nvcc", f'case $1 in --version) echo "{version}";; *) printf "sm_%s\\n" 80 86 90;; esac')
    done = machine.run("find_cuda.sh", CUDA=choice)
    assert (done.returncode, done.stdout) == (status, f"{machine.folder}/nvcc\n" if found else "")
    assert words in done.stderr and bool(words) == bool(done.stderr)


@pytest.mark.parametrize(
    ("system", "user", "tools", "call"),
    [
        ("Linux", 0, ["apt-get"], "install -y -qq --no-install-recommends libcmocka-dev"),
        ("Linux", 1000, ["apt-get", "sudo"], "install -y -qq --no-install-recommends libcmocka-dev"),
        ("Linux", 1000, ["apt-get"], None),
        ("Linux", 0, [], None),
        ("Darwin", 501, ["brew"], "install cmocka"),
    ],
)
def test_missing_packages_are_installed_or_named(machine, system, user, tools, call):
    machine.stub("uname", f"echo {system}")
    machine.stub("id", f"echo {user}")
    machine.stub("pkg-config", "grep -q install calls")
    for tool in tools:
        machine.stub(tool, 'exec "$@"' if tool == "sudo" else 'echo "$@" >> calls')
    done = machine.run("need.sh", "test")
    if call:
        assert (done.returncode, (machine.folder / "calls").read_text().splitlines()[-1]) == (0, call)
        assert machine.run("need.sh", "test").stderr == ""
    else:
        assert done.returncode == 1 and "try again: libcmocka-dev" in done.stderr


@pytest.mark.parametrize(
    ("hub", "model", "flags", "start", "end"),
    [
        ("qwen3.5-0.8b|smollm2", "", [], "run -m /qwen3.5-0.8b --think off", ""),
        ("smollm2", "", ["--temp", "0"], "run -m /smollm2 --think off", "--temp 0"),
        ("nothing", "", [], "bench -m synth:qwen3.8-mini:q2_0", ""),
        ("nothing", "~/my model.gguf", ["-p", "Hello"], "run -m /home/me/my model.gguf -p", "Hello"),
    ],
)
def test_demonstration_picks_its_model(machine, hub, model, flags, start, end):
    machine.stub("winnow", f'case $1 in pull) case $2 in {hub}) echo /$2;; *) exit 1;; esac;; *) echo "$@"; cat;; esac')
    done = machine.run("demo.sh", *flags, MODEL=model, HOME="/home/me")
    call, _, prompt = done.stdout.partition("\n")
    assert done.returncode == 0 and call.startswith(start) and call.endswith(end)
    assert 6000 < len(prompt) < 16000 if "--think" in call else not prompt  # a few thousand tokens


def test_layer_check_finds_each_fault(tmp_path):
    lines = ['#include "base/error.h"', '#include "engine/model.h"', '#include "backend/cuda/x.h"', "#if WN_WITH_CUDA"]
    (tmp_path / "model").mkdir()
    (tmp_path / "model/pass.c").write_text("\n".join(lines))
    command = [sys.executable, SCRIPTS / "check_layers.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert [line.split(":")[1] for line in done.stderr.splitlines()] == ["2", "3", "4"]
