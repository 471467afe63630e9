"""The restart policy: when an attempt counts as a failure, who is blamed, and what follows."""

import pytest

from samerun._launch.policy import AttemptOutcome, RestartCounts, decide

DONE, STOPPED = AttemptOutcome("done"), AttemptOutcome("stopped")


def failed(name="rank 1", **facts):
    return AttemptOutcome("failed", failure=f"{name} failed", error=f"trace of {name}", **facts)


@pytest.mark.parametrize(
    ("outcomes", "exit_code"),
    [
        ([DONE, DONE], 0),
        ([DONE, AttemptOutcome("done", resize="a node has joined")], 0),
        ([STOPPED, STOPPED], 143),
        ([STOPPED, AttemptOutcome("stopped", resize="a node has joined")], None),
        ([failed(), AttemptOutcome("stopped", resize="a node has joined")], None),
        ([failed(), AttemptOutcome("stopped", loss="node 1 was lost")], None),
        ([DONE, AttemptOutcome("stopped", loss="node 1 was lost")], None),
    ],
)
def test_resizes_and_lost_nodes_use_up_no_restart(outcomes, exit_code):
    decision = decide(outcomes, RestartCounts(), max_restarts=0)
    losses = int(any(outcome.loss for outcome in outcomes))
    assert (decision.exit_code, decision.counts) == (exit_code, RestartCounts(losses=losses))


@pytest.mark.parametrize(
    ("checkpoints", "exit_codes"),
    [
        ([-1, -1, -1], [None, None, 1]),
        ([10, 20, 20, 30, 40, 40, 40], [None] * 6 + [1]),
        ([20, 10, 20], [None, None, 1]),  # Doing the same steps again is no progress.
    ],
)
def test_only_a_new_checkpoint_renews_the_restarts(checkpoints, exit_codes):
    counts, codes = RestartCounts(), []
    for checkpoint in checkpoints:
        code, _, counts = decide([failed(checkpoint=checkpoint), STOPPED], counts, max_restarts=2)
        codes.append(code)
    assert codes == exit_codes


def test_the_earliest_cause_is_blamed_and_never_a_consequence():
    outcomes = [
        failed("rank 0", failed_at=1, is_consequence=True),
        failed("rank 1", failed_at=3),
        failed("rank 2", failed_at=2),
    ]
    assert decide(outcomes, RestartCounts(), max_restarts=0).message.endswith("\ntrace of rank 2")


def test_nodes_that_keep_getting_lost_end_the_job_unless_it_gets_on():
    def exit_codes(checkpoints):
        counts, codes = RestartCounts(), []
        for checkpoint in checkpoints:
            outcome = AttemptOutcome("stopped", loss="node 1 is lost", checkpoint=checkpoint)
            code, _, counts = decide([outcome], counts, 3)
            codes.append(code)
        return codes

    assert exit_codes([5] * 50) == [None] * 49 + [1]
    assert exit_codes([5] * 49 + [6] * 49) == [None] * 98


def test_without_checkpoints_restarts_are_counted_over_the_whole_job():
    counts, decisions = RestartCounts(), []
    for _ in range(3):
        code, message, counts = decide([failed()], counts, max_restarts=2)
        decisions.append((code, message.splitlines()[0]))
    assert decisions == [
        (None, "rank 1 failed. Restarting all ranks (restart 1 of 2)."),
        (None, "rank 1 failed. Restarting all ranks (restart 2 of 2)."),
        (1, "rank 1 failed. No restarts are left (--max-restarts 2). Its error was:"),
    ]


@pytest.mark.parametrize(
    ("outcome", "exit_code"),
    [(DONE, 0), (STOPPED, 143), (AttemptOutcome("stopped", resize="asked"), 143), (failed(), 1)],
)
def test_a_job_that_is_stopping_never_starts_again(outcome, exit_code):
    assert decide([outcome], RestartCounts(), 3, is_stopping=True).exit_code == exit_code
