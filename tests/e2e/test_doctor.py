"""`doctor` and `bench --kernels`, the two commands that stand on the kernel harness."""

import json
import re


def test_doctor_tests_the_cpu_and_lists_its_switches(winnow):
    report = winnow("doctor").stdout
    assert re.match(r"winnow \d+\.\d+\.\d+\nCores: [1-9]\d*\nRAM available: \d", report)
    cpu = report.split("\ncpu: ")[1]
    assert int(re.search(r"Self-test: (\d+) passed, 0 failed", cpu)[1]) > 100
    assert "--disable" in cpu


def test_doctor_refuses_an_unknown_switch(winnow):
    assert "'warp-drive'" in winnow.fails("doctor", "--disable", "warp-drive", status=2)


def test_kernel_timings_as_json(winnow):
    lines = winnow("bench", "--kernels", "route decode BF16", "--device", "cpu", "--json").stdout.splitlines()
    timings = [json.loads(line) for line in lines]
    assert [timing["rows"] for timing in timings] == [1, 4]
    for timing in timings:
        assert timing["bytes"] == 512 * 2560 * 2
        assert timing["flops"] == timing["rows"] * 512 * 2560 * 2
        assert timing["seconds"] > 0 and timing["floor_seconds"] > 0


def test_a_kernel_name_that_matches_nothing_is_a_wrong_call(winnow):
    assert "'atend'" in winnow.fails("bench", "--kernels", "atend", "--device", "cpu", status=2)
