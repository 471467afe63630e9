"""Real sweeps of scripts that fail: which failures are results, retried, or stop the sweep."""

import pytest

from sweeps import RANGES, RUNGS, Sweeps

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

GRID = "--minimize", "val", "--search", "grid", "--max-steps", 20
SEARCH = *RUNGS, "--search", "asha", "--trials", 30, "--devices", 1


@pytest.fixture
def sweeps(tmp_path):
    return Sweeps(tmp_path)


def test_a_trials_own_failure_is_a_result_and_a_machines_is_not(sweeps):
    text = "$(touch x) `touch x` 'a b\"; %j \\"
    expected = {
        "raises at once": ("failed", "AssertionError: width must be divisible by heads"),
        "is always killed": ("failed", "rank 0 failed (killed by SIGKILL)"),
        "raises": ("failed", "ValueError: unstable"),
        "diverges": ("diverged", None),
        "ends early": ("finished", None),
        "runs out of memory once": ("finished", None),
        "gets SIGTERM once": ("finished", None),
        text: ("finished", None),
    }
    output = sweeps.run("s", "--param", f"does={','.join(expected)}", *GRID, "--devices", 2)
    trials, alone = sweeps.show("s")["trials"], sweeps.alone()
    assert {t["params"]["does"]: (t["state"], t["error"]) for t in trials} == expected
    assert [trial["value"] for trial in trials] == [None] * 4 + [alone[10]] + [alone[20]] * 3
    assert [trial["steps"] for trial in trials[3:]] == [20, 10, 20, 20, 20]
    assert "trial 1 counts as failed" in output
    assert [f"--does={text}"] in [each["words"] for each in sweeps.starts()]
    assert not (sweeps.folder / "x").exists()


@pytest.mark.parametrize(
    ("options", "arguments", "cause", "in_log"),
    [
        (("--param", "rl=0:1", "--minimize", "val"), (), "unrecognized arguments: --rl=", "usage:"),
        (RANGES, ("--does", "nothing"), "never made a samerun.torch.Run", "on 1 rank"),
        ((*RANGES[:-1], "vall"), (), "never logged 'vall', but ['val']", "on 1 rank"),
        ((*RANGES[:-1], "vall"), ("--steps", "99999999"), "has not logged 'vall'", "Traceback"),
        (RANGES, ("--does", "opens a file"), "FileNotFoundError", "data.txt"),
    ],
)
def test_a_script_that_cannot_work_stops_the_sweep_at_once(
    sweeps, options, arguments, cause, in_log
):
    output = sweeps.run("s", *options, *SEARCH, script=("train.py", *arguments), code=2)
    *log, message = output.splitlines()
    assert cause in message
    assert message.endswith("s/logs/0000.log.")
    assert in_log in "".join(log)
    assert len({tuple(each["words"]) for each in sweeps.starts()}) <= 1


def test_a_sweep_in_which_all_fail_stops_and_a_corrected_one_takes_its_folder(sweeps):
    script = "train.py", "--does", "raises at once"
    output = sweeps.run("s", *RANGES, *SEARCH, script=script, code=2)
    assert "No trial works: all 8 have failed. In trial 0, AssertionError: width" in output
    sweeps.run("s", "--param", "lr=0.03", *GRID)
    assert [trial["value"] for trial in sweeps.show("s")["trials"]] == [sweeps.alone()[20]]


def test_a_missing_file_stops_the_sweep_and_leaves_no_bad_result(sweeps):
    search = "--param", "does=train,opens a file", *GRID, "--devices", 1
    assert "not for its parameters: FileNotFoundError" in sweeps.run("s", *search, code=2)
    (sweeps.folder / "data.txt").touch()
    with (sweeps.folder / "train.py").open("a") as script:
        script.write("# edited\n")
    output = sweeps.run("s", *search)
    assert [trial["state"] for trial in sweeps.show("s")["trials"]] == ["finished"] * 2
    assert "train.py has changed" in output
    assert "all 2 trials have logged the same value" in output


def test_parameters_that_have_worked_are_not_blamed_if_the_next_start_fails(sweeps):
    search = *RANGES, *RUNGS, "--search", "asha", "--trials", 1
    output = sweeps.run("s", *search, script=("train.py", "--does=cannot start again"), code=2)
    assert "not for its parameters: RuntimeError: the server is down" in output
    assert [(t["state"], t["steps"]) for t in sweeps.show("s")["trials"]] == [("open", 10)]


def test_a_trials_warnings_reach_the_terminal_once(sweeps):
    script = sweeps.folder / "train.py"
    script.write_text(script.read_text().replace("sr.seed_all(0)", ""))
    output = sweeps.run("s", "--param", "lr=0.01,0.02", *GRID)
    assert output.count("warns: The script has drawn random numbers without a seed") == 1
