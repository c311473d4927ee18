"""What the runs need of this machine. Each public method gives that for a model, or raises `Lacking`."""

import argparse
import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
from pathlib import Path

from ..measuring import json_lines, run_program

TINY = "qwen3.8-tiny:q2_0"
MANY_CORES = 8


class Lacking(Exception):
    pass


def card_name(device: str) -> str:
    return re.sub(r"^NVIDIA (GeForce )?| \d+GB.*| \(.*", "", device)


def processor_name() -> str:
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", path.read_text(), re.MULTILINE)) if path.exists() else {}
    if fields.get("model name", "unknown") != "unknown":
        return re.sub(r"\((R|TM)\)| Processor| CPU.*", "", fields["model name"])
    if "vendor_id" in fields:  # a sandbox may hide the name
        vendor = re.sub("Genuine|Authentic", "", fields["vendor_id"])
        return f"{vendor} family {fields['cpu family']} model {fields['model']}"
    return platform.machine()


class Machine:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._cpu_flags = f"--device cpu {options.cpu_flags}".strip()
        self._info = functools.cache(self._ask_for_info)

    def _ask_for_info(self, model: str, *flags: str) -> dict:
        return json_lines(self._options.winnow, "info", "-m", self.synthetic(model), "--json", *flags)[0]

    def _file(self, model: str) -> Path:
        return self._folder / f"{re.sub('[:=]', '-', model)}.gguf"

    def _write(self, model: str) -> bool:
        missing = not self._file(model).exists()
        if missing:
            self._folder.mkdir(parents=True, exist_ok=True)
            run_program(self._options.winnow, "synth", model, self._file(model))
        return missing

    # ---- The hardware's name ----

    def gpu(self, _: str) -> str:
        device = self._info(TINY)["device"]
        if device.startswith("CPU"):
            raise Lacking("the program finds no GPU")
        return card_name(device)

    def cpu(self, _: str) -> str:
        device = self._info(TINY, *shlex.split(self._cpu_flags))["device"]
        return f"{processor_name()}, {device.removeprefix('CPU (').removesuffix(')')}"

    # ---- Words of a command ----

    def cpu_flags(self, _: str) -> str:
        return f"--flags={self._cpu_flags}"

    def synthetic(self, model: str) -> str:
        return f"synth:{model}"

    def downloaded(self, model: str) -> str:
        try:
            return run_program(self._options.winnow, "pull", model).stdout.strip()
        except SystemExit as failure:
            raise Lacking(str(failure).strip().rpartition("\n")[2]) from None

    def cached_file(self, model: str) -> Path:
        if not self._write(model):
            with self._file(model).open("rb", buffering=0) as file:
                block = bytearray(1 << 24)
                while file.readinto(block):
                    continue
        return self._file(model)

    def uncached_file(self, model: str) -> Path:
        if not hasattr(os, "posix_fadvise"):
            raise Lacking("this system cannot drop a file from its page cache")
        self._write(model)
        with self._file(model).open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self._file(model)

    def llama_bench(self, _: str) -> str:
        if path := shutil.which(self._options.llama_bench):
            return path
        raise Lacking(f"there is no {self._options.llama_bench}; name it with --llama-bench")

    # ---- Other needs ----

    def room(self, model: str) -> None:
        memory = self._info(model)["memory_bytes"]
        if memory["experts_in_ram"] or memory["experts_on_disk"]:
            raise Lacking(f"the GPU does not hold all of {model}")

    def many_cores(self, _: str) -> None:
        if (os.cpu_count() or 1) < MANY_CORES:
            raise Lacking(f"it takes {MANY_CORES} cores")

    def mpi(self, _: str) -> None:
        if not shutil.which("mpirun"):
            raise Lacking("there is no mpirun")

    def triton(self, _: str) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "triton"))):
            raise Lacking("it takes PyTorch and Triton")

    def reply_driver(self, _: str) -> None:
        if not self._options.winnow.with_name("reply_driver").exists():
            raise Lacking("there is no reply_driver beside the program; `make test` builds it")
