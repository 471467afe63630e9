"""What the nodes make of a round: when it counts as a failure, and who is blamed."""

import pytest

from samerun._launch.policy import Report, Tally, decide

DONE, STOPPED = Report("done"), Report("stopped")


def failed(name="rank 1", **facts):
    return Report("failed", failure=f"{name} failed", error=f"trace of {name}", **facts)


@pytest.mark.parametrize(
    ("reports", "exit_code"),
    [
        ([DONE, DONE], 0),
        ([DONE, Report("done", resize="a node has joined")], 0),
        ([STOPPED, STOPPED], 143),
        ([STOPPED, Report("stopped", resize="a node has joined")], None),
        ([failed(), Report("stopped", resize="a node has joined")], None),
        ([failed(), Report("stopped", loss="node 1 was lost")], None),
        ([DONE, Report("stopped", loss="node 1 was lost")], None),
    ],
)
def test_resizes_and_lost_nodes_use_up_no_restart(reports, exit_code):
    verdict = decide(reports, Tally(), max_restarts=0)
    losses = int(any(report.loss for report in reports))
    assert (verdict.exit_code, verdict.tally) == (exit_code, Tally(losses=losses))


@pytest.mark.parametrize(
    ("checkpoints", "exit_codes"),
    [
        ([-1, -1, -1], [None, None, 1]),
        ([10, 20, 20, 30, 40, 40, 40], [None] * 6 + [1]),
        ([20, 10, 20], [None, None, 1]),  # Doing the same steps again is no progress.
    ],
)
def test_only_a_new_checkpoint_renews_the_restarts(checkpoints, exit_codes):
    tally, codes = Tally(), []
    for checkpoint in checkpoints:
        code, _, tally = decide([failed(checkpoint=checkpoint), STOPPED], tally, max_restarts=2)
        codes.append(code)
    assert codes == exit_codes


def test_the_earliest_cause_is_blamed_and_never_a_consequence():
    reports = [
        failed("rank 0", failed_at=1, is_consequence=True),
        failed("rank 1", failed_at=3),
        failed("rank 2", failed_at=2),
    ]
    assert decide(reports, Tally(), max_restarts=0).message.endswith("\ntrace of rank 2")


def test_nodes_that_keep_getting_lost_end_the_job_unless_it_gets_on():
    def exit_codes(checkpoints):
        tally, codes = Tally(), []
        for checkpoint in checkpoints:
            report = Report("stopped", loss="node 1 is lost", checkpoint=checkpoint)
            code, _, tally = decide([report], tally, 3)
            codes.append(code)
        return codes

    assert exit_codes([5] * 50) == [None] * 49 + [1]
    assert exit_codes([5] * 49 + [6] * 49) == [None] * 98
