"""`jaxcube test`, and `jaxcube compare` on a folder of cases."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from jaxcube import golden
from jaxcube.cli import app

RIGHT = "cp output/golden.bin output/output.bin"
CLAMP = "test clamp --count 8"
ONE = f"{CLAMP} --data random"


def jaxcube(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def kernel(script):
    Path("kernel").write_text(f"#!/bin/sh\n{script}\n")
    Path("kernel").chmod(0o755)


def results(line):
    """The exit status, and the status of each case."""
    result = jaxcube(line.replace(" -- ", " --json -- ") if " -- " in line else f"{line} --json")
    cases = json.loads(result.stdout)["cases"]
    return result.exit_code, {case["name"]: case["status"] for case in cases}


def has_ended(pid):
    for _ in range(100):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout
        if state.strip()[:1] in (b"", b"Z"):
            return True
        time.sleep(0.05)
    return False


def test_a_right_kernel_passes_every_kind_of_data_and_leaves_nothing():
    kernel(f"mkdir logs; touch logs/scratch; {RIGHT}")
    passed = dict.fromkeys(["random", "exact", "edge"], "passed")
    assert results(f"{CLAMP} -o new/place -- ./kernel") == (0, passed)
    assert results("test philox -- ./kernel") == (0, {"case": "passed"})
    assert os.listdir() == ["kernel"]


def test_a_kind_of_data_that_a_case_lacks_is_skipped_unless_it_was_asked_for():
    line = "test matmul -m 8 -n 8 -k 8 --range=-1,1"
    status, found = results(f"{line} -- {RIGHT}")
    assert (status, found["random"], found["exact"]) == (0, "passed", "skipped")
    assert results(f"{line} --data exact -- {RIGHT}") == (2, {"exact": "not served"})


def test_a_golden_that_the_user_edited_is_neither_replaced_nor_skipped():
    assert jaxcube(f"{CLAMP} --data edge -- false").exit_code == 1
    Path("jaxcube-test/edge/output/golden.bin").write_text("mine")
    status, found = results(f"{CLAMP} -- {RIGHT}")
    assert (status, found["edge"]) == (2, "not served")
    assert Path("jaxcube-test/edge/output/golden.bin").read_text() == "mine"


def test_given_inputs_run_once():
    golden.clamp("mine", count=8)
    assert results(f"test clamp --inputs mine -- {RIGHT}") == (0, {"given": "passed"})


def test_only_the_failing_folders_stay():
    kernel(f'case "$PWD" in *b-edge) echo oops;; *) {RIGHT};; esac')
    Path("list.csv").write_text("name,count,data\na,8,exact\nb,8,\n")
    result = jaxcube("test clamp --cases list.csv --data random,edge --junit r/r.xml -- ./kernel")
    assert result.exit_code == 1 and result.stdout.endswith("2 passed, 1 failed\nFAILED\n")
    assert os.listdir("jaxcube-test") == ["b-edge"]
    assert Path("jaxcube-test/b-edge/kernel.log").read_text() == "oops\n"
    suite = ElementTree.parse("r/r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("3", "1", "0")
    assert [case.get("name") for case in suite] == ["a-exact", "b-random", "b-edge"]
    assert "is missing" in suite.find("testcase[@name='b-edge']/failure").text


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [
        ("true", "failed", "output.bin is missing"),
        ("touch output/output.bin", "failed", "output.bin is empty"),
        (f"{RIGHT}; exit 3", "crashed", "exited with status 3"),
        (f"{RIGHT}; kill -SEGV $$", "crashed", "signal 11"),
        ("ln output/golden.bin output/output.bin", "failed", "the golden itself"),
        (f"cp input/input_src_min.bin output/golden.bin; {RIGHT}", "failed", "has changed"),
        (f"{RIGHT}; echo >> manifest.json", "failed", "changed or removed manifest.json"),
        (f"{RIGHT}; rm manifest.json", "failed", "changed or removed manifest.json"),
    ],
)
def test_a_kernel_that_cheats_or_crashes_never_passes(script, status, reason):
    kernel(script)
    result = jaxcube(f"{ONE} --json -- ./kernel")
    (case,) = json.loads(result.stdout)["cases"]
    assert (result.exit_code, case["status"]) == (1, status) and reason in case["reason"]
    kernel(RIGHT)
    assert jaxcube(f"{ONE} -- ./kernel").exit_code == 0 and os.listdir("jaxcube-test") == []


def test_an_earlier_output_does_not_pass_for_a_new_one():
    assert jaxcube(f"{ONE} --keep -- {RIGHT}").exit_code == 0
    os.utime("jaxcube-test/random/output/output.bin", (time.time() + 99,) * 2)
    assert results(f"{ONE} -- true") == (1, {"random": "failed"})


@pytest.mark.parametrize(("end", "status"), [("wait", "timed out"), (RIGHT, "passed")])
def test_no_child_outlives_the_run(end, status):
    kernel(f"trap '' TERM; sleep 60 & echo $! > {Path.cwd()}/pid; {end}")
    assert results(f"{ONE} --timeout 1 -- ./kernel")[1] == {"random": status}
    assert has_ended(Path("pid").read_text().strip())


def test_an_interrupted_run_ends_the_kernel_and_clears_its_folder():
    kernel(f"echo $$ > {Path.cwd()}/pid; sleep 0.2; kill -INT {os.getpid()}; exec sleep 60")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        golden.run_cases("clamp", ["./kernel"], count=8)
    signal.signal(signal.SIGINT, handler)
    assert has_ended(Path("pid").read_text().strip()) and not Path("jaxcube-test").exists()


def test_what_a_kernel_prints_is_bounded_and_stays_text():
    kernel(r"printf 'first \033[2J\000\377 ]]><a'; head -c 9000000 /dev/zero; echo last; false")
    result = jaxcube(f"{ONE} --junit r.xml -- ./kernel")
    log = ElementTree.parse("r.xml").find(".//system-out").text
    assert log.startswith(r"first \x1b[2J\x00\xff ]]><a") and log.endswith("last\n")
    assert (
        "bytes left out" in log and Path("jaxcube-test/random/kernel.log").stat().st_size < 40_000
    )
    assert "\x1b" not in result.output and len(result.output) < 5000


def test_words_reach_the_kernel_as_typed_and_files_are_found_where_they_were_typed():
    Path("k.sh").write_text(f'printf "%s\\n" "$@" > {Path.cwd()}/words; cp output/golden.bin $1')
    os.mkdir("output"), Path("output/output.bin").write_text("mine"), Path("run").touch()
    words = ["output/output.bin", ".", "run", "$(touch x); *", "--json", "--"]
    assert jaxcube(f"{ONE} -- sh k.sh {shlex.join(words)}").exit_code == 0
    assert Path("words").read_text().splitlines() == words
    assert Path("output/output.bin").read_text() == "mine"


def test_nothing_of_the_users_is_removed():
    golden.clamp("jaxcube-test/exact", count=8)
    assert jaxcube(f"{ONE} -- false").exit_code == 1
    Path("jaxcube-test/random/input/notes.txt").write_text("mine")
    kernel(f"ln -s {Path.cwd()}/jaxcube-test/exact link; {RIGHT}")
    expected = {"random": "passed", "exact": "not served", "edge": "passed"}
    assert results(f"{CLAMP} -- ./kernel") == (2, expected)
    assert os.listdir("jaxcube-test/random/input") == ["notes.txt"]
    assert Path("jaxcube-test/exact/output/golden.bin").exists()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (CLAMP, "give the kernel's command after --"),
        (f"{CLAMP} -- ./absent", "'./absent' was not found"),
        (f"{CLAMP} -- ./empty.csv", "is not executable"),
        (f"{CLAMP} --timeout 0 -- true", "timeout must be a positive"),
        (f"{CLAMP} --data odd -- true", "data must be one of"),
        (f"{CLAMP} --rule odd -- true", "rule must be one of"),
        (f"{CLAMP} --mode 9 -- true", "random was not served: mode"),
        ("test clamp --cases empty.csv -- true", "there is no case"),
    ],
)
def test_bad_usage_exits_2_and_leaves_no_folder(line, reason):
    Path("empty.csv").write_text("count\n")
    result = jaxcube(line)
    assert result.exit_code == 2 and reason in result.stderr and "PASSED" not in result.output
    assert os.listdir() == ["empty.csv"]


def test_an_earlier_junit_report_does_not_outlive_a_run_that_fails_to_start():
    assert jaxcube(f"{ONE} --junit r.xml -- {RIGHT}").exit_code == 0
    assert jaxcube(f"{ONE} --junit r.xml -- ./absent").exit_code == 2
    assert ElementTree.parse("r.xml").getroot().get("errors") == "1"


@pytest.fixture
def cases():
    Path("list.csv").write_text("name,count\na,8\nb,8\n")
    assert jaxcube("golden clamp --cases list.csv -o cases").exit_code == 0
    for name in "ab":
        subprocess.run(RIGHT.split(), cwd=f"cases/{name}", check=True)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        (None, (0, "passed")),
        ("output/output.bin", (1, "failed")),
        ("output/golden.bin", (1, "failed")),
        ("manifest.json", (2, "not checked")),
    ],
)
def test_compare_takes_a_folder_of_cases(cases, indexed, lost, expected):
    if lost:
        os.remove(f"cases/b/{lost}")
    if not indexed:
        os.remove("cases/jaxcube-cases.json")
    assert results("compare cases") == (expected[0], {"a": "passed", "b": expected[1]})


def test_a_missing_case_and_an_unserved_row_do_not_vanish(cases):
    shutil.rmtree("cases/b")
    Path("more.csv").write_text("name,count\nc,none\n")
    assert jaxcube("golden clamp --cases more.csv -o cases").exit_code == 2
    expected = {"a": "passed", "b": "not checked", "c": "not served"}
    assert results("compare cases --junit r.xml") == (2, expected)
    assert len(ElementTree.parse("r.xml").findall(".//error")) == 2
    assert results("compare .")[1] == {f"cases/{name}": each for name, each in expected.items()}


def test_one_case_has_a_junit_report_too(cases):
    assert jaxcube("compare cases/a --junit r.xml").exit_code == 0
    assert ElementTree.parse("r.xml").find(".//testcase").get("name") == "cases/a"


def test_comparing_cases_loads_no_jax(cases):
    command = [sys.executable, "-X", "importtime", "-m", "jaxcube", "compare", "cases"]
    run = subprocess.run([*command, "--junit", "r.xml"], capture_output=True, text=True)
    assert run.stdout.endswith("2 passed\nPASSED\n")
    assert " numpy\n" in run.stderr and " jax\n" not in run.stderr
